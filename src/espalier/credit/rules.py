"""Credit rules: pure functions from a tree to an advantage for each decision."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import frexp, fsum, ldexp, sqrt
from statistics import fmean
from typing import ClassVar, Literal

from espalier.base.locations import PluginName
from espalier.base.settings import Settings
from espalier.credit.fanout import spread_over_roles
from espalier.credit.shares import moments, reach, values
from espalier.trace.advantage import AnyAdvantage
from espalier.trace.record import Decision, Tree

Baseline = Literal["leave_one_out", "full_mean"]

KL_PART = "kl penalty"
"""The part of a reward that `loss.kl_in=reward` adds. No function's name can be the same."""

_NOISE = 1e-10
"""Returns this close, relative to their size, differ by rounding alone."""


def spread(returns: Sequence[float]) -> float:
    """The sample standard deviation, and exactly 0 for equal returns."""
    if len(returns) < 2 or max(returns) - min(returns) <= _NOISE * max(1.0, *map(abs, returns)):
        return 0.0
    mean, unit = fmean(returns), ldexp(0.5, frexp(max(map(abs, returns)))[1])  # or squares could overflow
    return unit * sqrt(fsum(((value - mean) / unit) ** 2 for value in returns) / (len(returns) - 1))


def population_deviation(tree: Tree) -> float:
    """Of the returns, with each episode weighted by its share. Exactly 0 for equal returns."""
    if not spread(tree.returns):
        return 0.0
    share = reach(tree)
    return moments(tree.returns, [share[e.last.id] for e in tree.episodes if e.reward is not None])[1]


def sample_deviation(tree: Tree) -> float:
    """Of the returns. The sample is the starts, as forks only look closer at those."""
    starts = _scored_starts(tree)
    if starts == len(tree.returns):
        return spread(tree.returns)
    return population_deviation(tree) * sqrt(starts / max(1, starts - 1))


def _scored_starts(tree: Tree) -> int:
    return len({episode.decisions[0] for episode in tree.episodes if episode.reward is not None})


@dataclass(frozen=True)
class Estimate:
    value: float
    """What the critic expected before the message."""
    advantage: float
    share: float = 1.0
    """Of its tree."""

    @property
    def target(self) -> float:
        return self.value + self.advantage


class Credit(Settings, ABC):
    """The `credit` section of a config. Derive from it for a rule of your own; fields are its settings."""

    uses_critic: ClassVar[bool] = False
    """If so, a critic is trained, and `estimate` and `rescale` take the place of `advantages`."""
    default_fork_rate: ClassVar[float] = 0.0
    """The `rollout.fork_rate` of a single agent, if the config does not say where to fork."""
    reads_playouts: ClassVar[bool] = False
    """Whether it gives credit to the side branches of `rollout.playout`."""
    reads_restarts: ClassVar[bool] = False
    """Whether it allows for a budget's restarts having been chosen by how their siblings went."""

    name: PluginName = ""
    """This rule turns rewards into advantages.

    It is `grpo`, `state`, `leave_one_out`, `fork`, `c3`, `magrpo`, `mappo`, `gae`, or your own class as
    `file.py:Name`.
    """

    @abstractmethod
    def advantages(self, tree: Tree) -> Mapping[str, AnyAdvantage]:
        """By decision id, a number or one for each token. A decision that is left out is not trained on."""

    def needs_several_starts(self, forks: bool) -> bool:
        """Whether a group of one episode would leave it nothing to compare."""
        return False

    def plan_fanout(self, roles: Mapping[str, bool], budget: int) -> tuple[int, ...]:
        """The messages that each role sends from one history. `roles` says, in order, which are trained."""
        return (budget, *[1] * (len(roles) - 1))

    def needs_siblings(self) -> bool:
        """Whether a role's message gets credit only against others from the same history."""
        return False

    def estimate(self, tree: Tree, values: Mapping[Decision, float]) -> dict[Decision, Estimate]:
        """From the critic's value before each decision."""
        raise NotImplementedError("A rule that uses a critic must define estimate().")

    def rescale(self, estimates: Mapping[Decision, Estimate]) -> dict[Decision, float]:
        """The advantages of a whole batch."""
        return {decision: estimate.advantage for decision, estimate in estimates.items()}


def signal(tree: Tree) -> float:
    """The spread of a tree's returns, or if it has playouts, the mean spread among those of one fork."""
    forks = ([child for child in tree.children(parent) if child.is_playout] for parent in tree.decisions)
    spreads = [
        spread([fsum(p.rewards.values()) for p in playouts if p.rewards is not None])
        for playouts in forks
        if playouts
    ]
    return fmean(spreads) if spreads else sample_deviation(tree)


def against_starts(tree: Tree, baseline: Baseline) -> dict[str, float]:
    """Each decision's value, less the mean of the other starts, or the mean of those and itself.

    It stands in for its own start, or else the baseline would lean on it less the more it was forked.
    A restart is set against the starts, and is in no baseline.
    """
    value = values(tree)
    starts = [value[root.id] for root in tree.branches(None) if root.id in value]
    if len(starts) < 2 or not spread(tree.returns):
        return dict.fromkeys(value, 0.0)
    total, count, start_of = fsum(starts), len(starts), dict[str | None, float]()
    for decision in (d for d in tree.decisions if d.id in value):
        own_start = start_of.get(decision.parent, value[decision.id])
        start_of[decision.id] = total / count if decision.is_restart else own_start
    if baseline == "full_mean":
        return {id: own - (total + (own - start_of[id])) / count for id, own in value.items()}
    return {id: own - (total - start_of[id]) / (count - 1) for id, own in value.items()}


class Grpo(Credit):
    """A reply's advantage is its episode's return less the mean return of its group."""

    reads_restarts: ClassVar[bool] = True

    scale: bool = True
    """If true, advantages are divided by the standard deviation of the group's returns."""

    def needs_several_starts(self, forks: bool) -> bool:
        return True

    def advantages(self, tree: Tree) -> dict[str, float]:
        if _scored_starts(tree) == 1 < len(tree.episodes):
            return {}  # a lone survivor would still count in the loss's divisor
        divisor = sample_deviation(tree) + 1e-6 if self.scale else 1.0
        return {id: own / divisor for id, own in against_starts(tree, "full_mean").items()}


class LeaveOneOut(Credit):
    """A reply's advantage is its episode's return less the mean of the group's other episodes (RLOO)."""

    reads_restarts: ClassVar[bool] = True

    def needs_several_starts(self, forks: bool) -> bool:
        return True

    def advantages(self, tree: Tree) -> dict[str, float]:
        return against_starts(tree, "leave_one_out")


class Fork(Credit):
    """A reply's advantage is its return less the mean of its siblings, the other replies at the same fork.

    Siblings start from one state, so the difference is due to this decision and what followed it.
    """

    default_fork_rate: ClassVar[float] = 0.3  # without forks it would be leave-one-out under another name
    reads_playouts: ClassVar[bool] = True

    between_forks: Literal["inherit", "zero"] = "inherit"
    """With `inherit`, a reply without siblings is compared with the baseline of the fork before it.

    With `zero`, it gets no advantage.
    """

    def needs_several_starts(self, forks: bool) -> bool:
        return not forks

    def plan_fanout(self, roles: Mapping[str, bool], budget: int) -> tuple[int, ...]:
        return spread_over_roles(roles, budget) if roles else (budget,)

    def advantages(self, tree: Tree) -> dict[str, float]:
        value = values(tree)
        result = dict.fromkeys(value, 0.0)
        inherited: dict[str | None, float] = {}
        for parent in (None, *tree.decisions):
            children = tree.children(parent)
            result |= _playout_credit([child for child in children if child.is_playout])
            baselines = _sibling_baselines(children, value)
            above = inherited.get(None if parent is None else parent.id)
            if not baselines and above is not None and self.between_forks == "inherit":
                baselines = {child.id: above for child in children if child.id in value}
            for id, baseline in baselines.items():
                inherited[id] = baseline
                result[id] = value[id] - baseline if spread([value[id], baseline]) else 0.0
        return result


def _playout_credit(playouts: Sequence[Decision]) -> dict[str, float]:
    """Playouts are compared with each other alone, as only they share the player that finished them."""
    earned = {
        playout.id: fsum(playout.rewards.values()) for playout in playouts if playout.rewards is not None
    }
    baselines = _sibling_baselines(playouts, earned) if spread(list(earned.values())) else earned
    return {id: earned[id] - baseline for id, baseline in baselines.items()}


def _sibling_baselines(siblings: Sequence[Decision], value: dict[str, float]) -> dict[str, float]:
    """For each scored sibling, the mean of the others. Empty if there is nothing to compare."""
    scored = {sibling.id: value[sibling.id] for sibling in siblings if sibling.id in value}
    total = fsum(scored.values())
    return {id: (total - own) / (len(scored) - 1) for id, own in scored.items()} if len(scored) > 1 else {}


BUILTIN_CREDIT = {
    "grpo": f"{__name__}:Grpo",
    "state": "espalier.credit.state:State",
    "leave_one_out": f"{__name__}:LeaveOneOut",
    "fork": f"{__name__}:Fork",
    "c3": "espalier.credit.teams:C3",
    "magrpo": "espalier.credit.teams:Magrpo",
    "mappo": "espalier.credit.gae:Mappo",
    "gae": "espalier.credit.gae:Gae",
}
