"""What an environment is. It deals in messages and rewards, and knows nothing of tokens."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Mapping, Sequence
from dataclasses import dataclass, field
from random import Random
from typing import Any, ClassVar

from espalier.base.errors import InputError
from espalier.base.keys import Identified
from espalier.base.locations import Location
from espalier.base.settings import Positive, Settings
from espalier.chat.messages import Message

Reward = float | Mapping[str, float] | None
"""One number, or named parts that add up. None leaves the episode unscored, and NaN fails it."""


def add_reward(parts: Mapping[str, float] | None, reward: Reward) -> dict[str, float] | None:
    if parts is None or reward is None:
        return None
    named = reward if isinstance(reward, Mapping) else {"reward": reward}
    return {**parts, **{name: value + parts.get(name, 0) for name, value in named.items()}}


def with_system(system: str, *messages: str | Message) -> list[Message]:
    """An empty system message is left out. A string is the user's message."""
    chat = [{"role": "user", "content": one} if isinstance(one, str) else one for one in messages]
    return [{"role": "system", "content": system}, *chat] if system else chat


class NamedContent(Identified):
    """A base for content that is no row, such as a folder. Its `fingerprint` is its identity."""

    name: str
    """What results and `select.instances` call it. No two problems may share one."""
    row: Mapping[str, Any]
    """What `select` writes for it, which `Env.read` can read back."""


@dataclass(frozen=True)
class Problem:
    """One task. Every episode of a group starts from the same one."""

    content: Any
    """JSON-like: a row of a file, or what `Env.generate` returned."""
    id: str
    """A hash of the content."""
    seed: int = 0
    """The only source of randomness that an environment may use."""
    training: bool = False
    """False in evaluation, where rewards must not be shaped."""
    place: str = ""
    """Where it came from, such as `train.csv, line 7`, for messages."""
    part: str = ""
    """In a mix, the name of the part whose environment plays it."""

    @property
    def name(self) -> str:
        """What stored results call it: its id, unless the content has a name of its own."""
        return self.content.name if isinstance(self.content, NamedContent) else self.id


@dataclass(frozen=True)
class Observation:
    """What the agent is told, and what it may reply."""

    messages: str | Sequence[Message]
    """The messages that are new since the last reply. A string is one user message."""
    choices: Sequence[str] | None = None
    """If given, the reply is exactly one of these."""
    prefill: str = ""
    """Text that starts the reply. It is part of the prompt and is not trained."""
    tools: Sequence[Mapping[str, Any]] | None = None
    """JSON schemas that the chat template lists at the start of the prompt."""
    legal_tools: Sequence[str] | None = None
    """The names of those that a constrained reply may call now. By default, all."""
    fields: Mapping[str, Any] = field(default_factory=dict)
    """The same state as data, for programs. No model sees it."""
    is_whole: bool = False
    """The messages are the whole prompt, and no earlier turn is shown with them."""
    is_opponents: bool = False
    """The model replies as its own opponent. That is not trained, as the rewards are the other side's."""
    state: Any = None
    """Any JSON-like key that is equal where the game stands the same. By default, what the agent is shown."""

    @property
    def chat(self) -> list[Message]:
        """`messages`, always as a list."""
        if isinstance(self.messages, str):
            return [{"role": "user", "content": self.messages}]
        return list(self.messages)


@dataclass(frozen=True)
class Reply:
    """What the agent said."""

    text: str
    """The whole reply, prefill included, without the stop token."""
    thinking: str = ""
    """What stood before `</think>`."""
    answer: str = ""
    """The rest, trimmed. Empty if the thinking never ended."""
    truncated: bool = False
    """Whether `rollout.max_tokens` cut it off."""
    token_ids: Sequence[int] = ()
    """The ids as sampled, for rewards that count them. Empty when no model is playing."""


@dataclass(frozen=True)
class Outcome:
    """What one reply led to."""

    reward: Reward = 0.0
    observation: Observation | None = None
    """None ends the episode."""
    success: bool | None = None
    """Set on the last turn to make the evaluation score a success rate, not a mean return."""
    metrics: Mapping[str, float] = field(default_factory=dict)
    """Averaged over an episode's turns, then over episodes."""
    feedback: str = ""
    """What was right or wrong, in words. It is for `teacher.context`, and the student never sees it."""
    results: Sequence[str] = field(default=(), compare=False)
    """If this ends the episode, what the reply's tool calls returned. Only the viewer shows them."""


@dataclass(frozen=True)
class Progress:
    """How far training has come."""

    step: int = 0
    steps: int = 0


class EnvSettings(Settings):
    """The `env` section of a config. Derive from it to add an environment's own keys."""

    data: Location | None = None
    """The problems come from this file or data set. Without it, the environment generates them."""
    max_problems: Positive | None = None
    """Training uses only this many problems of `env.data`, chosen at random but alike for every seed."""

    @property
    def gives_rewards(self) -> bool:
        """False if these settings leave replies without a reward, so that a run needs a teacher."""
        return True

    def check_constrained_calls(self) -> None:
        """Raise `InputError` if an episode could not end where every reply is a call."""


class Env(ABC):
    """One episode's world. An instance is made for each episode and fork, so keep `__init__` cheap.

    Only `reset` and `step` are required. They, `score_group`, `restore` and `close` may be `async`.
    """

    Settings: ClassVar[type[EnvSettings]] = EnvSettings
    baselines: ClassVar[Sequence[str]] = ()
    """The scripted players that are scored beside the model."""
    forkable: ClassVar[bool] = True
    """Unset this if an episode can be neither restored nor replayed. Settings that fork are then refused."""
    defaults: ClassVar[Mapping[str, Any]] = {}
    """Settings of other sections that come with this environment, by section. A config's own win."""
    is_transcript: bool = False
    """Set this if the player's episodes are data. All are then played before training, and must fit."""
    blocking: bool = False
    """Set this if plain code waits or computes for long. Each episode then has a process of its own."""

    def __init__(self, settings: Any) -> None:
        self.settings = settings

    @abstractmethod
    def reset(self, problem: Problem) -> Observation | Awaitable[Observation]:
        """Start the episode."""

    @abstractmethod
    def step(self, reply: Reply) -> Outcome | Awaitable[Outcome]:
        """Act on a reply."""

    def cut_short(self) -> Outcome | Awaitable[Outcome | None] | None:
        """What to add to the last turn, when `rollout.context` or `rollout.max_turns` ends the episode."""
        return None

    def snapshot(self) -> Any:
        """A copy of all that `step` changes. Without one, a fork replays the replies so far."""
        return None

    def restore(self, snapshot: Any) -> Awaitable[None] | None:
        """Take on a snapshot, right after `reset` on the same problem. Forks share it: do not change it."""
        raise NotImplementedError(f"{type(self).__name__} has snapshot() but no restore().")

    def picture(self) -> str | None:
        """The present state as text in a fixed-width font, for the viewer. No model sees it."""
        return None

    @property
    def opening_tells_problem(self) -> bool:
        """False if problems that open alike are not the same one, so that only their content is held out."""
        return True

    def generate(self, seed: int) -> Any:
        """The content of a problem, the same in every process. Used when there is no `env.data`."""
        return {"seed": seed}

    def count_problems(self) -> int | None:
        """How many problems there are, if the seeds from 0 up give each once and later seeds repeat them."""
        return None

    def count_processes(self) -> int:
        """How many `blocking` episodes may run at once. Further ones wait for a process to be free."""
        return 128

    def read(self, source: str) -> Sequence[tuple[str, Any]]:
        """The place and content of each problem in `env.data` or `eval.data`. By default, its rows."""
        from espalier.data import read_rows

        return [(row.place, row.values) for row in read_rows(source)]

    def accept(self, content: Any) -> Any:
        """Check a problem that a client of `env serve` sends, and return its content."""
        raise InputError("This environment chooses its own problems. Send a seed instead.")

    def return_range(self) -> tuple[float, float]:
        """The least and the most that an episode earns, as a Space's manifest states it."""
        return 0.0, 1.0

    def add_routes(self, app: Any) -> None:
        """Add pages of its own to the FastAPI app of `env serve`."""
        return

    def score_group(
        self, problem: Problem, episodes: Sequence[Sequence[Reply]], progress: Progress
    ) -> Sequence[Reward] | Awaitable[Sequence[Reward]] | None:
        """A further reward for each finished episode of a problem, for rewards that work on batches."""
        return None

    def scripted(self, player: str, observation: Observation, rng: Random) -> str | None:
        """The whole reply of the named player, prefill included, or None if there is no such player."""
        if player == "random" and observation.choices:
            return observation.prefill + rng.choice(observation.choices)
        return None

    def check(self, *, training: bool) -> list[str]:
        """Before any work: raise `InputError` for unusable settings, and return warnings."""
        return []

    def close(self) -> Awaitable[None] | None:
        """Release what the episode held."""
        return None
