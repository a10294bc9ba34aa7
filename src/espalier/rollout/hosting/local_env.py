"""An environment in this process, with every call timed and every result checked."""

import inspect
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

from espalier.base.calls import Call, loop_set_aside
from espalier.envs.protocol import Env
from espalier.rollout.hosting.checks import checked


class LocalEnv:
    def __init__(self, make_env: Callable[[], Env], timeout: float, number: int = 0) -> None:
        self._timeout, self._number = timeout, number
        self.env = Call("The environment's __init__", timeout, number).run(make_env)

    async def call(self, method: str, *arguments: Any) -> Any:
        name = f"{type(self.env).__name__}.{method}"

        async def check_later(result: Any) -> Any:
            return checked(method, name, await result, arguments)

        def start() -> Any:
            with loop_set_aside() if self.env.blocking else nullcontext():
                result = getattr(self.env, method)(*arguments)
            if inspect.isawaitable(result):
                return check_later(result)
            return checked(method, name, result, arguments)

        return await Call(name, self._timeout, self._number).finish(start)

    def release(self) -> None:
        pass
