"""Which model a run hands over, and that it arrives as it was trained."""

import json
import os
import shutil
import stat

import pytest
import yaml
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

import espalier
from espalier.chat.messages import call_message
from espalier.chat.renderer import Renderer
from espalier.chat.settings import ChatSettings
from espalier.rundir.best_model import holding_model
from espalier.rundir.directory import RunDirectory

from support.models import CHATML, make_tokenizer, tiny_model
from support.runs import same_weights, saved_steps, summary, tiny_config, weights, weights_moved

UNLEARNING = {"loss": "support.envs:Scaled", "loss.factor": -1, "optim.lr": 3e-3}


def is_the_start(folder):
    return same_weights(
        load_file(folder / "model.safetensors"), load_file(f"{tiny_model()}/model.safetensors")
    )


def test_a_run_that_got_worse_hands_over_its_start(command, tmp_path):
    run, file = tmp_path / "run", tmp_path / "config.yaml"
    file.write_text(yaml.safe_dump(tiny_config(run__steps=3, eval__episodes=32) | UNLEARNING))
    status, output, _ = command("train", file, "--out", run)
    scores = summary(run)["eval"]
    assert scores["after"]["score"] < scores["before"]["score"]
    assert (status, "Training did not help: validation fell" in output) == (0, True)
    assert (summary(run)["model"], scores["best"]) == (None, scores["before"] | {"step": 0})
    score = espalier.eval(run)
    assert (score.score, score.details["step"]) == (scores["before"]["score"], 0)
    assert is_the_start(exported := espalier.export(run, out=tmp_path / "model"))
    assert "Training did not help" in (exported / "README.md").read_text()
    assert weights_moved(run)
    assert command("export", run, "--step", 3, "--out", chosen := tmp_path / "chosen")[0] == 0
    assert same_weights(load_file(chosen / "model.safetensors"), weights(run, 3))
    assert "after step 3 of 3" in (chosen / "README.md").read_text()
    assert is_the_start(start := espalier.export(run, out=tmp_path / "start", step=0))
    assert "Training did not help" not in (start / "README.md").read_text()
    status, _, error = command("export", run, "--step", 2, "--out", tmp_path / "none")
    assert (status, "Choose from: 0, 3." in error, (tmp_path / "none").exists()) == (2, True, False)
    rows = espalier.table([run], untrained=True)["methods"]
    assert [(row["method"], row["scores"]["validation"]["mean"]) for row in rows] == [
        ("untrained", scores["before"]["score"]),
        ("grpo", scores["after"]["score"]),
    ]


def test_a_stage_that_got_worse_does_not_start_the_next(tmp_path):
    stages = {"bad": UNLEARNING | {"run.steps": 3}, "next": {"run.steps": 1}}
    after = espalier.train(tiny_config(eval__episodes=32, stages=stages), out=tmp_path)["eval"]
    before = summary(tmp_path / "stages/bad")["eval"]
    assert after["before"]["score"] == before["before"]["score"] > before["after"]["score"]
    espalier.train(
        tiny_config(eval__episodes=2, run__steps=1, run__start_from=str(tmp_path / "checkpoints/step-1")),
        out=tmp_path / "on",
    )
    assert espalier.table([tmp_path / "on"], untrained=True)["methods"][0]["method"] == "start"


def test_after_rollbacks_to_the_start_a_stop_hands_over_the_start_and_leaves_its_mark(tmp_path):
    run, guard = tmp_path / "run", {"patience": 1, "limit": 1e-3}
    config = tiny_config(optim__lr=0.3, guards__rate_factor=1, guards__kl=guard)
    for _ in range(2):
        with pytest.raises(espalier.RunStopped, match="Rollbacks so far: 3"):
            espalier.train(config, out=run, resume=True)
        assert [event["kind"] for event in summary(run)["events"]] == ["rollback"] * 3 + ["stop"]
        assert (summary(run)["model"], saved_steps(run)) == (None, [1])
    assert is_the_start(espalier.export(run, out=tmp_path / "model"))

    old = shutil.copytree(run, tmp_path / "old")  # as the first release left it
    stored = {key: value for key, value in summary(old).items() if key not in ("suspect", "note")}
    RunDirectory(old).write_summary(stored | {"model": "checkpoints/step-1"})
    assert is_the_start(espalier.export(old, out=tmp_path / "from-old"))

    result = espalier.train(config, ["guards.kl=warn"], out=run, resume=True)
    assert (result["status"], result["suspect"], result["events"][3]["kind"]) == ("finished", [1], "stop")


def test_a_checkpoint_is_not_pruned_while_it_is_exported(tmp_path):
    config = tiny_config(run__steps=1, run__save_every=1)
    espalier.train(config, out=tmp_path)
    with holding_model(RunDirectory(tmp_path)) as (step, _):
        espalier.train(config, ["run.steps=5"], out=tmp_path, resume=True)
    assert (step, saved_steps(tmp_path)) == (1, [1, 3, 4, 5])
    espalier.train(config, ["run.steps=6"], out=tmp_path, resume=True)
    assert saved_steps(tmp_path) == [4, 5, 6]


def test_the_base_of_an_adapter_is_found_after_its_project_has_moved(tmp_path):
    base = shutil.copytree(tiny_model(), tmp_path / "old/base")
    espalier.train(tiny_config(model__name=base, model__lora=True), out=tmp_path / "old/run")
    before = espalier.export(tmp_path / "old/run", out=tmp_path / "before", merge=True)
    new = (tmp_path / "old").rename(tmp_path / "new")
    merged = espalier.export(new / "run", out=tmp_path / "merged", merge=True)
    assert (merged / "model.safetensors").read_bytes() == (before / "model.safetensors").read_bytes()
    assert not is_the_start(merged)
    adapter = espalier.export(new / "run", out=tmp_path / "adapter")
    assert json.loads((adapter / "adapter_config.json").read_text())["base_model_name_or_path"] == str(
        new / "base"
    )
    AutoModelForCausalLM.from_pretrained(adapter)


TOOLS = [
    {
        "type": "function",
        "function": {"name": "find", "description": "Größe <b> & 'it'", "parameters": {"z": 1, "a": []}},
    },
    {"name": "stop"},
]
CALLS = [
    call_message("1", "find", {"what": "a\nß <b>", "n": 2, "all": [True]}),
    call_message("2", "stop", {}),
]
TALK = [
    {"role": "user", "content": "Go."},
    {"role": "assistant", "content": "Looking.", "tool_calls": CALLS},
    {"role": "tool", "content": "one"},
    {"role": "tool", "content": "two"},
    {"role": "assistant", "content": None, "tool_calls": CALLS[:1]},
    {"role": "tool", "content": "three"},
]


def shown_by(tokenizer, messages, tools):
    text = tokenizer.apply_chat_template(messages, tools=tools, tokenize=False, add_generation_prompt=True)
    return tuple(tokenizer.encode(text, add_special_tokens=False))


@pytest.mark.parametrize("format", ["hermes", "qwen3_coder"])
@pytest.mark.parametrize("system", [[], [{"role": "system", "content": "Be brief."}]])
@pytest.mark.parametrize(("talk", "tools"), [(TALK, TOOLS), (TALK[:1], None)])
def test_the_exported_template_shows_what_training_showed(format, system, talk, tools):
    template, options = f"\n  {{% if mood %}}{{{{ mood }}}}{{% endif %}}{CHATML}", {"mood": "calm"}
    trained = Renderer(make_tokenizer(template), ChatSettings(tool_format=format, options=options))
    exported = make_tokenizer(trained.template.source)
    assert shown_by(exported, system + talk, tools) == trained.opening(system + talk, tools=tools)
    again = Renderer(exported, ChatSettings())
    assert (again.template.calls.name, again.bridge([], TALK[2:4])) == (format, trained.bridge([], TALK[2:4]))


def test_an_export_has_the_tool_prompt_and_may_be_read_by_others(tmp_path):
    before = os.umask(0o022)
    try:
        espalier.train(tiny_config(run__steps=1), out=tmp_path / "run")
        model = espalier.export(tmp_path / "run", out=tmp_path / "model")
    finally:
        os.umask(before)
    files = [*model.iterdir(), *tmp_path.glob("run/checkpoints/*/*")]
    assert {stat.S_IMODE(path.stat().st_mode) for path in files} == {0o644}
    assert same_weights(load_file(model / "model.safetensors"), weights(tmp_path / "run"))
    trained = Renderer(make_tokenizer(), ChatSettings()).opening(TALK, tools=TOOLS)
    assert shown_by(AutoTokenizer.from_pretrained(model), TALK, TOOLS) == trained
