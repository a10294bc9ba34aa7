import json
import math
from statistics import fmean

import pyarrow.parquet as pq
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import espalier
from espalier.training.metrics import rollout_metrics

from support.envs import Constant, Scaled
from support.models import tiny_model
from support.runs import metrics, same_weights, saved_steps, summary, tiny_config, weights


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"credit": "leave_one_out", "loss": "gspo", "rollout__history": "full"},
        {"credit": "fork", "rollout__fork_rate": 0.5, "filter__name": "min_p", "filter__p": 0.1},
        {"model__lora": True, "optim__lr": 5e-3, "loss__kl": 0.01},
        {"model__name": tiny_model("hybrid")},
        {"loss": Scaled, "loss__factor": 2},
    ],
    ids=["grpo", "gspo", "forks", "lora", "convolutions", "own-loss"],
)
def test_a_tiny_model_learns(tmp_path, changes):
    settings = {"run__steps": 12, "rollout__group_size": 8, "eval__episodes": 32, "optim__lr": 2e-3}
    scores = espalier.train(tiny_config(**settings | changes), out=tmp_path)["eval"]
    assert scores["after"]["score"] > 2.7 > scores["before"]["high"]
    assert scores["baselines"]["random"]["low"] < 1 < scores["baselines"]["random"]["high"]
    assert max(row["logprob_gap"] for row in metrics(tmp_path) if row["updates"]) < 1e-4


def test_a_warm_start_imitates_a_scripted_player(tmp_path):
    config = tiny_config(
        loss="supervised", rollout__player="teacher", env__free_text=True, rollout__group_size=1
    )
    espalier.train(config, {"run.steps": 30, "optim.lr": 0.01}, out=tmp_path / "warm")
    assert metrics(tmp_path / "warm")[-1]["loss"] < 0.1
    model = espalier.export(tmp_path / "warm", out=tmp_path / "model")
    espalier.train(tiny_config(model__name=model, env__free_text=True, run__steps=1), out=tmp_path / "next")
    texts = pq.read_table(tmp_path / "next" / "traces")["text"].to_pylist()
    assert texts.count("c") > 0.7 * len(texts)


def test_the_run_directory(tmp_path):
    config = tiny_config(run__steps=6, run__save_every=1, run__trace_every=3, eval__episodes=8, eval__banks=2)
    returned = espalier.train(config, out=tmp_path)
    assert returned == summary(tmp_path)
    assert [returned[key] for key in ("format", "status", "reason", "step")] == [1, "finished", None, 6]
    assert (returned["model"], saved_steps(tmp_path)) == ("checkpoints/step-6", [4, 5, 6])
    assert [bank["n"] for bank in returned["eval"]["after"]["banks"]] == [4, 4]

    rows = metrics(tmp_path)
    assert [row["step"] for row in rows] == [1, 2, 3, 4, 5, 6]
    diagnostics = {"reward", "seconds", "entropy", "kl_to_previous", "reply_tokens", "truncated", "grad_norm"}
    assert diagnostics | {"group_std", "peak_memory_gb", "logprob_gap", "env/valid"} <= rows[0].keys()
    assert set(pq.read_table(tmp_path / "traces")["step"].to_pylist()) == {3, 6}
    trees = espalier.read_trees(tmp_path / "traces" / "step-000006.parquet")
    assert fmean(value for tree in trees for value in tree.returns) == rows[-1]["reward"]

    folder = tmp_path / returned["model"]
    prompt = AutoTokenizer.from_pretrained(folder)("up", return_tensors="pt").input_ids
    trained, base = (
        AutoModelForCausalLM.from_pretrained(name)(prompt).logits for name in (folder, tiny_model())
    )
    assert not torch.allclose(trained, base, atol=1e-3)
    assert espalier.eval(tmp_path).to_dict() == returned["eval"]["after"] | {
        "tier": "validation",
        "step": 6,
        "trained_on": 0,
    }


def test_the_best_checkpoint_is_kept_beside_the_newest_three(tmp_path):
    unlearning = {
        "loss": Scaled,
        "loss__factor": -1,
        "guards__validation": "off",
        "guards__reward_variance": "off",
        "eval__before": False,
    }
    config = tiny_config(
        run__steps=8, run__save_every=1, eval__episodes=32, eval__every=1, optim__lr=3e-4, **unlearning
    )
    result = espalier.train(config, out=tmp_path / "run")
    best = max(metrics(tmp_path / "run"), key=lambda row: (row["eval/score"], row["step"]))["step"]
    assert best < 6
    assert (saved_steps(tmp_path / "run"), result["eval"]["best"]["step"]) == ([best, 6, 7, 8], best)
    exported = espalier.export(tmp_path / "run", out=tmp_path / "model") / "model.safetensors"
    assert exported.read_bytes() == (tmp_path / "run" / result["model"] / "model.safetensors").read_bytes()


def test_a_seed_decides_a_run_bit_for_bit(tmp_path):
    for name, seed in {"a": 0, "b": 0, "c": 1}.items():
        espalier.train(
            tiny_config(run__seed=seed, env__free_text=True, rollout__fork_rate=0.5), out=tmp_path / name
        )
    assert same_weights(weights(tmp_path / "a"), weights(tmp_path / "b"))
    assert not same_weights(weights(tmp_path / "a"), weights(tmp_path / "c"))


def test_an_own_credit_rule_and_the_filters_rescaling_reach_the_learner(tmp_path):
    config = tiny_config(
        credit=Constant, credit__value=3, filter="top_k", filter__k=1, filter__rescale="share"
    )
    espalier.train(config, out=tmp_path)
    assert (metrics(tmp_path)[0]["groups/kept"], metrics(tmp_path)[0]["loss"]) == (1, pytest.approx(-1.5))


def test_failed_episodes_are_counted_by_cause(tmp_path, caplog):
    espalier.train(tiny_config(env__fault="raise", rollout__group_size=16), out=tmp_path)
    row = metrics(tmp_path)[0]
    assert row["unscored"] == 0 < row["failed"] == row["ended/error"] < 32
    assert math.isfinite(row["grad_norm"])
    assert caplog.text.count("Walk.step raised KeyError") == 1


def test_a_memory_budget_shrinks_the_passes_and_keeps_the_gradient(tmp_path, monkeypatch, caplog):
    caplog.set_level("INFO", "espalier")
    config = tiny_config(
        run__steps=1, env__free_text=True, rollout__max_tokens=40, optim__micro_batch_tokens=512
    )
    espalier.train(config, out=tmp_path / "free")
    monkeypatch.setattr("espalier.workers.memory_plan.hardware.used_bytes", lambda: 0)
    espalier.train(config, {"run.memory_gb": 0.005}, out=tmp_path / "tight")
    (free,), (tight,) = metrics(tmp_path / "free"), metrics(tmp_path / "tight")
    assert "a pass takes" in caplog.text
    assert tight["tokens/learner"] == free["tokens/learner"]
    assert tight["grad_norm"] == pytest.approx(free["grad_norm"], rel=1e-5)
    with pytest.raises(espalier.InputError, match="needs at least"):
        espalier.train(config, {"run.memory_gb": 1e-5}, out=tmp_path / "none")


def test_forks_do_not_bias_the_logged_reward():
    parents = {"lone": None, "forked": None, "x": "forked", "y": "forked", "z": "forked"}
    tree = espalier.Tree(
        espalier.Decision(id=id, parent=up, rewards={"r": id == "lone"}) for id, up in parents.items()
    )
    assert rollout_metrics([tree])["reward"] == rollout_metrics([tree])["reward/r"] == 0.5


def test_a_run_without_a_signal_says_so(tmp_path):
    (event,) = espalier.train(tiny_config(rollout__top_p=1e-6, run__steps=7), out=tmp_path)["events"]
    assert (event["step"], "teaches nothing" in event["message"]) == (5, True)


def test_a_run_that_gives_credit_without_rewards_is_not_told_that_it_teaches_nothing(tmp_path):
    config = tiny_config(rollout__top_p=1e-6, run__steps=11, credit=Constant)
    assert espalier.train(config, out=tmp_path)["events"] == []


def test_diagnostics_can_be_switched(tmp_path):
    config = tiny_config(env="support.envs:Thinker", diagnostics__kl=False, run__steps=4, rollout__problems=4)
    espalier.train(config, {"diagnostics": {"information_every": 2, "information_pairs": 3}}, out=tmp_path)
    rows = metrics(tmp_path)
    assert ["information/first_turn/token/mi" in row for row in rows] == [False, True, False, True]
    assert not any("kl_to_previous" in row for row in rows)
    first, second = (
        {key.removeprefix("information/any_turn/"): v for key, v in row.items()} for row in rows[1::2]
    )
    assert second["token/std_ema"] == pytest.approx(0.9 * first["token/std"] + 0.1 * second["token/std"])
    assert first["prompts"] <= 3
    json.dumps(rows, allow_nan=False)
