"""A sampler whose replicas are other processes. Requests travel in batches, and replies as they finish.

A request holds only the tokens that it adds to a context which its replica has been sent before.
"""

import asyncio
import os
from array import array
from collections import OrderedDict, defaultdict
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from weakref import WeakKeyDictionary

from ray.exceptions import RayTaskError

from espalier.chat.grammar import Grammar, Source
from espalier.chat.renderer import Renderer
from espalier.cluster.workers import LOST, Worker, own_error
from espalier.sample.pinning import Pins
from espalier.sample.protocol import Request, Sample, Sampler, settle
from espalier.trace.tokens import Tokens

_KEPT_TOKENS = 2**22

SentContexts = WeakKeyDictionary[Tokens, bytes]
"""The keys under which one replica was sent them."""


@dataclass(frozen=True)
class PackedContext:
    """The context of the key `base`, followed by `tail`."""

    key: bytes
    base: bytes | None
    tail: Sequence[int]

    @classmethod
    def of(cls, context: Tokens, sent: SentContexts) -> "PackedContext":
        base, tails = None, []
        for link in context.links():
            if base := sent.get(link):
                break
            tails.append(link.tail)
        key = sent.setdefault(context, os.urandom(16))
        return cls(key, base, array("i", chain.from_iterable(reversed(tails))))


class Contexts:
    """Those that a replica has been sent most recently."""

    def __init__(self) -> None:
        self._kept, self._tokens = OrderedDict[bytes, Tokens](), 0

    def open(self, packed: PackedContext) -> Tokens | None:
        """None if its base is not here, as after a restart."""
        if packed.key not in self._kept:
            if packed.base is not None and packed.base not in self._kept:
                return None
            self._kept[packed.key] = Tokens(packed.tail, self._kept[packed.base] if packed.base else None)
            self._tokens += len(packed.tail)
        self._kept.move_to_end(packed.key)
        context = self._kept[packed.key]
        while self._tokens > _KEPT_TOKENS:
            self._tokens -= len(self._kept.popitem(last=False)[1].tail)
        return context


@dataclass(frozen=True)
class PackedRequest:
    """A request, with what cannot be pickled taken out."""

    request: Request
    context: PackedContext
    grammar: Source | None

    @classmethod
    def of(cls, request: Request, sent: SentContexts) -> "PackedRequest":
        grammar = request.constraint.source if isinstance(request.constraint, Grammar) else None
        bare = replace(
            request, context=Tokens(), watch=None, constraint=None if grammar else request.constraint
        )
        return cls(bare, PackedContext.of(request.context, sent), grammar)

    def opened(self, renderer: Renderer, context: Tokens) -> Request:
        constraint = renderer.grammars.one_call(*self.grammar) if self.grammar else self.request.constraint
        return replace(self.request, context=context, constraint=constraint)


async def serve_requests(
    sampler: Sampler, renderer: Renderer, contexts: Contexts, requests: dict[int, PackedRequest]
) -> AsyncIterator[dict[int, Sample | None]]:
    """None asks for the request again, with its whole context."""

    async def serve(packed: PackedRequest) -> Sample | None:
        context = contexts.open(packed.context)
        return None if context is None else await sampler.sample(packed.opened(renderer, context))

    tasks = {asyncio.ensure_future(serve(packed)): key for key, packed in requests.items()}
    while tasks:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        yield {tasks.pop(task): task.result() for task in done}


class RemoteSampler:
    def __init__(self, replicas: Sequence[Worker], policy: str) -> None:
        self._replicas, self._policy, self._pins = replicas, policy, Pins(len(replicas), os.getpid())
        self._waiting: dict[int, list[tuple[Request, asyncio.Future[Sample | None]]]] = {}
        self._sent = defaultdict[int, SentContexts](WeakKeyDictionary)
        self._sending: set[asyncio.Task[None]] = set()
        self.tokens_computed = 0

    async def sample(self, request: Request) -> Sample:
        with self._pins.using(request.session) as replica:
            while (sample := await self._queue(replica, request)) is None:
                for link in request.context.links():
                    self._sent[replica].pop(link, None)
            return _as_watched(sample, request)

    def release(self) -> None:
        self.tokens_computed = 0
        self._waiting.clear()

    def _queue(self, replica: int, request: Request) -> asyncio.Future[Sample | None]:
        if replica not in self._waiting:
            self._sending.add(task := asyncio.create_task(self._send(replica)))
            task.add_done_callback(self._sending.discard)
        future = asyncio.get_running_loop().create_future()
        self._waiting.setdefault(replica, []).append((request, future))
        return future

    async def _send(self, replica: int) -> None:
        await settle(lambda: len(self._waiting.get(replica, ())))
        worker, left, losses = self._replicas[replica], dict(enumerate(self._waiting.pop(replica, ()))), 0
        try:
            while left:
                try:
                    sent = self._sent[replica]
                    requests = {key: PackedRequest.of(request, sent) for key, (request, _) in left.items()}
                    async for reference in worker.handle.stream.remote("sample", self._policy, requests):
                        samples, computed = await reference
                        self.tokens_computed += computed
                        for key, sample in samples.items():
                            if not (future := left.pop(key)[1]).done():
                                future.set_result(sample)
                except LOST as error:
                    await worker.wait_for_return(losses := losses + 1, error)
                    self._sent[replica].clear()
        except Exception as error:
            for _, future in left.values():
                if not future.done():
                    future.set_exception(own_error(error) if isinstance(error, RayTaskError) else error)


def _as_watched(sample: Sample, request: Request) -> Sample:
    """The watch cannot travel, so it is shown the finished reply, which is cut where it would have ended."""
    so_far: list[int] = []
    for token in sample.tokens if request.watch else ():
        so_far.append(token)
        if request.watch and request.watch(so_far):
            spans = [span for span in sample.versions if span[0] < len(so_far)]
            logprobs = sample.logprobs and sample.logprobs[: len(so_far)]
            routing = sample.routing if len(so_far) == len(sample.tokens) else None
            return Sample(tuple(so_far), logprobs, sample.entropy, spans, routing=routing)
    return sample
