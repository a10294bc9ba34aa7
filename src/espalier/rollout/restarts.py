"""Where a problem's budget goes once its starts are played: to the states whose outcome is most in doubt."""

from collections.abc import Container
from math import inf, sqrt

from espalier.credit.graph import action_values
from espalier.credit.rules import spread
from espalier.rollout.settings import RolloutSettings
from espalier.trace.record import Decision, Tree
from espalier.trace.trie import build_trie

_UNSEEN = 0.03
"""The doubt about a state whose visits all agree, as a share of the range of the returns."""


class Budget:
    """That of one problem. It is spent in rounds of at most `rollout.group_size` restarts."""

    def __init__(self, settings: RolloutSettings) -> None:
        self._settings, self._rounds, self._tokens, self._restarts = settings, 0, 0, 0

    def next_round(self, tree: Tree, possible: Container[Decision]) -> list[Decision]:
        """The decisions that are to get a sibling each, of those where that is `possible`."""
        count = 0 if self._is_settled(tree) else self._affordable(tree)
        chosen = most_in_doubt(tree, possible)[:count] if count > 0 else []
        self._rounds, self._restarts = self._rounds + 1, self._restarts + len(chosen)
        return chosen

    def _is_settled(self, tree: Tree) -> bool:
        """If all returns are equal: at once for a solved problem, and after one round of search otherwise."""
        is_solved = all(episode.last.success for episode in tree.episodes)
        return not spread(tree.returns) and (is_solved or self._rounds > 0)

    def _affordable(self, tree: Tree) -> int:
        settings = self._settings
        played = max(len(tree.episodes), settings.group_size + self._restarts)  # a restart may be dropped
        count = min(settings.group_size, (settings.budget_episodes or inf) - played)
        if settings.budget_tokens:
            drawn = [decision for decision in tree.decisions if decision.drawn]
            before, self._tokens = self._tokens, len(build_trie(drawn).tokens) if drawn else 0
            if self._tokens == before:  # restarts that cost nothing would never use it up
                return 0
            count = min(count, (settings.budget_tokens - self._tokens) * played // self._tokens)
        return int(count)


def most_in_doubt(tree: Tree, possible: Container[Decision]) -> list[Decision]:
    """The earliest decision of each state, by the standard error of that state's value, largest first.

    Where nothing differs yet, this leaves the states that were seldom visited and have most turns ahead.
    """
    width = max(tree.returns, default=0) - min(tree.returns, default=0) or 1
    turns, doubt = max(decision.turn for decision in tree.decisions), {}
    for met in action_values(tree):
        if first := min((d for d in met if d in possible), key=lambda d: d.turn, default=None):
            count, unseen = len(met), _UNSEEN * width * (1 - (first.turn - 1) / turns)
            doubt[first] = (spread(list(met.values())) * sqrt(1 - 1 / count) + unseen) / sqrt(count)
    return sorted(doubt, key=lambda decision: -round(doubt[decision] / width, 9))
