"""Credit for teams: C3 (Chen et al., arXiv:2603.06859), and MAGRPO, which it is compared with."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from math import fsum, hypot, prod
from statistics import fmean, pstdev
from typing import Literal

from pydantic import field_validator

from espalier.base.errors import InputError
from espalier.base.settings import Positive
from espalier.credit.fanout import spread_over_roles
from espalier.credit.rules import KL_PART, Baseline, Credit, against_starts, population_deviation, spread
from espalier.credit.shares import values
from espalier.trace.record import Tree


def centred(returns: Sequence[Sequence[float]], baseline: Baseline = "leave_one_out") -> list[float]:
    """For each alternative, the mean of its returns less the mean of the others' returns, or of all."""
    means = [fmean(own) for own in returns]
    if not spread(means):
        return [0.0] * len(returns)
    total, count = fsum(map(fsum, returns)), sum(map(len, returns))
    if baseline == "full_mean":
        return [mean - total / count for mean in means]
    return [fmean(own) - (total - fsum(own)) / (count - len(own)) for own in returns]


class C3(Credit):
    """A role's message is compared with other messages that the role sent from the same history."""

    fanout: tuple[Positive, ...] | None = None
    """Each role sends this many messages from one history, as a list with a number for each role.

    By default, `rollout.group_size` is split over the roles.
    """
    baseline: Baseline = "leave_one_out"
    """With `leave_one_out`, a message's baseline is the mean of its siblings.

    With `full_mean`, the mean includes the message itself.
    """
    normalize: Literal["none", "group"] = "none"
    """`group` scales each set of siblings to mean 0 and standard deviation 1, which adds a bias."""
    replay: bool = True
    """If false, episodes fork only at the first role, and later messages are compared across histories."""
    ignore_kl: bool = True
    """If true, advantages leave out the penalty of `loss.kl_in=reward`, as the published method does."""

    @field_validator("fanout", mode="before")
    @classmethod
    def _accept_commas(cls, fanout: object) -> object:
        return str(fanout).split(",") if isinstance(fanout, str | int) else fanout

    def needs_several_starts(self, forks: bool) -> bool:
        return not forks

    def needs_siblings(self) -> bool:
        return self.replay

    def plan_fanout(self, roles: Mapping[str, bool], budget: int) -> tuple[int, ...]:
        if not self.replay or not (roles or self.fanout):
            return super().plan_fanout(roles, budget)
        if self.fanout is None:
            return spread_over_roles(roles, budget)
        given = f"credit.fanout={list(self.fanout)}"
        if not roles:
            raise InputError(f"{given} needs a team. Set team.name, or fork by rollout.fork_turns instead.")
        if len(self.fanout) != len(roles):
            raise InputError(
                f"{given} does not match the team's {len(roles)} roles ({', '.join(roles)}). "
                "Give a number for each role, or set credit.fanout=null."
            )
        if prod(self.fanout) != budget:
            raise InputError(
                f"{given} makes {prod(self.fanout)} episodes, and the budget is rollout.group_size={budget}. "
                "Change either one, or set credit.fanout=null."
            )
        return self.fanout

    def advantages(self, tree: Tree) -> dict[str, float]:
        value = values(tree, without=KL_PART if self.ignore_kl else None)
        groups: dict[object, dict[str, float]] = defaultdict(dict)
        for episode in (episode for episode in tree.episodes if episode.parts is not None):
            for depth, decision in enumerate(episode.decisions):
                groups[decision.parent if self.replay else depth][decision.id] = value[decision.id]
        result: dict[str, float] = {}
        for siblings in groups.values():
            credit = centred([[own] for own in siblings.values()], self.baseline)
            if self.normalize == "group" and spread(credit):
                mean, deviation = fmean(credit), pstdev(credit)
                credit = [(own - mean) / deviation for own in credit]
            result.update(zip(siblings, credit, strict=True))
        for decision in tree.decisions:  # a role that calls tools takes several replies for one message
            (child, *others) = tree.children(decision) or [decision]
            if not others and child.role == decision.role and child.id in result and self.replay:
                result[child.id] = result[decision.id]
        return result


class Magrpo(Credit):
    """This is GRPO for a team: every role gets the episode's return less the mean return of its group."""

    baseline: Baseline = "full_mean"
    """With `full_mean`, the baseline is the mean of all the group's episodes.

    With `leave_one_out`, it is the mean of the others.
    """
    scale: bool = True
    """If true, advantages are divided by the population standard deviation of the group's returns."""

    def needs_several_starts(self, forks: bool) -> bool:
        return True

    def advantages(self, tree: Tree) -> dict[str, float]:
        divisor = hypot(population_deviation(tree), 1e-4) if self.scale else 1.0
        return {id: own / divisor for id, own in against_starts(tree, self.baseline).items()}
