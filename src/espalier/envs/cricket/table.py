"""What a ball does in each state of an innings, from counts of real deliveries."""

import functools
import json
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Mapping
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple

from espalier.base.errors import InputError

FORMAT = 1
PHASES = ("powerplay", "middle", "death")
_PHASE_STARTS = {20: (6, 15), 50: (10, 40)}
DEEP_FIELDERS = {20: (2, 5, 5), 50: (2, 4, 5)}
_PRIOR_BALLS = 50
_FEWEST_OVERS = 20


class Ball(NamedTuple):
    kind: str
    """legal, wide or no_ball."""
    runs: int
    """With extras."""
    boundary: bool
    wicket: str
    """Empty, out or run_out."""


class Group(NamedTuple):
    """The outcomes that decisions move together."""

    mass: float
    balls: list[Ball]
    cumulative: list[float]


State = tuple[int, int, int]
"""Wickets lost in pairs, pressure and over: the order in which they are added to the phase."""


def phase_of(over: int, overs: int) -> int:
    return bisect_right(_PHASE_STARTS[overs], over)


def pressure_of(needed: int | None, balls_left: int) -> int:
    """0 in a first innings, then by the required rate: under 6, 9 or 12, or more."""
    return 0 if needed is None else 1 + bisect_right((6, 9, 12), 6 * needed / max(1, balls_left))


class Table:
    def __init__(self, stored: Mapping[str, Any]) -> None:
        self.overs: int = stored["overs"]
        self._balls = [Ball(*ball) for ball in stored["balls"]]
        self._counts = self._by_level(stored["counts"])
        self._scoring = self._by_level(stored["runs_in_an_over"])
        self.groups = functools.cache(self._groups)
        self.chances = functools.cache(self._chances)

    def real_overs(self, state: State) -> Counter[int]:
        """How many real overs from a like state gave each number of runs."""
        known = (self._scoring.get(key, Counter()) for key in reversed(self._levels(state)[:-1]))
        return next((runs for runs in known if runs.total() >= _FEWEST_OVERS), self._scoring[()])

    def _chances(self, state: State) -> dict[Ball, float]:
        """Each level of detail starts from the one above it, as if that were 50 more balls."""
        chances = {index: count / self._counts[()].total() for index, count in self._counts[()].items()}
        for key in self._levels(state)[1:]:
            counts = self._counts.get(key, Counter())
            total = counts.total() + _PRIOR_BALLS
            chances = {index: (counts[index] + _PRIOR_BALLS * p) / total for index, p in chances.items()}
        return {self._balls[index]: p for index, p in chances.items()}

    def _groups(self, state: State) -> list[Group]:
        """Wickets, other legal balls, other extras and boundaries: from worst to best for the batter."""
        members: list[list[Ball]] = [[], [], [], []]
        chances = self.chances(state)
        for ball in sorted(chances, key=lambda ball: (ball.runs, ball)):
            group = 0 if ball.wicket else 3 if ball.boundary else 1 if ball.kind == "legal" else 2
            members[group].append(ball)
        sums = [list(accumulate(chances[ball] for ball in own)) for own in members]
        return [Group(max(total, default=0.0), own, total) for own, total in zip(members, sums, strict=True)]

    def _levels(self, state: State) -> list[tuple[int, ...]]:
        key = (phase_of(state[2], self.overs), *state)
        return [key[:length] for length in range(len(key) + 1)]

    def _by_level(self, cells: Mapping[str, list[int]]) -> dict[tuple[int, ...], Counter[int]]:
        """A cell is stored as `pair pressure over`, with values and their counts in turn."""
        levels: dict[tuple[int, ...], Counter[int]] = defaultdict(Counter)
        for name, flat in cells.items():
            pair, pressure, over = map(int, name.split())
            for key in self._levels((pair, pressure, over)):
                levels[key].update(dict(zip(flat[::2], flat[1::2], strict=True)))
        return dict(levels)


@functools.cache
def load_table(name: str) -> Table:
    """`t20`, `odi`, or a file that `cricket fit` wrote."""
    path = Path(__file__).with_name("tables") / f"{name}.json" if name in ("t20", "odi") else Path(name)
    try:
        stored = json.loads(path.read_text(encoding="utf-8"))
        if stored["format"] > FORMAT:
            raise ValueError("it is from a newer version")
        (table := Table(stored)).groups((0, 0, 0))
    except (OSError, LookupError, TypeError, ValueError) as error:
        raise InputError(
            f"{path} is not a table of ball outcomes ({error}). Make one with `espalier cricket fit`."
        ) from None
    return table
