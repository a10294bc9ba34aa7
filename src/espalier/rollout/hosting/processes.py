"""Processes that run users' environments and rewards, so that a call which nothing stops costs one of them.

A fork server is forked once, before any model is loaded if that can be, and forks a worker whenever asked.
So a worker has the user's functions without pickling them, and holds no stale copy of the weights.
"""

import asyncio
import contextvars
import gc
import io
import itertools
import os
import pickle
import signal
import socket
import struct
import sys
import weakref
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

from espalier.base import watchdog
from espalier.base.calls import Call, Failure, become_worker
from espalier.envs.protocol import Env
from espalier.rollout.hosting.local_env import LocalEnv

_HEADER = struct.Struct("QQ")
_RELEASE = "release"


class WorkerLost(Failure):
    """Another episode's call took the worker down."""


class _Channel(asyncio.Protocol):
    """Messages over a socket. It needs no task, so cancelling all tasks leaves it open."""

    def __init__(self, on_message: Callable[[int, bytes], None], on_close: Callable[[], None]) -> None:
        self._on_message, self._on_close, self._buffer = on_message, on_close, bytearray()

    def connection_made(self, transport: Any) -> None:
        self.transport = transport

    def send(self, number: int, body: bytes) -> None:
        if not self.transport.is_closing():
            self.transport.write(_HEADER.pack(number, len(body)) + body)

    def data_received(self, data: bytes) -> None:
        self._buffer += data
        while len(self._buffer) >= _HEADER.size:
            number, length = _HEADER.unpack_from(self._buffer)
            if len(self._buffer) < (end := _HEADER.size + length):
                return
            body = bytes(self._buffer[_HEADER.size : end])
            del self._buffer[:end]
            self._on_message(number, body)

    def connection_lost(self, error: Exception | None) -> None:
        self._on_close()


class ForkServer:
    def __init__(self, make_env: Callable[[], Env], timeout: float) -> None:
        self.timeout, self.watchdog = timeout, watchdog.watchdog()
        self._control, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        files, parent = _open_files(), os.getpid()
        _flush(files)
        with theirs:
            if not (pid := os.fork()):
                self._control.close()
                contextvars.Context().run(self._fork_workers, theirs, parent, make_env, files)
        with suppress(OSError):
            os.setpgid(pid, pid)
        self.close = weakref.finalize(self, _end_group, pid, parent, self._control)

    def fork(self, slot: int) -> socket.socket:
        ours, theirs = socket.socketpair()
        with theirs:
            socket.send_fds(self._control, [b"%d" % slot], [theirs.fileno()])
        return ours

    def _fork_workers(
        self, control: socket.socket, parent: int, make_env: Callable[[], Env], files: list[Any]
    ) -> NoReturn:
        try:
            _detach()
            control.settimeout(0.05)
            while os.getppid() == parent:
                with suppress(TimeoutError):
                    slot, (descriptor,), _, _ = socket.recv_fds(control, 16, 1)
                    with socket.socket(fileno=descriptor) as link:
                        if not os.fork():
                            try:
                                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                                link.set_inheritable(False)
                                become_worker(self.watchdog.slot(int(slot)))
                                asyncio.new_event_loop().run_until_complete(
                                    _serve(link, make_env, self.timeout, files)
                                )
                            finally:
                                os._exit(0)
        finally:
            with suppress(OSError):
                os.killpg(os.getpid(), signal.SIGKILL)
            os._exit(1)


class Worker:
    """It holds any number of environments, and runs their calls as one process would."""

    def __init__(self, fork_server: ForkServer) -> None:
        self._fork_server, self.loop = fork_server, asyncio.get_running_loop()
        self._answers: dict[int, asyncio.Future[bytes | None]] = {}
        self._requests, self._channel = itertools.count(), _Channel(self._answered, self._lost)
        self._number = fork_server.watchdog.free.pop()
        self._slot = fork_server.watchdog.slot(self._number)
        self._slot[watchdog.PID] = self._slot[watchdog.OVERDUE] = 0
        self._culprit, self._was_overdue = 0, False
        self.is_alive, self.envs = True, 0

    async def start(self) -> None:
        try:
            link = self._fork_server.fork(self._number)
            await self.loop.create_unix_connection(lambda: self._channel, sock=link)
        except OSError as error:
            self._lost()
            raise Failure("error", f"No worker process could be started: {error}", unscored=True) from None

    async def call(self, env: int, name: str, method: str, arguments: tuple[Any, ...]) -> Any:
        body = None
        if self.is_alive:
            request = Call(f"Sending the arguments of {name}", self._fork_server.timeout).run(
                pickle.dumps, (env, method, arguments)
            )
            self._answers[number := next(self._requests)] = answer = self.loop.create_future()
            self._channel.send(number, request)
            body = await answer
        if body is None and self._culprit != env:
            raise WorkerLost("error", f"The worker process of {name} was lost", True)
        if body is None:
            ended = Failure("error", f"{name} ended its worker process")
            raise Call(name, self._fork_server.timeout).overdue() if self._was_overdue else ended
        result = Call(f"Reading the result of {name}", self._fork_server.timeout).run(pickle.loads, body)
        if isinstance(result, Failure):
            raise result
        return result

    def interrupt(self) -> None:
        """Makes the call that it runs overdue."""
        if self.is_alive:
            self._slot[watchdog.SECONDS] = 0

    def release(self, env: int) -> None:
        self.envs -= 1
        if self.is_alive:
            self._channel.send(0, pickle.dumps((env, _RELEASE, ())))

    def kill(self) -> None:
        if self.is_alive and (pid := int(self._slot[watchdog.PID])):
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        if hasattr(self._channel, "transport") and not self.loop.is_closed():
            self._channel.transport.abort()
        self._lost()

    def _answered(self, number: int, body: bytes | None) -> None:
        if not (answer := self._answers.pop(number)).done() and not self.loop.is_closed():
            answer.set_result(body)

    def _lost(self) -> None:
        if self.is_alive:
            slot, self.is_alive = self._slot, False
            self._culprit = int(slot[watchdog.OWNER]) if slot[watchdog.CALL] else 0
            self._was_overdue, slot[watchdog.CALL] = slot[watchdog.CALL] == slot[watchdog.OVERDUE], 0
            self._fork_server.watchdog.free.insert(0, self._number)
        for number in list(self._answers):
            self._answered(number, None)


async def _serve(link: socket.socket, make_env: Callable[[], Env], timeout: float, files: list[Any]) -> None:
    envs: dict[int, LocalEnv] = {}
    tasks, closed = set[asyncio.Task[None]](), asyncio.Event()

    async def answer(number: int, request: bytes) -> None:
        method = ""
        try:
            env, method, arguments = Call("Reading a call's arguments", timeout).run(pickle.loads, request)
            if method == _RELEASE:
                envs.pop(env, None)
                return
            if env not in envs:
                envs[env] = LocalEnv(make_env, timeout, env)
            result = await envs[env].call(method, *arguments)
            try:
                body = Call(f"Sending the result of {method}", timeout, env).run(pickle.dumps, result)
            except Failure:
                if method != "snapshot":
                    raise
                body = pickle.dumps(None)  # so forks replay
        except Failure as failure:
            body = pickle.dumps(failure)
        _flush(files)
        channel.send(number, body)

    def on_message(number: int, request: bytes) -> None:
        tasks.add(task := asyncio.create_task(answer(number, request)))
        task.add_done_callback(tasks.discard)

    channel = _Channel(on_message, closed.set)
    await asyncio.get_running_loop().create_unix_connection(lambda: channel, sock=link)
    await closed.wait()


def _detach() -> None:
    """From the parent's terminal, signals, threads and servers. The parent decides when its workers end."""
    os.setpgid(0, 0)
    _leave_servers()
    signal.set_wakeup_fd(-1)
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda *_: None)  # programs that a worker starts would inherit SIG_IGN
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    signal.signal(signal.SIGTTOU, signal.SIG_IGN)
    sys.stdout, sys.stderr = (getattr(file, "rich_proxied_file", file) for file in (sys.stdout, sys.stderr))
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(1)  # a pool of threads does not survive a fork
    gc.freeze()  # a collection would copy every page


def _leave_servers() -> None:
    """A copy of a server's connection would keep it open once closed, and its client would wait for ever."""
    ports, listening, timeout = dict[int, int](), set[int](), socket.getdefaulttimeout()
    socket.setdefaulttimeout(None)  # or a look at a socket would make it non-blocking, for the parent too
    for number in (int(path.name) for path in Path("/dev/fd").iterdir()):
        with suppress(OSError):
            one = socket.socket(fileno=number)
            try:
                if one.family in (socket.AF_INET, socket.AF_INET6):
                    ports[number] = one.getsockname()[1]
                    if one.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN):
                        listening.add(ports[number])
            finally:
                one.detach()
    socket.setdefaulttimeout(timeout)
    with Path(os.devnull).open() as nothing:  # the numbers stay taken, as objects still hold them
        for number in (number for number, port in ports.items() if port in listening):
            os.dup2(nothing.fileno(), number, inheritable=False)


def _end_group(pid: int, parent: int, control: socket.socket) -> None:
    if os.getpid() == parent:
        control.close()
        with suppress(OSError):
            os.killpg(pid, signal.SIGKILL)
        with suppress(OSError):
            os.waitpid(pid, 0)


def _open_files() -> list[Any]:
    """A log that a reward's module keeps open must not lose its last lines when the worker is ended."""
    return [sys.stdout, sys.stderr, *(one for one in gc.get_objects() if type(one) is io.TextIOWrapper)]


def _flush(files: list[Any]) -> None:
    for file in files:
        with suppress(Exception):
            file.flush()
