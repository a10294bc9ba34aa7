"""Credit from the decisions of a group that met the same state."""

from collections.abc import Mapping
from statistics import fmean
from typing import Annotated, Self

from pydantic import Field, model_validator

from espalier.credit.graph import DISCOUNT, action_values
from espalier.credit.rules import Grpo, spread
from espalier.trace.record import Decision, Tree


class State(Grpo):
    """GRPO's credit for the episode, plus the decision's value against others made in the same state."""

    discount: Annotated[float, Field(ge=0, le=1)] = DISCOUNT
    """What a reward keeps of its worth for each turn that it lies ahead. At 0 only the turn's own counts."""
    episode_weight: Annotated[float, Field(ge=0)] = 1.0
    """The weight of GRPO's term beside that of the state."""
    per_state: bool = False
    """Divide by each state's own deviation. It learns faster, but takes undue risks where luck decides."""

    @model_validator(mode="after")
    def _require_an_effect(self) -> Self:
        if self.per_state and not self.scale:
            raise ValueError(
                "credit.per_state chooses a divisor, and credit.scale=false has none. Remove one"
            )
        return self

    def advantages(self, tree: Tree) -> dict[str, float]:
        of_episodes = super().advantages(tree)
        if not (of_episodes and spread(tree.returns)):
            return of_episodes
        repeated = [met for met in action_values(tree, self.discount) if len(met) > 1]
        if not any(decision.parent for met in repeated for decision in met):
            return of_episodes
        leads = [_centred(met) for met in repeated]
        of_group = spread([lead for own in leads for lead in own.values()])
        credit = {id: self.episode_weight * own for id, own in of_episodes.items()}
        for own in leads:
            deviation = spread(list(own.values())) if self.per_state else of_group
            for decision, lead in own.items():
                credit[decision.id] += lead / (deviation + 1e-6 if self.scale else 1.0)
        return credit


def _centred(met: Mapping[Decision, float]) -> dict[Decision, float]:
    """Exactly 0 where the values differ by rounding alone."""
    worth = list(met.values())
    mean, differs = fmean(worth), bool(spread(worth))
    return {decision: (own - mean) * differs for decision, own in met.items()}
