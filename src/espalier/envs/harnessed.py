"""An environment in which an outside program, the harness, calls the model through a chat API."""

import asyncio
from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any, ClassVar, Literal

from pydantic import field_validator

from espalier.base.errors import InputError
from espalier.base.settings import OPERATIONAL, Count
from espalier.envs.protocol import Env, EnvSettings, Outcome, Problem, Reply

Ending = Literal["agent_completed", "max_turns_reached", "overlong", "timeout", "error", "env_setup_failed"]
"""Only the last is a fault of the surroundings. A trial that ends otherwise without a reward has failed."""


class HarnessedSettings(EnvSettings):
    retries: Annotated[Count, OPERATIONAL] = 2
    """A trial starts afresh up to this many times if its sandbox fails or its token ids are missing."""
    drop: tuple[Ending, ...] = ("env_setup_failed",)
    """A trial that has one of these endings is left out of training."""
    max_no_tool: Count = 3
    """A trial ends after this many replies in a row that were offered tools and called none.

    At 0 it never ends for that reason.
    """
    train_side_calls: bool = False
    """If true, the replies to sub-agents and to requests for a title are also trained on."""

    @field_validator("drop", mode="before")
    @classmethod
    def _accept_commas(cls, endings: object) -> object:
        return endings.replace(",", " ").split() if isinstance(endings, str) else endings or ()


@dataclass(frozen=True)
class ProxyAccess:
    """The way to the model, for one attempt."""

    port: int
    path: str
    """On loopback. The API lies under `/v1` of it."""
    spent: asyncio.Event
    """Set when the attempt may make no more calls."""
    context: int
    max_tokens: int


@dataclass(frozen=True)
class Verdict:
    ending: Ending
    reward: float | None = None
    success: bool | None = None
    error: str | None = None
    metrics: Mapping[str, float] = field(default_factory=dict)
    notes: Mapping[str, Any] = field(default_factory=dict)


class Harnessed(Env):
    """`reset` only shows the problem."""

    Settings: ClassVar[type[EnvSettings]] = HarnessedSettings
    forkable = False  # a harness keeps its state in its own processes

    @abstractmethod
    async def attempt(self, problem: Problem, player: ProxyAccess | str) -> Verdict:
        """One whole trial, by the harness or by a scripted player. It keeps its own time limits."""

    def step(self, reply: Reply) -> Outcome:
        raise InputError(f"{type(self).__name__} is played by a harness. Use train, eval or select.")
