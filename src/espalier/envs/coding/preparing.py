"""Fills bubblewrap's cache: from a Docker engine, or by following a Dockerfile on a base system."""

import json
import logging
import os
import shutil
import tarfile
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from espalier.base.errors import first_line
from espalier.base.threads import in_thread
from espalier.envs.coding.dockerfile import follow
from espalier.envs.coding.images import DEFAULT_WORKDIR, CachedImage, docker_image, limits_of
from espalier.envs.coding.task import Task
from espalier.sandbox.backend import SandboxError, SandboxSpec
from espalier.sandbox.client import open_sandbox
from espalier.sandbox.docker_backend import export_image
from espalier.sandbox.passwords import without_logins
from espalier.sandbox.settings import SandboxSettings
from espalier.sandbox.waiting import Clock

_log = logging.getLogger(__name__)

_ADDED = "opt"
_FOR_DOWNLOADS = ("PIP_INDEX_URL", "PIP_CERT", "SSL_CERT_FILE", "HTTP_PROXY", "HTTPS_PROXY", "NO_PROXY")


async def prepare_on_host(task: Task, settings: SandboxSettings) -> None:
    """The steps run in a sandbox with the network. What they leave in /opt and the work folder is kept."""
    if task.dockerfile is None or task.file.environment.docker_image:
        raise SandboxError("It names an image, which needs --docker or --rootfs")
    workdir = task.workdir or DEFAULT_WORKDIR
    names = {spelling for name in _FOR_DOWNLOADS for spelling in (name, name.lower())}
    variables = {name: without_logins(os.environ[name]) for name in names & set(os.environ)}
    if withheld := sorted(name for name, value in variables.items() if value != os.environ[name]):
        _log.info("A task's RUN steps get %s without the user and password.", " and ".join(withheld))
    variables["HOME"] = "/tmp"
    writable = [f"/{_ADDED}", workdir]
    spec = SandboxSpec(limits_of(task, settings), writable=writable, variables=variables, is_online=True)
    with _filling(task) as cached, tempfile.TemporaryFile() as added, cached.work.open("wb") as work:
        async with open_sandbox(spec, Clock()) as sandbox:
            own = await follow(task.dockerfile, sandbox, task.file.environment.build_timeout_sec)
            await sandbox.take(workdir, ["."], work)
            await sandbox.remove(workdir)
            await sandbox.take("/", [_ADDED], added)
        await in_thread(_unpack, added, cached.root)
        _describe(cached, workdir, own)


async def prepare_from_docker(task: Task, settings: SandboxSettings) -> None:
    image = await Clock().call(docker_image, task, settings)
    with tempfile.TemporaryFile() as archive:
        config = await in_thread(export_image, settings, image, archive)
        variables = dict(entry.partition("=")[::2] for entry in config.get("Env") or ())
        await in_thread(prepare_from_archive, task, archive, config.get("WorkingDir"), variables)


def prepare_from_archive(
    task: Task, archive: IO[bytes], workdir: str | None = None, variables: Mapping[str, str] = {}
) -> None:
    workdir = task.workdir or (workdir != "/" and workdir) or DEFAULT_WORKDIR
    with _filling(task) as cached:
        _unpack(archive, cached.root)
        inner = (cached.root / workdir.lstrip("/")).resolve()
        if not inner.is_relative_to(cached.root.resolve()) or inner == cached.root.resolve():
            raise SandboxError(f"The work folder {workdir} is not a plain folder of the image")
        inner.mkdir(parents=True, exist_ok=True)
        with tarfile.open(cached.work, "w") as work:
            work.add(inner, ".")
        shutil.rmtree(inner)
        inner.mkdir()
        _describe(cached, workdir, variables)


@contextmanager
def _filling(task: Task) -> Iterator[CachedImage]:
    """It takes its place only when whole."""
    final = CachedImage.of(task)
    final.folder.parent.mkdir(parents=True, exist_ok=True)
    partial = CachedImage(Path(tempfile.mkdtemp(prefix=".partial-", dir=final.folder.parent)))
    try:
        yield partial
        final.discard()
        try:
            partial.folder.rename(final.folder)
        except OSError:
            if not final.folder.is_dir():  # otherwise another process came first
                raise
    finally:
        partial.discard()


def _describe(cached: CachedImage, workdir: str, variables: Mapping[str, str]) -> None:
    cached.description.write_text(json.dumps({"workdir": workdir, "variables": dict(variables)}))


def _unpack(archive: IO[bytes], root: Path) -> None:
    """Without devices, owners or special bits, and readable by the user that a sandbox becomes."""

    def plain(member: tarfile.TarInfo, folder: str) -> tarfile.TarInfo | None:
        if member.isdev():
            return None
        if member.islnk():
            tarfile.data_filter(member, folder)  # raises if it links to a file outside
        member = tarfile.tar_filter(member, folder)
        mode = 0o755 if member.isdir() or (member.mode or 0) & 0o100 else 0o644
        return member.replace(mode=mode, uid=None, gid=None, uname=None, gname=None)  # type: ignore[arg-type]

    archive.seek(0)
    root.mkdir(mode=0o755)
    try:
        with tarfile.open(fileobj=archive) as files:
            files.extractall(root, filter=plain)
    except tarfile.TarError as error:
        raise SandboxError(f"Its files are not a tar archive of a system: {first_line(error)}") from None
