"""What the log holds. Actions go by name, so it stays true when the task's actions change."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

FAILED = ("failed", "not finite")
"""The fates of lessons that can be tried again."""


@dataclass(frozen=True)
class LoggedFeedback:
    """All that was known of a decision after one call. Each is one lesson."""

    correct: tuple[str, ...] | None = None
    """The right action is one of these."""
    good: bool | None = None
    """Whether the action that was taken was right."""
    reward: float | None = None
    outcome: str = ""
    time: float | None = None
    lesson: int = 0
    """Its place in the order of learning. A correction has its own time, and the place of what it mends."""
    fate: str | None = None
    """None while it waits."""

    def support(self, action: str | None, actions: Iterable[str]) -> list[str]:
        """Those of `actions` that may have been right, if `action` was taken. The reward is not read."""
        named = (one for one in actions if self.correct is None or one in self.correct)
        return [one for one in named if self.good is None or (one == action) == self.good]

    def right_actions(self, action: str | None, actions: Sequence[str], good_above: float) -> list[str]:
        """As `support`, but a reward that comes alone judges the action that was taken."""
        support = self.support(action, actions)
        if self.reward is not None and len(support) == len(actions):
            return [one for one in support if (one == action) == (self.reward > good_above)]
        return support


@dataclass(frozen=True)
class LogRow:
    """One decision and its feedback, or a labelled example, which has no action."""

    id: str
    context: str
    time: float | None = None
    person: str | None = None
    allowed: tuple[str, ...] | None = None
    """None if the call set no limit."""
    explore: bool = True
    """Whether the call let it explore."""
    action: str | None = None
    probability: float | None = None
    """With which the action was drawn. An imported row may lack it."""
    explored: bool | None = None
    """Whether it was another action than the likeliest of those allowed."""
    behaviour: dict[str, float] | None = None
    """The whole distribution that it was drawn from, over the actions of that time."""
    feedback: tuple[LoggedFeedback, ...] = ()
    """Oldest first. Each includes those before it, so the last says all."""
    lessons_seen: int = 0
    """The last lesson that had been learned when it was decided."""
    step: int = 1
    """Counted from the last reset. It is 0 for a decision before that."""
    probs: dict[str, float] | None = None
    """The rule's belief over all actions. It follows from the log, so a rebuild computes it anew."""
    updates: int = 0
    """Of the weights that gave `probs`."""

    def renamed(self, names: Mapping[str, str]) -> Self:
        def each(some: Sequence[str] | None) -> tuple[str, ...] | None:
            return None if some is None else tuple(names.get(one, one) for one in some)

        return replace(
            self,
            allowed=each(self.allowed),
            action=self.action and names.get(self.action, self.action),
            behaviour=self.behaviour and {names.get(one, one): p for one, p in self.behaviour.items()},
            feedback=tuple(replace(part, correct=each(part.correct)) for part in self.feedback),
        )

    @property
    def latest(self) -> LoggedFeedback | None:
        return self.feedback[-1] if self.feedback else None

    def named_actions(self) -> set[str]:
        labels = (one for part in self.feedback for one in part.correct or ())
        return {*filter(None, [self.action]), *(self.allowed or ()), *(self.behaviour or ()), *labels}


@dataclass(frozen=True)
class Log:
    rows: list[LogRow]
    """In the order of the decisions."""
    actions: list[str]
    """The task's, at present. Rows may also name retired ones."""
    rule: str
    config: dict[str, Any] | None
    """The sections that the learner was last opened with. A state of format 1 has none until then."""
    status: dict[str, Any]
