"""A 95% interval for a mean whose terms may be rare and large, as weighted outcomes are."""

from statistics import NormalDist

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]

_CRITICAL = NormalDist().inv_cdf(0.975) ** 2 / 2
_UNSEEN = 0.5


def lower_bound(terms: Floats, extreme: float) -> float:
    """By empirical likelihood, which follows the skew of the terms and lets each depend on earlier ones.

    A log in which no heavy weight was drawn looks surer than it is. So half a term is added at
    `extreme`, where such a draw would have fallen.
    """
    from scipy.optimize import brentq

    points, counts = np.append(terms, extreme), np.append(np.ones(len(terms)), _UNSEEN)
    gaps, total = points - points.min(), counts.sum()
    if gaps.max() < 1e-12:
        return float(points.min())

    def tilted(log_shift: float) -> Floats:
        """The likeliest shares of the points, times their number, for some lower mean."""
        shares: Floats = 1 / (gaps + gaps.max() * np.exp(log_shift))
        shares *= total / float(counts @ shares)
        return shares

    found = brentq(lambda shift: counts @ np.log(tilted(shift)) + _CRITICAL, -40, 15, xtol=1e-4)
    return float(counts @ (tilted(found) * points) / total)


def upper_bound(terms: Floats, extreme: float) -> float:
    return -lower_bound(-terms, -extreme)
