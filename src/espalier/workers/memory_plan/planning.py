"""Chooses the cheapest way to fit. It does so beforehand, as a CPU's kernel gives no second chance."""

import logging
from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from pathlib import Path

import torch

from espalier.base.errors import InputError
from espalier.base.memory import GB
from espalier.config.model import Config
from espalier.workers.memory_plan.counting import CACHE, REFERENCE, Choices, LearnerMemory, Parts
from espalier.workers.memory_plan.hardware import Hardware
from espalier.workers.memory_plan.models import Footprints
from espalier.workers.memory_plan.plan import MemoryPlan
from espalier.workers.memory_plan.sampling import SamplerMemory
from espalier.workers.memory_plan.wording import measures, shortfall

_log = logging.getLogger(__name__)

_DEFAULT_TOKENS = {"cpu": 768, "cuda": 8192}
_BRISK_TOKENS = {"cpu": 32, "cuda": 2048}
"""Smaller passes leave the device idle, which costs more than recomputing or offloading does."""
_FEWEST_TOKENS = 32
_ASSUMED_PROMPT = 1024


def wanted_tokens(config: Config, device: torch.device) -> int:
    """In one pass, before memory is considered."""
    return config.optim.micro_batch_tokens or _DEFAULT_TOKENS[device.type]


def plan_memory(config: Config, checkpoint: Path | None = None) -> MemoryPlan:
    """For a run on this process's device, before it loads a model. One that cannot start is refused."""
    hardware = Hardware.here(config)
    plan, short = _plan_run(config, hardware, checkpoint, sleeps=config.sampler_sleeps)
    if short:
        _log.warning("%s It starts, as its episodes may be shorter.", shortfall(config, short))
    chosen, tokens = measures(config, plan), plan.micro_batch_tokens
    if chosen or tokens < wanted_tokens(config, torch.device(hardware.device)):
        how = f"a pass takes {tokens} tokens" + f", with {' and '.join(chosen)}" * bool(chosen)
        _log.info("To fit in %.1f GB, %s. The gradient is the same.", plan.memory / GB, how)
    return plan


def vllm_share(config: Config, *, sleeps: bool) -> float | None:
    """Of each of its cards in a training run, or None on a CPU. On Ray each sampler asks for itself."""
    if (hardware := Hardware.here(config)).device == "cpu":
        return None
    return _plan_run(config, hardware, None, sleeps=sleeps)[0].vllm_share


def plan_for(config: Config, hardware: Hardware) -> MemoryPlan:
    """If nothing fits, it is the smallest."""
    models = Footprints.of(config, hardware, None)
    return _choose(SamplerMemory(_learner(config, hardware, models), config.sampler_sleeps))


def _plan_run(
    config: Config, hardware: Hardware, checkpoint: Path | None, *, sleeps: bool
) -> tuple[MemoryPlan, MemoryPlan | None]:
    """The plan to run with. If it is for shorter histories than are allowed, also the one that failed."""
    learner = _learner(config, hardware, Footprints.of(config, hardware, checkpoint))
    plan = first = _choose(SamplerMemory(learner, sleeps))
    while not plan.fits and learner.longest > _FEWEST_TOKENS:
        learner = replace(learner, longest=learner.longest // 2)
        plan = _choose(SamplerMemory(learner, sleeps))
    if not plan.fits:
        raise InputError(shortfall(config, first))
    return plan, None if first.fits else first


def _learner(config: Config, hardware: Hardware, models: Footprints) -> LearnerMemory:
    limit = max(getattr(one.config, "max_position_embeddings", None) or 2**31 for _, one in models.trained)
    longest = max(
        own.context or (own.max_prompt_tokens or _ASSUMED_PROMPT) + own.max_tokens
        for own in (part.rollout for part in config.parts.values())
    )
    return LearnerMemory(config, hardware, models, min(limit, longest))


def _choose(sampler: SamplerMemory) -> MemoryPlan:
    """First among the ways that keep a GPU busy, with large passes and a cache for many replies."""
    hardware = sampler.learner.hardware
    ample = min(sampler.wanted_cache(), hardware.memory // 10) * (hardware.device == "cuda")
    for fewest, cache in ((_BRISK_TOKENS[hardware.device], ample), (_FEWEST_TOKENS, 0)):
        for choices in _ways(sampler.learner, fewest):
            plan = _plan(sampler, choices)
            if plan.fits and (sampler.given_cache() or plan.sampling[CACHE] >= cache):
                return plan
    return plan


def _ways(learner: LearnerMemory, fewest: int) -> Iterator[Choices]:
    """From the fastest. Passes fall by halves, so that a little more or less memory rarely changes them."""
    optim, on_gpu = learner.config.optim, learner.hardware.device == "cuda"
    can_recompute = all(model.can_recompute for _, model in learner.models.trained)

    def offloading(name: str, can: bool) -> tuple[bool, ...]:
        return (False, True)[: 1 + (can and on_gpu)] if optim.offload is None else (optim.offloads(name),)

    for activations, optimizer, recomputes, reference in product(
        offloading("activations", can_recompute and optim.checkpointing is not False),
        offloading("optimizer", True),
        (False, True)[: 1 + can_recompute] if optim.checkpointing is None else (optim.checkpointing,),
        offloading("reference", True) if learner.movable()[REFERENCE] else (False,),
    ):
        wanted = {"activations": activations, "optimizer": optimizer, "reference": reference}
        offload = tuple(name for name, is_wanted in wanted.items() if is_wanted)
        tokens = wanted_tokens(learner.config, torch.device(learner.hardware.device))
        yield Choices(tokens, recomputes or activations, offload)
        while (tokens := tokens // 2) >= fewest:
            yield Choices(tokens, recomputes or activations, offload)


def _plan(sampler: SamplerMemory, choices: Choices) -> MemoryPlan:
    learner, memory = sampler.learner, sampler.learner.hardware.memory
    peak = learner.peak(choices)
    held = Parts() if sampler.is_apart else learner.held(choices)
    beside = held if sampler.is_apart or sampler.takes_turns else peak
    if (cache := sampler.given_cache()) is None:
        cache = sampler.cache_in(memory - (beside + sampler.parts(0)).total())
    used = max(cache, sampler.least_cache())  # ours makes room for one sequence whatever it is given
    learning, sampling = peak + sampler.beside_learner(used), held + sampler.parts(used)
    fits = max(learning.total(), sampling.total()) <= memory and (cache == used or not sampler.takes_share)
    return MemoryPlan(
        micro_batch_tokens=choices.tokens,
        checkpointing=choices.checkpointing,
        offload=choices.offload,
        cache_gb=cache / GB,
        vllm_share=sampler.share(cache),
        learning=learning,
        sampling=sampling,
        on_host=learner.offloaded(choices) + sampler.on_host(),
        memory=memory,
        longest=learner.longest,
        fits=fits,
    )
