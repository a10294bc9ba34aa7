"""The `env` section of a config that trains on prompts."""

from typing import Annotated, Literal

from pydantic import Discriminator, Tag, field_validator

from espalier.base.locations import Location, PluginName
from espalier.base.settings import Settings, Several, Template
from espalier.envs.prompts.judge import JudgeSettings
from espalier.envs.protocol import EnvSettings


class WeightedReward(Settings):
    name: PluginName
    """This names the function: a built-in reward, `file.py:name` or `package.module:name`."""
    weight: float = 1.0
    """The function's value is multiplied by this weight."""


# The tags keep a bad weight from being reported as a bad string.
RewardItem = Annotated[
    Annotated[PluginName, Tag("bare")] | Annotated[WeightedReward, Tag("weighted")],
    Discriminator(lambda item: "weighted" if isinstance(item, dict | WeightedReward) else "bare"),
]


class PromptsSettings(EnvSettings):
    data: Location
    """The rows come from this JSONL, JSON, CSV, TSV or Parquet file, or `hf:owner/name[/config][:split]`."""
    template: Template = None
    """This is the user message, in which `{column}` stands for a row's value.

    Without it, the `prompt` column is used.
    """
    system: str | None = None
    """This system message is put before each prompt."""
    prefill: str = ""
    """Every reply starts with this text, and the model continues it."""
    choices: tuple[str, ...] | None = None
    """If this list is given, decoding is constrained so that the reply is exactly one of its strings."""
    rewards: Several[RewardItem] = ()
    """These reward functions score each reply, and their weighted values add up.

    Each is a name or `{name, weight}`.
    """
    judge: JudgeSettings | None = None
    """A model that reads a rubric (an LLM judge) adds one more reward."""
    reward_input: Literal["auto", "text", "messages"] = "auto"
    """Reward functions get strings with `text`, and lists of messages with `messages`.

    `auto` follows the form of the prompt, as TRL does.
    """
    completion: Template = None
    """A supervised warm start imitates this reply, in which `{column}` stands for a row's value.

    The scripted player `demonstration` gives it.
    """

    @field_validator("choices", mode="before")
    @classmethod
    def _refuse_booleans(cls, choices: object) -> object:
        if isinstance(choices, list) and any(isinstance(choice, bool) for choice in choices):
            raise ValueError("YAML reads yes, no, true and false as booleans, so put each choice in quotes")
        return choices

    @field_validator("choices")
    @classmethod
    def _require_distinct_choices(cls, choices: tuple[str, ...] | None) -> tuple[str, ...] | None:
        if choices is not None and (len(choices) < 2 or len(set(choices)) < len(choices) or not all(choices)):
            raise ValueError("give two or more choices, each different and not empty")
        return choices

    @property
    def gives_rewards(self) -> bool:
        return bool(self.rewards or self.judge)

    @property
    def weighted_rewards(self) -> tuple[WeightedReward, ...]:
        return tuple(WeightedReward(name=item) if isinstance(item, str) else item for item in self.rewards)
