"""In the driver a decision is a handle, whose tokens and text stay in Ray's object store until read."""

import gc
import pickle
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import MISSING, fields
from functools import cached_property
from typing import Any, NamedTuple
from weakref import WeakSet

import pyarrow as pa
import ray
from ray.exceptions import ObjectLostError

from espalier.base.errors import EspalierError
from espalier.trace.record import Decision, Sizes, Tree
from espalier.trace.store import content_columns

_REMOTE = ("context", "tokens", "logprobs", "allowed", "routing", "messages", "text")
_SIZED = ("context", "tokens", "allowed")
_LOCAL = [field.name for field in fields(Decision) if field.name not in _REMOTE]
_MANY_GROUPS = 128
_FROZEN_SECONDS = 300


class Pickles(NamedTuple):
    """Of the remote attributes of one group's decisions."""

    rows: bytes
    columns: bytes
    """As a trace holds them. They are made where the group is played, so that work is spread."""


class Payload:
    """`source` is a group's pickles, or a reference to those."""

    def __init__(self, source: Any) -> None:
        self.source = source

    @cached_property
    def rows(self) -> list[dict[str, Any]]:
        return list(ray.cloudpickle.loads(self.fetch().rows))

    def fetch(self) -> Pickles:
        if isinstance(self.source, Pickles):
            return self.source
        with suppress(ObjectLostError):
            if self.source is not None:
                return Pickles(*ray.get(self.source))
        raise EspalierError("The tokens of a group were lost with the node that held them.")

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle or a deep copy of a tree is whole. Only Ray sends the reference alone."""
        return Payload, (self.fetch(),)


class _Remote:
    """A value that is set on the handle takes its place."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __get__(self, handle: "DecisionHandle", owner: object = None) -> Any:
        return handle.payload.rows[handle.row][self._name]


class DecisionHandle(Decision):
    payload: Payload
    row: int
    known_sizes: Sizes

    context, tokens, logprobs, allowed, routing, messages, text = map(_Remote, _REMOTE)

    @property
    def sizes(self) -> Sizes:
        return self.known_sizes if vars(self).keys().isdisjoint(_SIZED) else super().sizes


def split(tree: Tree) -> tuple[list[DecisionHandle], Pickles]:
    """Into handles, and what their payload holds."""
    handles = {decision: object.__new__(DecisionHandle) for decision in tree.decisions}
    for row, (decision, handle) in enumerate(handles.items()):
        values = {name: getattr(decision, name) for name in _LOCAL}  # the class has the defaults
        vars(handle).update({k: v for k, v in values.items() if v is not getattr(Decision, k, MISSING)})
        handle.row, handle.known_sizes = row, decision.sizes
        handle.extends = decision.extends and handles.get(decision.extends, decision.extends)
    rows = [{name: getattr(decision, name) for name in _REMOTE} for decision in tree.decisions]
    return list(handles.values()), Pickles(ray.cloudpickle.dumps(rows), pickle.dumps(content_columns(tree)))


class Content:
    """The way to a tree's `content_columns`, which another process can take."""

    def __init__(self, tree: Tree) -> None:
        payload, self._length = getattr(tree.decisions[0], "payload", None), len(tree.decisions)
        is_as_played = all(
            isinstance(d, DecisionHandle)
            and vars(d).keys().isdisjoint(_REMOTE)
            and d.payload is payload
            and d.row == row
            for row, d in enumerate(tree.decisions)
        )
        self._payload: Payload | None = payload if is_as_played else None
        self._decisions: Sequence[Decision] = () if is_as_played else tree.decisions

    def columns(self) -> pa.Table:
        if self._payload is None:
            return content_columns(Tree(self._decisions))
        return pickle.loads(self._payload.fetch().columns).slice(0, self._length)


class Payloads:
    """Those of the handles that the driver still holds."""

    def __init__(self) -> None:
        self._held = WeakSet[Payload]()
        self._frozen_at: float | None = None
        ray.util.register_serializer(Payload, serializer=lambda payload: payload.source, deserializer=Payload)

    def attach(self, handles: list[DecisionHandle], reference: Any) -> Tree:
        self._held.add(payload := Payload(reference))
        for handle in handles:
            handle.payload = payload
        tree = Tree(handles)
        self._hide_from_collector()
        return tree

    def close(self) -> None:
        """Fetches them, as a tree that is kept must outlive the cluster."""
        self._collect()
        for payload in self._held:
            try:
                payload.source = payload.fetch()
            except EspalierError:
                payload.source = None

    def _hide_from_collector(self) -> None:
        """While an object store is nearly full, Ray has every object scanned every few seconds.

        Frozen ones are skipped. Handles form no cycles, and those of other objects wait for a thaw.
        """
        is_large, now = len(self._held) >= _MANY_GROUPS, time.monotonic()
        if self._frozen_at and (not is_large or now - self._frozen_at > _FROZEN_SECONDS):
            self._collect()
        if is_large:
            gc.freeze()
            self._frozen_at = self._frozen_at or now

    def _collect(self) -> None:
        if self._frozen_at:
            gc.unfreeze()
        self._frozen_at = None
        gc.collect()
