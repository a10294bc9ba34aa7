"""Keeps training groups under way, within the staleness bound. At 0, those are one step's."""

import asyncio
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from espalier.base.progress import progress
from espalier.config.model import Config
from espalier.credit.rules import signal
from espalier.envs.protocol import Problem, Progress
from espalier.evaluate.mixture import Draws, Mixture, locate
from espalier.rollout.event_loop import EventLoop
from espalier.trace.record import Tree
from espalier.workers.rollout_worker import GroupRequest, RolloutPlan
from espalier.workers.rollouts import Rollouts

PLACE = "place"
"""The note of a first decision whose problem does not follow from its group's number."""


class Played(NamedTuple):
    tree: Tree
    problem: Problem
    met_validation: bool
    """Whether its first draw was a held-out problem."""


class Pipeline:
    """Groups are numbered from 0 through the whole run. A number decides the part and the draws."""

    def __init__(
        self,
        config: Config,
        problems: Mixture,
        rollouts: Rollouts,
        loop: EventLoop,
        state: Mapping[str, Any],
    ) -> None:
        """`state` is a checkpoint's. The groups that were under way then are played again."""
        self._config, self._problems, self._rollouts, self._loop = config, problems, rollouts, loop
        self._plan, self._size = RolloutPlan(config.rollout, config.fanout), config.rollout.problems
        self.rounds: int = state.get("rounds", state.get("step", 0))
        """The batches taken so far. In `train`, one for each step."""
        self._admitted: int = state.get("groups_admitted", self.rounds * self._size)
        self._unused: list[int] = list(state.get("groups_unused", ()))
        self._draws = Draws(config.weights, config.rollout.revisit, config.run.seed, state)
        self.state = self._state()
        """As it was when the last batch was taken, though more groups may have started since."""
        self._tasks: dict[int, asyncio.Task[Played]] = {}
        self._finished: list[int] = []

    def take(self, done: int) -> list[Played]:
        """The first groups to finish. `done` is the number of steps so far."""
        self.admit(done)
        numbers = sorted(self._loop.run(self._first_to_finish(done + 1)))
        self._unused = [number for number in self._unused if number not in numbers]
        self.rounds += 1
        played = [self._tasks.pop(number).result() for number in numbers]
        for number, one in zip(numbers, played, strict=True):
            self._draws.finish(number, signal(one.tree) > 0)
        self.state = self._state()
        return played

    def admit(self, done: int) -> None:
        """Once the weights that play the next batch are in place. Groups that are carried over count too."""
        at_once = int((1 + self._config.rollout.staleness) * self._size)
        limit = self.rounds * self._size + at_once
        self._unused += range(self._admitted, limit)
        self._admitted = max(self._admitted, limit)
        for number in self._unused[:at_once]:  # a checkpoint may be from a run with a higher staleness
            if number not in self._tasks or self._tasks[number].cancelled():
                part, place, _ = self._draws.start(number)
                self._tasks[number] = self._loop.start(self._play(number, part, place, done))

    def drain(self) -> None:
        """Lets every group under way end with the present weights."""
        if self._tasks:
            self._loop.run(asyncio.wait(self._tasks.values()))

    def clear(self) -> None:
        """Lets go of the groups that were not taken."""
        self._tasks.clear()

    def _state(self) -> dict[str, Any]:
        groups = {"groups_admitted": self._admitted, "groups_unused": list(self._unused)}
        return {"rounds": self.rounds, **groups, **self._draws.state()}

    async def _play(self, number: int, part: str, place: int, done: int) -> Played:
        run, (batch, index) = self._config.run, divmod(number, self._size)
        problem, hit = await self._problems.parts[part].pick(place)
        request = GroupRequest(self._plan, problem, index, (run.seed, batch + 1), Progress(done, run.steps))
        tree = await self._rollouts.play_one(request)
        if (part, place) != locate(number, self._problems.weights):
            for root in tree.children(None):
                root.notes = {**root.notes, PLACE: place}
        self._finished.append(number)
        return Played(tree, problem, hit)

    async def _first_to_finish(self, step: int) -> Sequence[int]:
        ended, seen = asyncio.Queue[asyncio.Task[Played]](), 0
        for task in self._tasks.values():
            task.add_done_callback(ended.put_nowait)
        with progress(f"Step {step}", self._size, "groups") as advance:
            while seen < len(self._tasks) and (len(self._finished) < self._size or ended.qsize() or not seen):
                (await ended.get()).result()
                seen += 1
                advance()
        first, self._finished = self._finished[: self._size], self._finished[self._size :]
        return first
