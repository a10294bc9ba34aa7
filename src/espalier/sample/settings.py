"""The `sampler` section of a config."""

import shlex
from dataclasses import dataclass
from typing import Annotated, Literal, Self

from pydantic import Field, field_validator, model_validator

from espalier.base.settings import Positive, Settings


@dataclass(frozen=True)
class EngineTraits:
    """All that the rest of Espalier asks about a kind of sampler."""

    keys: tuple[str, ...]
    """The settings that it reads."""
    shares_weights: bool = False
    """In one process it samples from the learner's own model. Otherwise it is sent new weights."""
    reads_checkpoints: bool = False
    """It is sent a folder that transformers would load, and not the trained tensors alone."""
    has_grammars: bool = True
    has_many_models: bool = True


_OF_SERVERS = ("command", "extra_args", "timeout", "gpu_memory", "sleep", "nodes", "head_host", "node_rank")
ENGINE_TRAITS = {
    "builtin": EngineTraits(("max_rows", "batch_tokens", "cache_gb"), shares_weights=True),
    "vllm": EngineTraits(
        ("max_rows", *_OF_SERVERS, "tensor_parallel", "data_parallel", "expert_parallel"),
        reads_checkpoints=True,
        has_grammars=False,
        has_many_models=False,
    ),
}


class SamplerSettings(Settings):
    name: Literal["builtin", "vllm"] = "builtin"
    """The engine that draws replies."""
    max_rows: Positive = 256
    """The most replies that are drawn at once."""
    batch_tokens: Positive = 1024
    """The most prompt tokens in one forward pass."""
    cache_gb: Annotated[float, Field(gt=0)] | None = None
    """The memory for cached prefixes and a CPU's packed weights. By default, a third of what is free."""
    command: Annotated[str, Field(pattern=r"\S")] = "vllm serve"
    """What starts vLLM."""
    extra_args: str = ""
    """More arguments for it."""
    tensor_parallel: Positive = 1
    """The devices that one replica of vLLM is split over."""
    data_parallel: Positive = 1
    """The replicas in one vLLM server."""
    expert_parallel: bool = False
    """Spread a mixture's experts over those devices."""
    gpu_memory: Annotated[float, Field(gt=0, le=1)] | None = None
    """vLLM's share of each GPU."""
    sleep: bool = True
    """In synchronous training, vLLM gives up its memory while a learner on the same GPU works."""
    nodes: Positive = 1
    """The machines that one server's data-parallel replicas are spread over, each started by hand."""
    head_host: str | None = None
    """With several `nodes`, the address of the first."""
    node_rank: Positive | None = None
    """On each further node, its number."""
    timeout: Annotated[float, Field(gt=0)] = 3600.0
    """The seconds that vLLM may take to start, or over one reply."""

    @property
    def engine(self) -> EngineTraits:
        return ENGINE_TRAITS[self.name]

    @property
    def devices(self) -> int:
        return self.tensor_parallel * self.data_parallel

    @field_validator("command", "extra_args")
    @classmethod
    def _splits_into_words(cls, text: str) -> str:
        shlex.split(text)
        return text

    @model_validator(mode="after")
    def _fits_the_engine(self) -> Self:
        for key, field in type(self).model_fields.items():
            if key not in ("name", *self.engine.keys) and getattr(self, key) != field.default:
                owner = next(name for name, traits in ENGINE_TRAITS.items() if key in traits.keys)
                raise ValueError(
                    f"sampler.{key} has no effect on {self.name}. Remove it, or set sampler.name={owner}"
                )
        if self.nodes > 1 and (self.data_parallel % self.nodes or not self.head_host):
            raise ValueError(
                f"sampler.nodes={self.nodes} needs sampler.head_host, and must divide "
                f"sampler.data_parallel={self.data_parallel}"
            )
        return self
