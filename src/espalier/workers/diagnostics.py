"""Measurements that need further passes of the model."""

from collections.abc import Mapping, Sequence
from random import Random
from typing import Any

import torch

from espalier.evaluate.information import Pair, measure
from espalier.learn.gradient import kl_estimate
from espalier.learn.scoring import logprobs_of
from espalier.model.decoding import Decoding
from espalier.model.policy import Policy
from espalier.trace.record import Decision

_MOST_TOKENS = 1024
_FEWEST_REPLIES = 8
"""One reply may hold only tokens that the policy is sure of, before the step and after."""


def kl_to_previous(
    policy: Policy, places: Mapping[Decision, int], decoding: Decoding, budget: int, seed: int
) -> dict[str, float]:
    """How far the step moved the policy, from a few random replies, or as many as fit in `budget` tokens.

    `places` are in the whole batch, so that the choice does not depend on how learners share it.
    """
    budget, chosen, parallel = min(budget, _MOST_TOKENS), list[int](), policy.parallel
    own = {place: d for d, place in places.items() if d.logprobs and d.drawn}
    lengths = [(place, len(d.context) + len(d.tokens)) for place, d in own.items()]
    sampled = sorted(pair for share in parallel.gather_shares(lengths) for pair in share)
    for place, length in Random(seed).sample(sampled, len(sampled)):
        budget -= length
        if len(chosen) >= _FEWEST_REPLIES and budget < 0:
            break
        chosen.append(place)
    if not chosen:
        return {}
    now = logprobs_of(policy, [own[place] for place in chosen if place in own], decoding, _MOST_TOKENS)
    total = 0.0
    for decision, after in now.items():
        before = torch.tensor([(decision.logprobs or ())[i] for i in decision.drawn], dtype=torch.float64)
        total += kl_estimate(before, after.cpu()).sum().item()
    return {"kl_to_previous": parallel.total(total) / parallel.total(sum(map(len, now.values())))}


def token_logprobs(
    policy: Policy, decoding: Decoding, max_tokens: int, decisions: Sequence[Decision]
) -> list[list[float]]:
    """For a held-out loss where there is no learner."""
    found = logprobs_of(policy, [d for d in decisions if d.drawn], decoding, max_tokens)
    return [found[d].tolist() if d in found else [] for d in decisions]


def information(
    policy: Policy, pairs: Mapping[str, Sequence[Pair]], decoding: Decoding, previous: Mapping[str, Any]
) -> dict[str, float]:
    """`previous` holds the last value of each metric, for the running mean of the standard deviation."""
    row: dict[str, float] = {}
    for turns, sample in pairs.items():
        prefix = f"information/{turns}"
        row |= {f"{prefix}/{k}": v for k, v in measure(policy, sample, decoding, _MOST_TOKENS).items()}
        for unit in (f"{prefix}/sequence", f"{prefix}/token"):
            std = row[f"{unit}/std"]
            row[f"{unit}/std_ema"] = 0.9 * previous.get(f"{unit}/std_ema", std) + 0.1 * std
            row[f"{unit}/z_ema"] = row[f"{unit}/mi"] / (row[f"{unit}/std_ema"] + 0.001)
    return row
