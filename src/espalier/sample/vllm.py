"""The vLLM sampler: token ids in and out, and new weights while replies are under way."""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from espalier.base.errors import EspalierError
from espalier.model.settings import ModelSettings
from espalier.sample.pinning import Pins
from espalier.sample.protocol import Request, Sample
from espalier.sample.row import Row
from espalier.sample.settings import SamplerSettings
from espalier.sample.vllm_proof import PushFailed
from espalier.sample.vllm_replies import add_completion, completion_request, grammar_of
from espalier.sample.vllm_server import EngineLost, Server, serve_arguments, serve_variables
from espalier.sample.vllm_transfer import Replica, card_ids
from espalier.sample.vllm_weights import PENDING, WANTED, ServedWeights, holds_weights, servable

_log = logging.getLogger(__name__)

_ATTEMPTS = 3


class VllmSampler:
    def __init__(
        self,
        model: ModelSettings,
        settings: SamplerSettings,
        context: int | None,
        weights: Path | None,
        *,
        sleeps: bool = False,
        transport: str | None = None,
    ) -> None:
        """`weights` is a folder with a whole model or an adapter. None is the model as it is named."""
        self._model, self._settings, self._context = model, settings, context
        self._sleeps, self._transport = sleeps, transport
        self._weights, self._pushed, self.version = weights, weights, 0
        self._served, self._files = ServedWeights(settings), ExitStack()
        self._server: Server | None = None
        self._fault: PushFailed | None = None
        self._changing = asyncio.Lock()
        self._concurrency = asyncio.Semaphore(settings.max_rows * settings.data_parallel)
        self._under_way = Counter[bool]()
        """Requests, by whether they can go on after a break."""
        self._is_asleep = self._is_receiving = False
        self._times_slept = 0
        self._pins = Pins(settings.data_parallel)
        self.tokens_computed = 0

    async def start(self) -> None:
        async with self._changing:
            await self._running()

    async def sample(self, request: Request) -> Sample:
        row, losses, times_slept = Row(request), 0, self._times_slept
        with self._pins.using(request.session) as rank:
            while not row.finished:
                async with self._concurrency:
                    server = await self._ready(times_slept)
                    try:
                        await self._extend(server, row, rank)
                    except EngineLost as error:
                        if (losses := losses + 1) == _ATTEMPTS:
                            raise
                        self._discard(server, error)
        return row.result()

    async def load(self, weights: Path, version: int) -> None:
        """Replies under way are cut short, and go on from their tokens so far."""
        async with self._changing:
            if (weights, version) == (self._pushed, self.version):
                return
            is_pending = (weights / PENDING).exists()
            if is_new := is_pending or holds_weights(weights):  # at the start, only the probe may be there
                self._weights = weights
            self._pushed, self.version = weights, version
            self._served.expect(weights, version)
            if is_pending != self._is_receiving:  # it has missed a transfer, or holds a part of one
                self.close()
            if (server := self._server) is not None:
                with self._guarding(server):
                    if not is_pending:
                        await self._pause(server)
                    if is_new:
                        await self._served.replace(server, None if is_pending else weights)
                    await self._wake(server)
                    await self._served.prove(server)
            self._is_receiving = False

    async def sleep(self) -> None:
        """Its weights move to the host's memory and its cache is dropped, until a new request or push."""
        async with self._changing:
            self._times_slept += 1
            if (server := self._server) is not None and not self._is_asleep:
                with self._guarding(server):
                    await self._pause(server)
                    await server.post("/sleep?level=1")
                    self._is_asleep = True

    async def begin_update(self) -> Replica | None:
        """None unless it can take weights straight from the learners. Then it draws nothing until `load`."""
        async with self._changing:
            if self._transport is not None and (server := self._server) is not None:
                with self._guarding(server):
                    await self._pause(server)
                    workers = (await server.get("/get_world_size")).json()["world_size"]
                    cards = card_ids(self._model.device, workers) if self._transport == "ipc" else ()
                    self._is_receiving = True
                    return Replica(server.id, workers, cards)
            return None

    async def connect(self, invitations: Mapping[str, Mapping[str, Any]]) -> None:
        if self._server is not None:
            await self.transfer("/shutdown_weight_transfer_engine")
            await self.transfer(
                "/init_weight_transfer_engine", {"init_info": invitations.get(self._server.id)}
            )

    async def transfer(self, route: str, body: Mapping[str, Any] | None = None) -> None:
        if self._is_receiving and self._server is not None:
            await self._server.post(route, body)

    def release(self) -> None:
        self.tokens_computed = 0

    def close(self) -> None:
        if self._server is not None:
            self._server.close()
        self._server, self._is_asleep = None, False
        self._files.close()

    async def _ready(self, times_slept: int) -> Server:
        """A reply from before the last sleep was abandoned, and must not wake it beside a busy learner."""
        deadline = time.monotonic() + self._settings.timeout
        while time.monotonic() < deadline:
            async with self._changing:
                is_waiting = self._is_receiving or (self._is_asleep and times_slept < self._times_slept)
                if not is_waiting and (server := await self._running()) is not None:
                    with self._guarding(server):
                        await self._wake(server)
                        return server
            await asyncio.sleep(0.1)
        raise EspalierError(f"vLLM got no weights within sampler.timeout={self._settings.timeout:g}.")

    async def _running(self) -> Server | None:
        """None while the learners have yet to write the weights that it must start from."""
        if self._fault is not None:
            raise self._fault
        if self._server is None and self._weights and (self._weights / PENDING).exists():
            (self._weights / WANTED).touch()
        elif self._server is None:
            model, settings, transport = self._model, self._settings, self._transport
            path, adapter = self._files.enter_context(servable(model, self._weights))
            arguments = serve_arguments(path, model, settings, self._context, self._sleeps, transport)
            server = Server(arguments, settings, serve_variables(model, transport))
            try:
                await server.wait_until_ready()
                await self._served.start(server, adapter)
            except BaseException as error:
                self._fault = error if isinstance(error, PushFailed) else None
                server.close()
                raise
            self._server = server
        return self._server

    @contextmanager
    def _guarding(self, server: Server) -> Iterator[None]:
        """After any fault its state is unknown, so it draws nothing more."""
        try:
            yield
        except EngineLost as error:
            self._discard(server, error)
        except BaseException as error:
            self._fault = error if isinstance(error, PushFailed) else None
            self.close()
            raise

    def _discard(self, server: Server, error: EngineLost) -> None:
        if self._server is server:
            _log.warning("%s Starting it again.", error)
            self.close()

    async def _pause(self, server: Server) -> None:
        """Leaves no request under way, and its weights on the device."""
        while self._under_way.total():  # one may arrive just after a pause, and must not outlive its weights
            if not self._under_way[False]:
                await server.post("/pause?mode=abort")
                await server.post("/resume")
            await asyncio.sleep(0.01)
        if self._is_asleep:
            await server.post("/wake_up?tags=weights")

    async def _wake(self, server: Server) -> None:
        if self._is_asleep:
            await server.post("/wake_up")
            self._is_asleep = False

    async def _extend(self, server: Server, row: Row, rank: int) -> None:
        version, can_resume = self.version, grammar_of(row) is None
        body = completion_request(row, self._model.replay_routing) | {"model": self._served.name}
        self._under_way[can_resume] += 1
        try:
            (choice,) = (await server.post("/v1/completions", body, rank)).json()["choices"]
        finally:
            self._under_way[can_resume] -= 1
        self.tokens_computed += add_completion(row, choice, version)
