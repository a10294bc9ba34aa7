"""The estimators on arrays: their values, their intervals' coverage, and what they refuse."""

import runpy
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from scipy.optimize import brentq

from espalier.online.estimates import estimators
from espalier.online.estimates.estimators import Evidence
from espalier.online.estimates.intervals import lower_bound
from espalier.online.estimates.scores import score

BENCHMARK = runpy.run_path(Path(__file__).parents[2] / "benchmarks/online_estimates.py")
EACH = np.eye(3)


def evidence(logging, choice, *, count=600, right=(0.2, 0.7, 0.1), labels=False):
    """Every decision has the same probabilities, and the candidate always takes `choice`."""
    rng = np.random.default_rng(0)
    taken, label = rng.choice(3, count, p=logging), rng.choice(3, count, p=right)
    is_told = ((taken == label) | labels)[:, None]
    least, most = EACH[label] * is_told, np.where(is_told, EACH[label], 1 - EACH[taken])
    candidate = EACH[[choice] * count]
    return Evidence(
        taken, np.tile(logging, (count, 1)), np.ones(count, bool), candidate, candidate, least, most
    )


@pytest.mark.parametrize("title", ["Learning, epsilon 0.3", "Learning, draws from its beliefs cubed"])
def test_intervals_hold_the_truth_in_about_95_percent_of_adaptive_logs(title):
    found = BENCHMARK["measure"](replace(BENCHMARK["SETUPS"][title], decisions=600), range(100))
    for name in ("inverse_propensity", "doubly_robust", "difference"):
        held, width = np.mean(found[name], axis=0)
        assert len(found[name]) > 70
        assert held >= 0.91
        assert width < 1.6 * np.mean(found["normal"], axis=0)[1]


def test_the_bound_is_that_of_a_binomial_likelihood_ratio():
    def excess(p, right=30, wrong=10.5):  # half a term is added at the extreme
        best = right / (right + wrong)
        return right * np.log(best / p) + wrong * np.log((1 - best) / (1 - p)) - 1.9207

    assert lower_bound(np.repeat([1.0, 0.0], [30, 10]), 0) == pytest.approx(
        brentq(excess, 0.1, 0.7), abs=1e-4
    )
    assert lower_bound(np.zeros(5), 0) == 0
    assert 0.8 < lower_bound(np.ones(20), 0) < 0.9


def test_the_estimates_are_the_textbook_sums():
    log = evidence([0.6, 0.3, 0.1], 1)
    scores, predicted = score(log), estimators.predicted_outcomes(log)[:, 1]
    matched, right = log.taken == 1, log.least[:, 1]
    assert scores["inverse_propensity"]["value"] == pytest.approx((matched * right / 0.3).mean())
    robust = (predicted + matched * (right - predicted) / 0.3).mean()
    assert scores["doubly_robust"]["value"] == pytest.approx(robust)
    assert scores["effective_size"] == pytest.approx(600 * 0.3)
    assert scores["replay"]["value"] is None
    assert scores["replay"]["at_least"] < 0.7 < scores["replay"]["at_most"]
    assert (scores["verdict"], scores["verdict_by"]) == ("better", "doubly_robust")
    assert score(evidence([0.3, 0.6, 0.1], 0))["verdict"] == "worse"


def test_a_prediction_knows_nothing_of_its_own_decision_or_of_later_ones():
    log = evidence([0.6, 0.3, 0.1], 1, count=50)
    is_late = np.arange(50) >= 30
    least, most = (np.where(is_late[:, None], 1.0, known) for known in (log.least, log.most))
    other = replace(log, taken=np.where(is_late, 2, log.taken), least=least, most=most)
    first, second = map(estimators.predicted_outcomes, (log, other))
    np.testing.assert_allclose(first[:31], second[:31])
    assert not np.allclose(first[31], second[31])


def test_the_effective_size_counts_heavy_weights_that_were_never_drawn():
    log = evidence([0.98, 0.02, 0.0], 1)
    scores = score(replace(log, taken=np.zeros(600, int)))
    assert scores["effective_size"] == pytest.approx(12)
    assert "about 1,500 decisions" in scores["refusal"]
    assert scores["inverse_propensity"] is scores["doubly_robust"] is None


def test_a_greedy_log_bounds_the_candidate_and_with_labels_scores_it_exactly():
    scores = score(evidence([1.0, 0.0, 0.0], 1))
    assert scores["refusal"].startswith("100% of the candidate's choices are actions that")
    assert (scores["replay"]["at_least"], scores["verdict"]) == (0, "undecided")
    assert scores["replay"]["at_most"] == pytest.approx(1 - scores["logged"]["value"])
    scores = score(log := evidence([1.0, 0.0, 0.0], 1, labels=True))
    assert scores["replay"]["value"] == pytest.approx(log.least[:, 1].mean())
    assert (scores["verdict"], scores["verdict_by"]) == ("better", "replay")
    assert "Go by the replay" in scores["refusal"]


def test_a_few_choices_out_of_reach_widen_the_interval():
    log = evidence([1.0, 0.0, 0.0], 0, count=20_000, right=(0.0, 1.0, 0.0))
    log.candidate[:800] = EACH[1]
    found = score(log)["inverse_propensity"]
    assert found["low"] == 0
    assert 0.04 < found["high"] < 0.05


def test_probabilities_that_the_actions_do_not_follow_are_refused():
    log = evidence([0.8, 0.1, 0.1], 1)
    assert "do not follow" in score(replace(log, logging=np.full((600, 3), 1 / 3)))["refusal"]


def test_feedback_that_leaves_the_taken_action_open_is_refused():
    log = evidence([0.6, 0.3, 0.1], 1)
    scores = score(replace(log, least=0 * log.least))
    assert "does not say whether the action taken was right" in scores["refusal"]
    assert scores["logged"]["value"] is None


def test_with_one_probability_logged_an_action_that_never_had_a_chance_is_not_counted_as_wrong():
    log = evidence([0.5, 0.5, 0.0], 1, count=4000, right=(0.0, 0.0, 1.0))
    guess = np.where(EACH[log.taken], 0.5, 0.25)
    log.candidate[:200] = EACH[2]
    found = score(replace(log, logging=guess, is_whole=~log.is_whole))["inverse_propensity"]
    assert found["value"] == 0
    assert found["high"] > 0.05
