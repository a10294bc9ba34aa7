"""Keeps each session on one replica, whose cache holds its history."""

from collections.abc import Iterator
from contextlib import contextmanager

from cachetools import LRUCache

_REMEMBERED = 100_000


class Pins:
    def __init__(self, replicas: int, first: int = 0) -> None:
        """Of replicas that are equally busy, sessions take one after the other, from `first`."""
        self._busy, self._next = [0] * replicas, first
        self._replicas = LRUCache[str, int](_REMEMBERED)

    @contextmanager
    def using(self, session: str) -> Iterator[int]:
        """A new session gets the replica with the fewest requests."""
        if session not in self._replicas:
            order = ((self._next + offset) % len(self._busy) for offset in range(len(self._busy)))
            self._replicas[session] = min(order, key=self._busy.__getitem__)
            self._next = self._replicas[session] + 1
        self._busy[replica := self._replicas[session]] += 1
        try:
            yield replica
        finally:
            self._busy[replica] -= 1
