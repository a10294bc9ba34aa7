"""Attention over a trie: neighbouring queries form a block, which reads their ancestors only.

Shapes: T tokens, K key heads, G query heads for each key head, D the size of a head.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from espalier.model.transfer import to_device
from espalier.model.trie.kernels import HIDDEN_KEY, AttentionOptions, attend, attend_backward
from espalier.trace.trie import Branch, Indices, common_length

MAX_QUERIES = 128
MAX_WASTE = 4096
"""Masked query-key pairs that cost about as much as starting another block."""
MIN_UNMASKED = 512
"""From this many, the keys that all of a block's queries see are read apart, without a mask."""


@dataclass(frozen=True)
class Keys:
    nodes: slice | Tensor
    bias: Tensor | None
    """[queries * G, keys]"""

    def of(self, tensor: Tensor) -> Tensor:
        """From [all nodes, K, D] to [1, K, these nodes, D]."""
        own = tensor[self.nodes] if isinstance(self.nodes, slice) else tensor.index_select(0, self.nodes)
        return own.transpose(0, 1)[None]

    def add_to(self, total: Tensor, part: Tensor) -> None:
        if isinstance(self.nodes, slice):
            total[self.nodes].add_(part[0].transpose(0, 1))
        else:
            total.index_add_(0, self.nodes, part[0].transpose(0, 1).float().contiguous())


@dataclass(frozen=True)
class Block:
    queries: slice
    keys: Sequence[Keys]

    def of(self, tensor: Tensor) -> Tensor:
        """From [T, K, G, ...] to [1, K, queries * G, ...]."""
        return tensor[self.queries].transpose(0, 1).flatten(1, 2)[None]

    def put(self, whole: Tensor, part: Tensor) -> None:
        whole[self.queries] = part[0].unflatten(1, (-1, whole.shape[2])).transpose(0, 1)


def plan_blocks(
    branches: Sequence[Branch], window: int | None, group: int, device: torch.device
) -> list[Block]:
    """The queries are the branches' own nodes, in order."""

    def keys(nodes: Indices, bias: Tensor | None = None) -> Keys:
        is_run = (np.diff(nodes) == 1).all()
        return Keys(slice(int(nodes[0]), int(nodes[-1]) + 1) if is_run else to_device(nodes, device), bias)

    blocks, first = [], 0
    for pieces in _neighbours(branches):
        longest, lead = max(len(piece.path) for piece in pieces), pieces[0].path
        reach = window or longest
        low = max(0, longest - reach)
        high = min(min(piece.start, common_length(lead, piece.path)) for piece in pieces)
        low, high = (low, high) if high - low >= MIN_UNMASKED else (longest, longest)
        spans = [
            np.r_[max(0, p.start - reach + 1) : min(low, len(p.path)), high : len(p.path)] for p in pieces
        ]
        seen = np.concatenate([piece.path[span] for piece, span in zip(pieces, spans, strict=True)])
        nodes, index = np.unique(seen, return_index=True)
        depths, rows = np.concatenate(spans)[index], []
        for piece in pieces:
            distance = np.arange(piece.start, len(piece.path))[:, None] - depths
            rows.append(
                (piece.path.take(depths, mode="clip") == nodes) & (distance >= 0) & (distance < reach)
            )
        visible = to_device(np.concatenate(rows), device, bool)
        masked = keys(nodes, torch.where(visible, 0.0, HIDDEN_KEY).repeat_interleave(group, 0))
        queries = slice(first, first := first + len(visible))
        blocks.append(Block(queries, [masked, keys(lead[low:high])] if low < high else [masked]))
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


class BlockAttention(torch.autograd.Function):
    """From queries [T, K, G, D], and keys and values [nodes, K, D]. It keeps no attention weights."""

    @staticmethod
    def forward(
        ctx: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        sinks: Tensor | None,
        blocks: Sequence[Block],
        options: AttentionOptions,
    ) -> Tensor:
        output = query.new_empty(*query.shape[:-1], value.shape[-1])
        lse = query.new_empty(query.shape[:-1], dtype=torch.float32)
        for block in blocks:
            queries = block.of(query)
            (mixed, own), *others = (
                attend(queries, k.of(key), k.of(value), k.bias, options) for k in block.keys
            )
            for other, other_lse in others:
                mixed = mixed.float().lerp(other.float(), (other_lse - own).sigmoid()[..., None])
                own = own.logaddexp(other_lse)
            block.put(output, mixed)
            block.put(lse, own)
        if sinks is not None:
            scores = sinks.float().view(query.shape[1:3])
            output.mul_((lse - scores).sigmoid()[..., None])
            lse = lse.logaddexp(scores)
        ctx.save_for_backward(query, key, value, sinks, output, lse)
        ctx.blocks, ctx.options = blocks, options
        return output

    @staticmethod
    def backward(ctx: Any, d_output: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, sinks, output, lse = ctx.saved_tensors
        d_query, d_output, d_sinks = torch.empty_like(query), d_output.contiguous(), None
        # A shared prefix collects from many blocks, which bf16 would round each time.
        d_key, d_value = (t.new_zeros(t.shape, dtype=torch.float32) for t in (key, value))
        for block in ctx.blocks:
            d_mixed, queries, mixed, own = map(block.of, (d_output, query, output, lse))
            total = None
            for keys in block.keys:
                d_queries, d_keys, d_values = attend_backward(
                    d_mixed, queries, keys.of(key), keys.of(value), mixed, own, keys.bias, ctx.options
                )
                keys.add_to(d_key, d_keys)
                keys.add_to(d_value, d_values)
                total = d_queries if total is None else total + d_queries
            block.put(d_query, total)
        if sinks is not None:
            weights = (sinks.float().view(query.shape[1:3]) - lse).exp()
            d_sinks = -(weights * (d_output.float() * output).sum(-1)).sum(0).flatten().to(sinks.dtype)
        return d_query, d_key.to(key.dtype), d_value.to(value.dtype), d_sinks, None, None
