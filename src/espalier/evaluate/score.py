"""From the episodes of an evaluation to a score."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from math import sqrt
from statistics import fmean, pstdev
from typing import Any, Self

from espalier.evaluate.statistics import mean_interval, pass_at, wilson_interval
from espalier.rollout.failures import failures, successes
from espalier.trace.record import Episode, Tree

KL_TO_TEACHER = "kl_to_teacher"
NEGATED = {"loss": "minus the held-out loss", KL_TO_TEACHER: "minus the KL to the teacher"}
"""What a score is called under the measures for which less is better."""


@dataclass(frozen=True)
class Score:
    score: float | None
    """The success rate, or else the mean return, or minus a held-out loss. None if it is not available."""
    n: int
    """The problems that were scored."""
    low: float | None = None
    high: float | None = None
    """With `low`, a 95% interval. It covers the choice of problems, not the luck of a training run."""
    details: dict[str, Any] = field(default_factory=dict)
    by_problem: dict[str, float] = field(default_factory=dict, repr=False)
    rewards: dict[str, list[float]] = field(default_factory=dict, repr=False)
    """The return of each sample of each problem."""

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> Self:
        """What `to_dict` gave, as a run's summary holds it."""
        own = ("score", "n", "low", "high")
        details = {name: value for name, value in values.items() if name not in own}
        return cls(**{name: values[name] for name in own}, details=details)

    def to_dict(self) -> dict[str, Any]:
        return {"score": self.score, "n": self.n, "low": self.low, "high": self.high, **self.details}

    @property
    def parts(self) -> dict[str, "Score"]:
        """Of a mix, the score of each part."""
        return {name: Score.from_dict(own) for name, own in self.details.get("parts", {}).items()}

    def __str__(self) -> str:
        if parts := self.parts:
            return "\n  ".join([self._of_parts(), *(f"{name}: {score}" for name, score in parts.items())])
        if (kl := self.details.get(KL_TO_TEACHER)) is None:
            return self._of_rewards()
        interval = "" if kl["low"] is None else f" ({kl['low']:.3g} to {kl['high']:.3g})"
        taught = f"KL to the teacher {kl['mean']:.3g}{interval} over {kl['n']}"
        return taught if self.details.get("measure") == KL_TO_TEACHER else f"{self._of_rewards()}; {taught}"

    def _interval(self, form: str) -> str:
        """Equal returns give Student's interval no width, which would read as certainty."""
        return "" if self.low == self.high else f" ({form.format(self.low)} to {form.format(self.high)})"

    def _of_parts(self) -> str:
        if self.score is None:
            return "not available for the whole mix"
        if self.details["measure"] == "loss":
            return f"{self._of_rewards()}, the weighted mean of the parts"
        form = "{:.1%}" if self.details["measure"] == "success" else "{:.4g}"
        interval = self._interval(form)
        units = ", whose units differ" * (self.details["measure"] == "mixed")
        what = f"{name} " if (name := NEGATED.get(self.details["measure"])) else ""
        return f"{what}{form.format(self.score)}{interval}, the weighted mean of the parts{units}"

    def _of_rewards(self) -> str:
        if self.score is None:
            return f"not available: {self.details['reason']}"
        if self.details["measure"] == "loss":
            bounds = "" if self.low is None else f" ({abs(self.high or 0):.4g} to {-self.low:.4g})"
            return f"loss {-self.score:.4g}{bounds} over {self.details['tokens']} tokens of {self.n} problems"
        is_rate = self.details["measure"] == "success"
        form = "{:.1%}" if is_rate else "{:.4g}"
        if (k := self.details.get("samples", 1)) > 1:
            what = f"avg@{k} over {self.n} problems, pass@{k} {self.details['pass_at'][str(k)]:.1%}"
        else:
            what = (
                f"solved, {self.details['solved']} of {self.n}" if is_rate else f"mean return over {self.n}"
            )
        interval = self._interval(form)
        unscored = f", {self.details['unscored']} more unscored" if self.details["unscored"] else ""
        if causes := self.details.get("unscored_by"):
            unscored += (
                f" of {self.details['total']} ({', '.join(f'{n} {why}' for why, n in causes.items())})"
            )
        failed = ", ".join(f"{n} {why}" for why, n in self.details.get("failed_by", {}).items())
        what += f", with {self.details['failed']} failed ({failed})" if failed else ""
        if silent := self.details.get("no_success_reported"):
            what += f", {silent} more did not report `success`"
        return f"{form.format(self.score)}{interval} {what}{unscored}"


def score_trees(trees: Sequence[Tree], banks: int = 1) -> Score:
    """Each tree holds a problem's samples. A failed one counts, and an unscored one is counted apart."""
    episodes = [episode for tree in trees for episode in tree.episodes]
    scored = [episode for episode in episodes if episode.reward is not None]
    unscored = len(episodes) - len(scored)
    if unscored > len(scored) or not scored:
        cause = next(iter(failures(trees).most_common(1)), ("they got no reward", 0))[0]
        return Score(
            None, 0, details={"reason": f"{unscored} of {len(episodes)} episodes are unscored: {cause}"}
        )
    solved, failed = successes(scored), [episode for episode in scored if episode.last.error is not None]
    if not (is_rate := bool(solved)) and len(failed) == len(scored):  # nothing shows the scale of returns
        cause = failures(trees).most_common(1)[0][0]
        return Score(None, 0, details={"reason": f"all {len(failed)} scored episodes failed: {cause}"})
    if not is_rate and not any(episode.parts for episode in scored if episode.last.error is None):
        return Score(None, 0, details={"reason": "no reward is set"})
    # A problem may have only one sample, so a failure ranks with the worst of the whole evaluation.
    returns = {episode.last: episode.reward or 0.0 for episode in scored}
    returns |= dict.fromkeys((episode.last for episode in failed), min(returns.values()))
    measured = {last: float(value) for last, value in solved.items()} if is_rate else returns
    draws = {
        index: own
        for index, tree in enumerate(trees)
        if (own := [measured[episode.last] for episode in tree.episodes if episode.last in measured])
    }
    results = {index: fmean(own) for index, own in draws.items()}
    values, samples = list(results.values()), len(trees[0].episodes)
    failed_by = Counter(episode.last.ending for episode in failed)
    details: dict[str, Any] = {
        "measure": "success" if is_rate else "return",
        "stderr": pstdev(values) / sqrt(len(values)),
        "unscored": unscored,
        **_unscored_by_cause(episodes),
        **({"failed": len(failed), "failed_by": dict(failed_by)} if failed else {}),
        **({"no_success_reported": silent} if (silent := len(scored) - len(measured)) else {}),
        "mean_return": fmean(returns.values()),
        **_replies(scored),
    }
    if samples > 1:
        details |= _over_samples(list(draws.values()), samples, is_rate)
    elif is_rate:
        details["solved"] = round(sum(values))
    if banks > 1:
        parts = [[v for i, v in results.items() if i * banks // len(trees) == bank] for bank in range(banks)]
        details["banks"] = [{"total": sum(part), "n": len(part)} for part in parts]
    # Equal means would make Student's interval empty. For means of draws, Wilson's errs on the wide side.
    use_wilson = is_rate and (samples == 1 or len(set(values)) == 1)
    low, high = wilson_interval(sum(values), len(values)) if use_wilson else mean_interval(values)
    if is_rate and low is not None and high is not None:
        low, high = max(0.0, low), min(1.0, high)
    ids = {index: trees[index].decisions[0].problem for index in draws}
    by_problem = {ids[index]: value for index, value in results.items()}
    rewards = {ids[index]: trees[index].returns for index in draws}
    return Score(fmean(values), len(values), low, high, details, by_problem, rewards)


def _unscored_by_cause(episodes: Sequence[Episode]) -> dict[str, Any]:
    causes = Counter(episode.last.ending for episode in episodes if episode.reward is None)
    return {"total": len(episodes), "unscored_by": dict(causes)} if causes else {}


def _replies(episodes: Sequence[Episode]) -> dict[str, Any]:
    """Of each episode's last reply."""
    last = [episode.last for episode in episodes]
    names = sorted({name for decision in last for name in decision.metrics})
    return {
        "reply_tokens": fmean(decision.sizes.tokens for decision in last),
        "truncated": fmean(decision.truncated for decision in last),
        "metrics": {name: fmean(d.metrics[name] for d in last if name in d.metrics) for name in names},
    }


def _over_samples(draws: Sequence[Sequence[float]], samples: int, is_rate: bool) -> dict[str, Any]:
    """Where no success is reported, a sample passes with a return of 1 or more."""
    right = [sum(value >= 1 for value in own) for own in draws]
    counts = list(zip(map(len, draws), right, strict=True))
    ks = sorted({samples, *(2**power for power in range(samples.bit_length()))})
    details: dict[str, Any] = {
        "samples": samples,
        "pass_at": {str(k): fmean(pass_at(min(k, n), n, good) for n, good in counts) for k in ks},
    }
    if is_rate:
        details["wilson_over_draws"] = wilson_interval(sum(right), sum(map(len, draws)))
    return details
