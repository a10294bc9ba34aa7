"""The prefix cache: a trie of tokens, each with a slot for its keys, values and final hidden state."""

from array import array
from collections.abc import Iterable, Sequence

import numpy as np
from torch import Tensor

from espalier.trace.trie import Indices

_RUN = 256


class Slots:
    """Each rotary table has a root of its own."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.tensors: dict[object, Tensor] = {}
        self._slots: dict[tuple[int, int], int] = {}
        """From a parent's slot and a token to that token's slot."""
        self._runs: dict[tuple[int, ...], array[int]] = {}
        """The same for `_RUN` tokens at once, so that each turn need not walk its whole history again."""
        self._free: list[int] = []
        self._last_used = np.zeros(0, dtype=np.int64)
        self._clock = 0

    @property
    def room(self) -> int:
        return self.capacity - len(self._slots)

    def follow(self, path: Indices, ids: Sequence[int], table: int) -> "array[int]":
        """The slots of those further `ids` that are already cached."""
        slot, found = _end(path, table), array("q")
        for start in range(len(path), len(ids), _RUN):
            key = slot, *ids[start : start + _RUN]
            if (run := self._runs.get(key)) is None:
                if len(run := self._walk(*key)) < _RUN:
                    return found + run
                self._runs[key] = run
            found += run
            slot = run[-1]
        return found

    def grow(self, path: Indices, tokens: Sequence[int], table: int) -> Indices:
        """Lengthen a path by new nodes, which the next forward pass must fill."""
        parent, added = _end(path, table), []
        for token in tokens:
            slot = self._free.pop() if self._free else len(self._slots)
            self._slots[parent, token] = slot
            added.append(parent := slot)
        if (size := len(self._slots) + len(self._free)) > len(self._last_used):
            self._last_used = np.append(self._last_used, np.zeros(size, dtype=np.int64))
        return lengthened(path, added)

    def touch(self, path: Indices) -> None:
        """Whole paths are touched, so a node is never older than its descendants."""
        self._clock += 1
        self._last_used[path] = self._clock

    def evict(self, count: int, in_use: Iterable[Indices]) -> list[int]:
        """Drop `count` or more of the least recently used nodes, but none on the paths in use."""
        protected = self._clock
        for path in in_use:
            self.touch(path)
        ages = np.sort(self._last_used[list(self._slots.values())])
        newest = min(protected, ages[min(count, len(ages)) - 1])
        edges = [edge for edge, slot in self._slots.items() if self._last_used[slot] <= newest]
        self._free += (dropped := [self._slots.pop(edge) for edge in edges])
        self._runs.clear()
        return dropped

    def write(self, name: object, slots: Tensor, values: Tensor) -> Tensor:
        """Fill slots of one tensor, and return the whole of it."""
        needed = len(self._slots) + len(self._free)
        whole = self.tensors[name] = with_rows(self.tensors.get(name, values[:0]), needed, self.capacity)
        return whole.index_copy_(0, slots, values)

    def _walk(self, slot: int, *tokens: int) -> "array[int]":
        found = array("q")
        for token in tokens:
            if (child := self._slots.get((slot, token))) is None:
                break
            found.append(slot := child)
        return found


def with_rows(tensor: Tensor, needed: int, most: int) -> Tensor:
    """The tensor if it has that many rows, or else a copy with twice as many, up to `most`."""
    if len(tensor) >= needed:
        return tensor
    larger = tensor.new_empty(min(most, 2 * needed), *tensor.shape[1:])
    larger[: len(tensor)] = tensor
    return larger


def lengthened(path: Indices, slots: Sequence[int]) -> Indices:
    return np.concatenate([path, slots]) if slots else path


def _end(path: Indices, table: int) -> int:
    return int(path[-1]) if len(path) else -1 - table
