"""The `optim`, `critic` and `teacher` sections of a config."""

import math
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from espalier.base.locations import ModelName
from espalier.base.settings import Count, Positive, Settings, Several, Template

Beta = Annotated[float, Field(ge=0, lt=1)]


class OptimSettings(Settings):
    lr: Annotated[float, Field(gt=0)] = 1e-6
    """The learning rate at its peak. With `model.lora` the default is 1e-4, or ten times a recipe's."""
    betas: tuple[Beta, Beta] = (0.9, 0.999)
    """AdamW's."""
    weight_decay: Annotated[float, Field(ge=0)] = 0.0
    """AdamW's."""
    schedule: Literal["constant", "linear", "cosine"] = "constant"
    """How the rate falls after the warm-up."""
    warmup: Count = 0
    """The steps over which the rate rises to its peak."""
    final_fraction: Annotated[float, Field(ge=0, le=1)] = 0.0
    """The share of the peak rate that a linear or cosine schedule falls to."""
    max_grad_norm: Annotated[float, Field(gt=0)] | None = 1.0
    """Longer gradients are scaled down to this length."""
    minibatches: Positive = 1
    """The updates that one pass over a step's episodes is split into."""
    minibatch_size: Positive | None = None
    """The most replies in one update. It raises `minibatches` where needed."""
    epochs: Positive = 1
    """The passes over a step's episodes."""
    micro_batch_tokens: Positive | None = None
    """The most tokens in one pass: 768 on a CPU, 8,192 on a GPU, or what fits. The gradient is the same."""
    checkpointing: bool | None = None
    """Recompute layers in the backward pass: far less memory, a third more time. By default, if needed."""
    offload: Several[Literal["activations", "optimizer", "reference"]] | None = None
    """Which of `activations`, `optimizer` and `reference` wait in host memory. By default, those needed."""

    @model_validator(mode="after")
    def _offloads_only_recomputed_layers(self) -> Self:
        if self.checkpointing is False and self.offloads("activations"):
            raise ValueError("optim.offload=activations needs optim.checkpointing. Set that to true")
        return self

    def offloads(self, part: str) -> bool:
        return part in (self.offload or ())

    def for_lora(self) -> Self:
        """An adapter moves the model far less than the same step on all its weights would."""
        rate = float(f"{self.lr * 10:.12g}") if "lr" in self.model_fields_set else 1e-4
        return self.model_copy(update={"lr": rate})

    def rate(self, step: int, steps: int) -> float:
        """The learning rate of a step, counted from 1."""
        if step <= self.warmup:
            return self.lr * step / self.warmup
        done = min(1, (step - self.warmup - 1) / max(1, steps - self.warmup))
        left = {"constant": 1, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}[
            self.schedule
        ]
        return self.lr * (self.final_fraction + (1 - self.final_fraction) * left)


class CriticSettings(Settings):
    name: ModelName | None = None
    """An encoder or a causal model. By default, `model.name`."""
    revision: str | None = None
    """A branch, tag or commit on the hub."""
    freeze: tuple[str, ...] = ()
    """As `model.freeze`."""
    lr: Annotated[float, Field(gt=0)] = 5e-5
    """The critic's learning rate."""
    max_tokens: Annotated[int, Field(ge=16)] = 2560
    """A longer history loses its middle."""
    warmup: Count = 0
    """The first steps, in which the critic learns and the policy does not."""
    updates: Positive = 1
    """Its passes over a step's messages."""
    clip: Annotated[float, Field(gt=0)] = 0.5
    """How far a value may move in one step before it stops giving a gradient."""


class TeacherSettings(Settings):
    name: ModelName | None = None
    """A model with the student's vocabulary, or `self`. Its log-probs give credit to each sampled token."""
    revision: str | None = None
    """A branch, tag or commit on the hub."""
    context: Template = None
    """Text that only the teacher sees. `{column}` is a row's value, and `{feedback}` an outcome's."""
    weight: Annotated[float, Field(gt=0)] = 1.0
    """What the teacher's credit is multiplied by."""
    reward_weight: Annotated[float, Field(ge=0)] = 1.0
    """The same, for the credit from rewards. At 0 they are only measured."""
    update_rate: Annotated[float, Field(ge=0, le=1)] = 0.05
    """How far `self` moves towards the student after a step. At 0 it stays the starting model."""

    @model_validator(mode="after")
    def _require_an_effect(self) -> Self:
        changed = [
            key for key, field in type(self).model_fields.items() if getattr(self, key) != field.default
        ]
        if changed and not self.name:
            raise ValueError(f"teacher.{changed[0]} needs a teacher. Set teacher.name to a model, or to self")
        if self.is_self and not (self.context or "").strip():
            raise ValueError(
                "teacher.name=self knows no more than the student. Show it something, as in "
                "teacher.context='A good reply: {answer}'"
            )
        if (unused := "revision" if self.is_self else "update_rate") in changed:
            raise ValueError(f"teacher.{unused} has no effect with teacher.name={self.name}. Remove it")
        return self

    @property
    def is_self(self) -> bool:
        return self.name == "self"

    @property
    def moves(self) -> bool:
        return self.is_self and self.update_rate > 0
