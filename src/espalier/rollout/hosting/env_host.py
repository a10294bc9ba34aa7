"""Decides where each environment runs: in this process, in a worker that it shares, or in one of its own."""

import asyncio
import itertools
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from espalier.base.calls import Failure, can_interrupt
from espalier.envs.protocol import Env
from espalier.rollout.hosting.local_env import LocalEnv
from espalier.rollout.hosting.processes import ForkServer, Worker, WorkerLost

_RETRIES = 64
_TICKS = 100


class WorkerEnv:
    """An environment in a worker. `env` is another instance, in this process, which is never played."""

    _numbers = itertools.count(1)

    def __init__(self, env: Env, worker: Worker, give_back: Callable[[Worker], None] | None = None) -> None:
        """With `give_back`, the worker is this environment's own."""
        self.env, self._worker, self._give_back, self._number = env, worker, give_back, next(self._numbers)
        worker.envs += 1

    async def call(self, method: str, *arguments: Any) -> Any:
        try:
            name = f"{type(self.env).__name__}.{method}"
            return await self._worker.call(self._number, name, method, arguments)
        except asyncio.CancelledError:
            if self._give_back is not None:  # the call may hang, and the next episode would wait for it
                self._worker.kill()
            raise

    async def call_with_pauses(
        self, timeout: float, is_paused: Callable[[], bool], method: str, *arguments: Any
    ) -> Any:
        """For a method that is `timed_by_caller`. A stall of this process costs it one tick at most."""
        call, ticks = asyncio.ensure_future(self.call(method, *arguments)), 0
        try:
            while not call.done():
                was_paused = is_paused()
                await asyncio.wait([call], timeout=timeout / _TICKS)
                ticks += not (was_paused or is_paused())
                if ticks > _TICKS and not call.done():
                    self._worker.interrupt()
            return call.result()
        finally:
            if ticks > _TICKS or not call.done():
                call.cancel()
                self._worker.kill()  # threads of the call may still run

    def release(self) -> None:
        self._worker.release(self._number)
        if self._give_back is not None:
            self._give_back(self._worker)


class EnvHost:
    def __init__(self, timeout: float, workers: int = 1, isolate: bool = False, apart: int = 0) -> None:
        """The arguments are `rollout`'s settings. With `apart`, so many episodes run as if blocking."""
        self.timeout, self._size, self._isolate, self._apart = timeout, workers, isolate, apart
        self._fork_server: ForkServer | None = None
        self._workers: list[Worker] = []
        self._shared: list[Worker] = []
        self._idle: list[Worker] = []
        self._own_workers: asyncio.Semaphore | None = None
        self._starting = asyncio.Lock()

    def prepare(self, make_env: Callable[[], Env]) -> None:
        """Called while this process is still small, it makes any workers small too."""
        env = make_env()
        if self._apart or env.blocking or self._shares_worker(type(env).score_group is not Env.score_group):
            self._fork_server = self._fork_server or ForkServer(make_env, self.timeout)

    def look_at(self, make_env: Callable[[], Env]) -> Env | None:
        """An instance in this process. If none can be made, each episode will fail with the cause."""
        with suppress(Failure):
            return LocalEnv(make_env, self.timeout).env
        return None

    async def open(self, make_env: Callable[[], Env], *, for_rewards: bool = False) -> LocalEnv | WorkerEnv:
        """A new environment. Release it when its episode ends."""
        local = LocalEnv(make_env, self.timeout)
        if for_rewards and type(local.env).score_group is Env.score_group:
            return local
        if self._apart or local.env.blocking:
            if self._own_workers is None:
                self._own_workers = asyncio.Semaphore(min(self._apart or local.env.count_processes(), 1024))
            await self._own_workers.acquire()
            try:
                self._idle = self._usable(self._idle)
                worker = self._idle.pop() if self._idle else await self._start(make_env)
            except BaseException:
                self._own_workers.release()
                raise
            return WorkerEnv(local.env, worker, self._take_back)
        if not self._shares_worker(for_rewards):
            return local
        async with self._starting:
            self._shared = self._usable(self._shared)
            if len(self._shared) < max(1, self._size) and all(worker.envs for worker in self._shared):
                self._shared.append(await self._start(make_env))
            return WorkerEnv(local.env, min(self._shared, key=lambda worker: worker.envs))

    async def score_group(self, make_env: Callable[[], Env], *arguments: Any) -> Any:
        """On a new environment, which has no state to lose, so the call is made again if its worker is."""
        retries = _RETRIES
        while True:
            env = await self.open(make_env, for_rewards=True)
            try:
                return await env.call("score_group", *arguments)
            except WorkerLost:
                if not (retries := retries - 1):
                    raise
            finally:
                env.release()

    def close(self) -> None:
        for worker in self._workers:
            worker.kill()
        if self._fork_server is not None:
            self._fork_server.close()
        self._fork_server, self._workers = None, []

    def _shares_worker(self, is_reward: bool) -> bool:
        return self._isolate or not can_interrupt() or (is_reward and self._size > 0)

    async def _start(self, make_env: Callable[[], Env]) -> Worker:
        self._fork_server = self._fork_server or ForkServer(make_env, self.timeout)
        self._workers = [*(one for one in self._workers if one.is_alive), worker := Worker(self._fork_server)]
        await worker.start()
        return worker

    def _take_back(self, worker: Worker) -> None:
        assert self._own_workers is not None
        self._idle.append(worker)
        self._own_workers.release()

    @staticmethod
    def _usable(workers: list[Worker]) -> list[Worker]:
        for worker in workers:
            if worker.loop is not asyncio.get_running_loop():
                worker.kill()
        return [worker for worker in workers if worker.is_alive]
