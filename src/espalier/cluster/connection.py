"""Starts a local Ray, or joins a cluster, and reads what its nodes have free."""

import logging
import os
import signal
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from espalier.base.allocator import collecting_rarely
from espalier.base.errors import EspalierError, first_line, import_extra
from espalier.base.threads import start_thread
from espalier.cluster.placement import Node

_SECONDS = 45
_QUIET = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0"}
_LOCAL = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on any system, this keeps Ray to loopback
    "RAY_worker_niceness": "0",
    "RAY_prestart_worker_first_driver": "0",  # one for each core, which our actors cannot use
}


def this_machine() -> Node:
    import torch

    return Node("this machine", len(os.sched_getaffinity(0)), torch.cuda.device_count())


def import_ray(address: str | None) -> Any:
    """Ray reads its variables when it is imported, so this must come before any other import of it."""
    for name, value in (_QUIET | ({} if address else _LOCAL)).items():
        os.environ.setdefault(name, value)
    return import_extra("ray", "ray")


@contextmanager
def connected(address: str | None) -> Iterator[list[Node]]:
    """A connection that the caller's program has made itself is used, and left open."""
    ray = import_ray(address)
    is_ours = not ray.is_initialized()
    try:
        if is_ours and address is None:
            machine = this_machine()
            _init(ray, "local", num_cpus=machine.cores, num_gpus=machine.gpus, include_dashboard=False)
        elif is_ours and address is not None:
            _join(ray, address)
        free = ray._private.state.available_resources_per_node()
        nodes = [node["NodeID"] for node in ray.nodes() if node["Alive"] and node["NodeID"] in free]
        own = ray.get_runtime_context().get_node_id()
        with collecting_rarely():  # for a batch's handles
            yield [
                Node(id, int(free[id].get("CPU", 0)), int(free[id].get("GPU", 0)), id == own) for id in nodes
            ]
    finally:
        if is_ours and ray.is_initialized():
            ray.shutdown()


def _init(ray: Any, address: str, **options: object) -> None:
    ours = signal.getsignal(signal.SIGTERM)
    ray.init(address, logging_level=logging.ERROR, log_to_driver=False, **options)
    if threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, ours)  # Ray's would exit before the step is saved


def _join(ray: Any, address: str) -> None:
    """Ray itself would go on trying for many minutes."""

    def attempt() -> None:
        if address != "auto":
            host, _, port = address.rpartition(":")
            socket.create_connection((host.strip("[]"), int(port)), _SECONDS / 3).close()
        _init(ray, address)

    try:
        start_thread(attempt).result(_SECONDS)
    except ray.exceptions.AuthenticationError:
        raise EspalierError(
            f"The Ray cluster at cluster.address={address} and this process do not share a token. Set "
            "RAY_AUTH_MODE=token, and RAY_AUTH_TOKEN to what `ray get-auth-token` prints on its head. If it "
            "was started without a token, set RAY_AUTH_MODE=disabled."
        ) from None
    except Exception as error:
        reason = first_line(error) or f"no answer in {_SECONDS} seconds"
        raise EspalierError(
            f"The Ray cluster at cluster.address={address} cannot be reached ({reason}). Give the "
            "HOST:PORT of a running head, and start from one of the cluster's nodes."
        ) from None
