"""The `model` section of a config."""

from typing import Annotated, Literal

from pydantic import Field, field_validator

from espalier.base.locations import ModelName
from espalier.base.settings import Positive, Settings, Several


class LoraSettings(Settings):
    rank: Positive = 16
    """Each adapter has this rank, which peft calls `r`."""
    alpha: Annotated[float, Field(gt=0)] = 32
    """An adapter's output is scaled by alpha divided by the rank."""
    targets: tuple[str, ...] | None = None
    """Layers whose names end in one of these get adapters.

    The default is every linear layer but the output.
    """
    last_layers: Positive | None = None
    """Only this many of the model's final layers get adapters, so that the backward pass ends early."""


class ModelSettings(Settings):
    name: ModelName = "HuggingFaceTB/SmolLM2-135M-Instruct"
    """The run starts from this model, which is a name on the Hugging Face hub or a folder."""
    revision: str | None = None
    """The model is loaded from this branch, tag or commit on the hub."""
    device: Annotated[str, Field(pattern=r"^(auto|cpu|cuda(:\d+)?)$")] = "auto"
    """The model runs on `cpu`, `cuda` or `cuda:N`. `auto` takes a GPU if there is one."""
    precision: Literal["auto", "fp32", "bf16"] = "auto"
    """Matrix products run in `fp32` or `bf16`. `auto` is bf16 where the processor supports it."""
    layout: Literal["auto", "trie", "flat"] = "auto"
    """`trie` computes shared prefixes once, and `flat` uses an ordinary padded batch.

    `auto` is `trie` unless the model cannot run that way.
    """
    lora: LoraSettings | None = None
    """If this is `true` or has keys of its own, the run trains LoRA adapters in place of all weights."""
    freeze: Several[str] = ()
    """These weights are not trained. Give `embeddings`, or patterns of names such as `*.layers.0.*`."""
    replay_routing: bool = False
    """If true, the learner of a mixture of experts uses the experts that the sampler chose."""

    @field_validator("lora", mode="before")
    @classmethod
    def _accept_a_switch(cls, lora: object) -> object:
        return ({} if lora else None) if isinstance(lora, bool) else lora
