"""The turns of a single agent, which forks at the turns that `rollout`'s settings name or draw."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Self

from espalier.base.calls import Failure
from espalier.chat.messages import split_thinking
from espalier.envs.protocol import Problem, Reply
from espalier.rollout.agent import Agent, Memory
from espalier.rollout.context import RolloutContext
from espalier.rollout.env_session import EnvState, record_outcome, record_results
from espalier.rollout.failures import fail
from espalier.rollout.group import Branch, Group, fork_names, shown_state
from espalier.rollout.replay import Given
from espalier.trace.notes import note_results
from espalier.trace.record import Decision


@dataclass
class AgentBranch(Branch):
    group: "AgentGroup"
    name: str
    memory: Memory = field(default_factory=Memory)
    env_state: EnvState | None = None
    depth: int = 0

    def __post_init__(self) -> None:
        self.decisions, self.session = [], self.group.shared.session(self.group.problem)
        self._agent, self._settings = self.group.agent, self.group.agent.settings
        self.is_playout = bool(self.depth and self._settings.playout)

    async def next_turn(self) -> bool:
        if not self.decisions:
            await self.session.start(self.env_state)
        elif self.decisions[-1].ending is not None:
            return False
        observation, before = self.session.observation, self.memory.last
        context, self._next_memory = self._agent.prompt(self.memory, observation)
        if not self._agent.has_room(context, observation):
            if before is None:
                raise Failure("context", f"A prompt of {len(context)} tokens is past rollout.context", True)
            note_results(before, observation.chat)
            await self.session.cut_short(before, "context")
            return False
        self._context = context if context.parent else self.group.openings.setdefault(context.tail, context)
        return True

    def siblings(self) -> Sequence[str]:
        settings, turn = self._settings, self.decisions[-1].turn + 1
        if not settings.forks or self.session.observation.is_opponents:
            return ()
        return fork_names(settings, self.name, turn, self.depth, self._seed("fork", self.name, turn))

    async def fork(self, names: Sequence[str]) -> list[Self]:
        env_state = await self.session.env_state()
        if self._settings.restarts:  # they are restored after the episode has gone on
            env_state = env_state.detached()
        return [replace(self, name=name, env_state=env_state, depth=self.depth + 1) for name in names]

    async def take_turn(self, given: Given) -> None:
        agent, session, before = self._agent, self.session, self.memory.last
        observation = session.observation
        self.decisions.append(decision := self.group.new_decision(self.name, before))
        decision.context, decision.messages = self._context, observation.chat
        decision.state = observation.state or shown_state(decision, observation.prefill)
        decision.extends = before if self._context.parent else None
        if (tools := self._next_memory.tools) and decision.extends is None:
            decision.notes = {"tools": list(tools)}
        decision.untrained = "opponent" if observation.is_opponents else None
        seed = self._seed(decision.id)
        await session.depict(decision, "picture")
        if (reply := given.reply(decision, agent, observation, tools)) is None:
            scripted = await session.scripted(player, seed) if (player := self._settings.player) else None
            reply = await agent.reply(decision, observation, seed, tools, scripted)
        record_outcome(decision, outcome := await session.step(reply))
        if self.is_playout:
            await self._play_out(decision, outcome.observation is None)
        elif outcome.observation is None:
            decision.ending = "done"
        elif decision.turn >= self._settings.max_turns:
            await session.cut_short(decision, "turns")
        if decision.ending is not None:
            record_results(decision, outcome)
            await session.depict(decision, "picture_after")
        self.memory = replace(self._next_memory, last=decision, answer=reply.answer)

    def fail(self, failure: Failure) -> None:
        """Earlier decisions may have other, healthy continuations, so the blame may go to a new one."""
        if not self.decisions or self.decisions[-1] is self.memory.last:
            self.decisions.append(self.group.new_decision(self.name, self.memory.last))
        fail(self.decisions[-1], failure)

    async def close(self) -> None:
        await self.session.close()

    async def _play_out(self, playout: Decision, is_done: bool) -> None:
        """Siblings give the player the same draws, which leaves their own replies as the only difference."""
        session, settings = self.session, self._settings
        for turn in range(playout.turn + 1, playout.turn + 1 if is_done else settings.max_turns + 1):
            text = await session.scripted(settings.playout or "", self._seed("playout", playout.parent, turn))
            record_outcome(playout, outcome := await session.step(Reply(text, *split_thinking(text))))
            if is_done := outcome.observation is None:
                break
        if not is_done:
            await session.cut_short(playout, "turns")
        playout.ending = "playout"

    def _seed(self, *place: object) -> int:
        return self.group.shared.seed(self.group.problem, *place)


class AgentGroup(Group[AgentBranch]):
    def __init__(self, shared: RolloutContext, agent: Agent, problem: Problem, index: int) -> None:
        super().__init__(shared, problem, index, agent.settings.group_size, agent.settings)
        self.agent = agent

    def start(self, name: str) -> AgentBranch:
        return AgentBranch(self, name)

    async def score(self, branches: Sequence[AgentBranch]) -> None:
        endings = [(branch.decisions[-1], branch.session.replies) for branch in branches]
        await self.shared.add_group_rewards(self.problem, endings)
        for branch in branches:
            if branch.is_playout:
                branch.decisions[-1].ending = "playout"  # it stays one if it fails
