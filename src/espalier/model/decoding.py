"""How tokens are drawn from logits. It is apart from the tensor code so that it needs no torch."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Decoding:
    temperature: float = 1.0
    """0 always takes the likeliest token."""
    top_k: int | None = None
    top_p: float = 1.0
