"""The settings of the `cases` rule, and its place among the others."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Self

import numpy as np
from pydantic import Field

from espalier.base.locations import ModelName
from espalier.base.settings import Positive
from espalier.online.cases.classifier import behaviour
from espalier.online.lessons import Lesson, Probs
from espalier.online.prompts import TaskSettings
from espalier.online.rule import OnlineRule, Share, probe_among

if TYPE_CHECKING:
    from espalier.online.cases.policy import CasePolicy

Weight = Annotated[float, Field(ge=0, le=1e6)]


class Cases(OnlineRule):
    """A sentence encoder compares each text with the actions' descriptions and with earlier cases."""

    name = "cases"
    learning_rate: ClassVar[float] = 0.0  # type: ignore[misc]  # so that it is no setting
    encoder: ModelName = "sentence-transformers/all-MiniLM-L6-v2"
    """This sentence-transformers model reads the texts. It is a name on the Hugging Face hub, or a folder."""
    revision: str | None = None
    """The encoder is loaded from this branch, tag or commit on the hub."""
    epsilon: Share = 0.0
    temperature: Annotated[float, Field(ge=0, le=100)] = 0.1
    """Actions are drawn at this temperature, so it explores where it is unsure. 0 takes the likeliest."""
    probe: str | None = None
    """This action always gets feedback, so its odds are multiplied by e before an action is drawn."""
    rows: Positive = 2048
    """At most this many cases are kept, which bounds the state and the time of a decision."""
    half_life: Annotated[float, Field(gt=0)] = 2000
    """After this many lessons, a case counts half in its prototype and in the choice of cases to keep."""
    description_weight: Weight = 2.0
    """In an action's prototype, its name and description count as this many messages."""
    prototype_weight: Weight = 1.0
    """A message for which an action was right has this weight in that action's prototype."""
    case_weight: Weight = 30.0
    """This scales the kernel of the stored cases. With more, a single lesson changes more."""
    word_share: Share = 0.5
    """This share of two texts' similarity comes from their common tokens, and the rest from the encoder."""
    number_weight: Weight = 1.0
    """Numbers that follow the same word in two texts, as in `amount: 120`, are compared with this weight."""

    def load_policy(self, task: TaskSettings, twin: Any = None) -> "CasePolicy":
        from espalier.online.cases.encoder import Encoder
        from espalier.online.cases.policy import CasePolicy

        encoder = twin.encoder if isinstance(twin, CasePolicy) else None
        if encoder is None or (encoder.name, encoder.revision) != (self.encoder, self.revision):
            encoder = Encoder(self.encoder, self.revision)
        return CasePolicy(encoder, task, self.model_dump())

    def started(self, policy: Any) -> Self:
        policy.classifier = replace(policy.classifier, settings=self.model_dump())
        return super().started(policy)

    def behaviour_probs(self, probs: Probs, step: int) -> Sequence[float]:
        probe = probe_among(self.name, self.probe, list(self.policy.task.actions))
        return tuple(behaviour(probs, self._policy.classifier.settings, probe).tolist())

    def observe(self, lesson: Lesson, rng: np.random.Generator) -> None:
        support, earlier = lesson.feedback.support, lesson.earlier and lesson.earlier.support
        if support is not None and len(support) < len(lesson.decision_probs) and support != earlier:
            self._policy.learn(lesson.observation.text, support, earlier)
