"""From settings to a policy."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from espalier.base.allocator import return_freed_memory
from espalier.base.errors import InputError
from espalier.model.adapters import Adapter
from espalier.model.checks import check_embeds
from espalier.model.cpu.linear import use_cpu_linear
from espalier.model.cpu.norm import use_cpu_norms
from espalier.model.hardware import pick_device, pick_dtype
from espalier.model.layout_checks import check_flat_rows, move_to_trie
from espalier.model.lora import add_lora, text_modules
from espalier.model.policy import Policy
from espalier.model.routers import Routers
from espalier.model.settings import ModelSettings
from espalier.model.source import (
    find_adapter,
    merged,
    own_generation,
    read_model,
    read_tokenizer,
    read_value_model,
)
from espalier.model.text_config import text_source
from espalier.model.value import ValueModel

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Weights:
    """Where a model is read from, and the precision that it is to be kept in."""

    name: str
    revision: str | None
    dtype: torch.dtype
    to_merge: Adapter | None

    def read(self) -> Any:
        if self.to_merge:
            return merged(read_model(self.name, self.revision, torch.float32), self.to_merge)
        return read_model(self.name, self.revision, self.dtype)


class Placement:
    """Where a model's weights go: here whole onto one device, and in `learn/shard_loading.py` into shards."""

    def read(self, weights: Weights, device: torch.device) -> Any:
        _cast(lm := weights.read(), device, weights.dtype)
        return lm

    @contextmanager
    def placing(self, policy: Policy, device: torch.device, dtype: torch.dtype) -> Iterator[None]:
        """Once it is known what is trained. Within it, the model runs as it would alone."""
        _make_masters(policy, dtype)
        yield


def load_policy(
    settings: ModelSettings,
    *,
    trainable: bool = False,
    checkpoint: Path | None = None,
    adapted: bool = False,
    seed: int = 0,
    placement: Placement | None = None,
) -> Policy:
    """The model that the settings name, or `checkpoint`: whole weights, or an adapter of that model."""
    device = pick_device(settings.device)
    dtype = pick_dtype(settings.precision, device)
    lora = settings.lora if trainable or checkpoint or adapted else None
    loaded_as = torch.float32 if trainable and not lora else dtype  # weights that become masters
    start = find_adapter(str(checkpoint)) if checkpoint else None
    name, revision = (
        (str(checkpoint), None) if checkpoint and not start else (settings.name, settings.revision)
    )
    tokenizer = read_tokenizer(*text_source(settings, checkpoint))
    placement = placement or Placement()
    lm = placement.read(Weights(name, revision, loaded_as, None if lora else start), device)
    policy = Policy(lm, tokenizer)
    if device.type == "cpu":
        use_cpu_linear(policy.lm)
    if lora:
        policy.adapter = add_lora(lm, settings, start, seed)
        lm.generation_config = (start and own_generation(start.folder)) or lm.generation_config
    check_embeds(tokenizer.name_or_path, lm, tokenizer)
    if trainable:
        freeze(policy.lm, settings.freeze)
    else:
        policy.lm.requires_grad_(False)
    policy.lm.eval()  # dropout would give the sampler and the learner different log-probs
    routers = Routers(policy.lm) if settings.replay_routing else None
    with placement.placing(policy, device, dtype):
        _choose_layout(policy, settings)
        if not policy.uses_trie:
            check_flat_rows(policy)
        elif device.type == "cpu":
            use_cpu_norms(policy.lm)
    policy.routers = routers
    return policy


def load_value_model(settings: ModelSettings, checkpoint: Path | None = None) -> ValueModel:
    """Trainable. A new one values every text at 0."""
    device = pick_device(settings.device)
    name, revision = (str(checkpoint), None) if checkpoint else (settings.name, settings.revision)
    tokenizer = read_tokenizer(name, revision, "critic.name")
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        model = ValueModel(read_value_model(name, revision).eval(), tokenizer)
        _cast(model.lm, device, torch.float32)
        head = model.head.weight.data.clone()
        model.head.weight.data.normal_()  # the check of the trie needs values that differ
    if hasattr(model.lm, "score") and settings.layout != "flat":  # the head of a causal model
        move_to_trie(model)
    model.head.weight.data.copy_(head)
    for parameter in () if checkpoint else model.head.parameters():
        parameter.data.zero_()
    freeze(model.lm, settings.freeze, "critic.freeze")
    _make_masters(model, pick_dtype(settings.precision, device))
    return model


def share_frozen_weights(policy: Policy, other: Policy) -> None:
    """Drops `policy`'s copy of the base model, which the two have in common."""
    theirs = {name.replace(".base_layer", ""): p for name, p in other.lm.named_parameters()}
    for name, parameter in policy.lm.named_parameters():
        if "lora_" not in name:
            parameter.data = theirs[name.replace(".base_layer", "")].data


def load_trained(policy: Policy, weights: Mapping[str, Tensor], version: int) -> None:
    """Takes on the `masters` of a learner elsewhere."""
    parameters = dict(policy.lm.named_parameters())
    # A checkpoint may hold only the text half of a multimodal model, under shorter names.
    parameters |= {name.replace(".language_model.", "."): own for name, own in parameters.items()}
    with torch.no_grad():
        for name, tensor in weights.items():
            parameters[name].copy_(tensor)
    policy.version = version


def _cast(lm: Any, device: torch.device, dtype: torch.dtype) -> None:
    """Buffers keep their precision: rotary frequencies in bf16 would move every position."""
    for parameter in lm.parameters():
        # The copy also frees a parameter from the file that it may be mapped from.
        parameter.data = parameter.data.to(device, dtype, copy=True)
    lm.to(device)
    return_freed_memory()  # transformers' threads read into heaps of their own, which nothing would use again


def freeze(lm: Any, patterns: tuple[str, ...], key: str = "model.freeze") -> None:
    named = dict(lm.named_parameters())
    if lm.get_output_embeddings() is not None:  # a policy, whose towers get no gradient from text
        text = {own for module in text_modules(lm).values() for own in module.parameters(recurse=False)}
        for parameter in set(named.values()) - text:
            parameter.requires_grad_(False)
    for pattern in patterns:
        matches = [parameter for name, parameter in named.items() if fnmatchcase(name, pattern)]
        if pattern == "embeddings":
            layers = filter(None, (lm.get_input_embeddings(), lm.get_output_embeddings()))
            matches = [parameter for layer in layers for parameter in layer.parameters()]
        if not matches:
            example = list(named)[len(named) // 2]
            raise InputError(f"{key}: {pattern} matches no weight. Their names are like {example}.")
        for parameter in matches:
            parameter.requires_grad_(False)
    if not any(parameter.requires_grad for parameter in named.values()):
        raise InputError(f"{key} leaves no weight to train. Remove a pattern.")


def _make_masters(policy: Policy, dtype: torch.dtype) -> None:
    for name, parameter in policy.lm.named_parameters():
        stays = dtype == torch.float32 or policy.adapter is not None
        if parameter.requires_grad:
            policy.masters[name] = parameter if stays else parameter.data
        if not stays:
            parameter.data = parameter.data.to(dtype)


def _choose_layout(policy: Policy, settings: ModelSettings) -> None:
    if settings.layout == "flat":
        policy.flat_because = "model.layout=flat"
        return
    move_to_trie(policy)
    if not policy.uses_trie:
        problem = f"{settings.name} cannot share prefixes: {policy.flat_because}."
        if settings.layout == "trie":
            raise InputError(f"{problem} Set model.layout=auto.")
        _log.warning("%s It runs on flat rows, which is slower.", problem)
