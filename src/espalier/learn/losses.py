"""Losses: from a padded batch of log-probs and advantages to a loss for each token."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Annotated, ClassVar, Literal

from pydantic import Field, field_validator

from espalier.base.locations import PluginName
from espalier.base.settings import Positive, Settings

if TYPE_CHECKING:  # a config holds its loss, and is read before torch is imported
    from torch import Tensor

NonNegative = Annotated[float, Field(ge=0)]
Average = Literal["token", "sequence", "episode"]


@dataclass(frozen=True)
class LossInputs:
    """Each is [replies, tokens], padded on the right."""

    logprobs: Tensor
    old_logprobs: Tensor
    """Under the weights that drew the tokens. For GSPO or with a correction, those before the step."""
    advantages: Tensor
    mask: Tensor
    """True at a reply's own tokens. A loss at any other place is ignored."""
    token_ids: Tensor | None = None
    values: Mapping[str, Tensor] = field(default_factory=dict)
    """What the credit rule attached to its advantages, by name. A reply that lacks one has 0."""

    @property
    def log_ratios(self) -> Tensor:
        return (self.logprobs - self.old_logprobs).where(self.mask, 0).clamp(-20, 20)


class Loss(Settings, ABC):
    """The `loss` section of a config. Derive from it for a loss of your own; fields are its settings."""

    uses_advantages: ClassVar[bool] = True
    """If so, a reply without advantage must add no gradient, and the learner may skip it."""
    has_sequence_ratio: ClassVar[bool] = False
    """If so, old log-probs are the learner's own, and with `average=episode` an episode has one ratio."""

    name: PluginName = ""
    """This chooses the loss: `clipped`, `gspo`, `cispo`, `sapo`, `supervised`, or your own `file.py:Name`."""
    average: Average = "token"
    """In the loss, each `token`, each reply (`sequence`) or each `episode` has the same weight."""
    kl: NonNegative = 0.0
    """The KL penalty against the reference model has this weight, which is often called beta.

    At 0 no reference model is loaded.
    """
    kl_in: Literal["loss", "reward"] = "loss"
    """With `loss`, the KL penalty is added to the loss. With `reward`, it is taken from the reward."""
    kl_target: Annotated[float, Field(gt=0)] | None = None
    """If this is set, the KL weight rises while the KL per token is above it, and falls while below."""
    kl_horizon: Positive = 10_000
    """With `loss.kl_target`, the KL weight changes by at most a fifth over this many replies."""
    entropy: NonNegative = 0.0
    """The entropy bonus, which keeps the policy exploring, has this weight."""
    mask_truncated: bool = False
    """If true, replies that were cut off at the token limit are left out of the loss."""
    correction: Literal["token", "sequence", "off"] | None = None
    """This sets the importance sampling that corrects for off-policy replies.

    Each `token`, or each reply (`sequence`), is weighted by how much likelier the learner finds it than the
    sampler did, and `off` never corrects. The default is `token`, in the steps that have a reply from older
    weights.
    """
    correction_cap: Annotated[float, Field(gt=0)] = 2.0
    """The importance weights of `loss.correction` are truncated at this value."""

    @field_validator("correction", mode="before")
    @classmethod
    def _accept_off(cls, value: object) -> object:
        return "off" if value is False else value  # as YAML reads it

    @abstractmethod
    def per_token(self, inputs: LossInputs) -> Tensor:
        """[replies, tokens]. The learner masks and averages it, and adds the KL and entropy terms."""


class Clipped(Loss):
    """This is the clipped surrogate loss of PPO and GRPO."""

    clip_low: Annotated[float, Field(gt=0, le=1)] = 0.2
    """The ratio of the new probability to the old one is clipped at 1 minus this value."""
    clip_high: Annotated[float, Field(gt=0)] = 0.28
    """The ratio of the new probability to the old one is clipped at 1 plus this value."""

    def per_token(self, inputs: LossInputs) -> Tensor:
        return self._clip(inputs.log_ratios.exp(), inputs.advantages)

    def _clip(self, ratios: Tensor, advantages: Tensor) -> Tensor:
        clipped = ratios.clamp(1 - self.clip_low, 1 + self.clip_high)
        return -(ratios * advantages).minimum(clipped * advantages)


class Gspo(Clipped):
    """A whole reply has one ratio, the geometric mean of its tokens' ratios (Zheng et al., 2025).

    With `average=episode`, all the replies of an episode have one ratio.
    """

    has_sequence_ratio: ClassVar[bool] = True

    average: Average = "sequence"
    clip_low: Annotated[float, Field(gt=0, le=1)] = 3e-4
    clip_high: Annotated[float, Field(gt=0)] = 4e-4

    def per_token(self, inputs: LossInputs) -> Tensor:
        mean = inputs.log_ratios.sum(1, keepdim=True) / inputs.mask.sum(1, keepdim=True).clamp(min=1)
        # The paper's GSPO-token: the same value, but each token's gradient has its own advantage.
        own = mean.detach() + (inputs.log_ratios - inputs.log_ratios.detach())
        return self._clip(own.clamp(max=10).exp(), inputs.advantages)


class Cispo(Loss):
    """The ratio is clipped as a constant weight, so no token loses its gradient (MiniMax, 2025)."""

    clip_low: Annotated[float, Field(gt=0, le=1)] = 1.0
    """The weight is at least 1 minus this value. At 1 it has no lower bound."""
    clip_high: Annotated[float, Field(gt=0)] = 4.0
    """The weight is at most 1 plus this value."""

    def per_token(self, inputs: LossInputs) -> Tensor:
        weights = inputs.log_ratios.detach().exp().clamp(1 - self.clip_low, 1 + self.clip_high)
        return -weights * inputs.advantages * inputs.logprobs


class Sapo(Loss):
    """A sigmoid of the ratio replaces the clip, so that the gradient fades smoothly (Gao et al., 2025)."""

    average: Average = "sequence"
    tau_positive: Annotated[float, Field(gt=0)] = 1.0
    """For a positive advantage, a higher value makes the gradient fade faster as the ratio leaves 1."""
    tau_negative: Annotated[float, Field(gt=0)] = 1.05
    """For a negative advantage, a higher value makes the gradient fade faster as the ratio leaves 1."""

    def per_token(self, inputs: LossInputs) -> Tensor:
        advantages = inputs.advantages
        tau = advantages.new_tensor(self.tau_positive).where(advantages > 0, self.tau_negative)
        return -(tau * inputs.log_ratios.expm1()).sigmoid() * 4 / tau * advantages


class Supervised(Loss):
    """This is the cross-entropy loss of supervised fine-tuning (SFT), on the replies of `rollout.player`."""

    uses_advantages: ClassVar[bool] = False

    def per_token(self, inputs: LossInputs) -> Tensor:
        return -inputs.logprobs


BUILTIN_LOSSES = {
    "clipped": f"{__name__}:Clipped",
    "gspo": f"{__name__}:Gspo",
    "cispo": f"{__name__}:Cispo",
    "sapo": f"{__name__}:Sapo",
    "supervised": f"{__name__}:Supervised",
}
