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


def learning_curve(config: Any, settings: Mapping[str, Any], budget: int, points: int = 1) -> list[Point]:
    """The held-out score after each of so many equal parts of the budget.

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
                curve.append(Point(tokens, turns, episodes, trainer.evaluate().score))
    return curve


def in_points(values: Sequence[float], sign: str = "") -> str:
    """The mean of rates, or of their paired differences, with Student's 95% interval."""
    low, high = mean_interval(values)
    interval = "" if low is None else f" ({100 * low:{sign}.1f} to {100 * high:{sign}.1f})"
    return f"{100 * fmean(values):{sign}.1f}{interval}"
