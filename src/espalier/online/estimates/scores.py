"""Each estimate with its interval, or the reason why the log cannot support it."""

import math
from typing import Any

from espalier.online.estimates import estimators
from espalier.online.estimates.estimators import Evidence, Terms
from espalier.online.estimates.intervals import lower_bound, upper_bound

MIN_EFFECTIVE_SIZE = 30
MOST_LEFT_OPEN = 0.05
_MOST_DEVIATIONS = 4.5
_EXACT = 1e-6
_WEIGHTED = {"inverse_propensity": estimators.inverse_propensity, "doubly_robust": estimators.doubly_robust}
_REMEDY = "Have those decisions labelled, or let the learner explore more (its rule's epsilon) for a while."


def score(
    evidence: Evidence, scale: tuple[float, float] = (0.0, 1.0), refusal: str | None = None
) -> dict[str, Any]:
    """`scale` has what outcomes of 0 and 1 stand for. `refusal` is a reason to give no weighted estimate."""
    logged, replay = estimators.logged(evidence), estimators.replay(evidence)
    span = scale[1] - scale[0]

    def summary(terms: Terms, *, is_weighted: bool) -> dict[str, Any]:
        difference = _summary(terms - logged, -1, 0.0, span, is_weighted)
        return _summary(terms, 0, scale[0], span, is_weighted) | {"difference": difference}

    estimates: dict[str, Any] = {"replay": summary(replay, is_weighted=False)}
    refusal = refusal or _refusal(evidence, logged, replay)
    for name, estimator in _WEIGHTED.items():
        estimates[name] = None if refusal else summary(estimator(evidence), is_weighted=True)
    differences = {name: found["difference"] for name, found in estimates.items() if found}
    surest = min(differences, key=lambda name: differences[name]["high"] - differences[name]["low"])
    low, high = differences[surest]["low"], differences[surest]["high"]
    return {
        "logged": _summary(logged, 0, scale[0], span, is_weighted=False),
        **estimates,
        "effective_size": evidence.effective_size,
        "out_of_reach": evidence.out_of_reach,
        "refusal": refusal,
        "verdict": "better" if low > 0 else "worse" if high < 0 else "undecided",
        "verdict_by": surest,
    }


def _summary(terms: Terms, floor: int, origin: float, span: float, is_weighted: bool) -> dict[str, Any]:
    def scaled(share: float) -> float:
        return origin + span * min(1.0, max(floor, float(share)))

    value, least, most = terms.value.mean(), terms.least.mean(), terms.most.mean()
    found = {
        "value": scaled(value) if is_weighted or most - least < _EXACT else None,
        "low": scaled(min(value, lower_bound(terms.least, terms.extremes[0]))),
        "high": scaled(max(value, upper_bound(terms.most, terms.extremes[1]))),
    }
    return found if is_weighted else found | {"at_least": scaled(least), "at_most": scaled(most)}


def _refusal(evidence: Evidence, logged: Terms, replay: Terms) -> str | None:
    size, is_settled = evidence.effective_size, (replay.most - replay.least).mean() <= MOST_LEFT_OPEN
    remedy = "Go by the replay, which leaves little or nothing open." if is_settled else _REMEDY
    # Out of reach, the feedback has to speak for itself. Where it settles all, weights add nothing.
    if (evidence.out_of_reach if is_settled else evidence.left_open) > MOST_LEFT_OPEN:
        unsettled = f", and the feedback leaves {evidence.left_open:.0%} of all open" * (not is_settled)
        return (
            f"{evidence.out_of_reach:.0%} of the candidate's choices are actions that the logged policy had "
            f"no chance, or too little, of taking there{unsettled}. {remedy}"
        )
    if size < MIN_EFFECTIVE_SIZE:
        needed = math.ceil(len(evidence) * MIN_EFFECTIVE_SIZE / max(size, 1e-9))
        return (
            f"The effective sample size is {math.floor(size)}, and {MIN_EFFECTIVE_SIZE} is the least. "
            f"That takes about {needed:,} decisions like these. {remedy}"
        )
    if (vague := (logged.most - logged.least).mean()) > MOST_LEFT_OPEN:
        return (
            f"For {vague:.0%} of the decisions, the feedback does not say whether the action taken was "
            "right. Send one correct action, or good, for those."
        )
    drawn, expected = evidence.of_taken(evidence.weights), (evidence.logging * evidence.weights).sum(1)
    variance = (evidence.logging * evidence.weights**2).sum() - (expected**2).sum()
    if abs(drawn.sum() - expected.sum()) > _MOST_DEVIATIONS * math.sqrt(max(variance, 0) + 1):
        return (
            f"The weights have a mean of {drawn.mean():.2f} where {expected.mean():.2f} is due, so the "
            "actions do not follow their probabilities. Check that those are what the actions were drawn "
            "from, and that no rows were removed by their action or outcome."
        )
    return None
