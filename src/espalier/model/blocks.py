"""Plans attention over a trie: neighbouring queries form a block, which reads their ancestors only."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from espalier.trace.trie import Branch, common_length

MAX_QUERIES = 128
MAX_WASTE = 4096
"""Masked query-key pairs that cost about as much as starting another block."""


@dataclass(frozen=True)
class Block:
    queries: slice
    keys: Tensor
    """The nodes that any of the queries sees. Those that all of them see come first."""
    bias: Tensor
    """[queries, 1, the other keys]: 0 where a query sees the key, and minus infinity where not."""


def plan_blocks(branches: Sequence[Branch], window: int | None, like: Tensor) -> list[Block]:
    """The queries are the branches' own nodes, in order. `window` limits how far back one sees."""
    blocks, first = [], 0
    for pieces in _neighbours(branches):
        nodes = np.concatenate([piece.path for piece in pieces])
        keys, index = np.unique(nodes, return_index=True)
        depths = np.concatenate([np.arange(len(piece.path)) for piece in pieces])[index]
        rows = []
        for piece in pieces:
            distance = np.arange(piece.start, len(piece.path))[:, None] - depths
            on_path = piece.path.take(depths, mode="clip") == keys
            rows.append(on_path & (distance >= 0) & (distance < (window or len(piece.path))))
        visible = np.concatenate(rows)
        common = visible.all(0)
        partly = visible.any(0) & ~common
        bias = np.where(visible[:, None, partly], np.float32(0), np.float32("-inf"))
        ordered = torch.from_numpy(np.concatenate([keys[common], keys[partly]])).to(like.device)
        blocks.append(Block(slice(first, first + len(visible)), ordered, torch.from_numpy(bias).to(like)))
        first += len(visible)
    return blocks


def _neighbours(branches: Sequence[Branch]) -> Iterator[list[Branch]]:
    """Cut long branches into pieces, and join short ones for as long as that wastes little."""
    pieces: list[Branch] = []
    queries = keys = needed = 0
    for branch in branches:
        for start in range(branch.start, len(branch.path), MAX_QUERIES):
            path = branch.path[: start + MAX_QUERIES]
            count = len(path) - start
            queries += count
            keys += len(path) - (common_length(pieces[-1].path, path) if pieces else 0)
            needed += count * len(path)
            if pieces and (queries > MAX_QUERIES or queries * keys - needed > MAX_WASTE):
                yield pieces
                pieces, queries, keys, needed = [], count, len(path), count * len(path)
            pieces.append(Branch(path, start))
    if pieces:
        yield pieces
