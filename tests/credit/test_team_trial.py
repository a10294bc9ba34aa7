"""The comparison in benchmarks/team_credit.py, at the smallest size."""

import importlib
import json
from pathlib import Path

from transformers import AutoTokenizer

import espalier


def test_the_trial_warms_up_on_the_teams_prompts_tunes_apart_and_spends_equal_tokens(
    tmp_path, monkeypatch, capsys
):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    start, trial = map(importlib.import_module, ("team_start", "team_credit"))
    task, model = start.TASKS["belongings"]._replace(careful_steps=1), tmp_path / "belongings"
    monkeypatch.setitem(start.TASKS, "belongings", task)
    monkeypatch.setattr(start, "_CARELESS_STEPS", 1)
    monkeypatch.setenv("ESPALIER_EVAL__EPISODES", "2")
    start.warm_up("belongings", model)

    row = {"question": "Ann has a dog. Bob has a van. What has Bob got?", "answer": "vehicle"}
    ((question, message, _),), ((relayed, _),) = start._examples(task, [row])
    contexts = []
    for said in ({}, {"team.roles.reasoner.message": f" A{message}"}):
        with espalier.Trainer(start.RECIPE, start.task_settings("belongings", model) | said) as trainer:
            contexts.append(list(trainer.rollout([row])[0].episodes[0].decisions[len(said)].context))
    assert contexts == AutoTokenizer.from_pretrained(model)([question, relayed]).input_ids

    monkeypatch.setattr(trial, "FANOUTS", [(8, 2)])
    monkeypatch.setitem(trial.RATES, "belongings", [1e-3])
    for _ in range(2):  # the second only reads
        trial.compare("belongings", tmp_path, seeds=1, tokens=100, problems=2)
    rows = [json.loads(line) for line in (tmp_path / "runs.jsonl").read_text().splitlines()]
    assert [trial.Run(*row["run"]).settings["eval.seed"] for row in rows] == [1, 1, 1, 0, 0, 0]
    assert all(100 <= row["tokens"] < 500 for row in rows)
    assert capsys.readouterr().out.count("| C3, normalised | 8, 2 |") == 2
