"""`doctor`: the hardware, versions and extras that a run would use."""

import platform
import re
import shutil
from importlib import metadata
from typing import Any

import torch

from espalier.base.errors import InputError
from espalier.base.memory import GB, free_bytes
from espalier.model.hardware import pick_device, pick_dtype
from espalier.sandbox.bubblewrap import require_sandbox

_PACKAGES = ("espalier-rl", "torch", "transformers", "peft")


def doctor() -> dict[str, Any]:
    """The hardware, versions and extras found here. A missing extra has the version None."""
    device = pick_device("auto")
    gpus = [torch.cuda.get_device_properties(index) for index in range(torch.cuda.device_count())]
    return {
        "hardware": {
            "processor": torch.cpu.get_capabilities().get("cpu_name") or platform.machine(),
            "threads": torch.get_num_threads(),
            "free_memory_gb": round(free_bytes() / GB, 1),
            "free_disk_gb": round(shutil.disk_usage(".").free / GB, 1),
            "gpus": [f"{gpu.name}, {gpu.total_memory / GB:.0f} GB" for gpu in gpus],
            "device": str(device),
            "precision": "bf16" if pick_dtype("auto", device) == torch.bfloat16 else "fp32",
        },
        "versions": {"python": platform.python_version(), **{name: _version(name) for name in _PACKAGES}},
        "sandbox": _sandbox(),
        "extras": _extras(),
    }


def _extras() -> dict[str, dict[str, str | None]]:
    """Of an extra with several packages, the first that is missing, or else the last."""
    found: dict[str, dict[str, str | None]] = {}
    requirements = "\n".join(metadata.requires("espalier-rl") or ())
    for package, extra in re.findall(r"(?m)^([\w.-]+).*extra == .([\w-]+)", requirements):
        if extra != "dev" and (extra not in found or found[extra]["version"]):
            found[extra] = {"package": package, "version": _version(package)}
    return found


def _sandbox() -> str:
    try:
        require_sandbox()
    except InputError as error:
        return str(error)
    return "bubblewrap works"


def _version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None
