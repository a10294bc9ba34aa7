"""An environment that is played by tool calls."""

import functools
import inspect
import json
from abc import abstractmethod
from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

from espalier.base.calls import Failure, loop_set_aside
from espalier.base.errors import InputError, Unscored, suggest
from espalier.base.plugins import error_text
from espalier.chat.messages import Message
from espalier.chat.tool_calls import OPEN, ToolCall, parse_tool_calls
from espalier.chat.tools import Tool, ToolError, ToolFailed
from espalier.envs.mcp.settings import McpServer
from espalier.envs.mcp.tools import McpTools, check_servers
from espalier.envs.protocol import Env, Observation, Outcome, Problem, Reply, add_reward

MAX_CALLS = 16
RAISED = "raised/"
"""With a tool's name, the metric that is 1 in a turn where each of its calls raised."""


@functools.cache
def tools_of(owner: type) -> dict[str, Tool]:
    """The tools among a class's attributes, in the order written."""
    members = {name: member for kind in reversed(owner.__mro__) for name, member in vars(kind).items()}
    return {member.name: member for member in members.values() if isinstance(member, Tool)}


def read_calls(text: str, tools: Mapping[str, Tool]) -> list[ToolCall | ToolError]:
    """The calls in a reply, in either format. One that cannot be read is an error, never dropped."""
    rest, calls = parse_tool_calls(text, "auto", [tool.schema for tool in tools.values()])
    faults = [ToolError("A tool call could not be read. Write it as you were shown.")] * (OPEN in rest)
    faults += [ToolError(f"Only the first {MAX_CALLS} calls were made.")] * (len(calls) > MAX_CALLS)
    return [*calls[:MAX_CALLS], *faults]


def make_call(
    owner: object, call: ToolCall | ToolError, tools: Mapping[str, Tool], legal: Collection[str]
) -> Any:
    """What the tool returns. A call that is malformed or not legal raises `ToolError` instead."""
    if isinstance(call, ToolError):
        raise call
    if call.name not in tools:
        raise ToolError(f"There is no tool {call.name[:80]}. {suggest(call.name[:80], legal)}")
    if call.name not in legal:
        raise ToolError(f"{call.name} is not legal now.")
    return tools[call.name].function(owner, **tools[call.name].check(call.arguments))


def _ask_for_a_call(env: object, reply: Reply) -> Outcome:
    """Stands in for the method `answer` where a tool has taken that name."""
    told = Observation("Error: No tool was called. To finish, call the tool answer.")
    return Outcome({}, told, metrics={"valid": False})


def _with_results(ending: Outcome, earlier: Sequence[Message], calls: int) -> Outcome:
    """A result for each call of the last reply."""
    own = "\n".join(map(str, ending.results)) or "(This call ended the episode.)"
    unmade = ["(This call was not made.)"] * (calls - len(earlier) - 1)
    return replace(ending, results=[*(message["content"] for message in earlier), own, *unmade])


class ToolEnv(Env):
    """Write `start`, `answer`, and methods marked with `@tool`, which may be `async`.

    What a tool returns is shown to the model. If it returns an `Outcome`, that gives a reward, and ends the
    episode unless it has an observation. What it raises is shown too, unless that is `Unscored`.
    """

    mcp_servers: Sequence[McpServer] = ()
    """Their tools are offered too. `start` may set this for its episode."""
    _mcp_tools: McpTools
    _offered_tools: Mapping[str, Tool] | None = None

    def __init_subclass__(cls) -> None:
        """A tool that is named like a member of this class is kept under another attribute."""
        for name in dir(ToolEnv):
            members = [vars(kind)[name] for kind in cls.__mro__ if name in vars(kind)]
            if members and isinstance(members[0], Tool):
                hidden = next(member for member in members if not isinstance(member, Tool))
                setattr(cls, f"tool {name}", members[0])
                setattr(cls, name, _ask_for_a_call if hidden is ToolEnv.answer else hidden)

    @abstractmethod
    def start(self, problem: Problem) -> str | Sequence[Message]:
        """Set up the episode, and give its first messages."""

    @abstractmethod
    def answer(self, reply: Reply) -> Outcome | Awaitable[Outcome]:
        """Act on a reply that calls no tool."""

    def check(self, *, training: bool) -> list[str]:
        warnings = super().check(training=training)
        if self.mcp_servers:
            check_servers(self.mcp_servers, self._own_tools())
        return warnings

    def reset(self, problem: Problem) -> Observation | Awaitable[Observation]:
        name, tools = type(self).__name__, self._own_tools()
        if not isinstance(messages := self._method("start")(problem), str | list | tuple):
            raise InputError(f"{name}.start gave {messages!r:.80}. Return the first message.")
        if self.mcp_servers:
            return self._reset_with_servers(messages)
        if not tools:
            raise InputError(f"{name} has no tools. Mark its methods with @tool, or give it mcp_servers.")
        return Observation(messages, tools=[tool.schema for tool in tools.values()])

    async def step(self, reply: Reply) -> Outcome:
        tools = self._offered_tools or self._own_tools()
        if not (calls := read_calls(reply.answer, tools)):
            if not isinstance(outcome := await self._called(self._method("answer"), reply), Outcome):
                raise InputError(
                    f"{type(self).__name__}.answer gave {outcome!r:.80}. Return an espalier.Outcome."
                )
            return outcome
        messages: list[Message] = []
        rewards: dict[str, float] | None = {}
        metrics: dict[str, float] = {}
        refused, feedback = 0, ""
        for call in calls:
            try:
                result = await self._called(make_call, self, call, tools, tools)
                metrics[f"{RAISED}{getattr(call, 'name', '')}"] = 0
            except (Unscored, Failure):
                raise
            except Exception as error:
                result = f"Error: {error if isinstance(error, ToolError) else error_text(error)}"
                if isinstance(error, ToolError) and not isinstance(error, ToolFailed):
                    refused += 1
                else:
                    metrics.setdefault(f"{RAISED}{getattr(call, 'name', '')}", 1)
            if isinstance(result, Outcome):
                if result.observation is None:
                    result = _with_results(result, messages, len(calls))
                if result.reward is None:
                    return result
                rewards, metrics = add_reward(rewards, result.reward), {**metrics, **result.metrics}
                feedback = "\n".join(filter(None, [feedback, str(result.feedback or "")]))
                if result.observation is None:
                    metrics = {"valid": not refused, **metrics}
                    return replace(result, reward=rewards, metrics=metrics, feedback=feedback)
                result = "\n".join(str(message.get("content", "")) for message in result.observation.chat)
            content = (
                result if isinstance(result, str) else json.dumps(result, ensure_ascii=False, default=str)
            )
            messages.append({"role": "tool", "content": content})
        return Outcome(rewards, Observation(messages), None, {"valid": not refused, **metrics}, feedback)

    async def _reset_with_servers(self, messages: str | Sequence[Message]) -> Observation:
        self._mcp_tools, own_close = McpTools(self.mcp_servers), self._method("close")

        async def close() -> None:
            try:
                await self._called(own_close)
            finally:
                await self._mcp_tools.close()

        vars(self)["close"] = close  # so that a `close` of the user's need not call ours
        self._offered_tools = await self._mcp_tools.added_to(self._own_tools())
        return Observation(messages, tools=[tool.schema for tool in self._offered_tools.values()])

    def _own_tools(self) -> dict[str, Tool]:
        return tools_of(type(self))

    def _method(self, name: str) -> Any:
        """Even if the episode keeps a value under that name, as in `self.answer = 42`."""
        found = getattr(self, name)
        return found if callable(found) else getattr(type(self), name).__get__(self)

    async def _called(self, function: Callable[..., Any], *arguments: Any) -> Any:
        with loop_set_aside() if self.blocking else nullcontext():
            result = function(*arguments)
        return await result if inspect.isawaitable(result) else result
