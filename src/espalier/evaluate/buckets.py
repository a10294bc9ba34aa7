"""A bucket is one decision point: some alternative messages, and the returns that followed each."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from espalier.credit.rules import Credit
from espalier.trace.advantage import mean_of
from espalier.trace.record import Decision, Tree


@dataclass
class Alternative:
    text: str
    returns: list[float]
    outputs: list[str] = field(default_factory=list)
    """What the next role said in each continuation."""
    again: list[list[float]] = field(default_factory=list)
    """The returns of further, independent sets of continuations."""
    credit: dict[str, float] = field(default_factory=dict)
    """By method."""


@dataclass
class Bucket:
    problem: str
    alternatives: list[Alternative]
    prefix: Sequence[Mapping[str, Any]] = ()
    """The messages that the role saw."""
    nulls: list[Alternative] = field(default_factory=list)

    @property
    def returns(self) -> list[list[float]]:
        return [alternative.returns for alternative in self.alternatives]

    def to_row(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_row(cls, row: Mapping[str, Any]) -> "Bucket":
        arms = {name: [Alternative(**arm) for arm in row.get(name, [])] for name in ("alternatives", "nulls")}
        return cls(row["problem"], arms["alternatives"], row.get("prefix", ()), arms["nulls"])


def alternatives_of(tree: Tree, role: str, sizes: Sequence[int]) -> dict[Decision, Alternative]:
    """The role's messages, with their scored continuations split into sets of these sizes."""
    earned = {d: episode.reward for episode in tree.episodes for d in episode.decisions}
    found = {}
    for decision in (d for d in tree.decisions if d.role == role):
        children, sets = list(tree.children(decision)), []
        for size in sizes:
            sets.append([child for child in children[:size] if earned[child] is not None])
            del children[:size]
        if all(sets):
            first, *later = ([earned[child] or 0.0 for child in members] for members in sets)
            found[decision] = Alternative(decision.text, first, [child.text for child in sets[0]], later)
    return found


def credit_by(rule: Credit, returns: Sequence[Sequence[float]]) -> list[float]:
    """What a rule gives each alternative, when it is shown just these returns."""
    decisions = []
    for j, own in enumerate(returns):
        decisions.append(Decision(id=str(j), turn=1))
        decisions += [
            Decision(id=f"{j}.{k}", parent=str(j), turn=2, rewards={"reward": r}) for k, r in enumerate(own)
        ]
    advantages = rule.advantages(Tree(decisions))
    return [mean_of(advantages.get(str(j), 0.0)) for j in range(len(returns))]
