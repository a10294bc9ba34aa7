"""The six published methods, and the table of all built-in rules."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import asdict
from typing import Annotated, Any, ClassVar, Self

import numpy as np
from pydantic import Field, model_validator

from espalier.base.settings import Positive
from espalier.online.cases.rule import Cases
from espalier.online.lessons import Lesson, Observed, Probs
from espalier.online.rule import Fate, OnlineRule, Share, mix, one_hot, probe_among

HalfLife = Annotated[float, Field(gt=0)]


class Base(OnlineRule):
    """The model does not learn, which makes this a baseline."""

    name = "base"
    learning_rate: ClassVar[float] = 0.0  # type: ignore[misc]  # so that it is no setting


class Icl(Base):
    """The latest decisions whose right action is known go into the prompt (in-context learning)."""

    name = "icl"
    examples: Positive = 3
    """The prompt shows this many examples, or as many as fit."""

    def action_probs(self, observation: Observed) -> Sequence[float]:
        shown = [(seen["text"], label) for seen, label in self._ranked(observation)[-self.examples :]]
        while shown and not self.policy.prompts.fits(observation.text, shown):
            del shown[0]
        return self.policy.probs(observation.text, shown)

    def observe(self, lesson: Lesson, rng: np.random.Generator) -> None:
        if (earlier := lesson.earlier) is not None:
            _forget(self.memory, lambda row: row == [asdict(lesson.observation), earlier.label])
        if lesson.feedback.label is not None:
            self.memory.append([asdict(lesson.observation), lesson.feedback.label])
            del self.memory[: -self._kept]

    @property
    def _kept(self) -> int:
        return self.examples

    def _ranked(self, observation: Observed) -> list[Any]:
        return self.memory


class Rag(Icl):
    """The most similar decisions whose right action is known go into the prompt, with the nearest last."""

    name = "rag"
    rows: Positive = 1024
    """Examples are retrieved from this many of the latest such decisions."""

    @property
    def _kept(self) -> int:
        return self.rows

    def _ranked(self, observation: Observed) -> list[Any]:
        return sorted(self.memory, key=lambda row: observation.similarity(type(observation)(**row[0])))


class Reinforce(OnlineRule):
    """The model learns from rewards by policy gradient, and uses each batch once."""

    name = "reinforce"
    learning_rate: Annotated[float, Field(ge=0)] = 1e-4
    epsilon: Share = 0.0
    batch_size: Positive = 8
    """An update is made after every so many rewards."""
    entropy: Annotated[float, Field(ge=0)] = 1.0
    """The entropy bonus has this weight."""
    rewards: dict[str, float] = {}  # noqa: RUF012
    """This maps the names of outcomes to rewards, which are trained on in place of the feedback's own."""

    def behaviour_probs(self, probs: Probs, step: int) -> Sequence[float]:
        return mix(probs, [1 / len(probs)] * len(probs), self.epsilon)

    def observe(self, lesson: Lesson, rng: np.random.Generator) -> None:
        feedback = lesson.feedback
        reward = self.rewards.get(feedback.outcome, feedback.reward)
        if feedback.is_censored or reward is None:
            return
        if (earlier := lesson.earlier) is not None:
            if (before := self.rewards.get(earlier.outcome, earlier.reward)) == reward:
                return
            _forget(self.memory, lambda row: row == [lesson.observation.text, lesson.action, before])
        self.memory.append([lesson.observation.text, lesson.action, reward])
        if len(self.memory) >= self.batch_size:
            self.policy.reinforce_update(self.memory, self.entropy)
            self.memory.clear()


class Replaying(OnlineRule):
    """Keeps targets, and trains on the newest beside some older ones."""

    uses_teacher = True
    rows: Positive = 64
    """The replay buffer keeps this many of the latest training examples (rows)."""
    warmup: Positive = 4
    """Training begins once the replay buffer holds this many rows."""
    steps: Positive = 2
    """Each new row leads to this many updates."""
    batch_size: Positive = 8
    """An update takes this many rows: the newest, and others from the buffer. At 1 there is no replay."""
    half_life: HalfLife | None = 32
    """A row that is older by this many rows is replayed half as often. With `null`, age does not count."""

    @model_validator(mode="after")
    def _check_warmup(self) -> Self:
        if self.warmup > self.rows:
            raise ValueError(f"{self.name}.warmup is over its rows, so it would never train. Lower it")
        return self

    def _forget_earlier(self, lesson: Lesson) -> None:
        if (earlier := lesson.earlier) is not None:
            _forget(self.memory, lambda row: (row[0], row[2]) == (lesson.observation.text, earlier.label))

    def _replay(self, text: str, target: Probs, label: int | None, rng: np.random.Generator) -> Fate:
        self.memory.append([text, list(target), label])
        del self.memory[: -self.rows]
        if len(self.memory) < self.warmup:
            return Fate("stored", target)
        *older, newest = self.memory
        weights = self.replay_weights([label for _, _, label in older])
        for _ in range(self.steps):
            # The smallest of these keys are a weighted draw without replacement.
            drawn = np.argsort(-np.log1p(-rng.random(len(older))) / weights)[: self.batch_size - 1]
            self.policy.update([(text, target) for text, target, _ in (newest, *(older[n] for n in drawn))])
        return Fate("learned", target)

    def replay_weights(self, labels: Sequence[int | None]) -> list[float]:
        """Of rows with these labels, oldest first. Each label's weight is shared out by recency."""
        ages = range(len(labels), 0, -1)
        recency = [2 ** -min(500, age / self.half_life) if self.half_life else 1.0 for age in ages]
        totals: dict[int | None, float] = defaultdict(float)
        for label, own in zip(labels, recency, strict=True):
            totals[label] += own
        return [
            own / totals[label] * self._label_weight(label)
            for label, own in zip(labels, recency, strict=True)
        ]

    def _label_weight(self, label: int | None) -> float:
        return 1.0


class Rft(Replaying):
    """The model trains on an action that the teacher samples, if the feedback confirms that it is right."""

    name = "rft"
    candidate_temperature = 8.0
    learning_rate: Annotated[float, Field(ge=0)] = 7e-4
    rows: Positive = 32
    half_life: HalfLife | None = None

    def observe(self, lesson: Lesson, rng: np.random.Generator) -> Fate | None:
        if lesson.teacher is None:
            return None
        self._forget_earlier(lesson)
        if (label := lesson.feedback.label) is None or lesson.teacher.candidate != label:
            return Fate("rejected")
        return self._replay(lesson.observation.text, one_hot(label, len(lesson.decision_probs)), label, rng)


class OnlineSdft(Replaying):
    """The model trains on soft targets that mix the feedback, the teacher's hindsight and its own belief."""

    name = "online-sdft"
    warmup: Positive = 12
    teacher_weight: Share = 0.05
    """Where the right action is known, this share of the target is the teacher's. At 0 it is never run."""
    decision_weight: Share = 0.05
    """Where the right action is known, this share of the target is what the model believed at the time."""
    ambiguous_weight: Annotated[float, Field(gt=0)] = 0.05
    """Rows whose feedback leaves several actions open are replayed with this weight in all.

    The rows of each single action have the weight 1.
    """
    probe: str | None = None
    """This names an action that always gets feedback. It is sometimes tried when the model is unsure."""
    probe_weight: Share = 0.2
    """At the first decision, an unsure model tries the probe with this chance."""
    probe_below: Share = 0.85
    """The model counts as unsure if no action has a higher probability than this."""
    probe_half_life: HalfLife = 80
    """The chance of a probe halves after every so many decisions."""
    settle_after: Positive | None = None
    """After this many decisions, exploration dies away, halving every five decisions."""

    @model_validator(mode="after")
    def _check_weights(self) -> Self:
        if self.teacher_weight + self.decision_weight > 1:
            raise ValueError(f"{self.name}.teacher_weight and decision_weight add up to over 1. Lower one")
        return self

    @property
    def needs_teacher(self) -> bool:
        return self.teacher_weight > 0

    def behaviour_probs(self, probs: Probs, step: int) -> Sequence[float]:
        behaviour = super().behaviour_probs(probs, step)
        probe = probe_among(self.name, self.probe, list(self.policy.task.actions))
        if probe is not None and max(probs) <= self.probe_below:
            weight = self.probe_weight * 2 ** (-(step - 1) / self.probe_half_life)
            behaviour = mix(behaviour, one_hot(probe, len(probs)), weight)
        if self.settle_after is None or step <= self.settle_after:
            return behaviour
        greedy = one_hot(int(np.argmax(probs)), len(probs))
        return mix(greedy, behaviour, 2 ** (-(step - self.settle_after) / 5))

    def observe(self, lesson: Lesson, rng: np.random.Generator) -> Fate | None:
        if (support := lesson.feedback.support) is None or len(support) == len(lesson.decision_probs):
            return None
        self._forget_earlier(lesson)
        return self._replay(lesson.observation.text, self.target(lesson), lesson.feedback.label, rng)

    def _label_weight(self, label: int | None) -> float:
        return self.ambiguous_weight if label is None else 1.0

    def target(self, lesson: Lesson) -> Probs:
        own, label = np.array(lesson.decision_probs), lesson.feedback.label
        if label is None:
            # The floor shares the target out evenly if the model gave the support nothing at all.
            kept = np.isin(np.arange(len(own)), lesson.feedback.support or ()) * (own + 1e-30)
            return tuple((kept / kept.sum()).tolist())
        target = self.decision_weight * own
        if lesson.teacher is not None:
            target += self.teacher_weight * np.array(lesson.teacher.probs)
        target[label] += 1 - self.teacher_weight - self.decision_weight
        return tuple(target.tolist())


def _forget(memory: list[Any], matches: Callable[[Any], bool]) -> None:
    """The newest row that matches, so that a decision whose feedback grew keeps one row."""
    if found := [index for index, row in enumerate(memory) if matches(row)]:
        del memory[found[-1]]


BUILTIN_RULES = {
    rule.name: f"{rule.__module__}:{rule.__name__}"
    for rule in (Base, Icl, Rag, Reinforce, Rft, OnlineSdft, Cases)
}
