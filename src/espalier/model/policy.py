"""A causal language model that can run over a trie of tokens."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from espalier.model.parallel import ALONE, ParallelContext
from espalier.model.rotary import RotaryTables
from espalier.model.routers import Routers
from espalier.model.text_config import stop_ids_of
from espalier.model.transfer import to_device
from espalier.model.trie.layout import Layout
from espalier.model.trie.prefix import AncestorStore, Prefix, SegmentStore
from espalier.model.trie.store import Store
from espalier.trace.record import Decision
from espalier.trace.routes import Routes, routes_by_node
from espalier.trace.rows import FlatRows, build_rows
from espalier.trace.trie import Branch, Indices, Segment, TokenTrie, build_trie, split_trie

MicroBatch = Segment | FlatRows
HIDDEN = "hidden"


@dataclass(eq=False)
class Policy:
    lm: Any
    """The transformers model, with any adapters in place."""
    tokenizer: Any
    adapter: Any = None
    """The peft model around `lm`, if LoRA is trained."""
    masters: dict[str, Tensor] = field(default_factory=dict)
    """The trained weights in fp32, by name. In fp32 they are the model's own parameters."""
    flat_because: str | None = "it has not been checked"
    """Why the model runs on flat rows, or None if it runs on the trie."""
    has_plain_head: bool = False
    """Whether `logits` is seen to give the model's own from what enters its output layer."""
    has_own_cache: bool = False
    """Whether a batch of flat rows is seen to go on rightly from the model's own cache."""
    ignores_padding: bool = False
    """Whether masked padding on the left is seen to leave a flat row as it is."""
    cache_bytes_per_token: int = 0
    state_bytes: int = 0
    """Of all recurrent and convolutional layers, for one sequence on the trie."""
    version: int = 0
    """Counts changes of the weights. What was computed under an older version is stale."""
    parallel: ParallelContext = ALONE
    routers: Routers | None = None
    """If its routing is recorded and replayed."""

    @property
    def uses_trie(self) -> bool:
        return self.flat_because is None

    @cached_property
    def rotary(self) -> RotaryTables:
        return RotaryTables(self.lm)

    @property
    def device(self) -> torch.device:
        return self.parallel.device or torch.device(self.lm.get_input_embeddings().weight.device)

    @property
    def dtype(self) -> torch.dtype:
        dtype: torch.dtype = self.parallel.dtype or self.lm.get_input_embeddings().weight.dtype
        return dtype

    @property
    def config(self) -> Any:
        return self.lm.config.get_text_config()

    @property
    def context_limit(self) -> int | None:
        return getattr(self.config, "max_position_embeddings", None)

    @property
    def stop_ids(self) -> list[int]:
        return stop_ids_of(self.lm.generation_config)

    def passes(self, decisions: Sequence[Decision], max_tokens: int) -> Iterator[tuple[MicroBatch, Tensor]]:
        """Micro-batches, each with a line of features for each node.

        For a gradient, each one's backward pass must run before the next is asked for. The features
        are what `logits` takes: hidden states, or with an unusual output layer the model's own logits.
        """
        each = self._trie_passes if self.uses_trie else self._flat_passes
        with self.parallel.whole_head():
            try:
                yield from each(decisions, max_tokens)
            finally:
                self._force(None)
            self.parallel.wait_for_all()

    def features_of(self, tokens: Indices) -> Tensor:
        """Of one sequence, routed as the model likes."""
        self._force(None)
        if self.uses_trie:
            return self.hidden(
                tokens, Layout([Branch(np.arange(len(tokens)), 0, self.rotary.table(len(tokens)))])
            )
        return self._flat_features(FlatRows((), tokens[None], np.array([len(tokens)]), ()))

    def trie(self, decisions: Sequence[Decision]) -> TokenTrie:
        return build_trie(decisions, self.rotary.table, self._stride)

    def hidden(self, tokens: Indices, layout: Layout) -> Tensor:
        """The final hidden states of all nodes that the layout joins."""
        parallel = layout.parallel = self.parallel
        ids, positions = (
            parallel.own_tokens(to_device(one, self.device)) for one in (tokens, layout.positions)
        )
        with self.rotary.using(parallel.own_tokens(torch.from_numpy(layout.tables)), self.device):
            output = self.lm.base_model(
                input_ids=ids[None], position_ids=positions[None], use_cache=False, trie_layout=layout
            )
        return layout.store.join(
            HIDDEN, parallel.all_tokens(output.last_hidden_state.squeeze(0), len(tokens))
        )

    def run_flat(self, tables: Sequence[int], **inputs: Any) -> tuple[Tensor, Any]:
        """The model's own pass over rows, each with its rotary table: their features, and its output."""
        entered: list[Tensor] = []

        def divert(head: nn.Module, arguments: tuple[Tensor]) -> Tensor:
            entered.append(arguments[0])
            return arguments[0].detach()[:, -1:]

        with ExitStack() as hooks:
            hooks.enter_context(self.rotary.using(torch.tensor(tables)[:, None], self.device))
            if self.has_plain_head:
                hooks.enter_context(self.lm.get_output_embeddings().register_forward_pre_hook(divert))
            output = self.lm(**inputs)
        return entered[0] if self.has_plain_head else output.logits, output

    def logits(self, features: Tensor, columns: Tensor | None = None) -> Tensor:
        """In fp32, for the whole vocabulary or for the ids in `columns`."""
        if not (self.uses_trie or self.has_plain_head):
            return (features if columns is None else features[:, columns]).float()
        head = self.lm.get_output_embeddings()
        if columns is None:
            logits: Tensor = head(features).float()
        elif isinstance(head, nn.Linear) and 4 * len(columns) < head.out_features:  # it copies their weights
            bias = None if head.bias is None else head.bias[columns].float()
            logits = nn.functional.linear(features.float(), head.weight[columns].float(), bias)
        else:
            logits = head(features)[:, columns].float()
        return self.scaled(logits)

    def scaled(self, logits: Tensor) -> Tensor:
        """What some architectures do to the result of their output layer."""
        config = self.config
        scale = (getattr(config, "logit_scale", None) or 1) / (getattr(config, "logits_scaling", None) or 1)
        logits = logits if scale == 1 else logits * scale
        cap = getattr(config, "final_logit_softcapping", None)
        return (logits / cap).tanh() * cap if cap else logits

    @property
    def _stride(self) -> int:
        """A state is handed on only after an even number of tokens.

        One token alone would go through a recurrent layer's decoding kernel, which may have no backward pass.
        """
        return 2 if self.state_bytes else 1

    def _trie_passes(
        self, decisions: Sequence[Decision], max_tokens: int
    ) -> Iterator[tuple[Segment, Tensor]]:
        trie, max_tokens = self.trie(decisions), max_tokens * self.parallel.width
        segments = split_trie(trie, max_tokens := max_tokens + -max_tokens % self._stride)
        prefix = Prefix(segments)
        routes = routes_by_node(trie.paths(), len(trie.tokens)) if self.routers else None

        def run(tokens: Indices, nodes: Indices, branches: Sequence[Branch], store: Store) -> Tensor:
            self.parallel.before_pass(len(tokens))
            self._force(None if routes is None else routes[nodes])
            return self.hidden(tokens, self._layout(branches, store))

        for segment in reversed(segments):
            depth = len(segment.ancestors)
            with torch.no_grad():
                for start in range(prefix.enter(segment), depth, max_tokens):
                    own = slice(start, min(depth, start + max_tokens))
                    branch = Branch(np.arange(own.stop), start, segment.branches[0].table)
                    store: Store = AncestorStore(prefix, segment, branch)
                    run(segment.ancestors[own], segment.nodes[own], [branch], store)
            store = SegmentStore(prefix, segment)
            yield segment, run(segment.tokens, segment.nodes[depth:], segment.branches, store)

    def _flat_passes(
        self, decisions: Sequence[Decision], max_tokens: int
    ) -> Iterator[tuple[FlatRows, Tensor]]:
        for rows in build_rows(decisions, max_tokens, self._kind_of_row):
            self.parallel.before_pass(rows.tokens.size)
            self._force(routes_by_node(rows.paths(), rows.tokens.size) if self.routers else None)
            yield rows, self._flat_features(rows)

    def _kind_of_row(self, length: int) -> int:
        return self.rotary.table(length)

    def _force(self, routes: Routes | None) -> None:
        if self.routers is not None:
            self.routers.force(None if routes is None else self.parallel.own_tokens(torch.from_numpy(routes)))

    def _flat_features(self, rows: FlatRows) -> Tensor:
        mask = np.arange(rows.tokens.shape[1]) < rows.lengths[:, None]
        ids, seen = to_device(rows.tokens, self.device), to_device(mask, self.device)
        tables = [self.rotary.table(length) for length in rows.lengths.tolist()]
        return self.run_flat(tables, input_ids=ids, attention_mask=seen, use_cache=False)[0].flatten(0, 1)

    def _layout(self, branches: Sequence[Branch], store: Store) -> Layout:
        if self.device.type == "cuda" and self.dtype == torch.bfloat16:
            from espalier.model.trie.flex import FlexLayout

            return FlexLayout(branches, store)
        return Layout(branches, store)
