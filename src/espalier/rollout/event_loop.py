"""Runs rollouts to their end from plain code, in a script or in a notebook."""

import asyncio
from collections.abc import Coroutine
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, TypeVar

T = TypeVar("T")


class EventLoop:
    """One loop for a whole run, so that clients which an environment keeps stay usable."""

    def __init__(self) -> None:
        self._loop = asyncio.new_event_loop()

    def run(self, work: Coroutine[Any, Any, T]) -> T:
        task = self._loop.create_task(work)
        if not _is_loop_running():
            return self._finish(task)
        with ThreadPoolExecutor(1) as pool:  # a notebook's own loop has this thread
            try:
                return pool.submit(self._finish, task).result()
            finally:
                self._loop.call_soon_threadsafe(task.cancel)

    def close(self) -> None:
        self.run(_cancel_others())
        self._loop.close()

    def _finish(self, task: asyncio.Task[T]) -> T:
        try:
            return self._loop.run_until_complete(task)
        except BaseException:
            self._loop.set_exception_handler(lambda *_: None)  # the first error says it all
            with suppress(KeyboardInterrupt, RuntimeError):
                self._loop.run_until_complete(_cancel_others())
            raise


async def _cancel_others() -> None:
    """Each gets a moment to close its environment."""
    others = [task for task in asyncio.all_tasks() if task is not asyncio.current_task()]
    for task in others:
        task.cancel()
    if others:
        await asyncio.wait(others, timeout=5)


def _is_loop_running() -> bool:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return False
    return True
