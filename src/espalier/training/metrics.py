"""What a step's trees say about the policy, and what they cost."""

import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from statistics import fmean
from typing import Any

from espalier.config.model import Config
from espalier.credit.rules import signal
from espalier.rollout.failures import successes
from espalier.rollout.functions.warnings import dropped_forks
from espalier.trace.record import Episode, Tree
from espalier.workers.rollouts import Rollouts


class StepCosts:
    """Over however many rollouts and forks the step took."""

    def __init__(self) -> None:
        self.validation_draws = self._tokens = 0
        self._seconds, self._start = 0.0, time.perf_counter()

    @contextmanager
    def counting(self, rollouts: Rollouts) -> Iterator[None]:
        start, computed = time.perf_counter(), rollouts.tokens_computed
        self._start = self._start if self._seconds else start  # the last step's validation is not this one's
        yield
        self._seconds += time.perf_counter() - start
        self._tokens += rollouts.tokens_computed - computed

    def metrics(self) -> dict[str, float]:
        return {
            "validation_draws": self.validation_draws,
            "tokens/sampler": self._tokens,
            "seconds/rollout": self._seconds,
            "seconds": time.perf_counter() - self._start,
        }


def rollout_metrics(trees: Sequence[Tree]) -> dict[str, Any]:
    """Those of all the trees, and under `parts/NAME` those of each part of a mix."""
    row = _of_trees(trees)
    for part in sorted({tree.decisions[0].part for tree in trees} - {""}):
        own = [tree for tree in trees if tree.decisions[0].part == part]
        row |= {
            f"parts/{part}/{name}": value for name, value in {"groups": len(own), **_of_trees(own)}.items()
        }
    return row


def _of_trees(trees: Sequence[Tree]) -> dict[str, Any]:
    """Restarts begin where the outcome was in doubt, so they are counted, and left out of the means."""
    played = [episode for tree in trees for episode in tree.episodes]
    episodes = [episode for episode in played if episode.weight]
    scored = [episode for episode in episodes if episode.parts is not None]
    restarted = {d for e in played for d in e.decisions} - {d for e in episodes for d in e.decisions}
    replies = {
        d: sizes for t in trees for d in t.decisions if (sizes := d.sizes).tokens and d not in restarted
    }
    spreads = [signal(tree) for tree in trees if tree.returns]
    # A part of a mix that only has a teacher gives no rewards, and would add zeros to their mean.
    rewarding = {"", *(e.last.part for e in scored if e.parts and e.last.error is None)}
    unrewarding = {e.last.part for e in scored if e.last.error is None} - rewarding
    rewarded = [episode for episode in scored if episode.last.part not in unrewarding]
    row: dict[str, Any] = {"reward": _over(rewarded, lambda e: e.reward or 0.0) if rewarded else None}
    parts = ([e for e in scored if e.last.part == part] for part in {e.last.part for e in scored})
    if solved := {last: value for own in parts for last, value in successes(own).items()}:
        told = [episode for episode in scored if episode.last in solved]
        row["success"] = _over(told, lambda episode: solved[episode.last])
    if measured := [(d.entropy, sizes.drawn) for d, sizes in replies.items() if d.entropy is not None]:
        row["entropy"] = fmean(*zip(*measured, strict=True))
    row |= {
        "group_std": _mean(spreads),
        "groups/zero_variance": spreads.count(0.0),
        "completed": _over(episodes, lambda episode: episode.last.ending in ("done", "agent_completed")),
        "episodes": len(played),
        "unscored": sum(episode.parts is None for episode in played),
        "failed": sum(episode.last.error is not None for episode in played if episode.parts is not None),
        "turns": _over(episodes, lambda episode: len(episode.decisions)),
        "reply_tokens": _mean([sizes.tokens for sizes in replies.values()]),
        "truncated": _mean([decision.truncated for decision in replies]),
    }
    if restarts := len(played) - len(episodes):
        row["restarts"] = restarts
    if dropped := dropped_forks(trees):
        row["forks_dropped"] = len(dropped)
    for name in sorted({name for episode in rewarded for name in episode.parts or ()}):
        row[f"reward/{name}"] = fmean(
            [(e.parts or {}).get(name, 0.0) for e in rewarded], [e.weight for e in rewarded]
        )
    endings = Counter(episode.last.ending for episode in played if episode.last.ending != "done")
    return row | _env_metrics(episodes) | {f"ended/{cause}": count for cause, count in endings.items()}


def version_lag(trees: Sequence[Tree], versions: Mapping[str, int]) -> dict[str, float]:
    """The updates since the weights that began each reply."""
    replies = (d for tree in trees for d in tree.decisions if d.versions and d.policy in versions)
    lags = [versions[decision.policy] - decision.versions[0][1] for decision in replies]
    return {"version_lag": fmean(lags), "version_lag/max": max(lags)} if lags else {}


def budget_row(config: Config, step: int, trees: Sequence[Tree]) -> dict[str, Any]:
    """For comparing methods at equal cost. Prompt tokens count for every message, as if none were shared."""
    roles: dict[str, Counter[str]] = defaultdict(Counter)
    for d in (decision for tree in trees for decision in tree.decisions):
        counts, sizes = roles[d.role], d.sizes
        counts["messages"] += 1
        counts["prompt_tokens"] += sizes.context + int(d.metrics.get("endpoint/prompt_tokens", 0))
        counts["generated_tokens"] += sizes.tokens + int(d.metrics.get("endpoint/completion_tokens", 0))
    return {
        "step": step,
        "method": config.credit.name,
        "problems": len(trees),
        "fanout": list(config.fanout),
        "evaluator_calls": sum(not tree.children(d) for tree in trees for d in tree.decisions),
        "roles": {name: dict(counts) for name, counts in roles.items()},
    }


def _env_metrics(episodes: Sequence[Episode]) -> dict[str, float]:
    """Averaged over each episode's turns first, so that long episodes do not weigh more."""
    means = defaultdict(list)
    for episode in episodes:
        for name in {name for decision in episode.decisions for name in decision.metrics}:
            mean = fmean(d.metrics[name] for d in episode.decisions if name in d.metrics)
            means[name].append((mean, episode.weight))
    return {f"env/{name}": fmean(*zip(*means[name], strict=True)) for name in sorted(means)}


def _over(episodes: Sequence[Episode], value: Callable[[Episode], float]) -> float:
    return fmean([value(episode) for episode in episodes], [episode.weight for episode in episodes])


def _mean(values: Sequence[float]) -> float | None:
    return fmean(values) if values else None
