"""What `optim.offload` keeps in the host's memory while the device does not need it."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn

from espalier.model.policy import Policy


def offload_activations(layers: Iterable[nn.Module], device: torch.device) -> None:
    """Of recomputed layers, which keep only their inputs. Any other would send its weights along."""

    def offloading(checkpoint: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with torch.autograd.graph.save_on_cpu(pin_memory=device.type == "cuda"):
            return checkpoint(*args, **kwargs)

    for layer in layers:
        own = vars(layer)
        own["_gradient_checkpointing_func"] = partial(offloading, own["_gradient_checkpointing_func"])


def offload_weights(frozen: Policy) -> None:
    """FSDP moves those of a sharded model itself."""
    for parameter in frozen.lm.parameters() if frozen.parallel.size == 1 else ():
        parameter.data = parameter.data.cpu()


@contextmanager
def on_device(frozen: Policy, device: torch.device) -> Iterator[None]:
    """Its weights do not change, so none is copied back."""
    is_away = frozen.parallel.size == 1 and frozen.device != device
    at_rest = {parameter: parameter.data for parameter in frozen.lm.parameters()} if is_away else {}
    try:
        for parameter, weights in at_rest.items():
            parameter.data = weights.to(device)
        yield
    finally:
        for parameter, weights in at_rest.items():
            parameter.data = weights
