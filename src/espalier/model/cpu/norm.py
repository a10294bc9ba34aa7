"""An RMS norm whose backward pass is one fused kernel, where autograd would make a dozen passes."""

import inspect
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call


class CpuRmsNorm(nn.Module):
    norm: nn.Module

    def __init__(self, norm: nn.Module) -> None:
        super().__init__()
        self._parameters, self.eps = norm._parameters, _epsilon(norm)
        vars(self)["norm"] = norm

    def forward(self, hidden: Tensor) -> Tensor:
        weight: Any = self.weight
        if hidden.dtype != torch.float32 or weight.dtype != torch.float32:
            return self.norm(hidden)  # type: ignore[no-any-return]  # models differ in where they round
        if not torch.is_grad_enabled():
            return nn.functional.rms_norm(hidden, weight.shape, weight, self.eps)
        return _RmsNorm.apply(hidden, weight, self.eps)  # type: ignore[no-any-return, no-untyped-call]


def use_cpu_norms(model: nn.Module) -> None:
    for parent in list(model.modules()):
        for name, child in parent.named_children():
            if _is_plain_rms_norm(child):
                setattr(parent, name, CpuRmsNorm(child))


@torch.no_grad()
def _is_plain_rms_norm(module: nn.Module) -> bool:
    """Seen, as some add 1 to their weight, take a gate, or work in groups."""
    if not type(module).__name__.endswith("RMSNorm"):
        return False
    shapes = {name: weight.shape for name, weight in module.named_parameters()}
    if list(shapes) != ["weight"] or len(shape := shapes["weight"]) != 1:
        return False
    if (
        not isinstance(eps := _epsilon(module), float)
        or len(inspect.signature(module.forward).parameters) != 1
    ):
        return False
    weight = torch.linspace(0.5, 2, shape[0])
    hidden = torch.stack([weight, weight.flip(0) * eps**0.5])[None]
    found = functional_call(module, {"weight": weight}, hidden)
    return torch.allclose(found, nn.functional.rms_norm(hidden, shape, weight, eps))


def _epsilon(norm: nn.Module) -> Any:
    return getattr(norm, "variance_epsilon", getattr(norm, "eps", None))


class _RmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, eps: float) -> Tensor:
        norm = torch.linalg.vector_norm(hidden, dim=-1, keepdim=True)
        scale = norm.square_().div_(len(weight)).add_(eps).rsqrt_()
        ctx.save_for_backward(hidden, weight, scale)
        return (hidden * scale).mul_(weight)  # type: ignore[no-any-return]

    @staticmethod
    def backward(ctx: Any, d_output: Tensor) -> tuple[Tensor, Tensor | None, None]:
        """That of a layer norm with a mean of 0, less the part that goes through the mean."""
        hidden, weight, scale = ctx.saved_tensors
        wanted = [True, ctx.needs_input_grad[1], False]
        d_hidden, d_weight, _ = torch.ops.aten.native_layer_norm_backward(
            d_output, hidden, weight.shape, torch.zeros_like(scale), scale, weight, None, wanted
        )
        return d_hidden.add_((d_output @ weight)[..., None] * scale, alpha=1 / len(weight)), d_weight, None
