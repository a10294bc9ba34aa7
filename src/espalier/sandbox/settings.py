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
    """This folder of the host is shared with the sandbox."""
    mount_path: Annotated[str, Field(pattern="^/")]
    """The sandbox sees the folder at this path."""
    read_only: bool = True
    """If true, the sandbox cannot write to the folder."""

    @model_validator(mode="before")
    @classmethod
    def _accept_a_path(cls, value: object) -> object:
        if not isinstance(value, str):
            return value
        return dict.fromkeys(("host_path", "mount_path"), str(Path(value).expanduser().absolute()))


class SandboxSettings(Settings):
    backend: Literal["bubblewrap", "docker", "kubernetes"] = "bubblewrap"
    """Each trial is isolated by `bubblewrap`, `docker` or `kubernetes`."""
    mounts: tuple[Mount, ...] = ()
    """Every sandbox sees these folders of the host."""
    python: str = "python3"
    """This Python in the sandbox runs the warden, Espalier's small supervising program."""
    memory_mb: Annotated[int, Field(ge=64)] = 4096
    """A sandbox may use this many MB of memory, unless its task states another limit."""
    storage_mb: Positive = 2048
    """In bubblewrap, each writable folder holds this many MB, unless the task states another limit."""
    processes: Annotated[int, Field(ge=8)] = 512
    """A sandbox may have this many processes and threads."""
    output_mb: Positive = 16
    """One command may print this many MB."""
    start_timeout: Seconds = 1200
    """A sandbox may take this many seconds to start, not counting any wait for a busy cluster."""
    deadline: Seconds = 6000
    """A sandbox may live for this many seconds, not counting any wait for a busy cluster."""
    registry: str | None = None
    """The tasks' images are pulled from this registry, each as `openswe-NAME:latest`."""
    inline_build: bool = False
    """If true, a Kubernetes pod runs the steps of its task's Dockerfile itself, with no registry."""
    docker_host: str | None = None
    """Containers run on the Docker engine at this address.

    The default is that of `DOCKER_HOST`, or of Docker's current context.
    """
    kubeconfig: LocalPath | None = None
    """This file says which Kubernetes cluster to use."""
    namespace: str = "default"
    """Pods are created in this Kubernetes namespace."""
    mirror: str | None = None
    """On Kubernetes, the images that tasks name are pulled from this registry in place of their own."""
    firewall_image: str = "nicolaka/netshoot:v0.13"
    """A pod's firewall runs in this image, which may be any with a shell and iptables."""

    @field_validator("mounts", mode="before")
    @classmethod
    def _accept_one_or_json(cls, mounts: object) -> object:
        if isinstance(mounts, str):
            return json.loads(mounts) if mounts.lstrip().startswith("[") else [mounts]
        return mounts


def cache_folder() -> Path:
    return Path(os.environ.get("ESPALIER_CACHE") or "~/.cache/espalier").expanduser().absolute()
