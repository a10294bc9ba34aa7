"""Blocking calls that the caller may give up on."""

import asyncio
import concurrent.futures
import threading
from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")


def start_thread(function: Callable[..., T], *arguments: Any) -> concurrent.futures.Future[T]:
    """A daemon thread, not a pool's: one that hangs must not keep the process from ending."""
    future: concurrent.futures.Future[T] = concurrent.futures.Future()
    future.set_running_or_notify_cancel()

    def work() -> None:
        try:
            future.set_result(function(*arguments))
        except BaseException as error:
            future.set_exception(error if isinstance(error, Exception) else RuntimeError(repr(error)))

    threading.Thread(target=work, daemon=True).start()
    return future


def in_thread(function: Callable[..., T], *arguments: Any) -> asyncio.Future[T]:
    return asyncio.wrap_future(start_thread(function, *arguments))
