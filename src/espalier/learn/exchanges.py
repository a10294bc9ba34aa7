"""The collectives within a pass of sharded learners, counted so that a broken pass can be finished.

A learner that runs out of memory leaves the others waiting in one of them. Their order is the same in every
pass, so it runs an empty pass that skips those it has already made. Passes that go well pay nothing for this.
"""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

# Private, but the public collectives that these call have other names from one version of torch to the next.
from torch.distributed.fsdp._fully_shard._fsdp_collectives import DefaultAllGather, DefaultReduceScatter

GATHER, _SCATTER, _SWAP = "gather", "scatter", "swap"


class Exchanges:
    def __init__(self) -> None:
        self.made = Counter[str]()
        """Since the learners last agreed on what to do."""
        self.tokens = 1
        """That each learner of the team has in this pass."""
        self._to_skip: Counter[str] | None = None

    def watch(self, module: Any) -> None:
        module.set_custom_all_gather(_Counted(self, GATHER, DefaultAllGather()))
        module.set_custom_reduce_scatter(_Counted(self, _SCATTER, DefaultReduceScatter()))

    @contextmanager
    def skipping_those_made(self) -> Iterator[None]:
        self._to_skip = self.made.copy()
        try:
            yield
        finally:
            self._to_skip = None

    def make(self, kind: str, output: Tensor, collective: Callable[[], Any]) -> Any:
        if self._to_skip is not None and self._to_skip[kind]:
            self._to_skip[kind] -= 1
            output.zero_()
            return None
        work = collective()
        self.made[kind] += 1
        return work

    def swap(self, parts: Tensor, team: Any) -> Tensor:
        """Of [learners, tokens, ...], part i goes to learner i of the team."""
        sent = parts.contiguous()
        if self._to_skip is not None:  # the others expect as many tokens as the broken pass had
            sent = parts.new_zeros(len(parts), self.tokens, *parts.shape[2:])
        received = torch.empty_like(sent)
        self.make(_SWAP, received, lambda: dist.all_to_all_single(received, sent, group=team))
        return received if self._to_skip is None else parts.new_zeros(parts.shape)


class Swap(torch.autograd.Function):
    """`Exchanges.swap`, whose gradient goes back the same way."""

    @staticmethod
    def forward(ctx: Any, parts: Tensor, exchanges: Exchanges, team: Any) -> Tensor:
        ctx.exchanges, ctx.team = exchanges, team
        return exchanges.swap(parts, team)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return ctx.exchanges.swap(gradient, ctx.team), None, None


class _Counted:
    """One of FSDP's collectives."""

    def __init__(self, exchanges: Exchanges, kind: str, collective: Any) -> None:
        self._exchanges, self._kind, self._collective = exchanges, kind, collective
        self.allocate = collective.allocate

    def __call__(self, output_tensor: Tensor, **options: Any) -> Any:
        return self._exchanges.make(
            self._kind, output_tensor, lambda: self._collective(output_tensor, **options)
        )
