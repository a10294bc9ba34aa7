"""The `env` section of a cricket config."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from espalier.base.locations import Location
from espalier.base.settings import Settings
from espalier.chat.endpoint import EndpointSettings
from espalier.envs.cricket.rules import Effects, Rules, make_rules
from espalier.envs.protocol import EnvSettings

Weight = Annotated[float, Field(ge=0)]


class Weights(Settings):
    result: Weight = 1.0
    """The reward for the result of the match has this weight."""
    cricket: Weight = 0.3
    """The reward for the quality of play has this weight."""
    behavior: Weight = 0.2
    """The reward for keeping to a declared plan has this weight."""
    validity: Weight = 0.2
    """The reward for making legal tool calls has this weight."""

    @property
    def limit(self) -> float:
        """No return is further from 0."""
        return round(1.1 * self.result + self.cricket + max(self.behavior, self.validity), 12)


class CricketSettings(EnvSettings):
    overs: Annotated[int, Field(ge=1, le=50)] = 5
    """Each innings lasts this many overs."""
    wickets: Annotated[int, Field(ge=1, le=10)] | None = None
    """Each side has this many wickets. By default the number follows from the overs."""
    variant: Literal["per_ball", "per_over"] = "per_ball"
    """With `per_ball` the model plays each ball, and with `per_over` one call holds for a whole over."""
    protocol: Literal["tools", "choice"] = "tools"
    """With `tools`, the model plays by tool calls.

    With `choice`, it sees a few words about the state and answers with one word, a shot or a length.
    """
    tools: Literal["all", "play"] = "all"
    """`all` offers every tool. `play` offers only the toss and the two that play a ball, for small models."""
    opponent: Literal["heuristic", "cricsheet", "llm_live", "llm_cached"] = "heuristic"
    """This captain leads the other side: `heuristic`, `cricsheet`, `llm_live` or `llm_cached`."""
    opponent_endpoint: EndpointSettings | None = None
    """The model at this endpoint is the opponent `llm_live` or `llm_cached`."""
    opponent_data: Location | None = None
    """`llm_live` records its choices in this file, and `llm_cached` reads them from it."""
    on_miss: Literal["error", "fallback"] = "error"
    """In a state that was not recorded, `llm_cached` raises an `error` or makes a `fallback` move."""
    table: Location | None = None
    """The outcomes of balls are drawn from this table, which `espalier cricket fit` can write.

    The default is the built-in `t20` up to 20 overs, and `odi` above.
    """
    effects: Effects = Effects()
    weights: Weights = Weights()

    @model_validator(mode="after")
    def _check_opponent(self) -> Self:
        if self.opponent.startswith("llm") and self.opponent_endpoint is None:
            raise ValueError(
                f"env.opponent={self.opponent} needs env.opponent_endpoint.url and .model. Set both"
            )
        if self.opponent == "llm_cached" and self.opponent_data is None:
            raise ValueError(
                "env.opponent=llm_cached needs the file that llm_live recorded. Set env.opponent_data"
            )
        return self

    def rules(self, overs: int | None = None) -> Rules:
        return make_rules(overs or self.overs, self.wickets, self.table, self.effects)
