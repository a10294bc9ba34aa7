"""Credit from the decisions of a group that met the same state."""

from collections.abc import Mapping
from statistics import fmean
from typing import Annotated

from pydantic import Field

from espalier.credit.graph import DISCOUNT, action_values
from espalier.credit.rules import Grpo, spread
from espalier.trace.record import Decision, Tree


class State(Grpo):
    """GRPO's credit for the episode, plus the decision's value against others made in the same state."""

    discount: Annotated[float, Field(ge=0, le=1)] = DISCOUNT
    """What a reward keeps of its worth for each turn that it lies ahead. At 0 only the turn's own counts."""
    episode_weight: Annotated[float, Field(ge=0)] = 1.0
    """The weight of GRPO's term beside that of the state."""

    def advantages(self, tree: Tree) -> dict[str, float]:
        of_episodes, states = super().advantages(tree), action_values(tree, self.discount)
        repeated = [met for met in states if len(met) > 1]
        if not (of_episodes and spread(tree.returns) and any(d.parent for met in repeated for d in met)):
            return of_episodes
        of_states = {d.id: lead for met in repeated for d, lead in zip(met, _centred(met), strict=True)}
        # One divisor for the group. One for each state would rank its visits, and so overlook rare disasters.
        divisor = spread(list(of_states.values())) + 1e-6 if self.scale else 1.0
        return {
            id: self.episode_weight * own + of_states.get(id, 0.0) / divisor
            for id, own in of_episodes.items()
        }


def _centred(met: Mapping[Decision, float]) -> list[float]:
    worth = list(met.values())
    mean = fmean(worth)
    return [own - mean for own in worth] if spread(worth) else [0.0] * len(worth)
