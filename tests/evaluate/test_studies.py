from math import log
from random import Random

import pytest
from scipy import stats

from espalier import Decision, Tree
from espalier.envs.math.grader import answer_symbol
from espalier.evaluate import studies
from espalier.evaluate.buckets import Alternative, Bucket
from espalier.evaluate.score import score_trees
from espalier.evaluate.statistics import holm, p_against_zero, pass_at, wilson_interval
from espalier.evaluate.tables import Table


def bucket(*returns, **more):
    return Bucket("p", [Alternative("", list(own)) for own in returns], **more)


def test_reliability_counts_what_it_excludes():
    agrees, opposes = bucket([0, 0], [1, 1], [2, 2]), bucket([0, 2], [1, 1], [2, 0])
    constant_half, one_continuation = bucket([1, 0], [1, 1], [1, 2]), bucket([0], [1], [2])
    (row,) = studies.reliability([agrees, agrees, opposes, constant_half, one_continuation])
    assert (row["buckets"], row["excluded"], row["spearman"]["mean"]) == (3, 2, pytest.approx(1 / 3))
    (row,) = studies.reliability([bucket([1, 1], [0, 0]), bucket([1, 0], [0, 1]), bucket([1, 1], [1, 0])])
    assert (row["sign_agreement"]["mean"], row["excluded"]) == (0.5, 1)


def test_noise_signal_and_implied_reliability():
    (row,) = studies.reliability([bucket([1, 1, 1, 0], [0, 1, 0, 0])])
    noise, signal = 0.25 / 4, 0.125 - 0.25 / 4
    assert (row["noise"]["mean"], row["signal"]["mean"]) == pytest.approx((noise, signal))
    assert row["implied_reliability"]["mean"] == pytest.approx(1 / 3)


@pytest.mark.parametrize(("n", "c"), [(2, 2), (2, 8), (8, 4)])
@pytest.mark.parametrize("shared_draws", [False, True])
def test_the_noise_law_holds_unless_siblings_share_their_draws(n, c, shared_draws):
    rng, buckets = Random(0), []
    for _ in range(300):
        common = [rng.random() for _ in range(2 * c)]
        rows = [
            [float((u if shared_draws else rng.random()) < 0.4 + j / 50) for u in common] for j in range(n)
        ]
        buckets.append(Bucket("p", [Alternative("", row[:c], again=[row[c:]]) for row in rows]))
    (row,) = studies.noise(buckets)
    assert row["in_band"] != shared_draws
    assert shared_draws or row["ratio"]["mean"] == pytest.approx(1, abs=0.15)


def test_ablation_is_biased_in_the_exact_game():
    nulls = [Alternative("", [1, 0, 0, 0]), Alternative("No message.", [1, 1, 0, 0])]
    empty, worded = studies.ablation([bucket([1, 1, 1, 0], [0, 1, 0, 0], nulls=nulls)] * 3)
    assert (empty["bias"]["mean"], empty["null_level"]["mean"], empty["p"]) == (1 / 4, 1 / 4, 0)
    assert (worded["bias"]["mean"], worded["gap_to_first"]["mean"]) == (0, -1 / 4)


def test_ablation_splits_influential_buckets_by_whether_their_values_differ():
    def case(outputs, second, null):
        arms = [Alternative("", [1, 1], [outputs[0]] * 2), Alternative("", [second] * 2, [outputs[1]] * 2)]
        return Bucket("p", arms, nulls=[Alternative("", [null])])

    (row,) = studies.ablation([case("11", 1, 1)] * 2 + [case("12", 1, 0)] * 5 + [case("12", 0, 0)] * 5)
    assert [row[f"bias_{name}"]["mean"] for name in ("low_influence", "equal_q", "differing_q")] == [
        0,
        1,
        0.5,
    ]
    assert row["strata_p"] < 0.01


def test_influence_is_corrected_for_small_samples_and_not_clipped():
    def influence(*outputs):
        return studies.influence(Bucket("p", [Alternative("", [0], list(own)) for own in outputs]))

    assert influence("11", "22") == pytest.approx(log(2) + 1 / 8)
    assert influence("12", "12") == pytest.approx(1 / 8 - 1 / 4)
    assert answer_symbol(r"\boxed{0.5}") == answer_symbol("The answer is 1/2.") != answer_symbol("fruit")
    assert answer_symbol("I would begin by drawing the triangle and its three heights") is None


def test_fidelity_is_against_fresh_continuations():
    fresh = [[[0], [2]], [[1], [1]], [[2], [0]]]
    arms = [
        Alternative("", [0], again=again, credit={"good": j, "blind": 0}) for j, again in enumerate(fresh)
    ]
    rows = {row["method"]: row for row in studies.credit([Bucket("p", arms)])}
    assert [row["fidelity"]["mean"] for row in rows.values()] == pytest.approx([1, 0, -1])
    assert rows["good"]["variance"]["mean"] == 1


def test_the_bootstrap_interval_is_near_the_normal_one():
    found = studies.estimate([0, 1] * 200)
    assert (found["low"], found["high"]) == pytest.approx((0.451, 0.549), abs=0.005)


def test_the_tests_agree_with_scipy():
    gaps = [0.08, 0.1, 0.07, -0.01, 0.09]
    assert p_against_zero(gaps) == pytest.approx(stats.ttest_1samp(gaps, 0).pvalue)
    assert holm([0.04, 0.01, 0.03, 0.6]) == pytest.approx([0.09, 0.04, 0.09, 0.6])
    assert (pass_at(2, 4, 1), pass_at(2, 4, 3), pass_at(4, 4, 0)) == (0.5, 1, 0)


def test_avg_and_pass_at_k():
    def problem(name, *results):
        return Tree(
            Decision(id=f"{name}{i}", problem=name, rewards={"r": r}, success=r == 1)
            for i, r in enumerate(results)
        )

    score = score_trees([problem("a", 1, 0, 0, 0), problem("b", 0, 0, 0, 0), problem("c", 1, 1, 1, 0)])
    assert (score.score, score.n, score.rewards["a"]) == (pytest.approx(1 / 3), 3, [1, 0, 0, 0])
    assert score.details["pass_at"] == pytest.approx({"1": 1 / 3, "2": 0.5, "4": 2 / 3})
    assert score.details["wilson_over_draws"] == wilson_interval(4, 12)
    assert str(score).endswith("avg@4 over 3 problems, pass@4 66.7%")


def test_text_stays_text_in_tables():
    table = Table("100%", ["a|b", "<b>"], [["[x_1] & \\input", "1 ± 2"]])
    assert table.markdown().splitlines()[2] == r"| a\|b | \<b> |"
    assert r"{[}x\_1] \& \textbackslash{}input & 1 $\pm$ 2 \\" in table.latex()
    assert r"\caption{100\%}" in table.latex()
