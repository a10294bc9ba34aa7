"""The processes that share the work on one model: here one, and in `learn/sharding.py` many."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import TypeVar

import torch
from torch import Tensor

T = TypeVar("T")


class ParallelContext:
    """Every process makes the same calls, each with its own share of the decisions, which may be empty.

    The processes of a team split the tokens of each pass, and have the same share.
    """

    rank, size = 0, 1
    place, width = 0, 1
    """Within the team."""
    device: torch.device | None = None
    dtype: torch.dtype | None = None
    """Those of a pass, where the weights may be kept otherwise."""

    def gather(self, own: T) -> list[T]:
        return [own]

    def gather_in_team(self, own: T) -> list[T]:
        return [own]

    def gather_shares(self, own: T) -> list[T]:
        """One for each share."""
        return self.gather(own)[:: self.width]

    def total(self, own: float) -> float:
        """Over all shares."""
        return sum(self.gather_shares(own))

    def for_any(self, own: object) -> bool:
        return any(self.gather(bool(own)))

    def whole_head(self) -> AbstractContextManager[None]:
        """Within it the weights outside the layers are whole, so each process may make logits as it likes."""
        return nullcontext()

    def before_pass(self, tokens: int) -> None:
        """Each forward pass is announced, so that the processes can keep in step."""

    def wait_for_all(self) -> None:
        """Raises if another process has run out of memory."""

    def recover(self) -> None:
        """After any process ran out of memory, each calls it, and they are in step again."""

    def own_tokens(self, tokens: Tensor) -> Tensor:
        """This process's part of a pass."""
        return tokens

    def all_tokens(self, own: Tensor, count: int) -> Tensor:
        return own

    def to_heads(self, own: Tensor, count: int) -> Tensor:
        """From [some tokens, all heads, size] to [all `count` tokens, some heads, size]."""
        return own

    def to_tokens(self, mixed: Tensor) -> Tensor:
        return mixed

    def add_up_gradients(self, weights: Sequence[Tensor]) -> None:
        pass


ALONE = ParallelContext()


def own_rows(count: int, rank: int, size: int) -> slice:
    """Those of a weight that FSDP gives to one of `size` processes. The last ones may get none."""
    each = -(-count // size)
    return slice(min(count, rank * each), min(count, (rank + 1) * each))
