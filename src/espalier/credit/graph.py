"""The graph of states that a group's episodes form, and the value of each decision in it."""

from collections import defaultdict
from math import fsum

import numpy as np

from espalier.credit.shares import values
from espalier.trace.record import Decision, Tree

DISCOUNT = 0.95


def visits(tree: Tree) -> list[list[Decision]]:
    """The scored decisions of each state. One whose state is not known is alone."""
    scored, found = values(tree), defaultdict(list)
    for decision in tree.decisions:
        if decision.id in scored:
            found[decision.state or decision].append(decision)
    return list(found.values())


def action_values(tree: Tree, discount: float = DISCOUNT) -> list[dict[Decision, float]]:
    """For the decisions of each state, the reward plus the discounted value of the state that followed.

    A state's value is the mean over its decisions, so a turn of a lost episode is worth what other episodes
    made of the place where it led. The worst ending counts as 0. Otherwise the discount would reward
    stalling where endings are negative, and giving up where they are positive.
    """
    from scipy.sparse import coo_array, eye_array
    from scipy.sparse.linalg import spsolve

    states = visits(tree)
    state_of = {decision: number for number, met in enumerate(states) for decision in met}
    if not state_of:
        return []
    following = [[state_of[child] for child in tree.children(d) if child in state_of] for d in state_of]
    rewards = np.array([fsum((decision.rewards or {}).values()) for decision in state_of])
    is_last = np.array([not later for later in following])
    rewards[is_last] -= rewards[is_last].min()

    edges = [(discount / len(later), row, state) for row, later in enumerate(following) for state in later]
    shares = [(1 / len(states[state]), state, row) for row, state in enumerate(state_of.values())]
    step, mean = (
        coo_array(([e[0] for e in own], ([e[1] for e in own], [e[2] for e in own])), shape, float).tocsr()
        for own, shape in ((edges, (len(state_of), len(states))), (shares, (len(states), len(state_of))))
    )
    worth = spsolve(eye_array(len(states), format="csr") - mean @ step, mean @ rewards)
    found = iter((rewards + step @ np.atleast_1d(worth)).tolist())
    return [{decision: next(found) for decision in met} for met in states]
