"""An agent that a user already has: a function that calls a chat API, and returns a reward."""

import asyncio
import functools
import gc
import inspect
import os
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace
from typing import Annotated, Any

from pydantic import Field

from espalier.base.calls import Failure, timed_by_caller
from espalier.base.errors import InputError
from espalier.base.keys import identity
from espalier.base.locations import PluginName
from espalier.base.memory import free_bytes
from espalier.base.plugins import load_object
from espalier.base.settings import OPERATIONAL
from espalier.data.problem_text import problem_text
from espalier.data.table import find_column
from espalier.envs.protocol import Env, EnvSettings, Observation, Outcome, Problem, Reply

_SHOWN = 200
_PROCESSES, _BYTES_EACH = 32, 64 * 10**6
"""A worker with a client takes 20 to 35 MB, and frameworks take more."""

_loops: list[asyncio.AbstractEventLoop] = []


@dataclass(frozen=True)
class LLM:
    """The way to the model, for one episode of an agent function."""

    base_url: str
    """For OpenAI's clients and Anthropic's alike. It works only during this episode."""
    seed: int = 0
    """For the function's own randomness. All episodes of a group, and their forks, get the same one."""
    api_key: str = "espalier"
    model: str = "policy"
    untrained_url: str | None = None

    @property
    def untrained(self) -> "LLM":
        """The same model, for calls that are recorded but not trained on."""
        return replace(self, base_url=self.untrained_url or self.base_url)


class _Row(dict[str, Any]):
    """Columns are stored in lower case, and a function spells them as its file does."""

    def __missing__(self, name: object) -> Any:
        if name not in self:
            raise KeyError(name)
        return self[find_column(str(name), [*self]) or ""]

    def __contains__(self, name: object) -> bool:
        return isinstance(name, str) and find_column(name, [*self]) is not None

    def get(self, name: str, default: Any = None, /) -> Any:
        return self[name] if name in self else default  # noqa: SIM401


class AgentFunctionSettings(EnvSettings):
    function: PluginName
    """This names your agent, as `file.py:name` or `package.module:name`.

    The function takes `(row, llm)` and returns a reward.
    """
    processes: Annotated[int | None, Field(ge=1, le=1024), OPERATIONAL] = None
    """At most this many episodes run at once, each in a process of its own.

    The default is 32, or fewer if memory is short.
    """


class AgentFunction(Env):
    """Your own agent: a function that calls the model through any OpenAI or Anthropic client."""

    Settings = AgentFunctionSettings
    settings: AgentFunctionSettings
    blocking = True  # async ones too, as frameworks keep their client in a global, which episodes would share

    def __init__(self, settings: AgentFunctionSettings) -> None:
        super().__init__(settings)
        _load(settings.function)  # before the workers are forked, so that they need not import it

    def check(self, *, training: bool) -> list[str]:
        _load.cache_clear()  # a second run in one process sees an edited file
        _load(self.settings.function)
        return []

    def count_processes(self) -> int:
        """Unasked, they get a quarter of the free memory at most."""
        return self.settings.processes or max(1, min(_PROCESSES, free_bytes() // 4 // _BYTES_EACH))

    def reset(self, problem: Problem) -> Observation:
        """Only the function knows what the model will see, so rows are told apart by their question."""
        self._row = _Row(problem.content)
        text = problem_text(self._row) or f"The row {problem.id}"
        return Observation(text if len(text) <= _SHOWN else f"{text[:_SHOWN]}... ({identity(text)})")

    def step(self, reply: Reply) -> Outcome:
        raise InputError("An agent function takes its own turns. Use train, eval or select.")

    def run(self, llm: LLM) -> Outcome:
        """One whole episode, in a process that runs no other at the time."""
        timed_by_caller()
        gc.collect()  # the last episode's clients, of about a megabyte each, would pile up in every worker
        _bypass_proxies()
        loop = _event_loop()
        result = _load(self.settings.function)(self._row, llm)
        if inspect.isawaitable(result):
            result = _finish(result, loop)
        if isinstance(result, Outcome):
            return replace(result, observation=None)
        if isinstance(result, str) or not hasattr(result, "__float__"):
            returned = f"The agent function returned {repr(result)[:80]}"
            raise Failure("error", f"{returned}, but must return a number or an espalier.Outcome")
        return Outcome(result)


@functools.cache
def _load(name: str) -> Callable[..., Any]:
    function: Callable[..., Any] = load_object(name, "env.function")
    try:
        inspect.signature(function).bind("row", "llm")
    except (TypeError, ValueError):
        raise InputError(
            f"env.function={name} cannot be called with a row and an llm. Write `def agent(row, llm):`."
        ) from None
    return function


def _bypass_proxies() -> None:
    """Clients would send even a request for loopback to the machine's HTTP proxy."""
    hosts = os.environ.get("no_proxy") or os.environ.get("NO_PROXY") or ""
    if hosts != "*" and "127.0.0.1" not in hosts.split(","):
        os.environ.update(dict.fromkeys(("no_proxy", "NO_PROXY"), f"{hosts},127.0.0.1".lstrip(",")))


def _event_loop() -> asyncio.AbstractEventLoop:
    """One for all of a worker's episodes, so that the clients which a library keeps stay usable."""
    if not _loops or _loops[0].is_closed():
        _loops[:] = [asyncio.new_event_loop()]
    asyncio.set_event_loop(_loops[0])
    return _loops[0]


def _finish(work: Awaitable[Any], loop: asyncio.AbstractEventLoop) -> Any:
    try:
        return loop.run_until_complete(work)
    except Exception:
        for task in (left := asyncio.all_tasks(loop)):  # they would go on in the next episode
            task.cancel()
        if left:
            loop.run_until_complete(asyncio.wait(left, timeout=1))
        raise
