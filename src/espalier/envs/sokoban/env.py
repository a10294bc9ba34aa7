"""An episode of Sokoban: budgets, rewards and scripted players."""

import math
from collections.abc import Sequence
from random import Random

from espalier.base.errors import InputError, suggest
from espalier.envs.protocol import Env, Observation, Outcome, Problem, Reply
from espalier.envs.sokoban import generator, text_protocol
from espalier.envs.sokoban.board import MOVE_REWARD, MOVES, State, Tiles, from_rows
from espalier.envs.sokoban.distances import DistanceCache, Distances
from espalier.envs.sokoban.levels import read_levels
from espalier.envs.sokoban.settings import SokobanSettings, budget_warnings, idle_settings
from espalier.envs.sokoban.views import show

_DISTANCES = DistanceCache()
_PICTURE = Tiles("██", "  ", "○ ", "▣ ", "▣✓", "@ ", "@○")


class Sokoban(Env):
    """Push every box onto a target. A problem's content is a list of XSB rows."""

    Settings = SokobanSettings
    baselines = ("random",)
    settings: SokobanSettings

    def generate(self, seed: int) -> list[str]:
        return generator.generate(seed, self.settings)

    def read(self, source: str) -> list[tuple[str, list[str]]]:
        return read_levels(source)

    def reset(self, problem: Problem) -> Observation:
        self._problem = problem
        self._board, self._state = from_rows(problem.content)
        self._turns = 0
        self._actions_left = self.settings.max_actions
        self._potential = self._distances() if self.settings.shaping and problem.training else None
        if self.settings.protocol == "choice":
            return self._choice_observation()
        return Observation(
            [
                {"role": "system", "content": text_protocol.system_message(self.settings)},
                {"role": "user", "content": self._turn_message()},
            ],
            prefill=text_protocol.opening_tag(self.settings),
            state=self._state,
        )

    def step(self, reply: Reply) -> Outcome:
        settings, start, actions_before = self.settings, self._state, self._actions_left
        free_text = settings.protocol == "text"
        moves, well_formed = (
            text_protocol.read_reply(settings, reply.text) if free_text else (_chosen(reply), True)
        )
        game_reward, moved = self._play(moves)
        self._turns += 1
        executed = self._actions_left < actions_before
        solved = self._board.is_solved(self._state)

        parts = {"game": game_reward if settings.reward == "game" else float(solved)}
        if free_text:
            parts["format"] = 0.0 if well_formed else settings.format_penalty
        if self._potential is not None:
            parts["shaping"] = settings.shaping * (self._potential[start] - self._potential[self._state])
        metrics = {"valid": float(executed), "effective": float(moved)}

        if solved or not self._actions_left or (free_text and self._turns == settings.max_turns):
            parts["game"] += 0.0 if solved else self._unplayed()
            return Outcome(parts, success=solved, metrics=metrics)
        if not free_text:
            return Outcome(parts, self._choice_observation(), metrics=metrics)
        message = text_protocol.feedback(parts["game"], executed=executed) + self._turn_message()
        seen = Observation(message, prefill=text_protocol.opening_tag(settings), state=self._state)
        return Outcome(parts, seen, metrics=metrics)

    def cut_short(self) -> Outcome | None:
        return Outcome({"game": charge}, success=False) if (charge := self._unplayed()) else None

    def snapshot(self) -> tuple[State, int, int]:
        return self._state, self._turns, self._actions_left

    def restore(self, snapshot: tuple[State, int, int]) -> None:
        self._state, self._turns, self._actions_left = snapshot

    def picture(self) -> str:
        return show("grid", self._board, self._state, _PICTURE) + "\n@ you  ▣ box  ○ target"

    def scripted(self, player: str, observation: Observation, rng: Random) -> str | None:
        count = min(self.settings.actions_per_turn, self._actions_left) if observation.choices is None else 1
        if player == "random":
            moves, thought = rng.choices(MOVES, k=count), "I will move at random."
        elif player == "solver":
            moves = self._distances().solution(self._state, rng)
            if not moves:
                raise InputError(f"{self._place()} has no solution for the solver to play. Fix or remove it.")
            thought = f"The shortest solution is {', '.join(moves)}."
        else:
            return None
        if self.settings.protocol == "choice":
            return moves[0]
        return text_protocol.write_reply(self.settings, thought, moves[:count])

    def check(self, *, training: bool) -> list[str]:
        settings = self.settings
        generated = [("A generated board", self.generate(0))] if settings.data is None else []
        if settings.shaping and training:
            # Build the table that is likely the largest, so that a run fails before it starts.
            levels = generated if settings.data is None else self.read(settings.data)
            place, rows = max(levels, key=lambda level: _box_arrangements(level[1]))
            _DISTANCES.get(from_rows(rows)[0], settings.max_states, place)
        return idle_settings(settings) + budget_warnings(settings)

    def _unplayed(self) -> float:
        """What the rest of the moves would have cost. Without it, garbage would return more than trying."""
        settings = self.settings
        played = settings.max_actions - self._actions_left
        is_charged = settings.charge_unplayed and settings.reward == "game"
        return round(MOVE_REWARD * (settings.move_budget - played), 9) if is_charged else 0.0

    def _play(self, moves: Sequence[str]) -> tuple[float, bool]:
        """The game's reward for the moves that the budget allows, and whether the last moved the player."""
        reward, moved = 0.0, False
        for move in moves[: self._actions_left]:
            before, self._state = self._state, self._board.move(self._state, move)
            self._actions_left -= 1
            reward += self._board.reward(before, self._state)
            moved = self._state != before
            if self._board.is_solved(self._state):
                break
        return round(reward, 9), moved

    def _view(self) -> str:
        return show(self.settings.view, self._board, self._state, self.settings.symbols.tiles)

    def _choice_observation(self) -> Observation:
        gap = " " if self.settings.view == "relative" else "\n"
        return Observation(f"{self._view()}{gap}Move", choices=MOVES)

    def _turn_message(self) -> str:
        return text_protocol.turn_message(self.settings, self._view(), self._turns + 1, self._actions_left)

    def _distances(self) -> Distances:
        return _DISTANCES.get(self._board, self.settings.max_states, self._place())

    def _place(self) -> str:
        return self._problem.place or f"Board {self._problem.id}"


def _chosen(reply: Reply) -> list[str]:
    move = reply.text.strip().lower()
    if move not in MOVES:
        raise InputError(f"{reply.text!r} is not a move. {suggest(move, MOVES)}")
    return [move]


def _box_arrangements(rows: Sequence[str]) -> int:
    board, state = from_rows(rows)
    return math.comb(len(board.floor), state.boxes.bit_count())
