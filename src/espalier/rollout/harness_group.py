"""The trials of a harness. It takes its own turns through the proxy, so a trial is one step here."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Self

from espalier.base.calls import Failure
from espalier.base.errors import InputError
from espalier.envs.harnessed import Harnessed, ProxyAccess, Verdict
from espalier.envs.protocol import Problem
from espalier.rollout.agent import Agent
from espalier.rollout.context import RolloutContext
from espalier.rollout.episode_cache import EpisodeCache
from espalier.rollout.failures import fail
from espalier.rollout.group import Branch, Group
from espalier.rollout.proxy import recording_proxy
from espalier.rollout.replay import Given
from espalier.rollout.session import RecordingSession
from espalier.trace.notes import HARNESS_IS_NOT_FORKED, NO_FORK
from espalier.trace.record import Decision, Tree


class Trial(Branch):
    def __init__(self, group: "HarnessGroup", number: int) -> None:
        self._group, self._number, self.decisions = group, number, []

    async def next_turn(self) -> bool:
        return not self.decisions

    async def fork(self, names: Sequence[str]) -> list[Self]:
        raise InputError(HARNESS_IS_NOT_FORKED)

    async def take_turn(self, given: Given) -> None:
        self.decisions = await self._group.run_trial(self._number)

    def fail(self, failure: Failure) -> None:
        self.decisions = [self._group.new_decision(str(self._number), None)]
        fail(self.decisions[0], failure.as_unscored())

    async def close(self) -> None:
        pass


class HarnessGroup(Group[Trial]):
    def __init__(
        self, shared: RolloutContext, agent: Agent, env: Harnessed, problem: Problem, index: int
    ) -> None:
        super().__init__(shared, problem, index, agent.settings.group_size)
        self._agent, self._env = agent, env

    def start(self, name: str) -> Trial:
        return Trial(self, int(name))

    async def score(self, branches: Sequence[Trial]) -> None:
        pass

    async def play(self, cache: EpisodeCache) -> Tree:
        """No reward depends on the whole group, so each trial is cached by itself."""
        async with recording_proxy() as proxy:
            self._proxy, self._cache = proxy, cache
            return await self._play_starts()

    async def run_trial(self, number: int) -> list[Decision]:
        if stored := self._cache.take(self.problem, self.index, number):
            return stored
        for retries in range(self._env.settings.retries + 1):
            decisions, verdict = await self._attempt(number, retries)
            if verdict.ending != "env_setup_failed":
                break
        counts = {"retries": retries, "branches": _branches(decisions)}
        counts["untrained_replies"] = sum(bool(decision.untrained) for decision in decisions)
        decisions = decisions or [self.new_decision(str(number), None)]
        for decision in decisions:
            decision.group, decision.problem = self.index, self.problem.id
        self._record(decisions[-1], replace(verdict, metrics={**verdict.metrics, **counts}))
        self._cache.put(self.problem, number, decisions)
        return decisions

    async def _attempt(self, number: int, retries: int) -> tuple[list[Decision], Verdict]:
        agent, problem = self._agent, self.problem
        if agent.settings.player is not None:
            return [], await self._env.attempt(problem, agent.settings.player)
        seed = partial(self.shared.seed, problem, self.index, number, retries)
        session = RecordingSession(agent, self._env.settings, seed, self.openings)
        with self._proxy.serving(session) as path:
            link = ProxyAccess(
                self._proxy.port, path, session.spent, agent.context_limit, agent.settings.max_tokens
            )
            try:
                verdict = await self._env.attempt(problem, link)
            finally:
                session.spent.set()
        decisions = await session.close(f"{self.index}/{number}")
        if not decisions and verdict.ending != "env_setup_failed":
            output = str(verdict.notes.get("agent_output", "")).strip()[-300:]
            said = session.refusal or output or verdict.error or "nothing"
            error = f"The harness got no reply from the model. The last that was said: {said}"
            return [], Verdict("env_setup_failed", error=error, notes=verdict.notes)
        if verdict.ending != "agent_completed":
            return decisions, verdict
        return decisions, replace(verdict, ending=session.ending)

    def _record(self, last: Decision, verdict: Verdict) -> None:
        has_failed = verdict.reward is None and verdict.ending != "env_setup_failed"
        is_dropped = self.problem.training and verdict.ending in self._env.settings.drop
        last.ending, last.error, last.success = verdict.ending, verdict.error, verdict.success
        last.rewards = None if verdict.reward is None else {"reward": verdict.reward}
        if has_failed:
            last.rewards = {"reward": 0.0}
            last.error = verdict.error or f"The trial ended with {verdict.ending} and no reward"
        if is_dropped:
            last.rewards = None
        last.metrics = verdict.metrics
        last.notes = {**last.notes, **verdict.notes, NO_FORK: HARNESS_IS_NOT_FORKED}


def _branches(decisions: list[Decision]) -> int:
    """The histories that no later reply goes on from."""
    return len({d.id for d in decisions} - {d.notes["follows"] for d in decisions})
