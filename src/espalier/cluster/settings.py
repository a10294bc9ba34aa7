"""The `cluster` section of a config."""

import math
import re
from typing import Annotated, Literal, Self

from pydantic import Field, field_validator, model_validator

from espalier.base.locations import LocalPath
from espalier.base.settings import Count, Positive, Settings


class ClusterSettings(Settings):
    learners: Positive = 1
    """The model is sharded with FSDP2 over this many training processes. Above 1, Ray runs them."""
    sequence_parallel: Positive = 1
    """This many learners split the tokens of one forward pass between them."""
    samplers: Count = 0
    """Ray runs this many replicas of the inference engine. A run on Ray always has at least one."""
    rollout_workers: Count | None = None
    """This many Ray processes run the environments, and at 0 the command's own process does.

    The default is 0, except in training with `cluster.address`, which has one for every 8 samplers, and at
    most 8, on the command's node.
    """
    pools: Literal["shared", "separate"] = "shared"
    """With `shared`, samplers use the learners' devices. With `separate`, they have their own."""
    address: str | None = None
    """The run joins the Ray cluster at this address, which is HOST:PORT or `auto`."""
    scratch: LocalPath | None = None
    """Weights and traces pass between processes through this folder, so every node must see it."""
    timeout: Annotated[float, Field(gt=0)] = 600.0
    """A process that has been silent for this many seconds counts as lost."""
    max_restarts: Count = 3
    """One piece of work is started again at most this many times after its process was lost."""

    @property
    def start_timeout(self) -> float:
        """A process is silent while it imports its libraries, which takes long on a busy machine."""
        return max(self.timeout, 300.0)

    def count_rollout_workers(self, *, trains: bool) -> int:
        if self.rollout_workers is not None:
            return self.rollout_workers
        return min(8, math.ceil(max(1, self.samplers) / 8)) if trains and self.address else 0

    @property
    def plays_on_ray(self) -> bool:
        return bool(self.samplers or self.rollout_workers or self.address)

    @property
    def trains_on_ray(self) -> bool:
        return self.plays_on_ray or self.learners > 1 or self.pools == "separate"

    @field_validator("address")
    @classmethod
    def _is_host_and_port(cls, address: str | None) -> str | None:
        if address not in (None, "auto") and not re.fullmatch(r"[^/\s]+:\d{1,5}", address or ""):
            raise ValueError("write the head's HOST:PORT, or auto")
        return address

    @model_validator(mode="after")
    def _divides(self) -> Self:
        if self.learners % self.sequence_parallel:
            raise ValueError(
                f"cluster.sequence_parallel={self.sequence_parallel} does not divide "
                f"cluster.learners={self.learners}. Change one"
            )
        return self
