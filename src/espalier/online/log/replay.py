"""Takes a rule through rows of a log, in the order in which a live learner met them."""

import copy
import json
import logging
import threading
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from espalier.base.plugins import describe_error
from espalier.online.lessons import Feedback, Lesson, Observed, Probs
from espalier.online.log.rows import FAILED, LoggedFeedback, LogRow
from espalier.online.prompts import TaskSettings
from espalier.online.rule import OnlineRule, choose, one_hot, teach

_log = logging.getLogger(__name__)

_UNLEARNED = (*FAILED, "reset", "retired", None)


@dataclass(frozen=True)
class Decided:
    """What the rule makes of a row's context, before it has learned from that row."""

    row: LogRow
    """With this rule's `probs`, `updates` and `step`. The rest is as it was logged."""
    action: str | None
    """That this rule draws."""
    behaviour: dict[str, float] | None
    """That it draws from, within the row's allowed actions. None if it failed, or all those are retired."""
    error: str | None = None


@dataclass(frozen=True)
class Taught:
    row: LogRow
    lesson: int
    fate: str
    error: str | None = None


def replay(
    rows: Sequence[LogRow], rule: OnlineRule, *, deciding: OnlineRule | None = None
) -> Iterator[Decided | Taught]:
    """Each decision, and each lesson on the logged action. `rule` has been started, and learns as it goes.

    No logged belief is read: a lesson gets the one that this rule had at its decision. As in a live
    learner, decisions may be made on a copy, `deciding`.
    """
    known: dict[str, LogRow] = {}
    step, is_behind = 0, False
    for row, part in _in_order(rows):
        if part is None:
            if deciding is not None and is_behind:
                adopt(deciding, rule)
            step, is_behind = step + bool(row.step), False
            yield (decided := decide(deciding or rule, replace(row, step=row.step and step)))
            if row.feedback:
                known[row.id] = decided.row
        elif row.id in known and part.fate != "reset":
            yield (taught := learn(rule, known[row.id], part.lesson))
            parts = (replace(p, fate=taught.fate) if p is part else p for p in taught.row.feedback)
            known[row.id], is_behind = replace(taught.row, feedback=tuple(parts)), True
    if deciding is not None:
        adopt(deciding, rule)


def decide(rule: OnlineRule, row: LogRow) -> Decided:
    actions = list(rule.policy.task.actions)
    row = replace(row, probs=None, updates=rule.policy.updates)
    allowed = row.allowed and [number for number, one in enumerate(actions) if one in row.allowed]
    try:
        action, probs, behaviour = choose(
            rule, Observed(row.context), row.step or 1, 0, allowed or None, row.explore
        )
    except (Exception, SystemExit) as error:
        return Decided(row, None, None, describe_error(error))
    row = replace(row, probs=dict(zip(actions, probs, strict=True)))
    if allowed == []:
        return Decided(row, None, None)
    return Decided(row, actions[action], dict(zip(actions, behaviour, strict=True)))


def learn(rule: OnlineRule, row: LogRow, number: int) -> Taught:
    """From the row's lesson of that number. One that fails leaves nothing behind."""
    policy = rule.policy
    state, updates, memory = policy.state(), policy.updates, json.dumps(rule.memory)
    *before, part = (one for one in row.feedback if one.lesson <= number)
    earlier = next((one for one in reversed(before) if one.fate not in _UNLEARNED), None)
    try:
        lesson = _lesson(row, part, earlier, policy.task)
        fate = "retired" if lesson is None else teach(rule, lesson, row.step, seed=0).word
        json.dumps(rule.memory)
    except BaseException as error:  # a user's rule that fails or exits must not end all learning
        if isinstance(error, KeyboardInterrupt) and threading.current_thread() is threading.main_thread():
            raise
        _log.warning("The feedback on %s was not learned from: %s", row.id, describe_error(error))
        policy.restore(state, updates)
        rule.memory[:] = json.loads(memory)
        return Taught(row, number, "failed", describe_error(error))
    if fate == "ignored" and earlier is not None:
        fate = str(earlier.fate)
    return Taught(row, number, fate.encode(errors="replace").decode())


def adopt(deciding: OnlineRule, learning: OnlineRule) -> None:
    deciding.policy.restore(learning.policy.adapter(), learning.policy.updates)
    deciding.memory[:] = copy.deepcopy(learning.memory)


def feedback_of(row: LogRow, part: LoggedFeedback, task: TaskSettings) -> tuple[int, Feedback] | None:
    """The action and its feedback, as a rule gets them. None if they only speak of retired actions.

    A label implies a reward and a reward a label, so that every rule learns from either.
    """
    actions = list(task.actions)
    support, reward = tuple(map(actions.index, part.support(row.action, actions))), part.reward
    if row.action in actions and support:
        action = actions.index(row.action)
    elif part.correct and support:  # a labelled example counts as a decision that took a right action
        action, reward = support[0], None
    else:
        return None
    if reward is None:
        reward = 1.0 if support == (action,) else 0.0 if action in support else -1.0
    else:
        support = tuple(map(actions.index, part.right_actions(row.action, actions, task.good_above)))
    return action, Feedback(support, part.outcome, reward=reward)


def _lesson(
    row: LogRow, part: LoggedFeedback, earlier: LoggedFeedback | None, task: TaskSettings
) -> Lesson | None:
    if (told := feedback_of(row, part, task)) is None:
        return None
    if row.probs is None:
        raise ValueError("the rule could not decide on its context")
    (action, feedback), before = told, earlier and feedback_of(row, earlier, task)
    probs, behaviour = tuple(row.probs[one] for one in task.actions), _behaviour(row, action, task)
    return Lesson(
        Observed(row.context), action, feedback, probs, behaviour, earlier=before[1] if before else None
    )


def _behaviour(row: LogRow, action: int, task: TaskSettings) -> Probs:
    if row.action in task.actions and row.behaviour is not None:
        return tuple(row.behaviour.get(one, 0.0) for one in task.actions)
    if row.action not in task.actions or row.probability is None:
        return one_hot(action, len(task.actions))
    others = [one for one in row.allowed or task.actions if one != row.action]
    rest = dict.fromkeys(others, (1 - row.probability) / max(1, len(others)))
    return tuple(row.probability if one == row.action else rest.get(one, 0.0) for one in task.actions)


def _in_order(rows: Sequence[LogRow]) -> Iterator[tuple[LogRow, LoggedFeedback | None]]:
    """A row alone is its decision. No lesson comes before its own decision, whatever the numbers say."""
    places = ((part.lesson, place, part) for place, row in enumerate(rows) for part in row.feedback)
    lessons = deque(sorted(places, key=lambda one: one[:2]))
    for place, row in enumerate(rows):
        while lessons and lessons[0][0] <= row.lessons_seen and lessons[0][1] < place:
            _, own, part = lessons.popleft()
            yield rows[own], part
        yield row, None
    for _, own, part in lessons:
        yield rows[own], part
