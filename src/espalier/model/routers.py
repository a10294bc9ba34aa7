"""Routing replay (R3, arXiv 2510.11370): sees which experts the routers choose, and can choose for them."""

import re
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from espalier.base.errors import InputError
from espalier.trace.routes import Routes


class Routers:
    def __init__(self, lm: Any) -> None:
        found = {name: module for name, module in lm.named_modules() if is_router(module)}
        if not found:
            raise InputError(
                f"{lm.name_or_path} has no router that can be replayed. Set model.replay_routing=false."
            )
        self._modules = list(found.values())
        self._layers = [int(re.findall(r"\.(\d+)\.", name)[-1]) for name in found]
        self._chosen: dict[int, Tensor] = {}
        self._forced: Tensor | None = None
        for number, module in enumerate(self._modules):
            _check(module, lm.name_or_path)
            module.register_forward_hook(partial(self._route, number))

    @property
    def chosen(self) -> Tensor:
        """In the last pass: [tokens, routers, experts of a token]."""
        return torch.stack([self._chosen[number] for number in range(len(self._modules))], 1).short()

    def force(self, routes: Routes | Tensor | None) -> None:
        """It holds until the next call, so a layer that is recomputed gets the same experts."""
        self._forced = None if routes is None else torch.as_tensor(routes).long()
        if self._forced is not None and self._forced.shape[1] != len(self._layers):
            self._forced = self._forced[:, self._layers]  # vLLM also has a place for each dense layer

    def _route(self, number: int, module: nn.Module, _: object, output: tuple[Tensor, ...]) -> Any:
        logits, weights, chosen = output
        if self._forced is not None:
            forced = self._forced[:, number].to(chosen.device)
            chosen = torch.where(forced < 0, chosen, forced)
            weights = _weights(module, logits, chosen).to(weights.dtype)
        self._chosen[number] = chosen
        return logits, weights, chosen


def is_router(module: nn.Module) -> bool:
    return type(module).__name__.endswith("Router") and isinstance(getattr(module, "weight", None), Tensor)


def _weights(module: nn.Module, logits: Tensor, chosen: Tensor) -> Tensor:
    """From the present logits, so that the router still learns."""
    weights = logits.float().softmax(-1).gather(-1, chosen)
    return weights / weights.sum(-1, keepdim=True) if getattr(module, "norm_topk_prob", True) else weights


@torch.no_grad()
def _check(module: Any, name: str) -> None:
    """That forcing a router's own choice changes nothing."""
    output = module(torch.linspace(-1, 1, 2 * module.weight.shape[1]).view(2, -1).to(module.weight))
    is_usual = isinstance(output, tuple) and len(output) == 3 and not output[2].is_floating_point()
    if not (
        is_usual and torch.allclose(_weights(module, output[0], output[2]), output[1].float(), rtol=0.02)
    ):
        raise InputError(f"The routers of {name} are not plain softmax ones. Set model.replay_routing=false.")
