"""One padded row for each decision: the trie's slow twin, which any causal model can run."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from espalier.trace.record import Decision
from espalier.trace.trie import Indices, model_input, readout_positions


@dataclass(frozen=True)
class FlatRows:
    decisions: Sequence[Decision]
    tokens: Indices
    """Padded on the right."""
    lengths: Indices
    readouts: Sequence[Indices]
    """For each decision, where in the flattened rows each of its drawn tokens is predicted."""


def build_rows(decisions: Sequence[Decision], max_tokens: int) -> Iterator[FlatRows]:
    """Batches of at most `max_tokens` with padding. A longer row gets one to itself."""
    waiting = sorted(decisions, key=lambda decision: -len(decision.context) - decision.drawn[-1])
    while waiting:
        width = len(model_input(waiting[0]))
        count = max(1, max_tokens // width)
        batch, waiting = waiting[:count], waiting[count:]
        rows = [model_input(decision) for decision in batch]
        yield FlatRows(
            batch,
            np.array([row + [0] * (width - len(row)) for row in rows], dtype=np.int64),
            np.array([len(row) for row in rows], dtype=np.int64),
            [readout_positions(decision) + index * width for index, decision in enumerate(batch)],
        )
