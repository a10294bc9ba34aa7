"""The folder through which weights reach the samplers. It goes with its run, however that ends."""

import fcntl
import shutil
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from espalier.base.files import writing

_PREFIX, _MARK = ".espalier-", "in-use"
_STALE_SECONDS = 600
_REMOVER = """
until timeout 60 cat; do [ $? = 124 ] || exit; touch -c "$1/$2"; done
for _ in 1 2 3 4 5; do rm -rf "$1"; sleep 2; done
"""
"""Its input ends when the run's process does. Workers outlive that by a moment, and may still write."""


@contextmanager
def scratch_folder(parent: str | None) -> Iterator[Path]:
    """A process of its own removes it after a kill. If that is killed too, a later run does."""
    with writing(parent or tempfile.gettempdir(), "Set cluster.scratch to a folder."):
        folder = Path(tempfile.mkdtemp(prefix=_PREFIX, dir=parent)).absolute()
    with ExitStack() as stack:
        stack.callback(_remove_abandoned, folder.parent)  # some were too fresh at the start
        stack.callback(shutil.rmtree, folder, ignore_errors=True)
        mark = stack.enter_context((folder / _MARK).open("w"))
        with suppress(OSError):  # some shared file systems have no locks
            fcntl.flock(mark, fcntl.LOCK_EX)
            print(socket.gethostname(), end="", file=mark, flush=True)
        remover = subprocess.Popen(
            ["/bin/sh", "-c", _REMOVER, "remover", folder, _MARK],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        stack.enter_context(remover)
        stack.callback(remover.kill)
        _remove_abandoned(folder.parent)
        yield folder


def _remove_abandoned(parent: Path) -> None:
    """A lock may hold on its own machine only, so another's folder must also have been left untouched."""
    for path in parent.glob(f"{_PREFIX}*/{_MARK}"):
        with suppress(OSError, ValueError):
            with path.open("r+") as mark:
                fcntl.flock(mark, fcntl.LOCK_EX | fcntl.LOCK_NB)
                is_local = mark.read() == socket.gethostname()
            if is_local or time.time() - path.stat().st_mtime > _STALE_SECONDS:
                shutil.rmtree(path.parent, ignore_errors=True)
