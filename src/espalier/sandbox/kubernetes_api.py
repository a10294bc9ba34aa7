"""The client of a Kubernetes cluster, and which of its refusals will pass."""

import functools
import json
import os
import re
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from espalier.base.errors import import_extra
from espalier.sandbox.backend import SandboxError
from espalier.sandbox.settings import SandboxSettings
from espalier.sandbox.waiting import Busy, NotReady

_QUOTA = re.compile(r"exceeded quota: .*requested: (\S+), used: \S+, limited: (\S+)")
_CLIENT_SECONDS = 60
_connecting = threading.Lock()


@contextmanager
def cluster(settings: SandboxSettings) -> Iterator[Any]:
    """Yields its API, and turns whatever that raises into a `SandboxError` of the right kind."""
    import_extra("kubernetes", "kubernetes")
    try:
        with _connecting:
            api = _api(settings.kubeconfig, os.getpid(), time.monotonic() // _CLIENT_SECONDS)
        yield api
    except SandboxError:
        raise
    except Exception as error:  # the client's errors share no base
        raise _fault(error) from None


@contextmanager
def if_found() -> Iterator[None]:
    from kubernetes.client import ApiException

    try:
        yield
    except ApiException as error:
        if error.status != 404:
            raise


@functools.lru_cache(maxsize=4)
def _api(kubeconfig: str | None, process: int, period: float) -> Any:
    """Trials share it, as credentials may come from a slow command. Each period reads them anew."""
    from kubernetes import client, config
    from urllib3 import Retry

    configuration = client.Configuration()
    if kubeconfig is None and "KUBERNETES_SERVICE_HOST" in os.environ:
        config.load_incluster_config(configuration)
    else:
        config.load_kube_config(kubeconfig, None, configuration, persist_config=False)
    configuration.retries = Retry(1, respect_retry_after_header=False)  # it would sleep on a trial's time
    configuration.connection_pool_maxsize = 128
    return client.CoreV1Api(client.ApiClient(configuration))


def _fault(error: Exception) -> SandboxError:
    status, headers, reason = _answer(error)
    said = f"Kubernetes failed: {reason}"
    if quota := _QUOTA.search(reason):
        asked, limits = map(_amounts, quota.groups())
        if any(amount > limits[name] for name, amount in asked.items()):
            return SandboxError(
                f"{said}. One pod is larger than the whole quota. "
                "Raise that, or lower env.sandbox.memory_mb or the task's own memory or cpus"
            )
    # A 409 comes when pods that are made at the same moment race to be counted in a quota.
    if quota or status in (409, 429):
        after = str(headers.get("retry-after", ""))
        return Busy(f"Kubernetes is busy: {reason}", int(after) if after.isdecimal() else 0)
    is_passing = status >= 500 or "status unknown for quota" in reason or (not status and _is_cut_off(error))
    return NotReady(said) if is_passing else SandboxError(said)


def _answer(error: Any) -> tuple[int, Any, str]:
    """The status, which is 0 if there was no answer, the headers, and the reason."""
    if hasattr(refusal := error.__context__, "resp_body"):  # of an attachment, which the client hides
        status, headers, body = refusal.status_code, refusal.resp_headers, refusal.resp_body
    else:
        status, headers, body = (getattr(error, name, None) for name in ("status", "headers", "body"))
    reason = body.decode(errors="replace") if isinstance(body, bytes) else body or str(error)
    with suppress(KeyError, TypeError, ValueError):
        reason = str(json.loads(reason)["message"])
    return status or 0, headers or {}, " ".join(reason.split()).rstrip(".")[:600]


def _is_cut_off(error: Exception) -> bool:
    from urllib3.exceptions import HTTPError
    from websocket import WebSocketException

    is_network = isinstance(error, HTTPError) or isinstance(error.__context__, OSError | WebSocketException)
    return is_network and "certificate" not in str(error).lower()


def _amounts(text: str) -> dict[str, Any]:
    from kubernetes.utils import parse_quantity

    return {name: parse_quantity(amount) for name, amount in (pair.split("=") for pair in text.split(","))}
