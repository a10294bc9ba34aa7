"""Real steps of the examples, the recipes and the public data."""

from pathlib import Path

import pyarrow.parquet as pq
import pytest

import espalier

from support.models import tiny_model
from support.runs import metrics, weights_moved

EXAMPLES = Path(__file__).parents[2] / "examples"
SHORT = {
    "run.steps": 1,
    "rollout.problems": 2,
    "rollout.group_size": 4,
    "eval.episodes": 2,
    "run.save_every": 0,
}
UNEARNED = {"loss__entropy": 0.01}
"""Where a random model earns nothing, this bonus gives the step its gradient."""


def one_step(source, out, **changes):
    summary = espalier.train(
        source, SHORT | {key.replace("__", "."): v for key, v in changes.items()}, out=out
    )
    (row,) = metrics(out)
    assert (summary["status"], row["unscored"]) == ("finished", 0)
    assert weights_moved(out)
    return row


@pytest.mark.parametrize("name", ["prompts", "env", "gym", "mix", "team"])
def test_an_example(tmp_path, name):
    bonus = UNEARNED if name in ("gym", "mix", "team", "prompts") else {}
    row = one_step(EXAMPLES / name / "config.yaml", tmp_path, model__name=tiny_model(), **bonus)
    assert row["eval/n"] == (4 if name == "mix" else 2)


def test_the_gsm8k_recipe_reads_gsm8k(tmp_path, test_data):
    files = {"env__data": test_data / "gsm8k/test.jsonl", "model__name": tiny_model(), **UNEARNED}
    assert one_step("gsm8k-cpu", tmp_path, rollout__max_tokens=6, eval__fraction=0.1, **files)["eval/n"] == 2


def test_gsm8k_with_a_reward_file(tmp_path, test_data):
    files = {"env__data": test_data / "gsm8k/test.jsonl", "model__name": tiny_model(), **UNEARNED}
    row = one_step(EXAMPLES / "gsm8k/config.yaml", tmp_path, rollout__max_tokens=8, **files)
    assert {"reward/correct", "reward/well_formed"} <= row.keys()


def test_microban(tmp_path, test_data):
    levels = test_data / "sokoban/microban.xsb"
    row = one_step("sokoban-cpu", tmp_path, model__name=tiny_model(), env__data=levels, eval__fraction=0.1)
    assert row["turns"] > 1
    assert row["grad_norm"] > 0


def test_the_free_text_protocol_of_sokoban(tmp_path):
    row = one_step("sokoban", tmp_path, model__name=tiny_model(), rollout__max_tokens=6, rollout__problems=1)
    assert (row["turns"], row["env/valid"], row["reward/format"]) == (5, 0, -0.5)
    assert row["tokens/learner"] < row["tokens/flat"] / 2
    assert all(text.startswith("<think>") for text in pq.read_table(tmp_path / "traces")["text"].to_pylist())


def test_a_pretrained_model_learns_the_project_that_init_writes(tmp_path):
    espalier.init("env", out=tmp_path, hardware="cpu")
    # A few large steps of an adapter take a fraction of the time of the project's own thirty.
    quick = {"model.lora": True, "optim.lr": 1e-3, "run.steps": 12, "eval.every": 0, "diagnostics.kl": False}
    quick["model.precision"] = "fp32"  # so that processors with and without bf16 take the same path
    scores = espalier.train(tmp_path / "config.yaml", quick, out=tmp_path / "run")["eval"]
    assert scores["after"]["score"] > 0.8 > scores["before"]["high"]
