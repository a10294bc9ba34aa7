"""The `sampler` section of a config."""

import shlex
import shutil
import sysconfig
from dataclasses import dataclass
from pathlib import Path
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
    has_many_models: bool = True
    has_own_models: bool = False
    """It computes with other code than the learner does, so each push must be proved."""


_OF_SERVERS = ("command", "extra_args", "timeout", "nodes", "head_host", "node_rank")
_BESIDE_LEARNERS = ("gpu_memory", "sleep", "transport", "max_gap")
ENGINE_TRAITS = {
    "builtin": EngineTraits(("max_rows", "batch_tokens", "cache_gb"), shares_weights=True),
    "vllm": EngineTraits(
        ("max_rows", *_OF_SERVERS, *_BESIDE_LEARNERS, "tensor_parallel", "data_parallel", "expert_parallel"),
        reads_checkpoints=True,
        has_many_models=False,
        has_own_models=True,
    ),
}


class SamplerSettings(Settings):
    name: Literal["builtin", "vllm", "auto"] = "builtin"
    """The engine that draws replies. `auto` is vllm where it is installed and can be used."""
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
    """vLLM's share of each GPU. In training, by default what the memory plan leaves."""
    sleep: bool = True
    """In synchronous training, vLLM gives up its memory while a learner on the same GPU works."""
    transport: Literal["auto", "files"] = "auto"
    """How whole weights reach vLLM. On GPUs `auto` uses CUDA IPC within a card, and NCCL between cards."""
    max_gap: Annotated[float, Field(gt=0)] = 0.25
    """The most that rounding may be taken to explain between vLLM's log-probs and the learner's."""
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

    def program(self) -> str | None:
        """That of `command`, on the PATH or in the environment that Espalier runs in."""
        name = Path(shlex.split(self.command)[0]).expanduser()
        return shutil.which(name) or shutil.which(name, path=sysconfig.get_path("scripts"))

    def resolved(self, *, suits_vllm: bool) -> "SamplerSettings":
        """`auto` as an engine, without the other one's keys. A `command` that was given must exist."""
        is_installed = self.program() or self.command != SamplerSettings().command
        name = "vllm" if suits_vllm and is_installed else "builtin"
        own = {key: getattr(self, key) for key in ENGINE_TRAITS[name].keys if key in self.model_fields_set}
        return SamplerSettings.model_validate({"name": name, **own})

    @field_validator("command", "extra_args")
    @classmethod
    def _splits_into_words(cls, text: str) -> str:
        shlex.split(text)
        return text

    @model_validator(mode="after")
    def _fits_the_engine(self) -> Self:
        for key, field in type(self).model_fields.items() if self.name != "auto" else ():
            if key not in ("name", *self.engine.keys) and getattr(self, key) != field.default:
                owner = next(name for name, traits in ENGINE_TRAITS.items() if key in traits.keys)
                raise ValueError(
                    f"sampler.{key} has no effect on {self.name}. Remove it, or set sampler.name={owner}"
                )
        if self.node_rank and 1 < self.nodes <= self.node_rank:
            raise ValueError(
                f"sampler.node_rank={self.node_rank} is past the last node. Set it from 1 to {self.nodes - 1}"
            )
        if self.nodes > 1 and (self.data_parallel % self.nodes or not self.head_host):
            raise ValueError(
                f"sampler.nodes={self.nodes} needs sampler.head_host, and must divide "
                f"sampler.data_parallel={self.data_parallel}"
            )
        return self
