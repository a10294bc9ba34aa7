"""Every tree that a small decision process can grow, with its chance, against its true policy gradient.

A history is the string of the actions so far, and the policy has one logit for each history.
"""

from collections import Counter
from functools import cache
from itertools import product
from math import prod, sqrt
from statistics import fmean

import pytest

from espalier import Decision, Tree
from espalier.credit.gae import Gae
from espalier.credit.graph import action_values
from espalier.credit.rules import Fork, Grpo, LeaveOneOut, signal
from espalier.credit.shares import shares
from espalier.credit.teams import C3, Magrpo
from espalier.rollout.restarts import most_in_doubt
from espalier.trace.record import RESTART

from support.trees import group

CHANCE_OF_B = {"": 0.6, "a": 0.3, "b": 0.45, "bb": 0.8}
REWARDS = {"a": 0.1, "b": 0, "aa": 0.5, "ab": -0.2, "ba": 0.9, "bb": -0.1, "bba": 2, "bbb": 0}
FORKS = {
    "never": {},
    "after one action only": {"b": 3},
    "late": {"bb": 3},
    "at every turn": {"a": 2, "b": 2, "bb": 2},
}
STARTS = 2


def chance(history, action):
    return CHANCE_OF_B[history] if action == "b" else 1 - CHANCE_OF_B[history]


def score(path):
    """The slope of the last action's log-prob in its logit."""
    return (path[-1] == "b") - CHANCE_OF_B[path[:-1]]


def to_go(history):
    actions = "ab" if history in CHANCE_OF_B else ""
    return sum(chance(history, a) * (REWARDS[history + a] + to_go(history + a)) for a in actions)


def visits(history):
    return prod(chance(history[:turn], action) for turn, action in enumerate(history))


TRUE = {
    h: visits(h) * sum(chance(h, a) * score(h + a) * (REWARDS[h + a] + to_go(h + a)) for a in "ab")
    for h in CHANCE_OF_B
}


def families(history, count, forks):
    """Each way for `count` siblings and all after them to go: its chance, and (path, children) for each."""
    if history not in CHANCE_OF_B:
        return [(1.0, ())]
    one = [
        (chance(history, action) * p, (history + action, later))
        for action in "ab"
        for p, later in families(history + action, forks.get(history + action, 1), forks)
    ]
    return [(prod(p for p, _ in ways), [way for _, way in ways]) for ways in product(one, repeat=count)]


def decisions(family, parent=None):
    for number, (path, later) in enumerate(family):
        id = f"{parent}.{number}"
        place = {"id": id, "parent": parent, "turn": len(path), "state": f"at {path[:-1]}"}
        yield Decision(**place, text=path, rewards={"reward": REWARDS[path]})
        yield from decisions(later, id)


@cache
def all_trees(forks):
    trees = [(p, Tree(decisions(family))) for p, family in families("", STARTS, FORKS[forks])]
    assert sum(p for p, _ in trees) == pytest.approx(1)
    return [(p, tree, shares(tree)) for p, tree in trees]


def mean_estimate(advantages, forks):
    mean = Counter()
    for p, tree, share in all_trees(forks):
        credit = advantages(tree)
        for d in tree.decisions:
            mean[d.text[:-1]] += p * share[d.id] * credit[d.id] * score(d.text) / STARTS
    return dict(mean)


def with_a_wrong_critic(tree):
    estimates = Gae().estimate(tree, {d: 0.3 * len(d.text) for d in tree.decisions})
    return {decision.id: estimate.advantage for decision, estimate in estimates.items()}


SHRUNK = (STARTS - 1) / STARTS
"""What a baseline that holds the episode's own return leaves of the gradient."""
RULES = {
    "leave_one_out": (LeaveOneOut().advantages, 1),
    "fork": (Fork().advantages, 1),
    "c3": (C3().advantages, 1),
    "gae": (with_a_wrong_critic, 1),
    "grpo": (Grpo(scale=False).advantages, SHRUNK),
    "magrpo": (Magrpo(scale=False).advantages, SHRUNK),
}


@pytest.mark.parametrize("forks", FORKS)
@pytest.mark.parametrize("rule", RULES)
def test_the_mean_estimate_is_the_true_gradient_however_the_tree_was_forked(rule, forks):
    advantages, factor = RULES[rule]
    assert min(map(abs, TRUE.values())) > 0.01
    assert mean_estimate(advantages, forks) == pytest.approx({h: factor * own for h, own in TRUE.items()})


def test_credit_at_forks_alone_is_exact_if_every_turn_forks():
    assert mean_estimate(Fork(between_forks="zero").advantages, "at every turn") == pytest.approx(TRUE)


@pytest.mark.parametrize("forks", FORKS)
def test_the_divisor_has_the_mean_that_it_has_without_forks(forks):
    replies = sum(p * sum(share.values()) for p, _, share in all_trees(forks))
    assert replies == pytest.approx(STARTS * sum(map(visits, CHANCE_OF_B)))


@pytest.mark.parametrize("count", [2, 3])
def test_probes_give_the_gradient_of_their_turn_whatever_their_number(count):
    """After `b`, with a player that is the policy itself."""
    mean = 0
    for p, family in families("b", count + 1, {}):
        returns = [REWARDS[path] + sum(REWARDS[last] for last, _ in later) for path, later in family]
        endings = ["done", *["playout"] * count]
        siblings = [
            Decision(id=str(n), parent="b", text=family[n][0], rewards={"r": returns[n]}, ending=endings[n])
            for n in range(count + 1)
        ]
        tree = Tree([Decision(id="b"), *siblings])
        credit, share = Fork().advantages(tree), shares(tree)
        assert sum(share[d.id] for d in siblings) == pytest.approx(1)
        mean += p * sum(share[d.id] * credit[d.id] * score(d.text) for d in siblings)
    assert visits("b") * mean == pytest.approx(TRUE["b"])


@cache
def restarted_trees(notes):
    """Three starts, and then a restart from the state that they leave most in doubt."""
    trees = []
    for p, family in families("", 3, {}):
        starts = Tree(decisions(family))
        chosen = most_in_doubt(starts, starts.decisions)[0]
        for q, again in families(chosen.text[:-1], 1, {}):
            first, *later = decisions(again, "again")
            first.parent, first.notes = chosen.parent, dict.fromkeys(notes, True)
            trees.append((p * q, Tree([*starts.decisions, first, *later])))
    return trees


def bias(advantages, trees, uncounted=0):
    """For each state, the mean estimate over what its visits should add up to, less 1."""
    found, weight = Counter(), Counter()
    for p, tree in trees:
        credit, share = advantages(tree), shares(tree)
        for d in tree.decisions:
            found[d.text[:-1]] += p * share[d.id] * credit[d.id] * score(d.text)
            weight[d.text[:-1]] += p * share[d.id]
        for history in {d.text[:-1] for d in tree.decisions}:
            weight[history] -= p * uncounted
    return {h: found[h] / (weight[h] * TRUE[h] / visits(h)) - 1 for h in TRUE}


def test_a_restart_that_split_a_share_as_forks_do_would_bias_the_gradient():
    assert min(bias(LeaveOneOut().advantages, restarted_trees(())).values()) == pytest.approx(
        -0.068, abs=1e-3
    )


@pytest.mark.parametrize(("rule", "expected"), [(LeaveOneOut(), 0), (Grpo(scale=False), -1 / 3)])
def test_restarts_make_a_state_count_more_and_do_not_bias_its_gradient(rule, expected):
    assert bias(rule.advantages, restarted_trees((RESTART,))) == pytest.approx(dict.fromkeys(TRUE, expected))


def state_term(tree):
    return {d.id: own - fmean(met.values()) for met in action_values(tree, 1) for d, own in met.items()}


def test_the_term_of_the_state_is_exact_without_restarts_and_near_it_with_them():
    """Of the visits to a state, one goes into its baseline."""
    plain = [(p, Tree(decisions(family))) for p, family in families("", 3, {})]
    assert bias(state_term, plain, uncounted=1) == pytest.approx(dict.fromkeys(TRUE, 0))
    assert max(map(abs, bias(state_term, restarted_trees((RESTART,)), uncounted=1).values())) < 0.06


def tree_of(parents, returns, probes=()):
    rewards = {id: None if earned is None else {"r": earned} for id, earned in returns.items()}
    return Tree(
        Decision(id=id, parent=parent, rewards=rewards.get(id, {}), ending="playout" * (id in probes) or None)
        for id, parent in parents.items()
    )


def test_probes_leave_the_later_turns_to_the_episode_that_goes_on():
    parents = {"root": None, "main": "root", "later": "main", "p": "root", "q": "root", "lost": "root"}
    tree = tree_of(parents, {"lost": None}, probes=("p", "q", "lost"))
    assert shares(tree) == {"root": 1, "main": 0, "later": 1, "p": 0.5, "q": 0.5, "lost": 0}


def test_an_unscored_branch_leaves_its_share_to_its_siblings():
    share = shares(tree_of({"root": None, "a": "root", "b": "root", "c": "root"}, {"c": None}))
    assert (share["root"], share["a"], share["b"]) == (1, 0.5, 0.5)


def forked_starts(*leaves):
    parents = {str(j): None for j in range(len(leaves))}
    returns = {f"{j}.{k}": earned for j, own in enumerate(leaves) for k, earned in enumerate(own)}
    return tree_of(parents | {id: id[0] for id in returns}, returns)


@pytest.mark.parametrize(("rule", "deviation"), [(Grpo(), sqrt(0.5)), (Magrpo(), 0.5)])
def test_starts_that_nearly_agree_do_not_blow_up_the_advantages_of_their_forks(rule, deviation):
    credit = rule.advantages(forked_starts([0, 1], [0, 1.001]))
    assert credit["0.1"] == pytest.approx(0.25 / deviation, rel=0.01)
    assert max(map(abs, credit.values())) < 1


def test_the_deviation_weighs_each_episode_by_its_share():
    plain, forked = group(1, 0, 0.5), forked_starts([1] * 5, [0], [0.5] * 2)
    assert signal(forked) == pytest.approx(signal(plain))
    credit = Grpo().advantages(forked)
    assert [credit[id] for id in ("0.3", "1.0", "2.1")] == pytest.approx([1, -1, 0], abs=1e-5)


def test_c3_values_a_message_by_its_children_and_not_by_its_leaves():
    parents = {"a": None, "good": "a", "bad": "a", "b": None} | {f"good{n}": "good" for n in range(3)}
    credit = C3().advantages(tree_of(parents, {"good": 1, "b": 0.5}))
    assert (credit["a"], credit["b"]) == (0, 0)


@pytest.mark.parametrize("rule", [Grpo(), Magrpo()])
def test_huge_returns_do_not_overflow(rule):
    for tree in (group(1e200, 0), forked_starts([1e200, 0], [0])):
        assert 0.3 < rule.advantages(tree)["0"] < 1.1
