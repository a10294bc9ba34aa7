"""The comparison in benchmarks/team_credit.py, at the smallest size."""

import importlib
import json
from pathlib import Path

import pytest
from transformers import AutoTokenizer

import espalier


@pytest.fixture
def start(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    module = importlib.import_module("team_start")
    monkeypatch.setattr(module, "_CARELESS_STEPS", 1)
    for name, task in module.TASKS.items():
        monkeypatch.setitem(module.TASKS, name, task._replace(careful_steps=1))
    return module


@pytest.mark.parametrize("task", ["belongings", "tally"])
def test_the_warm_up_teaches_the_prompts_that_the_team_gets(task, start, tmp_path):
    start.warm_up(task, tmp_path / task)
    settings = start.task_settings(task, tmp_path / task) | {"eval.episodes": 0}
    with espalier.Trainer(start.RECIPE, settings) as trainer:
        row = trainer.problems.at([0])[0][0].content
        ((question, message, *_),), ((relayed, _),) = start._examples(start.TASKS[task], [row])
        first = trainer.rollout([row])[0].decisions[0]
    prefill = trainer.config.team.roles["reasoner"].prefill
    with espalier.Trainer(
        start.RECIPE, settings | {"team.roles.reasoner.message": prefill + message, "credit.fanout": [1, 16]}
    ) as trainer:
        last = trainer.rollout([row])[0].decisions[-1]
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / task)
    assert [list(first.context), list(last.context)] == tokenizer([question, relayed]).input_ids


def test_every_method_is_tuned_apart_and_compared_at_equal_tokens(start, tmp_path, monkeypatch, capsys):
    trial = importlib.import_module("team_credit")
    monkeypatch.setattr(trial, "FANOUTS", [(8, 2)])
    monkeypatch.setitem(trial.RATES, "belongings", [1e-3])
    start.warm_up("belongings", tmp_path / "belongings")
    for _ in range(2):  # the second only reads
        trial.compare("belongings", tmp_path, seeds=1, tokens=300, problems=2)
    rows = [json.loads(line) for line in (tmp_path / "runs.jsonl").read_text().splitlines()]
    assert [trial.Run(*row["run"]).settings["eval.seed"] for row in rows] == [1, 1, 1, 0, 0, 0]
    assert all(300 <= row["tokens"] < 900 for row in rows)
    assert capsys.readouterr().out.count("| C3, normalised | 8, 2 |") == 2
