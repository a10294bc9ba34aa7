"""The driver's side of a cluster: its samplers, rollout workers and learners."""

import asyncio
import logging
import os
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import ray

from espalier.base.errors import EspalierError
from espalier.cluster.connection import connected
from espalier.cluster.handles import Content, Payloads
from espalier.cluster.sampling import RemoteSampler
from espalier.cluster.workers import LOST, Worker, WorkerGroup, cause_of
from espalier.config.model import Config
from espalier.rollout.event_loop import EventLoop
from espalier.trace.record import Tree
from espalier.trace.store import outline_columns
from espalier.workers.model_files import read_text_configs
from espalier.workers.ray_actors import LearnerActor, RolloutActor, SamplerActor, portable
from espalier.workers.rollout_worker import GroupRequest, RolloutWorker
from espalier.workers.topology import plan_placement

_log = logging.getLogger(__name__)


@contextmanager
def open_worker_group(config: Config, *, trains: bool) -> Iterator[WorkerGroup]:
    with connected(config.cluster.address) as nodes:
        placement = plan_placement(config, nodes, trains=trains)
        with closing(WorkerGroup(config.cluster, placement)) as group:
            yield group


class RemoteRolloutWorker(RolloutWorker):
    """Its samplers are other processes, and so are its players, if there are rollout workers."""

    def __init__(
        self,
        config: Config,
        group: WorkerGroup,
        loop: EventLoop,
        checkpoint: Path | None,
        scratch: Path | None,
    ) -> None:
        values, slots, texts = portable(config), group.placement, read_text_configs(config)
        build: Any = partial(SamplerActor, values, checkpoint and checkpoint.resolve(), scratch)
        self._replicas = [
            group.start(f"sampler {n}", slot, build, computes=True) for n, slot in enumerate(slots.samplers)
        ]
        variables = dict(os.environ) if config.cluster.rollout_workers is None else None
        build = partial(RolloutActor, values, self._replicas, len(slots.rollout_workers), variables)
        self._load = {
            group.start(f"rollout worker {n}", slot, build, computes=False): 0
            for n, slot in enumerate(slots.rollout_workers)
        }
        self._loop, self._payloads = loop, Payloads()
        super().__init__(config, texts, {name: RemoteSampler(self._replicas, name) for name in texts})

    async def refresh(self) -> None:
        """Returns once the samplers are running, with the newest weights."""
        await asyncio.gather(*(replica.call("refresh") for replica in self._replicas))

    async def play(self, request: GroupRequest) -> tuple[Tree, int]:
        """Only a whole group comes back, so one that is played again counts once.

        Its tokens move to a sampler's node, so that the run can lose a node which only plays.
        """
        if not self._load:
            return await super().play(request)
        self._load[worker := min(self._load, key=self._load.__getitem__)] += 1
        try:
            (handles, computed), payload = await worker.call("play", request, stores=True)
        finally:
            self._load[worker] -= 1
        _, kept = await self._replicas[request.index % len(self._replicas)].call("keep", payload, stores=True)
        return self._payloads.attach(handles, kept), computed

    def write_trace(
        self, path: Path, trees: Sequence[Tree], step: int, advantages: Mapping[str, float]
    ) -> None:
        if not self._load:
            super().write_trace(path, trees, step, advantages)
            return
        worker, outline = (
            min(self._load, key=self._load.__getitem__),
            outline_columns(trees, step, advantages),
        )
        self._loop.run(worker.call("write_trace", path.absolute(), outline, [*map(Content, trees)]))

    def close(self) -> None:
        self.env_hosts.close()
        self._payloads.close()


class RemoteLearners:
    """`Learners` in other processes. If one is lost, all repeat the updates since the last checkpoint."""

    def __init__(
        self, config: Config, group: WorkerGroup, loop: EventLoop, checkpoint: Path | None, scratch: Path
    ) -> None:
        self._config, self._group, self._loop, self._scratch = config, group, loop, scratch
        self._checkpoint = checkpoint and checkpoint.resolve()
        self._since_checkpoint: list[tuple[str, Any]] = []
        self._workers: list[Worker] = []
        self._state: dict[str, Any] = {}
        self._call("state")

    def __getattr__(self, method: str) -> Callable[..., Any]:
        """Any other method of `Learners` is called on all of them, and the first one answers."""
        return partial(self._call, method)

    def state(self) -> dict[str, Any]:
        return self._state

    def saved(self, checkpoint: Path) -> None:
        self._checkpoint, self._since_checkpoint = checkpoint.resolve(), []

    def _call(self, method: str, *arguments: Any) -> Any:
        """Rollouts go on meanwhile."""
        packed = ray.put(arguments)
        result = self._loop.run(self._despite_losses(method, packed))
        self._since_checkpoint += [(method, packed)] * (method == "step")
        if isinstance(result, EspalierError):
            raise result
        return result

    async def _despite_losses(self, method: str, packed: Any) -> Any:
        losses = 0
        while True:
            workers, self._workers = self._workers, []  # after any fault they may be out of step
            calls = [(method, packed)] if workers else [*self._since_checkpoint, (method, packed)]
            workers = workers or self._start()
            try:
                for call in calls:
                    (result, state), *_ = await asyncio.gather(*(w.call_once("do", *call) for w in workers))
            except EspalierError:
                raise
            except Exception as error:
                if not await _has_lost(workers, error):
                    raise
                if (losses := losses + 1) > self._config.cluster.max_restarts:
                    raise EspalierError(
                        f"A learner was lost, and cluster.max_restarts is spent: {cause_of(error)}"
                    ) from None
                last = self._checkpoint or "the start"
                _log.warning("A learner was lost. All go back to %s, and repeat the updates since.", last)
            else:
                self._workers, self._state = workers, state
                return result

    def _start(self) -> list[Worker]:
        rendezvous = self._scratch / uuid.uuid4().hex
        build = partial(LearnerActor, portable(self._config), self._checkpoint, rendezvous)
        slots = enumerate(self._group.placement.learners)
        start = partial(self._group.start, computes=True, restarts=False)
        return [start(f"learner {n}", slot, partial(build, n)) for n, slot in slots]


async def _has_lost(workers: Sequence[Worker], error: Exception) -> bool:
    """The others see a lost learner first as a broken or silent connection."""
    cause = cause_of(error).lower()
    if isinstance(error, LOST) or any(word in cause for word in ("gloo", "nccl", "timed out")):
        return True
    with suppress(*LOST, TimeoutError):
        await asyncio.wait_for(asyncio.gather(*(w.handle.heartbeat_aside.remote() for w in workers)), 30)
        return False
    return True
