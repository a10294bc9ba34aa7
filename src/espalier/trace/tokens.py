"""Token sequences that share their prefixes, so memory grows with distinct tokens only."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from itertools import chain


class Tokens:
    """An immutable sequence of ids: those of `parent`, then `tail`."""

    __slots__ = ("__weakref__", "_length", "parent", "tail")

    def __init__(self, tail: Iterable[int] = (), parent: Tokens | None = None) -> None:
        self.parent = parent
        self.tail = tuple(tail)
        self._length: int = len(self.tail) + (0 if parent is None else len(parent))

    def extend(self, ids: Iterable[int]) -> Tokens:
        return Tokens(ids, self)

    def links(self) -> Iterator[Tokens]:
        """This sequence and each that it extends, longest first."""
        link: Tokens | None = self
        while link is not None:
            yield link
            link = link.parent

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[int]:
        return chain.from_iterable(reversed([link.tail for link in self.links()]))

    def __repr__(self) -> str:
        return f"Tokens({list(self)})"
