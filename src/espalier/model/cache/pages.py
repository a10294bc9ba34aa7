"""Attention for sequences that each grow by one token, in a fixed number of operations.

Their keys and values are copied once from the cache's slots into pages. A full page that several sequences
share is held once and read once for all of them. The pages lie in three tiers, by their number of readers, so
that each tier is one batched call with little padding. A sequence joins its pages by log-sum-exp.

Shapes: S sequences, K key heads, G query heads for each key head, D the size of a head.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor, nn

from espalier.model.transfer import to_device
from espalier.model.trie.kernels import HIDDEN_KEY, AttentionOptions, attend
from espalier.trace.trie import Indices

PAGE = 64
_MANY, _FEW, _ONE = range(3)
_NONE: Indices = np.empty(0, dtype=np.int64)


@dataclass(frozen=True)
class _Step:
    """A step's plan on the device, for one shape of heads."""

    queries: Tensor
    """For each page, key head and reader, a row of the queries as [S * K, G * D]."""
    biases: Sequence[Tensor | None]
    results: Tensor
    """[S * K * G, pages of a sequence]: where the result of each of its pages is."""
    unused: Tensor
    """The same shape: the bias that hides what only pads `results`."""


class Pages:
    """For the layers of one `window`. A page holds PAGE depths of a path, and its last slot names it."""

    def __init__(self, window: int | None, device: torch.device) -> None:
        self._window, self._device = window, device
        self._pools: dict[object, Tensor] = {}
        self._names = self._depths = _NONE
        """For each place in the pools, its page and that page's first depth."""
        self._slots = self._positions = self._tails = self._skipped = _NONE
        """For each sequence, its last token, the place of its last page, and the pages before its window."""
        self._readers = [_NONE] * 3
        """For each tier, [pages, readers]."""
        self._starts = [0] * 3
        self._table = _NONE
        """[S, pages of a sequence, 3]: a page's first seat, its seats (0 for none), and this one's."""
        self._steps_left = 0
        self._copies: tuple[Tensor, Tensor] | None = None
        self._written: tuple[Tensor, ...] = ()
        self._steps: dict[tuple[int, int], _Step] = {}

    def forget(self, slots: Sequence[int]) -> None:
        """They may come to hold other tokens."""
        if (stale := np.isin(self._names, slots)).any():
            self._names, self._steps_left = np.where(stale, -1, self._names), 0

    def advance(self, paths: Sequence[Indices]) -> None:
        """Plan a step, in which the last node of each path is computed."""
        ends = [(path[-1], path[-2] if len(path) > 1 else -1, len(path) - 1) for path in paths]
        self._copies, self._steps, before = None, {}, self._slots
        self._slots, parents, self._positions = np.array(ends, dtype=np.int64).T
        if self._steps_left and np.array_equal(parents, before):
            self._extend()
        else:
            self._arrange(paths, parents)
        self._written = tuple(to_device([self._tails, self._positions % PAGE], self._device))

    def attend(
        self,
        layer: object,
        query: Tensor,
        own: Sequence[Tensor],
        cached: Sequence[Tensor],
        options: AttentionOptions,
    ) -> Tensor:
        """From queries [S, K * G, D], the sequences' `own` new keys and values, and those of all slots."""
        keys, values = (self._pool((layer, part), own[part], cached[part]) for part in range(2))
        heads, size = keys.shape[1], query.shape[-1]
        if (shape := (heads, query.shape[1] // heads)) not in self._steps:
            self._steps[shape] = self._plan(*shape)
        step = self._steps[shape]
        queries = query.reshape(len(query) * heads, -1).index_select(0, step.queries)
        parts = queries.split([readers.size * heads for readers in self._readers])
        mixed, lse = [], []
        for part, pages, bias in zip(parts, self._tiers(), step.biases, strict=True):
            part = part.view(pages.stop - pages.start, heads, -1, size)
            one, its_lse = attend(part, keys[pages], values[pages], bias, options)
            mixed.append(one.flatten(0, 2))
            lse.append(its_lse.flatten())
        scores = torch.cat(lse).take(step.results).add_(step.unused)
        weights = scores.softmax(1)
        if options.sinks is not None:
            weights *= (scores.logsumexp(1).view(len(query), -1) - options.sinks).sigmoid().view(-1, 1)
        joined = nn.functional.embedding_bag(
            step.results, torch.cat(mixed).float(), mode="sum", per_sample_weights=weights
        )
        return joined.view(*query.shape[:2], -1).to(query.dtype)

    def _extend(self) -> None:
        """The same sequences as before. One that has filled its page gets another, after all others."""
        starting = np.flatnonzero(self._positions % PAGE == 0)
        added, seats = np.arange(len(starting)), sum(readers.size for readers in self._readers)
        columns = self._positions[starting] // PAGE - self._skipped[starting]
        self._table[starting, columns, 0], self._table[starting, columns, 1] = seats + added, 1
        self._readers[_ONE] = np.concatenate([self._readers[_ONE], starting[:, None]])
        self._tails[starting] = len(self._names) + added
        self._names = np.concatenate([self._names, starting])
        self._depths = np.concatenate([self._depths, self._positions[starting]])
        self._names[self._tails] = self._slots
        self._steps_left -= 1

    def _arrange(self, paths: Sequence[Indices], parents: Indices) -> None:
        """Other sequences than before. Only pages that cannot stay where they are get copied."""
        self._skipped = np.maximum(0, self._positions + 1 - (self._window or np.inf)).astype(np.int64) // PAGE
        own = [
            np.append(path[(skipped + 1) * PAGE - 1 : -1 : PAGE], path[-1])
            for path, skipped in zip(paths, self._skipped.tolist(), strict=True)
        ]
        lengths = np.array([len(names) for names in own])
        reader = np.repeat(np.arange(len(paths)), lengths)
        column = np.arange(len(reader)) - np.repeat(np.cumsum(lengths) - lengths, lengths)
        names, first, page, counts = np.unique(
            np.concatenate(own), return_index=True, return_inverse=True, return_counts=True
        )
        tiers = np.where(counts == 1, _ONE, np.where(4 * counts > len(paths), _MANY, _FEW))
        places, missing = self._place(names, tiers, parents)
        depths = (self._skipped[reader] + column)[first] * PAGE
        if len(missing):
            sources = zip(reader[first[missing]].tolist(), depths[missing].tolist(), strict=True)
            slots = [
                paths[number].take(np.arange(depth, depth + PAGE), mode="clip") for number, depth in sources
            ]
            self._copies = to_device(places[missing], self._device), to_device(slots, self._device)
        by_place = np.argsort(places)
        self._names, self._depths = names[by_place], depths[by_place]
        self._tails = places[page[np.cumsum(lengths) - 1]]
        self._seat(reader, column, places[page], np.bincount(tiers, minlength=3))
        self._steps_left = PAGE - 1

    def _place(self, names: Indices, tiers: Indices, parents: Indices) -> tuple[Indices, Indices]:
        """Each page's place, and the pages that are not there yet."""
        growing = self._positions % PAGE > 0
        renamed = dict(zip(parents[growing].tolist(), self._slots[growing].tolist(), strict=True))
        held = {renamed.get(name, name): place for place, name in enumerate(self._names.tolist())}
        places = np.array([held.get(name, -1) for name in names.tolist()])
        bounds = np.cumsum([0, *np.bincount(tiers, minlength=3)])
        stays = (bounds[tiers] <= places) & (places < bounds[tiers + 1])
        missing = np.flatnonzero(~stays)
        places[missing[np.argsort(tiers[missing], kind="stable")]] = np.setdiff1d(
            np.arange(len(names)), places[stays]
        )
        return places, missing

    def _seat(self, reader: Indices, column: Indices, place: Indices, sizes: Indices) -> None:
        """Gives each reader of a page a seat at it. An empty tier reads one page for nobody."""
        order = np.argsort(place, kind="stable")
        seat = np.empty_like(order)
        seat[order] = np.arange(len(order)) - np.searchsorted(place[order], place[order])
        self._table, taken = np.zeros((len(self._slots), column.max() + 2, 3), dtype=np.int64), 0
        self._starts = np.cumsum([0, *sizes]).tolist()
        for tier, (start, stop) in enumerate(pairwise(self._starts)):
            own = np.flatnonzero((start <= place) & (place < stop))
            width = seat[own].max(initial=0) + 1
            self._readers[tier] = np.zeros((max(1, stop - start), width), dtype=np.int64)
            self._readers[tier][place[own] - start, seat[own]] = reader[own]
            entry = taken + (place[own] - start) * width, np.full(len(own), width), seat[own]
            self._table[reader[own], column[own]] = np.stack(entry, 1)
            taken += self._readers[tier].size

    def _tiers(self) -> list[slice]:
        return [
            slice(start, start + len(own)) for start, own in zip(self._starts, self._readers, strict=False)
        ]

    def _plan(self, heads: int, group: int) -> _Step:
        device, queries, biases = self._device, [], []
        head, offsets = torch.arange(heads, device=device)[:, None], torch.arange(PAGE, device=device)
        for tier, (own, pages) in enumerate(zip(self._readers, self._tiers(), strict=True)):
            readers, ahead = to_device([own, self._positions[own] - self._depths[pages, None]], device)
            queries.append((readers[:, None] * heads + head).flatten())
            distance = ahead[:, None, :, None] - offsets
            visible = (distance >= 0) & (distance < self._window) if self._window else distance >= 0
            bias = torch.where(visible, 0.0, HIDDEN_KEY)
            biases.append(
                bias if tier == _ONE else bias.repeat_interleave(group, 2) if self._window else None
            )
        first, seats, seat = to_device(self._table, device)[:, None, None].unbind(-1)
        members = torch.arange(group, device=device)[:, None]
        results = (first * heads + head[..., None] * seats + seat) * group + members
        unused = torch.where(seats > 0, 0.0, -torch.inf).expand(results.shape)
        return _Step(torch.cat(queries), biases, results.flatten(0, 2), unused.flatten(0, 2))

    def _pool(self, name: object, own: Tensor, cached: Tensor) -> Tensor:
        """[places, K, PAGE, D], brought up to this step."""
        pool = self._pools.get(name)
        if pool is None or len(pool) < len(self._names):
            # Zeros, as what lies behind a sequence's last token is masked, but must be finite.
            larger = own.new_zeros(len(self._names) * 5 // 4, own.shape[1], PAGE, own.shape[2])
            if pool is not None:
                larger[: len(pool)] = pool
            pool = self._pools[name] = larger
        if self._copies is not None:
            places, slots = self._copies
            pool.index_copy_(
                0, places, cached.index_select(0, slots.flatten()).unflatten(0, (-1, PAGE)).transpose(1, 2)
            )
        tails, offsets = self._written
        pool[tails, :, offsets] = own
        return pool
