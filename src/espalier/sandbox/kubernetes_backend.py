"""A trial's sandbox as a pod, which is reached through the API server alone."""

import socket
import threading
import time
from contextlib import closing, suppress
from functools import partial
from typing import Any

from espalier.base.errors import InputError
from espalier.sandbox.backend import LABEL, Backend, SandboxError, SandboxSpec, join, new_name
from espalier.sandbox.kubernetes_api import cluster, if_found
from espalier.sandbox.kubernetes_pod import adapt, hindrance, pod_manifest, was_turned_away
from espalier.sandbox.settings import SandboxSettings
from espalier.sandbox.waiting import Busy, NotReady, retrying

_SECONDS = 30


class KubernetesBackend(Backend):
    def __init__(self, spec: SandboxSpec) -> None:
        super().__init__(spec)
        self._settings, self._name = spec.settings, new_name()
        self._manifest = pod_manifest(self._name, spec)
        self._pulls: dict[str, str] = {}
        self._unplaced_at = time.monotonic()
        """When the pod was last known to have no node."""
        self._is_removed, self._making = False, threading.Lock()

    @classmethod
    def check(cls, settings: SandboxSettings) -> None:
        try:
            with suppress(Busy), cluster(settings) as api:
                api.list_namespaced_pod(settings.namespace, limit=1, _request_timeout=_SECONDS)
        except SandboxError as error:
            raise InputError(f"{error}. Check env.sandbox.kubeconfig and env.sandbox.namespace.") from None

    @classmethod
    def clean(cls, settings: SandboxSettings, everything: bool) -> int:
        def pods() -> Any:
            with cluster(settings) as api:
                return api.list_namespaced_pod(
                    settings.namespace, label_selector=LABEL, _request_timeout=_SECONDS
                ).items

        ended = [pod for pod in retrying(pods) if everything or pod.status.phase in ("Succeeded", "Failed")]
        for pod in ended:
            retrying(partial(_delete, settings, pod.metadata.name))
        return len(ended)

    def start(self, line: socket.socket) -> None:
        if (status := self._status()) is None:
            self._create()
            raise NotReady("The pod has just been made")
        if status.start_time is None:
            self._unplaced_at = time.monotonic()
        has_aged = time.monotonic() - self._unplaced_at > self._settings.start_timeout
        if was_turned_away(status) or has_aged:  # by now its deadline would cut the trial short
            _delete(self._settings, self._name)
            self._name = self._manifest["metadata"]["name"] = new_name()
            raise Busy(f"The pod is made again: {status.message or 'it has waited too long on its node'}")
        if fault := hindrance(status, self._pulls):
            raise fault
        stream = self._attach("trial")

        def receive() -> bytes:
            while message := stream.recv():
                if message[0] == 1 and message[1:]:
                    return bytes(message[1:])
                self.stderr = (self.stderr + message[1:].decode(errors="replace"))[-2000:]
            return b""

        join(line, lambda block: stream.send_binary(b"\0" + block), receive, stream.abort)

    def go_offline(self) -> None:
        said = b""
        with cluster(self._settings), closing(self._attach("firewall")) as stream:
            stream.settimeout(_SECONDS)
            stream.send_binary(b"\0go\n")
            while b"offline" not in said and (message := stream.recv()):
                said += message[1:]
        if b"offline" not in said:
            raise SandboxError(
                f"The pod's firewall could not be raised: {said.decode(errors='replace')[:300]}"
            )

    def remove(self) -> None:
        with self._making:
            self._is_removed = True
        with suppress(SandboxError):  # its deadline ends it in any case
            retrying(partial(_delete, self._settings, self._name))

    def _status(self) -> Any:
        """None if there is no pod. Only asking tells, since the answer to making it may have been lost."""
        with cluster(self._settings) as api, if_found():
            return api.read_namespaced_pod(
                self._name, self._settings.namespace, _request_timeout=_SECONDS
            ).status
        return None

    def _create(self) -> None:
        self._unplaced_at = time.monotonic()
        try:
            with self._making, cluster(self._settings) as api:
                if not self._is_removed:
                    api.create_namespaced_pod(
                        self._settings.namespace, self._manifest, _request_timeout=_SECONDS
                    )
        except SandboxError as error:
            if not adapt(self._manifest, str(error)):
                raise
            self._create()

    def _attach(self, container: str) -> Any:
        """A WebSocket, whose messages start with the number of their stream."""
        with cluster(self._settings) as shared:
            from kubernetes.client import ApiClient, CoreV1Api
            from kubernetes.stream import stream

            api = CoreV1Api(ApiClient(shared.api_client.configuration))  # attaching changes its client
            streams = {"stdin": True, "stdout": True, "stderr": True}
            attach, namespace = api.connect_get_namespaced_pod_attach, self._settings.namespace
            return stream(
                attach, self._name, namespace, container=container, _preload_content=False, **streams
            ).sock


def _delete(settings: SandboxSettings, name: str) -> None:
    with cluster(settings) as api, if_found():
        api.delete_namespaced_pod(name, settings.namespace, grace_period_seconds=0, _request_timeout=_SECONDS)
