"""Samplers that hold weights of their own, and the folder through which they get new ones."""

import json
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from espalier.base.files import write_text
from espalier.config.model import Config
from espalier.config.policies import policy_settings
from espalier.model.hardware import pick_device
from espalier.sample.builtin import BuiltinSampler
from espalier.sample.protocol import Engine
from espalier.sample.vllm import VllmSampler
from espalier.sample.vllm_weights import PENDING, WANTED
from espalier.workers.memory_plan import vllm_share
from espalier.workers.model_files import find_weights
from espalier.workers.policies import Policies


class WeightStore:
    """The newest weights are named in a file, so that a sampler which starts late finds them itself."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._latest = folder, folder / "latest.json"

    def place_for(self, versions: Mapping[str, int]) -> Path:
        return self._folder / f"weights-{sum(versions.values()):09d}"

    def post(self, versions: Mapping[str, int]) -> None:
        """The weights before them stay, as a sampler may be reading them."""
        write_text(self._latest, json.dumps(versions))
        for old in sorted(self._folder.glob("weights-*"))[:-2]:
            shutil.rmtree(old, ignore_errors=True)

    def defer(self, versions: Mapping[str, int]) -> None:
        """The replicas were sent these weights directly, and they are written only if one asks."""
        for name in versions:
            (self.place_for(versions) / name / PENDING).touch()

    def is_wanted(self, versions: Mapping[str, int]) -> bool:
        folders = [self.place_for(versions) / name for name in versions]
        return any((one / WANTED).exists() and (one / PENDING).exists() for one in folders)

    def complete(self, versions: Mapping[str, int]) -> None:
        for name in versions:
            (self.place_for(versions) / name / PENDING).unlink(missing_ok=True)

    def read(self) -> dict[str, tuple[Path, int]]:
        versions = json.loads(self._latest.read_text()) if self._latest.exists() else {}
        return {name: (self.place_for(versions) / name, version) for name, version in versions.items()}


def _builtin(config: Config, checkpoint: Path | None, follows: bool) -> Mapping[str, Engine]:
    policies = Policies(config, checkpoint=checkpoint, adapted=follows)
    return {name: BuiltinSampler(policy, config.sampler, len(policies)) for name, policy in policies.items()}


def _vllm(config: Config, checkpoint: Path | None, follows: bool) -> Mapping[str, Engine]:
    settings, sleeps = config.sampler, follows and config.sampler_sleeps
    if follows and settings.gpu_memory is None:
        settings = settings.model_copy(update={"gpu_memory": vllm_share(config, sleeps=sleeps)})
    transport = choose_transport(config, pick_device(config.model.device).type) if follows else None
    return {
        name: VllmSampler(
            *(model, settings, config.rollout.context, find_weights(config, checkpoint, name)),
            sleeps=sleeps,
            transport=transport,
        )
        for name, model in policy_settings(config).items()
    }


def choose_transport(config: Config, device: str) -> str | None:
    """Of vLLM's, or None for files. It reads adapters only from files."""
    cluster = config.cluster
    if device != "cuda" or config.model.lora or config.sampler.transport == "files":
        return None
    if config.rollout.staleness and not config.rollout.partial:
        return None  # a push would wait for a new replica's episodes, and that for weights which are gone
    if cluster.pools == "separate":
        return "nccl"
    # IPC needs a learner on each of vLLM's cards, and NCCL cannot have two processes on one.
    return "ipc" if (cluster.samplers or 1) * config.sampler.devices <= cluster.learners else None


ENGINES = {"builtin": _builtin, "vllm": _vllm}


class Engines:
    """One for each policy of a config. With a store, they follow a run's training."""

    def __init__(self, config: Config, checkpoint: Path | None, weight_store: WeightStore | None) -> None:
        self._weight_store = weight_store
        self.samplers = ENGINES[config.sampler.name](config, checkpoint, weight_store is not None)

    async def refresh(self) -> None:
        """Takes on the store's newest weights, and has the engines running."""
        for name, (folder, version) in (self._weight_store.read() if self._weight_store else {}).items():
            await self.samplers[name].load(folder, version)
        for sampler in self.samplers.values():
            await sampler.start()

    async def tell(self, method: str, *arguments: Any) -> list[Any]:
        return [await getattr(sampler, method)(*arguments) for sampler in self.samplers.values()]

    def close(self) -> None:
        for sampler in self.samplers.values():
            sampler.close()
