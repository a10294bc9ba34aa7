"""Any OpenEnv server as an environment."""

import asyncio
import dataclasses
import functools
import json
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from pydantic import field_validator

from espalier.base.errors import EspalierError, InputError, Unscored, first_line, import_extra
from espalier.chat.endpoint import KeyVariable, check_address, key_headers
from espalier.chat.tool_calls import ToolCall
from espalier.chat.tools import Tool, ToolError, tool
from espalier.envs.protocol import Env, EnvSettings, Observation, Outcome, Problem, Reply, with_system
from espalier.envs.tool_env import make_call, read_calls

UNSCORED = "The episode is unscored:"
"""How our own server starts the message of a fault of its surroundings."""
_OURS = "EspalierAction"
_RETRY_SECONDS = 0.2


class RemoteSettings(EnvSettings):
    url: str
    """Episodes are played on the OpenEnv server at this address, which may start with http:// or ws://."""
    key_variable: KeyVariable | None = None
    """The server's token is read from the environment variable of this name."""
    system: str = ""
    """This system message starts every prompt. Use it if the server does not explain its task."""

    @field_validator("url")
    @classmethod
    def _as_http(cls, url: str) -> str:
        """The schema is read by HTTP, and OpenEnv's client finds the WebSocket from that address."""
        return check_address(re.sub(r"^ws(s?://.*?)(/ws)?/*$", r"http\1", url))


class Remote(Env):
    """An episode on an OpenEnv server, which `env.url` names."""

    Settings = RemoteSettings  # each row of env.data holds the arguments of a reset
    settings: RemoteSettings
    _client: Any = None

    def check(self, *, training: bool) -> list[str]:
        import_extra("openenv", "openenv")
        _action_schema.cache_clear()
        _action_schema(self.settings.url, self.settings.key_variable)
        return []

    def count_problems(self) -> int | None:
        """Our own server tells how many rows its file has."""
        import httpx

        url, key_variable = self.settings.url, self.settings.key_variable
        if _action_schema(url, key_variable).get("title") != _OURS:
            return None
        try:
            response = httpx.get(f"{url}/problems", headers=key_headers(key_variable, url), timeout=30)
        except httpx.HTTPError as error:
            raise InputError(f"env.url={url} does not answer: {first_line(error)}. Start it again.") from None
        return response.json()["rows"] if response.is_success else None  # an older server does not say

    async def reset(self, problem: Problem) -> Observation:
        self._schema = _action_schema(self.settings.url, self.settings.key_variable)
        self._is_ours, self._said = self._schema.get("title") == _OURS, list[str]()
        self._options = {
            "seed": problem.seed,
            **problem.content,
            **({"training": problem.training} if self._is_ours else {}),
        }
        self._tools: dict[str, Tool] = {}
        seen, system = (await self._start()).observation, self.settings.system
        if self._is_ours:
            self._prefill = seen["prefill"]
            return _own_observation({**seen, "messages": with_system(system, *seen["messages"])})
        await self._find_tools()
        schemas = [one.schema for one in self._tools.values()] or None
        return Observation(with_system(system, _as_text(seen)), self._choices(), tools=schemas)

    async def step(self, reply: Reply) -> Outcome:
        if self._is_ours:
            self._said.append(reply.text.removeprefix(self._prefill))
            result = await self._ask(self._client.step({"text": self._said[-1]}))
            self._prefill = result.observation["prefill"]
            return _own_outcome(result)
        role = "tool" if self._tools else "user"
        try:
            result = await self._ask(self._client.step(self._action(reply)))
        except ToolError as error:
            told = Observation([{"role": role, "content": f"Error: {error}"}], self._choices())
            return Outcome(0.0, told, metrics={"valid": 0})
        following = Observation([{"role": role, "content": _as_text(result.observation)}], self._choices())
        return Outcome(result.reward or 0.0, None if result.done else following, metrics={"valid": 1})

    async def cut_short(self) -> Outcome | None:
        if not (self._is_ours and "cut_short" in self._fields()["type"]["enum"]):
            return None
        outcome = _own_outcome(await self._ask(self._client.step({"type": "cut_short"})))
        return None if outcome == Outcome({}) else outcome

    def snapshot(self) -> list[str] | None:
        """Our own server replays in one message. Any other is replayed turn by turn, and checked."""
        return [*self._said] if self._is_ours else None

    async def restore(self, snapshot: list[str]) -> None:
        self._said = [*snapshot]
        result = await self._ask(self._client.reset(**self._options, replay=snapshot))
        self._prefill = result.observation["prefill"]

    async def close(self) -> None:
        if self._client is not None:
            with suppress(Exception):  # the episode's result is known, or it has failed already
                await self._client.close()

    async def _start(self) -> Any:
        """A server that is full is asked again, for as long as `rollout.timeout` allows."""
        while True:
            headers = key_headers(self.settings.key_variable, self.settings.url)
            self._client = _client_class()(
                self.settings.url, message_timeout_s=86_400, websocket_ping_interval_s=None, headers=headers
            )
            try:
                return await self._ask(self._client.reset(**self._options))
            except EspalierError as error:
                if "CAPACITY_REACHED" not in str(error):
                    raise
            await self.close()
            await asyncio.sleep(_RETRY_SECONDS)

    async def _ask(self, request: Any) -> Any:
        try:
            return await request
        except Exception as error:
            if "VALIDATION_ERROR" in str(error) and not self._is_ours:
                raise ToolError("The server found that action malformed.") from None
            said = str(error) or type(error).__name__
            # The client raises this for what the environment raised, and others for a lost connection.
            is_answer = isinstance(error, RuntimeError) and "EXECUTION_ERROR" in said and UNSCORED not in said
            kind = EspalierError if is_answer else Unscored
            raise kind(f"The server {self.settings.url} failed: {said}") from None

    async def _find_tools(self) -> None:
        """A server's own tools, or one tool for its action, or none if its action is one piece of text."""
        fields = self._fields()
        if "tool_name" in fields:
            for listed in (await self._ask(self._client.step({"type": "list_tools"}))).observation["tools"]:
                described = {
                    "name": listed["name"],
                    "description": listed["description"],
                    "parameters": listed["input_schema"],
                }
                self._tools[listed["name"]] = tool(_passing, described)
        elif [schema.get("type") for schema in fields.values()] != ["string"]:
            parameters = {**self._schema, "properties": fields}
            self._tools["act"] = tool(
                _passing, {"name": "act", "description": "Take an action.", "parameters": parameters}
            )

    def _fields(self) -> dict[str, Any]:
        return {
            name: schema for name, schema in self._schema.get("properties", {}).items() if name != "metadata"
        }

    def _choices(self) -> list[str] | None:
        return None if self._tools else next(iter(self._fields().values())).get("enum")

    def _action(self, reply: Reply) -> dict[str, Any]:
        if not self._tools:
            return dict.fromkeys(self._fields(), reply.answer)
        call, *others = read_calls(reply.answer, self._tools) or [ToolError("No tool was called.")]
        if others:
            raise ToolError("Make one call in each turn.")
        arguments: dict[str, Any] = make_call(None, call, self._tools, self._tools)
        assert isinstance(call, ToolCall)
        if "tool_name" in self._fields():
            return {"type": "call_tool", "tool_name": call.name, "arguments": arguments}
        return arguments


@functools.cache
def _client_class() -> Any:
    class Client(import_extra("openenv.core.generic_client", "openenv").GenericEnvClient):  # type: ignore[misc]
        """OpenEnv's own would connect again by itself, to an environment that was never reset."""

        _has_connected = False

        async def _ensure_connected(self) -> None:
            if not self._has_connected:
                await super()._ensure_connected()
                self._has_connected = True

    return Client


@functools.cache
def _action_schema(url: str, key_variable: str | None) -> Mapping[str, Any]:
    import httpx

    try:
        response = httpx.get(f"{url}/schema", headers=key_headers(key_variable, url), timeout=30)
        return dict(response.raise_for_status().json()["action"])
    except (httpx.HTTPError, KeyError, TypeError, ValueError) as error:
        reason = first_line(error)
        raise InputError(
            f"env.url={url} is no OpenEnv server that answers: {reason}. Start it, or check the address and "
            "env.key_variable."
        ) from None


def _passing(_: object, /, **arguments: Any) -> dict[str, Any]:
    return arguments


def _own_outcome(result: Any) -> Outcome:
    seen = result.observation
    following = None if result.done else _own_observation(seen)
    feedback = seen.get("feedback", "")  # an older server sends none
    return Outcome(seen["rewards"], following, seen["success"], seen["metrics"], feedback)


def _own_observation(seen: Mapping[str, Any]) -> Observation:
    return Observation(
        **{field.name: seen[field.name] for field in dataclasses.fields(Observation) if field.name in seen}
    )


def _as_text(seen: Mapping[str, Any]) -> str:
    shown = {name: value for name, value in seen.items() if name != "metadata" and value is not None}
    return json.dumps(shown or seen.get("metadata") or {}, ensure_ascii=False)
