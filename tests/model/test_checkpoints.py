"""Whole models as people have them: what loads, what an export keeps, and what is refused."""

# ruff: noqa: F811

import json
import shutil
from pathlib import Path

import pytest
import torch
from peft import AutoPeftModelForCausalLM
from safetensors.torch import load_file, save_file
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoTokenizer,
    GenerationConfig,
)

import espalier
from espalier import InputError
from espalier.model.load import load_policy
from espalier.model.save import save_policy
from espalier.model.settings import ModelSettings

from support.hub import hub  # noqa: F401
from support.models import tiny_model
from support.runs import tiny_config

IDS = torch.tensor([[5, 9, 33, 7]])


def copy_of(tmp_path, architecture="llama"):
    return Path(shutil.copytree(tiny_model(architecture), tmp_path / "model"))


def edit(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def load(name, **settings):
    return load_policy(ModelSettings(name=str(name), precision="fp32", **settings), trainable=True)


@pytest.mark.parametrize(
    ("architecture", "lora"),
    [("gated-delta-vision", False), ("gated-delta-vision", True), ("gemma4-vision", False)],
)
def test_a_multimodal_export_has_the_names_towers_and_processor_that_it_came_with(
    tmp_path, architecture, lora
):
    base = Path(tiny_model(architecture))
    config = tiny_config(model__name=base, model__lora=lora, run__steps=1, optim__weight_decay=0.1)
    espalier.train(config, out=tmp_path / "run")
    export = espalier.export(tmp_path / "run", out=tmp_path / "whole", merge=True)
    before, after = (load_file(folder / "model.safetensors") for folder in (base, export))
    assert before.keys() == after.keys()
    moved = [name for name in before if not before[name].equal(after[name])]
    assert moved
    assert all(name.startswith(("model.language_model.", "lm_head.")) for name in moved)
    assert (export / "preprocessor_config.json").read_text() == (
        base / "preprocessor_config.json"
    ).read_text()
    assert AutoConfig.from_pretrained(export).architectures == AutoConfig.from_pretrained(base).architectures
    whole = AutoModelForImageTextToText.from_pretrained(export)(IDS).logits
    if lora:
        export = espalier.export(tmp_path / "run", out=tmp_path / "adapter")
        for name in load_file(export / "adapter_model.safetensors"):
            assert f"{name.removeprefix('base_model.model.').partition('.lora_')[0]}.weight" in before
    torch.testing.assert_close(
        AutoModelForCausalLM.from_pretrained(export)(IDS).logits, whole, atol=1e-4, rtol=1e-4
    )


@pytest.mark.parametrize("lora", [False, True])
def test_every_model_of_an_export_stops_where_it_stopped_in_training(tmp_path, lora):
    model = copy_of(tmp_path)
    end_of_turn, end_of_text = AutoTokenizer.from_pretrained(model).encode("<|im_end|><|endoftext|>")
    edit(model / "config.json", eos_token_id=end_of_text)
    edit(model / "generation_config.json", eos_token_id=end_of_text, temperature=0.6)
    config = {"model.name": model, "model.lora": lora, "team.policy": "per_role", "run.steps": 1}
    small = {"rollout.problems": 1, "rollout.group_size": 4, "rollout.max_tokens": 2, "eval.episodes": 0}
    espalier.train("teams-cpu", config | small | {"chat.template": True}, out=tmp_path / "run")
    export = espalier.export(tmp_path / "run", out=tmp_path / "export")
    for folder in (export, export / "roles/reasoner"):
        assert GenerationConfig.from_pretrained(folder).eos_token_id == [end_of_turn, end_of_text]
    served, names = {}, {"adapter": export, "AutoPeftModelForCausalLM": AutoPeftModelForCausalLM, **globals()}
    if lora:
        exec((export / "README.md").read_text().split("```")[1].removeprefix("python"), names, served)
    model = served["model"] if lora else AutoModelForCausalLM.from_pretrained(export)
    reply = model.generate(input_ids=IDS, max_new_tokens=4, sequence_bias=[[[end_of_turn], 1e4]])
    assert reply[0, IDS.shape[1] :].tolist() == [end_of_turn]


def test_gpt_oss_is_unpacked_from_mxfp4_and_saved_as_plain_weights(tmp_path):
    config = AutoConfig.from_pretrained(tiny_model("gpt-oss"), intermediate_size=32)
    AutoModelForCausalLM.from_config(config).save_pretrained(model := copy_of(tmp_path, "gpt-oss"))
    weights = load_file(model / "model.safetensors")
    for name in [name for name in weights if name.endswith(("gate_up_proj", "down_proj"))]:
        experts, _, outputs = weights.pop(name).shape
        weights[f"{name}_blocks"] = torch.full((experts, outputs, 1, 16), 0x22, dtype=torch.uint8)  # 1 and 1
        weights[f"{name}_scales"] = torch.full((experts, outputs, 1), 127 - 4, dtype=torch.uint8)
    save_file(weights, model / "model.safetensors")
    edit(model / "config.json", quantization_config={"quant_method": "mxfp4"})
    save_policy(load(model), tmp_path / "saved")
    saved = AutoModelForCausalLM.from_pretrained(tmp_path / "saved")
    assert not hasattr(saved.config, "quantization_config")
    assert saved.model.layers[1].mlp.experts.down_proj.unique().tolist() == [2**-4]


def _config(**changes):
    return lambda model: edit(model / "config.json", **changes)


def _another(kind):
    return AutoConfig.for_model(kind).save_pretrained


def _without(pattern):
    return lambda model: [file.unlink() for file in model.glob(pattern)]


def _without_a_weight(model):
    weights = load_file(model / "model.safetensors")
    del weights["model.layers.1.mlp.up_proj.weight"]
    save_file(weights, model / "model.safetensors")


def _with_token(token):
    def add(model):
        (tokenizer := AutoTokenizer.from_pretrained(model)).add_tokens([token])
        tokenizer.save_pretrained(model)

    return add


def _as_gguf(model):
    (model / "config.json").rename(model / "model-Q4_K_M.gguf")


REFUSED = {
    "unknown": (_config(model_type="llama9"), r"architecture llama9.*pip install -U transformers"),
    "remote code": (_config(model_type="mine", auto_map={"AutoConfig": "a.B"}), "code in its own repository"),
    "encoder-decoder": (_another("t5"), "encoder-decoder"),
    "encoder": (_another("bert"), "is an encoder"),
    "no text": (_another("vit"), "does not generate text"),
    "reward model": (_config(architectures=["LlamaForSequenceClassification"]), "scores text"),
    "quantised": (_config(quantization_config={"quant_method": "awq"}), r"quantised weights \(awq\)"),
    "gguf": (_as_gguf, "GGUF files cannot be trained"),
    "a missing weight": (_without_a_weight, r"no weights for model\.layers\.1\.mlp\.up_proj"),
    "other shapes": (_config(intermediate_size=40), r"another shape .* model\.layers\.0\.mlp"),
    "no weights": (_without("*.safetensors"), "all its weights' files"),
    "no tokenizer": (_without("tokenizer*"), "tokenizer"),
    "more tokens": (_with_token("<plan>"), "cannot read '<plan>'.*resize_token_embeddings"),
}


@pytest.mark.parametrize("fault", REFUSED)
def test_a_model_that_cannot_be_trained_is_refused_with_the_cause(hub, tmp_path, fault):
    damage, message = REFUSED[fault]
    damage(model := copy_of(tmp_path, "qwen2"))
    hub.private, hub.files = False, {file.name: file.read_bytes() for file in model.iterdir()}
    for name in (model, "me/model"):
        with pytest.raises(InputError, match=message) as refusal:
            espalier.train(tiny_config(model__name=name), out=tmp_path / "run")
        assert "network" not in str(refusal.value)
    assert not (tmp_path / "run").exists()


def test_a_token_for_images_needs_no_embedding(tmp_path):
    _with_token("<image_soft_token>")(model := copy_of(tmp_path))
    policy = load(model)
    assert len(policy.tokenizer) == policy.config.vocab_size + 1
