"""The learner of each trained policy, and the weight of the KL penalty that they share."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
import torch.distributed as dist
from safetensors.torch import save_file

from espalier.base.keys import derive_seed
from espalier.base.memory import GB, peak_bytes
from espalier.config.model import Config
from espalier.config.policies import owner
from espalier.evaluate.information import Pair
from espalier.learn.distillation import Comparison, follow
from espalier.learn.gradient import kl_estimate
from espalier.learn.learner import Learner
from espalier.learn.scoring import logprobs_of
from espalier.model.save import gathered, save_policy
from espalier.rundir.checkpoints import OPTIMIZER, TEACHER, read_state
from espalier.sample.protocol import TRAINED
from espalier.sample.vllm_proof import Probe
from espalier.sample.vllm_transfer import Sender
from espalier.trace.advantage import AnyAdvantage
from espalier.trace.record import Decision
from espalier.workers.diagnostics import information, kl_to_previous
from espalier.workers.memory_plan import MemoryPlan, plan_memory
from espalier.workers.policies import Policies
from espalier.workers.teachers import Teachers

_SUMMED = ("updates", "tokens/flat", "tokens/learner")


def plan_together(config: Config, checkpoint: Path | None) -> MemoryPlan:
    """Sharded learners must make alike passes, so all take the plan of the one with the least memory."""
    plans = [own := plan_memory(config, checkpoint)] * config.cluster.learners
    if len(plans) > 1:
        dist.all_gather_object(plans, own)
    return min(plans, key=lambda plan: plan.memory)


class Learners:
    def __init__(self, config: Config, policies: Policies, max_tokens: int, checkpoint: Path | None) -> None:
        self._config, self._policies, self._decoding = config, policies, config.rollout.decoding
        self.kl_weight = config.loss.kl
        self.by_name: dict[str, Learner] = {}
        for name in policies.trained:
            reference = policies.start(policies.settings[name]) if config.needs_reference else None
            optim = config.optim
            if reference in policies.values():  # a frozen role samples from it, so it stays on the device
                optim = optim.model_copy(update={"offload": tuple({*(optim.offload or ())} - {"reference"})})
            self.by_name[name] = Learner(
                policies[name], config.loss, optim, self._decoding, reference, max_tokens
            )
        self._teachers = Teachers(config, policies.teachers, policies)
        self._averages = {
            name: own for name, own in policies.teachers.items() if own.masters and own is not policies[name]
        }
        self._probes: dict[str, Probe] = {}
        self._sender = Sender(policies.main, config.cluster.timeout)
        if checkpoint is not None:
            self._load(checkpoint, read_state(checkpoint))

    def describe(self) -> str:
        policy, size = self._policies.main, self._policies.main.parallel.size
        weights = sum(master.numel() for own in self._policies.values() for master in own.masters.values())
        return (
            f"{self._config.model.name} on {f'{size} x ' * (size > 1)}{policy.device} in "
            f"{str(policy.dtype).removeprefix('torch.')}, "
            f"{'sharing prefixes' if policy.uses_trie else 'on flat rows'}, "
            f"training {weights / 1e6:.1f}M weights."
        )

    def step(
        self,
        advantages: Mapping[Decision, AnyAdvantage],
        shares: Mapping[Decision, float],
        rate: float,
        step: int,
        kl_to_start: float | None,
        places: Sequence[int] | None = None,
    ) -> dict[str, float]:
        """Each policy learns from its own messages. With several, the top figures are sums and means.

        `kl_to_start` is what `kl_penalties` measured, if the penalty is in the reward.
        A sharded learner gets its share of the batch, and the `places` of those decisions in the whole.
        """
        rows, kl = {}, self.kl_weight if self._config.loss.kl_in == "loss" else 0.0
        placed = dict(zip(advantages, range(len(advantages)) if places is None else places, strict=True))
        for name, learner in self.by_name.items():
            own = {decision: value for decision, value in advantages.items() if self._owner(decision) == name}
            row = rows[name] = learner.step(own, rate, kl, shares, placed)
            if name in self._averages and row["updates"]:
                follow(self._averages[name], self._policies[name], self._config.teacher.update_rate)
            if self._config.diagnostics.kl and row["updates"]:
                seed, budget = derive_seed(self._config.run.seed, step, "kl"), int(row["tokens/learner"])
                mine = {decision: placed[decision] for decision in own}
                row |= kl_to_previous(self._policies[name], mine, self._decoding, budget // 16, seed)
        metrics = rows.popitem()[1] if len(rows) == 1 else _combined(rows)
        policy, loss = self._policies.main, self._config.loss
        peak = torch.cuda.max_memory_allocated() if policy.device.type == "cuda" else peak_bytes()
        metrics["peak_memory_gb"] = max(policy.parallel.gather(peak)) / GB
        if loss.kl_target is not None:
            metrics["kl_weight"] = self.kl_weight
            if (measured := metrics.get("kl_to_start", kl_to_start)) is not None:
                error = min(0.2, max(-0.2, measured / loss.kl_target - 1))  # as in Ziegler et al. (2019)
                replies = policy.parallel.total(len(advantages))
                self.kl_weight *= 1 + error * min(1.0, replies / loss.kl_horizon)
        return metrics

    def logprobs(self, decisions: Sequence[Decision], reference: bool = False) -> list[list[float]]:
        """For each token. One that a constraint forced has 0."""
        found: dict[Decision, torch.Tensor] = {}
        for name, learner in self.by_name.items():
            policy = self._policies[name]
            own = [d for d in decisions if d.drawn and self._owner(d) == name]
            if not policy.parallel.for_any(own):
                continue
            if reference and (policy.adapter is not None or self._config.needs_reference):
                found |= learner.reference_logprobs(own)
            else:
                model = self._policies.start(self._policies.settings[name]) if reference else policy
                found |= logprobs_of(model, own, self._decoding, learner.max_tokens)
        drawn = [dict(zip(d.drawn, found[d].tolist(), strict=True)) if d in found else {} for d in decisions]
        return [
            [own.get(i, 0.0) for i in range(len(d.tokens))] for d, own in zip(decisions, drawn, strict=True)
        ]

    def compare_with_teacher(
        self, decisions: Sequence[Decision], hints: Sequence[str]
    ) -> list[Comparison | None]:
        return self._teachers.compare(decisions, hints, self.state()["micro_batch_tokens"])

    def information(
        self, pairs: Mapping[str, Sequence[Pair]], previous: Mapping[str, Any]
    ) -> dict[str, float]:
        return information(self._policies.main, pairs, self._decoding, previous)

    def kl_penalties(self, decisions: Sequence[Decision]) -> tuple[dict[int, float], dict[str, float]]:
        """By their places, what the decisions pay for their tokens' distance from the start."""
        penalties, divergences, parallel = {}, [torch.zeros(0)], self._policies.main.parallel
        for name, learner in self.by_name.items():
            own = {d: index for index, d in enumerate(decisions) if self._owner(d) == name and d.drawn}
            found = learner.reference_logprobs(list(own)) if parallel.for_any(own) else {}
            for decision, reference in found.items():
                sampled = reference.new_tensor([(decision.logprobs or ())[i] for i in decision.drawn])
                penalties[own[decision]] = -self.kl_weight * (sampled - reference).sum().item()
                divergences.append(kl_estimate(sampled, reference).cpu())
        joined = torch.cat(divergences).double()
        total, tokens = parallel.total(joined.sum().item()), parallel.total(len(joined))
        return penalties, {"kl_to_start": total / tokens} if tokens else {}

    def state(self) -> dict[str, Any]:
        return {
            "version": self._policies.main.version,
            "versions": {name: self._policies[name].version for name in self.by_name},
            "micro_batch_tokens": min(learner.max_tokens for learner in self.by_name.values()),
            "kl_weight": self.kl_weight,
        }

    def save(self, checkpoint: Path) -> None:
        for name, learner in self.by_name.items():
            save_policy(self._policies[name], folder := self._policies.folder(checkpoint, name))
            learner.optimizer.save(folder / OPTIMIZER)
            if name in self._averages:
                save_policy(self._averages[name], folder / TEACHER)

    def saved(self, checkpoint: Path) -> None:
        """Only learners that can be lost need to know where their last checkpoint lies."""

    def publish(self, folder: Path, versions: Mapping[str, int]) -> bool:
        """For samplers with weights of their own. False if training has gone past those versions."""
        if versions != self.state()["versions"]:
            return False
        for name in self.by_name:
            policy = self._policies[name]
            dtype = None if policy.adapter else policy.dtype
            if self._config.sampler.engine.reads_checkpoints:
                save_policy(policy, folder / name, dtype)
            elif (weights := gathered(policy, policy.masters, dtype)) is not None:
                (folder / name).mkdir(parents=True, exist_ok=True)
                save_file(weights, folder / name / TRAINED)
        return True

    def write_probes(self, folder: Path) -> None:
        for name in self.by_name:
            policy, last = self._policies[name], self._probes.get(name)
            self._probes[name] = Probe.of(policy, self._config.rollout.context, logprobs_of, last)
            if policy.parallel.rank == 0:
                self._probes[name].write(folder / name)

    def send(self, step: str, *arguments: Any) -> Any:
        """A step of a direct transfer. Its fault is returned, as the learners can go on after it."""
        try:
            return getattr(self._sender, step)(*arguments)
        except Exception as error:
            return error

    def release(self) -> None:
        """Gives what torch keeps for its next tensors back to the GPU, for a sampler on it."""
        self._sender.drop()
        torch.cuda.empty_cache()

    def _owner(self, decision: Decision) -> str | None:
        return owner(decision, self._config, self._policies.trained)

    def _load(self, checkpoint: Path, state: Mapping[str, Any]) -> None:
        self.kl_weight = state.get("kl_weight", self.kl_weight)
        for name, learner in self.by_name.items():
            learner.optimizer.load(self._policies.folder(checkpoint, name) / OPTIMIZER)
            self._policies[name].version = state.get("versions", {}).get(name, state["version"])
            learner.max_tokens = min(learner.max_tokens, state["micro_batch_tokens"])


def _combined(rows: Mapping[str, Mapping[str, float]]) -> dict[str, float]:
    metrics = {f"policy/{name}/{key}": value for name, row in rows.items() for key, value in row.items()}
    for key in dict.fromkeys(key for row in rows.values() for key in row):
        values = [row[key] for row in rows.values() if key in row]
        metrics[key] = sum(values) if key in _SUMMED else fmean(values)
    return metrics
