"""A live sandbox, the same on every back end: requests to its warden, and a tunnel to one local port."""

import asyncio
import io
import json
import socket
import tarfile
import tempfile
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from espalier.base.threads import in_thread
from espalier.sandbox import warden
from espalier.sandbox.backend import SCRATCH, Backend, RequestFailed, SandboxError, SandboxSpec
from espalier.sandbox.bubblewrap import MB
from espalier.sandbox.bubblewrap_backend import BubblewrapBackend
from espalier.sandbox.docker_backend import DockerBackend
from espalier.sandbox.kubernetes_backend import KubernetesBackend
from espalier.sandbox.waiting import Clock

BACKENDS: dict[str, type[Backend]] = {
    "bubblewrap": BubblewrapBackend,
    "docker": DockerBackend,
    "kubernetes": KubernetesBackend,
}
INNER_PORT = 18471


@dataclass(frozen=True)
class CommandResult:
    ending: str
    """exited, stopped, or the limit that it passed: seconds, output, processes or memory."""
    status: int
    output: str


@dataclass(frozen=True)
class Tunnel:
    """`INNER_PORT` on the sandbox's loopback leads to `port` on ours."""

    port: int
    stop: asyncio.Event
    """Ends the command."""


@asynccontextmanager
async def open_sandbox(spec: SandboxSpec, clock: Clock) -> AsyncIterator["Sandbox"]:
    backend = BACKENDS[spec.settings.backend](spec)
    ours, theirs = socket.socketpair()
    reader, writer = await asyncio.open_connection(sock=ours)
    lost = None
    try:
        try:
            await clock.call(backend.start, theirs)
        except BaseException:
            theirs.close()
            raise
        sandbox = Sandbox(backend, reader, writer)
        await sandbox.begin()
        yield sandbox
    except (ConnectionError, asyncio.IncompleteReadError) as error:
        lost = error
    finally:
        writer.transport.abort()
        await asyncio.shield(in_thread(backend.remove))
    if lost is not None:
        reason = backend.stderr.strip().rpartition("\n")[2] or "it gave no reason"
        raise SandboxError(f"The sandbox ended early: {reason}")


class Sandbox:
    def __init__(self, backend: Backend, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._backend, self._reader, self._writer = backend, reader, writer
        self._settings = backend.spec.settings
        self._connections: dict[int, tuple[asyncio.StreamWriter, asyncio.Task[None]]] = {}
        self.variables: dict[str, str] = {}
        self.folder = "/"
        """With `variables`, what the image starts a command with."""

    async def begin(self) -> None:
        folders = [*SCRATCH, *self._backend.spec.writable]
        self._request("begin", user=self._backend.user, folders=folders, processes=self._settings.processes)
        answer = await self._answer()
        self.variables, self.folder = answer["variables"], answer["folder"]

    async def go_offline(self, clock: Clock) -> None:
        await clock.call(self._backend.go_offline)

    async def run(
        self,
        command: Sequence[str],
        folder: str,
        seconds: float,
        variables: Mapping[str, str] = {},
        *,
        user: str | None = None,
        stdin: str = "/dev/null",
        tunnel: Tunnel | None = None,
    ) -> CommandResult:
        """When it returns, every process that was started in the sandbox has ended."""
        settings, output = self._settings, io.BytesIO()
        limits = {"seconds": seconds, "processes": settings.processes}
        limits |= {"memory": settings.memory_mb * MB, "output": settings.output_mb * MB}
        options = {"variables": dict(variables), "user": user, "stdin": stdin, "limits": limits}
        self._request("run", command=list(command), folder=folder, port=tunnel and INNER_PORT, **options)
        stopper = asyncio.create_task(self._stop_on(tunnel.stop)) if tunnel else None
        try:
            answer = await self._answer(output.write, tunnel)
        finally:
            if stopper is not None:
                stopper.cancel()
            for channel in list(self._connections):
                self._disconnect(channel)
        return CommandResult(answer["ending"], answer["status"], output.getvalue().decode(errors="replace"))

    async def put(self, archive: IO[bytes], folder: str) -> None:
        """Unpacks a tar archive."""
        self._request("put", folder=folder)
        archive.seek(0)
        while block := archive.read(warden.BLOCK):
            self._send(warden.DATA, block)
            await self._writer.drain()
        self._send(warden.DATA)
        await self._answer()

    async def copy(self, files: Mapping[str, Path | str], folder: str) -> None:
        """Each name gets a file or a folder of the host, or a text."""
        with await in_thread(_archive, files) as archive:
            await self.put(archive, folder)

    async def take(
        self, folder: str, names: Sequence[str], into: IO[bytes], limit: int | None = None
    ) -> None:
        """A tar archive of whole folders. With a limit, a compressed one of just those paths."""
        self._request("take", folder=folder, names=list(names), whole=limit is None, limit=limit or 2**40)
        await self._answer(into.write)

    async def remember(self, folder: str, largest: int, limit: int) -> None:
        """The warden keeps the text files of at most `largest` bytes, out of reach of other processes."""
        self._request("remember", folder=folder, largest=largest, limit=limit)
        await self._answer()

    async def recall(self, names: Sequence[str], limit: int) -> dict[str, str]:
        """Those of the files that were kept, as they were then."""
        self._request("recall", names=list(names), limit=limit)
        return dict((await self._answer())["texts"])

    async def survey(self, folder: str) -> tuple[dict[str, int], list[str]]:
        """When each path in a folder last changed, and where git histories lie."""
        self._request("survey", folder=folder)
        answer = await self._answer()
        return answer["stamps"], answer["histories"]

    async def remove(self, *paths: str) -> None:
        self._request("remove", paths=paths)
        await self._answer()

    async def read(self, path: str) -> str | None:
        """The start of a file, if there is one."""
        self._request("read", path=path)
        text: str | None = (await self._answer())["text"]
        return text

    def _request(self, name: str, **arguments: object) -> None:
        self._send(warden.REQUEST, json.dumps([name, arguments]).encode())

    def _send(self, kind: bytes, body: bytes = b"", channel: int = 0) -> None:
        if not self._writer.is_closing():
            self._writer.write(warden.HEADER.pack(kind, channel, len(body)) + body)

    async def _answer(
        self, keep: Callable[[bytes], object] = len, tunnel: Tunnel | None = None
    ) -> dict[str, Any]:
        while True:
            kind, channel, length = warden.HEADER.unpack(await self._reader.readexactly(warden.HEADER.size))
            if length > 256 * MB:
                raise SandboxError("The sandbox answered with something that is not its warden's")
            body = await self._reader.readexactly(length)
            if kind == warden.ANSWER:
                answer: dict[str, Any] = json.loads(body)
                if "error" in answer:
                    raise RequestFailed(f"In the sandbox: {answer['error']}")
                return answer
            if kind == warden.DATA:
                keep(body)
            elif tunnel is not None:
                await self._relay(kind, channel, body, tunnel.port)

    async def _relay(self, kind: bytes, channel: int, body: bytes, port: int) -> None:
        if kind == warden.OPEN:
            reader, writer = await asyncio.open_connection("127.0.0.1", port)
            self._connections[channel] = writer, asyncio.create_task(self._relay_back(channel, reader))
        elif kind == warden.CLOSE:
            self._disconnect(channel)
        elif channel in self._connections and not (writer := self._connections[channel][0]).is_closing():
            writer.write(body)
            with suppress(ConnectionError):
                await writer.drain()

    async def _relay_back(self, channel: int, reader: asyncio.StreamReader) -> None:
        with suppress(ConnectionError):
            while block := await reader.read(warden.BLOCK):
                self._send(warden.SEND, block, channel)
        self._send(warden.CLOSE, channel=channel)

    def _disconnect(self, channel: int) -> None:
        if channel in self._connections:
            writer, task = self._connections.pop(channel)
            task.cancel()
            writer.transport.abort()

    async def _stop_on(self, event: asyncio.Event) -> None:
        await event.wait()
        self._send(warden.STOP)


def _archive(files: Mapping[str, Path | str]) -> IO[bytes]:
    def as_root(member: tarfile.TarInfo) -> tarfile.TarInfo:
        member.uid, member.gid, member.uname, member.gname = 0, 0, "", ""
        return member

    file = tempfile.TemporaryFile()  # noqa: SIM115
    with tarfile.open(fileobj=file, mode="w") as archive:
        for name, content in files.items():
            if isinstance(content, Path):
                archive.add(content.resolve(), name, filter=as_root)
            else:
                member = tarfile.TarInfo(name)
                member.size = len(encoded := content.encode(errors="replace"))
                archive.addfile(member, io.BytesIO(encoded))
    return file
