"""The learners' side of vLLM's weight-transfer interface: whole weights, a layer at a time, GPU to GPU."""

import base64
import pickle
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.multiprocessing.reductions import reduce_tensor
from transformers.core_model_loading import revert_weight_conversion

from espalier.model.policy import Policy
from espalier.model.save import whole_tensors
from espalier.sample.nccl import Broadcaster

Info = dict[str, Any]


class Replica(NamedTuple):
    """One running `vllm serve`."""

    id: str
    workers: int
    cards: tuple[str, ...]
    """The UUIDs of its GPUs, where it shares them with learners."""


def card_ids(device: str | torch.device, count: int = 1) -> tuple[str, ...]:
    first = int(str(device).partition(":")[2] or 0)
    return tuple(str(torch.cuda.get_device_properties(first + n).uuid) for n in range(count))


class Sender:
    """Every learner makes each call, and the first one answers."""

    def __init__(self, policy: Policy, timeout: float) -> None:
        self._policy, self._timeout = policy, timeout
        self._cards: set[str] = set()
        self._broadcaster: Broadcaster | None = None
        self._packed: Tensor | None = None

    def invite(self, replicas: Sequence[Replica]) -> dict[str, Info]:
        """By its id, the `init_info` of each replica."""
        self._cards = {card for replica in replicas for card in replica.cards}
        if self._cards or self._policy.parallel.rank:
            return {replica.id: {"packed": True} for replica in replicas}
        if self._broadcaster is not None:
            self._broadcaster.close()
        size, offset, invitations = 1 + sum(replica.workers for replica in replicas), 1, {}
        self._broadcaster = Broadcaster(self._policy.device, size, self._timeout)
        for replica in replicas:
            invitations[replica.id] = {
                "nccl_unique_id_b64": base64.b64encode(self._broadcaster.id).decode(),
                "rank_offset": offset,
                "world_size": size,
                "packed": True,
                "packed_buffer_size_bytes": 2**62,  # so that it cuts no layer into several broadcasts
            }
            offset += replica.workers
        return invitations

    def connect(self) -> None:
        """While the replicas do."""
        if self._broadcaster is not None:
            self._broadcaster.connect()

    def stage(self, number: int) -> Info | None:
        """Gathers that part of the weights, and returns its `update_info`. None is past the last."""
        self.drop()
        if number >= len(parts := _parts(self._policy)):
            return None
        tensors = _as_saved(self._policy, parts[number])
        self._packed = torch.cat([one.contiguous().view(-1).view(torch.uint8) for one in tensors.values()])
        info: Info = {
            "names": list(tensors),
            "dtype_names": [str(one.dtype).removeprefix("torch.") for one in tensors.values()],
            "shapes": [list(one.shape) for one in tensors.values()],
        }
        if self._cards:
            info["tensor_sizes"] = [one.nbytes for one in tensors.values()]
            info["ipc_handles_pickled"] = base64.b64encode(pickle.dumps(self._handles(self._packed))).decode()
        return info

    def broadcast(self) -> None:
        """What was staged, while the replicas wait for it. On a shared card they read it where it lies."""
        if self._broadcaster is not None and self._packed is not None:
            self._broadcaster.broadcast(self._packed)
        elif not (self._cards or self._policy.parallel.rank):
            raise RuntimeError("The learners have been restarted")

    def drop(self) -> None:
        self._packed = None
        if self._cards and torch.cuda.is_initialized():
            torch.cuda.ipc_collect()

    def _handles(self, packed: Tensor) -> dict[str, Any]:
        """torch keeps a shared tensor until its reader is done, so a card with no reader shares none."""
        own: dict[str, Any] | Exception
        try:
            (card,) = card_ids(packed.device)
            own = {card: share(packed)} if card in self._cards else {}
        except Exception as error:  # the other learners wait for this one's answer
            own = error
        handles: dict[str, Any] = {}
        for one in self._policy.parallel.gather(own):
            if isinstance(one, Exception):
                raise one
            handles |= one
        return handles


def share(packed: Tensor) -> Any:
    """The arguments with which another process maps it."""
    torch.cuda.synchronize(packed.device)
    return reduce_tensor(packed)[1]


def _parts(policy: Policy) -> list[dict[str, Tensor]]:
    """Frozen weights too: vLLM joins some, such as q, k and v, and replaces them only together."""
    parts, seen = dict[str, dict[str, Tensor]](), set[int]()
    for name, weight in policy.lm.state_dict(keep_vars=True).items():
        if id(weight) not in seen:  # a tied output layer
            layer = re.match(r".*?\.\d+\.", name)
            parts.setdefault(layer[0] if layer else name.rpartition(".")[0], {})[name] = weight
        seen.add(id(weight))
    return list(parts.values())


def _as_saved(policy: Policy, part: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """With a checkpoint's names and shapes. Wide types come first, so that each is aligned once packed."""
    weights = {name: one for name, one in part.items() if isinstance(one, torch.nn.Parameter)}
    tensors = {**part, **dict(whole_tensors(weights, policy.dtype))}
    saved = revert_weight_conversion(policy.lm, tensors)
    return dict(sorted(saved.items(), key=lambda item: -item[1].element_size()))
