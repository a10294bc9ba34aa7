"""Policies for each role, the critic, and the KL penalty."""

import functools
import tempfile
from types import SimpleNamespace

import pytest
import torch
from peft import AutoPeftModelForCausalLM
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM

import espalier
from espalier import Decision, InputError, Tree
from espalier.config.model import load_config
from espalier.credit.rules import Estimate
from espalier.learn.critic import Critic, describe_states
from espalier.learn.scoring import logprobs_of
from espalier.learn.settings import CriticSettings
from espalier.model.decoding import Decoding
from espalier.model.load import load_policy
from espalier.model.settings import ModelSettings
from espalier.training.preflight import in_steps
from espalier.workers.learners import Learners
from espalier.workers.policies import Policies

from support.models import make_tokenizer, tiny_model, tiny_policy
from support.runs import metrics, repeatable_metrics, same_weights, saved_steps, tiny_config, weights
from support.teams import decisions, ledger, team_config, trees

_FOLDER = tempfile.TemporaryDirectory()


@functools.cache
def tiny_encoder(kind="modernbert"):
    tokenizer, folder = make_tokenizer(), f"{_FOLDER.name}/{kind}"
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    ids = {f"{name}_token_id": 0 for name in ("pad", "bos", "eos", "cls", "sep")}
    torch.manual_seed(0)
    AutoModel.from_config(
        AutoConfig.for_model(kind, vocab_size=len(tokenizer), **sizes, **ids)
    ).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def critic(name=None, layout="auto", precision="fp32", **settings):
    policy = ModelSettings(name=tiny_model(), precision=precision, device="cpu", layout=layout)
    return Critic(CriticSettings(name=name, **settings), policy)


def all_weights(run):
    step = run / "checkpoints" / f"step-{saved_steps(run)[-1]}"
    files = step.rglob("*.safetensors")
    return {f"{f.relative_to(step)}/{name}": t for f in files for name, t in load_file(f).items()}


def drawn_by(policy, replies):
    found = logprobs_of(policy, replies, Decoding(), 1000)
    return all(
        found[d].tolist() == pytest.approx([d.logprobs[i] for i in d.drawn], abs=1e-4) for d in replies
    )


@pytest.mark.parametrize("lora", [False, True])
def test_each_role_trains_a_policy_of_its_own(tmp_path, lora):
    run = tmp_path / "run"
    espalier.train(team_config(team__policy="per_role", model__lora=lora, run__save_every=1), out=run)
    row, load = metrics(run)[0], (AutoPeftModelForCausalLM if lora else AutoModelForCausalLM).from_pretrained
    for role, folder in (("first", "roles/first"), ("second", "")):
        assert row[f"policy/{role}/grad_norm"] > 0
        policy = tiny_policy()
        policy.lm = load(run / "checkpoints/step-1" / folder)
        policy.flat_because = "plain transformers"
        assert drawn_by(policy, decisions(run, role, step=2))
        assert not drawn_by(policy, decisions(run, "first" if role == "second" else "second", step=2))
    assert row["tokens/flat"] == row["policy/first/tokens/flat"] + row["policy/second/tokens/flat"]
    assert espalier.eval(run, {"eval.episodes": 4}).n == 4
    exported = espalier.export(run, out=tmp_path / "model", merge=True)
    first, second = (load_file(exported / folder / "model.safetensors") for folder in ("roles/first", ""))
    assert not same_weights(first, second)
    with pytest.raises(InputError, match="no model for the role reasoner"):
        espalier.eval(run, {"team": "a2", "eval.episodes": 1})


def test_adapters_and_frozen_roles_share_one_base():
    roles = {"a": {"frozen": True}, "b": {"depends_on": ["a"]}, "c": {"depends_on": ["b"]}}
    config = load_config(team_config(team__roles=roles, team__policy="per_role", model__lora=True))
    policies = Policies(config, trainable=True)
    frozen, b, c = ({p.data_ptr() for p in policy.lm.parameters()} for policy in policies.values())
    assert frozen == b & c
    assert len(b - c) == len(policies["b"].masters) > 0


@pytest.mark.parametrize("frozen", [False, True])
def test_a_reference_model_that_a_frozen_role_samples_from_is_not_offloaded(frozen, monkeypatch):
    monkeypatch.setattr("espalier.learn.learner.offload_weights", (moved := []).append)
    config = load_config(
        team_config(team__roles__first__frozen=frozen, loss__kl=0.1, optim__offload="reference")
    )
    Learners(config, Policies(config, trainable=True), 64, None)
    assert bool(moved) != frozen


def test_roles_may_have_different_models(tmp_path):
    config = team_config(team__policy="per_role", team__roles__first__model=tiny_model("qwen3"), loss__kl=0.1)
    espalier.train(config, out=tmp_path)
    assert drawn_by(tiny_policy("qwen3"), decisions(tmp_path, "first"))
    assert drawn_by(tiny_policy(), decisions(tmp_path, "second"))


def test_the_last_roles_own_model_is_the_base_of_what_the_run_hands_over(tmp_path, monkeypatch):
    run, own = tmp_path / "run", tiny_model(seed=1)
    config = team_config(team__policy="per_role", team__roles__second__model=own, model__lora=True)
    espalier.train(config, {"run.steps": 1}, out=run)
    start = espalier.export(run, out=tmp_path / "start", step=0)
    assert same_weights(load_file(start / "model.safetensors"), load_file(f"{own}/model.safetensors"))
    loaded = []
    monkeypatch.setattr("espalier.commands.serve.run_server", lambda *_: None)
    monkeypatch.setattr(
        "espalier.workers.policies.load_policy",
        lambda settings, **options: loaded.append(settings.name) or load_policy(settings, **options),
    )
    espalier.serve_model(run, port=0)
    espalier.eval(run, {"team": None, "eval.episodes": 1})
    assert loaded == [own, own]


def test_another_team_plays_each_adapter_on_its_own_base(tmp_path, monkeypatch):
    run, first, second = tmp_path / "run", tiny_model(seed=1), tiny_model(seed=2)
    models = {"team__roles__first__model": first, "team__roles__second__model": second}
    espalier.train(team_config(team__policy="per_role", model__lora=True, run__steps=1, **models), out=run)
    (team := tmp_path / "team.yaml").write_text("roles: {first: {}, other: {depends_on: [first]}}")
    loaded, changes = [], {"team": str(team), "eval.episodes": 1}
    monkeypatch.setattr(
        "espalier.workers.policies.load_policy",
        lambda settings, **options: loaded.append(settings.name) or load_policy(settings, **options),
    )
    espalier.eval(run, changes)
    assert loaded == [first, second]
    changes["team.roles.other.model"] = first
    with pytest.raises(InputError, match=f"were trained from {second}. Remove that key"):
        espalier.eval(run, changes)
    espalier.eval(run, changes | {"team.roles.other.frozen": True})
    assert loaded[2:] == [first, first]


def test_a_frozen_role_stays_the_starting_model(tmp_path):
    espalier.train(team_config(team__roles__first__frozen=True), out=tmp_path)
    assert drawn_by(tiny_policy(), decisions(tmp_path, "first", step=2))
    assert not drawn_by(tiny_policy(), decisions(tmp_path, "second", step=2))


@pytest.mark.parametrize(
    "changes",
    [
        {"team.policy": "per_role", "loss.kl": 0.1, "loss.kl_target": 1e-6, "loss.kl_horizon": 10},
        {"credit.name": "mappo", "critic.warmup": 1, "loss.kl": 0.1, "loss.kl_in": "reward"},
    ],
)
def test_a_resumed_team_run_repeats_an_unbroken_one(tmp_path, changes):
    config, whole, broken = team_config(run__steps=4) | changes, tmp_path / "whole", tmp_path / "broken"
    espalier.train(config, out=whole)
    espalier.train(config | {"run.steps": 2}, out=broken)
    espalier.train(config, out=broken, resume=True)
    assert repeatable_metrics(broken) == repeatable_metrics(whole)
    assert ledger(broken) == ledger(whole)
    assert same_weights(all_weights(broken), all_weights(whole))


def test_the_critic_reads_the_problem_every_earlier_message_and_who_is_next():
    def speak(turn, role, prompt, text):
        messages = [{"role": "system", "content": "Hidden"}, {"role": "user", "content": prompt}]
        return Decision(
            id=str(turn),
            parent=str(turn - 1) if turn > 1 else None,
            turn=turn,
            role=role,
            messages=messages,
            text=text,
        )

    team = Tree(
        [speak(1, "planner", "Q?", "Plan."), speak(2, "a", "Q? Plan.", "A."), speak(3, "b", "Q? Plan.", "B.")]
    )
    assert list(describe_states(team).values())[::2] == [
        "Q?\n1. planner",
        "Q?\n1. planner: Plan.\n2. a: A.\n3. b",
    ]
    agent = Tree([speak(1, "agent", "Go", "Up"), speak(2, "agent", "Wall", "Left")])
    assert list(describe_states(agent).values())[1] == "Go\n1. agent: Up\nWall\n2. agent"


STATES = {
    Decision(id=str(i)): f"The same start. {text}" for i, text in enumerate(["good", "bad one", "good", ""])
}
TARGETS = [1.0, -1.0, 1.0, 0.0]


def fit(model, steps, max_tokens=1000):
    for _ in range(steps):
        values = model.values(STATES, max_tokens)
        estimates = {
            d: Estimate(values[d], target - values[d]) for d, target in zip(STATES, TARGETS, strict=True)
        }
        row = model.step(STATES, estimates, max_tokens)
    values = model.values(STATES, max_tokens)
    return [values[d] for d in STATES], row


@pytest.mark.parametrize(
    ("kind", "precision"), [(None, "fp32"), (None, "bf16"), ("modernbert", "fp32"), ("bert", "fp32")]
)
def test_a_critic_starts_at_zero_and_learns_its_targets(kind, precision):
    model = critic(kind and tiny_encoder(kind), precision=precision, lr=4e-3, updates=2)
    assert set(model.values(STATES, 1000).values()) == {0}
    values, row = fit(model, 60)
    assert values == pytest.approx(TARGETS, abs=0.15)
    assert (model.model.uses_trie, row["critic/explained"] > 0.9) == (kind is None, True)


def test_the_critic_learns_the_same_on_a_cut_trie_as_on_flat_rows():
    assert fit(critic(lr=1e-2), 3, max_tokens=7)[0] == pytest.approx(
        fit(critic(layout="flat", lr=1e-2), 3)[0], abs=1e-4
    )


def test_the_critics_settings_act():
    def moved(**settings):
        return fit(critic(lr=1e-2, **settings), 1)[0][0]

    assert max(moved(), moved(updates=6, clip=0.01)) < moved(updates=6)
    assert moved(updates=6, freeze=["model.*"]) < moved(updates=6)
    short, texts = critic(max_tokens=16, lr=1e-2), ["a" * 10 + middle + "b" * 10 for middle in "xy"]
    fit(short, 2)
    assert len(set(short.values({Decision(id=text): text for text in texts}, 100).values())) == 1
    with pytest.raises(InputError, match=r"critic.name=/absent: there is no such folder"):
        critic("/absent")


def test_only_the_critic_learns_while_it_warms_up(tmp_path):
    config = team_config(credit__name="mappo", critic__name=tiny_encoder(), critic__warmup=2, run__steps=3)
    espalier.train(config | {"run.keep_steps": [2], "optim.warmup": 2}, out=tmp_path / "run")
    rows = metrics(tmp_path / "run")
    assert [(row["updates"], row["lr"]) for row in rows] == [(0, 0), (0, 0), (1, 5e-4)]
    assert rows[0]["critic/value"] == 0 != rows[1]["critic/value"]
    assert same_weights(weights(tmp_path / "run", 2), load_file(f"{tiny_model()}/model.safetensors"))
    assert not (espalier.export(tmp_path / "run", out=tmp_path / "model") / "critic").exists()


@pytest.mark.parametrize(("epochs", "is_told"), [(1, True), (2, False)])
def test_a_run_in_epochs_is_told_if_it_ends_within_the_warm_up(epochs, is_told, caplog):
    changes = {"credit": "gae", "critic.warmup": 4, "rollout.problems": 2, "run.epochs": epochs}
    in_steps(load_config(tiny_config(), changes), SimpleNamespace(epoch=8))
    assert ("only the critic will learn" in caplog.text) == is_told


def test_a_single_agent_learns_by_ppo_from_one_episode_of_each_problem(tmp_path):
    config = tiny_config(
        credit="gae", rollout__group_size=1, rollout__problems=32, critic__lr=3e-3, run__steps=25
    )
    espalier.train(config | {"optim.lr": 3e-3, "run.save_every": 0, "run.trace_every": 0}, out=tmp_path)
    rows = metrics(tmp_path)
    assert sum(row["reward"] for row in rows[-5:]) > sum(row["reward"] for row in rows[:5]) + 1
    assert rows[-1]["critic/value"] > 0.2


@pytest.mark.parametrize(("target", "error"), [(1e-9, 0.2), (100.0, -0.2)])
@pytest.mark.parametrize("place", ["loss", "reward"])
def test_the_kl_weight_moves_towards_its_target(tmp_path, target, error, place):
    changes = {"loss.kl": 0.01, "loss.kl_target": target, "loss.kl_in": place, "run.steps": 3}
    espalier.train(team_config() | changes, out=tmp_path)
    _, second, third = metrics(tmp_path)
    assert third["kl_weight"] == pytest.approx(second["kl_weight"] * (1 + error * 18 / 10_000), rel=1e-9)


@pytest.mark.parametrize(("credit", "acts"), [("magrpo", True), ("c3", False)])
def test_kl_in_the_reward_changes_credit_but_not_the_recorded_reward(tmp_path, credit, acts):
    for name, weight in (("free", 0), ("charged", 1.0)):
        espalier.train(
            team_config(credit__name=credit, loss__kl=weight, loss__kl_in="reward"), out=tmp_path / name
        )
    assert [t.returns for t in trees(tmp_path / "free", 2)] == [
        t.returns for t in trees(tmp_path / "charged", 2)
    ]
    assert same_weights(weights(tmp_path / "free"), weights(tmp_path / "charged")) != acts


def test_a_minibatch_size_splits_a_step(tmp_path):
    espalier.train(team_config(optim__minibatch_size=5, loss__entropy=0.1, run__steps=1), out=tmp_path)
    assert metrics(tmp_path)[0]["updates"] == 4  # of 18 messages


def test_a_kept_step_is_not_pruned_and_can_be_scored(tmp_path):
    espalier.train(team_config(run__steps=9, run__save_every=2, run__keep_steps=[1]), out=tmp_path)
    assert saved_steps(tmp_path) == [1, 6, 8, 9]
    assert espalier.eval(tmp_path, {"eval.step": 1, "eval.episodes": 2}).details["step"] == 1
    with pytest.raises(InputError, match="Choose from: 0, 1, 6, 8, 9"):
        espalier.eval(tmp_path, {"eval.step": 2, "eval.episodes": 2})
