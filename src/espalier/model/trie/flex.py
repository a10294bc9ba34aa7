"""The learner's trie on a GPU, through FlexAttention, which skips the blocks that are fully masked.

Each new kind of shape would compile it again, so all are made alike: whole blocks, at least two of them, and
either no gradient or one for queries, keys and values.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.fx.experimental import _config as shapes
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, flex_attention

from espalier.model.transfer import to_device
from espalier.model.trie.kernels import AttentionOptions
from espalier.model.trie.layout import Layout
from espalier.model.trie.store import Store
from espalier.trace.trie import Branch

_BLOCK = 128


class FlexLayout(Layout):
    """For nodes numbered depth first, where a node's descendants are the ones up to its `last`."""

    def __init__(
        self, branches: Sequence[Branch], store: Store | None = None, backend: Any = "inductor"
    ) -> None:
        super().__init__(branches, store)
        depth = np.concatenate([np.arange(branches[0].start), self.positions])
        self._depth, self._last = np.pad(depth, (0, _padding(len(depth)))), np.full(_padded(len(depth)), -1)
        for branch in branches:
            self._last[branch.path] = branch.path[-1]
        nodes = np.arange(branches[0].start, len(depth))  # the ancestors are keys, but not queries
        self._nodes = np.pad(nodes, (0, _padding(len(nodes))), "edge")
        self._kernel = _compiled(backend)
        self._masks: dict[int | None, BlockMask] = {}

    def attend(self, query: Tensor, keys: Tensor, values: Tensor, options: AttentionOptions) -> Tensor:
        if options.window not in self._masks:
            self._masks[options.window] = self._block_mask(options.window, query.device)
        inputs = [
            nn.functional.pad(one.transpose(0, 1)[None], (0, 0, 0, _padding(len(one)))).contiguous()
            for one in (query, keys, values)
        ]
        learns = any(one.requires_grad for one in inputs)
        # Sizes that happen to be equal at the first call would be compiled as one.
        with torch.set_grad_enabled(learns), shapes.patch(use_duck_shape=False):  # type: ignore[attr-defined]
            output, extra = self._kernel(
                *(one.requires_grad_(learns) for one in inputs),
                score_mod=_capping(options.cap) if options.cap else None,
                block_mask=self._masks[options.window],
                scale=options.scale,
                enable_gqa=True,
                return_aux=AuxRequest(lse=options.sinks is not None),
            )
        if options.sinks is not None:
            output = (output * (extra.lse - options.sinks[:, None]).sigmoid()[..., None]).to(query.dtype)
        return output[0, :, : len(query)].transpose(0, 1)  # type: ignore[no-any-return]

    def _block_mask(self, window: int | None, device: torch.device) -> BlockMask:
        oldest_of = self._depth[self._nodes] - (window or len(self._depth))
        node, oldest, last, depth = (
            to_device(one, device) for one in (self._nodes, oldest_of, self._last, self._depth)
        )

        def sees(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
            return (key <= node[query]) & (node[query] <= last[key]) & (depth[key] > oldest[query])

        # The same test for a whole block of queries, by its extremes, so that no dense mask is ever held.
        nodes, ages = self._nodes.reshape(-1, _BLOCK), oldest_of.reshape(-1, _BLOCK)
        low, high, keys = nodes[:, :1], nodes[:, -1:], np.arange(len(self._last))
        by_some = (keys <= high) & (low <= self._last) & (self._depth > ages.min(1, keepdims=True))
        by_all = (keys <= low) & (high <= self._last) & (self._depth > ages.max(1, keepdims=True))
        full = by_all.reshape(len(nodes), -1, _BLOCK).all(2)
        partly = by_some.reshape(len(nodes), -1, _BLOCK).any(2) & ~full
        return BlockMask.from_kv_blocks(*_listed(partly, device), *_listed(full, device), _BLOCK, sees)


def _listed(blocks: NDArray[np.bool_], device: torch.device) -> tuple[Tensor, Tensor]:
    """For each block of queries, the number of its blocks of keys, and those first."""
    counts, order = blocks.sum(1), np.argsort(~blocks, axis=1, kind="stable")
    return to_device(counts, device, np.int32)[None, None], to_device(order, device, np.int32)[None, None]


def _padding(length: int) -> int:
    return max(-length % _BLOCK, 2 * _BLOCK - length)


def _padded(length: int) -> int:
    return length + _padding(length)


@functools.cache
def _capping(cap: float) -> Callable[..., Tensor]:
    return lambda score, batch, head, query, key: (score / cap).tanh() * cap


@functools.cache
def _compiled(backend: Any) -> Callable[..., Any]:
    """With `fullgraph`, too many compiles are an error. Without, attention would silently become dense."""
    return torch.compile(flex_attention, dynamic=True, fullgraph=True, backend=backend)
