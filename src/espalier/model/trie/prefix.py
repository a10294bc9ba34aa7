"""Joins the segments of a trie, so that their gradients add up to that of the whole.

Segments run last to first. Each sees its ancestors' keys, values and hidden states, and the recurrent states
that its branches start from, as stored tensors. The gradient that reaches those is stored too, and is
added in when their own segment's turn comes. Only one path, the prefix, is ever stored, and its nodes cost
one more forward pass without gradient.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from espalier.model.transfer import to_device
from espalier.model.trie.store import Saved, State, Store
from espalier.trace.trie import Branch, Segment


class Prefix:
    def __init__(self, segments: Sequence[Segment]) -> None:
        self.values: dict[object, Tensor] = {}
        self.states: dict[int, dict[object, State]] = defaultdict(dict)
        """By the trie's number of a node, and by layer. They gather their own gradients."""
        self.forks = [int(one.nodes[node]) for one in segments for node in _starts(one.branches)]
        """The nodes that a branch of a later segment hangs from."""
        self._gradients: dict[object, Tensor] = {}
        self._owed: dict[object, Tensor] = {}
        self._owed_to = np.empty(0, dtype=np.int64)

    def enter(self, segment: Segment) -> int:
        """Move on to the segment before the last one. Returns how many of its ancestors are stored."""
        depth = len(segment.ancestors)
        kept = int((segment.handed_on < depth).sum())
        self._owed_to = segment.handed_on[kept:] - depth
        # Copies, as a view would keep each old gradient beside the new one.
        self._owed = {name: gradient[kept:].clone() for name, gradient in self._gradients.items()}
        self.values = {name: values[:kept] for name, values in self.values.items()}
        self._gradients = {name: gradient[:kept] for name, gradient in self._gradients.items()}
        for node in set(self.states) - set(np.intersect1d(segment.nodes, self.forks).tolist()):
            del self.states[node]
        return kept

    def settle(self, name: object, gradient: Tensor) -> Tensor:
        """Stores the ancestors' part of a gradient, and adds what later segments stored to the rest."""
        depth = len(self.values[name])
        # A shared prefix collects from many segments, which bf16 would round each time.
        collected = gradient[:depth].to(torch.float32, copy=True)
        if (earlier := self._gradients.get(name)) is not None:
            collected[: len(earlier)] += earlier
        self._gradients[name] = collected
        if (owed := self._owed.get(name)) is None:
            return gradient[depth:]
        return gradient[depth:].index_add(
            0, to_device(self._owed_to, gradient.device), owed.to(gradient.dtype)
        )


class _PrefixStore(Store):
    def __init__(
        self, prefix: Prefix, segment: Segment, branches: Sequence[Branch], stops: Sequence[int]
    ) -> None:
        super().__init__({node: row for row, node in enumerate(_starts(branches))}, dict.fromkeys(stops, 0))
        self._prefix, self._numbers = prefix, segment.nodes

    def load(self, name: object, needs_gradient: bool) -> State:
        states = [self._states(node)[name] for node in self.starts]
        stacked = {key: torch.stack([state[key] for state in states]) for key in states[0]}
        return stacked if needs_gradient else {key: tensor.detach() for key, tensor in stacked.items()}

    def _states(self, node: int) -> dict[object, State]:
        return self._prefix.states[int(self._numbers[node])]


class AncestorStore(_PrefixStore):
    """For a pass without gradient, which adds a run of a segment's ancestors to the prefix."""

    def __init__(self, prefix: Prefix, segment: Segment, branch: Branch) -> None:
        own = branch.path[branch.start :]
        stops = [*own[np.isin(segment.nodes[own], prefix.forks)].tolist(), int(own[-1])]
        super().__init__(prefix, segment, [branch], stops)

    def join(self, name: object, own: Tensor) -> Tensor:
        values = self._prefix.values
        values[name] = torch.cat([values.get(name, own[:0]), own])
        return values[name]

    def load(self, name: object, needs_gradient: bool) -> State:
        state = super().load(name, needs_gradient)
        for node in self.starts:
            if self._numbers[node] not in self._prefix.forks:  # it only joined two of these passes
                del self._states(node)[name]
        return state

    def save(self, name: object, saved: Saved, state: State, output: Tensor) -> Tensor:
        for row, node in enumerate(saved.nodes):
            self._states(node)[name] = {
                key: part[row].clone().requires_grad_() for key, part in state.items()
            }
        return output


class SegmentStore(_PrefixStore):
    """For the pass over a segment's own nodes."""

    def __init__(self, prefix: Prefix, segment: Segment) -> None:
        own = np.arange(len(segment.ancestors), len(segment.nodes))
        stops = own[np.isin(segment.nodes[own], prefix.forks)].tolist() if torch.is_grad_enabled() else []
        super().__init__(prefix, segment, segment.branches, stops)

    def join(self, name: object, own: Tensor) -> Tensor:
        if name not in self._prefix.values:
            return own
        return _Splice.apply(own, self._prefix, name)  # type: ignore[no-any-return, no-untyped-call]

    def save(self, name: object, saved: Saved, state: State, output: Tensor) -> Tensor:
        for key, part in state.items():
            if part.requires_grad:
                stored = [self._states(node)[name][key] for node in saved.nodes]
                owed = torch.stack(
                    [torch.zeros_like(one) if one.grad is None else one.grad for one in stored]
                )
                output = _AddGradient.apply(output, part, owed)  # type: ignore[no-untyped-call]
        return output


def _starts(branches: Sequence[Branch]) -> list[int]:
    """In a segment's numbering, where the ancestors come first, those that a branch hangs from."""
    parents = {int(branch.path[branch.start - 1]) for branch in branches if branch.start}
    return sorted(node for node in parents if node < branches[0].start)


class _Splice(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, own: Tensor, prefix: Prefix, name: object) -> Tensor:
        ctx.prefix, ctx.label = prefix, name
        return torch.cat([prefix.values[name], own])

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return ctx.prefix.settle(ctx.label, gradient), None, None


class _AddGradient(torch.autograd.Function):
    """Passes `output` on. When the backward pass comes to it, `state` gets the gradient `owed`."""

    @staticmethod
    def forward(ctx: Any, output: Tensor, state: Tensor, owed: Tensor) -> Tensor:
        ctx.owed = owed
        return output.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None]:
        return gradient, ctx.owed, None
