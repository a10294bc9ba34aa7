"""The gradient of one update, the same however it is cut into micro-batches."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from math import fsum

import torch
from torch import Tensor

from espalier.base.errors import InputError
from espalier.base.plugins import blaming
from espalier.learn.losses import Loss, LossInputs
from espalier.learn.scoring import chunks, logprobs_of, score
from espalier.model.decoding import Decoding
from espalier.model.hardware import is_out_of_memory
from espalier.model.parallel import ParallelContext
from espalier.model.policy import Policy
from espalier.trace.advantage import AnyAdvantage, PerToken, at_drawn, attached_to, value_of
from espalier.trace.record import Decision

Sums = defaultdict[str, float]


@dataclass(frozen=True)
class Update:
    """Of a sharded learner, its own part."""

    advantages: Mapping[Decision, AnyAdvantage]
    """Every reply that counts in the average."""
    needed: Sequence[Decision]
    """Those of them that have a gradient."""
    reference: Mapping[Decision, Tensor] = field(default_factory=dict)
    """Log-probs under the starting model, for the KL term."""
    old: Mapping[Decision, Tensor] = field(default_factory=dict)
    old_version: int = 0
    """With `old`, log-probs that the ratios start from in place of the sampler's."""
    weights: Mapping[Decision, Tensor] = field(default_factory=dict)
    """Of each token's loss."""
    shares: Mapping[Decision, float] = field(default_factory=dict)
    """From `relative_shares`. A reply that is left out has 1."""

    def is_fresh(self, decision: Decision, version: int) -> bool:
        """Whether its ratio is 1 by definition. Computed again, it would differ by rounding."""
        return version == self.old_version if decision in self.old else is_current(decision, version)

    def old_logprobs(self, decisions: Sequence[Decision], like: Tensor) -> Tensor:
        """Of their drawn tokens, one after the other."""
        sampled = like.new_tensor(sampled_logprobs(decisions)).split([len(d.drawn) for d in decisions])
        return torch.cat([self.old.get(d, own) for d, own in zip(decisions, sampled, strict=True)])


def units(loss: Loss, decisions: Iterable[Decision]) -> list[list[Decision]]:
    """The replies that are never parted: those of an episode if it weighs as one, or else each alone."""
    found = defaultdict(list)
    for decision in decisions:
        found[decision.line if loss.average == "episode" else decision].append(decision)
    return list(found.values())


def relative_shares(
    loss: Loss, shares: Mapping[Decision, float], parallel: ParallelContext
) -> dict[Decision, float]:
    """The shares of a step's replies, over their mean, which makes the loss a weighted average.

    The mean is the whole step's, or a minibatch that holds only forks would weigh as much as any other.
    """
    sizes = [len(decision.drawn) if loss.average == "token" else 1 for decision in shares]
    weighted = fsum(share * size for share, size in zip(shares.values(), sizes, strict=True))
    mean = parallel.total(weighted) / max(1, parallel.total(sum(sizes)))
    return {decision: share / mean for decision, share in shares.items()}


def accumulate_gradient(
    policy: Policy, loss: Loss, decoding: Decoding, update: Update, max_tokens: int
) -> Sums:
    """Adds to the weights' gradients, and returns sums for the step's metrics."""
    parts = _parts(loss, update, policy.parallel)
    attached = {name for one in update.advantages.values() for name in attached_to(one)}
    names = set[str]().union(*policy.parallel.gather(attached))
    pooled = _pooled_ratios(policy, loss, decoding, update, max_tokens)
    sums: Sums = defaultdict(float)
    for batch, features in policy.passes(update.needed, max_tokens):
        d_features = torch.zeros_like(features, dtype=torch.float32)
        for chunk in chunks(policy, batch):
            nodes = torch.from_numpy(chunk.nodes).to(features.device)
            lines = features.detach()[nodes].requires_grad_()
            logprobs, entropy = score(policy, lines, chunk.decisions, decoding, loss.entropy > 0)
            terms = _token_losses(
                loss, update, chunk.decisions, logprobs, pooled, names, policy.version, sums
            )
            weights = terms.new_tensor([parts[d] for d in chunk.decisions for _ in d.drawn])
            (total := (terms - loss.entropy * entropy) @ weights).backward()
            assert lines.grad is not None
            d_features.index_add_(0, nodes, lines.grad.float())
            sums["loss"] += total.item()
        if features.requires_grad:
            features.backward(d_features.to(features.dtype))
        sums["computed"] += batch.tokens.size / policy.parallel.width
    policy.parallel.add_up_gradients(list(policy.masters.values()))
    everyones: Sums = defaultdict(float)
    for name, value in (item for own in policy.parallel.gather(dict(sums)) for item in own.items()):
        everyones[name] += value
    return everyones


def _parts(loss: Loss, update: Update, parallel: ParallelContext) -> dict[Decision, float]:
    """The weight in the update's loss of each token of a reply."""
    if loss.average == "token":
        tokens = parallel.total(sum(len(d.drawn) for d in update.advantages))
        return {d: update.shares.get(d, 1.0) / tokens for d in update.advantages}
    count = parallel.total(len(alike := units(loss, update.advantages)))
    sizes = [count * sum(len(d.drawn) for d in unit) for unit in alike]
    return {
        d: update.shares.get(d, 1.0) / size for unit, size in zip(alike, sizes, strict=True) for d in unit
    }


def _pooled_ratios(
    policy: Policy, loss: Loss, decoding: Decoding, update: Update, max_tokens: int
) -> dict[Decision, float]:
    """An episode's replies may fall in different passes, so its mean log-ratio takes a pass of its own."""
    if not (loss.has_sequence_ratio and loss.average == "episode"):
        return {}
    stale = [d for d in update.needed if not update.is_fresh(d, policy.version)]
    changes: dict[Decision, float] = {}
    found = logprobs_of(policy, stale, decoding, max_tokens) if policy.parallel.for_any(stale) else {}
    if stale:
        now = torch.cat([found[d] for d in stale])
        parts = (now - update.old_logprobs(stale, now)).split([len(d.drawn) for d in stale])
        changes = dict(zip(stale, torch.stack([part.sum() for part in parts]).tolist(), strict=True))
    pooled: dict[Decision, float] = {}
    for unit in units(loss, update.needed):
        total = sum(changes.get(d, 0.0) for d in unit)
        pooled |= dict.fromkeys(unit, total / sum(len(d.drawn) for d in unit))
    return pooled


def is_current(decision: Decision, version: int) -> bool:
    return all(own == version for _, own in decision.versions)


def sampled_logprobs(decisions: Sequence[Decision]) -> list[float]:
    return [d.logprobs[i] if d.logprobs else torch.nan for d in decisions for i in d.drawn]


def _token_losses(
    loss: Loss,
    update: Update,
    decisions: Sequence[Decision],
    logprobs: Tensor,
    pooled: Mapping[Decision, float],
    names: Collection[str],
    version: int,
    sums: Sums,
) -> Tensor:
    lengths = torch.tensor([len(decision.drawn) for decision in decisions], device=logprobs.device)
    mask = torch.arange(int(lengths.max()), device=logprobs.device) < lengths[:, None]

    def padded(values: Tensor) -> Tensor:
        return values.new_zeros(mask.shape).masked_scatter(mask, values)

    def spread_over_tokens(rows: Iterable[PerToken]) -> Tensor:
        flat = [value for row, d in zip(rows, decisions, strict=True) for value in at_drawn(row, d)]
        return padded(logprobs.new_tensor(flat))

    sampled, now = logprobs.new_tensor(sampled_logprobs(decisions)), logprobs.detach()
    unchanged, fresh = (
        torch.tensor([test(d, version) for d in decisions], device=now.device).repeat_interleave(lengths)
        for test in (is_current, update.is_fresh)
    )
    given = [update.advantages[decision] for decision in decisions]
    advantages = spread_over_tokens(map(value_of, given))
    advantages = advantages.where(mask, advantages[:, :1])  # a loss may read a reply's one number anywhere
    values = {name: spread_over_tokens(attached_to(one).get(name, 0.0) for one in given) for name in names}
    ids = padded(lengths.new_tensor([d.tokens[i] for d in decisions for i in d.drawn]))
    old = torch.where(fresh, now, update.old_logprobs(decisions, now))
    if pooled:
        old = now - now.new_tensor([pooled[d] for d in decisions]).repeat_interleave(lengths)
    terms = _per_token(loss, LossInputs(padded(logprobs), padded(old), advantages, mask, ids, values))[mask]
    weights = (now - sampled).nan_to_num(0.0).clamp(max=20).exp()
    if update.weights:
        terms = terms * (weights := torch.cat([update.weights[d] for d in decisions]))
    for power in range(3):
        sums[f"weights^{power}"] += (weights.double() ** power).sum().item()

    comparable = unchanged & sampled.isfinite()
    _compare(now[comparable].double(), sampled[comparable].double(), sums)
    if loss.kl:
        divergence = kl_estimate(logprobs, torch.cat([update.reference[d] for d in decisions]))
        terms = terms + loss.kl * divergence
        shares = now.new_tensor([update.shares.get(d, 1.0) for d in decisions]).repeat_interleave(lengths)
        sums["kl"] += (divergence * shares).sum().item()
        sums["kl_tokens"] += shares.sum().item()
    return terms


def _per_token(loss: Loss, inputs: LossInputs) -> Tensor:
    setting, shape = f"loss.name={loss.name}", list(inputs.mask.shape)
    with blaming(setting, unless=is_out_of_memory):
        terms: object = loss.per_token(inputs)
    if not isinstance(terms, Tensor) or list(terms.shape) != shape:
        found = f"the shape {list(terms.shape)}" if isinstance(terms, Tensor) else type(terms).__name__
        raise InputError(
            f"{setting} must return a tensor with a loss for each token, shaped as inputs.logprobs. "
            f"It returned {found} for {shape}."
        )
    if not (terms.requires_grad or loss.kl or loss.entropy):
        raise InputError(f"{setting} returned a loss without a gradient. Compute it from inputs.logprobs.")
    return terms


def _compare(ours: Tensor, theirs: Tensor, sums: Sums) -> None:
    terms = {
        "gap": (ours - theirs).abs(),
        "x": ours,
        "y": theirs,
        "xx": ours**2,
        "yy": theirs**2,
        "xy": ours * theirs,
    }
    for name, values in terms.items():
        sums[name] += values.sum().item()
    sums["gap_tokens"] += len(ours)


def correlation(sums: Sums) -> dict[str, float]:
    """Pearson's, between the sampler's log-probs and the learner's under the same weights."""
    xx, yy, xy = (sums["gap_tokens"] * sums[a + b] - sums[a] * sums[b] for a, b in ("xx", "yy", "xy"))
    return {"logprob_correlation": min(1.0, xy / (xx * yy) ** 0.5)} if min(xx, yy) > 1e-9 else {}


def kl_estimate(logprobs: Tensor, reference: Tensor) -> Tensor:
    """Schulman's k3, for each token drawn from the policy: never negative, and KL on average."""
    log_ratio = (reference - logprobs).clamp(-20, 20)
    return log_ratio.expm1() - log_ratio  # exp() - 1 would round a small step to 0
