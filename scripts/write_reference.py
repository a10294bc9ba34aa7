"""Writes docs/commands.md and docs/settings.md from the code. A test checks that they are current."""

import ast
import inspect
import json
import re
import textwrap
from dataclasses import is_dataclass
from itertools import pairwise
from pathlib import Path

from pydantic_core import to_jsonable_python

from espalier.base.plugins import load_object
from espalier.base.settings import is_mapping_of_settings, nested_settings
from espalier.cli import build_app
from espalier.config.model import PLUGINS, SECTIONS
from espalier.envs.protocol import EnvSettings
from espalier.envs.registry import BUILTIN_ENVS, env_class
from espalier.online.prompts import TaskSettings
from espalier.online.rules import BUILTIN_RULES

DOCS = Path(__file__).parents[1] / "docs"
NOTICE = "`python scripts/write_reference.py` writes this page from the code."
SUBJECTS = {
    "model": "which [model](models.md) is trained, and in what precision",
    "chat": "how messages become a prompt, in the model's [chat format](chat.md)",
    "env": "the task. `env.name` is one of the environments below, or [your own](environments.md)",
    "team": "the roles of a [team](teams.md), if several agents answer together",
    "rollout": "how many episodes a step plays, and [how replies are sampled](training.md#rollouts)",
    "sampler": "the inference engine, which is the built-in one or [vLLM](vllm.md)",
    "credit": "how rewards become [advantages](training.md#credit)",
    "critic": "the [value model](teams.md#the-critic) of the credit rules `gae` and `mappo`",
    "teacher": "the teacher in [distillation](distillation.md)",
    "filter": "[which groups](training.md#filters) of a step are trained on",
    "loss": "the [loss](training.md#loss-and-optimiser), with its KL penalty and entropy bonus",
    "optim": "the optimiser, which is AdamW, and the sizes of its batches",
    "eval": "[validation](training.md#validation) during a run, and what `espalier eval` scores",
    "select": "how `espalier select` finds the problems that are worth training on",
    "measure": "the [studies](measuring.md) of `espalier measure`",
    "guards": "the [guards](runs.md#guards), which watch for a collapse and can roll the run back",
    "diagnostics": "which of the costlier [metrics](runs.md#metrics) are computed",
    "run": "how long a [run](runs.md) lasts, and what it stores",
    "cluster": "how a run is [spread over processes and machines](scaling.md)",
}


def cell(text):
    """Text outside backticks must not be taken for a tag."""
    pieces = " ".join(text.split()).replace("|", r"\|").split("`")
    return "`".join(piece if n % 2 else piece.replace("<", r"\<") for n, piece in enumerate(pieces))


def table(header, rows):
    lines = ["| " + " | ".join(map(cell, row)) + " |" for row in (header, *rows)]
    return "\n".join([lines[0], "|-" * len(header) + "|", *lines[1:]])


def commands(app, words=("espalier",)):
    if app.default_command is not None:
        yield describe_command(app.default_command, " ".join(words))
    for name in app:
        if not name.startswith("-"):
            yield from commands(app[name], (*words, name))


def describe_command(function, name):
    summary, rows = inspect.getdoc(function).partition("\nArgs:\n")[0], list(arguments(function))
    parts = [f"## {name}", summary.strip(), rows and table(["Argument", "Default", "Meaning"], rows)]
    return "\n\n".join(filter(None, parts))


def arguments(function):
    """A dataclass stands for its fields."""
    meanings = dict(re.findall(r"^    (\w+): (.*(?:\n {8}.*)*)", inspect.getdoc(function), re.MULTILINE))
    for key, one in inspect.signature(function).parameters.items():
        if is_dataclass(one.annotation):
            yield from arguments(one.annotation)
            continue
        is_many = one.kind == one.VAR_POSITIONAL
        label = (
            f"--{key.replace('_', '-')}" if one.kind == one.KEYWORD_ONLY else key.upper() + "..." * is_many
        )
        is_unset = is_many or one.default is None or one.default is False
        default = "" if is_unset else "required" if one.default is one.empty else f"`{one.default}`"
        yield [f"`{label}`", default, meanings[key]]


def docstrings(kind):
    """The text under each field, in the class or in those that it derives from."""
    found = {}
    for owner in reversed([one for one in kind.__mro__ if one.__module__.startswith("espalier.")]):
        for field, after in pairwise(ast.parse(textwrap.dedent(inspect.getsource(owner))).body[0].body):
            if isinstance(field, ast.AnnAssign) and isinstance(after, ast.Expr):
                found[field.target.id] = after.value.value
    return found


def keys(kind, prefix, inherited=()):
    meanings = docstrings(kind)
    for name, field in kind.model_fields.items():
        if name in inherited:
            continue
        key, inner = f"{prefix}.{name}", nested_settings(field.annotation)
        value = None if field.is_required() else field.get_default(call_default_factory=True)
        if name == "name" and prefix in PLUGINS:
            value = PLUGINS[prefix][0]
        shown = "required" if field.is_required() else f"`{json.dumps(to_jsonable_python(value))}`"
        is_whole = inner is None or prefix == "guards"  # guards are alike but for their defaults
        if is_whole or not isinstance(value, inner):
            yield [f"`{key}`", shown, meanings.get(name, "")]
        if not is_whole:
            yield from keys(inner, key + ".NAME" * is_mapping_of_settings(field.annotation))


def section(title, kind, prefix, base=None, summary=None):
    rows = list(keys(kind, prefix, base.model_fields if base else ()))
    summary = summary and cell(inspect.getdoc(summary).partition("\n\n")[0])
    return "\n\n".join(filter(None, [title, summary, rows and table(["Key", "Default", "Meaning"], rows)]))


def settings():
    for name, kind in SECTIONS.items():
        yield section(f"## {name}\n\nThis section sets {SUBJECTS[name]}.", kind, name)
        for short in PLUGINS[name][1] if name in PLUGINS else ():
            own = load_object(short, name, PLUGINS[name][1])
            yield section(f"### {name}.name={short}", own, name, kind, own)
        for short in BUILTIN_ENVS if name == "env" else ():
            own = env_class(short)
            yield section(f"### env.name={short}", own.Settings, name, EnvSettings, own)
    yield "## Online learners\n\nTheir configs have `model`, `chat`, `task` and a section for each rule."
    yield section("### task", TaskSettings, "task")
    for name in BUILTIN_RULES:
        rule = load_object(name, "rule", BUILTIN_RULES)
        yield section(f"### {name}", rule, name, summary=rule)


def pages():
    intro = (
        "This page lists every setting. Give one in a YAML file, or as `key=value` on the command line, as "
        "[Config](config.md) explains. Recipes change many of these defaults, and [Concepts](concepts.md) "
        f"explains the terms. {NOTICE}"
    )
    usage = f"This page lists every command, and `espalier COMMAND --help` prints the same. {NOTICE}"
    return {
        DOCS / "commands.md": "\n\n".join(["# Commands", usage, *commands(build_app())]) + "\n",
        DOCS / "settings.md": "\n\n".join(["# Settings", intro, *settings()]) + "\n",
    }


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text, encoding="utf-8")
