"""One episode's environment, wherever it runs."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass, replace
from random import Random
from typing import Any

from espalier.base.calls import Failure
from espalier.base.errors import InputError
from espalier.envs.agent_function import LLM
from espalier.envs.protocol import Env, Observation, Outcome, Problem, Reply, add_reward
from espalier.rollout.hosting.env_host import EnvHost, WorkerEnv
from espalier.rollout.hosting.local_env import LocalEnv
from espalier.trace.notes import add_note, note_results
from espalier.trace.record import FEEDBACK, Decision


@dataclass(frozen=True)
class EnvState:
    """What another instance needs to reach the same state."""

    snapshot: Any
    replies: Sequence[Reply]
    observations: Sequence[Observation]

    def detached(self) -> "EnvState":
        """Safe from later steps, even if the snapshot holds the environment's own lists."""
        try:
            return replace(self, snapshot=deepcopy(self.snapshot))
        except Exception:  # what cannot be copied, such as a connection, is the environment's to keep apart
            return self


class EnvSession:
    def __init__(self, make_env: Callable[[], Env], problem: Problem, env_host: EnvHost) -> None:
        self._make_env, self._problem, self._env_host = make_env, problem, env_host
        self._env: LocalEnv | WorkerEnv | None = None
        self.replies: list[Reply] = []
        self._ignores_names: bool | None = None
        self._observations: list[Observation] = []

    @property
    def observation(self) -> Observation:
        return self._observations[-1]

    async def start(self, env_state: EnvState | None = None) -> None:
        """The model has no part in this, so an episode that fails here is unscored."""
        try:
            self._env = await self._env_host.open(self._make_env)
            self.instance, self.kind = self._env.env, type(self._env.env)
            self._observations.append(await self._call("reset", self._problem))
            if env_state is not None:
                await self._go_to(env_state)
        except Failure as failure:
            raise failure.as_unscored() from None

    async def step(self, reply: Reply) -> Outcome:
        outcome: Outcome = await self._call("step", reply)
        self.replies.append(reply)
        if outcome.observation is not None:
            self._observations.append(outcome.observation)
        return outcome

    async def run_agent(self, llm: LLM, is_drawing: Callable[[], bool]) -> Outcome:
        """A whole episode of an agent function, whose clock stands while the model draws for it."""
        assert isinstance(self._env, WorkerEnv)
        outcome: Outcome = await self._env.call_with_pauses(self._env_host.timeout, is_drawing, "run", llm)
        return outcome

    async def cut_short(self, last: Decision, ending: str) -> bool:
        """Ends the episode at `last`. Returns whether the environment added anything for that."""
        last.ending = ending
        if (outcome := await self._call("cut_short")) is not None:
            record_outcome(last, outcome)
        return outcome is not None

    async def scripted(self, player: str, seed: int) -> str:
        """The whole reply of a scripted player."""
        arguments = player, self.observation, Random(seed)
        try:
            if player == "random" and await self._answers_to_any_name():  # so that player is not random
                text = Env.scripted(self.instance, *arguments)
            else:
                text = await self._call("scripted", *arguments)
        except Failure as failure:
            raise InputError(str(failure)) if failure.is_bad_input else failure.as_unscored() from None
        if text is None:
            raise InputError(
                f"{self.kind.__name__} has no scripted player {player} for these settings. "
                f"Its baselines are: {', '.join(self.kind.baselines) or 'none'}."
            )
        return text

    async def depict(self, decision: Decision, note: str) -> None:
        """A picture is only for people, so one that fails shows its error and costs no episode."""
        if self.kind.picture is Env.picture:
            return
        try:
            picture = await self._call("picture")
        except Failure as failure:
            picture = str(failure)
        add_note(decision, note, picture)

    async def env_state(self) -> EnvState:
        try:
            return EnvState(await self._call("snapshot"), tuple(self.replies), tuple(self._observations))
        except Failure as failure:
            raise failure.as_unscored() from None

    async def close(self) -> None:
        env, self._env = self._env, None
        if env is not None:
            try:
                if type(env.env).close is not Env.close:
                    with suppress(Failure):  # the episode's result is already known
                        await env.call("close")
            finally:
                env.release()

    async def _answers_to_any_name(self) -> bool:
        if self._ignores_names is None:
            self._ignores_names = False
            with suppress(Failure):
                self._ignores_names = (
                    await self._call("scripted", "nobody", self.observation, Random(0)) is not None
                )
        return self._ignores_names

    async def _go_to(self, env_state: EnvState) -> None:
        if env_state.snapshot is not None:
            await self._call("restore", env_state.snapshot)
            self.replies, self._observations = list(env_state.replies), list(env_state.observations)
            return
        for turn, expected in enumerate(env_state.observations):
            seen = (await self.step(env_state.replies[turn - 1])).observation if turn else self.observation
            if seen is None or replace(seen, fields={}) != replace(expected, fields={}):
                raise InputError(
                    f"{self.kind.__name__} cannot be forked: a replay of the same replies gave another "
                    f"observation at turn {turn + 1}. Draw its randomness from problem.seed alone, or give "
                    "it snapshot() and restore()."
                )

    async def _call(self, method: str, *arguments: Any) -> Any:
        assert self._env is not None
        return await self._env.call(method, *arguments)


def record_outcome(decision: Decision, outcome: Outcome) -> None:
    """Adds to what the decision has earned."""
    decision.rewards = add_reward(decision.rewards, outcome.reward)
    decision.metrics, decision.success = {**decision.metrics, **outcome.metrics}, outcome.success
    add_note(decision, FEEDBACK, outcome.feedback)


def record_results(last: Decision, outcome: Outcome) -> None:
    """What came of the calls of an episode's last reply, which no later turn holds."""
    ending = [{"role": "tool", "content": text} for text in outcome.results]
    note_results(last, ending if outcome.observation is None else outcome.observation.chat)
