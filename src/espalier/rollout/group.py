"""Plays one problem: a group of episodes, their forks, and the rewards that look at all of them."""

import asyncio
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from random import Random

from espalier.base.keys import derive_seed
from espalier.envs.protocol import Env, Problem, Progress, Reply
from espalier.rollout.agent import Agent, Memory
from espalier.rollout.calls import Caller, Failure
from espalier.rollout.world import Bookmark, World, numbers, reward_parts
from espalier.trace.record import Decision, Tree
from espalier.trace.tokens import Tokens


@dataclass(frozen=True)
class Stage:
    """What the groups of one batch have in common."""

    make_env: Callable[[], Env]
    agent: Agent
    caller: Caller
    seats: asyncio.Semaphore
    key: Sequence[object]
    """With a problem and a place in its tree, it decides every random draw."""
    progress: Progress


@dataclass
class _Line:
    """An episode from its start, or from the fork at which it left another."""

    name: str
    memory: Memory = field(default_factory=Memory)
    bookmark: Bookmark | None = None
    depth: int = 0
    decisions: list[Decision] = field(default_factory=list)
    replies: Sequence[Reply] = ()


class Group:
    def __init__(self, stage: Stage, problem: Problem, index: int) -> None:
        self._stage, self._problem, self._index = stage, problem, index
        self._openings: dict[tuple[int, ...], Tokens] = {}

    async def play(self) -> Tree:
        """The order of the tree's decisions does not depend on which episode ended first."""
        starts = range(self._stage.agent.settings.group_size)
        lines = [line for family in await asyncio.gather(*map(self._play_start, starts)) for line in family]
        await self._score([line for line in lines if line.decisions[-1].error is None])
        return Tree(decision for line in lines for decision in line.decisions)

    async def _play_start(self, number: int) -> list[_Line]:
        async with self._stage.seats:
            return await self._play_line(_Line(str(number)))

    async def _play_line(self, line: _Line) -> list[_Line]:
        """The line, then every line that forked from it."""
        world = World(self._stage.make_env, self._problem, self._stage.caller)
        forks: list[asyncio.Task[list[_Line]]] = []
        try:
            await world.start(line.bookmark)
            while await self._take_turn(line, world, forks):
                pass
        except Failure as failure:
            # Earlier decisions may have other, healthy continuations, so the blame goes to a new one.
            if not line.decisions or line.decisions[-1] is line.memory.last:
                self._new_decision(line, Tokens())
            _fail(line.decisions[-1], failure)
        finally:
            await world.close()
        line.replies = world.replies
        return [line, *(forked for family in await asyncio.gather(*forks) for forked in family)]

    async def _take_turn(self, line: _Line, world: World, forks: list[asyncio.Task[list[_Line]]]) -> bool:
        """Whether the episode goes on."""
        agent, observation, before = self._stage.agent, world.observation, line.memory.last
        context, memory = agent.prompt(line.memory, observation)
        if not agent.has_room(context, observation):
            if before is None:
                raise Failure("context", f"A prompt of {len(context)} tokens is past rollout.context")
            before.ending = "context"
            return False
        if context.parent is None:
            context = self._openings.setdefault(context.tail, context)
        if before is not None and line.decisions and self._forks_at(line, before.turn + 1):
            bookmark = await world.bookmark()
            for sibling in range(1, agent.settings.fork_size):
                fork = _Line(
                    f"{line.name}-t{before.turn + 1}b{sibling}", line.memory, bookmark, line.depth + 1
                )
                forks.append(asyncio.create_task(self._play_line(fork)))

        decision = self._new_decision(line, context)
        decision.messages = observation.chat
        outcome = await world.step(
            await agent.reply(decision, world.env, observation, self._seed(decision.id))
        )
        decision.rewards = reward_parts(outcome.reward)
        decision.metrics = {k: v for k, v in numbers(outcome.metrics, "metrics").items() if math.isfinite(v)}
        decision.success = None if outcome.success is None else bool(outcome.success)
        if outcome.observation is None or decision.turn >= agent.settings.max_turns:
            decision.ending = "done" if outcome.observation is None else "turns"
        line.memory = replace(memory, last=decision)
        return decision.ending is None

    def _new_decision(self, line: _Line, context: Tokens) -> Decision:
        before = line.memory.last
        turn = before.turn + 1 if before else 1
        decision = Decision(
            id=f"{self._index}/{line.name}/{turn}",
            parent=before.id if before else None,
            group=self._index,
            problem=self._problem.id,
            turn=turn,
            context=context,
        )
        line.decisions.append(decision)
        return decision

    def _forks_at(self, line: _Line, turn: int) -> bool:
        settings = self._stage.agent.settings
        if not settings.forks or line.depth >= settings.fork_depth:
            return False
        chance = Random(self._seed("fork", line.name, turn)).random()
        return turn in settings.fork_turns or chance < settings.fork_rate

    def _seed(self, *place: object) -> int:
        return derive_seed(*self._stage.key, self._problem.id, *place)

    async def _score(self, lines: Sequence[_Line]) -> None:
        """If the call fails, find the episodes that make it fail, and score the others together."""
        if not lines:
            return
        try:
            rewards = await self._group_rewards(lines)
        except Failure as failure:
            innocent = [line for line in lines if len(lines) > 1 and await self._can_score(line)]
            if len(innocent) < len(lines) > 1:
                await self._score(innocent)
            else:
                for line in lines:
                    _fail(line.decisions[-1], failure)
            return
        for line, extra in zip(lines, rewards, strict=False):
            last = line.decisions[-1]
            if last.rewards is None or extra is None:
                last.rewards = None
            else:
                last.rewards = {**last.rewards, **{k: v + last.rewards.get(k, 0) for k, v in extra.items()}}

    async def _can_score(self, line: _Line) -> bool:
        try:
            await self._group_rewards([line])
        except Failure as failure:
            _fail(line.decisions[-1], failure)
            return False
        return True

    async def _group_rewards(self, lines: Sequence[_Line]) -> list[dict[str, float] | None]:
        call = self._stage.caller.call
        env = await call(self._stage.make_env)
        episodes = [line.replies for line in lines]
        rewards = await call(
            env.score_group, self._problem, episodes, self._stage.progress, blocking=env.blocking
        )
        if rewards is None:
            return []
        if not hasattr(rewards, "__len__") or len(rewards) != len(lines):
            raise Failure("error", f"{type(env).__name__}.score_group must give one reward for each episode")
        return [reward_parts(reward) for reward in rewards]


def _fail(decision: Decision, failure: Failure) -> None:
    decision.rewards, decision.ending, decision.error = None, failure.ending, str(failure)
