"""The device that a plan is for."""

from dataclasses import dataclass

import torch

from espalier.base.memory import GB, used_bytes
from espalier.config.model import Config
from espalier.model.hardware import free_bytes, pick_device, pick_dtype

CUDA_PROCESS = 1 * GB
"""An allowance for a process's CUDA context, kernels and communication buffers."""


@dataclass(frozen=True)
class Hardware:
    device: str
    """cpu or cuda."""
    dtype: torch.dtype
    memory: int
    """What the run may use of one device, `process` included."""
    process: int
    """What a process takes before any model is loaded."""
    card: int = 0
    """All of a GPU's memory, which vLLM's share is a part of."""

    @classmethod
    def gpu(cls, config: Config, card: int) -> "Hardware":
        """An idle one, with bf16."""
        dtype = torch.float32 if config.model.precision == "fp32" else torch.bfloat16
        return cls("cuda", dtype, _capped(config, card), CUDA_PROCESS, card)

    @classmethod
    def here(cls, config: Config) -> "Hardware":
        """On a GPU it is the same before and after this process loads its models."""
        device, cluster = pick_device(config.model.device), config.cluster
        dtype = pick_dtype(config.model.precision, device)
        if device.type != "cuda":
            free = free_bytes(device) // (1 if cluster.address else cluster.learners)
            return cls("cpu", dtype, _capped(config, free + used_bytes()), used_bytes())
        memory = card = torch.cuda.get_device_properties(device).total_memory
        # Ray gives whole cards, on which the run's other processes are starting.
        if not cluster.trains_on_ray:
            memory = min(card, free_bytes(device) + torch.cuda.memory_allocated(device) + CUDA_PROCESS)
        return cls("cuda", dtype, _capped(config, memory), CUDA_PROCESS, card)


def _capped(config: Config, memory: int) -> int:
    return min(memory, int(config.run.memory_gb * GB)) if config.run.memory_gb else memory
