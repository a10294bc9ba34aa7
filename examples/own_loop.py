"""GRPO, written out on `espalier.Trainer`. It gives the weights of `espalier train` with `credit=grpo`.

python examples/own_loop.py OUT [key=value ...]
"""

import sys
from statistics import fmean, stdev

import espalier


def grpo(tree):
    """Each decision gets its episode's return, against the group's mean and in units of its deviation."""
    returns = tree.returns
    if len(returns) < 2:
        return {}
    mean, deviation = fmean(returns), stdev(returns)
    return {
        decision: (episode.reward - mean) / (deviation + 1e-6)
        for episode in tree.episodes
        if episode.reward is not None
        for decision in episode.decisions
    }


out, *settings = sys.argv[1:]
with espalier.Trainer("sokoban-cpu", settings, out=out) as trainer:
    for _ in range(trainer.config.run.steps):
        advantages = {}
        for tree in trainer.rollout():
            advantages |= grpo(tree)
        row = trainer.update(advantages)
        print(f"Step {row['step']}: reward {row['reward']:.3f}")
    print(trainer.evaluate())
