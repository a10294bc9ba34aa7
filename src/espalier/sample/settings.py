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
    """This inference engine samples replies: `builtin`, `vllm`, or `auto` for vLLM where it can be used."""
    max_rows: Positive = 256
    """At most this many replies are sampled at once."""
    batch_tokens: Positive = 1024
    """One forward pass reads at most this many prompt tokens."""
    cache_gb: Annotated[float, Field(gt=0)] | None = None
    """The KV cache, and on a CPU the packed weights, may take this many GB.

    The default is a third of the free memory.
    """
    command: Annotated[str, Field(pattern=r"\S")] = "vllm serve"
    """This command starts vLLM, which may be in another virtual environment."""
    extra_args: str = ""
    """These arguments are added to vLLM's command."""
    tensor_parallel: Positive = 1
    """One replica of vLLM is split over this many devices."""
    data_parallel: Positive = 1
    """One vLLM server runs this many replicas."""
    expert_parallel: bool = False
    """If true, vLLM spreads the experts of a mixture of experts over its devices."""
    gpu_memory: Annotated[float, Field(gt=0, le=1)] | None = None
    """vLLM takes this share of each GPU. In training, the default is what the memory plan leaves."""
    sleep: bool = True
    """In synchronous training, vLLM gives up its memory while a learner on the same GPU works."""
    transport: Literal["auto", "files"] = "auto"
    """With `auto`, new weights reach vLLM by CUDA IPC within a GPU, and by NCCL between GPUs.

    With `files`, they go through the disk.
    """
    max_gap: Annotated[float, Field(gt=0)] = 0.25
    """vLLM's log-probs may differ from the learner's by this much at the start, or the run stops."""
    nodes: Positive = 1
    """One vLLM server's replicas are spread over this many machines, each of which you start by hand."""
    head_host: str | None = None
    """With several `sampler.nodes`, this is the address of the first."""
    node_rank: Positive | None = None
    """On each further node, this is its number, counted from 1."""
    timeout: Annotated[float, Field(gt=0)] = 3600.0
    """vLLM may take this many seconds to start, and as many for one reply."""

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
