"""The one rule for an episode that fails.

What the model caused counts against it: the episode is unsolved, and earns no more than 0 or the worst of its
group. Only a fault of the surroundings leaves it unscored.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from math import fsum

from espalier.base.calls import Failure
from espalier.envs.protocol import add_reward
from espalier.trace.record import Decision, Episode, Tree

FAILURE_PART = "failure"
"""The part of a reward that takes a failed episode down to the worst of its group."""


def fail(decision: Decision, failure: Failure) -> None:
    decision.ending, decision.error, decision.success = failure.ending, str(failure), None
    if failure.unscored:
        decision.rewards = None


def rank_failures_last(tree: Tree) -> Tree:
    """Once the whole group is known. A playout's group is the other playouts of its fork."""
    if not any(decision.error for decision in tree.decisions):
        return tree
    _rank({episode.last: episode.reward for episode in tree.episodes if episode.reward is not None})
    for children in map(tree.children, tree.decisions):
        _rank({d: fsum(d.rewards.values()) for d in children if d.is_playout and d.rewards is not None})
    tree.reset(tree.decisions)  # its episodes hold their returns
    return tree


def _rank(returns: Mapping[Decision, float]) -> None:
    worst, is_rate = min([0.0, *returns.values()]), any(last.success is not None for last in returns)
    for last, earned in returns.items():
        if last.error is not None:
            last.success = False if is_rate else None
            if earned > worst:
                last.rewards = add_reward(last.rewards, {FAILURE_PART: worst - earned})


def successes(episodes: Sequence[Episode]) -> dict[Decision, bool]:
    """Whether each episode was solved, by its last decision. Empty if none says.

    One that failed or was cut short is unsolved. One that ends without saying is left out, unless no episode
    ever says False, as silence is then the environment's way to say it.
    """
    said = {episode.last.success for episode in episodes if episode.last.error is None} - {None}
    if not said and all(episode.last.success is None for episode in episodes):
        return {}
    return {
        last: bool(last.success)
        for last in (episode.last for episode in episodes)
        if last.success is not None or last.ending != "done" or False not in said
    }


def failures(trees: Sequence[Tree]) -> Counter[str]:
    """How many episodes each error cost, scored or not."""
    return Counter(episode.last.error for tree in trees for episode in tree.episodes if episode.last.error)
