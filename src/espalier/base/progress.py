"""Progress on stderr: a bar on a terminal, and a line now and then anywhere else."""

import logging
import math
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

_log = logging.getLogger(__name__)

_SECONDS_BETWEEN_LINES = 10


def duration(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    return (
        f"{minutes // 60}:{minutes % 60:02d}:{seconds:02d}" if minutes >= 60 else f"{minutes}:{seconds:02d}"
    )


@contextmanager
def progress(label: str, total: int, unit: str = "problems") -> Iterator[Callable[[], None]]:
    """Yields a function to call for each item that is done."""
    if sys.stderr.isatty() and _log.isEnabledFor(logging.INFO):
        from rich.console import Console
        from rich.progress import Progress

        bar = Progress(console=Console(stderr=True), transient=True, redirect_stdout=False)
        task = bar.add_task(f"{label}: {total} {unit}", total=total)
        try:
            with suppress(OSError):  # the terminal may go at any moment
                bar.start()
            yield lambda: bar.advance(task)
        finally:
            with suppress(OSError):
                bar.stop()
        return
    start = last = time.monotonic()
    done, expected = 0, math.inf

    def advance() -> None:
        """Items that run side by side finish late, so an estimate is told only once it has settled."""
        nonlocal done, last, expected
        done += 1
        if done < total and (now := time.monotonic()) - last > _SECONDS_BETWEEN_LINES:
            before, expected, last = expected, (now - start) * total / done, now
            left = expected - (now - start)
            is_settled = abs(expected - before) < left / 10
            _log.info("%s: %d of %d %s%s", label, done, total, unit, f", {duration(left)} left" * is_settled)

    yield advance
