"""Sweeps, suites and their tables."""

import json
import os
import shutil
import signal
import sys
import threading

import pytest
import yaml
from scipy import stats

import espalier
from espalier import InputError
from espalier.config.model import load_config
from espalier.rundir.directory import RunDirectory

from support.forking import forking_python
from support.models import tiny_model
from support.runs import saved_steps, summary, tiny_config, weights_moved
from support.teams import team_config, trees, write_rows


def questions(path, start, count):
    return str(
        write_rows(path, [{"question": f"Say {n}.", "answer": n} for n in range(start, start + count)])
    )


@pytest.mark.parametrize(("recipe", "count"), [("teams-main", 15), ("teams-long", 3), ("teams-a3", 15)])
def test_a_dry_run_lists_the_published_runs(command, recipe, count):
    status, output, _ = command("sweep", recipe, "--dry-run")
    *commands, last = output.splitlines()
    assert (status, last, len(set(commands))) == (0, f"{count} runs", count)
    assert commands[0].startswith(f"espalier train {recipe} credit.name=c3 run.seed=0 --out runs/c3-seed0")
    assert command("sweep", recipe, "credit=mappo", "run.seed=0", "--dry-run")[1].endswith("\n1 run\n")


def test_the_published_suites(command):
    assert command("suites", "teams-main", "--dry-run")[1].endswith("\n4 evaluations\n")
    plans = espalier.score_suites("teams-long", dry_run=True)
    assert {plan["suite"]: plan["samples"] for plan in plans} == {
        "MATH500": 4,
        "Minerva": 4,
        "GSM8K": 4,
        "CMATH": 4,
        "AMC23": 16,
        "AIME": 16,
    }
    assert (len(plans), {plan["temperature"] for plan in plans}) == (30, {None})
    assert (load_config("teams-a3").fanout, load_config("teams-a3", ["credit=mappo"]).fanout) == (
        (2, 2, 2),
        (8, 1, 1),
    )


@pytest.fixture
def forked_jobs(monkeypatch):
    monkeypatch.setattr("espalier.commands.studies.jobs._ESPALIER", (forking_python(), "-m", "espalier"))
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(sys.path))


@pytest.mark.usefixtures("forked_jobs")
def test_a_sweep_goes_on_after_a_failure_and_skips_what_is_finished(command, tmp_path):
    config = team_config(
        env__name="math",
        loss__entropy=0.1,
        run__steps=1,
        eval__suites__only__data=questions(tmp_path / "q.jsonl", 0, 2),
    )
    config["sweep.model.name"] = [str(tmp_path / "absent"), tiny_model()]
    (file := tmp_path / "config.yaml").write_text(yaml.safe_dump(config))
    status, output, _ = command("sweep", file, "--out", tmp_path / "runs", "--jobs", 2)
    assert (status, output.splitlines()[-1]) == (1, "2 runs, 1 failed, 1 finished")
    assert [weights_moved(file.parent) for file in tmp_path.glob("runs/*/summary.json")] == [True]
    assert [cell["status"] for cell in espalier.sweep(file, out=tmp_path / "runs", dry_run=True)] == [
        "planned",
        "skipped",
    ]
    assert "| c3 | 1 | 0.0 |" in command("table", tmp_path / "runs")[1]
    with pytest.raises(InputError, match=r"optim\.lr was 0\.001"):
        espalier.sweep(file, ["optim.lr=0.5"], out=tmp_path / "runs", dry_run=True)


@pytest.mark.usefixtures("forked_jobs")
def test_sigterm_to_a_sweep_has_its_run_save_and_starts_no_other(tmp_path):
    config = tiny_config(run__steps=10_000, run__save_every=0, optim__lr=1e-6) | {"sweep.run.seed": [0, 1]}
    (file := tmp_path / "config.yaml").write_text(yaml.safe_dump(config))
    run, has_ended = RunDirectory(tmp_path / "runs/seed0"), threading.Event()

    def terminate():
        while not has_ended.wait(0.02):
            if run.metrics():
                os.kill(os.getpid(), signal.SIGTERM)
                break

    threading.Thread(target=terminate).start()
    try:
        with pytest.raises(espalier.RunStopped, match="SIGTERM"):
            espalier.sweep(file, out=tmp_path / "runs")
    finally:
        has_ended.set()
    assert (summary(run.path)["status"], saved_steps(run.path)) == ("stopped", [len(run.metrics())])
    assert (run.is_live(), (tmp_path / "runs/seed1").exists()) == (False, False)
    with run.locked():
        assert espalier.sweep(file, ["run.seed=0"], out=tmp_path / "runs")[0]["status"] == "running"


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ([], "has no sweep section"),
        (["sweep.run.sed=[1,2]"], "Did you mean run.seed?"),
        (["sweep.run.seed=1,1"], "lists a value twice"),
        (["sweep.run.seed=[1"], "not a list"),
        ([f"sweep.run.{key}={list(range(1, 40))}" for key in ("seed", "steps")], "the limit is 1,000"),
    ],
)
def test_a_bad_sweep_exits_2(command, settings, message):
    status, _, error = command("sweep", "gsm8k-cpu", *settings, "--dry-run")
    assert (status, message in error) == (2, True), error


@pytest.fixture
def scored(tmp_path):
    """A run, and the records of its three suites."""
    suites = {
        name: {"data": questions(tmp_path / f"{name}.jsonl", 10 * i, 2)} for i, name in enumerate("BAC")
    }
    suites["A"] |= {"samples": 3}
    suites["C"] |= {"temperature": 0, "in_average": False}
    espalier.train(
        team_config(env__name="math", run__steps=1, eval__suites=suites, loss__entropy=0.1),
        out=tmp_path / "run",
    )
    assert weights_moved(tmp_path / "run")
    return tmp_path / "run", espalier.score_suites(tmp_path / "run")


def test_suites_are_recorded_once(scored, monkeypatch):
    run, records = scored
    assert [(r["suite"], r["samples"], r["n"], r["step"]) for r in records] == [
        ("B", 1, 2, 1),
        ("A", 3, 2, 1),
        ("C", 1, 2, 1),
    ]
    assert (list(records[1]["rewards"].values()), records[1]["metrics"]["boxed"]) == ([[0, 0, 0]] * 2, 0)
    assert [r["seed"] for r in espalier.score_suites(run, ["eval.repeats=2"])] == [0, 1] * 3
    monkeypatch.delattr("espalier.commands.scores.suites.open_rollouts")
    assert espalier.score_suites(run) == json.loads(json.dumps(records))


def test_the_table_tests_c3_against_the_stronger_baseline(scored, tmp_path, command):
    figures = {"c3": [0.8, 0.9, 0.85], "magrpo": [0.7, 0.72, 0.77], "mappo": [0.5, 0.6, 0.55]}
    for method, scores in figures.items():
        for seed, score in enumerate(scores):
            run = shutil.copytree(scored[0], tmp_path / "all" / f"{method}{seed}")
            config = yaml.safe_load((run / "config.yaml").read_text())
            config["credit"]["name"], config["run"]["seed"] = method, seed
            (run / "config.yaml").write_text(yaml.safe_dump(config))
            for file in run.glob("suites/*.json"):
                record = json.loads(file.read_text())
                file.write_text(
                    json.dumps(record | {"score": {"B": score, "A": 0.1, "C": 0.9}[record["suite"]]})
                )
    with pytest.raises(InputError, match=r"espalier suites \S+c30 eval\.step=0"):
        espalier.table([tmp_path / "all"], untrained=True)
    for name in ("c31", "c32"):  # one would do, and two count once
        espalier.score_suites(tmp_path / "all" / name, ["eval.step=0"])
    result, with_start = (espalier.table([tmp_path / "all"], untrained=flag) for flag in (False, True))
    assert (with_start["methods"][1:], with_start["tests"]) == (result["methods"], result["tests"])
    untrained = "| untrained | 1 | 0.0 | 0.0 | 0.0 | 0.0 | 0 | 0 | 0 |"
    assert untrained in command("table", tmp_path / "all", "--untrained")[1]
    assert "| c3 | 3 | 85.0 ± 5.0 | 10.0 ± 0.0 | 90.0 ± 0.0 | 47.5 ± 2.5 | 12 |" in result["markdown"]
    first, second, _ = result["tests"]
    paired = stats.ttest_rel(figures["c3"], figures["magrpo"])
    assert (first["against"], first["suite"], second["holm_p"]) == ("magrpo", "B", 1)
    assert (first["p"], first["holm_p"]) == pytest.approx((paired.pvalue, 3 * paired.pvalue))
    assert (first["low"], first["high"]) == pytest.approx(tuple(paired.confidence_interval()))
    assert r"c3 & 3 & 85.0 $\pm$ 5.0" in command("table", tmp_path / "all", "--latex")[1]
    assert espalier.table([tmp_path / "all"], test="mappo")["tests"][0]["against"] == "c3"


def test_a_run_may_train_on_part_of_a_file(tmp_path):
    config = team_config(
        env__name="support.endings:Parity",
        env__data=questions(tmp_path / "q.jsonl", 0, 50),
        env__max_problems=3,
    )
    espalier.train(config, out=tmp_path / "run")
    first, second = ({tree.decisions[0].problem for tree in trees(tmp_path / "run", step)} for step in (1, 2))
    assert first == second
    assert weights_moved(tmp_path / "run")
