"""The one Ray actor: it builds an object, and passes calls on to it."""

import inspect
import logging
import os
import pickle
from collections import deque
from collections.abc import AsyncIterator
from contextlib import suppress
from typing import Any

import ray

from espalier.base.allocator import keeping_memory

Heartbeat = tuple[int, list[str]]
"""The process's id, and its warnings since the last one, which nobody would find in Ray's logs."""


class _Warnings(logging.Handler):
    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self._lines = deque[str](maxlen=100)

    def emit(self, record: logging.LogRecord) -> None:
        self._lines.append(record.getMessage())

    def take(self) -> list[str]:
        return [self._lines.popleft() for _ in range(len(self._lines))]


class Actor:
    def __init__(self, build: bytes, folder: str) -> None:
        """The object is built at the first call, so that a fault in that reaches the caller whole.

        `build` is a pickled reference to a pickle. Ray cannot restart an actor whose arguments are large,
        or hold references or other actors.
        """
        self._build, self._folder, self._object = build, folder, None
        self._memory = keeping_memory()
        self._memory.__enter__()
        logging.basicConfig(format="%(message)s")
        logging.getLogger("espalier").addHandler(warnings := _Warnings())
        self._warnings = warnings

    async def call(self, name: str, *arguments: Any) -> Any:
        result = getattr(self._built(), name)(*arguments)
        return await result if inspect.isawaitable(result) else result

    async def stream(self, name: str, *arguments: Any) -> AsyncIterator[Any]:
        async for item in getattr(self._built(), name)(*arguments):
            yield item

    async def heartbeat(self) -> Heartbeat:
        """Answered only while the object leaves the event loop free, and once it is built."""
        with suppress(Exception):  # the next call meets it too
            self._built()
        return os.getpid(), self._warnings.take()

    @ray.method(concurrency_group="aside")  # type: ignore[untyped-decorator]
    async def heartbeat_aside(self) -> Heartbeat:
        """Answered during a long computation too."""
        return os.getpid(), self._warnings.take()

    def _built(self) -> Any:
        if self._object is None:
            if os.path.isdir(self._folder):  # noqa: PTH112
                os.chdir(self._folder)
            self._object = pickle.loads(ray.get(pickle.loads(self._build)))()
        return self._object


class Reservation:
    """Holds a node's GPUs against other jobs, while the run's own processes share them out."""

    def gpus(self) -> list[str]:
        return [str(number) for number in ray.get_gpu_ids()]
