"""Which decisions of a log can be scored, and what their feedback says of each action."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np

from espalier.base.errors import InputError
from espalier.online.estimates.missing import count_settled, sign_of_telling_silence
from espalier.online.log.rows import LoggedFeedback, LogRow

_SILENCES = {
    "right": LoggedFeedback(good=True),
    "wrong": LoggedFeedback(good=False),
    "random": None,
    "unknown": None,
}


@dataclass(frozen=True)
class Outcomes:
    rows: list[LogRow]
    """The decisions to score."""
    bounds: list[list[tuple[float, float]]]
    """For each of them and each action, the least and the most that its outcome can be, from 0 to 1."""
    measure: str
    scale: tuple[float, float]
    """What outcomes of 0 and 1 stand for."""
    recent: int
    """The latest decisions, which are left out as their feedback may still come."""
    silent: int
    """The earlier decisions without feedback."""
    refusal: str | None
    """Why those cannot be left out, if the user has not said what they mean."""


def read_outcomes(
    decisions: Sequence[LogRow],
    actions: Sequence[str],
    good_above: float,
    measure: str | None,
    silence: str | float | None,
) -> Outcomes:
    assumed, told = _assumed(silence), [row.latest for row in decisions]
    if measure not in (None, "accuracy", "reward"):
        raise InputError(f"--measure {measure} is not valid. Give accuracy or reward.")
    if measure is None:
        parts = filter(None, [*told, assumed])
        measure = "reward" if all(one.correct is None and one.good is None for one in parts) else "accuracy"
    if measure == "reward":
        if all(part.reward is None for part in told if part):
            assumed, told = _good_as_reward(assumed), [*map(_good_as_reward, told)]
        if assumed and assumed.reward is None:
            raise InputError(f"--silence {silence} is no reward. Give the number that silence stands for.")
        told = [part if part and part.reward is not None else None for part in told]
    if not any(told):
        lacking = "a reward" if any(row.feedback for row in decisions) else "feedback"
        raise InputError(f"None of the {len(decisions):,} decisions has {lacking}. Send some first.")
    is_heard = np.array([part is not None for part in told])
    end = count_settled(decisions, is_heard)
    rows, is_heard = list(decisions[:end]), is_heard[:end]
    told = [part or assumed for part in told[:end]]
    scale = _scale([part.reward or 0.0 for part in told if part]) if measure == "reward" else (0.0, 1.0)

    def bounds_of(row: LogRow, part: LoggedFeedback | None) -> list[tuple[float, float]]:
        if part is None:
            return [(0, 1)] * len(actions)
        if measure == "reward":
            share = ((part.reward or 0.0) - scale[0]) / (scale[1] - scale[0])
            return [(share, share) if one == row.action else (0, 1) for one in actions]
        right = set(part.right_actions(row.action, actions, good_above))
        return [(len(right) == 1, 1) if one in right else (0, 0) for one in actions]

    bounds, refusal = list(map(bounds_of, rows, told)), None
    if silence in (None, "random"):
        own = [each[actions.index(str(row.action))] for row, each in zip(rows, bounds, strict=True)]
        if silence is None and (sign := sign_of_telling_silence(rows, is_heard, own)):
            refusal = (
                f"{sign}, so the decisions with feedback are no fair sample. Say what silence means, "
                "with --silence right, wrong, random or a reward. Or else have those decisions labelled."
            )
        else:
            rows = [row for row, heard in zip(rows, is_heard, strict=True) if heard]
            bounds = [each for each, heard in zip(bounds, is_heard, strict=True) if heard]
    return Outcomes(rows, bounds, measure, scale, len(decisions) - end, int((~is_heard).sum()), refusal)


def _good_as_reward(part: LoggedFeedback | None) -> LoggedFeedback | None:
    return part if part is None or part.good is None else replace(part, reward=float(part.good))


def _assumed(silence: str | float | None) -> LoggedFeedback | None:
    if silence is None or silence in _SILENCES:
        return _SILENCES.get(str(silence))
    with suppress(TypeError, ValueError):
        if math.isfinite(reward := float(silence)):
            return LoggedFeedback(reward=reward)
    raise InputError(f"--silence {silence} is not valid. Give right, wrong, random, unknown or a reward.")


def _scale(rewards: Sequence[float]) -> tuple[float, float]:
    low, high = min(rewards), max(rewards)
    return (low, high) if low < high else (min(low, 0.0), max(high, 1.0))
