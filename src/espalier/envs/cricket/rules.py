"""The rules of a match, and what decisions are assumed to do. Cricsheet records none of those."""

import functools
from dataclasses import dataclass
from math import ceil
from typing import Annotated, Literal, get_args

from pydantic import Field

from espalier.base.settings import Settings
from espalier.envs.cricket.table import DEEP_FIELDERS, State, load_table, phase_of, pressure_of

Shot = Literal["defend", "single", "rotate", "boundary", "six"]
Risk = Literal["low", "balanced", "high"]
Zone = Literal["off", "leg", "straight", "behind"]
Line = Literal["outside_off", "stumps", "leg"]
Length = Literal["yorker", "full", "good", "short"]
Delivery = Literal["stock", "variation"]
Style = Literal["pace", "spin"]
Setting = Literal["attacking", "balanced", "defensive"]
Aim = Literal["contain", "wicket"]
SHOTS, RISKS, ZONES, LINES, LENGTHS, DELIVERIES = map(get_args, (Shot, Risk, Zone, Line, Length, Delivery))

Size = Annotated[float, Field(ge=0, le=3)]


class Effects(Settings):
    """The first five add up to aggression. The others add up to the batter's edge."""

    shot: Size = 0.4
    """Aggression rises by this for each step from the shot `rotate` to `six`, and falls towards `defend`."""
    risk: Size = 0.2
    """Aggression rises by this if the batter is told to take high risks, and falls by it for low ones."""
    line: Size = 0.15
    """Aggression rises by this if the bowler aims at `stumps`, and falls by it for the line `leg`."""
    field: Size = 0.15
    """An attacking field raises aggression by this, and a defensive one lowers it.

    The effect is smaller when fewer than five fielders are allowed deep.
    """
    aim: Size = 0.15
    """Aggression rises by this if the bowler is told to take a wicket, and falls by it if told to contain."""
    zone: Size = 0.24
    """A shot into the guarded zone lowers the batter's edge by this. Any other adds a third of it."""
    weakness: Size = 0.36
    """A ball of the batter's weak length lowers the batter's edge by this. Any other adds a third of it."""
    style: Size = 0.06
    """The batter's edge falls by this against the bowling style they dislike, and rises against the other."""
    skill: Size = 0.04
    """The batter's edge rises by this for each point of skill (1 to 5) that they have over the bowler."""
    repeat: Size = 0.1
    """A side loses this much edge if it repeats its last planned zone, or a stock ball's line and length."""
    variation: Size = 0.5
    """A variation delivery makes wides and no-balls likelier by this share."""
    pitch: Size = 0.14
    """The pitch adds a random edge for both sides' batters, with this standard deviation."""
    strength: Size = 0.07
    """Each team has a random strength with this standard deviation, and the difference adds to its edge."""


@dataclass(frozen=True)
class Orders:
    """What a side does for the next ball. The defaults are neutral."""

    shot: str = "rotate"
    risk: str = "balanced"
    zone: str | None = None
    """None leaves the batter to their favourite."""
    line: str = "outside_off"
    length: str = "good"
    delivery: str = "stock"
    aim: str | None = None
    field: str = "balanced"
    guard: str = "off"
    player: int | None = None
    """The batter or the bowler to bring in, where that is allowed."""


class Rules:
    def __init__(self, overs: int, wickets: int | None, table: str | None, effects: Effects) -> None:
        self.overs, self.balls, self.effects = overs, 6 * overs, effects
        self.wickets = wickets or (2 if overs <= 3 else min(10, overs // 2 + 1))
        self.quota = ceil(overs / 5)
        self.table = load_table(table or ("t20" if overs <= 20 else "odi"))
        self._overs = [int((over + 0.5) * self.table.overs / overs) for over in range(overs)]
        self.phases = [phase_of(over, self.table.overs) for over in self._overs]
        self.deep = [DEEP_FIELDERS[self.table.overs][phase] for phase in self.phases]
        self._pairs = [10 * lost // self.wickets // 2 for lost in range(self.wickets)]

    def state(self, balls: int, wickets: int, needed: int | None) -> State:
        """A short match is stretched over the table's overs and ten wickets."""
        return self._pairs[wickets], pressure_of(needed, self.balls - balls), self._overs[balls // 6]

    @functools.cached_property
    def runs_to_come(self) -> list[list[float]]:
        """By balls bowled and wickets lost: what neutral play adds in a first innings."""
        ahead = [[0.0] * (self.wickets + 1) for _ in range(self.balls + 1)]
        for balls in reversed(range(self.balls)):
            for lost in reversed(range(self.wickets)):
                total = stay = 0.0
                for ball, p in self.table.chances(self.state(balls, lost, None)).items():
                    total += p * (ball.runs + ahead[balls + (ball.kind == "legal")][lost + bool(ball.wicket)])
                    stay += p * (ball.kind != "legal" and not ball.wicket)
                ahead[balls][lost] = total / (1 - stay)
        return ahead

    @property
    def par(self) -> float:
        return self.runs_to_come[0][0]


make_rules = functools.lru_cache(maxsize=32)(Rules)
