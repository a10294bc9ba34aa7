"""From a batch of trees to what is trained on, and users' rules that go wrong."""

import sys

import numpy as np
import pytest
import torch

from espalier import Credit, Decision, Filter, InputError, Loss, Tree
from espalier.config.checks import check_can_learn
from espalier.config.model import load_config
from espalier.learn.learner import Learner
from espalier.learn.scoring import logprobs_of
from espalier.learn.settings import OptimSettings
from espalier.model.decoding import Decoding
from espalier.trace.tokens import Tokens
from espalier.training.crediting import assign_credit
from espalier.workers.diagnostics import kl_to_previous

from support.models import tiny_policy
from support.runs import tiny_config
from support.trees import group, random_advantages, random_decisions

POLICY = tiny_policy()
ANSWER = []


class Answering(Credit):
    def advantages(self, tree):
        return ANSWER[0](tree)


class Counting(Filter):
    def count(self, spreads, groups):
        return ANSWER[0]()


class Losing(Loss):
    def per_token(self, inputs):
        return ANSWER[0](inputs)


def credit_of(trees, answer=None, **changes):
    ANSWER[:] = [answer]
    credit = assign_credit(load_config(tiny_config(**changes)), trees, trees, None)
    return {decision.id: advantage for decision, advantage in credit.items()}


@pytest.mark.parametrize(
    ("answer", "message"),
    [
        (lambda tree: [1.0, 2.0], "must return a dict .* returned list"),
        (lambda tree: {"0": "high"}, "gave 'high' for 0, which is not a finite number"),
        (lambda tree: {"0": None}, "gave None for 0"),
        (lambda tree: {"0": torch.ones(2)}, "gave 2 numbers for the 0 tokens of 0"),
        (lambda tree: {"0": float("nan")}, "gave nan for 0"),
        (lambda tree: dict.fromkeys(tree.decisions, 1.0), "has a Decision as a key. Use decision.id"),
        (lambda tree: {0: 1.0}, "has 0 as a key"),
        (lambda tree: 1 / 0, r"raised ZeroDivisionError.*test_crediting.py, line \d+"),
        (lambda tree: sys.exit(0), "raised SystemExit"),
    ],
)
def test_a_credit_rule_that_goes_wrong_gets_one_message(answer, message):
    with pytest.raises(InputError, match=f"credit.name=.*Answering .*{message}"):
        credit_of([group(1, 0)], answer, credit=Answering)


def test_credit_may_be_any_kind_of_number():
    answer = {"0": np.float32(0.5), "1": torch.tensor(-2), "2": True}
    credit = credit_of([group(1, 0, 0)], lambda tree: answer, credit=Answering)
    assert (credit, set(map(type, credit.values()))) == ({"0": 0.5, "1": -2, "2": 1}, {float})


@pytest.mark.parametrize(
    ("answer", "message"),
    [
        (lambda: None, "returned None"),
        (lambda: 0.5, "returned 0.5"),
        (lambda: -1, "returned -1"),
        (lambda: {}["k"], "raised KeyError"),
    ],
)
def test_a_filter_that_goes_wrong_gets_one_message(answer, message):
    with pytest.raises(InputError, match=f"filter.name=.*Counting .*{message}"):
        credit_of([group(1, 0)], answer, filter=Counting)


@pytest.mark.parametrize(
    ("answer", "message"),
    [
        (lambda inputs: None, "returned NoneType"),
        (lambda inputs: inputs.logprobs.mean(), r"returned the shape \[\] for"),
        (lambda inputs: inputs.advantages, "without a gradient"),
        (lambda inputs: inputs.rewards, "raised AttributeError"),
    ],
)
def test_a_loss_that_goes_wrong_gets_one_message(answer, message):
    ANSWER[:] = [answer]
    learner = Learner(POLICY, Losing(name="mine"), OptimSettings(), Decoding())
    with pytest.raises(InputError, match=f"loss.name=mine .*{message}"):
        learner.step(random_advantages(random_decisions(1, count=3)), 0.0)


@pytest.mark.parametrize(
    ("changes", "rate"),
    [
        ({}, 0.3),
        ({"rollout__fork_size": 3}, 0.3),
        ({"rollout__fork_rate": 0}, 0),
        ({"rollout__fork_turns": 2}, 0),
        ({"credit": "grpo"}, 0),
        ({"team": "a2"}, 0),
        ({"env__name": "support.golden:Chat"}, 0),
        ({"loss": "supervised", "rollout__player": "random"}, 0),
    ],
)
def test_credit_by_forks_forks_unless_told_otherwise(changes, rate):
    config = load_config(tiny_config(**{"credit": "fork"} | changes))
    check_can_learn(config)
    assert config.rollout.fork_rate == load_config(config.to_dict()).rollout.fork_rate == rate


FAILED = {"ending": "error", "error": "KeyError", "rewards": {"reward": 0}}


def test_a_failed_episode_is_trained_against_but_never_imitated():
    tree = Tree(
        [
            Decision(id="good", rewards={"reward": 1}),
            Decision(id="bad", context=Tokens([3]), tokens=[5]),
            Decision(id="failure", parent="bad", **FAILED),
        ]
    )
    credit = credit_of([tree], credit="leave_one_out")
    assert credit == {"good": 1, "bad": -1, "failure": -1}
    learner = Learner(POLICY, load_config(tiny_config()).loss, OptimSettings(), Decoding())
    assert learner.step({d: credit[d.id] for d in tree.decisions[1:]}, 0.0)["loss"] == 1
    assert credit_of([tree], loss="supervised") == {"good": 1}


def test_a_turn_before_a_fork_is_imitated_if_any_branch_is_sound():
    tree = Tree([Decision(id="a"), Decision(id="b", parent="a"), Decision(id="c", parent="a", **FAILED)])
    assert credit_of([tree], loss="supervised") == {"a": 1, "b": 1}


def test_kl_to_previous_sees_a_small_step_past_replies_that_did_not_move():
    decisions = [Decision(id=str(n), context=Tokens([3 + n] * 300), tokens=[7]) for n in range(8)]
    for decision, now in logprobs_of(POLICY, decisions, Decoding(), 1024).items():
        decision.logprobs = [now.item() - 2e-4 * (decision.id == "5")]
    for seed in range(3):
        found = kl_to_previous(
            POLICY, {d: place for place, d in enumerate(decisions)}, Decoding(), 150, seed
        )["kl_to_previous"]
        assert found == pytest.approx(2e-4**2 / 2 / 8, rel=0.1)
