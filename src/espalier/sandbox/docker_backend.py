"""A trial's sandbox as a Docker container with no network. The engine may be on another machine."""

import functools
import os
import socket
import struct
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from espalier.base.errors import InputError, import_extra
from espalier.sandbox import warden
from espalier.sandbox.backend import KEPT_RIGHTS, LABEL, SCRATCH, Backend, SandboxError, join, new_name
from espalier.sandbox.passwords import without_logins
from espalier.sandbox.settings import SandboxSettings
from espalier.sandbox.waiting import Busy, NotReady, pull_fault, retrying

_FRAME = struct.Struct(">BxxxI")
_STDOUT = 1


class DockerBackend(Backend):
    _name: str | None = None
    """Ours, and not the engine's id, as the answer that holds the id may be lost."""

    @classmethod
    def check(cls, settings: SandboxSettings) -> None:
        try:
            with suppress(Busy), _engine(settings) as api:
                api.ping()
        except SandboxError as error:
            raise InputError(f"{error}. Start it, set env.sandbox.docker_host, or use bubblewrap.") from None

    @classmethod
    def clean(cls, settings: SandboxSettings, everything: bool) -> int:
        with _engine(settings) as api:
            found = api.containers(all=True, filters={"label": LABEL})
            found = [one for one in found if everything or one["State"] != "running"]
            for container in found:
                api.remove_container(container["Id"], force=True)
        return len(found)

    def start(self, line: socket.socket) -> None:
        spec, settings = self.spec, self.spec.settings
        self._discard()
        self._name = name = new_name()
        with _engine(settings) as api, ExitStack() as unless_started:
            host = api.create_host_config(
                auto_remove=True,
                init=False,
                network_mode="none",
                cap_drop=["ALL"],
                cap_add=list(KEPT_RIGHTS),
                security_opt=["no-new-privileges"],
                mem_limit=f"{2 * settings.memory_mb}m",  # the warden acts first, so the trial can be graded
                nano_cpus=spec.cpus and int(spec.cpus * 1e9),
                pids_limit=settings.processes + warden.SPARE_PROCESSES,
                tmpfs=dict.fromkeys(SCRATCH, "exec,mode=1777"),
                binds=[f"{m.host_path}:{m.mount_path}:{'ro' if m.read_only else 'rw'}" for m in spec.mounts],
                log_config={"type": "none"},
            )
            # Attached and not detached, so its input closes with the connection.
            container = api.create_container(
                spec.image,
                name=name,
                entrypoint=spec.command,
                stdin_open=True,
                environment=dict(spec.variables),
                labels=[LABEL],
                host_config=host,
                use_config_proxy=False,  # or the client adds the user's proxies, with their passwords
            )["Id"]
            attached = api.attach_socket(container, {"stdin": 1, "stdout": 1, "stderr": 1, "stream": 1})
            unless_started.callback(attached.close)
            api.start(container)
            unless_started.pop_all()
        stream: socket.socket = getattr(attached, "_sock", attached)
        stream.settimeout(None)
        blocks = self._output(attached, stream)
        join(line, stream.sendall, lambda: next(blocks, b""), lambda: stream.shutdown(socket.SHUT_RDWR))

    def remove(self) -> None:
        with suppress(NotReady):
            retrying(self._discard)

    def _discard(self) -> None:
        try:
            if self._name is not None:
                with _engine(self.spec.settings) as api:
                    api.remove_container(self._name, force=True)
        except NotReady:
            raise
        except SandboxError:  # it may be going already
            pass

    def _output(self, attached: Any, stream: socket.socket) -> Iterator[bytes]:
        with closing(attached):
            while True:
                source, length = _FRAME.unpack(_exactly(stream, _FRAME.size))
                block = _exactly(stream, length)
                if source == _STDOUT:
                    yield block
                else:
                    self.stderr = (self.stderr + block.decode(errors="replace"))[-2000:]


def provide_image(settings: SandboxSettings, name: str, context: Path | None, seconds: float) -> None:
    """Builds it from the folder `context`, or else pulls it, unless the engine has it."""
    with _engine(settings) as api:
        from docker.errors import NotFound

        with suppress(NotFound):
            if api.inspect_image(name):  # a list of images would match the name as a pattern
                return
        if context is None:
            steps = api.pull(name, stream=True, decode=True)
        else:
            options = {
                "buildargs": _build_proxies(_address(settings.docker_host).get("base_url")),
                "use_config_proxy": False,
            }
            steps = api.build(
                str(context), tag=name, rm=True, forcerm=True, decode=True, timeout=int(seconds), **options
            )
        for step in steps:
            if "error" in step:
                is_own_step = "returned a non-zero code" in step["error"]  # which quotes the task's command
                kind = SandboxError if is_own_step else pull_fault(step["error"])
                raise kind(f"The image {name} could not be made: {step['error']}")


def export_image(settings: SandboxSettings, name: str, file: IO[bytes]) -> dict[str, Any]:
    """Writes its files as a tar archive, and returns its config."""
    with _engine(settings) as api:
        made = api.create_container(name, entrypoint=["true"], labels=[LABEL], use_config_proxy=False)
        try:
            file.writelines(api.export(made["Id"]))
        finally:
            api.remove_container(made["Id"], force=True)
        return dict(api.inspect_image(name)["Config"] or {})


def _exactly(stream: socket.socket, count: int) -> bytes:
    """The client's own reader polls the descriptor first, and so never sees what TLS has already read."""
    found = b""
    while len(found) < count:
        if not (block := stream.recv(count - len(found))):
            raise EOFError
        found += block
    return found


def _build_proxies(engine: str | None) -> dict[str, str]:
    """Those of Docker's config, without their passwords: a task's RUN steps could send them anywhere."""
    from docker.utils.config import load_general_config
    from docker.utils.proxy import ProxyConfig

    proxies = load_general_config().get("proxies", {})
    own = ProxyConfig.from_dict(proxies.get(engine, proxies.get("default", {})))
    return {name: without_logins(value) for name, value in own.get_environment().items()}


@contextmanager
def _engine(settings: SandboxSettings) -> Iterator[Any]:
    import_extra("docker", "docker")
    place = settings.docker_host
    try:
        place = _address(place).get("base_url")
        yield _client(settings.docker_host, place, os.getpid())
    except SandboxError:
        raise
    except Exception as error:  # the client's errors share no base
        reason = getattr(error, "explanation", None) or error
        raise _kind_of(error)(f"Docker at {place or 'its default address'} failed: {reason}") from None


def _kind_of(error: Any) -> type[SandboxError]:
    from docker.errors import APIError, DockerException
    from requests import ConnectionError, Timeout
    from urllib3.exceptions import ProtocolError

    if type(error) is DockerException and error.__cause__:  # from a new client's first request
        error = error.__cause__
    if isinstance(error, APIError):
        by_status = {429: Busy, 502: NotReady, 503: NotReady, 504: NotReady}
        return by_status.get(error.status_code) or pull_fault(error.explanation or "")
    is_cut_off = isinstance(error, ConnectionError | Timeout | ProtocolError)
    return NotReady if is_cut_off and "certificate" not in str(error).lower() else SandboxError


def _address(host: str | None) -> dict[str, Any]:
    """The engine and its certificates, found in the order of Docker's own command."""
    from docker.context import ContextAPI
    from docker.context.config import get_current_context_name
    from docker.utils import kwargs_from_env

    name = os.environ.get("DOCKER_CONTEXT") or get_current_context_name() or "default"
    if host or os.environ.get("DOCKER_HOST") or name == "default":
        return dict(kwargs_from_env()) | ({"base_url": host} if host else {})
    if (context := ContextAPI.get_context(name)) is None:
        raise SandboxError(f"Docker has no engine by the name of its current context, {name}")
    return {"base_url": context.Host, "tls": context.TLSConfig}


@functools.cache
def _client(host: str | None, place: str | None, process: int) -> Any:
    """One for each place and process, since it keeps its connections open."""
    import docker

    return docker.APIClient(**_address(host), version="auto", timeout=50, max_pool_size=128)
