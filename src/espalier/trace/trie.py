"""The token trie: equal prefixes merged, for compute. It changes cost, never results."""

from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from espalier.trace.record import Decision
from espalier.trace.tokens import Tokens

Indices = NDArray[np.int64]


@dataclass(frozen=True)
class Branch:
    """A path from a root, of which the nodes from `start` on belong to no earlier branch."""

    path: Indices
    start: int
    table: int = 0
    """Which rotary table its tokens have, where that depends on the length of a sequence."""


@dataclass(frozen=True)
class TokenTrie:
    """The distinct tokens of some decisions, numbered depth first."""

    decisions: Sequence[Decision]
    tokens: Indices
    branches: Sequence[Branch]
    readouts: Sequence[Indices]
    """For each decision, the node whose output predicts each of its drawn tokens."""

    def paths(self) -> Iterator[tuple[Decision, Indices]]:
        """Each decision with the nodes of its input."""
        firsts = [branch.path[branch.start] for branch in self.branches]
        for decision, nodes in zip(self.decisions, self.readouts, strict=True):
            path = self.branches[bisect_right(firsts, nodes[-1]) - 1].path
            yield decision, path[: len(decision.context) + decision.drawn[-1]]


@dataclass(frozen=True)
class Segment(TokenTrie):
    """A run of a trie's nodes. In its own numbering, the ancestors of its first node come before them."""

    ancestors: Indices
    """Their tokens. They belong to earlier segments, and are not among `tokens`."""
    handed_on: Indices
    """The path that is the next segment's ancestors."""
    nodes: Indices
    """The trie's numbers for the ancestors and its own nodes."""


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


def build_trie(
    decisions: Sequence[Decision], table_of: Callable[[int], int] = lambda length: 0, stride: int = 1
) -> TokenTrie:
    """Rows share tokens only if their lengths have the same table, and part only at multiples of `stride`.

    In lexical order a row shares most with the row before it, so one pass numbers the nodes.
    """
    rows = _rows(decisions, table_of)
    previous = path = np.empty(0, dtype=np.int64)
    size, tokens = 0, [previous]
    branches: list[Branch] = []
    readouts: dict[Decision, Indices] = {}
    for key in sorted(rows):
        table, row = int.from_bytes(key[:4]), np.frombuffer(key, dtype=">u4", offset=4).astype(np.int64)
        shared = common_length(previous, row) if branches and branches[-1].table == table else 0
        goes_on = 0 < shared == len(previous)
        shared -= 0 if goes_on else shared % stride
        path = np.concatenate([path[:shared], np.arange(size, size + len(row) - shared)])
        branches.append(Branch(path, branches.pop().start if goes_on else shared, table))
        tokens.append(row[shared:])
        previous, size = row, size + len(row) - shared
        readouts |= {decision: path[readout_positions(decision)] for decision in rows[key]}
    ordered = sorted(dict.fromkeys(decisions), key=lambda decision: readouts[decision][-1])
    return TokenTrie(ordered, np.concatenate(tokens), branches, [readouts[decision] for decision in ordered])


def _rows(decisions: Sequence[Decision], table_of: Callable[[int], int]) -> dict[bytes, list[Decision]]:
    """A row is a table and an input. A turn whose input begins a later turn's is read from that one's row.

    So a history is spelt out once for each episode, and not once for each of its turns.
    """
    rows: dict[bytes, list[Decision]] = {}
    holders: dict[tuple[Tokens, int], bytes] = {}
    for decision in sorted(decisions, key=lambda decision: -len(decision.context)):
        context, reply = decision.context, decision.tokens[: decision.drawn[-1]]
        table = table_of(len(context) + len(reply))
        row = holders.get((context, table), b"")
        if not row.startswith(_packed(reply), 4 * (1 + len(context))):
            row = _packed([table, *model_input(decision)])
            holders |= {(link, table): row for link in context.links()}
        rows.setdefault(row, []).append(decision)
    return rows


def _packed(ids: Sequence[int]) -> bytes:
    """Four bytes each, which sort as the ids do."""
    return np.array(ids, dtype=">u4").tobytes()


def split_trie(trie: TokenTrie, max_tokens: int) -> list[Segment]:
    """Segments of at most `max_tokens` nodes. A decision goes with the one that holds its last node.

    Cuts fall between branches where they can, as less must then be handed on.
    """
    runs: list[list[Branch]] = []
    room = 0
    for branch in trie.branches:
        for start in range(branch.start, len(branch.path), max_tokens):
            piece = Branch(branch.path[: start + max_tokens], start, branch.table)
            if len(piece.path) - start > room:
                runs.append([])
                room = max_tokens
            runs[-1].append(piece)
            room -= len(piece.path) - start
    prefixes = [run[0].path[: run[0].start] for run in runs]
    ends = np.array([nodes[-1] for nodes in trie.readouts])  # they rise, as the decisions are in order
    return [
        _segment(trie, run, prefix, following, ends)
        for run, prefix, following in zip(runs, prefixes, [*prefixes[1:], trie.tokens[:0]], strict=False)
    ]


def _segment(
    trie: TokenTrie, run: Sequence[Branch], prefix: Indices, following: Indices, ends: Indices
) -> Segment:
    first, stop = run[0].path[run[0].start], run[-1].path[-1] + 1
    own = slice(*np.searchsorted(ends, [first, stop]))

    def renumber(nodes: Indices) -> Indices:
        return np.where(nodes < first, np.searchsorted(prefix, nodes), nodes - first + len(prefix))

    return Segment(
        decisions=trie.decisions[own],
        tokens=trie.tokens[first:stop],
        branches=[replace(branch, path=renumber(branch.path)) for branch in run],
        readouts=[renumber(nodes) for nodes in trie.readouts[own]],
        ancestors=trie.tokens[prefix],
        handed_on=renumber(following),
        nodes=np.concatenate([prefix, np.arange(first, stop)]),
    )
