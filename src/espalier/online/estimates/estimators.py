"""A candidate's mean outcome on logged decisions: by replay, inverse propensity, and doubly robust.

Outcomes are from 0 to 1. What the log leaves open counts as 0 at an interval's lower end and as 1 at its
upper end, so it is never guessed.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from espalier.online.estimates.intervals import Floats

_MOST_FROM_ONE_DECISION = 0.1


@dataclass(frozen=True)
class Evidence:
    """Decisions in the order they were made. Arrays are [decisions, actions] unless they say otherwise."""

    taken: NDArray[np.int64]
    """[decisions]"""
    logging: Floats
    """What the action was drawn from."""
    is_whole: NDArray[np.bool_]
    """[decisions] Where it is false only the taken action's chance was logged, and the rest is a guess."""
    candidate: Floats
    """What the candidate would have drawn from, knowing only what had been heard by then."""
    belief: Floats
    """The candidate's, before it explores."""
    least: Floats
    most: Floats
    """The bounds that the feedback puts on each action's outcome."""

    def __len__(self) -> int:
        return len(self.taken)

    def of_taken(self, values: Floats) -> Floats:
        return values[np.arange(len(self)), self.taken]

    @cached_property
    def is_in_reach(self) -> NDArray[np.bool_]:
        """Whether an action had a chance good enough for its weight to be of use."""
        is_light = self.candidate <= self.logging * max(1, _MOST_FROM_ONE_DECISION * len(self))
        return (self.logging > 0) & (is_light | ~self.is_whole[:, None])

    @cached_property
    def weights(self) -> Floats:
        """What each action would have weighed, had it been taken."""
        return np.where(self.is_in_reach, self.candidate / np.where(self.is_in_reach, self.logging, 1), 0.0)

    @property
    def out_of_reach(self) -> float:
        """The share of the candidate's choices that no weight can speak for."""
        return float(self.candidate[~self.is_in_reach].sum() / len(self))

    @property
    def unjudged(self) -> Floats:
        """[decisions] The candidate's chance of an action whose outcome the feedback leaves open."""
        chances: Floats = (self.candidate * (self.most - self.least)).sum(1)
        return chances

    @property
    def left_open(self) -> float:
        """The share that is out of reach, and that the feedback does not settle either."""
        return float((self.candidate * (self.most - self.least))[~self.is_in_reach].sum() / len(self))

    @property
    def effective_size(self) -> float:
        """From the weights that could have been drawn. Those that were look even if no heavy one came up."""
        squares = (self.logging * self.weights**2).sum()
        return float((self.logging * self.weights).sum() ** 2 / squares) if squares else 0.0


@dataclass(frozen=True)
class Terms:
    """One for each decision. The truth lies between the means of `least` and `most`, but for chance."""

    value: Floats
    least: Floats
    most: Floats
    extremes: tuple[float, float] = (0.0, 1.0)
    """Where a term with a heavy weight falls, after the worst outcome and after the best."""

    def __sub__(self, other: "Terms") -> "Terms":
        extremes = self.extremes[0] - other.extremes[1], self.extremes[1] - other.extremes[0]
        return Terms(self.value - other.value, self.least - other.most, self.most - other.least, extremes)


def logged(evidence: Evidence) -> Terms:
    """The outcomes of the actions that were taken."""
    return _between(evidence.of_taken(evidence.least), evidence.of_taken(evidence.most))


def replay(evidence: Evidence) -> Terms:
    """What the feedback itself says of the candidate's choices. It needs no probability."""
    return _between(*((evidence.candidate * known).sum(1) for known in (evidence.least, evidence.most)))


def inverse_propensity(evidence: Evidence) -> Terms:
    return _weighted(evidence, np.zeros_like(evidence.candidate))


def doubly_robust(evidence: Evidence) -> Terms:
    return _weighted(evidence, predicted_outcomes(evidence))


def predicted_outcomes(evidence: Evidence) -> Floats:
    """A ridge regression on what the two policies think of an action, fitted to earlier decisions only."""
    logging = evidence.logging * evidence.is_whole[:, None]  # a guess would give the taken action away
    columns = [np.ones_like(logging), logging, evidence.candidate, logging * evidence.candidate]
    features = np.stack([*columns, evidence.belief], axis=2)
    seen = features[np.arange(len(evidence)), evidence.taken]
    products, moments = seen[:, :, None] * seen[:, None, :], seen * (logged(evidence).value - 0.5)[:, None]
    slopes = np.linalg.solve(_before(products) + np.eye(seen.shape[1]), _before(moments)[:, :, None])
    predicted: Floats = np.clip(0.5 + (features @ slopes)[:, :, 0], 0, 1)
    return predicted


def _weighted(evidence: Evidence, predicted: Floats) -> Terms:
    weight = evidence.of_taken(evidence.weights)

    def terms(known: Floats, guess: Floats) -> Floats:
        direct: Floats = (evidence.candidate * np.where(evidence.is_in_reach, guess, known)).sum(1)
        return direct + weight * evidence.of_taken(known - guess)

    # Without the whole distribution, an action may have had no chance at all. Its guess then stands
    # uncorrected, so each end of the interval guesses on its own safe side.
    low, high = (np.where(evidence.is_whole[:, None], predicted, safe) for safe in (0.0, 1.0))
    spread = evidence.logging * evidence.weights**2 + 1e-300

    def extreme(outcome: float, guess: Floats) -> float:
        fallen = (evidence.candidate * guess).sum(1, keepdims=True) + evidence.weights * (outcome - guess)
        return float(np.average(fallen, weights=spread))

    value = terms((evidence.least + evidence.most) / 2, predicted)
    extremes = extreme(0, low), extreme(1, high)
    return Terms(value, terms(evidence.least, low), terms(evidence.most, high), extremes)


def _between(least: Floats, most: Floats) -> Terms:
    return Terms((least + most) / 2, least, most)


def _before(values: Floats) -> Floats:
    """The sum of the earlier rows."""
    return np.cumsum(values, axis=0) - values
