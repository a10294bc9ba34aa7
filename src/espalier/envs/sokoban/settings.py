"""The `env` keys of Sokoban, and warnings about their combinations."""

from functools import cached_property
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from espalier.base.settings import Positive, Settings
from espalier.envs.protocol import EnvSettings
from espalier.envs.sokoban.board import Tiles

View = Literal["grid", "coord", "grid_coord", "relative", "interior"]
DRAWN_VIEWS = ("grid", "grid_coord", "interior")
Symbol = Annotated[str, Field(min_length=1)]


class Symbols(Settings):
    """What the drawn views show for each kind of cell."""

    wall: Symbol = "#"
    """This symbol draws a wall."""
    floor: Symbol = "_"
    """This symbol draws an empty cell."""
    target: Symbol = "O"
    """This symbol draws an empty target."""
    box: Symbol = "X"
    """This symbol draws a box that is not on a target."""
    box_on_target: Symbol = "√"
    """This symbol draws a box on a target."""
    player: Symbol = "P"
    """This symbol draws the player, when not on a target."""
    player_on_target: Symbol = "S"
    """This symbol draws the player on a target."""

    @cached_property
    def tiles(self) -> Tiles:
        return Tiles(**self.model_dump())

    @model_validator(mode="after")
    def _distinct(self) -> Self:
        names: dict[str, str] = {}
        for name, symbol in self.model_dump().items():
            if names.setdefault(symbol, name) != name:
                raise ValueError(f"{names[symbol]} and {name} are both {symbol!r}; give each its own symbol")
        return self


class SokobanSettings(EnvSettings):
    size: Annotated[int, Field(ge=5, le=20)] = 6
    """A generated board has this many rows and columns, with its outer wall."""
    boxes: Positive = 1
    """A generated board has this many boxes."""
    min_solution: Positive = 1
    """Generate only boards whose shortest solution has at least this many moves."""
    max_solution: Positive | None = None
    """Generate only boards whose shortest solution has at most this many moves."""
    view: View = "grid_coord"
    """The model sees the board in this view: `grid`, `coord`, `grid_coord`, `relative` or `interior`."""
    symbols: Symbols = Symbols()
    """The symbols of the views that draw the board."""
    protocol: Literal["text", "choice"] = "text"
    """With `text`, moves are parsed from a free reply. With `choice`, each reply is one of the four moves."""
    max_actions: Positive = 10
    """An episode has at most this many moves."""
    max_turns: Positive = 5
    """With the text protocol, an episode has at most this many replies."""
    actions_per_turn: Positive = 2
    """With the text protocol, at most this many moves of one reply are played."""
    think: bool = True
    """If true, a reply of the text protocol has a think block before its answer."""
    format_penalty: Annotated[float, Field(le=0)] = -0.1
    """With the text protocol, a reply that has no move, or an unknown one, earns this reward."""
    reward: Literal["game", "sparse"] = "game"
    """`game` rewards each move, each box and the solution. `sparse` gives 1 for the solution only."""
    charge_unplayed: bool = True
    """If true, an unsolved episode also pays for its unused moves, so that idling gains nothing."""
    shaping: Annotated[float, Field(ge=0)] = 0.0
    """In training, a move that gets one step closer to a solution earns this extra reward. 0 turns it off."""
    max_states: Positive = 200_000
    """Shaping, the solver and the limits on a solution's length may search this many states of a board."""

    @model_validator(mode="after")
    def _possible(self) -> Self:
        if self.max_solution is not None and self.min_solution > self.max_solution:
            raise ValueError(
                f"env.min_solution={self.min_solution} is above env.max_solution={self.max_solution}. "
                "Lower the first or raise the second"
            )
        return self

    @property
    def move_budget(self) -> int:
        """The most moves that an episode can hold."""
        if self.protocol == "choice":
            return self.max_actions
        return min(self.max_actions, self.max_turns * self.actions_per_turn)


def idle_settings(settings: SokobanSettings) -> list[str]:
    """A warning for each setting that was changed but that another one leaves without effect."""
    idle: dict[str, tuple[str, ...]] = {}
    if settings.protocol == "choice":
        idle["env.protocol=choice"] = ("max_turns", "actions_per_turn", "think", "format_penalty")
    if settings.reward == "sparse":
        idle["env.reward=sparse"] = ("charge_unplayed",)
    if settings.view not in DRAWN_VIEWS:
        idle[f"env.view={settings.view}"] = ("symbols",)
    if settings.data is not None:
        idle["levels from env.data"] = ("size", "boxes", "min_solution", "max_solution")
    # Values are compared with the defaults because a run's frozen config sets every key.
    return [
        f"env.{name} has no effect with {cause}. Remove it."
        for cause, names in idle.items()
        for name in names
        if getattr(settings, name) != SokobanSettings.model_fields[name].default
    ]


def budget_warnings(settings: SokobanSettings) -> list[str]:
    warnings = []
    if settings.move_budget < settings.max_actions:
        warnings.append(
            f"env.max_turns={settings.max_turns} turns of env.actions_per_turn={settings.actions_per_turn} "
            f"allow {settings.move_budget} moves, fewer than env.max_actions={settings.max_actions}. "
            "Raise one of the first two, or lower the last."
        )
    if settings.data is None and settings.min_solution > settings.move_budget:
        warnings.append(
            f"No board can be solved: env.min_solution={settings.min_solution}, but an episode has "
            f"{settings.move_budget} moves. Lower env.min_solution or allow more moves."
        )
    return warnings
