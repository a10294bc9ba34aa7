import pytest

import espalier
from espalier.envs.sokoban import Sokoban
from espalier.evaluate.problems import Problems, held_out_problems
from espalier.evaluate.settings import EvalSettings

from support.envs import Walk
from support.runs import metrics, tiny_config

SOKOBAN = Sokoban(Sokoban.Settings())


def ids(problems):
    return {problem.id for problem in problems}


def rows(path, names):
    path.write_text("".join(f'{{"name": {name}}}\n' for name in names))
    return str(path)


def test_evaluation_boards_are_distinct_and_kept_out_of_training():
    kept_out, let_in = (Problems(SOKOBAN, EvalSettings(exclude=exclude), 0) for exclude in (True, False))
    assert len(ids(kept_out.validation)) == 512
    (clean, hits), (leaky, same_hits) = (problems.for_step(1, 320) for problems in (kept_out, let_in))
    assert not ids(clean) & ids(kept_out.validation)
    assert 10 < hits == same_hits == sum(problem.id in ids(let_in.validation) for problem in leaky)
    assert [problem.seed for problem in leaky[:3]] == [10000, 10001, 10002]


def test_the_validation_problems_follow_their_own_seed_only():
    first, other_run, other_seed = (
        ids(Problems(SOKOBAN, EvalSettings(episodes=20, seed=seed), run).validation)
        for seed, run in ((0, 0), (0, 1), (1, 0))
    )
    assert first == other_run != other_seed


def test_the_held_out_tier_needs_enough_different_boards():
    assert len(ids(held_out_problems(SOKOBAN, 5, 512))) == 512
    with pytest.raises(espalier.InputError, match="different problems of 640"):
        held_out_problems(Sokoban(Sokoban.Settings(size=5)), 5, 512)


def test_a_fraction_keeps_equal_rows_on_one_side(tmp_path):
    env = Walk(Walk.Settings(data=rows(tmp_path / "all.jsonl", [*range(20)] * 2)))
    problems = Problems(env, EvalSettings(fraction=0.25), 0)
    assert (len(problems.validation), len(problems.pool)) == (5, 30)
    assert not ids(problems.validation) & ids(problems.pool)


def test_overlap_with_a_validation_file_is_reported(tmp_path, caplog):
    files = {
        "env__data": rows(tmp_path / "a.jsonl", range(6)),
        "eval__data": rows(tmp_path / "b.jsonl", range(4, 9)),
    }
    result = espalier.train(
        tiny_config(eval__episodes=None, eval__every=2, run__steps=3, **files), out=tmp_path / "run"
    )
    assert "Overlap: 2 rows" in caplog.text
    assert [row.get("eval/n") for row in metrics(tmp_path / "run")] == [None, 5, 5]
    assert result["eval"]["before"]["n"] == 5
    assert espalier.eval(tmp_path / "run", {"eval.data": files["env__data"]}).details["trained_on"] == 4


def test_eval_scores_all_of_a_file_that_has_no_validation_part(tmp_path):
    config = tiny_config(env__data=rows(tmp_path / "all.jsonl", range(9)), eval__episodes=4)
    assert (espalier.eval(config).n, espalier.eval(config, ["eval.episodes=3"]).n) == (9, 3)


def test_a_run_can_be_scored_on_another_file(tmp_path):
    config = tiny_config(
        env__data=rows(tmp_path / "a.jsonl", range(8)), eval__fraction=0.25, eval__episodes=None
    )
    espalier.train(config, out=tmp_path / "run")
    other = rows(tmp_path / "b.jsonl", range(20, 25))
    assert [espalier.eval(tmp_path / "run", {key: other}).n for key in ("env.data", "eval.data")] == [5, 5]


def test_a_failed_evaluation_is_not_available_rather_than_zero():
    score = espalier.eval(tiny_config(env__fault="raise", env__always=True, eval__episodes=4))
    assert (score.score, score.n) == (None, 0)
    assert "KeyError" in str(score)


def test_the_temperature_of_evaluation_is_its_own():
    config = tiny_config(eval__episodes=64)
    assert (
        espalier.eval(config).score
        == espalier.eval(config, ["rollout.temperature=9", "eval.temperature=1"]).score
    )
    assert espalier.eval(config).by_problem != espalier.eval(config, ["eval.temperature=9"]).by_problem
