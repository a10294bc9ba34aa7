"""Process 1 of a sandbox. It takes requests on its standard input, and the sandbox ends when that closes.

It is sent as text to the sandbox's own Python, so it keeps to the standard library of Python 3.7.
Nothing inside can signal process 1, and `_shield` keeps the others from its memory and its pipes.
"""

from __future__ import annotations

import ctypes
import gzip  # noqa: F401 (tarfile would import it late, when the agent may have changed it)
import json
import os
import pwd
import resource
import select
import shutil
import signal
import socket
import stat
import struct
import subprocess
import sys
import tarfile
import time
import zlib
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, Callable, Iterator

HEADER = struct.Struct(">cII")
"""The kind of a frame, the connection that it is about, and the length of what follows."""
REQUEST, ANSWER, DATA, STOP, OPEN, SEND, CLOSE = b"Q", b"A", b"D", b"X", b"O", b"S", b"C"
PING = b"P"
"""It keeps a quiet connection open, and is passed over."""
BLOCK = 2**16
SPARE_PROCESSES = 16
"""The kernel's limit is this far past ours, so that passing ours is seen."""

_PR_SET_DUMPABLE = 4
_MOST_CONNECTIONS = 64
_TICK = 0.1
_remembered: dict[str, bytes] = {}


def _send(kind: bytes, body: bytes = b"", channel: int = 0) -> None:
    sys.stdout.buffer.write(HEADER.pack(kind, channel, len(body)) + body)
    sys.stdout.buffer.flush()


def _exactly(count: int) -> bytes:
    found = b""
    while len(found) < count:
        block = os.read(0, count - len(found))
        if not block:
            os._exit(0)
        found += block
    return found


def _receive() -> tuple[bytes, int, bytes]:
    kind, channel, length = HEADER.unpack(_exactly(HEADER.size))
    return kind, channel, _exactly(length)


class _Transfer:
    """A file whose content travels in frames. An empty frame ends it."""

    def __init__(self, limit: float = float("inf")) -> None:
        self._room, self._has_ended = limit, False

    def read(self, size: int) -> bytes:
        while not self._has_ended:
            kind, _, body = _receive()
            if kind == DATA:
                self._has_ended = not body
                return body
        return b""

    def write(self, block: bytes) -> None:
        self._room -= len(block)
        if self._room < 0:
            raise OverflowError("the files are too large")
        _send(DATA, block)


def _shield() -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # process 1 gets only the signals that it handles
    if ctypes.CDLL(None).prctl(_PR_SET_DUMPABLE, 0, 0, 0, 0):
        raise OSError("the warden cannot be shielded")


def begin(user: int | None, folders: list[str], processes: int) -> dict[str, Any]:
    """With `user`, the whole sandbox becomes that user, who then owns the folders."""
    if user is not None:
        if os.getuid() != user:
            for folder in folders:
                os.chown(folder, user, user)
            _become(user, user)
        resource.setrlimit(resource.RLIMIT_NPROC, (processes + SPARE_PROCESSES,) * 2)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    _shield()
    return {"variables": dict(os.environ), "folder": str(Path.cwd())}


def put(folder: str) -> dict[str, Any]:
    Path(folder).mkdir(parents=True, exist_ok=True)
    with tarfile.open(fileobj=_Transfer(), mode="r|*", bufsize=BLOCK) as archive:  # type: ignore[call-overload]
        archive.extraction_filter = lambda member, _: member  # all that it can harm is the sandbox
        archive.extractall(folder, (member for member in archive if member.name != "."))
    return {}


def take(folder: str, names: list[str], whole: bool, limit: int) -> dict[str, Any]:
    """With `whole`, a folder comes with all that is in it. Without, the archive is compressed."""
    with tarfile.open(fileobj=_Transfer(limit), mode="w|" if whole else "w|gz", bufsize=BLOCK) as archive:  # type: ignore[call-overload]
        for name in names:
            archive.add(Path(folder, name), name, recursive=whole)
    return {}


def remember(folder: str, largest: int, limit: int) -> dict[str, Any]:
    """Keeps as many small text files as fit the limit, from outside hidden folders and packages."""
    for parent, folders, files in os.walk(folder):
        folders[:] = sorted(name for name in folders if not name.startswith((".", "node_modules")))
        for path in (Path(parent, name) for name in files):
            with suppress(OSError):
                status = path.lstat()
                is_small = stat.S_ISREG(status.st_mode) and status.st_size <= min(largest, limit)
                content = path.read_bytes() if is_small else b"\0"
                if b"\0" not in content:
                    limit -= len(content) + 256
                    _remembered[str(path.relative_to(folder))] = zlib.compress(content, 1)
    return {}


def recall(names: list[str], limit: int) -> dict[str, Any]:
    """The earlier texts of these files, up to the limit. All are then forgotten."""
    texts = {}
    for name in names:
        if name in _remembered and limit > 0:
            texts[name] = zlib.decompress(_remembered[name]).decode(errors="replace")
            limit -= len(texts[name])
    _remembered.clear()
    return {"texts": texts}


def survey(folder: str) -> dict[str, Any]:
    """When each path last changed. Histories are listed apart, and not entered."""
    stamps, histories = {}, []
    for parent, folders, files in os.walk(folder):
        for name in folders + files:
            path = Path(parent, name)
            if name == ".git":
                histories.append(str(path.relative_to(folder)))
            else:
                with suppress(OSError):
                    stamps[str(path.relative_to(folder))] = path.lstat().st_ctime_ns
        folders[:] = [name for name in folders if name != ".git"]
    return {"stamps": stamps, "histories": histories}


def remove(paths: list[str]) -> dict[str, Any]:
    """A mounted folder is left empty."""
    for path in map(Path, paths):
        if path.is_dir() and not path.is_symlink():
            _unlock(path)
            shutil.rmtree(path, ignore_errors=True)
            if path.exists() and any(path.iterdir()):
                raise OSError(f"{path} cannot be emptied")
        elif os.path.lexists(path):
            path.unlink()
    return {}


def read(path: str) -> dict[str, Any]:
    if not Path(path).is_file():
        return {"text": None}
    with Path(path).open("rb") as file:
        return {"text": file.read(BLOCK).decode("utf-8-sig", "replace")}


def run(
    command: list[str],
    folder: str,
    variables: dict[str, str],
    user: str | None,
    stdin: str,
    port: int | None,
    limits: dict[str, float],
) -> dict[str, Any]:
    """However it ends, no other process is left. With `port`, connections to it are relayed outside."""
    Path(folder).mkdir(parents=True, exist_ok=True)
    relay = _Relay(port)
    try:
        with Path(stdin).open("rb") as source:
            child = subprocess.Popen(
                command,
                cwd=folder,
                env={**os.environ, **variables},
                stdin=source,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                preexec_fn=_switch_to(user),
                start_new_session=True,
            )
        assert child.stdout is not None
        with child.stdout as output:
            ending, status = _watch(child.pid, output.fileno(), relay, limits)
            _end_all()
            for block in iter(partial(os.read, output.fileno(), BLOCK), b""):
                _send(DATA, block)
        child.returncode = status
    finally:
        _end_all()
        relay.close()
    return {"ending": ending, "status": status}


def _watch(child: int, output: int, relay: _Relay, limits: dict[str, float]) -> tuple[str, int]:
    start = checked = time.monotonic()
    written, sources = 0, [0, output]
    while True:
        pause = _TICK if output in sources else 0.002  # its output closes just before it exits
        for ready in select.select(sources + relay.sockets(), [], [], pause)[0]:
            if ready == 0:
                kind, channel, body = _receive()
                if kind == STOP:
                    return "stopped", -9
                relay.inward(kind, channel, body)
            elif ready == output:
                block = os.read(output, BLOCK)
                written += len(block)
                _send(DATA, block) if block else sources.remove(output)
            else:
                relay.outward(ready)
        for pid, status in _reaped():
            if pid == child:
                return "exited", os.WEXITSTATUS(status) if os.WIFEXITED(status) else -os.WTERMSIG(status)
        used = {"output": float(written), "seconds": time.monotonic() - start}
        if time.monotonic() - checked > _TICK:
            checked = time.monotonic()
            used.update(_usage())
        for name, amount in used.items():
            if amount > limits[name]:
                return name, -9


class _Relay:
    def __init__(self, port: int | None) -> None:
        self._connections: dict[int, socket.socket] = {}
        self._count = 0
        self._listener = None
        if port is not None:
            self._listener = socket.socket()
            self._listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            self._listener.bind(("127.0.0.1", port))
            self._listener.listen(_MOST_CONNECTIONS)

    def sockets(self) -> list[int]:
        listening = [self._listener] if self._listener and len(self._connections) < _MOST_CONNECTIONS else []
        return [one.fileno() for one in listening + list(self._connections.values())]

    def outward(self, descriptor: int) -> None:
        if self._listener is not None and descriptor == self._listener.fileno():
            self._count += 1
            self._connections[self._count] = self._listener.accept()[0]
            self._connections[self._count].settimeout(10)
            _send(OPEN, channel=self._count)
            return
        for channel, connection in list(self._connections.items()):
            if connection.fileno() == descriptor and select.select([connection], [], [], 0)[0]:
                block = b""
                with suppress(OSError):
                    block = connection.recv(BLOCK)
                _send(SEND, block, channel) if block else self._drop(channel)

    def inward(self, kind: bytes, channel: int, body: bytes) -> None:
        if channel in self._connections:
            try:
                self._connections[channel].sendall(body) if kind == SEND else self._drop(channel)
            except OSError:
                self._drop(channel)

    def close(self) -> None:
        for channel in list(self._connections):
            self._drop(channel)
        if self._listener is not None:
            self._listener.close()

    def _drop(self, channel: int) -> None:
        self._connections.pop(channel).close()
        _send(CLOSE, channel=channel)


def _usage() -> dict[str, float]:
    threads = pages = 0
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError, IndexError):
            threads += int((process / "stat").read_bytes().rpartition(b")")[2].split()[17])
            _, resident, from_files = (process / "statm").read_bytes().split()[:3]
            pages += int(resident) - int(from_files)
    return {"processes": threads, "memory": pages * resource.getpagesize()}


def _reaped() -> Iterator[tuple[int, int]]:
    with suppress(ChildProcessError):
        yield from iter(partial(os.waitpid, -1, os.WNOHANG), (0, 0))


def _end_all() -> None:
    """Every other process of the sandbox is a descendant of this one."""
    with suppress(ProcessLookupError, ChildProcessError):
        while True:
            os.kill(-1, signal.SIGKILL)
            os.wait()


def _switch_to(user: str | None) -> Callable[[], None] | None:
    if user is None or os.getuid() != 0:
        return None
    if user.isdigit():
        return partial(_become, int(user), int(user))
    return partial(_become, pwd.getpwnam(user).pw_uid, pwd.getpwnam(user).pw_gid)


def _become(user: int, group: int) -> None:
    os.setgroups([])
    os.setgid(group)
    os.setuid(user)


def _unlock(folder: Path) -> None:
    with suppress(OSError):
        folder.chmod(stat.S_IMODE(folder.stat().st_mode) | stat.S_IRWXU)
    for path in folder.iterdir():
        if path.is_dir() and not path.is_symlink():
            _unlock(path)


def main() -> None:
    if os.getpid() != 1:
        sys.exit("The warden ends every process that it can see, so it runs only as process 1 of a sandbox.")
    requests: dict[str, Callable[..., Any]] = {
        f.__name__: f for f in (begin, put, take, remember, recall, survey, remove, read, run)
    }
    while True:
        kind, _, body = _receive()
        if kind == REQUEST:  # any other frame is a ping, or left over from the request before
            name, arguments = json.loads(body)
            try:
                answer = requests[name](**arguments)
            except Exception as error:
                answer = {"error": str(error) or type(error).__name__}
            _send(ANSWER, json.dumps(answer).encode())


if __name__ == "__main__":
    main()
