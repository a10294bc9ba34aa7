"""The table of TRL's names, against TRL itself, our settings and the page that shows it."""

import ast
import re
from dataclasses import fields
from importlib.resources import files
from pathlib import Path

import pytest
from trl import GRPOConfig, ModelConfig, ScriptArguments

from espalier import InputError
from espalier.config.model import load_config
from espalier.config.trl_names import TRL_NAMES

DOCS = Path(__file__).parents[2] / "docs"


def rows_under(heading):
    section = (DOCS / "trl.md").read_text().partition(f"## {heading}\n")[2].partition("\n#")[0]
    return [line.split("|")[1:-1] for line in section.splitlines() if line.startswith("| ")][1:]


def names_in(cell):
    return re.findall(r"`([^`]+)`", cell)


def test_the_page_shows_the_table():
    shown = {name: names_in(row[1])[0] for row in rows_under("Arguments") for name in names_in(row[0])}
    assert shown == TRL_NAMES


def test_every_name_is_one_of_trls_and_every_key_one_of_ours():
    source = ast.parse(files("trl").joinpath("trainer/grpo_trainer.py").read_text())  # it is slow to import
    trainer = next(node for node in source.body if getattr(node, "name", "") == "GRPOTrainer")
    init = next(node for node in trainer.body if getattr(node, "name", "") == "__init__")
    theirs = {field.name for kind in (GRPOConfig, ModelConfig, ScriptArguments) for field in fields(kind)}
    theirs |= {argument.arg for argument in init.args.args}
    lacking = {name for row in rows_under("What has no counterpart") for name in names_in(row[1])}
    assert lacking
    assert {*TRL_NAMES, *lacking} - theirs == set()
    reference = (DOCS / "settings.md").read_text() + (DOCS / "commands.md").read_text()
    unlisted = {key for key in TRL_NAMES.values() if f"| `{key}` |" not in reference}
    assert unlisted == {"env.name", "model.tokenizer"}  # read before the sections are


def test_the_pages_settings_give_trls_defaults(tmp_path):
    advised = [name for row in rows_under("Defaults that differ") for name in names_in(row[3]) if "=" in name]
    (tmp_path / "rows.csv").write_text("prompt\nWhy?\n")
    ours = load_config({"env": {"name": "prompts", "data": tmp_path / "rows.csv"}}, advised).to_dict()
    theirs = {field.name: field.default for field in fields(GRPOConfig)}
    theirs["epsilon_high"] = theirs["epsilon"]
    theirs["per_device_train_batch_size"] //= theirs["num_generations"]
    for name in (
        *("per_device_train_batch_size", "num_generations", "max_completion_length", "temperature", "top_p"),
        *("epsilon", "epsilon_high", "beta", "entropy_coef", "mask_truncated_completions", "learning_rate"),
        *("lr_scheduler_type", "warmup_steps", "weight_decay", "max_grad_norm", "num_iterations"),
        *("num_train_epochs", "seed", "save_steps"),
    ):
        section, key = TRL_NAMES[name].split(".")
        assert ours[section][key] == theirs[name], name


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("learning_rate", "optim.lr"),
        ("temperature", "rollout.temperature"),
        ("grpo.num_generations", "rollout.group_size"),
        ("loss.beta", "loss.kl"),
        ("run.learning_rate", "optim.lr"),
        ("run.save_steps", "run.save_every"),
        ("optim.num_train_epochs", "run.epochs"),
        ("model.lora.r", "model.lora.rank"),
        ("critic.learning_rate", "critic.lr"),
        ("evall.temperature", "eval.temperature"),
    ],
)
def test_an_unknown_key_suggests_ours(typed, meant):
    with pytest.raises(InputError, match=re.escape(f"Unknown key {typed}. Did you mean {meant}?")):
        load_config("sokoban-cpu", [f"{typed}=1"])


@pytest.mark.parametrize("flag", [["--learning_rate", "1e-5"], ["--learning-rate=1e-5"]])
def test_a_flag_of_trls_suggests_our_key(command, flag):
    status, _, error = command("train", "sokoban-cpu", *flag)
    assert (status, "Did you mean optim.lr?" in error) == (2, True)
    assert "optim.lr" not in command("doctor", *flag)[2]
