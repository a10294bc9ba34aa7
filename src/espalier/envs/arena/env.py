"""The environment: a TextArena game from one player's seat."""

import functools
import json
from random import Random
from typing import Any

from pydantic import Field

from espalier.base.errors import InputError, Unscored
from espalier.base.keys import derive_seed
from espalier.base.locations import PluginName
from espalier.base.plugins import describe_error, load_object
from espalier.envs.arena.game import Game, count_players
from espalier.envs.protocol import Env, EnvSettings, Observation, Outcome, Problem, Reply, with_system

_TRIAL_GAMES, _TRIAL_TURNS = 4, 12


class ArenaSettings(EnvSettings):
    game: str
    """The model plays the TextArena game with this id, such as `TicTacToe-v0-train`."""
    options: dict[str, Any] = Field(default_factory=dict)
    """These keyword arguments are passed to the game when it is made."""
    system: str = "Reply with your move in square brackets."
    """This system message starts every prompt."""
    prefill: str = ""
    """Every reply starts with this text, and the model continues it."""
    opponent: PluginName = "random"
    """Scores are earned against this opponent.

    It is `random`, or your own function as `file.py:name`, which takes the game's text and a `Random` and
    returns a move.
    """
    self_play: bool = True
    """If true, the model is its own opponent in training. If false, it trains against `env.opponent`."""


class TextArena(Env):
    """A TextArena game for one player, or for two by self-play.

    An episode earns the result of one seat, which the problem's seed decides. So a group compares a side only
    with itself, and every credit rule holds as it is. Forks replay.
    """

    Settings = ArenaSettings
    baselines = ("random",)
    settings: ArenaSettings

    @property
    def opening_tells_problem(self) -> bool:
        return self._players == 1  # holding out a first move would keep a seat from ever learning its reply

    def check(self, *, training: bool) -> list[str]:
        if self._players == 1:
            return []
        for seed in range(_TRIAL_GAMES):
            self._start(seed)
            try:
                for _ in range(_TRIAL_TURNS):
                    if self._game.results is None:
                        self._opponent_moves()
            except Unscored as error:
                fix = "Make it return a legal move as text, in the form that the game asks for."
                if self.settings.opponent == "random":
                    fix = "Set env.opponent=file.py:name to a player of your own."
                raise InputError(f"{error} {fix}") from None
        return []

    def read(self, source: str) -> list[tuple[str, Any]]:
        raise InputError(
            f"A TextArena game makes its problems from seeds and cannot read {source}. "
            "Remove env.data and eval.data."
        )

    def return_range(self) -> tuple[float, float]:
        return -1.0, 1.0

    def reset(self, problem: Problem) -> Observation:
        self._start(problem.seed)
        self._is_self_play = problem.training and self.settings.self_play
        self._go_to_model()
        if self._game.results is not None:  # the opponent ended it, and the model is left the other seat
            self._start(problem.seed)
            self._seat: int = self._game.player
        return self._observe()

    def step(self, reply: Reply) -> Outcome:
        if self._game.player == self._seat:
            self._game.move(reply.answer)
        else:
            self._opponent_moves(reply.answer)
        self._go_to_model()
        if (results := self._game.results) is None:
            return Outcome(0.0, self._observe())
        reward = float(results.get(self._seat, 0.0))
        metrics = {"invalid": float(self._game.details[self._seat]["invalid_move"])}
        if self._players == 1:
            return Outcome(reward, success=reward >= 1, metrics=metrics)
        lead = reward - results.get(1 - self._seat, 0.0)
        return Outcome(reward, success=lead > 0, metrics=metrics | {"draw": lead == 0, "seat": self._seat})

    def cut_short(self) -> Outcome:
        return Outcome(0.0, success=False)

    def scripted(self, player: str, observation: Observation, rng: Random) -> str | None:
        return self._game.random_move(rng) or "" if player == "random" else None

    @property
    def _players(self) -> int:
        return _count_players(self.settings.game, json.dumps(self.settings.options))

    def _start(self, seed: int) -> None:
        self._game = Game(self.settings.game, self.settings.options, self._players, seed)
        self._seat, self._rng = seed % self._players, Random(derive_seed(seed, "opponent"))

    def _go_to_model(self) -> None:
        while not self._is_self_play and self._game.results is None and self._game.player != self._seat:
            self._opponent_moves()

    def _opponent_moves(self, move: str | None = None) -> None:
        """What goes wrong on the opponent's turn is neither a win nor a fault of this seat.

        Only the model, whose `move` is given, may lose by an illegal one. It has to learn the rules.
        """
        settings, game, player, is_fixed = self.settings, self._game, self._game.player, move is None
        own = None if settings.opponent == "random" else load_object(settings.opponent, "env.opponent")
        try:
            if move is None:
                move = own(game.text, self._rng) if own else game.random_move(self._rng)
            if isinstance(move, str):
                game.move(move)
        except Exception as error:
            raise Unscored(
                f"The opponent's turn in {settings.game} raised {describe_error(error)}."
            ) from None
        who = f"The opponent {settings.opponent}"
        if not isinstance(move, str):
            given = f": it returned {move!r:.80}" if own else ""
            raise Unscored(f"{who} found no move in {settings.game}{given}.")
        if is_fixed and game.results is not None and game.details[player]["invalid_move"]:
            raise Unscored(f"{who} forfeited {settings.game} by the illegal move {move!r:.80}.")

    def _observe(self) -> Observation:
        """TextArena's text for a player holds all that this player may know of the game so far."""
        return Observation(
            with_system(self.settings.system, self._game.text),
            prefill=self.settings.prefill,
            is_whole=True,
            is_opponents=self._game.player != self._seat,
        )


@functools.cache
def _count_players(game: str, options: str) -> int:
    return count_players(game, json.loads(options))
