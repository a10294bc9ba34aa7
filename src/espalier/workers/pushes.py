"""Gets the learners' new weights to samplers that hold their own, and lets the two take turns at a GPU."""

import asyncio
import inspect
import logging
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import contextmanager
from itertools import count
from typing import Any, Protocol

import torch

from espalier.base.errors import EspalierError, NonFiniteError, first_line
from espalier.config.model import Config
from espalier.rollout.event_loop import EventLoop
from espalier.workers.engines import WeightStore

_log = logging.getLogger(__name__)

_FAILURES = 2
"""After so many direct transfers in a row have failed, files are used for the rest of the run."""
_WITHOUT_PASSES = ("state", "describe", "save", "saved")


class Samplers(Protocol):
    async def refresh(self) -> None:
        """Returns once they are running, with the store's newest weights."""

    async def tell(self, method: str, *arguments: Any) -> list[Any]:
        """Calls a method of every replica's engine."""


class Pushes:
    def __init__(
        self,
        config: Config,
        loop: EventLoop,
        store: WeightStore,
        samplers: Samplers,
        learners: Any,
        publish: Callable[..., bool | Awaitable[bool]],
    ) -> None:
        """`publish` is `Learners.publish`, in a form that can be called while the loop runs."""
        self._config, self._loop, self._store, self._samplers = config, loop, store, samplers
        self._learners, self._publish = learners, publish
        self._is_proved = config.sampler.engine.has_own_models
        self._pushed: Mapping[str, int] | None = None
        self._replicas: list[Any] = []
        self._failures = 0
        self._helper: asyncio.Task[None] | None = None

    def push(self, drain: Callable[[], None]) -> bool:
        """Whether there were new weights. The first call starts the samplers, so the learners load first."""
        learners, store, is_first = self._learners, self._store, self._pushed is None
        if (versions := learners.state()["versions"]) == self._pushed:
            return False
        folder = store.place_for(versions)
        if self._is_proved:
            learners.write_probes(folder)
        drain()
        if not is_first and self._is_proved and self._send_directly():
            store.defer(versions)
        # An adapter that has learned nothing yet already shows whether its names are known.
        elif any(versions.values()) or (self._is_proved and self._config.model.lora):
            learners.publish(folder, versions)
        if self._is_proved:
            self._release()
        if self._is_proved or any(versions.values()):
            store.post(versions)
        self._loop.run(self._samplers.refresh())
        self._pushed = versions
        self._keep_helping()
        return True

    @contextmanager
    def learners_turn(self) -> Iterator[None]:
        """The samplers wake by themselves, at the next push or request."""
        if self._config.sampler_sleeps:
            self._loop.run(self._samplers.tell("sleep"))
        try:
            yield
        except NonFiniteError:  # the run may go on after it
            self._end_turn()
            raise
        self._end_turn()

    def _end_turn(self) -> None:
        if self._config.sampler_sleeps:
            self._release()
        self._keep_helping()

    def _release(self) -> None:
        self._learners.release()
        torch.cuda.empty_cache()  # the critic's

    def _send_directly(self) -> bool:
        """Whether the running replicas have the weights now. The others will ask for them."""
        if self._failures == _FAILURES:
            return False
        try:
            if not (replicas := [one for one in self._together(("begin_update",)) if one]):
                return False
            if replicas != self._replicas:
                self._together(("connect", self._send("invite", replicas)), "connect")
                self._replicas = replicas
            self._together(("transfer", "/start_weight_update"))
            for part in count():
                if (info := self._send("stage", part)) is None:
                    break
                self._together(("transfer", "/update_weights", {"update_info": info}), "broadcast")
            self._together(("transfer", "/finish_weight_update"))
        except _TransferFailed as error:
            self._replicas, self._failures = [], self._failures + 1
            which = "This and all later pushes go" if self._failures == _FAILURES else "This push goes"
            _log.warning("Weights could not be sent from GPU to GPU: %s. %s through files.", error, which)
            return False
        self._failures = 0
        return True

    def _together(self, call: tuple[Any, ...], step: str | None = None) -> list[Any]:
        """The replicas make the call, while the learners take that step."""

        async def tell() -> list[Any] | Exception:  # one that left the loop would cancel all rollouts
            try:
                return await self._samplers.tell(*call)
            except Exception as error:
                return error

        told = self._loop.start(tell())
        if step is not None:
            self._send(step, told=told)
        if isinstance(answers := self._loop.run(told), Exception):
            raise _TransferFailed(first_line(answers))
        return answers

    def _send(self, step: str, *arguments: Any, told: "asyncio.Task[Any] | None" = None) -> Any:
        if isinstance(answer := self._learners.send(step, *arguments), Exception):
            if told is not None and not told.cancel() and isinstance(told.result(), Exception):
                answer = told.result()  # the learners only waited for that replica
            raise _TransferFailed(first_line(answer))
        return answer

    def _keep_helping(self) -> None:
        if self._replicas and (self._helper is None or self._helper.done()):
            self._helper = self._loop.start(self._help_replacements())

    async def _help_replacements(self) -> None:
        """A replica that starts between two direct transfers needs the weights as files."""
        while True:
            await asyncio.sleep(0.2)
            if (versions := self._pushed) and self._store.is_wanted(versions):
                try:
                    done = self._publish(self._store.place_for(versions), versions)
                    if await done if inspect.isawaitable(done) else done:
                        self._store.complete(versions)
                except Exception as error:
                    _log.warning("The weights for a new vLLM could not be written: %s", first_line(error))
                    await asyncio.sleep(30)


class _TransferFailed(EspalierError):
    pass


class InTurns:
    """Learners that wait for the samplers on their GPUs to sleep before they run a model."""

    def __init__(self, learners: Any, pushes: Pushes) -> None:
        self._learners, self._pushes = learners, pushes

    def __getattr__(self, name: str) -> Any:
        method = getattr(self._learners, name)
        return method if name in _WITHOUT_PASSES else self._pushes.learners_turn()(method)
