"""The four graphs of a bundle. The adapter is an input, one flat vector, so stock ONNX Runtime can train it.

Each takes one prompt of any length. Nothing is padded, and a batch is a sum of gradients.
"""

import logging
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx.experimental.proxy_tensor import make_fx

from espalier.online.frozen_layers import halves
from espalier.online.policy import OPTIM, ChoicePolicy

OPSET = 18
_EPSILON = 1e-8


def flat_adapter(policy: ChoicePolicy) -> Tensor:
    return torch.cat([weight.flatten() for weight in policy.adapter().values()])


def write_graphs(policy: ChoicePolicy, folder: Path, *, is_split: bool) -> None:
    """`policy` is on flat rows. Unless it `is_split`, the trunk is only the embeddings."""
    model = policy.model
    model.lm.set_attn_implementation("eager")
    model.lm.requires_grad_(False)
    lower, upper = (is_split and halves(model)) or (None, model.lm.base_model)
    names = {weight: name for name, weight in upper.named_parameters()}
    masters = list(model.masters.values())
    head, codes = model.lm.get_output_embeddings(), list(policy.prompts.code_ids)
    code_weight, code_bias = head.weight[codes], None if head.bias is None else head.bias[codes]

    def trunk(ids: Tensor) -> Tensor:
        if lower is None:
            return model.lm.get_input_embeddings()(ids[None])[0]  # type: ignore[no-any-return]
        return lower(input_ids=ids[None], use_cache=False).last_hidden_state[0]  # type: ignore[no-any-return]

    def logits(hidden: Tensor, parts: Sequence[Tensor]) -> Tensor:
        weights = {names[master]: part for master, part in zip(masters, parts, strict=True)}
        output = torch.func.functional_call(
            upper, weights, (), {"inputs_embeds": hidden[None], "use_cache": False}
        )
        return model.scaled(nn.functional.linear(output.last_hidden_state[0, -1:], code_weight, code_bias))[0]

    def unpacked(adapter: Tensor) -> list[Tensor]:
        pieces = adapter.split([master.numel() for master in masters])
        return [piece.view(master.shape) for master, piece in zip(masters, pieces, strict=True)]

    def decide(hidden: Tensor, adapter: Tensor) -> Tensor:
        return logits(hidden, unpacked(adapter)).softmax(-1)

    def learn(hidden: Tensor, adapter: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
        parts = [part.detach().requires_grad_() for part in unpacked(adapter)]
        loss = -(target * logits(hidden, parts).log_softmax(-1)).sum()
        return loss.detach(), torch.cat([one.flatten() for one in torch.autograd.grad(loss, parts)])

    ids, adapter = torch.tensor(policy.prompts.student("?")), flat_adapter(policy)
    hidden, target = trunk(ids), torch.ones(len(policy.task.actions))
    moments = {name: torch.zeros_like(adapter) for name in ("gradient", "mean", "square")}
    scalars = {"step": torch.ones(1), "rate": torch.ones(1)}
    write_graph(folder / "trunk.onnx", trunk, {"ids": ids}, ["hidden"])
    write_graph(folder / "decide.onnx", decide, {"hidden": hidden, "adapter": adapter}, ["probs"])
    inputs = {"hidden": hidden, "adapter": adapter, "target": target}
    write_graph(folder / "learn.onnx", _with_backward_traced(learn, inputs), inputs, ["loss", "gradient"])
    outputs = ["new_adapter", "new_mean", "new_square"]
    write_graph(folder / "optimise.onnx", _adam, {"adapter": adapter, **moments, **scalars}, outputs)


def _adam(
    adapter: Tensor, gradient: Tensor, mean: Tensor, square: Tensor, step: Tensor, rate: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    assert OPTIM.max_grad_norm is not None
    gradient = gradient * (OPTIM.max_grad_norm / (gradient.square().sum().sqrt() + 1e-6)).clamp(max=1)
    first, second = OPTIM.betas
    mean, square = first * mean + (1 - first) * gradient, second * square + (1 - second) * gradient.square()
    change = mean / (1 - first**step) / ((square / (1 - second**step)).sqrt() + _EPSILON)
    return adapter - rate * change, mean, square


def _convolution_backward(
    gradient: Tensor, input: Tensor, weight: Tensor, bias_sizes: Any, *layout: Any
) -> tuple[Tensor, None, None]:
    """ONNX has no such operator. Convolutions are frozen, so only their input needs a gradient."""
    stride, padding, dilation, _, _, groups, _ = layout
    return (
        nn.functional.conv_transpose1d(gradient, weight, None, stride, padding, 0, groups, dilation),
        None,
        None,
    )


def _with_backward_traced(function: Callable[..., Any], inputs: dict[str, Tensor]) -> Callable[..., Any]:
    """The same function in plain operators, with no call of autograd left."""
    from torch._decomp import core_aten_decompositions

    own = {torch.ops.aten.convolution_backward.default: _convolution_backward}
    trace = make_fx(function, {**core_aten_decompositions(), **own}, "symbolic", _allow_non_fake_inputs=True)
    return trace(*inputs.values())


class _Graph(nn.Module):
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.function = function

    def forward(self, *inputs: Tensor) -> Any:
        return self.function(*inputs)


def write_graph(
    path: Path, function: Callable[..., Any], inputs: dict[str, Tensor], outputs: list[str]
) -> None:
    shapes = tuple({0: torch.export.Dim.DYNAMIC} if name in ("ids", "hidden") else None for name in inputs)
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)  # it lists the operators of packages that are not installed
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            program = torch.onnx.export(
                _Graph(function).eval(),
                tuple(inputs.values()),
                input_names=list(inputs),
                output_names=outputs,
                dynamic_shapes=(shapes,),
                opset_version=OPSET,
                optimize=False,  # it takes adding 1e-8 for adding nothing, which breaks Adam
                verbose=False,
            )
    finally:
        logger.setLevel(level)
    assert program is not None
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, with the paths of the machine that exports
    program.save(path)
