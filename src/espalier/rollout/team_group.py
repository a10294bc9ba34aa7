"""The turns of a team: each role forks from every history by its fan-out, and the answers are graded."""

import asyncio
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean
from typing import Self

from espalier.base.calls import Failure
from espalier.base.errors import InputError
from espalier.chat.tool_calls import OPEN
from espalier.envs.protocol import Observation, Problem, Reply
from espalier.rollout.agent import Memory
from espalier.rollout.context import Ending, RolloutContext
from espalier.rollout.env_session import EnvSession, EnvState, record_outcome, record_results
from espalier.rollout.failures import fail
from espalier.rollout.group import Branch, Group
from espalier.rollout.replay import Given
from espalier.rollout.team import Team, role_view
from espalier.trace.notes import add_note
from espalier.trace.record import FEEDBACK, Decision
from espalier.trace.tokens import Tokens


@dataclass(frozen=True, eq=False)
class _Answer:
    reply: Reply
    env_state: EnvState | None


@dataclass(frozen=True)
class _Prompt:
    view: Observation
    context: Tokens
    new: Sequence[Mapping[str, object]]
    calls: int = 0
    """The replies with tool calls that the role has made before it."""


@dataclass
class TeamBranch(Branch):
    group: "TeamGroup"
    name: str
    last: Decision | None = None
    said: Mapping[str, str] = field(default_factory=dict)
    answers: Sequence[_Answer] = ()
    env_state: EnvState | None = None
    """The environment's state, once a role has called a tool."""
    prompt: _Prompt | None = None

    def __post_init__(self) -> None:
        self.decisions, self._team = [], self.group.team
        self._session: EnvSession | None = None
        self.unanswered: Sequence[Reply] = ()
        """What its environment was given, if a tool or a limit ended the episode."""

    @property
    def is_answered(self) -> bool:
        return len(self.said) == len(self._team.order)

    async def next_turn(self) -> bool:
        if self.is_answered or (self.last and self.last.ending):
            return False
        if self.prompt is not None:
            return True
        view = role_view(self._team.graph, self._role, await self.group.opening(), self.said)
        if (context := self._team.context(self._role, view)) is not None:
            self.prompt = _Prompt(view, self.group.openings.setdefault(context.tail, context), view.chat)
            return True
        if self.last is None:
            raise Failure("context", f"The prompt of the role {self._role} is past rollout.context", True)
        await self._cut_short(self.last, "context")
        return False

    def siblings(self) -> Sequence[str]:
        count = 1 if self.prompt and self.prompt.calls else self._team.fanout[len(self.said)]
        return [f"{self.name.rpartition('.')[0]}.{number}" for number in range(1, count)]

    async def fork(self, names: Sequence[str]) -> list[Self]:
        env_state = await self._session.env_state() if self._session else self.env_state
        return [replace(self, name=name, env_state=env_state) for name in names]

    async def take_turn(self, given: Given) -> None:
        """A role replies until it calls no tool. That reply is its message."""
        prompt, role, decision = self.prompt, self._role, self._new_decision()
        assert prompt is not None
        decision.context, decision.messages = prompt.context, prompt.new
        if prompt.view.tools and not prompt.calls:
            add_note(decision, "tools", list(prompt.view.tools))
        seed = self.group.shared.seed(self.group.problem, decision.id)
        reply = given.reply(decision, self._team.agents.get(role), prompt.view)
        reply = reply or await self._team.reply(decision, prompt.view, seed)
        if prompt.view.tools and OPEN in reply.answer:
            await self._call_tools(decision, reply, prompt)
        else:
            self.env_state = await self._session.env_state() if self._session else self.env_state
            await self.close()
            self.answers = [*self.answers, *[_Answer(reply, self.env_state)] * (role in self._team.answering)]
            self.said, self.prompt, self.name = {**self.said, role: reply.answer}, None, f"{self.name}.0"
        self.last = decision

    def fail(self, failure: Failure) -> None:
        is_between_turns = not self.decisions or (self.decisions[-1] is self.last and not self.last.ending)
        fail(self._new_decision() if is_between_turns else self.decisions[-1], failure)

    async def close(self) -> None:
        session, self._session = self._session, None
        if session is not None:
            await session.close()

    @property
    def _role(self) -> str:
        return self._team.order[len(self.said)]

    def _new_decision(self) -> Decision:
        name = self.name + "t" * (self.prompt.calls if self.prompt else 0)
        self.decisions.append(decision := self.group.new_decision(name, self.last))
        decision.role, decision.policy = self._role, self._team.graph.policy_of(self._role)
        return decision

    async def _call_tools(self, decision: Decision, reply: Reply, prompt: _Prompt) -> None:
        session = await self._own_session()
        record_outcome(decision, outcome := await session.step(reply))
        system = [message for message in prompt.view.chat if message["role"] == "system"]
        memory = Memory(decision, system, prompt.view.tools, reply.answer)
        if (seen := outcome.observation) is None:
            decision.ending, self.unanswered = "done", list(session.replies)
        elif prompt.calls >= self._team.graph.roles[decision.role].tool_turns:
            await self._cut_short(decision, "turns")
        elif (context := self._team.context(decision.role, seen, memory)) is None:
            await self._cut_short(decision, "context")
        else:  # an endpoint keeps no history, and was given its calls as text
            results = {"role": "user", "content": "\n".join(str(m.get("content", "")) for m in seen.chat)}
            chat = [*prompt.view.chat, {"role": "assistant", "content": reply.text}, results]
            view = Observation(chat, None, seen.prefill, prompt.view.tools)
            self.prompt = _Prompt(view, context, seen.chat, prompt.calls + 1)
        if decision.ending is not None:
            record_results(decision, outcome)

    async def _own_session(self) -> EnvSession:
        if self._session is None:
            self._session = self.group.shared.session(self.group.problem)
            await self._session.start(self.env_state)
        return self._session

    async def _cut_short(self, last: Decision, ending: str) -> None:
        """As for a single agent. With nothing to grade, 0 could beat every answer, so that is a failure."""
        session = await self._own_session()
        if not await session.cut_short(last, ending) and not session.replies:
            raise Failure(ending, "The team's messages filled rollout.context before it answered")
        self.unanswered = list(session.replies)


class TeamGroup(Group[TeamBranch]):
    def __init__(self, shared: RolloutContext, team: Team, problem: Problem, index: int) -> None:
        super().__init__(shared, problem, index, team.fanout[0])
        self.team = team
        self._opening: asyncio.Future[Observation] | None = None

    def start(self, name: str) -> TeamBranch:
        return TeamBranch(self, name)

    async def opening(self) -> Observation:
        """The problem as the environment states it, which is asked once."""

        async def reset() -> Observation:
            session = self.shared.session(self.problem)
            try:
                await session.start()
                return session.observation
            finally:
                await session.close()

        self._opening = self._opening or asyncio.ensure_future(reset())
        return await self._opening

    async def score(self, branches: Sequence[TeamBranch]) -> None:
        """Each answer is graded once, on a decision of its own, as only an episode's end carries reward."""
        answered = [branch for branch in branches if branch.is_answered]
        answers = list(dict.fromkeys(answer for branch in answered for answer in branch.answers))
        grades = dict(zip(answers, await asyncio.gather(*map(self._grade, answers)), strict=True))
        ended = [(branch.decisions[-1], branch.unanswered) for branch in branches if branch.unanswered]
        await self.shared.add_group_rewards(self.problem, [*grades.values(), *ended])
        for branch in answered:
            _settle(branch.decisions[-1], [grades[answer][0] for answer in branch.answers], self.team)

    async def _grade(self, answer: _Answer) -> Ending:
        grade, session = Decision(id="grade"), self.shared.session(self.problem)
        try:
            async with self.shared.concurrency:
                try:
                    await session.start(answer.env_state)
                    outcome = await session.step(answer.reply)
                finally:
                    await session.close()
        except Failure as failure:
            fail(grade, failure)
            return grade, session.replies
        if outcome.observation is not None:
            raise InputError(
                f"A team answers once, but {session.kind.__name__} asks for another turn. "
                "Use an environment with one turn, or set team=null."
            )
        record_outcome(grade, outcome)
        return grade, session.replies


def _settle(last: Decision, grades: Sequence[Decision], team: Team) -> None:
    last.ending = "done"
    if lost := [g for g in grades if g.rewards is None] or [g for g in grades if g.error is not None]:
        last.rewards, last.ending, last.error = lost[0].rewards, lost[0].ending or "done", lost[0].error
        return
    feedback = dict.fromkeys(grade.notes[FEEDBACK] for grade in grades if FEEDBACK in grade.notes)
    add_note(last, FEEDBACK, "\n".join(feedback))
    last.metrics = {**last.metrics, **_means([grade.metrics for grade in grades])}
    if len(grades) == 1:
        last.rewards, last.success = grades[0].rewards, grades[0].success
    elif team.graph.combine == "mean":
        last.rewards = _means([grade.rewards or {} for grade in grades])
    else:
        right = [sum((g.rewards or {}).values()) >= 1 if g.success is None else g.success for g in grades]
        last.success = 2 * sum(right) > len(right)
        last.rewards = {"reward": float(last.success)}


def _means(rows: Sequence[Mapping[str, float]]) -> dict[str, float]:
    return {name: fmean(other.get(name, 0.0) for other in rows) for row in rows for name in row}
