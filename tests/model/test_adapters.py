"""Adapters as peft saves them: a run starts from exactly that policy, and exports the one it trained."""

# ruff: noqa: F811

import json
import re
import shutil

import pytest
import torch
from peft import (
    AutoPeftModelForCausalLM,
    IA3Config,
    LoraConfig,
    PeftModel,
    PromptTuningConfig,
    get_peft_model,
)
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, AutoTokenizer

import espalier
from espalier import InputError
from espalier.config.model import load_config
from espalier.model.load import load_policy, load_value_model
from espalier.model.save import save_policy
from espalier.model.settings import ModelSettings
from espalier.sample.vllm_weights import servable
from espalier.workers.model_files import read_text_configs
from espalier.workers.policies import Policies

from support.hub import hub  # noqa: F401
from support.models import tiny_model, tiny_policy
from support.runs import tiny_config

pytestmark = pytest.mark.filterwarnings("ignore:::peft")

IDS = torch.tensor([[5, 9, 33, 7, 120, 64]])
QV = ["q_proj", "v_proj"]
PLAIN = {
    "another alpha": {"lora_alpha": 12},
    "rslora": {"use_rslora": True},
    "patterns": {"rank_pattern": {"v_proj": 2}, "alpha_pattern": {"layers.1.self_attn.q_proj": 20}},
    "one layer": {"layers_to_transform": [1]},
}
RICH = {
    "dora": {"use_dora": True},
    "tied output": {"target_modules": ["v_proj", "lm_head"]},
    "tied input": {"target_modules": ["v_proj", "embed_tokens"]},
    "saved modules": {"modules_to_save": ["lm_head", "model.norm"]},
    "pissa": {"init_lora_weights": "pissa"},
    "some tokens": {"trainable_token_indices": [5, 9]},
}


def logits(model):
    with torch.no_grad():
        return model(input_ids=IDS).logits


def assert_same(model, expected):
    torch.testing.assert_close(logits(model), expected, atol=1e-4, rtol=1e-4)


def made_by_peft(folder, base=None, config=None, save=None, **options):
    """Saves an adapter that has been trained, and gives its logits."""
    model = base or AutoModelForCausalLM.from_pretrained(tiny_model())
    config = config or LoraConfig(**{"r": 4, "target_modules": QV, "task_type": "CAUSAL_LM"} | options)
    torch.manual_seed(0)
    model = get_peft_model(model, config).eval()
    for weight in model.parameters():
        if weight.requires_grad:
            weight.data += 0.1 * torch.randn_like(weight)
    model.save_pretrained(folder, **save or {})
    return None if config.is_prompt_learning else logits(model)


def start(**changes):
    """The model with which a run would begin."""
    config = load_config(tiny_config(model__layout="flat", **changes))
    return Policies(config, trainable=True).main.lm


def edit(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


@pytest.mark.parametrize("kind", PLAIN | RICH)
def test_a_run_starts_from_exactly_the_adapter(tmp_path, kind):
    expected = made_by_peft(tmp_path, **(PLAIN | RICH)[kind])
    assert_same(start(model__name=tmp_path), expected)
    assert_same(start(model__name=tmp_path, model__lora=True), expected)
    assert_same(start(run__start_from=tmp_path), expected)
    if kind in PLAIN:
        assert_same(start(run__start_from=tmp_path, model__lora=True), expected)
    else:
        with pytest.raises(InputError, match=f"Set model.name={tmp_path} in place of run.start_from"):
            start(run__start_from=tmp_path, model__lora=True)


def test_a_higher_rank_is_refused_with_the_setting_that_takes_it(tmp_path):
    expected = made_by_peft(tmp_path, r=24, save={"safe_serialization": False})
    with pytest.raises(InputError, match=r"Set model\.lora\.rank=24"):
        start(run__start_from=tmp_path, model__lora=True)
    assert_same(start(run__start_from=tmp_path, model__lora={"rank": 24}), expected)


def test_an_adapter_is_not_put_on_another_model_of_the_same_shape(tmp_path):
    expected = made_by_peft(adapter := tmp_path / "adapter")
    with pytest.raises(InputError, match=re.escape(f"Set model.name={tiny_model()}.")):
        start(model__name=tiny_model(seed=1), run__start_from=adapter, model__lora=True)
    copy = shutil.copytree(tiny_model(), tmp_path / "copy")
    assert_same(start(model__name=copy, run__start_from=adapter, model__lora=True), expected)
    edit(adapter / "adapter_config.json", base_model_name_or_path="/another/machine/model")
    assert_same(start(run__start_from=adapter), expected)
    with pytest.raises(InputError, match=r"needs its base.*no such folder.*base_model_name_or_path"):
        start(model__name=adapter)


@pytest.mark.parametrize("saved", [True, False])
def test_an_adapter_that_adds_tokens_needs_their_embeddings(tmp_path, saved):
    base = AutoModelForCausalLM.from_pretrained(tiny_model("qwen3"))
    tokenizer = AutoTokenizer.from_pretrained(tiny_model("qwen3"))
    tokenizer.add_tokens(["<plan>"])
    tokenizer.save_pretrained(tmp_path)
    base.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    expected = made_by_peft(tmp_path, base, save={"save_embedding_layers": saved})
    if saved:
        assert_same(start(model__name=tmp_path, model__lora=True), expected)
    else:
        with pytest.raises(InputError, match="cannot read '<plan>'"):
            start(model__name=tmp_path)


def test_the_adapters_own_template_is_used_by_every_sampler(tmp_path):
    made_by_peft(tmp_path)
    AutoTokenizer.from_pretrained(tiny_model(), chat_template="mine").save_pretrained(tmp_path)
    config = load_config(tiny_config(run__start_from=tmp_path, model__lora=True))
    for one in (Policies(config).main, *read_text_configs(config).values()):
        assert one.tokenizer.chat_template == "mine"


def test_another_method_is_merged_if_it_changes_weights(tmp_path):
    expected = made_by_peft(tmp_path / "ia3", config=IA3Config(task_type="CAUSAL_LM"))
    assert_same(start(model__name=tmp_path / "ia3"), expected)
    with pytest.raises(InputError, match="peft_type=IA3"):
        start(run__start_from=tmp_path / "ia3", model__lora=True)
    made_by_peft(tmp_path / "prompt", config=PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2))
    with pytest.raises(InputError, match="learns a prompt"):
        start(model__name=tmp_path / "prompt")


def _drop_a_weight(folder):
    weights = load_file(file := folder / "adapter_model.safetensors")
    save_file(dict(list(weights.items())[:-1]), file)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (_drop_a_weight, "Save it again"),
        (lambda folder: (folder / "adapter_model.safetensors").unlink(), "has no adapter_model"),
        (lambda folder: (folder / "adapter_model.safetensors").write_text("version 1"), "damaged weights"),
        (lambda folder: (folder / "adapter_config.json").write_text("{"), "damaged adapter_config"),
        (lambda folder: edit(folder / "adapter_config.json", task_type="SEQ_CLS"), "is for SEQ_CLS"),
        (lambda folder: edit(folder / "adapter_config.json", use_newer=True), "use_newer.*install -U peft"),
        (lambda folder: edit(folder / "adapter_config.json", alora_invocation_tokens=[9]), "LoRA"),
    ],
)
def test_an_adapter_that_would_give_another_policy_is_refused(tmp_path, damage, message):
    made_by_peft(tmp_path)
    damage(tmp_path)
    for changes in ({"model__name": tmp_path}, {"run__start_from": tmp_path, "model__lora": True}):
        with pytest.raises(InputError, match=message):
            start(**changes)


@pytest.mark.parametrize("key", ["model__name", "run__start_from"])
def test_a_lora_run_from_the_hub_exports_the_policy_that_it_trained(hub, tmp_path, key):
    before = made_by_peft(tmp_path / "theirs", lora_alpha=12)
    hub.private, hub.files = False, {file.name: file.read_bytes() for file in (tmp_path / "theirs").iterdir()}
    config = tiny_config(model__lora=True, run__steps=1, **{key: "me/model"})
    assert_same(start(model__lora=True, **{key: "me/model"}), before)
    espalier.train(config, out=tmp_path / "run")
    checkpoint = (
        tmp_path / "run" / espalier.train(config, ["run.steps=2"], out=tmp_path / "run", resume=True)["model"]
    )
    trained = logits(Policies(load_config(config, ["model.layout=flat"]), checkpoint=checkpoint).main.lm)
    assert (trained - before).abs().max() > 0.01
    export = espalier.export(tmp_path / "run", out=tmp_path / "export")
    kind = AutoModelForCausalLM if key == "model__name" else AutoPeftModelForCausalLM
    assert_same(kind.from_pretrained(export), trained)


def test_a_merge_leaves_the_input_embeddings_of_a_tied_model_alone(tmp_path):
    config = tiny_config(model__lora={"targets": ["v_proj", "lm_head"]}, optim__lr=0.02)
    espalier.train(config, out=tmp_path / "run")
    adapter = AutoPeftModelForCausalLM.from_pretrained(espalier.export(tmp_path / "run", out=tmp_path / "a"))
    merged = AutoModelForCausalLM.from_pretrained(
        espalier.export(tmp_path / "run", out=tmp_path / "merged", merge=True)
    )
    assert_same(merged, logits(adapter))
    assert merged.get_input_embeddings().weight.equal(adapter.get_input_embeddings().weight)
    assert not merged.lm_head.weight.equal(merged.get_input_embeddings().weight)


def test_vllm_and_the_critic_are_given_the_adapters_policy_in_a_form_that_they_read(tmp_path):
    expected = made_by_peft(tmp_path, **PLAIN["patterns"])
    with servable(ModelSettings(name=str(tmp_path)), None) as (whole, adapter):
        assert adapter is None
        assert_same(merged := AutoModelForCausalLM.from_pretrained(whole), expected)
    with servable(ModelSettings(name=tiny_model(), lora=True, precision="fp32"), tmp_path) as (
        whole,
        adapter,
    ):
        plain = AutoPeftModelForCausalLM.from_pretrained(adapter)
        assert (whole, plain.peft_config["default"].alpha_pattern) == (tiny_model(), {})
        assert_same(plain, expected)
    critic = load_value_model(ModelSettings(name=str(tmp_path), precision="fp32")).lm
    layer = "model.layers.0.self_attn.v_proj.weight"
    assert critic.get_parameter(layer).equal(merged.get_parameter(layer))


ATTENTION = {"q_proj", "k_proj", "v_proj", "o_proj"}
MLP = {"gate_proj", "up_proj", "down_proj"}
DELTA = {"in_proj_qkv", "in_proj_z", "in_proj_a", "in_proj_b", "out_proj"}


@pytest.mark.parametrize(
    ("architecture", "layers"),
    [
        ("experts", ATTENTION),
        ("gpt-oss", ATTENTION),
        ("gated-delta-experts", ATTENTION | DELTA | MLP | {"shared_expert_gate"}),
        ("qwen3-next", ATTENTION | MLP | {"in_proj_qkvz", "in_proj_ba", "out_proj", "shared_expert_gate"}),
        ("recurrent", {"in_proj"}),
        ("gated-delta-vision", ATTENTION | DELTA | MLP),
        ("gemma3-vision", ATTENTION | MLP),
    ],
)
def test_lora_adapts_the_linear_layers_of_text_and_peft_finds_the_same(tmp_path, architecture, layers):
    policy = tiny_policy(architecture, lora=True, layout="flat")
    assert {name.split(".")[-4] for name in policy.masters} == layers
    assert not any("vis" in name for name in policy.masters)
    for weight in policy.masters.values():
        weight.data.normal_(std=0.05)
    save_policy(policy, tmp_path)
    kind = AutoModelForImageTextToText if "vision" in architecture else AutoModelForCausalLM
    loaded = PeftModel.from_pretrained(kind.from_pretrained(tiny_model(architecture)), tmp_path)
    assert {name for name, _ in loaded.base_model.model.named_parameters() if "lora_" in name} == {
        *policy.masters
    }
    assert_same(loaded, logits(policy.lm))


def test_an_adapter_of_a_multimodal_models_text_half_keeps_its_effect(tmp_path):
    base = tiny_model("gated-delta-vision")
    expected = made_by_peft(
        tmp_path, AutoModelForCausalLM.from_pretrained(base), target_modules=["v_proj", "in_proj_qkv"]
    )
    assert_same(whole := start(model__name=tmp_path), expected)
    assert hasattr(whole.model, "visual")
    assert_same(start(model__name=base, run__start_from=tmp_path, model__lora=True), expected)


def test_a_stored_run_whose_adapter_holds_the_experts_goes_on_with_them(tmp_path):
    base, folder = tiny_model("experts"), tmp_path / "checkpoints/step-1"
    expected = made_by_peft(
        folder, AutoModelForCausalLM.from_pretrained(base), target_parameters=["experts.down_proj"]
    )
    settings = ModelSettings(name=base, lora={"rank": 4, "alpha": 8}, precision="fp32", layout="flat")
    policy = load_policy(settings, trainable=True, checkpoint=folder)
    assert_same(policy.lm, expected)
    assert any(".experts." in name for name in policy.masters)


@pytest.mark.parametrize(
    ("source", "settings", "rate"),
    [
        ({"env.name": "sokoban"}, [], 1e-6),
        ({"env.name": "sokoban"}, ["model.lora=true"], 1e-4),
        ({"env.name": "sokoban", "optim.lr": 1e-6}, ["model.lora=true"], 1e-6),
        ("sokoban-cpu", ["model.lora.rank=8"], 4e-4),
        ("sokoban-cpu", ["model.lora=true", "optim.lr=4e-5"], 4e-5),
        ("cricket-0.6b", [], 1e-5),
    ],
)
def test_lora_brings_its_own_rate_unless_one_was_chosen_for_it(source, settings, rate):
    assert load_config(source, settings).optim.lr == rate
