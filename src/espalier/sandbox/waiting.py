"""Waits for an engine, a cluster or a registry that cannot serve a sandbox yet, and says so."""

import asyncio
import logging
import math
import random
import re
import time
from collections.abc import Callable
from typing import Any, TypeVar

from espalier.base.progress import duration
from espalier.base.threads import in_thread
from espalier.sandbox.backend import SandboxError

_log = logging.getLogger(__name__)

T = TypeVar("T")

_SECONDS_BETWEEN_LINES = 60
_USUAL_START = _SECONDS_TO_TIDY = 30
_THROTTLED = re.compile(r"(?i)pull QPS exceeded|too ?many ?requests|rate limit|rate exceeded")
_PASSING = re.compile(
    r"(?i)i/o timeout|handshake timeout|Client\.Timeout|deadline exceeded|context canceled|\bEOF\b"
    r"|connection (?:reset|refused)|internal server error|bad gateway|gateway time-?out| unavailable"
)


class NotReady(SandboxError):
    """The same call may work later, and is made again until the sandbox's time to start is over."""

    longest_pause = 2.0

    def __init__(self, message: str, retry_after: float = 0) -> None:
        super().__init__(message)
        self.retry_after = retry_after

    def pause(self, elapsed: float) -> float:
        """Trials that were turned away together do not come back together."""
        seconds = max(self.retry_after, min(self.longest_pause, 0.1 + elapsed / 4))
        return seconds * random.SystemRandom().uniform(1, 1.5)


class Busy(NotReady):
    """Others have the room, so waiting for it is no part of a trial's time."""

    longest_pause = 20.0


def pull_fault(message: str) -> type[SandboxError]:
    """Engines and kubelets pass a registry's answer on as text alone."""
    return Busy if _THROTTLED.search(message) else NotReady if _PASSING.search(message) else SandboxError


class Clock:
    """A trial's time limit, which stands still while the cluster is busy."""

    _waiting: "dict[Clock, float]" = {}  # noqa: RUF012
    _told_at = -math.inf

    def __init__(self, timeout: asyncio.Timeout | None = None) -> None:
        """Without a limit, only what is `Busy` is waited for."""
        self._timeout = timeout
        self.waited = 0.0
        """The seconds for which it stood still."""
        self.hindrance: NotReady | None = None
        """What the present call is waiting for."""

    async def call(self, function: Callable[..., T], *arguments: Any) -> T:
        """In a thread, and again after a pause for as long as it raises `NotReady`."""
        first = time.monotonic()
        try:
            while True:
                start = time.monotonic()
                try:
                    result = await in_thread(function, *arguments)
                except NotReady as error:
                    if self._timeout is None and not isinstance(error, Busy):
                        raise
                    self.hindrance = error
                    await self._wait(error, first, start)
                else:
                    self.hindrance = None
                    return result
        finally:
            self._waiting.pop(self, None)

    async def _wait(self, error: NotReady, first: float, start: float) -> None:
        elapsed, is_busy = time.monotonic() - first, isinstance(error, Busy)
        if is_busy or elapsed > _USUAL_START:
            self._waiting[self] = first
            self._tell(error)
        timeout = self._timeout if is_busy else None
        if timeout and (end := timeout.when()):
            timeout.reschedule(None)
        await asyncio.sleep(error.pause(elapsed))
        stood = (time.monotonic() - start) * is_busy
        self.waited += stood
        if timeout and end:
            timeout.reschedule(end + stood)

    @classmethod
    def _tell(cls, error: NotReady) -> None:
        if (now := time.monotonic()) - cls._told_at >= _SECONDS_BETWEEN_LINES:
            cls._told_at, since = now, list(cls._waiting.values())
            count = "1 sandbox is" if len(since) == 1 else f"{len(since)} sandboxes are"
            _log.warning("%s waiting to start (%s so far). %s", count, duration(now - min(since)), error)


def retrying(function: Callable[[], T]) -> T:
    """For tidying up, which is not worth a long wait."""
    start = time.monotonic()
    while True:
        try:
            return function()
        except NotReady as error:
            if (elapsed := time.monotonic() - start) > _SECONDS_TO_TIDY:
                raise
            time.sleep(error.pause(elapsed))
