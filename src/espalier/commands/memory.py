"""`check --gpus`: a run's plan for its memory, on hardware that need not be here."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from espalier.base.errors import InputError
from espalier.base.memory import GB
from espalier.cluster.placement import Node, place
from espalier.config.checks import check_can_learn
from espalier.config.layers import Overrides, Source
from espalier.config.model import Config
from espalier.training.train import read_stages

if TYPE_CHECKING:
    from espalier.workers.memory_plan import MemoryPlan


@dataclass(frozen=True)
class MemoryReport:
    """As text, a table for each stage. A config without stages has one, named by the empty string."""

    plans: Mapping[str, "MemoryPlan"]
    text: str
    shortfall: str | None
    """Why the first stage that does not fit fails."""

    @property
    def fits(self) -> bool:
        return self.shortfall is None

    def require(self) -> None:
        if self.shortfall:
            raise InputError(self.shortfall)

    def __str__(self) -> str:
        return self.text


def check_memory(
    source: Source, overrides: Overrides = (), *, gpus: int = 1, gpu_memory: float | None = None
) -> MemoryReport:
    """Where the memory of a run would go on `gpus` cards of `gpu_memory` GB each, or at 0 on this CPU.

    It reads the models' configs, and neither weights nor data.
    """
    if gpus < 0:
        raise InputError(f"--gpus {gpus} is no number of GPUs. Give 1 or more, or 0 for this machine's CPU.")
    if not gpus and gpu_memory is not None:
        raise InputError("--gpus 0 is this machine's CPU. Remove --gpu-memory, or set run.memory_gb instead.")
    if gpus and not (gpu_memory and 1 <= gpu_memory < math.inf):
        raise InputError("--gpu-memory must be the GB of one GPU, as in --gpu-memory 80.")
    stages = {name: _on(gpus, request.config) for name, request in read_stages(source, overrides).items()}
    from espalier.workers.memory_plan.hardware import Hardware
    from espalier.workers.memory_plan.planning import plan_for
    from espalier.workers.memory_plan.wording import describe, shortfall

    plans, texts, faults = {}, [], []
    where = f"{gpus} GPU{'s' * (gpus > 1)} of {gpu_memory:g} GB" if gpu_memory else "this machine's CPU"
    for name, (config, added) in stages.items():
        hardware = Hardware.gpu(config, int(gpu_memory * GB)) if gpu_memory else Hardware.here(config)
        plan = plans[name] = plan_for(config, hardware)
        stage = f"Stage {name}: " * bool(name)
        texts.append("\n".join([f"{stage}{config.model.name} on {where}.", *added, describe(config, plan)]))
        faults += [] if plan.fits else [stage + shortfall(config, plan)]
    return MemoryReport(plans, "\n\n".join(texts), next(iter(faults), None))


def _on(gpus: int, config: Config) -> tuple[Config, list[str]]:
    """A config with one learner is spread over all the GPUs. The lines say how to train as planned."""
    check_can_learn(config)
    cluster, devices, notes = config.cluster, config.sampler.devices, list[str]()
    if not gpus:
        return replace(config, model=config.model.model_copy(update={"device": "cpu"})), notes
    if config.model.device == "cpu":
        notes.append("To train there, set model.device=auto.")
    sampling = (cluster.samplers or 1) * devices
    spare = gpus - sampling * (cluster.pools == "separate")
    if cluster.learners == 1 < spare and "cluster.learners" not in config.overridden:
        cluster = cluster.model_copy(update={"learners": spare})
        notes.append(f"To train on all of them, as planned here, set cluster.learners={spare}.")
    try:
        place([Node("", cores=1, gpus=gpus)], cluster, devices, on_gpus=True, trains=True)
    except InputError:
        raise InputError(
            f"--gpus {gpus} is too few for cluster.learners={cluster.learners} and {sampling} for sampling, "
            f"with cluster.pools={cluster.pools}. Raise it, or lower cluster.learners or cluster.samplers."
        ) from None
    used = cluster.learners + sampling if cluster.pools == "separate" else max(cluster.learners, sampling)
    if used < gpus:
        notes.append(f"Its cluster settings use only {used} of them.")
    return replace(config, cluster=cluster), notes
