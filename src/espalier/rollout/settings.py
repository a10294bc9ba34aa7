"""The `rollout` section of a config."""

from typing import Annotated, Literal

from pydantic import Field, field_validator

from espalier.base.settings import Count, Positive, Settings, Several
from espalier.model.decoding import Decoding


class RolloutSettings(Settings):
    problems: Positive = 8
    """The problems in a step."""
    group_size: Positive = 8
    """The episodes that start from each problem."""
    revisit: Annotated[float, Field(ge=0, lt=1)] = 0.0
    """The share of groups that go back to a problem whose rewards differed when it was last played."""
    max_tokens: Positive = 256
    """The longest reply."""
    temperature: Annotated[float, Field(ge=0)] = 1.0
    """For sampling and for the learner's log-probs alike."""
    top_k: Positive | None = None
    """Draw only from this many of the likeliest tokens."""
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    """Draw only from the likeliest tokens that hold this much."""
    ignore_eos: bool = False
    """Run every reply to `max_tokens`, for timing."""
    history: Literal["full", "state"] = "full"
    """The agent sees all that was said, or only the system messages and the present observation."""
    context: Positive | None = None
    """The most tokens in a history with its reply. By default, the model's limit."""
    max_prompt_tokens: Positive | None = None
    """The most tokens in a history before its reply. By default, whatever leaves room in `context`."""
    max_turns: Positive = 1000
    """Ends an episode that its environment does not."""
    player: str | None = None
    """A scripted player that replies in the model's place, such as `random`."""
    fork_turns: Several[Annotated[int, Field(ge=2)]] = ()
    """The turns, counted from 1, at which every episode forks."""
    fork_rate: Annotated[float, Field(ge=0, le=1)] = 0.0
    """The chance of a fork at any other later turn. With `credit.name=fork` and no `fork_turns`, 0.3."""
    fork_size: Annotated[int, Field(ge=2)] = 2
    """The siblings at a fork."""
    fork_depth: Positive = 1
    """At 1, a new branch plays to its end without forking. At 2, its branches do."""
    budget_episodes: Positive | None = None
    """After a problem's starts, restart from the states most in doubt, up to this many episodes in all."""
    budget_tokens: Positive | None = None
    """The same, up to about this many tokens for a problem. A shared prefix counts once."""
    playout: str | None = None
    """A scripted player. A fork's siblings are then side branches of one reply, which it finishes."""
    constrain_tools: Literal["off", "required", "all"] = "off"
    """Make every reply one valid call, with only its required arguments or with any."""
    timeout: Annotated[float, Field(gt=0)] = 300.0
    """The seconds that one call of an environment or a reward may take."""
    workers: Count = 1
    """The processes that run reward functions. More use more cores. At 0 they run in the trainer's own."""
    isolate: bool = False
    """Run the environment's other calls in those workers too, where even a crash costs only episodes."""
    concurrency: Positive = 512
    """The most episodes, forks aside, that are in play at once."""
    staleness: Annotated[float, Field(ge=0, le=100)] = 0.0
    """How many steps' worth of groups may start ahead of the learner. 0 is synchronous."""
    partial: bool = True
    """An episode may go on under new weights. Otherwise they wait until every episode under way has ended."""

    @field_validator("constrain_tools", mode="before")
    @classmethod
    def _accept_a_switch(cls, value: object) -> object:
        return {"true": "all", "false": "off"}.get(str(value).lower(), value)

    @property
    def decoding(self) -> Decoding:
        return Decoding(self.temperature, self.top_k, self.top_p)

    @property
    def forks(self) -> bool:
        return bool(self.fork_turns or self.fork_rate)

    @property
    def restarts(self) -> bool:
        return bool(self.budget_episodes or self.budget_tokens)


NO_FORKS = {"fork_turns": (), "fork_rate": 0, "budget_episodes": None, "budget_tokens": None}
"""The settings under which each start is one episode."""
