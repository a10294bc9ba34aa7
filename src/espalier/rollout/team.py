"""A team: what each role is shown, and who speaks for it."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from espalier.base.calls import Failure
from espalier.base.errors import EspalierError, Unscored
from espalier.chat.endpoint import Endpoint
from espalier.chat.messages import split_thinking
from espalier.envs.protocol import Observation, Reply, with_system
from espalier.rollout.agent import Agent, Memory
from espalier.rollout.roles import TeamSettings
from espalier.rollout.settings import RolloutSettings
from espalier.trace.record import Decision
from espalier.trace.tokens import Tokens


def role_view(graph: TeamSettings, name: str, problem: Observation, said: Mapping[str, str]) -> Observation:
    """The environment's system message, prefill and choices are about the answer, so only go there."""
    role, answers = graph.roles[name], name in graph.answering
    rules = [str(m.get("content", "")) for m in problem.chat if m["role"] == "system" and answers]
    turns = [m for m in problem.chat if m["role"] != "system" and role.sees_problem]
    question = str(turns.pop().get("content", "")) if turns and turns[-1]["role"] == "user" else ""
    user = _paragraphs(question, *(said.get(ancestor, "") for ancestor in graph.ancestors(name)))
    return Observation(
        with_system(_paragraphs(role.system, *rules), *turns, user),
        choices=problem.choices if answers else None,
        prefill=problem.prefill * answers if role.prefill is None else role.prefill,
        tools=problem.tools if role.tool_turns else None,
    )


class Team:
    def __init__(
        self,
        graph: TeamSettings,
        settings: RolloutSettings,
        fanout: Sequence[int],
        make_agent: Callable[[RolloutSettings, str], Agent],
    ) -> None:
        """`fanout` is the messages of each role from one history. `make_agent` takes a policy's name."""
        self.graph, self.settings, self.fanout = graph, settings, fanout
        self.order, self.answering = graph.order, graph.answering
        self._caps = {name: role.max_tokens or settings.max_tokens for name, role in graph.roles.items()}
        self.agents = {
            name: make_agent(
                settings.model_copy(update={"max_tokens": cap, "history": "full", "constrain_tools": "off"}),
                graph.policy_of(name),
            )
            for name, cap in self._caps.items()
            if graph.roles[name].has_model
        }
        self._endpoints = {
            name: Endpoint(role.endpoint)
            for name, role in graph.roles.items()
            if role.endpoint and role.message is None
        }

    def context(self, name: str, view: Observation, memory: Memory | None = None) -> Tokens | None:
        """None if it leaves no room. `memory` has the role's own reply, whose tool calls `view` answers."""
        if (agent := self.agents.get(name)) is None:
            return Tokens()
        context, _ = agent.prompt(memory or Memory(), view)
        return context if agent.has_room(context, view) else None

    async def reply(self, decision: Decision, view: Observation, seed: int) -> Reply:
        name = decision.role
        if name in self.agents:
            return await self.agents[name].reply(decision, view, seed)
        decision.text = self.graph.roles[name].message or ""
        if name in self._endpoints:
            settings = self.settings
            options: dict[str, Any] = {
                "temperature": settings.temperature,
                "top_p": settings.top_p,
                "seed": seed % 2**31,
            }
            options |= {"tools": view.tools} if view.tools else {}
            try:
                completion = await self._endpoints[name].complete(
                    view.chat, max_tokens=self._caps[name], **options
                )
            except EspalierError as error:
                raise Failure("error", str(error), isinstance(error, Unscored)) from None
            decision.text, decision.truncated = completion.text, completion.truncated
            decision.metrics = {f"endpoint/{kind}": count for kind, count in completion.usage.items()}
        return Reply(decision.text, *split_thinking(decision.text), decision.truncated)


def _paragraphs(*texts: str) -> str:
    return "\n\n".join(text for text in texts if text)
