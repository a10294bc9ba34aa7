"""Starts processes on their slots, calls them, and has those that are lost or silent replaced."""

import asyncio
import logging
import os
import sys
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ray
from ray.exceptions import (
    ActorUnschedulableError,
    NodeDiedError,
    ObjectLostError,
    OutOfMemoryError,
    RayActorError,
    RayTaskError,
)
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from espalier.base.errors import EspalierError, first_line
from espalier.cluster.actor import Actor, Reservation
from espalier.cluster.placement import Placement, WorkerSlot
from espalier.cluster.settings import ClusterSettings

_log = logging.getLogger(__name__)

_REPEAT_SECONDS = 30
LOST = (RayActorError, ActorUnschedulableError, ObjectLostError, NodeDiedError, OutOfMemoryError)
"""The last is from Ray's memory monitor, which ends processes on a node that is nearly full."""


@dataclass(frozen=True)
class Worker:
    """It can be sent to other processes, and stays good when Ray starts its process again."""

    name: str
    handle: Any
    settings: ClusterSettings

    async def call(self, method: str, *arguments: Any, stores: bool = False) -> Any:
        """Made again from the start if the process is lost."""
        losses = 0
        while True:
            try:
                return await self.call_once(method, *arguments, stores=stores)
            except LOST as error:
                await self.wait_for_return(losses := losses + 1, error)

    async def call_once(self, method: str, *arguments: Any, stores: bool = False) -> Any:
        """A method that `stores` returns a pair, whose second part stays in its node's object store.

        The caller gets a reference to that and owns it, so that it outlives this process.
        """
        returned = self.handle.call.options(num_returns=1 + stores).remote(method, *arguments)
        try:
            return (await returned[0], returned[1]) if stores else await returned
        except RayTaskError as error:
            raise own_error(error) from None

    async def wait_for_return(self, losses: int, error: Exception) -> None:
        deadline = time.monotonic() + self.settings.start_timeout
        while losses <= self.settings.max_restarts and time.monotonic() < deadline:
            with suppress(*LOST, TimeoutError):
                await asyncio.wait_for(self.handle.heartbeat_aside.remote(), 10)
                return
            await asyncio.sleep(0.5)
        key = "max_restarts" if losses > self.settings.max_restarts else "timeout"
        raise EspalierError(f"The {self.name} was lost, and cluster.{key} is spent: {cause_of(error)}")


class WorkerGroup:
    """All the processes of one run."""

    def __init__(self, settings: ClusterSettings, placement: Placement) -> None:
        self.settings, self.placement = settings, placement
        self._watched: dict[str, tuple[Worker, str]] = {}
        self._reservations: list[Any] = []
        self._gpus: dict[str, list[str]] = {}
        self._told: dict[str, float] = {}
        self._closed = threading.Event()
        self._watcher = threading.Thread(target=self._watch, daemon=True)
        self._watcher.start()

    def start(
        self, name: str, slot: WorkerSlot, build: Callable[[], Any], *, computes: bool, restarts: bool = True
    ) -> Worker:
        """One that `computes` may leave its event loop waiting. It replaces any of the same name."""
        self.stop(name)
        variables = {
            "OMP_NUM_THREADS": str(slot.threads),
            "CUDA_VISIBLE_DEVICES": ",".join(self._gpus_of(slot.node)[number] for number in slot.gpus),
            "RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1",
            "PYTHONPATH": os.pathsep.join(
                str(Path(p).absolute()) for p in sys.path if not p.startswith((sys.prefix, sys.base_prefix))
            ),
        }
        actor = ray.remote(concurrency_groups={"aside": 8})(Actor).options(
            num_cpus=0,
            memory=1,  # Ray puts an actor that asks for nothing on a random node, despite a soft affinity
            max_concurrency=10**6,
            max_restarts=-1 if restarts else 0,
            runtime_env={"env_vars": variables},
            scheduling_strategy=NodeAffinitySchedulingStrategy(slot.node, soft=not slot.gpus),
        )
        pickled = ray.cloudpickle.dumps(ray.put(ray.cloudpickle.dumps(build)))
        worker = Worker(name, actor.remote(pickled, str(Path.cwd())), self.settings)
        self._watched[name] = worker, "heartbeat_aside" if computes else "heartbeat"
        return worker

    def stop(self, name: str) -> None:
        if name in self._watched:
            ray.kill(self._watched.pop(name)[0].handle)

    def close(self) -> None:
        self._closed.set()
        self._watcher.join()
        for name in list(self._watched):
            self.stop(name)
        for reservation in self._reservations:
            ray.kill(reservation)

    def _gpus_of(self, node: str) -> list[str]:
        if node not in self._gpus:
            slots = [s for s in (*self.placement.learners, *self.placement.samplers) if s.node == node]
            count = len({number for slot in slots for number in slot.gpus})
            where = NodeAffinitySchedulingStrategy(node, soft=False)
            reserve = ray.remote(Reservation).options(num_cpus=0, num_gpus=count, scheduling_strategy=where)
            self._reservations.append(reservation := reserve.remote())
            try:
                self._gpus[node] = ray.get(reservation.gpus.remote(), timeout=self.settings.timeout)
            except (*LOST, TimeoutError):
                raise EspalierError(
                    f"{count} GPUs of the node {node} could not be had. Check `ray status`."
                ) from None
        return self._gpus[node]

    def _pass_on(self, warnings: Sequence[str]) -> None:
        """Many processes may give the same one at once."""
        for warning in warnings:
            now = time.monotonic()
            self._told = {line: since for line, since in self._told.items() if now - since < _REPEAT_SECONDS}
            if warning not in self._told:
                self._told[warning] = now
                _log.warning("%s", warning)

    def _longest_silence(self, worker: Worker, has_started: bool) -> float:
        return worker.settings.timeout if has_started else worker.settings.start_timeout

    def _watch(self) -> None:
        """Ending a silent process fails the calls that wait on it, which is what bounds every wait."""
        asked: dict[Worker, tuple[Any, float]] = {}
        pids: dict[Worker, int] = {}
        started = set[Worker]()
        while not self._closed.wait(min(2.0, self.settings.timeout / 10)):
            for worker, heartbeat in list(self._watched.values()):
                if worker not in asked:
                    asked[worker] = getattr(worker.handle, heartbeat).remote(), time.monotonic()
                question, since = asked.pop(worker)
                limit = self._longest_silence(worker, worker in started)
                if ray.wait([question], timeout=0)[0]:
                    started.discard(worker)
                    with suppress(*LOST):
                        (pid, warnings), before = ray.get(question), pids.get(worker)
                        self._pass_on(warnings)
                        if before is None:
                            _log.info("The %s is process %d.", worker.name, pid)
                        elif pid != before:
                            _log.warning("The %s was lost, and is now process %d.", worker.name, pid)
                        pids[worker] = pid
                        started.add(worker)
                elif time.monotonic() - since > limit:
                    _log.warning("The %s has been silent for cluster.timeout, and is ended.", worker.name)
                    ray.kill(worker.handle, no_restart=False)
                    started.discard(worker)
                else:
                    asked[worker] = question, since


def own_error(error: RayTaskError) -> BaseException:
    """Ours come without Ray's traceback around them."""
    return error.cause if isinstance(error.cause, EspalierError) else error


def cause_of(error: BaseException) -> str:
    return first_line(getattr(error, "cause", None) or error)[:200]
