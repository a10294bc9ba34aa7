"""Generalised advantage estimation (Schulman et al., 2016), with one step for each message."""

from collections.abc import Mapping
from math import fsum
from statistics import fmean
from typing import Annotated, ClassVar

from pydantic import Field

from espalier.credit.rules import Credit, Estimate, spread
from espalier.credit.shares import moments, reach
from espalier.trace.record import Decision, Tree

Discount = Annotated[float, Field(ge=0, le=1)]


class Gae(Credit):
    """Advantages come from a critic (value model) by generalised advantage estimation, as in PPO."""

    uses_critic: ClassVar[bool] = True

    gamma: Discount = 1.0
    """Rewards are discounted by this factor for each turn that they lie ahead."""
    lam: Discount = 1.0
    """This is GAE's lambda. At 1 advantages rest on the actual returns, and at 0 on the critic."""
    whiten: bool = True
    """If true, the advantages of a batch are scaled to mean 0 and standard deviation 1."""
    divide_by_length: bool = False
    """If true, each advantage is then divided by the number of tokens in its reply."""

    def advantages(self, tree: Tree) -> dict[str, float]:
        """Without a critic, every value is 0."""
        estimates = self.estimate(tree, dict.fromkeys(tree.decisions, 0.0))
        return {decision.id: estimate.advantage for decision, estimate in estimates.items()}

    def estimate(self, tree: Tree, values: Mapping[Decision, float]) -> dict[Decision, Estimate]:
        """For each decision of a scored episode. After a fork, the branches are averaged."""
        scored = {d for episode in tree.episodes if episode.reward is not None for d in episode.decisions}
        found, share = dict[Decision, Estimate](), reach(tree)
        for decision in filter(scored.__contains__, reversed(tree.decisions)):
            later = [found[child] for child in tree.children(decision) if child in found]
            future = fmean(e.value + self.lam * e.advantage for e in later) if later else 0.0
            earned = fsum((decision.rewards or {}).values())
            advantage = earned + self.gamma * future - values[decision]
            found[decision] = Estimate(values[decision], advantage, share[decision.id])
        return dict(reversed(found.items()))

    def rescale(self, estimates: Mapping[Decision, Estimate]) -> dict[Decision, float]:
        """The advantages of a whole batch."""
        raw, mean, deviation = [e.advantage for e in estimates.values()], 0.0, 1.0
        if self.whiten and raw:
            mean, deviation = moments(raw, [e.share for e in estimates.values()])
            mean, deviation = (mean, deviation) if spread(raw) else (raw[0], 1.0)
        return {
            d: (e.advantage - mean) / deviation / (max(1, d.sizes.drawn) if self.divide_by_length else 1)
            for d, e in estimates.items()
        }


class Mappo(Gae):
    """This is `gae` for a team, whose one critic reads the messages of all roles."""

    divide_by_length: bool = True
