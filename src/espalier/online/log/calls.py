"""The arguments of a call, checked and put in the form that the log keeps."""

import json
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from espalier.base.errors import InputError, suggest
from espalier.online.log.rows import LoggedFeedback, LogRow

MAX_ID_LENGTH = 200

_plain = partial(json.dumps, ensure_ascii=False, default=str)


class UnknownDecision(InputError):
    """No decision has the id."""


class Contradiction(InputError):
    """The id is taken by something that says otherwise."""


def as_text(context: object, name: str = "context") -> str:
    if isinstance(context, Mapping):
        context = "\n".join(f"{key}: {v if isinstance(v, str) else _plain(v)}" for key, v in context.items())
    if not isinstance(context, str) or not context.strip():
        raise InputError(f"The {name} must be some text, or a mapping from names to values.")
    return _valid(context)


def checked_call(
    id: str, text: str, actions: Collection[str], allowed: object, explore: object, person: object
) -> LogRow:
    if (names := None if allowed is None else checked_actions(allowed, actions)) == ():
        raise InputError("allowed names no action. Name one or more, or leave it out to allow all.")
    if explore not in (True, False):
        raise InputError(f"explore={explore!r} is not valid. Give true or false.")
    whose = None if person is None else checked_person(person)
    return LogRow(id, text, person=whose, allowed=names, explore=bool(explore))


def difference(earlier: LogRow, call: LogRow, context: object) -> str | None:
    """In words, if `call` is no retry of `earlier`."""
    if not is_same_context(context, earlier.context):
        return "another context"
    if earlier.action is None:
        return "a labelled example"
    options = [({*(row.allowed or ())}, row.explore, row.person) for row in (earlier, call)]
    return None if options[0] == options[1] else "a call with another allowed, explore or person"


def is_same_context(context: object, text: str) -> bool:
    """Whether `context` gives `text` in some order of its keys, at any depth. Only the text is stored."""
    if as_text(context) == text:
        return True
    left, rest = dict(context) if isinstance(context, Mapping) else {}, f"{text}\n"
    while left:
        lengths = {key: _length_of_line(rest, key, value) for key, value in left.items()}
        if not lengths[key := max(lengths, key=lambda key: lengths[key])]:
            return False
        del left[key]
        rest = rest[lengths[key] :]
    return not rest


def checked_id(id: object, name: str = "An id") -> str:
    id = str(id) if type(id) is int else id
    if not (isinstance(id, str) and 0 < len(id) <= MAX_ID_LENGTH and id.isprintable()):
        raise InputError(f"{name} is printable text of 1 to {MAX_ID_LENGTH} characters, not {repr(id)[:40]}.")
    return id


def checked_person(person: object) -> str:
    """Spaces around a name must not save a record from its deletion."""
    return checked_id(person.strip() if isinstance(person, str) else person, "A person")


def checked_actions(names: object, actions: Collection[str]) -> tuple[str, ...]:
    """One name or several, in the order of `actions`."""
    given = list(names) if isinstance(names, list | tuple | set | frozenset) else [names]
    for name in given:
        if not isinstance(name, str) or name not in actions:
            raise InputError(f"{repr(name)[:80]} is no action. {suggest(str(name)[:80], actions)}")
    return tuple(one for one in actions if one in given)


def checked_feedback(
    row: LogRow, actions: Collection[str], correct: object, good: Any, reward: Any, outcome: object
) -> LoggedFeedback:
    """An outcome alone can only add to feedback that the row has."""
    label = None if correct is None else checked_actions(correct, actions)
    if good not in (None, True, False):
        raise InputError(f"good={good!r} is not valid. Give true or false.")
    if reward is not None and not (isinstance(reward, int | float) and abs(reward) <= 1e9):
        raise InputError(f"reward={reward!r} is not a finite number within ±1e9. Give one, or none.")
    if reward is None and correct is None and good is None and not (outcome and row.feedback):
        raise InputError("Feedback needs correct, good or reward. If nothing was heard, send none.")
    if row.action is None and (good is not None or (correct is None and not row.feedback)):
        raise InputError("No action was taken, so none was good or bad. Name the right one as correct.")
    told = LoggedFeedback(
        label,
        None if good is None else bool(good),
        None if reward is None else float(reward),
        as_text(outcome, "outcome") if outcome else "",
    )
    if not _meaning(row, told, actions)[0]:
        raise InputError("This feedback leaves no action that could be right. Check correct and good.")
    return told


def joined(row: LogRow, told: LoggedFeedback, actions: Collection[str]) -> LoggedFeedback | None:
    """The row's feedback and `told` as one. None if that says nothing new."""
    if (earlier := row.latest) is None:
        return told
    labels = [one.correct for one in (earlier, told) if one.correct is not None]
    both = replace(
        told,
        correct=tuple(one for one in labels[0] if one in labels[-1]) if labels else None,
        good=earlier.good if told.good is None else told.good,
        reward=earlier.reward if told.reward is None else told.reward,
        outcome=told.outcome or earlier.outcome,
    )
    differ = any(
        getattr(earlier, k) not in (None, "", getattr(both, k)) for k in ("good", "reward", "outcome")
    )
    if differ or not _meaning(row, both, actions)[0]:
        said = json.dumps(described(row, actions))
        raise Contradiction(
            f"Decision {row.id!r} has other feedback, which stands: {said}. To replace it, correct it."
        )
    return None if is_known(row, both, actions) else both


def is_known(row: LogRow, told: LoggedFeedback, actions: Collection[str]) -> bool:
    """Whether the row's feedback says just the same."""
    return row.latest is not None and _meaning(row, row.latest, actions) == _meaning(row, told, actions)


def described(row: LogRow, actions: Collection[str]) -> dict[str, Any] | None:
    if (told := row.latest) is None:
        return None
    support, reward, outcome = _meaning(row, told, actions)
    says_which = any(one not in support for one in actions)
    return {"correct": support if says_which else None, "reward": reward, "outcome": outcome}


def _meaning(
    row: LogRow, told: LoggedFeedback, actions: Iterable[str]
) -> tuple[list[str], float | None, str]:
    with_retired = dict.fromkeys([*actions, *filter(None, [row.action]), *(told.correct or ())])
    return told.support(row.action, with_retired), told.reward, told.outcome


def _valid(text: str) -> str:
    return text.encode(errors="replace").decode()


def _length_of_line(text: str, key: object, value: object) -> int:
    """With its end, if `text` starts with the line of this key. Otherwise 0."""
    start, written = _valid(f"{key}: "), _valid(value if isinstance(value, str) else _plain(value))
    found = text[len(start) : len(start) + len(written)]  # another order of keys has the same length
    is_same = found == written or (not isinstance(value, str) and _sorted(found) == _sorted(written))
    return len(line) if is_same and text.startswith(line := f"{start}{found}\n") else 0


def _sorted(text: str) -> str | None:
    try:
        return json.dumps(json.loads(text), sort_keys=True)
    except ValueError:
        return None
