"""A linear layer for the CPU that suits the shapes of sampling.

A BLAS library repacks the second operand of a product on every call. With few rows, that takes longer than
the product, if the operand is the weights.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from espalier.model.hardware import has_bf16

FEW_ROWS = 48
MIN_WEIGHTS = 2**16
"""A smaller layer gains less than the extra steps cost."""
_PASSES_TO_PAY = 16
_JOINED_WITH = {"k_proj": "q_proj", "v_proj": "q_proj", "up_proj": "gate_proj", "w3": "w1"}


class CpuLinear(nn.Linear):
    packed: "_Packed | None" = None

    def __init__(self, layer: nn.Linear) -> None:
        super().__init__(layer.in_features, layer.out_features, bias=False, device="meta")
        self.weight, self.bias = layer.weight, layer.bias

    def forward(self, input: Tensor) -> Tensor:
        if self.packed is not None:
            return self.packed.product(self, input)
        if torch.is_grad_enabled() and self.weight.requires_grad and self.bias is None:
            return _Linear.apply(input, self.weight)
        if torch.is_grad_enabled() or input.numel() > FEW_ROWS * self.in_features:
            return nn.functional.linear(input, self.weight, self.bias)
        rows = torch.mm(self.weight, input.reshape(-1, self.in_features).T).T.contiguous()
        output = rows.view(*input.shape[:-1], -1)
        return output if self.bias is None else output.add_(self.bias)


def use_cpu_linear(model: nn.Module) -> None:
    for parent in list(model.modules()):
        for name, child in parent.named_children():
            if type(child) is nn.Linear and child.weight.numel() >= MIN_WEIGHTS:
                setattr(parent, name, CpuLinear(child))


def is_packable(dtype: torch.dtype) -> bool:
    return dtype == torch.float32 or has_bf16(torch.device("cpu"))


class PackedWeights:
    """Copies of a model's weights in oneDNN's layout, made once for each version, as far as they fit."""

    def __init__(self, model: nn.Module, max_bytes: int) -> None:
        self._groups: list[list[CpuLinear]] = []
        self._packed: list[tuple[CpuLinear, _Packed]] = []
        self._version = self._passes = self.bytes = 0
        for layers in _groups(model) if torch.backends.mkldnn.is_available() else ():
            size = sum(layer.weight.nbytes for layer in layers)
            if is_packable(layers[0].weight.dtype) and self.bytes + size <= max_bytes:
                self._groups.append(layers)
                self.bytes += size

    @contextmanager
    def in_use(self, version: int, passes_ahead: int) -> Iterator[None]:
        """For one pass without gradient. Nothing is packed until enough passes are seen or expected."""
        if version != self._version:
            self._packed, self._version, self._passes = [], version, 0
        self._passes += 1
        if not self._packed and self._passes + passes_ahead >= _PASSES_TO_PAY:
            self._packed = [(layer, one) for one in map(_Packed, self._groups) for layer in one.layers]
        for layer, packed in self._packed:
            vars(layer)["packed"] = packed
        try:
            yield
        finally:
            for layer, _ in self._packed:
                del vars(layer)["packed"]


class _Packed:
    """Layers that read the same input. The first to be called computes them all in one product."""

    def __init__(self, layers: Sequence[CpuLinear]) -> None:
        self.layers, self._sizes = layers, [layer.out_features for layer in layers]
        weights = [layer.weight.detach() for layer in layers]
        joined = torch.cat(weights) if len(layers) > 1 else weights[0]
        self._weight = torch.ops.mkldnn._reorder_linear_weight(joined, FEW_ROWS)
        self._input: Tensor | None = None
        self._outputs: dict[CpuLinear, Tensor] = {}

    def product(self, layer: CpuLinear, input: Tensor) -> Tensor:
        if input is not self._input or layer not in self._outputs:
            joined = torch.ops.mkldnn._linear_pointwise(input, self._weight, None, "none", [], "")
            self._outputs = dict(zip(self.layers, joined.split(self._sizes, -1), strict=True))
        output = self._outputs.pop(layer)
        self._input = input if self._outputs else None
        return output.contiguous() if layer.bias is None else output + layer.bias


def _groups(model: nn.Module) -> Iterator[list[CpuLinear]]:
    for parent in model.modules():
        groups = defaultdict(list)
        for name, child in parent.named_children():
            if isinstance(child, CpuLinear):
                groups[_JOINED_WITH.get(name, name), child.in_features].append(child)
        yield from groups.values()


class _Linear(torch.autograd.Function):
    """From the second micro-batch on, the product adds straight into the weights' gradient."""

    @staticmethod
    def forward(ctx: Any, input: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(input, weight)
        ctx.parameter = weight
        return nn.functional.linear(input, weight)

    @staticmethod
    def backward(ctx: Any, d_output: Tensor) -> tuple[Tensor | None, Tensor | None]:
        input, weight = ctx.saved_tensors
        d_input = d_output @ weight if ctx.needs_input_grad[0] else None
        factors = d_output.reshape(-1, len(weight)).T, input.reshape(-1, weight.shape[1])
        if ctx.parameter.grad is None:
            return d_input, torch.mm(*factors)
        ctx.parameter.grad.addmm_(*factors)
        return d_input, None
