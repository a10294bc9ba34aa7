"""The sections of a config that belong to the run itself."""

import re
from typing import Annotated, Literal

from pydantic import Field, field_validator

from espalier.base.locations import ModelName
from espalier.base.settings import Count, Positive, Settings


class RunSettings(Settings):
    steps: Positive = 100
    """The run trains for this many steps. Each step samples a batch of episodes and learns from it."""
    epochs: Annotated[float, Field(gt=0)] | None = None
    """The run makes this many passes over the rows of `env.data`, in place of `run.steps`.

    By default each pass ends in a validation.
    """
    seed: Count = 0
    """All random draws in training follow from this seed, the step and the problem."""
    start_from: ModelName | None = None
    """The run starts from the weights or the adapter in this checkpoint of `model.name`.

    It has a new optimiser, and `model.name` stays the reference model.
    """
    save_every: Count = 25
    """A checkpoint is saved after every so many steps. At 0, only the last and the best are saved."""
    keep_steps: tuple[Positive, ...] = ()
    """The checkpoints of these steps are saved and never deleted."""
    time_limit: Annotated[float, Field(gt=0)] | None = None
    """The run ends with the step that passes this many seconds. `90s`, `10m` and `2h` also work."""
    memory_gb: Annotated[float, Field(gt=0)] | None = None
    """The run plans to use at most this many GB of its device. By default it plans for what is free."""
    trace_every: Count = 1
    """The episodes of every so many steps are stored, for the viewer. At 0, none are stored."""
    trackers: tuple[Literal["tensorboard", "wandb"], ...] = ()
    """Metrics are also sent to these trackers: `tensorboard`, `wandb` or both."""
    wandb_project: str | None = None
    """The run joins this project in Weights & Biases. The default is `WANDB_PROJECT`, or else `espalier`."""
    wandb_mode: Literal["online", "offline"] | None = None
    """With `offline`, Weights & Biases only writes files to sync later. The default is `WANDB_MODE`."""

    @field_validator("time_limit", mode="before")
    @classmethod
    def _read_units(cls, limit: object) -> object:
        if (
            isinstance(limit, str)
            and (match := re.fullmatch(r"([\d.]+) ?(s|m|h|d)(ec|econd|in|inute|r|our|ay)?s?", limit))
            and not limit.endswith("ms")
        ):
            return float(match[1]) * {"s": 1, "m": 60, "h": 3600, "d": 86400}[match[2]]
        return limit

    @field_validator("trackers", mode="before")
    @classmethod
    def _split_at_commas(cls, trackers: object) -> object:
        return trackers.split(",") if isinstance(trackers, str) else trackers


class DiagnosticsSettings(Settings):
    kl: bool = True
    """If true, a few replies are scored again after each step, which gives the metric `kl_to_previous`."""
    information_every: Count = 0
    """After every so many steps, the run measures how much the model's thinking depends on its prompt.

    At 0 it never does.
    """
    information_pairs: Annotated[int, Field(ge=2)] = 64
    """One such measurement uses this many replies, and scores each under all of their prompts."""
