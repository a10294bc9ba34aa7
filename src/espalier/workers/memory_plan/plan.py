"""What a run is to do to fit into its memory, and where that memory then goes."""

from dataclasses import dataclass, replace

from espalier.config.model import Config
from espalier.workers.memory_plan.counting import Parts


@dataclass(frozen=True)
class MemoryPlan:
    """Sizes are in bytes, on one device."""

    micro_batch_tokens: int
    checkpointing: bool
    offload: tuple[str, ...]
    cache_gb: float
    vllm_share: float | None
    learning: Parts
    """At the peak of an update."""
    sampling: Parts
    on_host: Parts
    """What each learner offloads, and the weights of a sleeping vLLM."""
    memory: int
    longest: int
    """The tokens in the longest history that is planned for."""
    fits: bool

    @property
    def peak(self) -> int:
        return max(self.learning.total(), self.sampling.total())

    def applied_to(self, config: Config) -> Config:
        """With the choices that it left to the plan filled in, for its learners and samplers."""
        chosen = {key: getattr(self, key) for key in ("micro_batch_tokens", "checkpointing", "offload")}
        sampler = config.sampler.model_copy(update={"gpu_memory": self.vllm_share} if self.vllm_share else {})
        return replace(config, optim=config.optim.model_copy(update=chosen), sampler=sampler)
