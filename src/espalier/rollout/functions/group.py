"""The episodes of an agent function. It runs to its end, and its branch then walks through the calls."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Self

from espalier.base.calls import Failure
from espalier.base.errors import InputError
from espalier.envs.agent_function import LLM
from espalier.envs.protocol import Outcome, Problem
from espalier.rollout.agent import Agent
from espalier.rollout.context import RolloutContext
from espalier.rollout.env_session import record_outcome
from espalier.rollout.failures import fail
from espalier.rollout.functions.replay import REQUEST, Replay
from espalier.rollout.functions.session import FunctionSession, UntrainedCalls
from espalier.rollout.functions.warnings import REFUSED, NoForkMatched, note_dropped
from espalier.rollout.group import Branch, Group, fork_names
from espalier.rollout.proxy import recording_proxy
from espalier.rollout.replay import Given
from espalier.trace.notes import add_note
from espalier.trace.record import Decision


@dataclass
class FunctionBranch(Branch):
    group: "FunctionGroup"
    name: str
    before: list[Decision] = field(default_factory=list)
    """The calls that lead to its first."""
    forked_at: Decision | None = None
    depth: int = 0

    def __post_init__(self) -> None:
        self.decisions = []
        self.why_dropped: str | None = None
        self._ahead: deque[Decision] | None = None

    async def next_turn(self) -> bool:
        return self._ahead is None or bool(self._ahead)

    def siblings(self) -> Sequence[str]:
        assert self._ahead
        if (call := self._ahead[0]).untrained:
            return ()
        seed = self._seed("fork", self.name, call.turn)
        return fork_names(self.group.agent.settings, self.name, call.turn, self.depth, seed)

    async def fork(self, names: Sequence[str]) -> list[Self]:
        path, call = [*self.before, *self.decisions], self._ahead[0] if self._ahead else self.forked_at
        return [replace(self, name=name, before=path, forked_at=call, depth=self.depth + 1) for name in names]

    async def take_turn(self, given: Given) -> None:
        if given.stored and given.is_replayed:  # the function runs only once the way is known
            self.before.append(given.stored)
            return
        if given.stored and REQUEST not in given.stored.notes:
            raise InputError("This episode failed before it called the model, so it has no call to fork.")
        if self._ahead is None:
            self._ahead = deque(await self._run(Replay(self.before, given.stored or self.forked_at), given))
        if self._ahead:
            self.decisions.append(self._ahead.popleft())

    def fail(self, failure: Failure) -> None:
        """Its process could not be started."""
        self.decisions = [self.group.new_decision(self.name, self.before[-1] if self.before else None)]
        fail(self.decisions[0], failure.as_unscored())

    async def close(self) -> None:
        pass

    async def _run(self, replay: Replay, given: Given) -> list[Decision]:
        group, agent = self.group, self.group.agent
        session = FunctionSession(agent, partial(self._seed, self.name), group.openings, replay, given.typed)
        result = await self._call_function(session, untrained := UntrainedCalls(session))
        decisions, refusal = await session.close(), session.refusal or untrained.refusal
        if not replay.has_arrived:
            assert agent.renderer is not None
            error = str(result) if isinstance(result, Failure) else None
            self.why_dropped = replay.why_lost(agent.renderer, error)
            return []
        result = self._judged(result, [*self.before, *decisions], session.limit, refusal)
        decisions = self._chained(decisions or [Decision(id="")])
        if isinstance(result, Failure):
            fail(decisions[-1], result)
        else:
            record_outcome(decisions[-1], result)
            decisions[-1].ending = "done"
            add_note(decisions[-1], REFUSED, refusal)
        return decisions

    async def _call_function(self, session: FunctionSession, untrained: UntrainedCalls) -> Outcome | Failure:
        env = self.group.shared.session(self.group.problem)
        try:
            await env.start()  # first, so that only episodes with a process hold a port
            async with recording_proxy() as proxy:
                with proxy.serving(session) as path, proxy.serving(untrained) as aside:
                    url, other = (f"http://127.0.0.1:{proxy.port}{one}/v1" for one in (path, aside))
                    llm = LLM(url, self.group.problem.seed, untrained_url=other)
                    try:
                        return await env.run_agent(llm, session.is_drawing)
                    except Failure as failure:
                        message = str(failure).replace("AgentFunction.run", "The agent function")
                        return Failure(failure.ending, message, failure.unscored)
                    finally:
                        await env.close()
        finally:
            await env.close()

    def _judged(
        self, result: Outcome | Failure, path: Sequence[Decision], limit: str | None, refusal: str | None
    ) -> Outcome | Failure:
        """The model has a part in a failure only once the function has had a reply."""
        replies = [decision for decision in path if decision.untrained != "undelivered"]
        if isinstance(result, Failure):
            ending = limit if limit and result.ending == "error" else result.ending
            return Failure(ending, str(result), result.unscored or not replies)
        if not replies:
            why = f"Its request was refused: {refusal}" if refusal else "Give its client llm.base_url"
            return Failure("error", f"The agent function got no reply from the model. {why}", True)
        if self.group.problem.training and all(decision.untrained for decision in replies):
            return Failure("error", "The agent function made all its calls through llm.untrained", True)
        return result

    def _chained(self, decisions: list[Decision]) -> list[Decision]:
        parent = self.before[-1] if self.before else None
        for decision in decisions:
            place = self.group.new_decision(self.name, parent)
            for name in ("id", "parent", "group", "problem", "turn"):
                setattr(decision, name, getattr(place, name))
            decision.notes = {**decision.notes, "follows": decision.extends and decision.extends.id}
            parent = decision
        return decisions

    def _seed(self, *place: object) -> int:
        return self.group.shared.seed(self.group.problem, self.group.index, *place)


class FunctionGroup(Group[FunctionBranch]):
    def __init__(self, shared: RolloutContext, agent: Agent, problem: Problem, index: int) -> None:
        super().__init__(shared, problem, index, agent.settings.group_size, agent.settings)
        if agent.settings.player is not None:
            raise InputError("An agent function has no scripted players. Let a model play it.")
        self.agent = agent

    def start(self, name: str) -> FunctionBranch:
        return FunctionBranch(self, name)

    async def score(self, branches: Sequence[FunctionBranch]) -> None:
        """Each dropped fork is noted on a decision that would have been its sibling."""
        dropped = [(branch.forked_at, branch.why_dropped) for branch in branches if branch.why_dropped]
        firsts = [branch.decisions[0] for branch in branches if branch.decisions]
        if not (firsts or all(forked_at for forked_at, _ in dropped)):
            raise NoForkMatched([why for _, why in dropped])
        for forked_at, why in dropped:
            note_dropped(forked_at or firsts[0], [why])
