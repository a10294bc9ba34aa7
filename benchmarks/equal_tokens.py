"""Training up to a budget of computed tokens, so that methods are compared at equal cost."""

from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any, NamedTuple

import espalier
from espalier.evaluate.statistics import mean_interval


class Point(NamedTuple):
    tokens: int
    """Computed by the sampler and the learner in training. A shared prefix counts once in each."""
    turns: int
    """The steps of the environment."""
    episodes: int
    score: float
    lead: Sequence[float] | None = None
    """The 95% interval of its lead over a scripted rival, paired by problem."""


def learning_curve(
    config: Any, settings: Mapping[str, Any], budget: int, points: int = 1, rival: str | None = None
) -> list[Point]:
    """The held-out score after each of so many equal parts of the budget, on 512 problems until the last.

    Methods differ in the cost of a step, so the learning rate falls to 0 over the tokens, not the steps.
    """
    tokens, turns, episodes, curve = 0, 0, 0, []
    with espalier.Trainer(config, {**settings, "optim.schedule": "constant"}) as trainer:
        while len(curve) < points:
            trees, trainer.rate_scale = trainer.rollout(), max(0, 1 - tokens / budget)
            row = trainer.update(trainer.advantages(trees))
            tokens += row["tokens/sampler"] + row["tokens/learner"]
            turns += sum(len(tree.decisions) for tree in trees)
            episodes += row["episodes"]
            if tokens >= budget * (len(curve) + 1) / points:
                score = trainer.evaluate(trainer.problems.validation[:512] if tokens < budget else None)
                curve.append(Point(tokens, turns, episodes, score.score))
        if rival:
            theirs = trainer.evaluate(player=rival).by_problem
            lead = mean_interval([own - theirs[problem] for problem, own in score.by_problem.items()])
            curve[-1] = curve[-1]._replace(lead=lead)
    return curve


def in_points(values: Sequence[float], sign: str = "") -> str:
    """The mean of rates, or of their paired differences, with Student's 95% interval."""
    low, high = mean_interval(values)
    interval = "" if low is None else f" ({100 * low:{sign}.1f} to {100 * high:{sign}.1f})"
    return f"{100 * fmean(values):{sign}.1f}{interval}"
