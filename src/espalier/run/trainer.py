"""One training step: play, give credit, filter, learn."""

import json
import math
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from random import Random
from typing import Any

import torch

from espalier.base.errors import EspalierError
from espalier.base.keys import derive_seed
from espalier.base.memory import GB, peak_bytes
from espalier.credit.rules import spread
from espalier.evaluate.information import sample_pairs
from espalier.evaluate.problems import Problems
from espalier.learn.learner import Learner
from espalier.model.load import load_policy, save_policy
from espalier.rollout.batch import failures
from espalier.rollout.event_loop import EventLoop
from espalier.run.checkpoints import OPTIMIZER, STATE
from espalier.run.config.model import Config
from espalier.run.diagnostics import information, kl_to_previous
from espalier.run.memory_plan import MemoryPlan, plan_memory
from espalier.run.metrics import rollout_metrics
from espalier.run.players import Players
from espalier.trace.record import Decision, Tree


@dataclass(frozen=True)
class Batch:
    """A step's episodes, with their credit."""

    step: int
    trees: Sequence[Tree]
    advantages: dict[Decision, float]
    metrics: dict[str, Any]

    def cause_of_failure(self, max_failed: float) -> str | None:
        """The commonest error, if more than that share of the episodes failed."""
        errors = failures(self.trees)
        return errors.most_common(1)[0][0] if errors.total() > max_failed * self.metrics["episodes"] else None


class Trainer:
    def __init__(
        self,
        config: Config,
        problems: Problems,
        loop: EventLoop,
        checkpoint: Path | None = None,
        plan: MemoryPlan | None = None,
    ) -> None:
        self.config, self.problems = config, problems
        self.policy = load_policy(config.model, trainable=True, checkpoint=checkpoint, seed=config.run.seed)
        reference = load_policy(config.model) if config.loss.kl and not config.model.lora else None
        self.plan = plan = plan or plan_memory(config, self.policy)
        sampler = config.sampler.model_copy(update={"cache_gb": plan.cache_gb})
        self.players = Players(config, loop, self.policy, sampler)
        self.decoding = self.players.agent(config.rollout).decoding
        self.learner = Learner(
            self.policy, config.loss, config.optim, self.decoding, reference, plan.micro_batch_tokens
        )
        if checkpoint is not None:
            self.learner.optimizer.load(checkpoint / OPTIMIZER)
            state = json.loads((checkpoint / STATE).read_text())
            self.policy.version = state["version"]
            self.learner.max_tokens = min(self.learner.max_tokens, state["micro_batch_tokens"])

    def state(self) -> dict[str, int]:
        """What a checkpoint needs besides the files that `save` writes."""
        return {"version": self.policy.version, "micro_batch_tokens": self.learner.max_tokens}

    def save(self, folder: Path) -> None:
        save_policy(self.policy, folder)
        self.learner.optimizer.save(folder / OPTIMIZER)

    def play(self, step: int) -> Batch:
        """Changes no weight, so it can be abandoned at any moment."""
        start = time.perf_counter()
        problems, overlap = self.problems.for_step(step, self.config.rollout.problems)
        trees = self.players.train_batch(problems, step)
        kept, advantages = self._credit(trees)
        metrics = rollout_metrics(trees) | {
            "groups/kept": kept,
            "validation_draws": overlap,
            "tokens/sampler": self.players.tokens_computed,
            "seconds/rollout": time.perf_counter() - start,
        }
        return Batch(step, trees, advantages, metrics)

    def measure_information(self, batch: Batch, previous: Mapping[str, Any]) -> dict[str, float]:
        settings = self.config.diagnostics
        if not settings.information_every or batch.step % settings.information_every:
            return {}
        rng = Random(derive_seed(self.config.run.seed, batch.step, "information"))
        pairs = sample_pairs(batch.trees, self.players.renderer, settings.information_pairs, rng)
        return information(self.policy, pairs, self.decoding, previous)

    def learn(self, batch: Batch, rate_scale: float = 1.0) -> dict[str, Any]:
        start = time.perf_counter()
        rate = self.config.optim.rate(batch.step, self.config.run.steps) * rate_scale
        metrics = {"lr": rate, **self.learner.step(batch.advantages, rate)}
        if self.config.diagnostics.kl and metrics["updates"]:
            seed = derive_seed(self.config.run.seed, batch.step, "kl")
            budget = int(metrics["tokens/learner"]) // 16
            metrics |= kl_to_previous(self.policy, list(batch.advantages), self.decoding, budget, seed)
        on_gpu = self.policy.device.type == "cuda"
        metrics["peak_memory_gb"] = (torch.cuda.max_memory_allocated() if on_gpu else peak_bytes()) / GB
        return metrics | {"seconds/learn": time.perf_counter() - start}

    def _credit(self, trees: Sequence[Tree]) -> tuple[int, dict[Decision, float]]:
        """The number of groups that pass the filter, and the advantages in them."""
        config = self.config
        if not config.loss.uses_advantages:
            return len(trees), {d: 1.0 for tree in trees for d in tree.decisions if d.error is None}
        kept = sorted(config.filter.keep([spread(tree.returns) for tree in trees]))
        factor = config.filter.factor(len(kept), len(trees))
        advantages: dict[Decision, float] = {}
        for tree in (trees[index] for index in kept):
            credit = config.credit.advantages(tree)
            advantages |= {d: factor * credit[d.id] for d in tree.decisions if d.id in credit}
        if not all(map(math.isfinite, advantages.values())):
            raise EspalierError(f"credit.name={config.credit.name} gave an advantage that is not finite.")
        return len(kept), advantages
