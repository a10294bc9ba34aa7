"""The bytes that a run's sampler holds on one device."""

import math
from dataclasses import dataclass

from espalier.base.memory import GB
from espalier.model.cpu.linear import is_packable
from espalier.workers.memory_plan.counting import (
    ACTIVATIONS,
    CACHE,
    LOGITS,
    PROCESS,
    SAMPLER,
    VLLM,
    LearnerMemory,
    Parts,
)
from espalier.workers.memory_plan.footprint import Footprint

_VLLM_AWAKE, _VLLM_ASLEEP = 3 * GB, 1 * GB
"""Allowances for its activations and CUDA graphs, and for what of those its sleep does not free."""
_MOST_FOR_VLLM = 0.9
_SPARE = 0.04
"""Of a card, for the gaps between the tensors that the learner keeps."""


@dataclass(frozen=True)
class SamplerMemory:
    learner: LearnerMemory
    sleeps: bool

    @property
    def is_apart(self) -> bool:
        """On devices of its own."""
        return self.learner.config.cluster.pools == "separate"

    @property
    def takes_share(self) -> bool:
        """vLLM on a GPU takes all of a fixed share of the card."""
        return (
            "gpu_memory" in self.learner.config.sampler.engine.keys and self.learner.hardware.device == "cuda"
        )

    @property
    def takes_turns(self) -> bool:
        """Whether its cache is gone while the learner works."""
        config = self.learner.config
        return not config.rollout.staleness if config.sampler.engine.shares_weights else self.sleeps

    def parts(self, cache: int) -> Parts:
        """While it samples."""
        config, model, parts = self.learner.config, self._largest, self._own()
        if self.takes_share:
            return parts + Parts({CACHE: cache, VLLM: _VLLM_AWAKE})
        rows = min(config.sampler.max_rows, self._episodes)
        working = {
            ACTIVATIONS: int((config.sampler.batch_tokens + rows) * model.working),
            LOGITS: self.learner.logits(model, rows, with_gradient=False),
            CACHE: min(cache, self.wanted_cache() + self._packed(cache)),
        }
        return parts + self.learner.with_gaps(Parts(working))

    def beside_learner(self, cache: int) -> Parts:
        """What stays on the learner's device during an update."""
        if self.is_apart:
            return Parts()
        if not self.takes_turns:
            return self.parts(cache)
        return Parts({PROCESS: self._own()[PROCESS], VLLM: _VLLM_ASLEEP}) if self.takes_share else self._own()

    def on_host(self) -> Parts:
        return Parts({SAMPLER: self._own()[SAMPLER] * (self.takes_share and self.sleeps)})

    def least_cache(self) -> int:
        """One sequence. vLLM does not start without room for the longest that it is told to allow."""
        config, model, longest = self.learner.config, self._largest, self.learner.longest
        if self.takes_share:
            longest = config.rollout.context or getattr(model.config, "max_position_embeddings", longest)
        return self._sequence(longest)

    def wanted_cache(self) -> int:
        """All the episodes that are in play at once, at their longest and sharing nothing."""
        return self._episodes * self._sequence(self.learner.longest)

    def given_cache(self) -> int | None:
        """What the user's settings make it."""
        settings = self.learner.config.sampler
        if self.takes_share and settings.gpu_memory:
            return max(0, int(settings.gpu_memory * self.learner.hardware.card) - self._share_without_cache)
        return int(settings.cache_gb * GB) if settings.cache_gb else None

    def cache_in(self, room: int) -> int:
        """Ours takes up to half, as a power of two, so that a little more or less rarely changes batches."""
        if self.takes_share:
            card, fixed = self.learner.hardware.card, self._share_without_cache
            share = min(_MOST_FOR_VLLM, math.floor(100 * ((room + fixed) / card - _SPARE)) / 100)
            return max(0, round(share * card) - fixed)
        return 1 << max(0, (max(0, room) // 2).bit_length() - 1)

    def share(self, cache: int) -> float | None:
        if not self.takes_share:
            return None
        card = self.learner.hardware.card
        return self.learner.config.sampler.gpu_memory or round((cache + self._share_without_cache) / card, 2)

    @property
    def _share_without_cache(self) -> int:
        return self._own()[SAMPLER] + _VLLM_AWAKE

    @property
    def _largest(self) -> Footprint:
        models = self.learner.models
        return max(
            [*(one for _, one in models.trained), *models.frozen.values()], key=lambda m: m.weights.all
        )

    @property
    def _episodes(self) -> int:
        config = self.learner.config
        rollout, replicas = config.rollout, (config.cluster.samplers or 1) * config.sampler.data_parallel
        started = min(rollout.concurrency, rollout.problems * rollout.group_size * (1 + rollout.staleness))
        return math.ceil(started * (rollout.fork_size if rollout.forks else 1) / replicas)

    def _own(self) -> Parts:
        """A sampler in another process has its own copy of each model. Roles with adapters share one."""
        config, hardware, models = self.learner.config, self.learner.hardware, self.learner.models
        if config.sampler.engine.shares_weights and not config.cluster.trains_on_ray:
            return Parts()
        trained = [one for _, one in models.trained]
        copies = (
            (dict(models.trained) | models.frozen).values()
            if config.model.lora
            else [*trained, *models.frozen.values()]
        )
        size = (
            sum(one.weights.all for one in copies) * hardware.dtype.itemsize // config.sampler.tensor_parallel
        )
        return Parts({SAMPLER: size, PROCESS: hardware.process})

    def _sequence(self, tokens: int) -> int:
        """Ours holds keys and values twice, in slots and in pages, and a hidden state for each token."""
        model, settings = self._largest, self.learner.config.sampler
        if settings.engine.shares_weights:
            return int(tokens * (2 * model.keys_and_values + model.hidden) + 2 * model.state)
        heads = getattr(model.config, "num_key_value_heads", None) or 1
        return int(tokens * model.keys_and_values / min(heads, settings.tensor_parallel) + model.state)

    def _packed(self, cache: int) -> int:
        """A CPU's second copy of the weights."""
        hardware = self.learner.hardware
        is_packed = hardware.device == "cpu" and is_packable(hardware.dtype)
        return min(cache // 2, hardware.dtype.itemsize * self._largest.weights.all) * is_packed
