"""The driver's side of a cluster: its samplers, rollout workers and learners."""

import asyncio
import logging
import os
import shutil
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
from espalier.cluster.shares import even_shares, lineage
from espalier.cluster.workers import LOST, Worker, WorkerGroup, cause_of
from espalier.config.model import Config
from espalier.learn.distillation import Comparison
from espalier.learn.minibatches import minibatches
from espalier.rollout.event_loop import EventLoop
from espalier.trace.advantage import AnyAdvantage, is_zero
from espalier.trace.record import Decision, Tree
from espalier.trace.store import outline_columns
from espalier.workers.model_files import read_text_configs
from espalier.workers.ray_actors import LearnerActor, RolloutActor, SamplerActor, portable
from espalier.workers.rollout_worker import GroupRequest, RolloutWorker, WriteTrace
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
        build = partial(RolloutActor, values, self._replicas, len(slots.rollout_workers), variables, scratch)
        self._load = {
            group.start(f"rollout worker {n}", slot, build, computes=False): 0
            for n, slot in enumerate(slots.rollout_workers)
        }
        self._loop, self._scratch, self._payloads = loop, scratch, Payloads()
        super().__init__(config, texts, {name: RemoteSampler(self._replicas, name) for name in texts})

    async def refresh(self) -> None:
        """Returns once the samplers are running, with the newest weights."""
        await asyncio.gather(*(replica.call("refresh") for replica in self._replicas))

    async def tell(self, method: str, *arguments: Any) -> list[Any]:
        answers = await asyncio.gather(*(one.call("tell", method, *arguments) for one in self._replicas))
        return [answer for own in answers for answer in own]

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

    def start_trace(self, trees: Sequence[Tree], step: int, advantages: Mapping[str, float]) -> WriteTrace:
        """A rollout worker writes it into the scratch folder, while the learners learn."""
        if not self._load or self._scratch is None:
            return super().start_trace(trees, step, advantages)
        for unused in self._scratch.glob("*.parquet"):  # of an update that failed
            unused.unlink(missing_ok=True)
        worker, file = min(self._load, key=self._load.__getitem__), self._scratch / f"{uuid.uuid4()}.parquet"
        outline, contents = outline_columns(trees, step, advantages), [*map(Content, trees)]
        writing = self._loop.start(worker.call("write_trace", file, outline, contents))

        def finish(path: Path) -> None:
            self._loop.run(writing)
            shutil.move(file, path, shutil.copyfile)

        return finish

    def close(self) -> None:
        self.env_hosts.close()
        self._payloads.close()


class RemoteLearners:
    """`Learners` in other processes, each of which is sent its share of the decisions.

    If one is lost, all repeat the updates since the last checkpoint.
    """

    def __init__(
        self, config: Config, group: WorkerGroup, loop: EventLoop, checkpoint: Path | None, scratch: Path
    ) -> None:
        self._config, self._group, self._loop, self._scratch = config, group, loop, scratch
        self._checkpoint = checkpoint and checkpoint.resolve()
        self._since_checkpoint: list[tuple[str, Sequence[Any]]] = []
        self._num_shares = config.cluster.learners // config.cluster.sequence_parallel
        self._lock = asyncio.Lock()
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

    def step(
        self, advantages: Mapping[Decision, AnyAdvantage], shares: Mapping[Decision, float], *settings: Any
    ) -> dict[str, float]:
        """The work of each minibatch is spread evenly, and so are the episodes that may need none."""
        decisions, parts = list(advantages), minibatches(self._config.loss, self._config.optim, advantages)
        numbers = {decision: number for number, part in enumerate(parts) for decision in part}

        def kind_of(episode: Sequence[Decision]) -> tuple[int | None, bool]:
            return numbers.get(episode[0]), all(is_zero(advantages[decision]) for decision in episode)

        def arguments(own: list[Decision], places: list[int]) -> Sequence[Any]:
            return {d: advantages[d] for d in own}, {d: shares[d] for d in own}, *settings, places

        cut = even_shares(decisions, self._num_shares, kind_of)
        return dict(self._call_on_shares("step", decisions, cut, arguments)[0])

    def logprobs(self, decisions: Sequence[Decision], reference: bool = False) -> list[list[float]]:
        cut = even_shares(decisions, self._num_shares)
        return _joined(cut, self._call_on_shares("logprobs", decisions, cut, lambda own, _: (own, reference)))

    def compare_with_teacher(
        self, decisions: Sequence[Decision], hints: Sequence[str]
    ) -> list[Comparison | None]:
        def arguments(own: list[Decision], places: list[int]) -> Sequence[Any]:
            return own, [hints[place] for place in places]

        cut = even_shares(decisions, self._num_shares)
        return _joined(cut, self._call_on_shares("compare_with_teacher", decisions, cut, arguments))

    def kl_penalties(self, decisions: Sequence[Decision]) -> tuple[dict[int, float], dict[str, float]]:
        cut = even_shares(decisions, self._num_shares)
        answers = self._call_on_shares("kl_penalties", decisions, cut, lambda own, _: (own,))
        pairs = zip(cut, answers, strict=True)
        return {places[i]: paid for places, (own, _) in pairs for i, paid in own.items()}, answers[0][1]

    async def call(self, method: str, *arguments: Any) -> Any:
        """With the same arguments for all. The first one answers."""
        return _checked(await self._send(method, self._for_all(arguments)))[0]

    def _call(self, method: str, *arguments: Any) -> Any:
        """Rollouts go on meanwhile."""
        return _checked(self._loop.run(self._send(method, self._for_all(arguments))))[0]

    def _for_all(self, arguments: Sequence[Any]) -> list[Any]:
        return [ray.put(((), arguments))] * self._num_shares

    def _call_on_shares(
        self,
        method: str,
        decisions: Sequence[Decision],
        cut: Sequence[list[int]],
        arguments: Callable[[list[Decision], list[int]], Sequence[Any]],
    ) -> list[Any]:
        """`arguments` makes a share's from its decisions and their places."""
        shares = (([decisions[place] for place in places], places) for places in cut)
        packed = [ray.put((lineage(own), arguments(own, places))) for own, places in shares]
        return _checked(self._loop.run(self._send(method, packed)))

    async def _send(self, method: str, packed: Sequence[Any]) -> list[Any]:
        """`packed` and the result have an item for each share."""
        async with self._lock:
            results = await self._despite_losses(method, packed)
            self._since_checkpoint += [(method, packed)] * (method == "step")
        return results

    async def _despite_losses(self, method: str, packed: Sequence[Any]) -> list[Any]:
        width = self._config.cluster.sequence_parallel
        losses = 0
        while True:
            workers, self._workers = self._workers, []  # after any fault they may be out of step
            calls = [(method, packed)] if workers else [*self._since_checkpoint, (method, packed)]
            workers = workers or self._start()
            try:
                for name, shares in calls:
                    asked = (w.call_once("do", name, shares[rank // width]) for rank, w in enumerate(workers))
                    answers = await asyncio.gather(*asked)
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
                self._workers, self._state = workers, answers[0][1]
                return [result for result, _ in answers[::width]]

    def _start(self) -> list[Worker]:
        rendezvous = self._scratch / uuid.uuid4().hex
        build = partial(LearnerActor, portable(self._config), self._checkpoint, rendezvous)
        slots = enumerate(self._group.placement.learners)
        start = partial(self._group.start, computes=True, restarts=False)
        return [start(f"learner {n}", slot, partial(build, n)) for n, slot in slots]


def _checked(results: list[Any]) -> list[Any]:
    """Outside the event loop, where an error would cancel the groups under way."""
    if error := next((result for result in results if isinstance(result, EspalierError)), None):
        raise error
    return results


def _joined(cut: Sequence[Sequence[int]], answers: Sequence[Sequence[Any]]) -> list[Any]:
    """The shares' answers, in the order of the batch."""
    found = {
        p: one for places, own in zip(cut, answers, strict=True) for p, one in zip(places, own, strict=True)
    }
    return [found[place] for place in range(len(found))]


async def _has_lost(workers: Sequence[Worker], error: Exception) -> bool:
    """The others see a lost learner first as a broken or silent connection."""
    cause = cause_of(error).lower()
    if isinstance(error, LOST) or any(word in cause for word in ("gloo", "nccl", "timed out")):
        return True
    with suppress(*LOST, TimeoutError):
        await asyncio.wait_for(asyncio.gather(*(w.handle.heartbeat_aside.remote() for w in workers)), 30)
        return False
    return True
