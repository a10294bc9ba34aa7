"""`init`: a small working project, with settings for the hardware."""

import os
import re
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from espalier.base.errors import InputError, suggest
from espalier.base.files import writing
from espalier.config.files import RECIPES
from espalier.envs.coding.harness import SCRIPTS


@dataclass(frozen=True)
class _Hardware:
    description: str
    sections: dict[str, str]
    """They replace the project's own."""
    memory_gb: float
    """About the peak of an update. A test holds it to the memory plan, which needs the model's files."""
    check_flags: str


_HARDWARE = {
    "cpu": _Hardware("two CPU cores", {}, 4, "--gpus 0"),
    "gpu-80gb": _Hardware(
        "one GPU with 80 GB",
        {
            "model": "  name: Qwen/Qwen3-4B-Instruct-2507\n  lora: {rank: 16, alpha: 32}\n",
            "optim": "  lr: 2.0e-5\n  micro_batch_tokens: 4096\n",
        },
        60,
        "--gpus 1 --gpu-memory 80",
    ),
}


def init(kind: str, *, out: str | os.PathLike[str] = ".", hardware: str | None = None) -> dict[str, Any]:
    """Write a project of the kind `prompts`, `env`, `team` or `harness`.

    Its settings are for `cpu`, `gpu-80gb` or the hardware found.
    """
    projects = {path.name: path for path in (RECIPES / "projects").iterdir()}
    if kind not in projects:
        raise InputError(f"There is no project of the kind {kind}. {suggest(kind, projects)}")
    if hardware is not None and hardware not in _HARDWARE:
        raise InputError(f"--hardware {hardware} is not known. {suggest(hardware, _HARDWARE)}")
    target, chosen = Path(out).expanduser(), _HARDWARE[hardware or _found_hardware()]
    sources = sorted(path for path in projects[kind].iterdir() if path.is_file())
    sources += [SCRIPTS / "simple_harness.py"] * (kind == "harness")
    if clash := next((target / path.name for path in sources if (target / path.name).exists()), None):
        raise InputError(f"{clash} exists. Choose another --out, or move it.")
    config = (projects[kind] / "config.yaml").read_text(encoding="utf-8")
    for section, body in chosen.sections.items():
        config = re.sub(rf"(?m)^{section}:\n(?: .*\n)+", f"{section}:\n{body}", config)
    config += f"\n# These settings are for {chosen.description}, and need about {chosen.memory_gb} GB.\n"
    config += f"# `espalier check config.yaml {chosen.check_flags}` shows where that goes.\n"
    with writing(target):
        target.mkdir(parents=True, exist_ok=True)
        for path in sources:
            shutil.copyfile(path, target / path.name)
        (target / "config.yaml").write_text(config, encoding="utf-8")
    written = [str(target / path.name) for path in sources]
    return {"files": written, "hardware": chosen.description, "memory_gb": chosen.memory_gb}


def _found_hardware() -> str:
    import torch

    is_large = torch.cuda.is_available() and torch.cuda.get_device_properties(0).total_memory > 70e9
    return "gpu-80gb" if is_large else "cpu"
