"""The verbs of `Trainer`, for a loop of one's own."""

import logging
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

import espalier
from espalier import Advantage, Credit, InputError, Loss, Trainer

from support.models import tiny_model
from support.runs import metrics, same_weights, summary, tiny_config, weights, weights_moved
from support.teams import team_config, trees


def steps(trainer, count):
    return [trainer.update(trainer.advantages(trainer.rollout())) for _ in range(count)]


def saved(trainer, folder):
    trainer.save(folder)
    return load_file(folder / "model.safetensors")


def test_the_example_loop_gives_the_weights_that_train_gives(tmp_path, monkeypatch):
    settings = [f"model.name={tiny_model()}", "run.steps=3", "rollout.group_size=12", "eval.episodes=4"]
    espalier.train("sokoban-cpu", [*settings, "credit=grpo"], out=tmp_path / "train")
    monkeypatch.setattr(sys, "argv", ["own_loop.py", str(tmp_path / "own"), *settings])
    runpy.run_path(Path(__file__).parents[2] / "examples/own_loop.py")
    assert any(row["group_std"] for row in metrics(tmp_path / "own"))
    assert same_weights(weights(tmp_path / "own"), weights(tmp_path / "train"))
    assert summary(tmp_path / "own")["eval"]["after"] == summary(tmp_path / "train")["eval"]["after"]


@pytest.mark.parametrize(
    "changes", [{"credit": "gae", "loss.kl": 0.1, "loss.kl_in": "reward"}, {"credit": "fork"}]
)
def test_the_verbs_make_the_run_that_train_makes(tmp_path, changes):
    rows = []
    espalier.train(tiny_config() | changes, out=tmp_path / "train", on_step=rows.append)
    with Trainer(tiny_config() | changes, out=tmp_path / "own") as trainer:
        for _ in range(2):  # a plain dict still trains the critic
            trainer.update(dict(trainer.advantages(trainer.rollout())))
    assert rows == metrics(tmp_path / "train")
    assert [row.get("critic/loss") for row in metrics(tmp_path / "own")] == [
        r.get("critic/loss") for r in rows
    ]
    assert same_weights(weights(tmp_path / "own"), weights(tmp_path / "train"))
    assert (weights_moved(tmp_path / "own"), summary(tmp_path / "own")["status"]) == (True, "finished")


def test_each_rollout_draws_anew_and_several_make_one_update(tmp_path):
    with Trainer(tiny_config(rollout__group_size=8), out=tmp_path) as trainer:
        first, second = trainer.rollout(), trainer.rollout()
        given = [trainer.rollout([{"name": 7}])[0] for _ in range(2)]
        assert not {t.decisions[0].problem for t in first} & {t.decisions[0].problem for t in second}
        assert [tree.decisions[0].messages[0]["content"] for tree in given] == ["7 0"] * 2
        assert [d.text for d in given[0].decisions] != [d.text for d in given[1].decisions]
        advantages = trainer.advantages([*first, *second, *given])
        assert (len(advantages), trainer.update(advantages)["episodes"]) == (6 * 8 * 3, 6 * 8)
    assert [len(tree.episodes) for tree in trees(tmp_path)] == [8] * 6


@pytest.mark.parametrize(
    "config",
    [
        tiny_config,
        lambda: tiny_config(rollout__history="full", env__name="support.envs:SnapshotWalk"),
        team_config,
    ],
)
def test_any_decision_can_be_forked_and_trained_on(config):
    with Trainer(config()) as trainer:
        tree = trainer.rollout()[0]
        for turn in (0, 1, 1):
            decision, before = tree.episodes[-1].decisions[turn], len(tree.episodes)
            siblings = trainer.fork(decision, count=3)
            assert (len(siblings), len(tree.returns)) == (3, before + 3)
            assert all(one in tree and list(one.context) == list(decision.context) for one in siblings)
            assert {one.parent for one in siblings} == {decision.parent}
        assert len({decision.id for decision in tree.decisions}) == len(tree.decisions)
        advantages = trainer.advantages([tree])
        assert sum(
            advantages.shares[d] for d in tree.children(tree.episodes[-1].decisions[0])
        ) == pytest.approx(1)
        row = trainer.update(dict.fromkeys(advantages, 1.0))
        assert (row["grad_norm"] > 0, row["logprob_gap"] < 1e-4) == (True, True)


@pytest.mark.parametrize("lora", [False, True])
def test_an_advantage_for_each_token_moves_that_token(lora):
    with Trainer(tiny_config(env__free_text=True, rollout__ignore_eos=True, model__lora=lora)) as trainer:
        decision = trainer.rollout()[0].decisions[0]
        before = trainer.logprobs([decision])[decision]
        assert before == pytest.approx(decision.logprobs, abs=1e-4)
        trainer.update({decision: torch.tensor([0, 1, 0, 0, -1, 0])})
        after = trainer.logprobs([decision])[decision]
        assert (after[1] > before[1], after[4] < before[4]) == (True, True)
        assert trainer.logprobs([decision], reference=True)[decision] == pytest.approx(before, abs=1e-5)


class Echo(Credit):
    def advantages(self, tree):
        return {d.id: Advantage(0.0, {"id": list(d.tokens), "turn": d.turn}) for d in tree.decisions}


class Checking(Loss):
    def per_token(self, inputs):
        assert inputs.values["id"].long().equal(inputs.token_ids)
        assert inputs.token_ids[inputs.mask].any()
        return -inputs.logprobs * inputs.values["turn"]


def test_a_loss_sees_the_ids_and_what_the_credit_rule_attached(tmp_path):
    espalier.train(tiny_config(credit=Echo, loss=Checking, env__free_text=True, run__steps=1), out=tmp_path)
    assert weights_moved(tmp_path)


def test_a_loaded_trainer_goes_on_as_the_saved_one_did(tmp_path):
    with Trainer(tiny_config()) as trainer:
        steps(trainer, 1)
        trainer.save(tmp_path / "one")
        steps(trainer, 1)
        unbroken = saved(trainer, tmp_path / "two")
        trainer.load(tmp_path / "one")
        assert [row["step"] for row in steps(trainer, 1)] == [2]
        assert same_weights(saved(trainer, tmp_path / "two"), unbroken)
        (tmp_path / "two/notes.txt").touch()
        with pytest.raises(InputError, match="holds other files"):
            trainer.save(tmp_path / "two")
        first, second = (
            trainer.generate("Hello", count=3),
            trainer.generate([{"role": "user", "content": "Hello"}], 3),
        )
        assert len({*first, *second}) == 6
    AutoModelForCausalLM.from_pretrained(tmp_path / "two")


def test_a_step_that_keeps_no_group_records_the_trees_that_it_was_given(tmp_path):
    config = tiny_config(env__fault="none", env__always=True, filter__include_zero=False)
    with Trainer(config, out=tmp_path) as trainer:
        trainer.rollout()
        advantages = trainer.advantages(trainer.rollout())
        assert (advantages, trainer.update(advantages)["episodes"]) == ({}, 8)
    assert sum(len(tree.episodes) for tree in trees(tmp_path)) == 8


def test_going_back_in_a_run_sets_its_later_weights_aside(tmp_path):
    with Trainer(tiny_config(run__steps=9), out=tmp_path / "run") as trainer:
        steps(trainer, 1)
        trainer.save(tmp_path / "one")
        steps(trainer, 1)
        later = saved(trainer, tmp_path / "two")
        trainer.load(tmp_path / "one")
    assert same_weights(weights(tmp_path / "run/set-aside/rollback-1", 2), later)
    assert summary(tmp_path / "run")["model"] == "checkpoints/step-1"


def test_problems_that_are_given_count_as_trained_on_and_held_out_ones_are_refused(tmp_path):
    rows, others = ([{"prompt": f"{word} {n}."} for n in range(10)] for word in ("Say", "Tell"))
    config = tiny_config(env__name="prompts", env__data=rows, env__choices=["a", "b"], eval__episodes=9)
    with Trainer(
        config, {"env.rewards": lambda completions: [1] * len(completions)}, out=tmp_path
    ) as trainer:
        with pytest.raises(InputError, match="held out for validation"):
            trainer.update(trainer.advantages(trainer.rollout(rows)))
        trainer.update(trainer.advantages(trainer.rollout(others[:3])))
    counts = [
        espalier.eval(tmp_path, {"eval.data": own, "eval.episodes": 10}).details for own in (others, rows)
    ]
    assert ([own["trained_on"] for own in counts], summary(tmp_path)["eval"]["before"]["n"]) == ([3, 0], 1)


def test_an_error_in_ones_own_loop_loses_no_step(tmp_path):
    def loop():
        with Trainer(tiny_config(run__steps=3), out=tmp_path) as trainer:
            steps(trainer, 2)
            raise KeyError("mine")

    with pytest.raises(KeyError):
        loop()
    assert (summary(tmp_path)["status"], summary(tmp_path)["model"]) == ("failed", "checkpoints/step-2")
    with Trainer(tiny_config(run__steps=3), out=tmp_path, resume=True) as trainer:
        steps(trainer, 1)
    assert [row["step"] for row in metrics(tmp_path)] == [1, 2, 3]


def test_mistakes_with_a_trainer_are_explained():
    with Trainer(tiny_config(run__steps=1, optim__schedule="linear")) as trainer:
        decision = trainer.rollout()[0].decisions[0]
        for call, message in [
            (lambda: trainer.update({decision.id: 1.0}), "use the decision itself"),
            (lambda: trainer.update({decision: [1.0] * 9}), "9 numbers for the"),
            (lambda: trainer.update({decision: float("nan")}), "not a finite number"),
            (lambda: trainer.fork(espalier.Decision(id=decision.id)), "in no tree"),
            (lambda: trainer.evaluate(), "no problem to score"),
            (lambda: trainer.save(), "Name a folder"),
            (lambda: trainer.load(tiny_model()), "set model.name"),
            (lambda: steps(trainer, 2), "Raise run.steps"),
        ]:
            with pytest.raises(InputError, match=message):
                call()


def test_the_line_of_a_step_shows_its_health(tmp_path, caplog):
    with caplog.at_level(logging.INFO, "espalier"):
        espalier.train(tiny_config(run__steps=1), out=tmp_path / "learns")
        espalier.train(
            tiny_config(run__steps=1, credit="support.envs:Constant", credit__value=0), out=tmp_path / "not"
        )
    learns, flat = (line for line in caplog.messages if line.startswith("Step 1/1"))
    norm = metrics(tmp_path / "learns")[0]["grad_norm"]
    differing = sum(len(set(tree.returns)) > 1 for tree in trees(tmp_path / "learns"))
    assert f"{differing}/2 groups with signal, gradient norm {norm:.3g}, 0% cut off" in learns
    assert ("tokens/s" in learns, "no update" in flat, "A sample reply (return " in caplog.text) == (
        True,
    ) * 3


def test_a_bad_config_is_told_before_torch_is_imported(tmp_path):
    code = """
import sys
from espalier.cli import main
for command in (["train", "--out", "run"], ["check"], ["eval"]):
    assert main([*command, "sokoban-cpu", "optim.lrr=1"]) == 2
assert main(["train", "--out", "run", "sokoban-cpu", "rollout.group_size=1"]) == 2
sys.exit("torch" in sys.modules)
"""
    assert subprocess.run([sys.executable, "-c", code], cwd=tmp_path).returncode == 0
