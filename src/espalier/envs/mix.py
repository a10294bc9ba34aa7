"""The `env` section of a run on several environments. Each problem is played by that of its part."""

from typing import Annotated, Any, Literal, NoReturn, Self

from pydantic import Field, model_validator

from espalier.base.errors import InputError
from espalier.base.locations import Location, PluginName
from espalier.base.settings import Count, Positive, Settings
from espalier.envs.protocol import Env, EnvSettings


class PartEval(Settings):
    data: Location | None = None
    """This part is validated on the problems in this file."""
    fraction: Annotated[float, Field(ge=0, lt=1)] | None = None
    """This replaces `eval.fraction` for this part."""
    episodes: Count | None = None
    """This replaces `eval.episodes` for this part."""


class PartRollout(Settings):
    max_tokens: Positive | None = None
    """This replaces `rollout.max_tokens` for this part."""
    max_turns: Positive | None = None
    """This replaces `rollout.max_turns` for this part."""
    history: Literal["full", "state"] | None = None
    """This replaces `rollout.history` for this part."""


class PartSettings(Settings):
    name: PluginName
    """The part plays this environment, whose own keys go beside this one."""
    weight: Annotated[float, Field(ge=0)] = 1.0
    """The part's share of the groups and of the score is in proportion to this weight.

    At 0 it is scored but never trained on.
    """
    eval: PartEval = PartEval()
    rollout: PartRollout = PartRollout()


class MixSettings(EnvSettings):
    parts: dict[str, PartSettings]
    """The run trains on these parts.

    Each has a name of your choice, and is an `env` section with a `weight`.
    """

    @model_validator(mode="after")
    def _usable(self) -> Self:
        for key in EnvSettings.model_fields:
            if getattr(self, key) is not None:
                raise ValueError(f"A mix has no env.{key} of its own. Set env.parts.NAME.{key} in its place")
        if not any(part.weight for part in self.parts.values()):
            raise ValueError("No part of env.parts has a weight above 0. Give one a weight")
        return self


class Mix(Env):
    """Several environments in one run, by weight, each with its own metrics, baselines and score."""

    Settings = MixSettings

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise InputError("This takes one environment, and a mix has several. Choose one with --part NAME.")

    check = generate = read = reset = step = _refuse
