"""The learner's trie on a GPU, through FlexAttention, which skips the blocks that are fully masked."""

import functools
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, create_block_mask, flex_attention

from espalier.model.attention import Join, Layout
from espalier.trace.trie import Branch


class FlexLayout(Layout):
    """For nodes numbered depth first, where a node's descendants are the ones up to its `last`."""

    def __init__(self, branches: Sequence[Branch], join: Join) -> None:
        super().__init__(branches, join)
        self._depth = np.concatenate([np.arange(branches[0].start), self.positions])
        self._last = np.zeros_like(self._depth)
        for branch in branches:
            self._last[branch.path] = branch.path[-1]
        self._masks: dict[int | None, BlockMask] = {}

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None) -> Tensor:
        if window not in self._masks:
            self._masks[window] = self._block_mask(window, query.device)
        query, key, value = (tensor.transpose(0, 1)[None] for tensor in (query, key, value))
        kernel = _for_device(flex_attention, query.is_cuda)
        output = kernel(query, key, value, block_mask=self._masks[window], scale=scale, enable_gqa=True)
        assert isinstance(output, Tensor)
        return output[0].transpose(0, 1)

    def _block_mask(self, window: int | None, device: torch.device) -> BlockMask:
        size, queries = len(self._depth), len(self.positions)
        last, depth = torch.from_numpy(self._last).to(device), torch.from_numpy(self._depth).to(device)
        node = torch.arange(size - queries, size, device=device)  # the ancestors are keys, but not queries
        oldest = depth[node] - (window or size)

        def sees(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
            return (key <= node[query]) & (node[query] <= last[key]) & (depth[key] > oldest[query])

        # Compiled, it never holds the dense mask.
        create = _for_device(create_block_mask, device.type == "cuda")
        mask = create(sees, None, None, queries, size, device=device)
        assert isinstance(mask, BlockMask)
        return mask


@functools.cache
def _for_device(function: Callable[..., object], on_gpu: bool) -> Callable[..., object]:
    return torch.compile(function, dynamic=True) if on_gpu else function
