"""The `sampler` section of a config."""

from typing import Annotated

from pydantic import Field

from espalier.base.settings import Positive, Settings


class SamplerSettings(Settings):
    max_rows: Positive = 256
    """The most replies that are drawn at once."""
    batch_tokens: Positive = 1024
    """The most prompt tokens in one forward pass."""
    cache_gb: Annotated[float, Field(gt=0)] | None = None
    """The memory for cached prefixes. By default, a third of what is free."""
