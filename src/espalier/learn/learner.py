"""One step of learning: from decisions and their advantages to new weights."""

import logging
import warnings
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from statistics import fmean

from torch import Tensor, nn
from transformers.modeling_layers import GradientCheckpointingLayer

from espalier.base.errors import EspalierError, InputError
from espalier.learn.correction import importance_weights, is_corrected
from espalier.learn.gradient import (
    Sums,
    Update,
    accumulate_gradient,
    correlation,
    is_current,
    relative_shares,
)
from espalier.learn.losses import Loss
from espalier.learn.minibatches import counted_replies, minibatches
from espalier.learn.offload import offload_activations, offload_weights, on_device
from espalier.learn.optimizer import Optimizer
from espalier.learn.scoring import logprobs_of
from espalier.learn.settings import OptimSettings
from espalier.model.decoding import Decoding
from espalier.model.hardware import is_out_of_memory
from espalier.model.policy import Policy
from espalier.trace.advantage import AnyAdvantage, is_zero
from espalier.trace.record import Decision
from espalier.trace.routes import covered

_log = logging.getLogger(__name__)

_FEWEST_TOKENS = 16


class Learner:
    def __init__(
        self,
        policy: Policy,
        loss: Loss,
        settings: OptimSettings,
        decoding: Decoding,
        reference: Policy | None = None,
        max_tokens: int = 1024,
    ) -> None:
        """`reference` is the starting model, for KL. With LoRA it is the policy without its adapters."""
        self.optimizer = Optimizer(policy, settings)
        self.max_tokens = max_tokens
        self._policy, self._loss, self._settings = policy, loss, settings
        self._decoding, self._reference = decoding, reference
        self._layers = _enable_checkpointing(policy) if settings.checkpointing else []
        if settings.offloads("activations"):
            offload_activations(self._layers, policy.device)
        if settings.offloads("reference") and reference is not None:
            offload_weights(reference)

    def step(
        self,
        advantages: Mapping[Decision, AnyAdvantage],
        rate: float,
        kl: float | None = None,
        shares: Mapping[Decision, float] | None = None,
        places: Mapping[Decision, int] | None = None,
    ) -> dict[str, float]:
        """Train on the decisions, which come in the order of their trees.

        `kl` replaces `loss.kl`. `shares` are the decisions' shares of their trees, by default 1.
        A sharded learner gets some of the batch, with their `places` in it, and the metrics of all of it.
        """
        loss = self._loss = self._loss if kl is None else self._loss.model_copy(update={"kl": kl})
        parallel, counted = self._policy.parallel, counted_replies(loss, advantages)
        always = bool(loss.kl or loss.entropy or not loss.uses_advantages)
        reference = self.reference_logprobs(counted) if loss.kl and parallel.for_any(counted) else {}
        parts = minibatches(loss, self._settings, counted, places, parallel)
        taught = [d for d in counted if always or not is_zero(advantages[d])]
        corrected = parallel.for_any(is_corrected(loss, taught, self._policy.version))
        old = self._old_logprobs(taught, len(parts) * self._settings.epochs, corrected)
        weights = importance_weights(loss, old) if corrected else {}
        relative = relative_shares(loss, {d: (shares or {}).get(d, 1.0) for d in counted}, parallel)
        shared, needed = (reference, old, self._policy.version, weights, relative), set(taught)
        updates = [
            Update({d: advantages[d] for d in part}, [d for d in part if d in needed], *shared)
            for part in parts
        ]
        updates = [update for update in updates if parallel.for_any(update.needed)] * self._settings.epochs
        sums: Sums = defaultdict(float)
        norms = []
        for update in updates:
            for name, value in self.gradient(update).items():
                sums[name] += value
            norms.append(self.optimizer.step(rate))
        flat = sum(len(d.context) + d.drawn[-1] for update in updates for d in update.needed)
        metrics = {
            "loss": sums["loss"] / max(1, len(updates)),
            "grad_norm": fmean(norms) if norms else 0.0,
            "updates": len(updates),
            "tokens/flat": parallel.total(flat),
            "tokens/learner": int(sums["computed"]),
        }
        means = {"logprob_gap": ("gap", "gap_tokens"), "kl_to_start": ("kl", "kl_tokens")}
        metrics |= correlation(sums)
        if sums["weights^2"]:
            metrics["ess"] = sums["weights^1"] ** 2 / sums["weights^0"] / sums["weights^2"]
        if self._policy.routers is not None and parallel.for_any(counted):
            known, tokens = map(parallel.total, covered(counted))
            metrics["routing_coverage"] = known / max(1, tokens)
        return metrics | {name: sums[total] / sums[n] for name, (total, n) in means.items() if sums[n]}

    def gradient(self, update: Update) -> Sums:
        """When memory runs out, start again with smaller micro-batches, which give the same gradient.

        If one of several learners runs out, all of them start again.
        """
        while True:
            try:
                with self._recomputing():
                    return accumulate_gradient(
                        self._policy, self._loss, self._decoding, update, self.max_tokens
                    )
            except (MemoryError, RuntimeError) as error:
                if not is_out_of_memory(error):
                    raise
            with self._recomputing():  # outside the handler, whose error holds on to the pass's tensors
                self._policy.parallel.recover()
            self.optimizer.drop_gradient()
            self._shrink(update.needed)

    def reference_logprobs(self, decisions: Sequence[Decision]) -> dict[Decision, Tensor]:
        if self._policy.adapter is None:
            assert self._reference is not None
            with on_device(self._reference, self._policy.device):
                return logprobs_of(self._reference, decisions, self._decoding, self.max_tokens)
        with self._policy.adapter.disable_adapter():
            return logprobs_of(self._policy, decisions, self._decoding, self.max_tokens)

    def _old_logprobs(
        self, decisions: Sequence[Decision], updates: int, corrected: bool
    ) -> dict[Decision, Tensor]:
        """GSPO's range is narrower than the gap between two engines, so it too needs the learner's own."""
        for_any, version = self._policy.parallel.for_any, self._policy.version
        will_differ = updates > 1 or for_any(not all(is_current(d, version) for d in decisions))
        if for_any(decisions) and (corrected or (self._loss.has_sequence_ratio and will_differ)):
            return logprobs_of(self._policy, decisions, self._decoding, self.max_tokens)
        return {}

    def _shrink(self, decisions: Sequence[Decision]) -> None:
        own = max((len(decision.context) + len(decision.tokens) for decision in decisions), default=0)
        longest = max(self._policy.parallel.gather(own))
        if self.max_tokens > (_FEWEST_TOKENS if self._policy.uses_trie else longest):  # a flat row is not cut
            self.max_tokens //= 2
            _log.warning("Out of memory while learning. Trying again with %d tokens a pass.", self.max_tokens)
        elif not self._layers and self._policy.lm.supports_gradient_checkpointing:
            self._layers = _enable_checkpointing(self._policy)
            _log.warning("Out of memory while learning. Trying again with optim.checkpointing=true.")
        else:
            raise EspalierError(
                f"Out of memory while learning from a single reply of {longest} tokens with its context. "
                "Lower rollout.max_tokens or rollout.context and go on with --resume, or start a new run "
                "with model.lora=true."
            )

    @contextmanager
    def _recomputing(self) -> Iterator[None]:
        """transformers recomputes a layer only in training mode. Its parts stay out of that mode."""
        for layer in self._layers:
            layer.training = True
        try:
            yield
        finally:
            for layer in self._layers:
                layer.training = False


def _enable_checkpointing(policy: Policy) -> list[nn.Module]:
    if not policy.lm.supports_gradient_checkpointing:
        raise InputError(f"{policy.lm.name_or_path} cannot recompute layers. Set optim.checkpointing=false.")
    with warnings.catch_warnings():  # older versions of transformers have this name only
        warnings.filterwarnings("ignore", "`gradient_checkpointing_enable` is deprecated")
        policy.lm.gradient_checkpointing_enable({"use_reentrant": False})
    policy.lm.disable_input_require_grads()  # frozen layers at the bottom need no backward pass
    layers = [module for module in policy.lm.modules() if isinstance(module, GradientCheckpointingLayer)]
    for layer in layers:
        for name, value in vars(layer).items():
            if "dropout" in name and isinstance(value, float):
                setattr(layer, name, 0.0)
    return layers
