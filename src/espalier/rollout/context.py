"""What the groups of one batch have in common, and the rewards that look at a whole group."""

import asyncio
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import compress
from typing import Any

from espalier.base.calls import Failure
from espalier.base.keys import derive_seed
from espalier.envs.protocol import Env, Problem, Progress, Reply, add_reward
from espalier.rollout.env_session import EnvSession
from espalier.rollout.failures import fail
from espalier.rollout.hosting.env_host import EnvHost
from espalier.trace.record import Decision

Ending = tuple[Decision, Sequence[Reply]]
"""An episode's last decision, and the replies that its environment was given."""


@dataclass(frozen=True)
class RolloutContext:
    make_env: Callable[[], Env]
    env_host: EnvHost
    concurrency: asyncio.Semaphore
    key: Sequence[object]
    """With a problem and a place in its tree, it decides every random draw."""
    progress: Progress

    def session(self, problem: Problem) -> EnvSession:
        return EnvSession(self.make_env, problem, self.env_host)

    def seed(self, problem: Problem, *place: object) -> int:
        return derive_seed(*self.key, problem.id, *place)

    async def add_group_rewards(self, problem: Problem, endings: Sequence[Ending]) -> None:
        """If the call fails, find the episodes that make it fail, and score the others together."""
        endings, is_retry = [(last, replies) for last, replies in endings if last.error is None], False
        while endings:
            try:
                rewards = await self._group_rewards(problem, endings)
            except Failure as failure:
                if len(endings) == 1 or is_retry:  # if each passes alone, no reply is to blame
                    for last, _ in endings:
                        fail(last, failure.as_unscored() if is_retry else failure)
                    return
                passes = await asyncio.gather(*(self._passes_alone(problem, one) for one in endings))
                endings, is_retry = list(compress(endings, passes)), all(passes)
            else:
                for (last, _), extra in zip(endings, rewards or (), strict=False):
                    last.rewards = add_reward(last.rewards, extra)
                return

    async def _passes_alone(self, problem: Problem, ending: Ending) -> bool:
        try:
            await self._group_rewards(problem, [ending])
        except Failure as failure:
            fail(ending[0], failure)
            return False
        return True

    async def _group_rewards(self, problem: Problem, endings: Sequence[Ending]) -> Any:
        episodes = [replies for _, replies in endings]
        return await self.env_host.score_group(self.make_env, problem, episodes, self.progress)
