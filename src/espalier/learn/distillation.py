"""A student against its teacher, on the student's own tokens."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from espalier.base.errors import NonFiniteError
from espalier.learn.scoring import chunk_tokens, chunks
from espalier.model.decoding import Decoding
from espalier.model.distribution import Distribution, distribution
from espalier.model.policy import Policy
from espalier.trace.record import Decision

_PASSES_IN_A_BLOCK = 4
_UNKNOWN = -30.0
"""The teacher's log-prob for an id in the padding of the student's larger table."""


class Comparison(NamedTuple):
    """Each has a number for every token of a reply. One that a constraint forced has 0."""

    credit: list[float]
    """The teacher's log-prob less the student's, less the mean of that under the student."""
    kl: list[float]
    """From the student to the teacher, over all that could have been drawn there."""


@torch.no_grad()
def compare(
    student: Policy, teacher: Policy, views: Mapping[Decision, Decision], decoding: Decoding, max_tokens: int
) -> dict[Decision, Comparison]:
    """`views` has each reply as the teacher reads it.

    The mean of a token's log-ratio is minus the KL. As a baseline it adds no bias, and lowers the noise.
    """
    parallel, decisions = student.parallel, list(views)
    found: dict[Decision, Comparison] = {}
    blocks = list(_blocks(decisions, _PASSES_IN_A_BLOCK * max_tokens * parallel.width))
    blocks += [[]] * (max(parallel.gather(len(blocks))) - len(blocks))  # to join the passes of other shares
    with parallel.whole_head(), teacher.parallel.whole_head():
        for block in blocks:
            ours = _features(student, block, max_tokens)
            theirs = _features(teacher, [views[decision] for decision in block], max_tokens)
            for constrained in (False, True):
                turns = range(parallel.place, len(block), parallel.width)
                if own := [i for i in turns if (block[i].allowed is not None) == constrained]:
                    first, second = (torch.cat([features[i] for i in own]) for features in (ours, theirs))
                    found |= _compare(student, teacher, [block[i] for i in own], first, second, decoding)
    parts = parallel.gather_in_team({number: found[d] for number, d in enumerate(decisions) if d in found})
    found = {decisions[number]: one for part in parts for number, one in part.items()}
    if parallel.for_any(not all(math.isfinite(sum(one.credit)) for one in found.values())):
        raise NonFiniteError("The KL to the teacher is not finite.")
    return found


def _blocks(decisions: Sequence[Decision], most: int) -> Iterator[list[Decision]]:
    """Neighbours with about `most` drawn tokens, whose features are held at once."""
    block, tokens = list[Decision](), 0
    for decision in decisions:
        block.append(decision)
        if (tokens := tokens + len(decision.drawn)) >= most or decision is decisions[-1]:
            yield block
            block, tokens = [], 0


def _features(policy: Policy, decisions: Sequence[Decision], max_tokens: int) -> list[Tensor]:
    """Where each one's drawn tokens are predicted. A team deals out two models' tries differently."""
    found: dict[Decision, Tensor] = {}
    for batch, features in policy.passes(decisions, max_tokens):
        for chunk in chunks(policy, batch):
            lines = features[chunk.nodes].split([len(decision.drawn) for decision in chunk.decisions])
            found.update(zip(chunk.decisions, lines, strict=True))
    if policy.parallel.width > 1:  # a view would be pickled with all of its chunk
        own = {number: found[d].to("cpu", copy=True) for number, d in enumerate(decisions) if d in found}
        for part in policy.parallel.gather_in_team(own):
            found |= {decisions[number]: lines.to(policy.device) for number, lines in part.items()}
    return [found[decision] for decision in decisions]


def _compare(
    student: Policy,
    teacher: Policy,
    decisions: Sequence[Decision],
    ours: Tensor,
    theirs: Tensor,
    decoding: Decoding,
) -> dict[Decision, Comparison]:
    """Both have the constraints and the temperature. A teacher's top-k would make the KL infinite."""
    tokens = torch.tensor([d.tokens[i] for d in decisions for i in d.drawn], device=ours.device)
    allowed = [d.allowed[i] for d in decisions if d.allowed is not None for i in d.drawn]
    limit, parts = max(1, min(chunk_tokens(student, allowed), chunk_tokens(teacher, allowed)) // 2), []
    for span in (slice(start, start + limit) for start in range(0, len(tokens), limit)):
        drawn = distribution(student, ours[span], decoding, allowed[span] or None, tokens[span])
        wanted = distribution(teacher, theirs[span], Decoding(decoding.temperature), allowed[span] or None)
        target = _with_width(wanted.logprobs, drawn.logprobs.shape[1])
        kl = torch.linalg.vecdot(drawn.logprobs.softmax(1), (drawn.logprobs - target).nan_to_num(0, 1e4, 0))
        log_ratio = Distribution(target, drawn.columns).logprob(tokens[span]) - drawn.logprob(tokens[span])
        parts.append(torch.stack([log_ratio + kl, kl]))
    split = torch.cat(parts, 1).cpu().split([len(decision.drawn) for decision in decisions], 1)
    return {
        d: Comparison(*one.new_zeros(2, len(d.tokens)).index_copy_(1, torch.tensor(d.drawn), one).tolist())
        for d, one in zip(decisions, split, strict=True)
    }


def _with_width(logprobs: Tensor, width: int) -> Tensor:
    """Models of one vocabulary may pad their tables to different sizes."""
    if logprobs.shape[1] > width:
        return logprobs[:, :width].log_softmax(1)
    missing = width - logprobs.shape[1]
    return torch.nn.functional.pad(logprobs, (0, missing), value=_UNKNOWN) if missing else logprobs


@torch.no_grad()
def follow(teacher: Policy, student: Policy, rate: float) -> None:
    """Moves a moving average of the student's trained weights that far towards them."""
    parameters = dict(teacher.lm.named_parameters())
    for name, master in teacher.masters.items():
        master.lerp_(student.masters[name], rate)
        if parameters[name] is not master:
            parameters[name].copy_(master)
