"""Any environment as an OpenEnv server, with an episode for each WebSocket connection."""

import asyncio
import secrets
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace
from typing import Any, Literal

from fastapi import FastAPI
from openenv.core import env_server as openenv
from openenv.core.env_server.types import EnvironmentMetadata

from espalier.base.calls import Failure
from espalier.chat.messages import split_thinking
from espalier.chat.tool_calls import ToolCall, function_of, render_tool_call
from espalier.envs.protocol import Env, Observation, Problem, Progress, Reply, add_reward
from espalier.envs.remote import UNSCORED
from espalier.rollout.env_session import EnvSession, record_outcome
from espalier.rollout.hosting.env_host import EnvHost
from espalier.serve.hosting import error_response
from espalier.trace.record import FEEDBACK, Decision

_MAX_TURNS = 10_000


@dataclass(frozen=True)
class ServedEnv:
    name: str
    description: str
    make_env: Callable[[], Env]
    problem: Callable[[int, Any], Problem]
    """From a seed, and the content that a client asks for, if any."""
    rows: int | None = None
    """How many problems its file holds."""
    timeout: float = 300.0


class EspalierAction(openenv.Action):  # type: ignore[misc]
    type: Literal["reply", "call_tool", "list_tools", "cut_short"] = "reply"
    """With `cut_short`, a limit of the client ends the episode, which earns what it would in a local run."""
    text: str = ""
    """The reply, without the prefill."""
    tool_name: str = ""
    arguments: dict[str, Any] = {}  # noqa: RUF012


class EspalierObservation(openenv.Observation):  # type: ignore[misc]
    messages: list[dict[str, Any]] = []  # noqa: RUF012
    choices: list[str] | None = None
    prefill: str = ""
    tools: list[dict[str, Any]] | None = None
    legal_tools: list[str] | None = None
    fields: dict[str, Any] = {}  # noqa: RUF012
    is_whole: bool = False
    is_opponents: bool = False
    state: str | None = None
    rewards: dict[str, float] | None = None
    """The parts of this turn's reward. None is unscored."""
    success: bool | None = None
    metrics: dict[str, float] = {}  # noqa: RUF012
    feedback: str = ""
    """For a teacher. It may hold the answer, so the policy must not be shown it."""


class OpenEnvSession(openenv.Environment):  # type: ignore[misc]
    SUPPORTS_CONCURRENT_SESSIONS = True

    def __init__(self, served: ServedEnv, env_host: EnvHost) -> None:
        super().__init__()
        self._served, self._env_host = served, env_host
        self._session: EnvSession | None = None
        self._loop: asyncio.AbstractEventLoop | None = None
        self._state, self._tools = openenv.State(), list[Any]()

    @property
    def state(self) -> Any:
        return self._state

    def get_metadata(self) -> Any:
        return EnvironmentMetadata(name=self._served.name, description=self._served.description, version="1")

    async def reset_async(
        self,
        seed: int | None = None,
        episode_id: str | None = None,
        problem: Any = None,
        training: bool = False,
        replay: Sequence[str] = (),
        **others: Any,
    ) -> EspalierObservation:
        """`replay` holds the replies of an earlier episode with this seed, to fork from its end."""
        if others:
            raise ValueError(f"reset takes seed, problem, training and replay, but not {min(others)[:80]}.")
        await self._end()
        if not isinstance(seed, int | None) or isinstance(replay, str):
            raise ValueError("The seed must be a whole number, and replay a list of replies.")
        chosen = self._served.problem(secrets.randbelow(2**31) if seed is None else seed, problem)
        self._problem, self._loop = replace(chosen, training=bool(training)), asyncio.get_running_loop()
        self._state = openenv.State(episode_id=episode_id or secrets.token_hex(8), step_count=0)
        session = self._session = EnvSession(self._served.make_env, self._problem, self._env_host)
        async with self._ending_on_failure():
            await session.start()
        self._tools = list(session.observation.tools or ())
        seen = _observation(session.observation)
        for text in replay:
            seen = await self.step_async(EspalierAction(text=text))
        return seen

    async def step_async(self, action: EspalierAction, **_: Any) -> EspalierObservation:
        if (session := self._session) is None:
            raise Failure("error", "No episode is under way. Send reset first, on the WebSocket /ws.")
        if action.type == "list_tools":
            functions = map(function_of, self._tools)
            listed = [
                {
                    "name": f["name"],
                    "description": f.get("description", ""),
                    "input_schema": f.get("parameters", {}),
                }
                for f in functions
            ]
            return EspalierObservation(tools=listed, legal_tools=session.observation.legal_tools)
        turn, following = Decision(id=""), None
        async with self._ending_on_failure():
            if action.type == "cut_short":
                await session.cut_short(turn, "turns")
            else:
                call = ToolCall(action.tool_name, action.arguments)
                text = session.observation.prefill
                text += render_tool_call(call) if action.type == "call_tool" else action.text
                record_outcome(turn, outcome := await session.step(Reply(text, *split_thinking(text))))
                following = outcome.observation
        self._state.step_count += 1
        if done := following is None or self._state.step_count >= _MAX_TURNS:
            await self._end()
            async with self._ending_on_failure():
                make_env, arguments = self._served.make_env, (self._problem, [session.replies], Progress())
                if session.replies and (extra := await self._env_host.score_group(make_env, *arguments)):
                    turn.rewards = add_reward(turn.rewards, extra[0])
        reward = None if turn.rewards is None else sum(turn.rewards.values())
        results = {"rewards": turn.rewards, "success": turn.success, "metrics": turn.metrics}
        feedback = turn.notes.get(FEEDBACK, "")
        return _observation(following, done=done, reward=reward, feedback=feedback, **results)

    def reset(self, *arguments: Any, **keywords: Any) -> EspalierObservation:
        return asyncio.run(self.reset_async(*arguments, **keywords))

    def step(self, action: EspalierAction, **_: Any) -> EspalierObservation:
        return asyncio.run(self.step_async(action))

    def close(self) -> None:
        """OpenEnv calls this from a thread, or from the server's loop."""
        if self._loop is not None and not self._loop.is_closed():
            asyncio.run_coroutine_threadsafe(self._end(), self._loop)

    @asynccontextmanager
    async def _ending_on_failure(self) -> AsyncIterator[None]:
        try:
            yield
        except Failure as failure:
            await self._end()
            raise Failure(failure.ending, f"{UNSCORED} {failure}") if failure.unscored else failure from None

    async def _end(self) -> None:
        session, self._session = self._session, None
        if session is not None:
            await session.close()


def env_app(served: ServedEnv, sessions: int) -> FastAPI:
    """Each session has a process of its own, so one that hangs holds up neither the server nor another."""
    env_host = EnvHost(served.timeout, apart=sessions)
    env_host.prepare(served.make_env)
    app: FastAPI = openenv.create_fastapi_app(
        lambda: OpenEnvSession(served, env_host),
        EspalierAction,
        EspalierObservation,
        max_concurrent_envs=sessions,
    )
    app.get("/problems")(lambda: {"rows": served.rows})
    for kind in (Failure, ValueError):
        app.add_exception_handler(kind, lambda _, error: error_response(400, str(error)))
    return app


def _observation(seen: Observation | None, **results: Any) -> EspalierObservation:
    shown = {} if seen is None else {**vars(seen), "messages": seen.chat}
    return EspalierObservation(**shown, **results)
