"""Many learners on one model: FSDP2 over all its weights, and Ulysses over the tokens of a pass.

Each layer is gathered as a pass reaches it. The loss reads the output layer in chunks whose number differs
between learners, so the weights outside the layers are gathered once for a run of passes.
"""

import gc
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from enum import IntEnum
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn

from espalier.base.errors import EspalierError
from espalier.learn.exchanges import GATHER, Exchanges, Swap
from espalier.model.hardware import is_out_of_memory
from espalier.model.parallel import ParallelContext
from espalier.model.policy import Policy

T = TypeVar("T")


class _Next(IntEnum):
    """What a learner wants to do. All of them do the highest that any wants."""

    WAIT = 0
    GATHER_HEAD = 1
    LEARN = 2
    READ = 3
    GIVE_UP = 4


class OuterWeights(nn.Module):
    """The embeddings, the output layer and all else outside the layers, as one module for FSDP."""

    def __init__(self, owners: Iterable[nn.Module]) -> None:
        super().__init__()
        for number, owner in enumerate(owners):  # without their children, among which may be layers
            self.add_module(str(number), alone := nn.Module())
            alone._parameters = owner._parameters

    def forward(self, anything: Tensor) -> Tensor:
        return anything.clone()

    def scatter_gradient(self) -> None:
        """FSDP does that at the end of a backward pass, for the weights that have one."""
        trained = [weight for weight in self.parameters() if weight.requires_grad]
        for weight in trained:
            weight.grad = torch.zeros_like(weight) if weight.grad is None else weight.grad
        if trained:
            with torch.enable_grad():
                self(trained[0].new_zeros(()).requires_grad_()).backward()


class ShardedContext(ParallelContext):
    def __init__(
        self, policy: Policy, outer: Any, exchanges: Exchanges, device: torch.device, dtype: torch.dtype
    ) -> None:
        """`outer` is the policy's `OuterWeights`."""
        self._policy, self._outer, self._exchanges = policy, outer, exchanges
        self.rank, self.size, self.device, self.dtype = dist.get_rank(), dist.get_world_size(), device, dtype
        self._team: Any = None
        self._doing, self._has_head = _Next.WAIT, False

    def form_teams(self, width: int) -> None:
        self.place, self.width = self.rank % width, width
        self._team = dist.new_subgroups(width)[0] if width > 1 else None

    def gather(self, own: T) -> list[T]:
        return self._gather(own, self.size, None)

    def gather_in_team(self, own: T) -> list[T]:
        return [own] if self._team is None else self._gather(own, self.width, self._team)

    @contextmanager
    def whole_head(self) -> Iterator[None]:
        if self._has_head:
            yield
            return
        self._wait_for(_Next.GATHER_HEAD)
        with self._holding_head():
            yield

    def before_pass(self, tokens: int) -> None:
        self._wait_for(_Next.LEARN if torch.is_grad_enabled() else _Next.READ)
        self._exchanges.tokens = math.ceil(tokens / self.width)

    def wait_for_all(self) -> None:
        self._wait_for(_Next.WAIT)

    def recover(self) -> None:
        if self._doing != _Next.GIVE_UP:  # it was this learner that ran out
            gc.collect()
            _or_refuse(self._finish_broken_pass)
            self._agree(_Next.GIVE_UP)
        self._doing = _Next.WAIT

    def own_tokens(self, tokens: Tensor) -> Tensor:
        return self._padded(tokens).chunk(self.width)[self.place]

    def all_tokens(self, own: Tensor, count: int) -> Tensor:
        if self._team is None:
            return own
        return self._swap(own.expand(self.width, *own.shape)).flatten(0, 1)[:count]

    def to_heads(self, own: Tensor, count: int) -> Tensor:
        if self._team is None:
            return own
        own = own.repeat_interleave(self.width // math.gcd(own.shape[1], self.width), 1)  # few key heads
        return self._swap(own.unflatten(1, (self.width, -1)).transpose(0, 1)).flatten(0, 1)[:count]

    def to_tokens(self, mixed: Tensor) -> Tensor:
        if self._team is None:
            return mixed
        return self._swap(self._padded(mixed).unflatten(0, (self.width, -1))).transpose(0, 1).flatten(1, 2)

    def add_up_gradients(self, weights: Sequence[Tensor]) -> None:
        for weight in weights:
            if weight.grad is not None:
                weight.grad.mul_(self.size)  # FSDP takes the mean

    def _gather(self, own: T, size: int, group: Any) -> list[T]:
        self.wait_for_all()
        found: list[Any] = [None] * size
        dist.all_gather_object(found, own, group)
        return found

    def _wait_for(self, wanted: _Next) -> None:
        """Tries differ in their passes, with and without gradient, and a learner joins those of others."""
        while True:
            self._end_pass()
            self._agree(wanted)
            if self._doing == wanted:
                return
            if self._doing == _Next.GIVE_UP:
                raise torch.OutOfMemoryError("Another learner is out of memory.")
            self._idle()

    def _agree(self, wanted: _Next) -> None:
        dist.all_reduce(highest := torch.tensor([int(wanted)], device=self.device), dist.ReduceOp.MAX)
        self._doing, self._exchanges.tokens = _Next(int(highest)), 1
        self._exchanges.made.clear()

    def _idle(self) -> None:
        """A pass that adds nothing, but takes part in the exchange of every layer's weights."""
        with torch.set_grad_enabled(self._doing == _Next.LEARN):
            features = self._policy.features_of(np.zeros(self.width, dtype=np.int64))
            if features.requires_grad:
                features.backward(torch.zeros_like(features))

    def _end_pass(self) -> None:
        if self._doing == _Next.LEARN:  # after each pass, so that passes add up in fp32 and in shards
            self._outer.scatter_gradient()

    @contextmanager
    def _holding_head(self) -> Iterator[None]:
        self._outer.unshard()
        self._has_head = True
        try:
            yield
        finally:
            self._has_head = False
            self._outer.reshard()

    def _finish_broken_pass(self) -> None:
        """It also takes up the whole gradients that were left half made, which would be counted again."""
        for root in (self._policy.lm.base_model, self._outer):
            if not hasattr(root, "reset_iter_state"):
                raise EspalierError(
                    f"A learner is out of memory, and cannot try again with torch {torch.__version__}. "
                    "Upgrade to 2.13 or lower optim.micro_batch_tokens, and go on with --resume."
                )
            root.reset_iter_state()
        self._exchanges.made[GATHER] += self._doing != _Next.GATHER_HEAD  # the others have the head already
        with self._exchanges.skipping_those_made(), self._holding_head():
            if self._doing in (_Next.LEARN, _Next.READ):
                self._idle()
                self._end_pass()

    def _padded(self, tensor: Tensor) -> Tensor:
        return torch.cat([tensor, tensor.new_zeros(-len(tensor) % self.width, *tensor.shape[1:])])

    def _swap(self, parts: Tensor) -> Tensor:
        return Swap.apply(parts, self._exchanges, self._team)  # type: ignore[no-any-return, no-untyped-call]


def _or_refuse(empty_pass: Callable[[], None]) -> None:
    try:
        empty_pass()
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        raise EspalierError(
            "A learner is out of memory even in a pass of one token. Raise cluster.learners and go on with "
            "--resume, or start a new run with model.lora=true."
        ) from None
