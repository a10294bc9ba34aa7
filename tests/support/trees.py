"""Random trees of decisions, and their gradients."""

from random import Random

from espalier.learn.gradient import Update, accumulate_gradient
from espalier.learn.losses import Clipped
from espalier.model.decoding import Decoding
from espalier.trace.record import Decision, Tree
from espalier.trace.tokens import Tokens


def random_decisions(seed, count=10, longest=9):
    """With forks, fresh contexts, equal siblings and choices. Few ids, so that prefixes merge by chance."""
    rng, decisions = Random(seed), []

    def ids(most):
        return [rng.randrange(5, 8) for _ in range(rng.randint(1, most))]

    for number in range(count):
        parent = rng.choice([None, *decisions])
        if parent and rng.random() < 0.2:
            context, tokens, parent_id = parent.context, parent.tokens, parent.parent
        else:
            continues = parent and rng.random() < 0.8
            context = (
                parent.context.extend(parent.tokens).extend(ids(longest))
                if continues
                else Tokens(ids(longest))
            )
            tokens, parent_id = ids(longest), parent and parent.id
        allowed = None
        if rng.random() < 0.25:
            allowed = [
                (token,) if place and rng.random() < 0.4 else (token, 20 + place)
                for place, token in enumerate(tokens)
            ]
        decisions.append(
            Decision(id=str(number), parent=parent_id, context=context, tokens=tokens, allowed=allowed)
        )
    return decisions


def random_advantages(decisions, seed=0):
    rng = Random(seed)
    return {decision: rng.gauss(0, 1) for decision in decisions}


def gradient(policy, advantages, loss=None, decoding=None, max_tokens=10_000):
    policy.lm.zero_grad()
    update = Update(advantages, list(advantages))
    sums = accumulate_gradient(policy, loss or Clipped(), decoding or Decoding(), update, max_tokens)
    return sums, {name: p.grad.clone() for name, p in policy.lm.named_parameters() if p.grad is not None}


def group(*returns):
    """One-turn episodes."""
    rewards = [None if value is None else {"reward": value} for value in returns]
    return Tree(Decision(id=str(index), rewards=parts) for index, parts in enumerate(rewards))
