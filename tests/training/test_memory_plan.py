import re
from types import SimpleNamespace

import pytest
import torch

import espalier
from espalier.base.memory import GB
from espalier.config.files import recipes
from espalier.config.model import load_config
from espalier.learn.scoring import chunk_tokens
from espalier.model.settings import ModelSettings
from espalier.workers import engines
from espalier.workers.memory_plan import plan_memory, vllm_share
from espalier.workers.memory_plan.footprint import footprint
from espalier.workers.memory_plan.hardware import Hardware

from support import models
from support.memory import planned_and_measured
from support.models import tiny_model, tiny_policy
from support.published import published_shape
from support.runs import tiny_config

QWEN, WEIGHTS = "Qwen/Qwen3-4B-Instruct-2507", 4_022_468_096
VLLM, BUILTIN = {"sampler.name": "vllm"}, {"sampler.name": "builtin"}


def planned(changes=(), gpus=1, memory=80, recipe="teams-main"):
    changes = {"model.name": published_shape(QWEN), **BUILTIN, **dict(changes)}
    (plan,) = espalier.check_memory(recipe, changes, gpus=gpus, gpu_memory=memory).plans.values()
    return plan


@pytest.fixture
def card(monkeypatch):
    """A run then plans as on an idle GPU of this many GB."""

    def insert(size):
        monkeypatch.setattr(Hardware, "here", lambda config: Hardware.gpu(config, size * GB))

    return insert


@pytest.mark.parametrize(
    ("architecture", "changes"),
    [
        ("wide", {"loss__kl": 0.1}),
        ("wide", {"model__lora": True, "optim__checkpointing": True}),
        ("gated-delta", {}),
        ("many-words", {"loss__entropy": 0.1, "rollout__max_tokens": 8}),
    ],
)
def test_the_plan_counts_the_tensors_that_an_update_holds_in_bf16(architecture, changes, monkeypatch):
    monkeypatch.setitem(models.ARCHITECTURES, "many-words", ("llama", {"vocab_size": 8000}))
    sizes = {"rollout__context": 64, "rollout__max_tokens": 32, "optim__micro_batch_tokens": 128}
    config = tiny_config(model__name=tiny_model(architecture), model__precision="bf16", **sizes | changes)
    counted, measured = planned_and_measured(load_config(config))
    assert counted == pytest.approx(measured, rel=0.2)


@pytest.mark.parametrize("architecture", ["gated-delta-vision", "gemma4", "experts", "recurrent"])
def test_a_config_gives_the_sizes_that_the_loaded_model_has(architecture):
    settings, policy = ModelSettings(name=tiny_model(architecture)), tiny_policy(architecture)
    sizes = footprint(settings, "cpu", torch.float32, key="model", trained=True)
    assert sizes.weights.trained == sum(master.numel() for master in policy.masters.values())
    assert (sizes.is_flat, sizes.state) == (not policy.uses_trie, policy.state_bytes)
    assert sizes.is_flat or 2 * sizes.keys_and_values + sizes.hidden == policy.cache_bytes_per_token


@pytest.mark.parametrize("recipe", [name for name in sorted(recipes()) if not name.endswith("-cpu")])
def test_a_published_recipe_fits_the_hardware_that_it_names(recipe):
    text = recipes()[recipe].read_text()
    while not (named := re.search(r"(a|\d+) GPUs? with (\d+) GB", text)):
        text = recipes()[re.search(r"extends: (\S+)", text)[1]].read_text()
    config, layout = load_config(recipe), re.findall(r"(\S+)=(\S+)", "".join(re.findall(r"#   .*\n", text)))
    shapes = {f"{key}.name": getattr(config, key).name for key in ("model", "critic")}
    shapes = {key: published_shape(name) for key, name in shapes.items() if name}
    variants = [BUILTIN, *[VLLM] * (config.rollout.constrain_tools == "off")]
    variants += [VLLM | {"credit": "mappo"}] * (recipe in ("teams-main", "teams-long"))
    for variant in variants:
        settings = [f"{key}={value}" for key, value in (shapes | variant | dict(layout)).items()]
        gpus = int(named[1].replace("a", "1"))
        report = espalier.check_memory(recipe, settings, gpus=gpus, gpu_memory=int(named[2]))
        assert report.fits, str(report)
        assert min(plan.micro_batch_tokens for plan in report.plans.values()) >= 2048, str(report)


@pytest.mark.parametrize("kind", ["prompts", "env", "team", "harness"])
@pytest.mark.parametrize(("hardware", "gpus"), [("cpu", {"gpus": 0}), ("gpu-80gb", {"gpu_memory": 80})])
def test_init_names_the_memory_that_the_plan_gives(tmp_path, kind, hardware, gpus, monkeypatch):
    monkeypatch.setattr("espalier.workers.memory_plan.hardware.used_bytes", lambda: 430 * 10**6)
    monkeypatch.setattr("espalier.workers.memory_plan.hardware.free_bytes", lambda _: 16 * 10**9)
    estimate = espalier.init(kind, out=tmp_path, hardware=hardware)["memory_gb"]
    shape = {"model.name": published_shape(load_config(tmp_path).model.name)}
    plan = espalier.check_memory(tmp_path, shape, **gpus).plans[""]
    assert plan.learning.total() / 1e9 == pytest.approx(estimate, rel=0.2)


def test_a_gpu_holds_20_bytes_a_weight_and_its_own_chunk_of_logits():
    parts = planned(memory=141).learning
    assert [parts[name] / WEIGHTS for name in ("weights", "optimiser", "reference model")] == [6, 8, 2]
    assert parts["gradients"] > 4 * WEIGHTS
    gpu = SimpleNamespace(device=torch.device("cuda"), config=SimpleNamespace(vocab_size=151_936))
    assert parts["logits"] == 3 * 4 * chunk_tokens(gpu, []) * 151_936


def test_less_memory_offloads_more_and_the_user_can_decide():
    free = {"optim.checkpointing": None, "optim.micro_batch_tokens": 2048}
    plans = [planned(free, memory=size) for size in (141, 100, 80, 54)]
    assert [(plan.checkpointing, plan.offload) for plan in plans] == [
        (False, ()),
        (False, ("reference",)),
        (False, ("optimizer",)),
        (True, ("optimizer", "reference")),
    ]
    assert plans[-1].on_host.total() == 10 * WEIGHTS
    assert not planned({"optim.offload": []}).fits
    kept, away = (planned({"optim.offload": names}, memory=141) for names in ([], "activations"))
    assert kept.learning["activations"] - away.learning["activations"] == 16384 * 36 * 2560 * 2


def test_learners_share_the_state_and_roles_share_a_base():
    one, four = planned(memory=141), planned(gpus=4, memory=141)
    assert four.learning["optimiser"] == one.learning["optimiser"] / 4
    assert (four.learning["weights"], one.learning["gathered weights"]) == (WEIGHTS, 0)
    assert four.learning["gathered weights"] > 8 * 151_936 * 2560
    assert four.learning["sampler's weights"] == 2 * WEIGHTS
    shared, apart = (planned({"model.lora": True, "team.policy": one}) for one in ("shared", "per_role"))
    assert apart.learning["optimiser"] == 2 * shared.learning["optimiser"]
    assert shared.learning["weights"] < apart.learning["weights"] < 2.1 * WEIGHTS


def test_a_teacher_and_a_critic_are_counted():
    small = {"model.name": published_shape("Qwen/Qwen3-0.6B"), "rollout.context": 32_000}
    alone, taught = (
        planned(small | more, recipe="sokoban") for more in ({}, {"teacher.name": published_shape(QWEN)})
    )
    assert taught.learning["teacher"] == 2 * WEIGHTS <= taught.peak - alone.learning.total()
    critic = {"credit": "mappo", "critic.name": published_shape("jhu-clsp/mmBERT-base")}
    assert planned(critic).sampling["critic"] == pytest.approx(14 * 307e6, rel=0.01)


def test_vllm_gets_the_share_of_the_learners_own_plan_though_the_free_memory_changes(card, monkeypatch):
    card(80)
    config = load_config("teams-main", {"model.name": published_shape(QWEN)} | VLLM)
    plan, shares = plan_memory(config), []
    card(70)
    monkeypatch.setattr(engines, "VllmSampler", lambda _, own, *a, **k: shares.append(own.gpu_memory))
    engines.ENGINES["vllm"](plan.applied_to(config), None, True)
    assert shares == [plan.vllm_share] != [vllm_share(config, sleeps=True)]


def test_vllm_gets_what_the_learner_leaves(card):
    card(80)
    config = load_config("sokoban", {"model.name": published_shape(QWEN), "model.lora": True} | VLLM)
    plan, asleep, awake = plan_memory(config), *(vllm_share(config, sleeps=on) for on in (True, False))
    held = sum(plan.sampling[name] for name in ("weights", "optimiser", "processes"))
    assert 72 * GB < plan.vllm_share * 80 * GB + held == asleep * 80 * GB + held <= 80 * GB
    assert 70 * GB < awake * 80 * GB + plan.learning.total() <= 80 * GB
    assert awake < asleep
    assert planned(VLLM | {"cluster.pools": "separate"}, gpus=2).vllm_share == 0.9
    assert planned(VLLM | {"sampler.gpu_memory": 0.3}).vllm_share == 0.3
    assert not planned(VLLM | {"sampler.gpu_memory": 0.1}).fits  # its weights alone take that


def test_a_run_makes_the_plan_that_check_shows(card, caplog):
    card(80)
    shape = {"model.name": published_shape(QWEN)} | BUILTIN
    config = load_config("teams-main", shape)
    assert (plan := plan_memory(config)) == planned()
    assert plan.applied_to(config).optim.offload == ("optimizer",)
    assert plan_memory(load_config("teams-main", shape | {"rollout.context": 200_000})).longest < 200_000
    assert "on histories of 200,000 tokens needs at least" in caplog.text
    card(24)
    with pytest.raises(espalier.InputError, match=r"24\.0 GB are available.*model\.lora=true"):
        plan_memory(config)


def test_the_command_prints_the_parts_and_fails_if_they_do_not_fit(command):
    arguments = "check", "teams-main", f"model.name={published_shape(QWEN)}", "sampler.name=builtin"
    status, table, _ = command(*arguments, "--gpus", 8, "--gpu-memory", 80)
    assert (status, "cluster.learners=8" in table, "It fits" in table) == (0, True, True)
    status, table, error = command(*arguments, "--gpu-memory", 24)
    assert (status, "It does not fit" in table, "needs at least" in error) == (2, True, True)
    assert re.search(r"weights +24\.13 +24\.13", table)
    for bad, message in {
        "--gpus 1 --gpu-memory 80 --structure-only": "Remove one",
        "--gpus 2": "--gpu-memory must",
        "--gpu-memory nan": "--gpu-memory must",
        "--gpus -1 --gpu-memory 80": "no number of GPUs",
        "--gpus 0 --gpu-memory 80": "Remove --gpu-memory",
        "cluster.learners=4 --gpus 2 --gpu-memory 80": "too few",
        "optim.offload=activations optim.checkpointing=false --gpu-memory 80": "needs optim.checkpointing",
    }.items():
        status, table, error = command(*arguments, *bad.split())
        assert (status, table, message in error) == (2, "", True), error
