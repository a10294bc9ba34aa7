"""Where a model runs, and in which precision."""

import torch

from espalier.base import memory
from espalier.base.errors import InputError


def pick_device(name: str) -> torch.device:
    if name == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    device = torch.device(name)
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        found = torch.cuda.device_count()
        raise InputError(f"model.device={name}, but torch finds {found} GPUs. Set model.device=auto.")
    return device


def pick_dtype(precision: str, device: torch.device) -> torch.dtype:
    """Decided by the instruction set, not by a timing, so that a machine always chooses alike."""
    if precision == "auto":
        precision = "bf16" if has_bf16(device) else "fp32"
    return torch.bfloat16 if precision == "bf16" else torch.float32


def has_bf16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    features = torch.cpu.get_capabilities()
    return bool(features.get("avx512_bf16") or features.get("amx_bf16"))


def free_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        idle = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + idle
    return memory.free_bytes()


def is_out_of_memory(error: BaseException) -> bool:
    """On a CPU, torch reports a refused allocation as a plain RuntimeError."""
    refused = isinstance(error, RuntimeError) and (
        "allocate memory" in str(error) or "bad_alloc" in str(error)
    )
    return refused or isinstance(error, torch.OutOfMemoryError | MemoryError)
