"""A task's environment on each back end, and the cache of those that bubblewrap runs."""

import json
import shutil
import threading
from collections import defaultdict
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from espalier.envs.coding.dockerfile import follow
from espalier.envs.coding.task import Task, with_defaults
from espalier.sandbox.backend import SandboxError, SandboxSpec
from espalier.sandbox.client import Sandbox, open_sandbox
from espalier.sandbox.docker_backend import provide_image
from espalier.sandbox.settings import Mount, SandboxSettings, cache_folder
from espalier.sandbox.waiting import Clock

DEFAULT_WORKDIR = "/app"
UNBUILT = "Its environment was not built. Build it with `espalier tasks prepare`."
_making: defaultdict[str, threading.Lock] = defaultdict(threading.Lock)


@dataclass(frozen=True)
class Workspace:
    """A sandbox that holds a task's files, and is off the network."""

    sandbox: Sandbox
    workdir: str
    variables: dict[str, str]


class CachedImage:
    """An unpacked image, or the folders that a Dockerfile added to the host's system."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.root = folder, folder / "root"
        self.work = folder / "work.tar"
        """The work folder, of which each trial gets a copy."""
        self.description = folder / "image.json"

    @classmethod
    def of(cls, task: Task) -> "CachedImage":
        return cls(cache_folder() / "images" / task.environment_id)

    def discard(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)


def is_unbuilt(task: Task, settings: SandboxSettings) -> bool:
    return settings.backend == "bubblewrap" and not CachedImage.of(task).folder.is_dir()


def lacks_image(task: Task, settings: SandboxSettings) -> bool:
    """Without its RUN steps or the image that it names, it would be another task."""
    return task.needs_building and is_unbuilt(task, settings)


def limits_of(task: Task, settings: SandboxSettings) -> SandboxSettings:
    own = task.file.environment
    stated = {"memory_mb": own.megabytes, "storage_mb": own.storage_mb}
    return settings.model_copy(update={name: int(size) for name, size in stated.items() if size})


def docker_image(task: Task, settings: SandboxSettings) -> str:
    """Its name, once the engine has it."""
    named = _registry_image(task, settings) or task.file.environment.docker_image
    name, context = (named, None) if named else (f"espalier-task:{task.environment_id}", task.context)
    with _making[name]:
        provide_image(settings, name, context, task.file.environment.build_timeout_sec)
    return name


@asynccontextmanager
async def open_workspace(
    task: Task, settings: SandboxSettings, mounts: Sequence[Mount], clock: Clock
) -> AsyncIterator[Workspace]:
    settings = limits_of(task, settings).model_copy(update={"mounts": (*settings.mounts, *mounts)})
    own, workdir, cached = task.file.environment, task.workdir, None
    spec = SandboxSpec(settings, cpus=own.cpus)
    to_follow = None
    if settings.backend == "docker":
        spec = replace(spec, image=await clock.call(docker_image, task, settings))
    elif settings.backend == "kubernetes":
        image = _registry_image(task, settings) or _mirrored(own.docker_image, settings)
        if image is None and settings.inline_build and task.dockerfile is not None:
            image, to_follow = task.dockerfile.base, task.dockerfile
        if image is None:
            raise SandboxError(
                "The task names no image. Set env.sandbox.registry or env.sandbox.inline_build"
            )
        spec = replace(spec, image=image)
    elif lacks_image(task, settings):
        raise SandboxError(UNBUILT)
    elif is_unbuilt(task, settings):
        workdir, to_follow = workdir or DEFAULT_WORKDIR, task.dockerfile
        spec = replace(spec, writable=[workdir])
    else:
        image_file = json.loads((cached := CachedImage.of(task)).description.read_text())
        workdir = image_file["workdir"]
        spec = replace(spec, root=cached.root, writable=[workdir], variables=image_file["variables"])
    async with open_sandbox(spec, clock) as sandbox:
        variables = await follow(to_follow, sandbox, own.build_timeout_sec) if to_follow else {}
        if cached is not None:
            with cached.work.open("rb") as archive:
                await sandbox.put(archive, workdir or DEFAULT_WORKDIR)
        await sandbox.go_offline(clock)
        workdir = workdir or (DEFAULT_WORKDIR if sandbox.folder == "/" else sandbox.folder)
        yield Workspace(sandbox, workdir, variables | with_defaults(own.env))


def _registry_image(task: Task, settings: SandboxSettings) -> str | None:
    is_used = settings.registry and not task.file.environment.docker_image
    return f"{str(settings.registry).rstrip('/')}/openswe-{task.name.lower()}:latest" if is_used else None


def _mirrored(image: str | None, settings: SandboxSettings) -> str | None:
    if image is None or not settings.mirror:
        return image
    first, _, rest = image.partition("/")
    return f"{settings.mirror.rstrip('/')}/{rest if rest and ('.' in first or ':' in first) else image}"
