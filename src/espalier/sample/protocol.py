"""What rollouts ask of a sampler, and what they get."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from espalier.chat.choices import Choices
from espalier.model.decoding import Decoding
from espalier.trace.tokens import Tokens


@dataclass(frozen=True)
class Request:
    context: Tokens
    seed: int
    """With the weights, it alone decides the reply."""
    max_tokens: int
    decoding: Decoding = Decoding()  # noqa: RUF009
    stop_ids: frozenset[int] = frozenset()
    choices: Choices | None = None
    """If given, the reply is one of these, whatever `max_tokens` is."""


@dataclass(frozen=True)
class Sample:
    tokens: Sequence[int]
    logprobs: Sequence[float] | None = None
    entropy: float | None = None
    versions: Sequence[tuple[int, int]] = ()
    truncated: bool = False


class Sampler(Protocol):
    async def sample(self, request: Request) -> Sample: ...
