"""`credit.name=state`, on graphs small enough to work out."""

from random import Random
from statistics import fmean

import pytest

from espalier import Decision, Tree
from espalier.credit.graph import action_values
from espalier.credit.rules import Grpo
from espalier.credit.state import State


def played(*episodes):
    """Each is a letter for the state of every turn, and its last reward or those of all turns."""
    decisions = []
    for name, (states, earned) in enumerate(episodes):
        rewards = earned if isinstance(earned, list) else [0] * (len(states) - 1) + [earned]
        for turn, (state, reward) in enumerate(zip(states, rewards, strict=True)):
            parent, parts = f"{name}/{turn - 1}" if turn else None, None if reward is None else {"r": reward}
            decisions.append(Decision(id=f"{name}/{turn}", parent=parent, state=state.strip(), rewards=parts))
    return Tree(decisions)


def worth(tree, discount):
    return {d.id: value for met in action_values(tree, discount) for d, value in met.items()}


def test_a_good_turn_of_a_lost_episode_is_worth_what_others_made_of_it():
    tree = played(("sab", 1), ("sac", 0), ("sd", 0), ("sd", 0))
    assert worth(tree, 1) == pytest.approx(
        {"0/0": 0.5, "0/1": 1, "0/2": 1, "1/0": 0.5, "1/1": 0, "1/2": 0}
        | dict.fromkeys(["2/0", "2/1", "3/0", "3/1"], 0)
    )
    credit, by_episode = State().advantages(tree), Grpo().advantages(tree)
    assert by_episode["1/0"] < 0 < credit["1/0"]
    assert credit["1/1"] < by_episode["1/1"]
    assert credit["1/2"] == by_episode["1/2"]


def test_a_detour_of_a_won_episode_is_blamed_for_its_length():
    tree = played(("ssa", 1), ("sa", 1), ("sa", 0))
    assert State(episode_weight=0).advantages(tree)["0/0"] < 0
    assert State(episode_weight=0, discount=1).advantages(tree)["0/0"] == 0


@pytest.mark.parametrize("discount", [0, 0.7, 1])
def test_the_values_are_those_that_repeated_backups_reach(discount):
    draw = Random(0)
    lengths = [draw.randint(1, 9) for _ in range(12)]
    tree = played(*((draw.choices("abcde", k=n), [draw.gauss(0, 1) for _ in range(n)]) for n in lengths))
    worst, value = min(e.last.rewards["r"] for e in tree.episodes), dict.fromkeys("abcde", 0)
    for _ in range(300):
        own = {
            d.id: d.rewards["r"] + next((discount * value[c.state] for c in tree.children(d)), -worst)
            for d in tree.decisions
        }
        value = {state: fmean(own[d.id] for d in tree.decisions if d.state == state) for state in value}
    assert worth(tree, discount) == pytest.approx(own)


@pytest.mark.parametrize(
    "episodes",
    [
        [("sa", 1), ("sbc", 0), ("sdef", 1)],
        [("s", 1), ("s", 0), ("s", 0.5)],
        [("   ", 1), ("   ", 0)],
        [("sab", None), ("sac", 1)],
    ],
    ids=["only the start repeats", "one turn", "states unknown", "a lone survivor"],
)
def test_it_is_grpo_where_no_state_repeats(episodes):
    tree = played(*episodes)
    assert State(episode_weight=0.1).advantages(tree) == Grpo().advantages(tree)


def test_equal_returns_teach_nothing():
    credit = State().advantages(played(("ssa", [-1, -1, -1]), ("sas", [-1, -1, -1]), ("sa", [-1, -2])))
    assert set(credit.values()) == {0}


@pytest.mark.parametrize("shift", [-5, 100])
def test_a_constant_added_to_every_ending_changes_nothing(shift):
    episodes = [("ssaab", 1), ("sa", 0), ("sab", 0), ("ssab", 1)]
    shifted = played(*((states, earned + shift) for states, earned in episodes))
    assert State().advantages(shifted) == pytest.approx(State().advantages(played(*episodes)))


def test_an_unscored_episode_is_not_in_the_graph():
    episodes = [("sab", 1), ("sac", 0), ("sd", 0)]
    assert State().advantages(played(*episodes, ("sad", None))) == State().advantages(played(*episodes))
    assert State().advantages(played(("sa", None), ("sa", None))) == {}


def test_the_two_terms_add_up_by_their_weight_and_scale():
    tree = played(("sa", 4), ("sa", 0))
    assert State(episode_weight=0.5, scale=False).advantages(tree)["0/1"] == pytest.approx(0.5 * 2 + 2)
    assert State().advantages(tree)["0/1"] == pytest.approx(0.5**0.5 + 1.5**0.5, abs=1e-5)


@pytest.mark.parametrize("per_state", [False, True])
def test_small_gains_outweigh_one_large_loss_only_if_each_state_has_its_own_divisor(per_state):
    tree = played(("sabcde", [0, 0.01, 0.01, 0.01, -1, 0]), ("sabcde", [0] * 6))
    credit = State(episode_weight=0, per_state=per_state).advantages(tree)
    assert (sum(credit[f"0/{turn}"] for turn in range(6)) > 0) == per_state


def test_a_divisor_for_each_state_needs_scaling():
    with pytest.raises(ValueError, match="Remove one"):
        State(per_state=True, scale=False)
