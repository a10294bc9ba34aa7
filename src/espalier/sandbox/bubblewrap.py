"""Runs a command in bubblewrap: no network, a private folder, and limits."""

import functools
import os
import secrets
import selectors
import shutil
import subprocess
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field

from espalier.base.errors import InputError
from espalier.base.settings import Positive, Settings

_INSTALL = "`sudo apt-get install bubblewrap` (or dnf), or `conda install -c conda-forge bubblewrap`"
SYSTEM = ("/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/etc/ld.so.cache", "/etc/alternatives")
_VARIABLES = {"PATH": "/usr/bin:/bin", "HOME": "/tmp", "LANG": "C.UTF-8", "OMP_NUM_THREADS": "1"}
MB = 2**20


class Limits(Settings):
    """What one sandboxed program may use."""

    seconds: Annotated[float, Field(gt=0)] = 15.0
    """The whole program may run for this many seconds."""
    memory_mb: Annotated[int, Field(ge=64)] = 4096
    """Each process of the program may use this many MB of memory."""
    processes: Annotated[int, Field(ge=2)] = 16
    """The program may have this many processes and threads."""
    output_mb: Positive = 1
    """The program may print this many MB."""
    disk_mb: Positive = 64
    """The program's private folder holds this many MB."""


@dataclass(frozen=True)
class Result:
    ending: Literal["exited", "timeout", "output"]
    status: int
    stdout: bytes
    stderr: bytes


def run(command: Sequence[str], stdin: bytes, limits: Limits, readable: Sequence[str] = ()) -> Result:
    """It sees the system's programs and the `readable` paths, and can write only in /tmp, its own."""
    with tempfile.TemporaryFile() as file:  # a pipe could fill while the command does not read it
        file.write(stdin)
        file.seek(0)
        with (
            Path(f"/proc/self/fd/{file.fileno()}").open("rb") as read_only,
            subprocess.Popen(
                [*_wrapper(limits, readable), *command],
                stdin=read_only,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                env=_VARIABLES,
                start_new_session=True,
            ) as process,
        ):
            try:
                return _watch(process, limits)
            finally:
                process.kill()  # the kernel then ends all that is in its namespace


@functools.cache
def require_sandbox() -> None:
    """Refuses, with the remedy, where programs cannot be isolated."""
    result = run(["true"], b"", Limits())
    if result.status:
        reason = result.stderr.decode(errors="replace").strip().rstrip(".") or "it gave no reason"
        raise InputError(
            f"The sandbox cannot start here: {reason}. It needs bubblewrap 0.7 or newer and the right to "
            "make namespaces. On Ubuntu 24.04, give bwrap an AppArmor profile with `userns`; in a container, "
            "start it with a profile that allows them."
        )


def isolation(*, offline: bool = True) -> list[str]:
    """The start of every command line."""
    if (bwrap := shutil.which("bwrap")) is None:
        raise InputError(
            f"A model's code runs only in a sandbox, and there is none. Install it with {_INSTALL}."
        )
    kinds = ("ipc", "pid", "uts", "cgroup-try", *["net"] * offline)
    return [bwrap, "--new-session", "--cap-drop", "ALL", *(f"--unshare-{kind}" for kind in kinds)]


def bind(outer: str, inner: str, *, writable: bool = False) -> list[str]:
    return [*parents_of(inner), "--bind-try" if writable else "--ro-bind-try", outer, inner]


def parents_of(inner: str) -> list[str]:
    """Left to itself, bubblewrap would make these folders private to the outer user."""
    return [word for parent in Path(inner).parents[-2::-1] for word in ("--dir", str(parent))]


def spare_user() -> int:
    """The kernel does not limit root's processes, so under root each sandbox becomes a user of its own."""
    return 2**30 + secrets.randbelow(2**29)


def _wrapper(limits: Limits, readable: Sequence[str]) -> list[str]:
    arguments = [*isolation(), "--die-with-parent"]
    arguments += ["--perms", "1777", "--size", str(limits.disk_mb * MB), "--tmpfs", "/tmp", "--chdir", "/tmp"]
    arguments += [word for path in (*SYSTEM, *readable) for word in bind(path, path)]
    arguments += ["--dev", "/dev", "--remount-ro", "/dev", "--remount-ro", "/"]
    if os.geteuid() == 0:
        user = spare_user()
        arguments += ["--cap-add", "CAP_SETUID", "--cap-add", "CAP_SETGID", "--", "setpriv", "--clear-groups"]
        arguments += [f"--reuid={user}", f"--regid={user}", "--inh-caps=-all"]
    else:
        arguments += ["--unshare-user"]
    return [
        *arguments,
        "--",
        "prlimit",
        f"--as={limits.memory_mb * MB}",
        f"--nproc={limits.processes}",
        "--core=0",
        "--",
    ]


def _watch(process: subprocess.Popen[bytes], limits: Limits) -> Result:
    assert process.stdout is not None
    assert process.stderr is not None
    deadline = time.monotonic() + limits.seconds
    received = {process.stdout.fileno(): bytearray(), process.stderr.fileno(): bytearray()}
    ending: Literal["exited", "timeout", "output"] = "exited"
    with selectors.DefaultSelector() as selector:
        for descriptor in received:
            selector.register(descriptor, selectors.EVENT_READ)
        while selector.get_map() and ending == "exited":  # bubblewrap holds both pipes to its end
            for key, _ in selector.select(max(0, deadline - time.monotonic())):
                if block := os.read(key.fd, 2**16):
                    received[key.fd] += block
                else:
                    selector.unregister(key.fd)
            if sum(map(len, received.values())) > limits.output_mb * MB:
                ending = "output"
            elif selector.get_map() and time.monotonic() >= deadline:
                ending = "timeout"
    stdout, stderr = map(bytes, received.values())
    return Result(ending, process.wait() if ending == "exited" else -9, stdout, stderr)
