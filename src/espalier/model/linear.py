"""A linear layer for the CPU that suits the shapes of sampling and of micro-batches."""

import torch
from torch import Tensor, nn

FEW_ROWS = 48


class CpuLinear(nn.Linear):
    """Shares the parameters of the layer that it stands for, so names and checkpoints are the same."""

    def __init__(self, layer: nn.Linear) -> None:
        super().__init__(layer.in_features, layer.out_features, bias=False, device="meta")
        self.weight, self.bias = layer.weight, layer.bias

    def forward(self, input: Tensor) -> Tensor:
        if torch.is_grad_enabled() or input.numel() > FEW_ROWS * self.in_features:
            return nn.functional.linear(input, self.weight, self.bias)
        # A BLAS library repacks its second operand on every call, so that should be the small one.
        rows = torch.mm(self.weight, input.reshape(-1, self.in_features).T).T.contiguous()
        output = rows.view(*input.shape[:-1], -1)
        return output if self.bias is None else output.add_(self.bias)


def use_cpu_linear(model: nn.Module) -> None:
    for parent in list(model.modules()):
        for name, child in parent.named_children():
            if type(child) is nn.Linear:
                setattr(parent, name, CpuLinear(child))
