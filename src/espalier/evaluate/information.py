"""How much a policy's thinking depends on its prompt: the mutual-information metrics of RAGEN.

Thinking can look varied and still ignore the problem, which entropy does not show.
"""

from bisect import bisect_left
from collections.abc import Sequence
from random import Random

import numpy as np
from numpy.typing import NDArray
from scipy.special import logsumexp

from espalier.chat.renderer import Renderer
from espalier.learn.scoring import logprobs_of
from espalier.model.decoding import Decoding
from espalier.model.policy import Policy
from espalier.trace.record import Decision, Tree
from espalier.trace.tokens import Tokens

Pair = tuple[tuple[int, ...], Sequence[int]]
"""The context up to and with `<think>`, and the thinking without its tags."""


def sample_pairs(
    trees: Sequence[Tree], renderer: Renderer, count: int, rng: Random, policy: str = "policy"
) -> dict[str, list[Pair]]:
    """Pairs from first turns, and from a random turn of each of some random episodes, by one policy."""
    episodes = [episode for tree in trees for episode in tree.episodes if episode.weight]
    decisions = {
        "first_turn": [root for tree in trees for root in tree.children(None)],
        "any_turn": [rng.choice(episode.decisions) for episode in episodes],
    }
    pairs = {
        name: list(filter(None, (_split(d, renderer) for d in found if d.policy == policy)))
        for name, found in decisions.items()
    }
    return {name: rng.sample(found, min(count, len(found))) for name, found in pairs.items() if found}


def measure(policy: Policy, pairs: Sequence[Pair], decoding: Decoding, max_tokens: int) -> dict[str, float]:
    prompts = list(dict.fromkeys(prompt for prompt, _ in pairs))
    parallel, table = policy.parallel, np.zeros((len(pairs), len(prompts)))
    own = range(parallel.rank // parallel.width, len(prompts), parallel.size // parallel.width)
    grid = {
        Decision(id="", context=Tokens(prompts[column]), tokens=thinking): (row, column)
        for row, (_, thinking) in enumerate(pairs)
        for column in own
    }
    logprobs = logprobs_of(policy, list(grid), Decoding(decoding.temperature), max_tokens)
    for decision, found in logprobs.items():
        table[grid[decision]] = found.sum().item()
    return information_metrics(
        np.sum(parallel.gather_shares(table), axis=0),
        np.array([prompts.index(prompt) for prompt, _ in pairs]),
        np.array([len(thinking) for _, thinking in pairs]),
    )


def information_metrics(
    logprobs: NDArray[np.float64], own: NDArray[np.int64], lengths: NDArray[np.int64]
) -> dict[str, float]:
    """`logprobs[i, j]` is that of thinking i under prompt j, and `own[i]` is the prompt that it followed."""
    rows, prompts = np.arange(len(own)), logprobs.shape[1]
    metrics = {"prompts": float(prompts)}
    for unit, table in (("sequence", logprobs), ("token", logprobs / lengths[:, None])):
        matched, marginal = table[rows, own], logsumexp(table, axis=1) - np.log(prompts)
        information = (matched - marginal).mean()
        metrics |= {
            f"{unit}/mi": information,
            f"{unit}/conditional_entropy": -matched.mean(),
            f"{unit}/entropy": -marginal.mean(),
            f"{unit}/std": marginal.std(),
            f"{unit}/z": information / (marginal.std() + 0.001),
        }
    ranks = (logprobs >= logprobs[rows, own][:, None]).sum(1)  # a tie counts against the own prompt
    for top in (1, 2, 4, 8):
        metrics |= {f"top{top}": (ranks <= top).mean(), f"top{top}_chance": min(1.0, top / prompts)}
    return {name: float(value) for name, value in metrics.items()}


def _split(decision: Decision, renderer: Renderer) -> Pair | None:
    tokens = decision.tokens
    text, opening, closing = renderer.decode(tokens), renderer.format.think, renderer.format.end_think
    if closing not in text:
        return None

    def reach(characters: int) -> int:
        """The fewest tokens that hold so many characters."""
        return bisect_left(range(len(tokens)), characters, key=lambda n: len(renderer.decode(tokens[:n])))

    thinking = text.partition(closing)[0]
    start = reach(thinking.index(opening) + len(opening)) if opening in thinking else 0
    inside = tokens[start : max(start, reach(len(thinking) + 1) - 1)]
    return ((*decision.context, *tokens[:start]), inside) if renderer.decode(inside).strip() else None
