"""How the sandboxes of trials are made."""

import json
import os
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field, field_validator, model_validator

from espalier.base.locations import LocalPath
from espalier.base.settings import Positive, Settings

Seconds = Annotated[float, Field(gt=0)]


class Mount(Settings):
    host_path: LocalPath
    """The folder on this machine."""
    mount_path: Annotated[str, Field(pattern="^/")]
    """Where a sandbox sees it."""
    read_only: bool = True
    """Whether writing to it is refused."""

    @model_validator(mode="before")
    @classmethod
    def _accept_a_path(cls, value: object) -> object:
        if not isinstance(value, str):
            return value
        return dict.fromkeys(("host_path", "mount_path"), str(Path(value).expanduser().absolute()))


class SandboxSettings(Settings):
    backend: Literal["bubblewrap", "docker", "kubernetes"] = "bubblewrap"
    """What isolates a trial."""
    mounts: tuple[Mount, ...] = ()
    """Folders of the host that every sandbox sees."""
    python: str = "python3"
    """The program in the sandbox that runs its warden."""
    memory_mb: Annotated[int, Field(ge=64)] = 4096
    """The memory of a sandbox."""
    storage_mb: Positive = 2048
    """With `memory_mb`, for a task that does not state its own."""
    processes: Annotated[int, Field(ge=8)] = 512
    """The most that may run in one."""
    output_mb: Positive = 16
    """The most that one command may print."""
    start_timeout: Seconds = 1200
    """The seconds that a sandbox may take to start, without its wait for a busy cluster."""
    deadline: Seconds = 6000
    """The whole life of a sandbox, without that wait."""
    registry: str | None = None
    """Where the tasks' images lie, each as `openswe-NAME:latest`."""
    inline_build: bool = False
    """On Kubernetes, follow a task's Dockerfile inside its pod."""
    docker_host: str | None = None
    """The engine. By default, that of `DOCKER_HOST` or of Docker's current context."""
    kubeconfig: LocalPath | None = None
    """The file that names the cluster."""
    namespace: str = "default"
    """Where the pods go."""
    mirror: str | None = None
    """On Kubernetes, a registry to take the images that tasks name from."""
    firewall_image: str = "nicolaka/netshoot:v0.13"
    """Any image with a shell and iptables."""

    @field_validator("mounts", mode="before")
    @classmethod
    def _accept_one_or_json(cls, mounts: object) -> object:
        if isinstance(mounts, str):
            return json.loads(mounts) if mounts.lstrip().startswith("[") else [mounts]
        return mounts


def cache_folder() -> Path:
    return Path(os.environ.get("ESPALIER_CACHE") or "~/.cache/espalier").expanduser().absolute()
