"""Log-probs of recorded tokens, with logits made only where a token was drawn, a chunk at a time."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from espalier.model.decoding import Decoding
from espalier.model.distribution import distribution
from espalier.model.policy import MicroBatch, Policy
from espalier.trace.record import Decision
from espalier.trace.trie import Indices

CHUNK_LOGITS = 2**24


@dataclass(frozen=True)
class Chunk:
    """Whole replies, so that their loss is complete and their logits can be dropped at once."""

    decisions: Sequence[Decision]
    nodes: Indices
    """For each of their drawn tokens in turn, the node that predicts it."""


def chunks(policy: Policy, batch: MicroBatch) -> Iterator[Chunk]:
    """Learners that split a pass take turns at its replies."""
    own = slice(policy.parallel.place, None, policy.parallel.width)
    pairs = list(zip(batch.decisions[own], batch.readouts[own], strict=True))
    for constrained in (False, True):
        alike = [(d, nodes) for d, nodes in pairs if (d.allowed is not None) == constrained]
        limit = chunk_tokens(policy, [row for d, _ in alike for row in d.allowed or ()])
        while alike:
            sizes = np.cumsum([len(nodes) for _, nodes in alike])
            count = max(1, int(np.searchsorted(sizes, limit, side="right")))
            yield Chunk([d for d, _ in alike[:count]], np.concatenate([nodes for _, nodes in alike[:count]]))
            alike = alike[count:]


def score(
    policy: Policy, features: Tensor, decisions: Sequence[Decision], decoding: Decoding, with_entropy: bool
) -> tuple[Tensor, Tensor]:
    """The log-prob of each drawn token, and the entropy there (0 unless asked for)."""
    tokens = torch.tensor([d.tokens[i] for d in decisions for i in d.drawn], device=features.device)
    allowed = [d.allowed[i] for d in decisions if d.allowed is not None for i in d.drawn]

    def part(lines: Tensor, span: slice) -> tuple[Tensor, Tensor]:
        options = distribution(policy, lines, decoding, allowed[span] or None, tokens[span])
        logprobs = options.logprob(tokens[span])
        return logprobs, options.entropy() if with_entropy else torch.zeros_like(logprobs)

    limit = chunk_tokens(policy, allowed)
    if len(tokens) <= limit:
        return part(features, slice(None))
    # One reply longer than a chunk: its logits are made again in the backward pass.
    parts = [
        checkpoint(part, lines, slice(index * limit, (index + 1) * limit), use_reentrant=False)
        for index, lines in enumerate(features.split(limit))
    ]
    return torch.cat([logprobs for logprobs, _ in parts]), torch.cat([entropy for _, entropy in parts])


@torch.no_grad()
def logprobs_of(
    policy: Policy, decisions: Sequence[Decision], decoding: Decoding, max_tokens: int
) -> dict[Decision, Tensor]:
    """The log-probs of each decision's drawn tokens."""
    found: dict[Decision, Tensor] = {}
    for batch, features in policy.passes(decisions, max_tokens):
        for chunk in chunks(policy, batch):
            logprobs, _ = score(policy, features[chunk.nodes], chunk.decisions, decoding, False)
            lengths = [len(decision.drawn) for decision in chunk.decisions]
            found.update(zip(chunk.decisions, logprobs.split(lengths), strict=True))
    if policy.parallel.width > 1:
        own = {number: found[d].tolist() for number, d in enumerate(decisions) if d in found}
        for part in policy.parallel.gather_in_team(own):
            found |= {
                decisions[number]: torch.tensor(row, device=policy.device) for number, row in part.items()
            }
    return found


def chunk_logits(device: str) -> int:
    return CHUNK_LOGITS * (16 if device == "cuda" else 1)


def chunk_tokens(policy: Policy, allowed: Sequence[Sequence[int]]) -> int:
    budget = chunk_logits(policy.device.type)
    is_narrow = 0 < max(map(len, allowed), default=0) < 1024  # within a string, nearly every token is allowed
    return 4096 if is_narrow else max(1, budget // int(policy.config.vocab_size))
