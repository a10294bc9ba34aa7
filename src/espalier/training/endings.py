"""Ends a run, whatever the cause, and words what its summary and its caller are told."""

import errno
import logging
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from safetensors import SafetensorError

from espalier.base.errors import EspalierError, RunStopped, first_line
from espalier.base.plugins import describe_error
from espalier.model.hardware import is_out_of_memory
from espalier.training.interrupts import Interrupts
from espalier.training.recorder import Recorder

_log = logging.getLogger(__name__)

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def end(recorder: Recorder, save: Callable[[], None], reason: str | None = None) -> None:
    """With a reason, it stopped early."""
    save()
    recorder.log()
    recorder.end("stopped" if reason else "finished", reason, has_failed=False)


@contextmanager
def ending_on_error(recorder: Recorder, save: Callable[[], None], interrupts: Interrupts) -> Iterator[None]:
    """A signal or an error within it ends the run with its last whole step saved, and is explained."""
    with interrupts.caught():
        try:
            yield
        except BaseException as error:
            if (told := end_after(error, recorder, save)) is error:
                raise
            raise told from None if isinstance(error, KeyboardInterrupt) else error


def end_after(error: BaseException, recorder: Recorder, save: Callable[[], None]) -> Exception:
    """Returns what to raise. A part of the ending that fails does not keep the next from being tried."""
    told, unsaved = explained(error), ""
    try:
        save()
    except Exception as failure:
        unsaved = f"Step {recorder.step} could not be saved: {_reason(explained(failure))}"
    try:
        if isinstance(told, OSError):
            recorder.directory.check_in_place()
    except RunStopped as cause:
        told = cause
    if unsaved and _reason(told) not in unsaved:
        _log.warning("%s", unsaved)
    try:
        recorder.end("stopped" if isinstance(told, RunStopped) else "failed", _reason(told), has_failed=True)
        recorder.log()
    except Exception as failure:
        _log.warning("The run's ending could not be written: %s", failure)
    return told


def explained(error: BaseException) -> Exception:
    """The error to raise in its place. One that we cannot explain stays, with its traceback."""
    if isinstance(error, KeyboardInterrupt):
        return RunStopped(f"Interrupted by {str(error) or 'SIGINT'}. Go on with --resume.")
    if not isinstance(error, Exception):  # `sys.exit(0)` in a loss must not look like success
        return EspalierError(f"The run was ended by {describe_error(error)}.")
    if isinstance(error, OSError | SafetensorError) and any(os.strerror(n) in str(error) for n in _NO_ROOM):
        return EspalierError(
            f"A file could not be written ({error}). If the disk is full, make room and use --resume."
        )
    if is_out_of_memory(error):
        return EspalierError(
            f"Out of memory ({first_line(error) or type(error).__name__}). Lower rollout.max_tokens, "
            "rollout.concurrency or run.memory_gb, and go on with --resume."
        )
    return error


def _reason(error: Exception) -> str:
    return str(error) if isinstance(error, EspalierError) else describe_error(error)
