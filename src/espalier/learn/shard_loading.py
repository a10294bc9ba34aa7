"""Loads a model straight into shards: of each weight that is read, a learner keeps its own rows."""

import os
import socket
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, fully_shard
from torch.nn.modules.module import register_module_parameter_registration_hook
from transformers.modeling_layers import GradientCheckpointingLayer

from espalier.base.allocator import return_freed_memory
from espalier.base.errors import InputError
from espalier.learn.exchanges import Exchanges
from espalier.learn.sharding import OuterWeights, ShardedContext
from espalier.model.load import Placement, Weights
from espalier.model.lora import layer_of
from espalier.model.parallel import own_rows
from espalier.model.policy import Policy
from espalier.model.routers import is_router
from espalier.model.source import find_adapter, read_configs

_WEIGHTS_BETWEEN_TRIMS = 2**23


class Sharded(Placement):
    """Over the processes of the default group, `width` of them to a pass. All of them must load together."""

    def __init__(self, width: int = 1, *, on_host: bool = False) -> None:
        """With `on_host`, the shards of a frozen model come to the device only as a pass needs them."""
        self._on_host = on_host
        self._width, self._rank, self._size = width, dist.get_rank(), dist.get_world_size()
        self._rows: dict[Tensor, Tensor] = {}
        """Of each weight that has been emptied."""
        self._freed = 0

    def read(self, weights: Weights, device: torch.device) -> Any:
        if weights.to_merge or find_adapter(weights.name, weights.revision):
            return _in_turns(lambda: self._emptied(weights.read(), weights.dtype))  # a merge needs it whole
        config = read_configs(weights.name, weights.revision)[0]
        text = config.get_text_config()
        is_tied = any(getattr(one, "tie_word_embeddings", False) for one in (config, text))

        def on_arrival(module: nn.Module, _: str, weight: Any) -> None:
            # If the files hold both of a tied pair, transformers compares them afterwards.
            is_compared = is_tied and weight.shape[:1] == (text.vocab_size,)
            if getattr(weight, "_is_hf_initialized", False) and not is_compared:
                self._empty(module, weight, weights.dtype)

        os.environ["HF_DEACTIVATE_ASYNC_LOAD"] = "1"  # its threads would read ahead without limit
        with register_module_parameter_registration_hook(on_arrival):
            return self._emptied(weights.read(), weights.dtype)

    @contextmanager
    def placing(self, policy: Policy, device: torch.device, dtype: torch.dtype) -> Iterator[None]:
        parallel = policy.parallel = self._shard(policy, device, dtype)
        policy.masters = {name: one for name, one in policy.lm.named_parameters() if one.requires_grad}
        with parallel.whole_head(), ExitStack() as hooks:
            for layer in _layers(policy.lm).values():
                hooks.enter_context(
                    layer.register_forward_hook(lambda one, *_: self._note_freed(one.parameters()))
                )
            yield
            with torch.no_grad():  # a check may have broken off within a layer, which a whole pass mends
                policy.features_of(np.zeros(2, dtype=np.int64))
        _check_width(policy, self._width)
        parallel.form_teams(self._width)

    def _emptied(self, lm: Any, dtype: torch.dtype) -> Any:
        for module in lm.modules():
            for weight in module.parameters(recurse=False):
                self._empty(module, weight, dtype)
        return lm

    def _empty(self, module: nn.Module, weight: Tensor, dtype: torch.dtype) -> None:
        """It keeps its shape and takes no memory. A router stays, as it is tried before it is sharded."""
        if weight.dim() and weight not in self._rows and not is_router(module):
            self._rows[weight] = weight.data[self._own(weight)].to(dtype, copy=True)
            weight.data = torch.full((), torch.nan, dtype=dtype).expand(weight.shape)
            self._note_freed([weight])

    def _note_freed(self, weights: Iterable[Tensor]) -> None:
        """The heap keeps the gaps between what stays, and they would add up to the whole model."""
        self._freed += sum(weight.numel() for weight in weights)
        if self._freed > _WEIGHTS_BETWEEN_TRIMS:
            self._freed = 0
            return_freed_memory()

    def _own(self, weight: Tensor) -> slice:
        return own_rows(len(weight), self._rank, self._size)

    def _shard(self, policy: Policy, device: torch.device, dtype: torch.dtype) -> ShardedContext:
        lm, body, exchanges = policy.lm, policy.lm.base_model, Exchanges()
        if not (layers := _layers(lm)):
            raise InputError(f"{lm.name_or_path} has no layers that can be sharded. Set cluster.learners=1.")
        inner = {module for layer in layers.values() for module in layer.modules()}
        outer: Any = OuterWeights(module for module in lm.modules() if module not in inner)
        options: dict[str, Any] = {
            "mesh": init_device_mesh(device.type, (self._size,)),
            "mp_policy": MixedPrecisionPolicy(dtype, torch.float32, cast_forward_inputs=False),
        }
        if self._on_host:
            options["offload_policy"] = CPUOffloadPolicy(pin_memory=device.type == "cuda")
        for module in (outer, *layers.values()):
            for weight in module.parameters():
                self._fill(weight, device, torch.float32 if weight.requires_grad else dtype)
            fully_shard(module, reshard_after_forward=module is not outer, **options)
            exchanges.watch(module)
            self._note_freed(module.parameters())
        fully_shard(body, ignored_params=set(outer.parameters()), **options)
        for name, layer in layers.items():
            if layer_of(name) == 0:  # FSDP would fetch the last layer of whichever pass came before
                layer.set_modules_to_backward_prefetch([layer])
        outer.set_reshard_after_backward(False)
        with torch.no_grad():
            outer(torch.zeros((), device=device))  # FSDP sets itself up at the first pass
        outer.reshard()
        for buffer in lm.buffers():
            buffer.data = buffer.data.to(device)
        return ShardedContext(policy, outer, exchanges, device, dtype)

    def _fill(self, weight: Tensor, device: torch.device, dtype: torch.dtype) -> None:
        """FSDP cuts its rows out of a whole tensor. The others are never written, and are freed at once."""
        own = self._own(weight)
        rows = self._rows.pop(weight) if weight in self._rows else weight.data[own]
        weight.data = torch.empty(weight.shape, dtype=dtype, device=device)
        weight.data[own].copy_(rows)


def _layers(lm: Any) -> dict[str, Any]:
    modules = lm.base_model.named_modules()
    return {name: one for name, one in modules if isinstance(one, GradientCheckpointingLayer)}


def _in_turns(work: Callable[[], Any]) -> Any:
    """The learners of one machine do it one after the other."""
    hosts: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(hosts, host := socket.gethostname())
    own_turn, result = hosts[: dist.get_rank()].count(host), None
    for turn in range(max(map(hosts.count, hosts))):
        result = work() if turn == own_turn else result
        dist.barrier()
    return result


def _check_width(policy: Policy, width: int) -> None:
    name, heads = policy.lm.name_or_path, getattr(policy.config, "num_attention_heads", 0)
    if width > 1 and not policy.uses_trie:
        raise InputError(
            f"{name} runs on flat rows, whose tokens cannot be split. Set cluster.sequence_parallel=1."
        )
    if heads % width:
        raise InputError(
            f"cluster.sequence_parallel={width} does not divide the {heads} heads of {name}. Change it."
        )
