"""From the episodes of an evaluation to a score."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from math import sqrt
from statistics import fmean, pstdev
from typing import Any

from espalier.evaluate.statistics import mean_interval, wilson_interval
from espalier.rollout.batch import failures
from espalier.trace.record import Tree


@dataclass(frozen=True)
class Score:
    score: float | None
    """The success rate, or the mean return where no success is reported. None if it is not available."""
    n: int
    """The episodes that were scored."""
    low: float | None = None
    high: float | None = None
    """With `low`, a 95% interval. It covers the choice of problems, not the luck of a training run."""
    details: dict[str, Any] = field(default_factory=dict)
    by_problem: dict[str, float] = field(default_factory=dict, repr=False)

    def to_dict(self) -> dict[str, Any]:
        return {"score": self.score, "n": self.n, "low": self.low, "high": self.high, **self.details}

    def __str__(self) -> str:
        if self.score is None:
            return f"not available: {self.details['reason']}"
        is_rate = self.details["measure"] == "success"
        form = "{:.1%}" if is_rate else "{:.4g}"
        what = f"solved, {self.details['solved']} of {self.n}" if is_rate else f"mean return over {self.n}"
        interval = "" if self.low is None else f" ({form.format(self.low)} to {form.format(self.high)})"
        unscored = f", {self.details['unscored']} more unscored" if self.details["unscored"] else ""
        return f"{form.format(self.score)}{interval} {what}{unscored}"


def score_trees(trees: Sequence[Tree], banks: int = 1) -> Score:
    """Each tree holds one episode. An unscored one is counted apart, never as 0."""
    episodes = [tree.episodes[0] for tree in trees]
    scored = {index: episode for index, episode in enumerate(episodes) if episode.reward is not None}
    if 2 * len(scored) < len(episodes) or not scored:
        cause = next(iter(failures(trees).most_common(1)), ("they got no reward", 0))[0]
        return Score(
            None,
            0,
            details={
                "reason": f"{len(episodes) - len(scored)} of {len(episodes)} episodes are unscored: {cause}"
            },
        )
    is_rate = any(episode.last.success is not None for episode in scored.values())
    if not is_rate and not any(episode.parts for episode in scored.values()):
        return Score(None, 0, details={"reason": "no reward is set"})
    results = {i: float(bool(e.last.success)) if is_rate else e.reward or 0.0 for i, e in scored.items()}
    values = list(results.values())
    details: dict[str, Any] = {
        "measure": "success" if is_rate else "return",
        "stderr": pstdev(values) / sqrt(len(values)),
        "unscored": len(episodes) - len(scored),
        "mean_return": fmean(episode.reward or 0.0 for episode in scored.values()),
    }
    if is_rate:
        details["solved"] = round(sum(values))
    if banks > 1:
        parts = [[v for i, v in results.items() if i * banks // len(trees) == bank] for bank in range(banks)]
        details["banks"] = [{"total": sum(part), "n": len(part)} for part in parts]
    low, high = wilson_interval(sum(values), len(values)) if is_rate else mean_interval(values)
    by_problem = {episodes[index].last.problem: value for index, value in results.items()}
    return Score(fmean(values), len(values), low, high, details, by_problem)
