"""The one player of episodes, and the one fork: from a decision, draw siblings and play each to its end.

A single agent, a team, a harness and an agent function differ only in their `Branch`, which takes the turns.
"""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Sequence
from random import Random
from typing import Generic, Self, TypeVar

from espalier.base.calls import Failure
from espalier.base.errors import InputError
from espalier.base.keys import identity
from espalier.envs.protocol import Problem
from espalier.rollout.context import RolloutContext
from espalier.rollout.episode_cache import EpisodeCache
from espalier.rollout.failures import rank_failures_last
from espalier.rollout.replay import ForkPoint, Given
from espalier.rollout.restarts import Budget
from espalier.rollout.settings import RolloutSettings
from espalier.trace.record import RESTART, Decision, Tree
from espalier.trace.tokens import Tokens


class Branch(ABC):
    """An episode from its start, or from the fork at which it left another."""

    name: str
    decisions: list[Decision]
    """Those that it has made itself."""

    @abstractmethod
    async def next_turn(self) -> bool:
        """Gets the next prompt ready. Returns False if the episode is over."""

    def siblings(self) -> Sequence[str]:
        """The names of the forks that the settings ask for at this turn."""
        return ()

    @abstractmethod
    async def fork(self, names: Sequence[str]) -> list[Self]:
        """Branches that stand where this one does, each with an environment of its own."""

    @abstractmethod
    async def take_turn(self, given: Given) -> None:
        """Draws a reply, unless one is given, and acts on it."""

    @abstractmethod
    def fail(self, failure: Failure) -> None:
        """Ends the episode."""

    @abstractmethod
    async def close(self) -> None:
        """Releases its environment."""


def fork_names(settings: RolloutSettings, name: str, turn: int, depth: int, seed: int) -> list[str]:
    """The siblings that `rollout`'s settings name or draw, `depth` forks from a start."""
    is_chosen = turn in settings.fork_turns or Random(seed).random() < settings.fork_rate
    if not is_chosen or depth >= settings.fork_depth:
        return []
    return [f"{name}-t{turn}b{n}" for n in range(1, settings.fork_size + bool(settings.playout))]


def shown_state(decision: Decision, prefill: str = "") -> str:
    """A key for what was new to the agent. Instructions are left out, as only the first turn has them."""
    shown = [m.get("content") for m in decision.messages if m["role"] not in ("system", "assistant")]
    return identity([decision.role, shown, prefill]) if shown or prefill else ""


B = TypeVar("B", bound=Branch)


class Group(ABC, Generic[B]):
    """The episodes of one problem. `index` is its place in the batch."""

    def __init__(
        self,
        shared: RolloutContext,
        problem: Problem,
        index: int,
        starts: int,
        settings: RolloutSettings | None = None,
    ) -> None:
        """A group that is given the `settings` spends their budget on restarts."""
        self.shared, self.problem, self.index, self._starts = shared, problem, index, starts
        self._budget = Budget(settings) if settings and settings.restarts else None
        self._waiting: dict[Decision, B] = {}
        """For each decision, a branch that stands where it was made, in case it is to be restarted."""
        self.openings: dict[tuple[int, ...], Tokens] = {}
        """Equal first prompts are stored once."""

    @abstractmethod
    def start(self, name: str) -> B:
        """A new episode."""

    @abstractmethod
    async def score(self, branches: Sequence[B]) -> None:
        """Adds the rewards that wait for every episode to end."""

    async def play(self, cache: EpisodeCache) -> Tree:
        """What the `cache` holds is not played again."""
        if not (tree := cache.take_group(self.problem, self.index, self._starts)).decisions:
            cache.put_group(self.problem, tree := await self._play_starts())
        return tree

    async def fork(self, point: ForkPoint) -> Tree:
        """Replays the way to a decision, and plays new siblings of it. The tree holds that way too."""
        *before, stored = point.path
        trunk = self.start("replay")
        try:
            for decision in point.path:
                if not await trunk.next_turn():
                    raise Failure("error", f"it ended at turn {decision.turn - 1}")
                if decision is not stored:
                    await trunk.take_turn(Given(decision, is_replayed=True))
            siblings = await trunk.fork([f"{point.name}-{number}" for number in range(point.count)])
        except Failure as failure:
            raise InputError(
                f"This episode could not be replayed, so it cannot be forked: {failure}"
            ) from None
        finally:
            await trunk.close()
        new = await self._play_all(siblings, Given(stored, typed=point.typed))
        return rank_failures_last(Tree([*before, *new]))

    def new_decision(self, name: str, parent: Decision | None) -> Decision:
        turn = parent.turn + 1 if parent else 1
        id, parent_id = f"{self.index}/{name}/{turn}", parent.id if parent else None
        return Decision(id=id, parent=parent_id, group=self.index, problem=self.problem.id, turn=turn)

    async def _play_starts(self) -> Tree:
        decisions = await self._play_all([self.start(str(number)) for number in range(self._starts)], Given())
        tree = rank_failures_last(Tree(decisions))
        while self._budget and (chosen := self._budget.next_round(tree, self._waiting)):
            restarts = [self._waiting.pop(decision) for decision in chosen]
            decisions += await self._play_all(restarts, Given())
            for first in (decision for branch in restarts for decision in branch.decisions[:1]):
                first.notes = {**first.notes, RESTART: True}
            tree = rank_failures_last(Tree(decisions))
        return tree

    async def _play_all(self, firsts: Sequence[B], given: Given) -> list[Decision]:
        """Their order does not depend on which episode ended first."""

        async def in_its_turn(branch: B) -> list[B]:
            async with self.shared.concurrency:
                return await self._play(branch, given)

        branches = [branch for family in await asyncio.gather(*map(in_its_turn, firsts)) for branch in family]
        await self.score(branches)
        decisions = [decision for branch in branches for decision in branch.decisions]
        for decision in decisions:
            decision.state = decision.state or shown_state(decision)
        return decisions

    async def _play(self, branch: B, given: Given) -> list[B]:
        """The branch, then all that forked from it, the latest first, to keep shared prefixes together."""
        forks: list[asyncio.Task[list[B]]] = []
        try:
            while await branch.next_turn():
                if branch.decisions and (names := branch.siblings()):
                    forks[:0] = [
                        asyncio.create_task(self._play(one, Given())) for one in await branch.fork(names)
                    ]
                spare = await branch.fork([f"{branch.name}-r{len(branch.decisions)}"]) if self._budget else []
                try:
                    await branch.take_turn(given)
                finally:  # a decision whose step fails can be restarted too
                    if spare and branch.decisions and not branch.decisions[-1].untrained:
                        self._waiting[branch.decisions[-1]] = spare[0]
                given = Given()
        except Failure as failure:
            branch.fail(failure)
        finally:
            await branch.close()
        return [branch, *(forked for family in await asyncio.gather(*forks) for forked in family)]
