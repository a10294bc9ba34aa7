import json

import pytest
import torch
from peft import AutoPeftModelForCausalLM
from transformers import AutoModelForCausalLM

import espalier
from espalier.learn.learner import Learner
from espalier.learn.losses import Clipped
from espalier.learn.settings import OptimSettings
from espalier.model.decoding import Decoding
from espalier.model.hardware import pick_dtype
from espalier.model.load import load_policy
from espalier.model.save import save_policy
from espalier.model.settings import ModelSettings

from support.models import tiny_model, tiny_policy
from support.runs import tiny_config, weights
from support.trees import random_advantages, random_decisions

IDS = torch.tensor([[5, 9, 33, 7]])


def test_an_exported_lora_keeps_its_effect(tmp_path):
    config = tiny_config(model__lora={"rank": 4, "alpha": 12}, optim__lr=0.02)
    summary = espalier.train(config, out=tmp_path / "run")
    adapter = espalier.export(tmp_path / "run", out=tmp_path / "adapter")
    merged = AutoModelForCausalLM.from_pretrained(
        espalier.export(tmp_path / "run", out=tmp_path / "merged", merge=True)
    )
    base = AutoModelForCausalLM.from_pretrained(tiny_model())

    stored = json.loads((adapter / "adapter_config.json").read_text())
    assert (stored["r"], stored["lora_alpha"]) == (4, 12)
    layer = "model.layers.0.self_attn.q_proj"
    a, b = (weights(tmp_path / "run")[f"base_model.model.{layer}.lora_{name}.weight"] for name in "AB")
    assert min(a.abs().max(), b.abs().max()) > 0.01
    torch.testing.assert_close(
        merged.get_submodule(layer).weight, base.get_submodule(layer).weight + 3 * b @ a
    )

    settings = ModelSettings(
        name=tiny_model(), lora={"rank": 4, "alpha": 12}, layout="flat", precision="fp32", device="cpu"
    )
    trained = load_policy(settings, checkpoint=tmp_path / "run" / summary["model"]).lm(IDS).logits
    as_name = load_policy(settings.model_copy(update={"name": str(adapter), "lora": None})).lm
    for model in (merged, AutoPeftModelForCausalLM.from_pretrained(adapter), as_name):
        torch.testing.assert_close(model(IDS).logits, trained, atol=1e-4, rtol=1e-4)
    assert (trained - base(IDS).logits).abs().max() > 0.1


def test_a_rate_of_one_in_a_million_moves_and_saves_bf16_weights(tmp_path):
    policy = tiny_policy(precision="bf16")
    Learner(policy, Clipped(), OptimSettings(), Decoding()).step(random_advantages(random_decisions(0)), 1e-6)
    save_policy(policy, tmp_path)
    before, after = (
        AutoModelForCausalLM.from_pretrained(name).model.layers[0].mlp.up_proj.weight
        for name in (tiny_model(), tmp_path)
    )
    assert (after.dtype, policy.dtype) == (torch.float32, torch.bfloat16)
    assert (after - before).abs().median().item() == pytest.approx(1e-6, rel=0.05)


def test_freeze_and_lora_targets_choose_the_trained_weights():
    frozen = tiny_policy("qwen2", freeze=["embeddings", "*.layers.0.*"])
    assert {name.split(".")[1] + name.split(".")[2] for name in frozen.masters} == {"layers1", "normweight"}
    assert {name.split(".")[4] for name in tiny_policy(lora={"targets": ["v_proj"]}).masters} == {"v_proj"}


@pytest.mark.parametrize(
    ("architecture", "settings", "message"),
    [
        ("llama", {"freeze": "nothing"}, "nothing matches no weight"),
        ("llama", {"freeze": "*"}, "leaves no weight"),
        ("llama", {"lora": {"targets": ["nothing"]}}, "model.lora.targets"),
        ("llama", {"device": "cuda:99"}, "model.device=auto"),
        ("recurrent", {"layout": "trie"}, "their recurrent parts. Set model.layout=auto"),
    ],
)
def test_settings_that_do_not_fit_the_model(architecture, settings, message):
    with pytest.raises(espalier.InputError, match=message):
        tiny_policy(architecture, **settings)


@pytest.mark.parametrize(
    ("features", "dtype"), [({"avx2": True}, torch.float32), ({"amx_bf16": True}, torch.bfloat16)]
)
def test_precision_follows_the_processor(monkeypatch, features, dtype):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: features)
    assert pick_dtype("auto", torch.device("cpu")) == dtype
