"""The sizes of one model, from its config. It is built and run on the meta device, which holds no data."""

import logging
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers.modeling_layers import GradientCheckpointingLayer

from espalier.model.cpu.norm import use_cpu_norms
from espalier.model.load import freeze
from espalier.model.lora import add_lora, text_modules
from espalier.model.policy import HIDDEN, Policy
from espalier.model.settings import ModelSettings
from espalier.model.source import empty_model
from espalier.model.trie.attention import IMPLEMENTATION
from espalier.model.trie.kernels import AttentionOptions
from espalier.model.trie.layout import Layout, UnsupportedModel
from espalier.model.trie.mixers import wrap_mixers
from espalier.model.trie.store import Saved, State, Store
from espalier.trace.trie import Branch

_log = logging.getLogger(__name__)

_TOKENS = 128
"""Two chunks of a recurrent layer, so that the state between them is counted."""


@dataclass(frozen=True)
class Count:
    """Of weights."""

    trained: int
    frozen: int

    @classmethod
    def of(cls, parameters: Iterable[nn.Parameter]) -> "Count":
        own = set(parameters)
        trained = sum(one.numel() for one in own if one.requires_grad)
        return cls(trained, sum(one.numel() for one in own) - trained)

    @property
    def all(self) -> int:
        return self.trained + self.frozen


@dataclass(frozen=True)
class Footprint:
    weights: Count
    outer: Count
    """Those outside the layers: the embeddings and the output layer."""
    layer: Count
    """Those of the largest layer."""
    largest_trained: int
    """The numbers in one tensor."""
    config: Any
    has_adapter: bool
    can_recompute: bool
    is_flat: bool
    """As far as is known without weights."""
    kept_in_mixers: float
    """The share of `kept` in recurrent layers, which learners do not split."""
    kept: float
    """The bytes that the backward pass keeps. This and the next four are for one token."""
    kept_in_layer: float
    """The most that one layer keeps."""
    working: float
    """What a layer needs only while it runs."""
    hidden: float
    keys_and_values: float
    state: float
    """Of all recurrent layers, for one sequence."""


_known: dict[object, Footprint] = {}


def footprint(
    settings: ModelSettings, device: str, dtype: torch.dtype, *, key: str, trained: bool
) -> Footprint:
    """`key` is the section that names the model, and `device` is cpu or cuda."""
    config, build = empty_model(settings.name, settings.revision, key)
    shaping = settings.lora, settings.freeze, settings.layout
    label = repr((config.to_json_string(), shaping, device, dtype, key, trained))
    if label not in _known:
        with torch.device("meta"):
            lm = build(dtype).eval().requires_grad_(trained)
            lm.name_or_path = settings.name
            if settings.lora:
                add_lora(lm, settings, None, 0)
        if trained:
            freeze(lm, settings.freeze, f"{key}.freeze")
        is_encoder = key == "critic" and not hasattr(lm, "score")
        _known[label] = _measure(lm, settings, device, dtype, is_encoder=is_encoder)
    return _known[label]


def _measure(
    lm: Any, settings: ModelSettings, device: str, dtype: torch.dtype, *, is_encoder: bool
) -> Footprint:
    config, modules = lm.config.get_text_config(), text_modules(lm).values()
    layers = [module for module in modules if isinstance(module, GradientCheckpointingLayer)]
    inner = {
        one
        for layer in lm.modules()
        if isinstance(layer, GradientCheckpointingLayer)
        for one in layer.parameters()
    }
    widths = [_widths(layer, config) for layer in layers or [lm.base_model]]
    hidden = lm.get_input_embeddings().weight.shape[1] * dtype.itemsize
    mixers = wrap_mixers(lm)
    is_flat = settings.layout == "flat" or is_encoder or not (mixers or lm._supports_attention_backend)
    meter = _Meter(lm, layers, mixers)
    try:
        if device == "cpu" and not is_flat:
            use_cpu_norms(lm)
        meter.run(copies_output=device == "cuda" and dtype == torch.bfloat16)
        sizes = {name: size / _TOKENS for name, size in meter.bytes.items()}
        kept_in_layer, state = meter.most_in_layer / _TOKENS, meter.bytes["state"]
    except Exception as error:  # a model's code may read its tensors, or call a GPU's kernels
        _log.debug("%s does not run without weights: %r", settings.name, error)
        is_flat |= isinstance(error, UnsupportedModel)
        # Without a pass to count, every number that meets a matrix is taken to be kept in fp32.
        sizes = {"kept": 4 * sum(widths), "keys": _keys_and_values(config) * dtype.itemsize}
        kept_in_layer, state = 4 * max(widths), 0
    return Footprint(
        weights=Count.of(lm.parameters()),
        outer=Count.of(
            one for module in modules for one in module.parameters(recurse=False) if one not in inner
        ),
        layer=max((Count.of(layer.parameters()) for layer in layers or [lm]), key=lambda count: count.all),
        largest_trained=max((one.numel() for one in lm.parameters() if one.requires_grad), default=0),
        config=config,
        has_adapter=settings.lora is not None,
        can_recompute=bool(lm.supports_gradient_checkpointing),
        is_flat=is_flat,
        kept=sizes.get("kept", 0),
        kept_in_layer=kept_in_layer,
        kept_in_mixers=sizes.get("mixers", 0) / (sizes.get("kept") or 1),
        working=max(max(widths) * dtype.itemsize, kept_in_layer / 2),
        hidden=hidden,
        keys_and_values=sizes.get("keys", 0),
        state=state,
    )


def _keys_and_values(config: Any) -> int:
    if not (heads := getattr(config, "num_attention_heads", None)):
        return 0
    kinds = getattr(config, "layer_types", None) or ["full_attention"] * config.num_hidden_layers
    attending = sum(kind in ("full_attention", "sliding_attention") for kind in kinds)
    size = getattr(config, "head_dim", None) or config.hidden_size // heads
    return int(attending * 2 * (getattr(config, "num_key_value_heads", None) or heads) * size)


def _widths(layer: nn.Module, config: Any) -> int:
    """The numbers that one token puts into a layer's matrices and gets out. Experts are stacked matrices."""
    chosen = getattr(config, "num_experts_per_tok", None) or 1
    return sum(
        sum(weight.shape[-2:]) * (chosen if "experts" in name else 1)
        for name, weight in layer.named_parameters()
        if weight.dim() > 1 and "lora_" not in name
    )


class _Meter(Store):
    """Adds up the bytes of one pass. A layer that is like an earlier one is counted without being run."""

    def __init__(self, lm: Any, layers: Iterable[nn.Module], mixers: Iterable[nn.Module]) -> None:
        super().__init__(stops={_TOKENS - 1: 0})
        self.bytes, self.most_in_layer = Counter[str](), 0
        self._lm, self._storages = lm, {one.untyped_storage() for one in lm.parameters()}
        self._results: dict[object, tuple[Any, Counter[str]]] = {}
        for layer in layers:
            layer.forward = partial(self._run_layer, layer, layer.forward)
        for mixer in mixers:
            mixer.forward = partial(self._run_mixer, mixer.forward)

    def run(self, *, copies_output: bool) -> None:
        self._lm.set_attn_implementation(IMPLEMENTATION)
        layout = (_CopyingLayout if copies_output else Layout)([Branch(np.arange(_TOKENS), 0)], self)
        with (
            torch.enable_grad(),
            torch.autograd.graph.saved_tensors_hooks(self._keep, lambda _: torch.empty(0)),
        ):
            Policy(self._lm, None).hidden(np.zeros(_TOKENS, dtype=np.int64), layout)

    def join(self, name: object, own: Tensor) -> Tensor:
        self.bytes["keys"] += own.nbytes * (name != HIDDEN)
        return own

    def save(self, name: object, saved: Saved, state: State, output: Tensor) -> Tensor:
        self.bytes["state"] += sum(part.nbytes for part in state.values())
        return output

    def _keep(self, tensor: Tensor) -> None:
        if (storage := tensor.untyped_storage()) not in self._storages:
            self._storages.add(storage)
            self.bytes["kept"] += storage.nbytes()

    def _run_layer(
        self, layer: nn.Module, forward: Callable[..., Any], hidden: Tensor, *args: Any, **kwargs: Any
    ) -> Any:
        weights = [(name, one.shape, one.requires_grad) for name, one in layer.named_parameters()]
        switches = [
            value for one in layer.modules() for value in vars(one).values() if isinstance(value, bool | str)
        ]
        if (kind := (hidden.requires_grad, *weights, *switches)) in self._results:
            self.bytes += self._results[kind][1]
        else:
            before = self.bytes.copy()
            output = forward(hidden.clone(), *args, **kwargs)
            self._results[kind] = output, self.bytes - before
            self.most_in_layer = max(self.most_in_layer, self.bytes["kept"] - before["kept"])
        return self._results[kind][0]

    def _run_mixer(self, forward: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
        before, output = self.bytes["kept"], forward(*args, **kwargs)
        self.bytes["mixers"] += self.bytes["kept"] - before
        return output


class _CopyingLayout(Layout):
    """FlexAttention keeps its result head by head, and the next layer keeps a copy token by token."""

    def attend(self, query: Tensor, keys: Tensor, values: Tensor, options: AttentionOptions) -> Tensor:
        return super().attend(query, keys, values, options).clone()
