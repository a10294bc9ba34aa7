"""Runs a model's own recurrent and convolutional layers over a trie, each run from its parent's state."""

import inspect
from collections import defaultdict
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from espalier.model.trie.layout import Layout, UnsupportedModel
from espalier.model.trie.store import State

_CACHE_NAMES = ("cache", "cache_params", "past_key_values")


class TrieMixer(nn.Module):
    """Shares the parts of the mixer that it stands for, so names and checkpoints are the same."""

    mixer: nn.Module

    def __init__(self, mixer: nn.Module) -> None:
        super().__init__()
        vars(self).update(vars(mixer), mixer=mixer)
        self._cache_name = _cache_name(mixer)

    def forward(self, hidden_states: Tensor, trie_layout: Layout | None = None, **options: Any) -> Tensor:
        if trie_layout is None:
            raise UnsupportedModel("its layers do not pass arguments on to their recurrent parts")
        store, parallel, runs = (
            trie_layout.store,
            trie_layout.parallel,
            trie_layout.runs(hidden_states.device),
        )
        # A state goes through every token, so learners that split a pass each run the whole of this layer.
        hidden = parallel.all_tokens(hidden_states.squeeze(0), len(trie_layout.positions))
        learns = hidden.requires_grad or any(weight.requires_grad for weight in self.parameters())
        states, outputs = [store.load(self, learns and torch.is_grad_enabled()) if store.starts else {}], []
        options = {name: value for name, value in options.items() if name not in _CACHE_NAMES}
        for call in runs.calls:
            cache = _RunCache(_gather([(states[source], rows) for source, rows in call.parents]))
            output = self.mixer.forward(hidden[call.tokens], **options, **{self._cache_name: cache})
            outputs.append(output.flatten(0, 1))
            states.append(cache.after)
        output = torch.cat(outputs).index_select(0, runs.order)
        for call, state in zip(runs.calls, states[1:], strict=True):
            if call.saved is not None:
                rows, saved = call.saved
                output = store.save(self, saved, _gather([(state, rows)]), output)
        return parallel.own_tokens(output)[None]


def wrap_mixers(lm: nn.Module) -> list[TrieMixer]:
    """A mixer is known by its short convolution."""
    for parent in list(lm.modules()):
        for name, child in parent.named_children():
            if hasattr(child, "layer_idx") and any(isinstance(part, nn.Conv1d) for part in child.children()):
                setattr(parent, name, TrieMixer(child))
    return [module for module in lm.modules() if isinstance(module, TrieMixer)]


def unwrap_mixers(lm: nn.Module) -> None:
    for parent in list(lm.modules()):
        for name, child in parent.named_children():
            if isinstance(child, TrieMixer):
                setattr(parent, name, child.mixer)


def _cache_name(mixer: nn.Module) -> str:
    parameters = inspect.signature(mixer.forward).parameters
    return next((name for name in _CACHE_NAMES if name in parameters), _CACHE_NAMES[0])


def _gather(parts: list[tuple[State, Tensor]]) -> State:
    """Copies, which a mixer may write into."""
    rows = [{key: tensor.index_select(0, rows) for key, tensor in state.items()} for state, rows in parts]
    if len(rows) < 2:
        return rows[0] if rows else {}
    return {key: torch.cat([state[key] for state in rows]) for key in rows[0]}


class _RunCache:
    """What a mixer asks of transformers' cache. That one writes in place, which autograd cannot follow."""

    def __init__(self, before: State) -> None:
        self._before = before
        self.after: State = dict(before)  # a decoding kernel may write into its copy of a state

    def has_previous_state(self, layer_idx: int, state_idx: int | None = None) -> bool:
        """This and `layers` are asked in place of the `get_` methods by transformers 5.17, as beside vLLM."""
        return bool(self._before)

    @property
    def layers(self) -> dict[int, SimpleNamespace]:
        recurrent = [self._before.get(("recurrent", 0))]
        layer = SimpleNamespace(record_past=True, conv_states=[None], recurrent_states=recurrent)
        return defaultdict(lambda: layer)

    def get_conv_state(self, layer_idx: int, state_idx: int = 0) -> None:
        """Given one, the mixer would update it in place. Without, it calls `update_conv_state`."""

    def update_conv_state(
        self, inputs: Tensor, layer_idx: int, state_idx: int = 0, *, conv_kernel_size: int
    ) -> Tensor:
        key, length = ("conv", state_idx), inputs.shape[-1]
        if key in self._before:
            whole = torch.cat([self._before[key], inputs], -1)
        else:
            whole = nn.functional.pad(inputs, (conv_kernel_size - 1, 0))
        self.after[key] = whole[..., length:]
        return whole

    def get_recurrent_state(self, layer_idx: int, state_idx: int = 0) -> Tensor | None:
        return self._before.get(("recurrent", state_idx))

    def get_recurrent_states_to_keep(self, layer_idx: int) -> int:
        return 0

    def update_recurrent_state(self, state: Tensor, layer_idx: int, state_idx: int = 0) -> Tensor:
        self.after["recurrent", state_idx] = state
        return state
