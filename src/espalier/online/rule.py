"""The door for rules, and the two things that a harness does with one: decide, and teach."""

import copy
import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Self

import numpy as np
from pydantic import Field, PrivateAttr

from espalier.base.errors import InputError, NonFiniteError, suggest
from espalier.base.keys import derive_seed
from espalier.base.settings import Settings
from espalier.online.lessons import Hindsight, Lesson, Observed, Probs

if TYPE_CHECKING:
    from espalier.online.cases.policy import CasePolicy
    from espalier.online.policy import ChoicePolicy

    AnyPolicy = ChoicePolicy | CasePolicy

Share = Annotated[float, Field(ge=0, le=1)]


class OnlineRule(Settings):
    """How to decide, and how to learn from feedback. Derive from it; fields are the rule's settings."""

    name: ClassVar[str] = ""
    """What results and settings call it."""
    uses_teacher: ClassVar[bool] = False
    candidate_temperature: ClassVar[float | None] = None
    """If set, an action is drawn from the teacher at this temperature."""

    learning_rate: Annotated[float, Field(ge=0)] = 1e-3
    """AdamW trains the adapter at this learning rate."""
    epsilon: Share = 0.06
    """This share of the decisions explores, by choosing an action uniformly at random."""

    _policy: Any = PrivateAttr()
    _memory: list[Any] = PrivateAttr()

    @property
    def policy(self) -> "ChoicePolicy":
        policy: ChoicePolicy = self._policy
        return policy

    @property
    def memory(self) -> list[Any]:
        """The place for all that the rule keeps, as JSON-like values. It is stored with the adapter."""
        return self._memory

    @property
    def needs_teacher(self) -> bool:
        return self.uses_teacher

    def started(self, policy: "AnyPolicy") -> Self:
        """A copy that has learned nothing, and has set `policy` back to its start."""
        policy.start_run(self.learning_rate)
        rule = self.model_copy()
        rule._policy, rule._memory = policy, []
        return rule

    def action_probs(self, observation: Observed) -> Sequence[float]:
        """A probability for each action. It must not learn or remember."""
        return self.policy.probs(observation.text)

    def behaviour_probs(self, probs: Probs, step: int) -> Sequence[float]:
        """What the action of a step, counted from 1, is drawn from."""
        return mix(one_hot(int(np.argmax(probs)), len(probs)), [1 / len(probs)] * len(probs), self.epsilon)

    def observe(self, lesson: Lesson, rng: np.random.Generator) -> "Fate | str | None":
        """Called for each feedback, and again if that grows. May return a word for what became of it."""
        return None


@dataclass(frozen=True)
class Fate:
    word: str
    target: Probs | None = None


def choose(
    rule: OnlineRule,
    observation: Observed,
    step: int,
    seed: int,
    allowed: Collection[int] | None = None,
    explore: bool = True,
) -> tuple[int, Probs, Probs]:
    """The action, the rule's probabilities, and those drawn from. All rules get the same random number.

    The rule's own cover all actions. Those drawn from give nothing to an action that is not `allowed`.
    """
    probs = _checked(rule, "action_probs", rule.action_probs(observation))
    limited = within(probs, allowed)
    if explore:
        behaviour = within(_checked(rule, "behaviour_probs", rule.behaviour_probs(limited, step)), allowed)
    else:
        behaviour = one_hot(int(np.argmax(limited)), len(probs))
    return _draw(behaviour, derive_seed(seed, "action", step)), probs, behaviour


def within(probs: Probs, allowed: Collection[int] | None) -> Probs:
    """Given that the action is one of `allowed`. They share evenly if they had nothing."""
    if allowed is None:
        return probs
    inside = np.isin(np.arange(len(probs)), list(allowed))
    kept = inside * np.array(probs) if any(probs[one] for one in allowed) else inside
    return tuple((kept / kept.sum()).tolist())


def teach(rule: OnlineRule, lesson: Lesson, step: int, seed: int) -> Fate:
    """`step` is that of the lesson's decision. A lesson that is not finite leaves nothing behind."""
    policy = rule.policy
    state, updates, memory = policy.state(), policy.updates, copy.deepcopy(rule.memory)
    try:
        if rule.needs_teacher and not lesson.feedback.is_censored:
            lesson = replace(lesson, teacher=_hindsight(rule, lesson, derive_seed(seed, "candidate", step)))
        fate = rule.observe(lesson, replay_rng(seed, step))
    except Exception as error:
        policy.restore(state, updates)
        rule.memory[:] = memory
        if not isinstance(error, NonFiniteError):
            raise
        return Fate("not finite")
    if isinstance(fate, Fate):
        return fate
    usual = "learned" if policy.updates > updates else "stored" if rule.memory != memory else "ignored"
    return Fate(str(fate or ("censored" if usual == "ignored" and lesson.feedback.is_censored else usual)))


def probe_among(rule: str, probe: str | None, actions: Sequence[str]) -> int | None:
    if probe is not None and probe not in actions:
        raise InputError(f"{rule}.probe={probe} is no action. {suggest(probe, actions)}")
    return None if probe is None else actions.index(probe)


def replay_rng(seed: int, step: int) -> np.random.Generator:
    return np.random.default_rng(derive_seed(seed, "replay", step))


def one_hot(action: int, count: int) -> Probs:
    return tuple(float(one == action) for one in range(count))


def mix(first: Sequence[float], second: Sequence[float], share_of_second: float) -> Probs:
    return tuple((1 - share_of_second) * a + share_of_second * b for a, b in zip(first, second, strict=True))


def _hindsight(rule: OnlineRule, lesson: Lesson, seed: int) -> Hindsight:
    view = rule.policy.task.view(lesson.observation.text, lesson.action, lesson.feedback)
    probs = rule.policy.teacher_probs(view)
    if (temperature := rule.candidate_temperature) is None:
        return Hindsight(view, probs)
    return Hindsight(view, probs, _draw([p ** (1 / temperature) for p in probs], seed))


def _draw(weights: Sequence[float], seed: int) -> int:
    sums = np.cumsum(weights)
    return int(np.searchsorted(sums, np.random.default_rng(seed).random() * sums[-1], side="right"))


def _checked(rule: OnlineRule, hook: str, given: Any) -> Probs:
    count = len(rule.policy.task.actions)
    try:
        probs = tuple(map(float, given))
    except (TypeError, ValueError):
        probs = ()
    if len(probs) != count or min(probs) < 0 or not math.isclose(sum(probs), 1, abs_tol=1e-3):
        raise InputError(
            f"{hook} of {rule.name} gave {repr(given)[:80]}. Return {count} probabilities that add up to 1."
        )
    return probs
