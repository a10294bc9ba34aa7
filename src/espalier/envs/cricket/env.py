"""The environment."""

import re
from collections.abc import Awaitable
from dataclasses import replace
from pathlib import Path
from random import Random
from typing import Any

from espalier.base.calls import own_time_limit
from espalier.base.errors import InputError
from espalier.base.threads import in_thread
from espalier.chat.endpoint import Endpoint
from espalier.chat.tool_calls import render_tool_call
from espalier.envs.cricket import replies, views
from espalier.envs.cricket.captains import CAPTAINS, Captain, find_captain
from espalier.envs.cricket.game import TOOLS, Game
from espalier.envs.cricket.opponents import ModelOpponent, read_record
from espalier.envs.cricket.settings import CricketSettings
from espalier.envs.cricket.table import PHASES
from espalier.envs.protocol import Env, Observation, Outcome, Problem, Reply, with_system
from espalier.envs.tool_env import read_calls

PACKS = {"easy": 5, "medium": 20, "hard": 50}
PACK_SIZE = 2000
_FIRST_PACK_SEED = 2**40
"""Far above any seed that training draws."""


class Cricket(Env):
    """Captain a limited-overs cricket match by tool calls, and win it."""

    Settings = CricketSettings
    settings: CricketSettings
    baselines = ("random", "heuristic")

    def __init__(self, settings: CricketSettings) -> None:
        super().__init__(settings)
        self._model = ModelOpponent(settings) if settings.opponent.startswith("llm") else None

    def check(self, *, training: bool) -> list[str]:
        settings = self.settings
        settings.rules()
        read_record.cache_clear()
        if settings.opponent == "llm_live" and settings.opponent_endpoint:
            Endpoint(settings.opponent_endpoint)  # its key must be there
        if self._model is not None and (file := settings.opponent_data):
            if not (Path(file).parent.is_dir() if settings.opponent == "llm_live" else Path(file).is_file()):
                raise InputError(f"env.opponent_data={file} cannot be found. Check the path.")
            try:
                read_record(file)
            except (KeyError, OSError, TypeError):
                raise InputError(
                    f"{file} is not a record of llm_live. Name another env.opponent_data."
                ) from None
        return []

    def read(self, source: str) -> list[tuple[str, Any]]:
        """A pack such as `pack:easy` or `pack:medium:100`, or a file with `seed` and perhaps `overs`."""
        if not source.startswith("pack:"):
            return [(place, _problem(place, row)) for place, row in super().read(source)]
        named = re.fullmatch(rf"pack:({'|'.join(PACKS)})(?::(\d{{1,4}}))?", source)
        if not named or not 0 < (count := int(named[2] or PACK_SIZE)) <= PACK_SIZE:
            raise InputError(
                f"{source} is not a pack. Write pack:NAME or pack:NAME:COUNT, with one of "
                f"{', '.join(PACKS)} and at most {PACK_SIZE}."
            )
        return [
            (f"{source}, match {i + 1}", {"seed": _FIRST_PACK_SEED + i, "overs": PACKS[named[1]]})
            for i in range(count)
        ]

    def accept(self, content: Any) -> dict[str, int]:
        return _problem("The problem", content if isinstance(content, dict) else {})

    def return_range(self) -> tuple[float, float]:
        return -self.settings.weights.limit, self.settings.weights.limit

    def add_routes(self, app: Any) -> None:
        from espalier.envs.cricket.cockpit import add_cockpit

        add_cockpit(app, self.settings)

    def reset(self, problem: Problem) -> Observation:
        settings, content = self.settings, problem.content
        opponent = Captain(self._model.decide) if self._model else CAPTAINS[settings.opponent]
        self.game = Game(
            settings.rules(content.get("overs")),
            content["seed"],
            opponent,
            settings.variant == "per_over",
            settings.tools == "all",
        )
        seen = self._observe("user")
        if settings.protocol == "choice":
            return seen
        tools = [tool.schema for tool in self.game.tools.values()]
        return replace(seen, messages=with_system(views.system_prompt(self.game), *seen.chat), tools=tools)

    def step(self, reply: Reply) -> Outcome | Awaitable[Outcome]:
        return self._wait_for_turn(reply) if self.settings.opponent == "llm_live" else self.take_turn(reply)

    async def _wait_for_turn(self, reply: Reply) -> Outcome:
        with own_time_limit():  # the endpoint has its own, and a slow opponent is not the captain's fault
            return await in_thread(self.take_turn, reply)

    def take_turn(self, reply: Reply) -> Outcome:
        game, before = self.game, self.game.rubrics()
        if self.settings.protocol == "choice":
            calls = [replies.call_for_word(game.match, reply.answer)]
        else:
            calls = read_calls(reply.answer, TOOLS)
        game.take_turn(calls)
        has_called = calls and self.settings.protocol == "tools"
        return self._outcome(before, "tool" if has_called else "user", valid=game.error is None)

    def cut_short(self) -> Outcome:
        before = self.game.rubrics()
        self.game.cut_short()
        return self._outcome(before)

    def quit(self) -> Outcome:
        """Gives the match up, for the lowest return that there is."""
        before = self.game.rubrics()
        self.game.quit()
        return self._outcome(before)

    def picture(self) -> str:
        return views.scoreboard(self.game)

    def snapshot(self) -> dict[str, Any]:
        return self.game.snapshot()

    def restore(self, snapshot: dict[str, Any]) -> None:
        self.game.restore(snapshot)

    def scripted(self, player: str, observation: Observation, rng: Random) -> str:
        captain = find_captain(player)
        if self.settings.protocol == "choice":
            return replies.scripted_word(self.game.match, captain)
        return "\n".join(map(render_tool_call, replies.scripted_calls(self.game, captain)))

    def _observe(self, role: str) -> Observation:
        game = self.game
        if self.settings.protocol == "choice":
            match = game.match
            # Episodes that agree in these meet the same luck. With the score in it, few states would repeat.
            state = [(len(match.innings), now.side, now.balls, now.wickets) for now in match.innings[-1:]]
            return Observation(views.as_words(match), choices=replies.words(match), state=state)
        shown = views.fields(game)
        message = {"role": role, "content": views.as_text(shown, game.told)}
        return Observation([message], legal_tools=shown["legal_tools"], fields=shown)

    def _outcome(self, before: dict[str, float], role: str = "user", **metrics: float) -> Outcome:
        game, weights = self.game, self.settings.weights
        reward = {name: getattr(weights, name) * (now - before[name]) for name, now in game.rubrics().items()}
        if not game.is_over:
            return Outcome(reward, self._observe(role), metrics=metrics)
        tally, completed = game.tally, game.stopped is None
        by_phase = zip(PHASES, tally.agreement, tally.balls, strict=True)
        metrics |= {f"coherence/{phase}": total / balls for phase, total, balls in by_phase if balls}
        metrics |= {"completed": completed, "forfeited": game.is_forfeited, "invalid_share": -tally.validity}
        if self._model is not None:
            metrics["opponent_fallbacks"] = self._model.fallbacks / max(1, self._model.decisions)
        has_won = completed and game.match.winner == 0 and not game.is_forfeited
        results = ["\n".join([*game.told, views.scoreboard(game)])] if role == "tool" else []
        return Outcome(reward, success=has_won, metrics=metrics, results=results)


def _problem(place: str, row: dict[str, Any]) -> dict[str, int]:
    problem = {}
    for name, least, most in (("seed", 0, 2**63), ("overs", 1, 50)):
        text = str(row.get(name, "")).strip()
        if text or name == "seed":
            whole = re.fullmatch(r"([0-9]{1,19})(\.0*)?", text)
            if not whole or not least <= int(whole[1]) <= most:
                raise InputError(
                    f"{place}: {name} is {text[:40]!r}. Give a whole number from {least} to {most}."
                )
            problem[name] = int(whole[1])
    return problem
