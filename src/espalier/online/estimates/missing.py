"""Decisions without feedback: whether theirs may still come, and whether its absence tells something."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from espalier.online.log.rows import LogRow

Flags = NDArray[np.bool_]

_IN_TIME = 0.99
_BY_CHANCE = 0.05
_LITTLE_SILENCE = 0.02
_UNEVEN_BY = 0.1
_FALSE_ALARMS = 0.005


def count_settled(rows: Sequence[LogRow], heard: Flags) -> int:
    """How many of the first decisions have had the time for their feedback.

    Bad news may travel faster than good, so what has come for the later ones is no fair sample.
    """
    end = int(np.flatnonzero(heard)[-1]) + 1
    times = [(row.time, row.feedback[0].time) for row in rows if row.feedback]
    pairs = np.array([pair for pair in times if None not in pair], float)
    if not len(pairs):
        return end
    now = max(pairs.max(), *(row.time or 0 for row in rows))
    since = now - np.quantile(pairs[:, 1] - pairs[:, 0], _IN_TIME)
    old = next((place for place, row in enumerate(rows[:end]) if (row.time or 0) > since), end)
    # Labels that are made in one batch have long delays too, but leave the young decisions no emptier.
    for start in (old, (old + end) // 2, (old + 3 * end) // 4):
        is_young = np.arange(end) >= start
        if heard[:old].any() and _chance_of_so_few(heard[:end], is_young) < _BY_CHANCE:
            return old
    return end


def sign_of_telling_silence(
    rows: Sequence[LogRow], heard: Flags, outcomes: Sequence[tuple[float, float]]
) -> str | None:
    """What shows that feedback depends on the action or on its outcome, if anything does."""
    if (share := heard.mean()) >= 1 - _LITTLE_SILENCE:
        return None
    if len(np.unique(np.array(outcomes)[heard], axis=0)) == 1:
        return f"All feedback says the same, and {1 - share:.0%} of the decisions have none"
    taken = np.array([row.action for row in rows])
    groups = {f"decisions for {name!r}": taken == name for name in sorted({str(one) for one in taken})}
    groups["exploratory decisions"] = np.array([bool(row.explored) for row in rows])
    # These go wrong more often, so they stand in for the outcomes that were never heard.
    sureness = np.array([(row.probs or {}).get(str(row.action), row.probability or 1) for row in rows])
    groups["less sure decisions"] = sureness < np.median(sureness)
    for name, inside in sorted(groups.items(), key=lambda one: heard[one[1]].sum() / max(1, one[1].sum())):
        tail = min(_chance_of_so_few(heard, inside), _chance_of_so_few(heard, ~inside))
        if tail * len(groups) < _FALSE_ALARMS:
            own, others = heard[inside].mean(), heard[~inside].mean()
            if abs(own - others) > _UNEVEN_BY * max(own, others):
                return f"Feedback came for {own:.0%} of the {name} and for {others:.0%} of the others"
    return None


def _chance_of_so_few(heard: Flags, inside: Flags) -> float:
    """By Fisher's exact test."""
    from scipy.stats import hypergeom

    return float(hypergeom.cdf(heard[inside].sum(), len(heard), heard.sum(), inside.sum()))
