"""A match from the captain's side: turns of tool calls, the opponent's answers, and the rubrics."""

import copy
from collections.abc import Sequence
from typing import Any

from espalier.chat.tool_calls import ToolCall
from espalier.chat.tools import ToolError
from espalier.envs.cricket import rubrics
from espalier.envs.cricket.captains import Captain, batting_at
from espalier.envs.cricket.match import Match
from espalier.envs.cricket.rubrics import Tally
from espalier.envs.cricket.rules import Orders, Rules
from espalier.envs.cricket.simulate import win_chance
from espalier.envs.cricket.table import Ball
from espalier.envs.cricket.tools import CaptainTools, Plans, Toss
from espalier.envs.tool_env import make_call, tools_of

TOOLS = tools_of(CaptainTools)
_PLAYING = {name: TOOLS[name] for name in ("call_toss", "play_delivery", "bowl_delivery")}
IDLE_TURNS = 4
_QUITTING = {"result": -1.1, "cricket": -1.0, "behavior": 0.0, "validity": -1.0}


class Game:
    def __init__(self, rules: Rules, seed: int, opponent: Captain, per_over: bool, may_plan: bool) -> None:
        self.match, self.plans, self.tally = Match(rules, seed), Plans(), Tally()
        self._opponent, self.per_over = opponent, per_over
        self.tools = TOOLS if may_plan else _PLAYING
        self.idle = 0
        """The turns since the last one that played."""
        self.told: list[str] = []
        self.error: str | None = None
        self.played: list[Ball] = []
        """With `told` and `error`, what came of the last turn."""
        self.stopped: dict[str, float] | None = None
        """The rubrics of a match that was given up or cut short."""

    @property
    def captain_tools(self) -> CaptainTools:
        return CaptainTools(self.match, self.plans)

    @property
    def is_over(self) -> bool:
        return self.match.finished or self.stopped is not None

    @property
    def is_forfeited(self) -> bool:
        return self.is_over and self.tally.is_absent

    def legal(self) -> list[str]:
        return [name for name in self.captain_tools.legal() if name in self.tools]

    def take_turn(self, calls: Sequence[ToolCall | ToolError]) -> None:
        """The calls are made in order, up to one that plays or is refused. A refused one changes nothing."""
        self.told, self.error, self.played, captain_tools = [], None, [], self.captain_tools
        for number, call in enumerate(calls or [ToolError("No tool was called.")], 1):
            try:
                result = make_call(captain_tools, call, self.tools, self.legal())
            except ToolError as error:
                self.error = str(error)
                break
            if not isinstance(result, str):
                self._play(result)
                self.tally.moves += 1
                self.told += ["Calls after the one that plays were not made."] * (number < len(calls))
                return
            self.told.append(result)
        self.idle += 1
        self.tally.invalid += self.error is not None or self.idle == IDLE_TURNS
        if self.idle == IDLE_TURNS:
            self.error = (
                f"{self.error or ''} After {IDLE_TURNS} turns without play, a default was played.".strip()
            )
            if self.match.innings:
                self.tally.defaults[self.match.now.side] += 1
            usual = batting_at(self.plans.strategy or 0)
            self._play(
                captain_tools.orders(shot=usual.shot, risk=usual.risk)
                if self.match.innings
                else Toss("heads", True)
            )

    def rubrics(self) -> dict[str, float]:
        """Before their weights."""
        match = self.match
        if self.stopped is None and self.is_forfeited:
            return self._forfeit()
        return self.stopped or {
            "result": rubrics.result(match) if match.finished else 0.0,
            "cricket": rubrics.against_par(match),
            "behavior": self.tally.behavior,
            "validity": self.tally.validity,
        }

    def quit(self) -> None:
        self.stopped = dict(_QUITTING)

    def cut_short(self) -> None:
        if self.tally.is_absent:
            self.stopped = self._forfeit()
        else:
            self.stopped = self.rubrics() | {"result": 2 * win_chance(self.match) - 1}

    def snapshot(self) -> dict[str, Any]:
        """Plain JSON values. The opponent keeps no state but its orders, and no draw depends on another."""
        own = {"idle": self.idle, "told": self.told, "error": self.error, "stopped": self.stopped}
        kept = {
            "plans": vars(self.plans),
            "tally": vars(self.tally),
            "played": [[*ball] for ball in self.played],
        }
        return {
            "match": self.match.snapshot(),
            **own,
            **{name: _copied(values) for name, values in kept.items()},
        }

    def restore(self, snapshot: dict[str, Any]) -> None:
        self.match = Match.restore(self.match.rules, snapshot["match"])
        self.plans, self.tally = Plans(**_copied(snapshot["plans"])), Tally(**_copied(snapshot["tally"]))
        self.idle, self.told, self.error, self.stopped = (
            snapshot[k] for k in ("idle", "told", "error", "stopped")
        )
        self.played = [Ball(*ball) for ball in snapshot["played"]]

    def _forfeit(self) -> dict[str, float]:
        """Below any match that was played. Fewer invalid turns still count, which leads a weak model up."""
        return _QUITTING | {"validity": self.tally.validity}

    def _play(self, move: Toss | Orders) -> None:
        match, self.idle = self.match, 0
        if isinstance(move, Toss):
            won = match.toss(move.call, move.bats, self._opponent.bats_first(match, 1))
            self.told.append(f"You {'won' if won else 'lost'} the toss.")
        else:
            self.tally.plays[match.now.side] += 1
            match.give(0, move)
            if match.now.side == 1:
                match.give(1, self._opponent.decide(match, 1))
            self._bowl()
            while self.per_over and match.now.over_begun and not match.finished:
                self._bowl()
        if match.now.side == 0 and not match.finished:  # the captain sees the field before batting
            match.give(1, self._opponent.decide(match, 1))

    def _bowl(self) -> None:
        match = self.match
        phase = match.rules.phases[match.over]
        self.tally.balls[phase] += 1
        if self.plans.match:
            self.tally.agreement[phase] += rubrics.agreement(
                match, self.captain_tools.declared(), self.plans.bowling
            )
        self.played.append(match.bowl())


def _copied(values: Any) -> Any:
    return {name: copy.copy(value) for name, value in values.items()} if isinstance(values, dict) else values
