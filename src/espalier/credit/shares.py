"""What each decision of a tree is worth, and how much of the tree it stands for."""

from collections.abc import Sequence
from math import fsum, hypot, sqrt
from statistics import fmean

from espalier.trace.record import Tree


def values(tree: Tree, without: str | None = None) -> dict[str, float]:
    """For each decision with a scored episode, the expected return: the mean over its children.

    A mean over leaves would give more weight to the branches that were forked more often.
    `without` names a part of the reward to leave out.
    """
    found = {
        episode.last.id: fsum(earned for name, earned in episode.parts.items() if name != without)
        for episode in tree.episodes
        if episode.parts is not None
    }
    for decision in reversed(tree.decisions):
        if scored := [found[child.id] for child in tree.branches(decision) if child.id in found]:
            found[decision.id] = fmean(scored)
    return found


def reach(tree: Tree) -> dict[str, float]:
    """The share of its start that goes through each decision. The scored siblings of a fork split theirs.

    A restart counts as a start. Were it to split a share, its being chosen would bias its siblings' weight.
    """
    scored, found = values(tree), {d.id: 1.0 for d in tree.decisions if d.parent is None or d.is_restart}
    for parent in tree.decisions:
        if played := [child.id for child in tree.branches(parent)]:
            branches = sum(id in scored for id in played) or len(played)
            found |= dict.fromkeys(played, found[parent.id] / branches)
    return found


def shares(tree: Tree) -> dict[str, float]:
    """Each decision's weight in the loss, so that every turn of a start counts once however it was forked.

    Playouts split the turn at which they were drawn, and leave the later ones to the episode that goes on.
    """
    through = reach(tree)
    found = dict.fromkeys((decision.id for decision in tree.decisions), 0.0) | through
    for parent in tree.decisions:
        children = tree.children(parent)
        if len(playouts := [one.id for one in children if one.is_playout and one.rewards is not None]) > 1:
            found |= {one.id: through[parent.id] / len(playouts) * (one.id in playouts) for one in children}
    return found


def moments(numbers: Sequence[float], weights: Sequence[float]) -> tuple[float, float]:
    """The weighted mean and population standard deviation."""
    pairs, total = list(zip(numbers, weights, strict=True)), fsum(weights)
    mean = fsum(weight * number for number, weight in pairs) / total
    return mean, hypot(*(sqrt(weight / total) * (number - mean) for number, weight in pairs))
