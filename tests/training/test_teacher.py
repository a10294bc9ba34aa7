import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import espalier
from espalier import InputError
from espalier.config.model import load_config
from espalier.rundir.directory import RunDirectory
from espalier.training.monitor import Monitor
from espalier.workers.policies import Policies
from espalier.workers.teachers import Teacher

from support.models import make_tokenizer, tiny_model
from support.runs import (
    metrics,
    repeatable_metrics,
    same_weights,
    summary,
    tiny_config,
    weights,
    weights_moved,
)

ROWS = [{"prompt": f"Q{n}", "answer": f"SECRET{n}"} for n in range(12)]
SELF = {"teacher.name": "self", "teacher.context": "Say {answer}"}


def prompts(**changes):
    """With no reward."""
    own = {"env__name": "prompts", "env__data": ROWS, "rollout__group_size": 1, "rollout__max_tokens": 3}
    return tiny_config(**{**own, "teacher__name": tiny_model("qwen3", 1), **changes})


def decisions_of(trees):
    return [decision for tree in trees for decision in tree.decisions]


@pytest.fixture
def read(monkeypatch):
    """The prompt that the teacher reads for each decision."""
    seen, view = {}, Teacher.view

    def noting(self, decision, hint):
        seen[decision] = self.model.tokenizer.decode(ids := list((own := view(self, decision, hint)).context))
        assert ids.count(258) == list(decision.context).count(258)  # a hint's <|im_end|> stays text
        return own

    monkeypatch.setattr(Teacher, "view", noting)
    return seen


def test_a_run_without_a_reward_comes_nearer_to_its_teacher_and_hands_over_its_nearest(tmp_path):
    changes = {
        "rollout.problems": 8,
        "run.steps": 6,
        "eval.episodes": 4,
        "eval.fraction": 0.3,
        "eval.every": 3,
    }
    changes |= {"filter.include_zero": False, "filter.patience": 1, "env.choices": ["a", "b", "c", "d"]}
    result = espalier.train(prompts(), changes, out=tmp_path)
    before, best, rows = result["eval"]["before"], result["eval"]["best"], metrics(tmp_path)
    assert (result["status"], result["events"]) == ("finished", [])
    assert weights_moved(tmp_path)
    assert 0 < -best["score"] == min(rows[2]["eval/kl_to_teacher"], rows[5]["eval/kl_to_teacher"])
    assert best["kl_to_teacher"]["mean"] < before["kl_to_teacher"]["mean"] / 2
    assert rows[-1]["kl_to_teacher"] < rows[0]["kl_to_teacher"] / 2
    assert espalier.eval(tmp_path).score == pytest.approx(best["score"], abs=1e-5)
    assert str(espalier.Score.from_dict(before)).startswith(f"KL to the teacher {-before['score']:.3g} (")
    card = (espalier.export(tmp_path, out=tmp_path / "model") / "README.md").read_text()
    assert f"| This model | {-best['score']:.3f} |" in card.partition("| KL to the teacher |")[2]
    assert [word in card for word in ("- distillation\n", "grpo", "reinforcement")] == [True, False, False]


def test_the_teachers_credit_adds_to_the_rewards_also_where_the_filter_drops_a_group():
    config = tiny_config(filter__name="top_k", filter__k=1, credit="fork", rollout__fork_turns=[2])
    taught, found = {"teacher.name": tiny_model("qwen3", 1)}, []
    for changes in ({}, {"teacher.reward_weight": 0}, {"teacher.weight": 0.5, "teacher.reward_weight": 2}):
        with espalier.Trainer(config, changes and taught | changes) as trainer:
            found.append({d.id: own for d, own in trainer.advantages(trainer.rollout()).items()})
    reward, teacher, both = found
    assert any(reward.values())
    assert reward.keys() < teacher.keys() == both.keys()
    for id, own in teacher.items():
        assert own[0] != 0
        assert both[id] == pytest.approx([2 * reward.get(id, 0) + 0.5 * one for one in own])


def test_episodes_that_are_never_scored_are_taught(tmp_path):
    config = tiny_config(env__fault="none", env__always=True, teacher=tiny_model("qwen3", 1), run__steps=3)
    assert espalier.train(config, out=tmp_path)["status"] == "finished"
    assert {(row["reward"], row["teacher_coverage"]) for row in metrics(tmp_path)} == {(None, 1)}
    assert weights_moved(tmp_path)


def test_a_demonstration_reaches_only_the_teacher(read, tmp_path):
    held = [{"prompt": "Held", "answer": "SECRET"}, {"prompt": "Bare"}]
    with espalier.Trainer(prompts(eval__episodes=2, eval__data=held), SELF, out=tmp_path) as trainer:
        trainer.update(trainer.advantages(trainer.rollout()))
        score = trainer.evaluate()
    tokenizer = make_tokenizer()
    assert len(read) == 4
    for decision, prompt in read.items():
        own, asked = tokenizer.decode(list(decision.context)), decision.messages[0]["content"]
        assert "SECRET" not in own
        assert prompt == own.replace(asked, f"{asked}\n\nSay SECRET{asked[1:] * (asked != 'Held')}")
    assert (score.score, score.details["kl_to_teacher"]["n"]) == (None, 1)  # this teacher moves
    assert summary(tmp_path)["model"] == "checkpoints/step-1"
    assert espalier.eval(tmp_path).details["kl_to_teacher"] == pytest.approx(
        score.details["kl_to_teacher"], abs=1e-5
    )
    assert weights_moved(tmp_path)


def test_feedback_teaches_the_turns_of_its_own_episode(read):
    config = tiny_config(env__name="support.envs:CoachedWalk", rollout__history="full", rollout__group_size=8)
    changes = {"teacher.name": "self", "teacher.context": "{feedback}", "teacher.reward_weight": 0}
    with espalier.Trainer(config, changes) as trainer:
        credit = trainer.advantages(trees := trainer.rollout())
    for episode in (episode for tree in trees for episode in tree.episodes):
        said = "".join(decision.text for decision in episode.decisions)
        for decision in episode.decisions:
            assert (decision in read) == any(credit[decision]) == (said[0] != "a")
            assert said[0] == "a" or f"{decision.messages[0]['content']}\n\nNot {said}<" in read[decision]
            assert "Not" not in json.dumps(decision.messages)
    assert 0 < credit.metrics["teacher_coverage"] == len(read) / len(decisions_of(trees)) < 1


@pytest.mark.parametrize(
    "changes",
    [{"teacher.context": "{feedback}"}, {"teacher.context": "x" * 4080}],
    ids=["no feedback", "too long with the prompt"],
)
def test_a_teacher_that_never_speaks_is_told_of(changes, tmp_path):
    (event,) = espalier.train(prompts(), SELF | changes, out=tmp_path)["events"]
    assert "The teacher has given no credit" in event["message"]


@pytest.mark.parametrize("lora", [False, True])
def test_a_self_teacher_is_a_moving_average_that_resumes_exactly(lora, tmp_path):
    config = prompts(model__lora=lora, run__steps=3, run__save_every=1) | SELF | {"teacher.update_rate": 0.25}
    espalier.train(config, out=(whole := tmp_path / "whole"))
    espalier.train(config, {"run.steps": 2}, out=(parts := tmp_path / "parts"))
    espalier.train(config, out=parts, resume=True)
    assert weights_moved(whole)
    assert same_weights(weights(whole), weights(parts))
    assert repeatable_metrics(whole) == repeatable_metrics(parts)
    second, third = (load_file(*parts.glob(f"checkpoints/step-{n}/teacher/*.safetensors")) for n in (2, 3))
    assert not same_weights(second, third)
    torch.testing.assert_close(third, {k: second[k].lerp(own, 0.25) for k, own in weights(whole).items()})
    assert not Path(espalier.export(whole, out=tmp_path / "model"), "teacher").exists()


def test_a_teacher_takes_no_more_memory_than_it_must():
    live = Policies(load_config(prompts(), SELF | {"teacher.update_rate": 1}), trainable=True)
    assert [*live.teachers.values()] == [live.main]
    adapted = Policies(load_config(prompts(model__lora=True), SELF), trainable=True)
    pairs = zip(
        adapted.main.lm.named_parameters(), next(iter(adapted.teachers.values())).lm.parameters(), strict=True
    )
    assert all((ours.data_ptr() == theirs.data_ptr()) != ("lora_" in name) for (name, ours), theirs in pairs)
    assert Policies(load_config(prompts())).teachers == {}  # as in a sampler


def test_a_run_does_not_resume_with_another_teacher(tmp_path):
    shutil.copytree(tiny_model(seed=1), teacher := tmp_path / "teacher")
    espalier.train(config := prompts(teacher__name=str(teacher), run__steps=1), out=tmp_path / "run")
    shutil.copy(Path(tiny_model(seed=2), "model.safetensors"), teacher)
    with pytest.raises(InputError, match=r"the weights of teacher\.name changed"):
        espalier.train(config, {"run.steps": 2}, out=tmp_path / "run", resume=True)


@pytest.mark.parametrize(
    ("changes", "last_kl", "tripped"),
    [({}, 0.1, []), ({}, 0.8, ["entropy"]), (SELF | {"env.rewards": "exact_match"}, 0.1, ["entropy"])],
)
def test_a_student_may_become_as_certain_as_its_teacher(changes, last_kl, tripped, tmp_path):
    monitor = Monitor(load_config(prompts(), changes), RunDirectory(tmp_path))
    rest = {"groups/kept": 2, "groups/zero_variance": 2, "group_std": 0.0, "reward": 0.0, "credited": 2}
    rows = [{"entropy": 2.0, "kl_to_teacher": 1.0}] * 10 + [{"entropy": 0.01, "kl_to_teacher": last_kl}] * 5
    assert [
        v.guard for step, row in enumerate(rows, 1) for v in monitor.see({"step": step, **rest, **row})
    ] == tripped


def test_a_vocabulary_of_the_same_size_with_other_ids_is_refused(tmp_path):
    shutil.copytree(tiny_model(), teacher := tmp_path / "teacher")
    stored = json.loads((teacher / "tokenizer.json").read_text())
    ids = stored["model"]["vocab"]
    ids["a"], ids["b"] = ids["b"], ids["a"]
    (teacher / "tokenizer.json").write_text(json.dumps(stored))
    with pytest.raises(
        InputError, match=r"another vocabulary .* 2 tokens differ, and 'a' has the id 65 in the"
    ):
        espalier.train(prompts(teacher__name=str(teacher)), out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"teacher.name": "./gone"}, r"teacher\.name=.*gone: there is no such folder"),
        ({"teacher.name": None}, r"env\.rewards is empty.* or set teacher\.name"),
        ({"teacher.name": None, "teacher.weight": 2}, r"teacher\.weight needs a teacher"),
        ({"teacher.name": "self"}, "knows no more than the student"),
        ({"teacher.update_rate": 0.5}, r"teacher\.update_rate has no effect"),
        (SELF | {"teacher.revision": "v1"}, r"teacher\.revision has no effect"),
        (SELF | {"teacher.context": "{answers}"}, r"row \d+: teacher\.context uses .* Did you mean answer"),
        (SELF | {"env.data": [*ROWS, {"prompt": "Q", "answer": None}]}, r"row 13: "),
        (SELF | {"env.data": [*ROWS, {"prompt": "Q", "answer": " "}]}, r"row 13: .* are blank"),
        (SELF | {"teacher.context": "x" * 5000}, "gives 5000 tokens, and the teacher sees 4096"),
        ({"env.rewards": "exact_match"}, r"group_size=1 .* or set teacher\.reward_weight=0"),
        ({"loss.name": "supervised", "rollout.player": "random"}, "takes no credit from a teacher"),
        ({"teacher.reward_weight": 0, "loss.kl": 0.1, "loss.kl_in": "reward"}, "would drop the KL penalty"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(changes, message, tmp_path):
    with pytest.raises(InputError, match=message):
        espalier.train(prompts(eval__fraction=0), changes, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_a_teacher_must_see_as_far_as_its_student():
    with pytest.raises(InputError, match=r"sees only 64 tokens.* Set rollout\.context=64"):
        espalier.check(config := prompts(teacher__name=tiny_model(context=64)))
    espalier.check(config, {"rollout.context": 64})


def test_a_part_without_rewards_is_left_out_of_the_mean_reward():
    parts = {"taught": {"name": "prompts", "data": ROWS}, "paid": {"name": "support.envs:Walk"}}
    config = tiny_config(env__name="mix", env__parts=parts, teacher__name=tiny_model("qwen3", 1))
    with espalier.Trainer(config) as trainer:
        row = trainer.advantages(trainer.rollout()).metrics
    assert row["reward"] == row["reward/reward"] == row["parts/paid/reward"] > 0
    assert row["parts/taught/reward"] is None
