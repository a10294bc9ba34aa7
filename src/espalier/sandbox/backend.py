"""What a back end does: it starts the warden in a fresh sandbox, and hands over its input and output."""

import secrets
import select
import socket
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from espalier.base.errors import EspalierError
from espalier.sandbox import warden
from espalier.sandbox.settings import Mount, SandboxSettings

KEPT_RIGHTS = ("CHOWN", "DAC_OVERRIDE", "FOWNER", "KILL", "SETGID", "SETUID")
LABEL = "espalier-trial"
SCRATCH = ("/tests", "/logs", "/solution", "/harness")
"""Empty folders that any user can write in."""
_SECONDS_BETWEEN_PINGS = 10


class SandboxError(EspalierError):
    """The sandbox failed, which says nothing of the agent in it."""


class RequestFailed(SandboxError):
    """The sandbox is alive, and what is in it kept the warden from doing as it was told."""


@dataclass(frozen=True)
class SandboxSpec:
    settings: SandboxSettings
    image: str | None = None
    """For a container."""
    root: Path | None = None
    """For bubblewrap, an unpacked image or part of one. The host's system folders make up the rest."""
    writable: Sequence[str] = ()
    """For bubblewrap, the folders that start empty and can be written in."""
    variables: Mapping[str, str] = field(default_factory=dict)
    cpus: float | None = None
    is_online: bool = False
    """For a build. A trial then calls `go_offline`."""

    @property
    def mounts(self) -> Sequence[Mount]:
        return self.settings.mounts

    @property
    def command(self) -> list[str]:
        return [self.settings.python, "-I", "-S", "-c", Path(warden.__file__).read_text(encoding="utf-8")]


class Backend(ABC):
    """One sandbox. It ends by itself when its line closes, and so also when this process is killed."""

    user: int | None = None
    """The user that the warden is to become."""

    def __init__(self, spec: SandboxSpec) -> None:
        self.spec = spec
        self.stderr = ""
        """What the sandbox wrote to its standard error."""

    @abstractmethod
    def start(self, line: socket.socket) -> None:
        """Joins `line` to the warden, and closes it when the warden ends. `NotReady` asks to try again."""

    @abstractmethod
    def remove(self) -> None:
        """Whatever `start` got as far as making."""

    def go_offline(self) -> None:
        if self.spec.is_online:
            raise SandboxError(f"A {self.spec.settings.backend} sandbox cannot be taken off the network")

    @classmethod
    @abstractmethod
    def check(cls, settings: SandboxSettings) -> None:
        """Raises `InputError` if no sandbox can be made."""

    @classmethod
    def clean(cls, settings: SandboxSettings, everything: bool) -> int:
        """Removes what is left of ended sandboxes, or of all, and counts them."""
        return 0


def new_name() -> str:
    return f"espalier-{secrets.token_hex(8)}"


def join(
    line: socket.socket,
    send: Callable[[bytes], object],
    receive: Callable[[], bytes],
    hang_up: Callable[[], object],
) -> None:
    """Copies both ways between a line and a remote stream, whose clients block, until either ends."""

    def inward() -> None:
        with suppress(Exception):
            for frame in _frames(line):
                send(frame)
        with suppress(Exception):
            hang_up()

    def outward() -> None:
        with line:
            with suppress(Exception):
                while block := receive():
                    line.sendall(block)
            with suppress(OSError):
                line.shutdown(socket.SHUT_RDWR)

    for work in (inward, outward):
        threading.Thread(target=work, daemon=True).start()


def _frames(line: socket.socket) -> Iterator[bytes]:
    """With pings between them, or load balancers and kubelets would cut a quiet stream.

    A ping is data, because Kubernetes does not count a WebSocket's own pings as use.
    """
    held, header, poll = bytearray(), warden.HEADER, select.poll()
    poll.register(line, select.POLLIN)
    while True:
        while not poll.poll(1000 * _SECONDS_BETWEEN_PINGS):
            yield header.pack(warden.PING, 0, 0)
        if not (block := line.recv(warden.BLOCK)):
            return
        held += block
        while len(held) >= header.size and len(held) >= (end := header.size + header.unpack_from(held)[2]):
            yield bytes(held[:end])
            del held[:end]
