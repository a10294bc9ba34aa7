"""Credit from the decisions of a group that met the same state."""

from statistics import fmean
from typing import Annotated

from pydantic import Field

from espalier.credit.graph import DISCOUNT, action_values
from espalier.credit.rules import Grpo, spread
from espalier.trace.record import Tree


class State(Grpo):
    """GRPO's credit for the episode, plus the decision's value against others made in the same state."""

    discount: Annotated[float, Field(ge=0, le=1)] = DISCOUNT
    """What a reward keeps of its worth for each turn that it lies ahead. At 0 only the turn's own counts."""
    episode_weight: Annotated[float, Field(ge=0)] = 1.0
    """The weight of GRPO's term beside that of the state."""

    def advantages(self, tree: Tree) -> dict[str, float]:
        of_episodes, states = super().advantages(tree), action_values(tree, self.discount)
        is_repeated = any(len(met) > 1 and any(d.parent for d in met) for met in states)
        if not (is_repeated and of_episodes and spread(tree.returns)):
            return of_episodes
        credit = {id: self.episode_weight * own for id, own in of_episodes.items()}
        for met in states:
            if deviation := spread(worth := list(met.values())):
                mean, divisor = fmean(worth), deviation + 1e-6 if self.scale else 1.0
                for decision, own in met.items():
                    credit[decision.id] += (own - mean) / divisor
        return credit
