"""Rows and reward functions, as in `prompts`, with the tools of MCP servers before the answer."""

import functools
from collections.abc import Awaitable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from espalier.base.errors import InputError
from espalier.chat.messages import Message, call_message
from espalier.chat.tool_calls import ToolCall, parse_tool_calls
from espalier.chat.tools import Tool, ToolError, tool
from espalier.envs.mcp.settings import McpServer
from espalier.envs.mcp.tools import McpTools
from espalier.envs.prompts.env import Prompts
from espalier.envs.prompts.group import Group
from espalier.envs.prompts.prompt import build_tools
from espalier.envs.prompts.settings import PromptsSettings
from espalier.envs.protocol import Outcome, Problem, Progress, Reply, Reward
from espalier.envs.tool_env import ToolEnv, read_calls


class McpSettings(PromptsSettings):
    servers: dict[str, McpServer]
    """The model is offered the tools of these MCP servers, each under a name of your choice."""
    answer_tool: str | None = None
    """The model gets one more tool of this name, through which it gives its answer.

    `rollout.constrain_tools` needs one.
    """

    def check_constrained_calls(self) -> None:
        if not self.answer_tool and self.reward_input != "messages":
            raise InputError(
                "With rollout.constrain_tools every reply is a call, so the model could never answer. "
                "Set env.answer_tool=answer, or env.reward_input=messages if the rewards judge only calls."
            )


def _give_answer(self: Any, text: str) -> Any:
    """Give the final answer."""
    return self.answer(Reply(text, answer=text.strip()))


@functools.cache
def _answer_tool(name: str) -> Tool:
    return tool(_give_answer, name=name)


class Mcp(ToolEnv, Prompts):  # type: ignore[misc]  # its reset may be async
    """One prompt from a row of your file, the tools of MCP servers, and your reward functions."""

    Settings = McpSettings  # type: ignore[assignment]
    settings: McpSettings

    def __init__(self, settings: McpSettings) -> None:
        super().__init__(settings)
        self.mcp_servers = [*settings.servers.values()]

    def start(self, problem: Problem) -> Sequence[Message]:
        return Prompts.reset(self, problem).chat

    def answer(self, reply: Reply) -> Outcome | Awaitable[Outcome]:
        return Prompts.step(self, reply)

    def snapshot(self) -> tuple[()] | None:
        """Shared servers hold nothing of an episode, so a fork need not make its calls again."""
        return () if self._mcp_tools.are_shared else None

    def restore(self, snapshot: tuple[()]) -> None:
        pass

    def check(self, *, training: bool) -> list[str]:
        if not self.mcp_servers:
            raise InputError("env.servers is empty. Set env.servers.NAME.command or env.servers.NAME.url.")
        if stray := next((key for key in ("choices", "prefill") if getattr(self.settings, key)), None):
            raise InputError(f"env.{stray} would keep the model from calling tools. Remove it.")
        return super().check(training=training)

    def read(self, source: str) -> list[tuple[str, Any]]:
        rows = super().read(source)
        if place := next((place for place, values in rows if build_tools(values)), None):
            raise InputError(f"{place}: no server runs the tools in the column tools. Remove or rename it.")
        return rows

    async def score_group(
        self, problem: Problem, episodes: Sequence[Sequence[Reply]], progress: Progress
    ) -> Sequence[Reward]:
        self._known = await McpTools(self.mcp_servers).added_to(self._own_tools())  # calls are read by these
        rewards = await self._called(super().score_group, problem, episodes, progress)
        return rewards or [{}] * len(episodes)

    def _group(self, problem: Problem, episodes: Sequence[Sequence[Reply]], progress: Progress) -> Group:
        group = super()._group(problem, [[self._final(episode[-1])] for episode in episodes], progress)
        whole: dict[str, Any] = {"completion_ids": [[id for r in e for id in r.token_ids] for e in episodes]}
        if group.as_messages:
            whole["completions"] = [[self._message(reply) for reply in episode] for episode in episodes]
        return replace(group, arguments={**group.arguments, **whole})

    def _own_tools(self) -> dict[str, Tool]:
        return {name: _answer_tool(name)} if (name := self.settings.answer_tool) else {}

    def _final(self, last: Reply) -> Reply:
        """An episode that was cut short at a call has no answer, whatever the call's arguments hold."""
        calls = read_calls(last.answer, self._known)
        for call in calls:
            if isinstance(call, ToolCall) and call.name == self.settings.answer_tool:
                with suppress(ToolError):
                    text = self._known[call.name].check(call.arguments)["text"]
                    return Reply(text, last.thinking, text.strip())
        return Reply("") if calls else last

    def _message(self, reply: Reply) -> Message:
        text, calls = parse_tool_calls(reply.text, "auto", [one.schema for one in self._known.values()])
        called = {"tool_calls": [call_message(None, call.name, call.arguments) for call in calls]}
        return {"role": "assistant", "content": text, **(called if calls else {})}
