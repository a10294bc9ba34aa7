"""The `optim`, `critic` and `teacher` sections of a config."""

import math
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from espalier.base.locations import ModelName
from espalier.base.settings import Count, Positive, Settings, Several, Template

Beta = Annotated[float, Field(ge=0, lt=1)]


class OptimSettings(Settings):
    lr: Annotated[float, Field(gt=0)] = 1e-6
    """This is the peak learning rate. With `model.lora` the default is 1e-4, or ten times a recipe's."""
    betas: tuple[Beta, Beta] = (0.9, 0.999)
    """AdamW uses these two decay rates for its averages of the gradient and of its square."""
    weight_decay: Annotated[float, Field(ge=0)] = 0.0
    """AdamW applies this weight decay to all trained weights."""
    schedule: Literal["constant", "linear", "cosine"] = "constant"
    """After the warm-up, the learning rate stays `constant`, or falls on a `linear` or `cosine` curve."""
    schedule_steps: Positive | None = None
    """A linear or cosine schedule lasts this many steps, including the warm-up. The default is `run.steps`.

    After that, the learning rate stays at `optim.final_fraction` of its peak.
    """
    warmup: Count = 0
    """The learning rate rises linearly to its peak over this many steps."""
    final_fraction: Annotated[float, Field(ge=0, le=1)] = 0.0
    """A linear or cosine schedule falls to this share of the peak learning rate."""
    max_grad_norm: Annotated[float, Field(gt=0)] | None = 1.0
    """The gradient is clipped to this norm. `null` turns clipping off."""
    minibatches: Positive = 1
    """A step's replies are split into this many minibatches, with one optimiser update for each."""
    minibatch_size: Positive | None = None
    """A minibatch has at most this many replies. It raises `optim.minibatches` where needed."""
    epochs: Positive = 1
    """The optimiser passes over each step's replies this many times (PPO epochs)."""
    micro_batch_tokens: Positive | None = None
    """One forward and backward pass takes at most this many tokens.

    Gradients are accumulated, so it changes only memory and speed. The default is 768 on a CPU and 8,192 on a
    GPU, or what fits.
    """
    checkpointing: bool | None = None
    """If true, layers are recomputed in the backward pass (gradient checkpointing).

    That takes far less memory and a third more time. By default it is on only if the run would not fit
    otherwise.
    """
    offload: Several[Literal["activations", "optimizer", "reference"]] | None = None
    """Any of `activations`, `optimizer` and `reference` that this lists is kept in the host's memory.

    By default, a run offloads only what it must to fit.
    """

    @model_validator(mode="after")
    def _offloads_only_recomputed_layers(self) -> Self:
        if self.checkpointing is False and self.offloads("activations"):
            raise ValueError("optim.offload=activations needs optim.checkpointing. Set that to true")
        return self

    @model_validator(mode="after")
    def _has_steps_to_fall_in(self) -> Self:
        if self.schedule_steps and self.schedule == "constant":
            raise ValueError("optim.schedule_steps needs a schedule. Set optim.schedule to linear or cosine")
        if self.schedule_steps and self.schedule_steps <= self.warmup:
            raise ValueError("optim.schedule_steps includes the warm-up. Set it above optim.warmup")
        return self

    def offloads(self, part: str) -> bool:
        return part in (self.offload or ())

    def for_lora(self) -> Self:
        """An adapter moves the model far less than the same step on all its weights would."""
        rate = float(f"{self.lr * 10:.12g}") if "lr" in self.model_fields_set else 1e-4
        return self.model_copy(update={"lr": rate})

    def rate(self, step: int, steps: int) -> float:
        """The learning rate of a step, counted from 1, in a run of so many `steps`."""
        if step <= self.warmup:
            return self.lr * step / self.warmup
        done = min(1, (step - self.warmup - 1) / max(1, (self.schedule_steps or steps) - self.warmup))
        left = {"constant": 1, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}
        return self.lr * (self.final_fraction + (1 - self.final_fraction) * left[self.schedule])


class CriticSettings(Settings):
    name: ModelName | None = None
    """The critic (value model) starts from this encoder or causal model. The default is `model.name`."""
    revision: str | None = None
    """The critic is loaded from this branch, tag or commit on the hub."""
    freeze: tuple[str, ...] = ()
    """These weights of the critic are not trained. They are named as in `model.freeze`."""
    lr: Annotated[float, Field(gt=0)] = 5e-5
    """The critic is trained at this learning rate."""
    max_tokens: Annotated[int, Field(ge=16)] = 2560
    """The critic reads at most this many tokens. A longer history loses its middle."""
    warmup: Count = 0
    """For this many steps at the start, only the critic learns, and the policy does not."""
    updates: Positive = 1
    """The critic passes over each step's messages this many times."""
    clip: Annotated[float, Field(gt=0)] = 0.5
    """The critic's loss is clipped once a value has moved this far within one step, as in PPO."""


class TeacherSettings(Settings):
    name: ModelName | None = None
    """This model is the teacher in on-policy distillation, and must have the student's vocabulary.

    With `self`, the student teaches itself.
    """
    revision: str | None = None
    """The teacher is loaded from this branch, tag or commit on the hub."""
    context: Template = None
    """Only the teacher sees this text.

    `{column}` stands for a row's value, and `{feedback}` for the environment's feedback.
    """
    weight: Annotated[float, Field(gt=0)] = 1.0
    """The advantage that comes from the teacher is multiplied by this weight."""
    reward_weight: Annotated[float, Field(ge=0)] = 1.0
    """The advantage that comes from rewards is multiplied by this weight. At 0 they are only measured."""
    update_rate: Annotated[float, Field(ge=0, le=1)] = 0.05
    """With `self`, the teacher moves this share of the way to the student after each step.

    At 0 it stays the starting model.
    """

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
