"""The `guards` section of a config: what each guard takes for a collapse."""

from collections import deque
from collections.abc import Mapping
from math import inf, nan
from statistics import fmean
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field, model_validator

from espalier.base.settings import Count, Positive, Settings

Row = Mapping[str, Any]
# YAML reads a bare `off` as false.
Action = Annotated[
    Literal["off", "warn", "stop", "rollback"], BeforeValidator(lambda word: "off" if word is False else word)
]
Limit = Annotated[float, Field(gt=0)]

_WINDOW = 10


class Past:
    """A summary of the values of a metric that did not look wrong."""

    def __init__(self) -> None:
        self._early: list[float] = []
        self._recent: deque[float] = deque(maxlen=_WINDOW)
        self.best_mean = self.best = -inf

    def add(self, value: float) -> None:
        self._recent.append(value)
        filling = len(self._early) < _WINDOW
        if filling:
            self._early.append(value)
        self.best_mean = max(-inf if filling else self.best_mean, fmean(self._recent))
        self.best = max(self.best, value)

    @property
    def early_mean(self) -> float:
        """NaN at first, which no comparison passes."""
        return fmean(self._early) if self._early else nan


class Guard(Settings):
    """Trips when `patience` of its metric's last `2 * patience` values were past its limit.

    They need not be in a row, as a collapsed policy swings about.
    """

    advice: ClassVar[str]
    lag: ClassVar[int] = 1
    """A step's episodes are played by the weights of the step before."""
    excused_by_reward: ClassVar[bool] = False
    """A policy that has mastered its task is also certain, and its returns are also equal."""

    action: Action = "rollback"
    metric: str
    limit: Limit
    patience: Positive = 5

    @model_validator(mode="before")
    @classmethod
    def _accept_an_action(cls, values: object) -> object:
        return {"action": values} if isinstance(values, str | bool) else values

    def fault(self, row: Row, past: Past) -> str | None:
        """What is wrong with the row's value, if anything."""
        if row[self.metric] < self.limit * past.early_mean:
            return f"under {self.limit:g} times its early mean of {past.early_mean:.3g}"
        return None


class Entropy(Guard):
    advice = "Lower optim.lr or raise loss.entropy."
    excused_by_reward = True
    metric: str = "entropy"
    limit: Limit = 0.1


class RewardVariance(Guard):
    advice = "Groups no longer differ. Lower optim.lr, raise rollout.temperature or use easier problems."
    excused_by_reward = True
    action: Action = "warn"  # on a hard task, most steps of a healthy run look like this
    metric: str = "group_std"
    limit: Limit = 0.1
    patience: Positive = 10


class Length(Guard):
    advice = "Check that the reward does not favour long replies, or set loss.mask_truncated=true."
    action: Action = "warn"
    metric: str = "reply_tokens"
    limit: Limit = 3.0

    def fault(self, row: Row, past: Past) -> str | None:
        if row[self.metric] > self.limit * past.early_mean:
            return f"over {self.limit:g} times its early mean of {past.early_mean:.3g}"
        return None


class Kl(Guard):
    advice = "Lower optim.lr or raise loss.kl."
    lag = 0
    metric: str = "kl_to_previous"
    limit: Limit = 0.5
    patience: Positive = 3

    def fault(self, row: Row, past: Past) -> str | None:
        return f"over {self.limit:g}" if row[self.metric] > self.limit else None


class Validity(Guard):
    advice = "Lower optim.lr, and check that an invalid reply earns less than a valid one that fails."
    metric: str = "env/valid"
    limit: Limit = 0.5

    def fault(self, row: Row, past: Past) -> str | None:
        if past.best_mean >= 0.2 and row[self.metric] < self.limit * past.best_mean:  # below that it is noise
            return f"under {self.limit:g} times its best mean of {past.best_mean:.3g}"
        return None


class Validation(Guard):
    advice = "Lower optim.lr. If the training reward still rises, the reward may be gamed."
    lag = 0
    metric: str = "eval/score"
    limit: Limit = 0.5
    patience: Positive = 2

    def fault(self, row: Row, past: Past) -> str | None:
        floor = past.best - (1 - self.limit) * abs(past.best)
        # The whole interval must be below, or a small validation set would trip it by chance.
        highest = row.get("eval/high") if self.metric == "eval/score" else row[self.metric]
        if highest is not None and highest < floor:
            return f"under {floor:.3g}, after a best of {past.best:.3g}"
        return None


class GuardSettings(Settings):
    """The `guards` section of a config."""

    validity: Validity = Validity()
    """This guard trips when the share of valid replies falls far below its best."""
    entropy: Entropy = Entropy()
    """This guard trips when the entropy collapses, so that the policy is certain too early."""
    kl: Kl = Kl()
    """This guard trips when single steps move the policy too far, as measured by the KL divergence."""
    length: Length = Length()
    """This guard trips when replies grow much longer than they were in the first steps."""
    reward_variance: RewardVariance = RewardVariance()
    """This guard trips when the episodes of a group stop earning different rewards."""
    validation: Validation = Validation()
    """This guard trips when the validation score falls far below its best."""
    non_finite: Literal["warn", "stop", "rollback"] = "rollback"
    """A NaN or an infinity leads to this action: `rollback`, `stop`, or `warn`, which skips the update."""
    max_rollbacks: Count = 3
    """After this many rollbacks, the next guard that would roll back stops the run."""
    rate_factor: Annotated[float, Field(gt=0, le=1)] = 0.3
    """Each rollback multiplies the learning rate by this factor."""
    max_failed: Annotated[float, Field(ge=0, le=1)] = 0.5
    """The run stops if errors leave more than this share of a step's episodes unscored.

    At 1, no error stops the run.
    """
