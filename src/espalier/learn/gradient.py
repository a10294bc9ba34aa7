"""The gradient of one update, the same however it is cut into micro-batches."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from espalier.learn.losses import Loss, LossInputs
from espalier.learn.scoring import chunks, score
from espalier.model.decoding import Decoding
from espalier.model.policy import Policy
from espalier.trace.record import Decision

Sums = defaultdict[str, float]


@dataclass(frozen=True)
class Update:
    advantages: Mapping[Decision, float]
    """Every reply that counts in the average."""
    needed: Sequence[Decision]
    """Those of them that have a gradient."""
    reference: Mapping[Decision, Tensor] = field(default_factory=dict)
    """Log-probs under the starting model, for the KL term."""


def accumulate_gradient(
    policy: Policy, loss: Loss, decoding: Decoding, update: Update, max_tokens: int
) -> Sums:
    """Adds to the weights' gradients, and returns sums for the step's metrics."""
    replies = update.advantages
    divisor = len(replies) if loss.average == "sequence" else sum(len(d.drawn) for d in replies)
    sums: Sums = defaultdict(float)
    for batch, features in policy.passes(update.needed, max_tokens):
        d_features = torch.zeros_like(features, dtype=torch.float32)
        for chunk in chunks(policy, batch):
            nodes = torch.from_numpy(chunk.nodes).to(features.device)
            lines = features.detach()[nodes].requires_grad_()
            logprobs, entropy = score(policy, lines, chunk.decisions, decoding, loss.entropy > 0)
            total = _summed_loss(loss, update, chunk.decisions, logprobs, entropy, policy.version, sums)
            (total / divisor).backward()
            assert lines.grad is not None
            d_features.index_add_(0, nodes, lines.grad.float())
            sums["loss"] += total.item() / divisor
        if features.requires_grad:
            features.backward(d_features.to(features.dtype))
        sums["computed"] += batch.tokens.size
    return sums


def _summed_loss(
    loss: Loss,
    update: Update,
    decisions: Sequence[Decision],
    logprobs: Tensor,
    entropy: Tensor,
    version: int,
    sums: Sums,
) -> Tensor:
    lengths = torch.tensor([len(decision.drawn) for decision in decisions], device=logprobs.device)
    mask = torch.arange(int(lengths.max()), device=logprobs.device) < lengths[:, None]

    def padded(values: Tensor) -> Tensor:
        return values.new_zeros(mask.shape).masked_scatter(mask, values)

    recorded = [d.logprobs[i] if d.logprobs else torch.nan for d in decisions for i in d.drawn]
    sampled, now = logprobs.new_tensor(recorded), logprobs.detach()
    # Under unchanged weights the ratio is 1 by definition; the sampler's figures differ by rounding.
    unchanged = torch.tensor([all(v == version for _, v in d.versions) for d in decisions], device=now.device)
    unchanged = unchanged.repeat_interleave(lengths)
    advantages = logprobs.new_tensor([update.advantages[d] for d in decisions])[:, None].expand(mask.shape)
    inputs = LossInputs(padded(logprobs), padded(torch.where(unchanged, now, sampled)), advantages, mask)
    terms = loss.per_token(inputs)[mask] - loss.entropy * entropy

    gaps = (now - sampled)[unchanged & sampled.isfinite()].abs()
    sums["gap"] += gaps.sum().item()
    sums["gap_tokens"] += len(gaps)
    if loss.kl:
        divergence = kl_estimate(logprobs, torch.cat([update.reference[d] for d in decisions]))
        terms = terms + loss.kl * divergence
        sums["kl"] += divergence.sum().item()
        sums["kl_tokens"] += len(divergence)
    return (terms / lengths.repeat_interleave(lengths) if loss.average == "sequence" else terms).sum()


def kl_estimate(logprobs: Tensor, reference: Tensor) -> Tensor:
    """Schulman's k3, for each token drawn from the policy: never negative, and KL on average."""
    log_ratio = (reference - logprobs).clamp(-20, 20)
    return log_ratio.exp() - log_ratio - 1
