"""What graders have in common: their verdict, their share of the cores, and the columns that they read."""

import os
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from espalier.base.errors import InputError, Unscored
from espalier.data import find_column
from espalier.sandbox.bubblewrap import Limits, Result
from espalier.sandbox.python import run_script

CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else 1


class ForkSafeSemaphore:
    """A semaphore that a forked process finds free, as the threads that held it did not come along."""

    def __init__(self, count: int) -> None:
        def renew() -> None:
            self._semaphore = threading.Semaphore(count)

        renew()
        os.register_at_fork(after_in_child=renew)

    def __enter__(self) -> None:
        self._semaphore.acquire()

    def __exit__(self, *_: object) -> None:
        self._semaphore.release()


_free_core = ForkSafeSemaphore(CORES)
"""With more programs at once than cores, a right one could run out of time."""


@dataclass(frozen=True)
class Grade:
    """A grader's verdict on one response."""

    reward: float | None
    """None if the grader itself failed."""
    reason: str
    answer: str | None = None
    """For maths, what was taken as the answer."""
    found_by: str | None = None
    """How it was found: hashes, boxed, phrase or last_line."""


def run_grader(file: str, job: Mapping[str, Any], limits: Limits, started: bytes) -> Result:
    """In the sandbox. The script first writes `started`, before which no reply is to blame."""
    try:
        with _free_core:
            result = run_script(file, job, limits)
    except OSError as error:
        raise Unscored(f"The sandbox failed: {error}") from None
    if not result.stdout.startswith(started):
        reason = result.stderr.decode(errors="replace").strip()[-200:] or result.ending
        raise Unscored(f"The sandbox failed: {reason}")
    return result


def first_of(values: Mapping[str, Any], names: Sequence[str], default: Any = None) -> Any:
    """The value of the first of these columns that the row has. Without a default, one is required."""
    for name in names:
        if column := find_column(name, values):
            return values[column]
    if default is None:
        others = f" (or {', '.join(names[1:])})" if names[1:] else ""
        raise InputError(
            f"this row has no {names[0]}{others}, or it is null. It has: {', '.join(values) or 'nothing'}. "
            "Add it."
        )
    return default


def text_of(values: Mapping[str, Any], names: Sequence[str]) -> str:
    text = first_of(values, names)
    if not isinstance(text, str) or not text.strip():
        raise InputError(f"the {names[0]} is blank or is not text. Fill it in or remove the row.")
    return text
