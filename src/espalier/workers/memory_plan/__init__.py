"""Fits a run into its memory before any weight is loaded, for this machine or for another."""

from espalier.workers.memory_plan.plan import MemoryPlan
from espalier.workers.memory_plan.planning import plan_memory, vllm_share, wanted_tokens

__all__ = ["MemoryPlan", "plan_memory", "vllm_share", "wanted_tokens"]
