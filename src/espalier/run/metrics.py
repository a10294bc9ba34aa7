"""What a step's trees say about the policy."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from statistics import fmean
from typing import Any

from espalier.credit.rules import spread
from espalier.trace.record import Episode, Tree


def rollout_metrics(trees: Sequence[Tree]) -> dict[str, Any]:
    episodes = [episode for tree in trees for episode in tree.episodes]
    scored = [episode for episode in episodes if episode.parts is not None]
    replies = [decision for tree in trees for decision in tree.decisions if decision.tokens]
    spreads = [spread(tree.returns) for tree in trees if tree.returns]
    row: dict[str, Any] = {"reward": _mean([episode.reward or 0.0 for episode in scored])}
    if any(episode.last.success is not None for episode in scored):
        row["success"] = fmean(bool(episode.last.success) for episode in scored)
    if measured := [(d.entropy, len(d.drawn)) for d in replies if d.entropy is not None]:
        row["entropy"] = fmean(*zip(*measured, strict=True))
    row |= {
        "group_std": _mean(spreads),
        "groups/zero_variance": spreads.count(0.0),
        "episodes": len(episodes),
        "unscored": len(episodes) - len(scored),
        "turns": fmean(len(episode.decisions) for episode in episodes),
        "reply_tokens": _mean([len(decision.tokens) for decision in replies]),
        "truncated": _mean([decision.truncated for decision in replies]),
    }
    for name in sorted({name for episode in scored for name in episode.parts or ()}):
        row[f"reward/{name}"] = fmean((episode.parts or {}).get(name, 0.0) for episode in scored)
    endings = Counter(episode.last.ending for episode in episodes if episode.last.ending != "done")
    return row | _env_metrics(episodes) | {f"ended/{cause}": count for cause, count in endings.items()}


def _env_metrics(episodes: Sequence[Episode]) -> dict[str, float]:
    """Averaged over each episode's turns first, so that long episodes do not weigh more."""
    means = defaultdict(list)
    for episode in episodes:
        for name in {name for decision in episode.decisions for name in decision.metrics}:
            means[name].append(fmean(d.metrics[name] for d in episode.decisions if name in d.metrics))
    return {f"env/{name}": fmean(means[name]) for name in sorted(means)}


def _mean(values: Sequence[float]) -> float | None:
    return fmean(values) if values else None
