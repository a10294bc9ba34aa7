"""Curricula, and the plots of a run."""

import numpy as np
import pytest
from matplotlib.image import imread

import espalier
from espalier import InputError
from espalier.config.model import load_config
from espalier.view.plotting import centred_mean, winsorised

from support.models import tiny_model
from support.runs import metrics, same_weights, summary, tiny_config, weights

STAGES = {"short": {"env.turns": 1, "run.steps": 3}, "long": {"env": {"turns": 2}, "optim.lr": 1e-12}}


@pytest.mark.parametrize("lora", [False, True])
def test_each_stage_starts_from_the_model_before_it(tmp_path, lora):
    espalier.train(tiny_config(stages=STAGES, model__lora=lora), out=tmp_path)
    first = tmp_path / "stages/short"
    assert ([row["turns"] for row in metrics(first)], [row["turns"] for row in metrics(tmp_path)]) == (
        [1] * 3,
        [2] * 2,
    )
    assert all(weights(tmp_path)[name].allclose(tensor, atol=1e-8) for name, tensor in weights(first).items())
    scores = [espalier.eval(tmp_path, {"eval.episodes": 20, "eval.step": step}).rewards for step in (0, 2)]
    assert scores[0] == scores[1]


def test_seeds_of_a_curriculum_are_one_variant_and_another_model_ignores_its_start(tmp_path):
    for seed in (0, 1):
        config = tiny_config(stages=STAGES, run__seed=seed, eval__episodes=20)
        espalier.train(config, out=tmp_path / str(seed))
    assert [row["run_count"] for row in espalier.compare([tmp_path / "0", tmp_path / "1"])] == [2]
    rows = [row for stage in ("0/stages/short", "0") for row in metrics(tmp_path / stage)]
    (method,) = espalier.table([tmp_path / "0"])["methods"]
    assert method["evaluator_calls"] == sum(row["episodes"] for row in rows)
    other = {"model.name": tiny_model(seed=1)}
    assert espalier.eval(tmp_path / "1", other).rewards == espalier.eval(config, other).rewards


def test_one_command_resumes_a_curriculum(tmp_path):
    config, whole, broken = (
        tiny_config(stages=STAGES, stages__long__optim__lr=1e-3),
        tmp_path / "whole",
        tmp_path / "broken",
    )
    espalier.train(config, out=whole)
    stopped = espalier.train(config, ["run.time_limit=1e-9"], out=broken)
    assert (stopped["status"], stopped["model"]) == ("stopped", "stages/short/checkpoints/step-1")
    with pytest.raises(InputError, match=r"Name one of: .*stages/short"):
        espalier.export(broken, out=tmp_path / "model")
    with pytest.raises(InputError, match="--resume"):
        espalier.train(config, out=broken)
    espalier.train(config, ["stages.long.run.time_limit=1e-9"], out=broken, resume=True)
    assert (summary(broken / "stages/short")["status"], summary(broken)["step"]) == ("finished", 1)
    espalier.train(config, out=broken, resume=True)
    assert same_weights(weights(broken), weights(whole))


def test_a_fault_in_a_late_stage_is_found_before_the_first(tmp_path):
    with pytest.raises(InputError, match=r"Did you mean env\.turns\?"):
        espalier.train(tiny_config(stages=STAGES), ["stages.long.env.turn=2"], out=tmp_path / "run")
    with pytest.raises(InputError, match="Did you mean warmup"):
        espalier.check("cricket", ["stages.warmpu.run.steps=1"])
    with pytest.raises(InputError, match="not a checkpoint with whole weights"):
        espalier.check(tiny_config(run__start_from=str(tmp_path)))
    assert not (tmp_path / "run").exists()


def test_the_command_line_wins_over_a_stage():
    assert [load_config("cricket", stage=stage).run.steps for stage in ("warmup", None)] == [30, 100]
    settings = ["run.steps=1", "stages.main.run.steps=2"]
    assert [load_config("cricket", settings, stage).run.steps for stage in ("warmup", "main")] == [1, 2]
    assert load_config("cricket", ["stages.main=null"]).env.overs == 3
    assert load_config("cricket", ["stages=null"]).rollout.context is None


def test_curves_are_winsorised_and_smoothed():
    values, clipped = winsorised(np.array([1000.0, *range(99), -1000.0]))
    assert (values.min(), values.max(), clipped) == (1, 97, 4)
    assert centred_mean(np.array([5.0, 0, 0, 0, 0, 10])).tolist() == pytest.approx(
        [5 / 3, 5 / 4, 1, 2, 10 / 4, 10 / 3]
    )


def test_a_plot_is_redrawn_from_its_csv_and_leaves_the_log_alone(tmp_path, command):
    run = tmp_path / "run"
    espalier.train(
        tiny_config(
            env__name="cricket", env__protocol="choice", env__overs=2, env__variant="per_over", run__steps=3
        ),
        out=run,
    )
    log = (run / "metrics.jsonl").read_bytes()
    status, output, _ = command("plot", run, "--out", tmp_path / "first.png")
    assert (status, "first.csv" in output, (run / "metrics.jsonl").read_bytes()) == (0, True, log)
    assert "env/coherence/death" in (tmp_path / "first.csv").read_text()
    espalier.plot(tmp_path / "first.csv", out=tmp_path / "again.png")
    assert (imread(tmp_path / "again.png") == imread(tmp_path / "first.png")).all()
    (tmp_path / "mine.csv").write_text(mine := "step,loss\n1,0.5\n")
    espalier.plot(tmp_path / "mine.csv", out=tmp_path / "mine.png")
    assert "would replace" in command("plot", run, "--out", tmp_path / "mine.png")[2]
    assert (tmp_path / "mine.csv").read_text() == mine
    for kind, lines in (("svg", 2), ("pdf", 1), ("png", 3)):  # its own figures are renewed
        (run / "metrics.jsonl").write_bytes(b"".join(log.splitlines(keepends=True)[:lines]))
        espalier.plot(run, out=tmp_path / f"first.{kind}")
        assert len((tmp_path / "first.csv").read_text().splitlines()) == 1 + lines
    (tmp_path / "bad.csv").write_text("step,reward\n1,high\n")
    assert (
        "line 2: reward is 'high'" in command("plot", tmp_path / "bad.csv", "--out", tmp_path / "bad.png")[2]
    )
