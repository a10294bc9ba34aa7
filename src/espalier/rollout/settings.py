"""The `rollout` section of a config."""

from typing import Annotated, Literal

from pydantic import Field, field_validator

from espalier.base.settings import Count, Positive, Settings, Several
from espalier.model.decoding import Decoding


class RolloutSettings(Settings):
    problems: Positive = 8
    """Each step trains on this many problems (prompts)."""
    group_size: Positive = 8
    """Each problem is played this many times, and these episodes form a group."""
    revisit: Annotated[float, Field(ge=0, lt=1)] = 0.0
    """This share of the groups goes back to a problem whose rewards differed when it was last played."""
    max_tokens: Positive = 256
    """One reply has at most this many tokens."""
    temperature: Annotated[float, Field(ge=0)] = 1.0
    """Replies are sampled at this temperature, and the learner's log-probs use it too."""
    top_k: Positive | None = None
    """Each token is sampled from only this many of the likeliest tokens."""
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    """Each token is sampled from only the likeliest tokens whose probabilities add up to this."""
    ignore_eos: bool = False
    """If true, every reply runs past its end token to `rollout.max_tokens`, which is for benchmarks."""
    history: Literal["full", "state"] = "full"
    """With `full`, the model sees the whole conversation so far.

    With `state`, it sees only the system messages and the present observation.
    """
    context: Positive | None = None
    """A conversation and its next reply have at most this many tokens. The default is the model's limit."""
    max_prompt_tokens: Positive | None = None
    """A conversation has at most this many tokens before its next reply.

    By default it may have as many as leave room for a reply in `rollout.context`.
    """
    max_turns: Positive = 1000
    """An episode ends after this many turns, if its environment has not ended it."""
    player: str | None = None
    """This scripted player, such as `random`, replies in place of the model."""
    fork_turns: Several[Annotated[int, Field(ge=2)]] = ()
    """Every episode forks at these turns, counted from 1. A fork samples several replies to one history."""
    fork_rate: Annotated[float, Field(ge=0, le=1)] = 0.0
    """An episode forks with this chance at any other turn after the first.

    With `credit.name=fork` and no `rollout.fork_turns`, the default is 0.3.
    """
    fork_size: Annotated[int, Field(ge=2)] = 2
    """A fork has this many replies (siblings), with that of the episode that forks."""
    fork_depth: Positive = 1
    """Forks nest this deep. At 1, a new branch plays to its end without forking again."""
    budget_episodes: Positive | None = None
    """After a problem's group, more episodes restart from the states whose value is least certain.

    The problem gets at most this many episodes in all.
    """
    budget_tokens: Positive | None = None
    """This limits such restarts to about this many tokens for a problem. A shared prefix counts once."""
    playout: str | None = None
    """This scripted player finishes the side branches of a fork, so that each costs only one reply."""
    constrain_tools: Literal["off", "required", "all"] = "off"
    """Decoding is constrained so that every reply is one valid tool call, unless this is `off`.

    `all` allows any of the tool's arguments, and `required` only the required ones.
    """
    timeout: Annotated[float, Field(gt=0)] = 300.0
    """One call of an environment or a reward function may take this many seconds."""
    workers: Count = 1
    """This many processes run the reward functions. At 0 they run in the trainer's own process."""
    isolate: bool = False
    """If true, the whole environment runs in those processes, so that a crash costs only episodes."""
    concurrency: Positive = 512
    """At most this many episodes are in play at once, not counting their forks."""
    staleness: Annotated[float, Field(ge=0, le=100)] = 0.0
    """Sampling may run this many steps ahead of learning (asynchronous RL). 0 is synchronous."""
    partial: bool = True
    """If true, an episode that is under way continues with new weights.

    If false, new weights wait until every such episode has ended.
    """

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
