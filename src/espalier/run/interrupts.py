"""Ctrl-C and SIGTERM end a run at a point where its weights can be saved."""

import logging
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_log = logging.getLogger(__name__)


class Interrupted(KeyboardInterrupt):
    pass


class Interrupts:
    def __init__(self) -> None:
        self._holding = False
        self._pending: str | None = None

    @contextmanager
    def caught(self) -> Iterator[None]:
        is_main = threading.current_thread() is threading.main_thread()
        numbers = (signal.SIGINT, signal.SIGTERM) if is_main else ()
        previous = {number: signal.signal(number, self._handle) for number in numbers}
        try:
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler)

    @contextmanager
    def held(self) -> Iterator[None]:
        """A first signal waits for `check`. A second one does not wait."""
        self._holding = True
        try:
            yield
        finally:
            self._holding = False

    def check(self) -> None:
        if self._pending:
            raise Interrupted(self._pending)

    def _handle(self, number: int, frame: object) -> None:
        was_pending, self._pending = self._pending, signal.Signals(number).name
        if was_pending or not self._holding:
            raise Interrupted(self._pending)
        _log.warning("Stopping once this step is saved. Interrupt again to stop at once.")
