"""The experts that a sampler routed tokens to. A decision stores only those that no earlier one holds."""

import struct
from collections.abc import Iterable, Iterator

import numpy as np
from numpy.typing import NDArray

from espalier.trace.record import Decision

Routes = NDArray[np.int16]
"""[tokens, layers, experts of a token]. -1 is not known."""

_HEADER = struct.Struct("<IHH")


def pack_routes(start: int, routes: Routes) -> bytes:
    """`start` is the position of their first token, counted from the start of the context."""
    return _HEADER.pack(start, *routes.shape[1:]) + routes.astype("<i2").tobytes()


def unpack_routes(packed: bytes) -> tuple[int, Routes]:
    start, layers, chosen = _HEADER.unpack_from(packed)
    return start, np.frombuffer(packed, "<i2", offset=_HEADER.size).reshape(-1, layers, chosen)


def end_of_routes(decision: Decision | None) -> int:
    """Where a decision that extends this one starts its own record."""
    if decision is None or decision.routing is None:
        return 0
    start, routes = unpack_routes(decision.routing)
    return start + len(routes)


def routes_by_node(paths: Iterable[tuple[Decision, NDArray[np.int64]]], nodes: int) -> Routes | None:
    """Each decision comes with the nodes of its input. Where two records meet, the later one holds."""
    found = None
    for decision, path in paths:
        for start, routes in _records(decision):
            found = np.full((nodes, *routes.shape[1:]), -1, np.int16) if found is None else found
            own = path[start : start + len(routes)]
            found[own] = routes[: len(own)]
    return found


def covered(decisions: Iterable[Decision]) -> tuple[int, int]:
    """The tokens of the decisions' input whose experts are known, and all of them."""
    known = total = 0
    for decision in decisions:
        length = len(decision.context) + len(decision.tokens) - 1
        known += min(length, sum(len(routes) for _, routes in _records(decision)))
        total += length
    return known, total


def _records(decision: Decision | None) -> Iterator[tuple[int, Routes]]:
    while decision is not None and decision.routing is not None:
        yield unpack_routes(decision.routing)
        decision = decision.extends
