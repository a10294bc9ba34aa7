"""One row of a user's file as a row of the log. In a CSV file, every value comes as text."""

import json
import math
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from espalier.base.errors import InputError
from espalier.data.table import shorten
from espalier.online.log import calls
from espalier.online.log.rows import LoggedFeedback, LogRow
from espalier.online.log.times import time_in

_SWITCHES = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}
_TOLD = ("correct", "good", "reward", "outcome")


def decision_of(values: Mapping[str, Any], id: str, actions: Collection[str]) -> LogRow:
    if "context" not in values:
        raise InputError("The row has no context, and no decision has its id. Give its text, or remove it.")
    text, explore = calls.as_text(values["context"]), _switch(values, "explore") is not False
    row = calls.checked_call(
        id, text, actions, names(values.get("allowed"), actions), explore, name(values.get("person"))
    )
    action = (
        None
        if "action" not in values
        else calls.checked_actions([action_named(values["action"], actions)], actions)[0]
    )
    behaviour, probability = _behaviour(values, actions), _number(values, "probability")
    if action is None and (behaviour or probability is not None):
        raise InputError("The row has a probability, but no action. Name the action that was taken.")
    if action is not None and action not in (row.allowed or actions):
        raise InputError(f"The action {action!r} is not among those allowed. Correct either.")
    if behaviour is not None:
        own = behaviour.get(str(action), 0.0)
        if not math.isclose(probability := own if probability is None else probability, own, abs_tol=5e-3):
            raise InputError(f"The probability is {probability}, but behaviour has {own}. Correct either.")
        if outside := [
            one for one, share in behaviour.items() if share and one not in (row.allowed or actions)
        ]:
            raise InputError(
                f"behaviour gives {outside[0]!r} a chance, but it is not allowed. Correct either."
            )
        behaviour[str(action)] = probability  # it may have been rounded there, even to 0
    if probability is not None and not 0 < probability <= 1:
        raise InputError(
            f"The probability {probability:g} is outside (0, 1]. Give the chance with which the action was "
            "taken, which is 1 if there was no draw."
        )
    return replace(
        row,
        time=time_in(values, "time"),
        action=action,
        probability=probability,
        explored=_switch(values, "explored"),
        behaviour=behaviour,
        lessons_seen=int(_number(values, "lessons_seen") or 0),
        step=int(_number(values, "step") != 0),
    )


def feedback_in(values: Mapping[str, Any], row: LogRow, actions: Collection[str]) -> LoggedFeedback | None:
    if not any(key in values for key in _TOLD):
        return None
    correct, outcome = names(values.get("correct"), actions), name(values.get("outcome"), strips=False)
    told = calls.checked_feedback(
        row, actions, correct, _switch(values, "good"), _number(values, "reward"), outcome
    )
    fate = "reset" if values.get("fate") == "reset" else None
    return replace(told, time=time_in(values, "heard"), lesson=int(_number(values, "lesson") or 0), fate=fate)


def earlier_in(values: Mapping[str, Any]) -> list[dict[str, Any]]:
    """The parts of feedback that came before the row's own."""
    parts = nested(values.get("earlier", []))
    if not (isinstance(parts, list) and all(isinstance(part, dict) for part in parts)):
        raise InputError(f"earlier={shorten(parts)} is not as it was exported. Empty that cell.")
    return [{key: value for key, value in part.items() if value is not None} for part in parts]


def name(value: Any, *, strips: bool = True) -> Any:
    """A table may hold a name such as 7 as a number, and as 7.0 in a column with gaps."""
    if isinstance(value, int | float) and not isinstance(value, bool):
        return str(int(value) if float(value).is_integer() else value)
    return value.strip() if strips and isinstance(value, str) else value


def action_named(value: Any, actions: Collection[str]) -> Any:
    """In any case, if that leaves no doubt."""
    alike = [one for one in actions if one.casefold() == str(name(value)).casefold()]
    return alike[0] if len(alike) == 1 else name(value)


def names(value: Any, actions: Collection[str] = ()) -> list[Any] | None:
    if value is None:
        return None
    value = value if isinstance(value, str) and value in actions else nested(value)
    return [action_named(one, actions) for one in (value if isinstance(value, list | tuple) else [value])]


def nested(value: Any) -> Any:
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        with suppress(ValueError, RecursionError):
            return json.loads(value)
    return value


def _number(values: Mapping[str, Any], key: str) -> float | None:
    if (value := values.get(key)) is None:
        return None
    with suppress(OverflowError, TypeError, ValueError):
        text = str(int(value) if isinstance(value, bool) else value).strip().replace("\N{MINUS SIGN}", "-")
        if math.isfinite(number := float(text[:-1]) / 100 if text.endswith("%") else float(text)):
            return number
    raise InputError(f"{key}={shorten(value)} is not a number. Write one, as in 0.25, or nothing.")


def _switch(values: Mapping[str, Any], key: str) -> bool | None:
    if (value := values.get(key)) is None:
        return None
    if (word := str(name(value)).lower()) not in _SWITCHES:
        raise InputError(f"{key}={shorten(value)} is not valid. Write true or false, or nothing.")
    return _SWITCHES[word]


def _behaviour(values: Mapping[str, Any], actions: Collection[str]) -> dict[str, float] | None:
    if (given := nested(values.get("behaviour"))) is None:
        return None
    if isinstance(given, dict):
        shares = {action_named(action, actions): _number(given, action) or 0.0 for action in given}
        calls.checked_actions(list(shares), actions)
        if math.isclose(sum(shares.values()), 1, abs_tol=0.01) and min(shares.values()) >= 0:
            return shares
    raise InputError(
        f"behaviour={shorten(given)} is not a distribution. Give probabilities that add up to 1, as in "
        '{"a": 0.9, "b": 0.1}, or nothing.'
    )
