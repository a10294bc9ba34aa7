"""The token trie: equal prefixes merged, for compute. It changes cost, never results."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from espalier.trace.record import Decision

Indices = NDArray[np.int64]


@dataclass(frozen=True)
class Branch:
    """A path from a root, of which the nodes from `start` on belong to no earlier branch."""

    path: Indices
    start: int


@dataclass(frozen=True)
class TokenTrie:
    """The distinct tokens of some decisions, numbered depth first."""

    decisions: Sequence[Decision]
    tokens: Indices
    branches: Sequence[Branch]
    readouts: Sequence[Indices]
    """For each decision, the node whose output predicts each of its drawn tokens."""


def model_input(decision: Decision) -> list[int]:
    """The ids that must go through the model to score a decision."""
    return [*decision.context, *decision.tokens[: decision.drawn[-1]]]


def readout_positions(decision: Decision) -> Indices:
    """Where in `model_input` each drawn token is predicted."""
    return np.asarray(decision.drawn, dtype=np.int64) + (len(decision.context) - 1)


def common_length(first: Indices, second: Indices) -> int:
    """The length of the longest common prefix."""
    length = min(len(first), len(second))
    differs = first[:length] != second[:length]
    return int(differs.argmax()) if differs.any() else length


def build_tries(decisions: Sequence[Decision], max_tokens: int) -> Iterator[TokenTrie]:
    """Tries of at most `max_tokens` nodes that cover the decisions. A longer path gets one to itself.

    In lexical order, a row shares most with the row before it, so one pass numbers the nodes depth
    first, and a cut between two rows repeats their common prefix only.
    """
    builder = _Builder()
    for decision in sorted(decisions, key=lambda d: np.array(model_input(d), dtype=">u4").tobytes()):
        row = np.array(model_input(decision), dtype=np.int64)
        shared = common_length(builder.row, row)
        # A cut saves nothing if the row adds no node, or holds the whole trie so far.
        if builder.size + len(row) - shared > max_tokens and shared < min(len(row), builder.size):
            yield builder.finish()
            builder, shared = _Builder(), 0
        builder.add(decision, row, shared)
    if builder.size:
        yield builder.finish()


class _Builder:
    def __init__(self) -> None:
        self.size = 0
        self.row: Indices = np.empty(0, dtype=np.int64)
        self._path = self.row
        self._decisions: list[Decision] = []
        self._tokens: list[Indices] = []
        self._branches: list[Branch] = []
        self._readouts: list[Indices] = []

    def add(self, decision: Decision, row: Indices, shared: int) -> None:
        if added := len(row) - shared:
            self._path = np.concatenate([self._path[:shared], np.arange(self.size, self.size + added)])
            extends_last = self.size > 0 and shared == len(self.row)
            start = self._branches.pop().start if extends_last else shared
            self._branches.append(Branch(self._path, start))
            self._tokens.append(row[shared:])
            self.row, self.size = row, self.size + added
        self._decisions.append(decision)
        self._readouts.append(self._path[readout_positions(decision)])

    def finish(self) -> TokenTrie:
        return TokenTrie(self._decisions, np.concatenate(self._tokens), self._branches, self._readouts)
