"""The README of an exported model. It may be published, so it holds no path and no prompt."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from espalier.evaluate.score import KL_TO_TEACHER
from espalier.rundir.best_model import why_the_start
from espalier.rundir.directory import RunDirectory

_TITLES = {"loss": "Loss", KL_TO_TEACHER: "KL to the teacher"}
"""Of the measures whose scores are stored with a minus."""
_LOADING = """
peft takes the end tokens from the base model, so load the adapter's own as well:

```python
model = AutoPeftModelForCausalLM.from_pretrained(adapter)
model.base_model.model.generation_config = GenerationConfig.from_pretrained(adapter)
tokenizer = AutoTokenizer.from_pretrained(adapter)
```

With vLLM, pass this folder as `--tokenizer` and as `--generation-config`."""


def model_card(
    directory: RunDirectory, config: Mapping[str, Any], step: int, *, is_adapter: bool, is_best: bool
) -> str:
    summary, base = directory.summary(), config["model"]["name"]
    header = {"library_name": "peft" if is_adapter else "transformers", "pipeline_tag": "text-generation"}
    header |= {} if Path(base).is_absolute() else {"base_model": base}
    status = "did not end by itself" if summary["status"] == "running" else summary["status"]
    tags, keys = _method(directory, config)
    lines = [
        f"---\n{yaml.safe_dump({**header, 'tags': ['espalier', *tags]})}---",
        f"\n# `{_short(base)}`, trained on `{_short(config['env']['name'])}`\n",
        f"{'A LoRA adapter' if is_adapter else 'The weights'} after step {step} of {config['run']['steps']}, "
        f"from a run of Espalier that {status}.\n",
        *([f"{why_the_start(directory)}\n"] if is_best and not step else []),
        "| Setting | Value |\n|-|-|",
    ]
    keys += ["loss.name", "optim.lr", "rollout.problems", "rollout.group_size", "run.seed"]
    for section, name in (key.split(".") for key in [*keys, "rollout.history", "chat.template"]):
        lines.append(f"| `{section}.{name}` | `{_short(str(config[section][name]))}` |")
    if roles := config.get("team", {}).get("roles"):
        names = ", ".join(f"`{name}`" for name in roles)
        lines.append(f"\nIt was trained in a team of {names}, whose prompts are in the run's config.")
        if config["team"]["policy"] == "per_role":
            lines.append("The last trained role is at the top, and the others are in `roles`.")
    scores = {f"Baseline `{name}`": score for name, score in summary["eval"]["baselines"].items()}
    scores |= {"Before training": directory.score(0), "This model": directory.score(step)}
    scores = {
        f"{name}{f', `{part}`' * bool(part)}": own
        for name, score in scores.items()
        if score
        for part, own in {"": score, **score.get("parts", {})}.items()
    }
    tables: dict[str, list[str]] = {}
    for name, score in scores.items():
        if score["score"] is not None:
            tables.setdefault(_TITLES.get(score.get("measure"), "Score"), []).append(_score_row(name, score))
    for title, rows in tables.items():
        lines += [f"\n| Validation | {title} | 95% interval | Problems |\n|-|-|-|-|", *rows]
    if tables and is_best and config["eval"]["every"]:
        lines.append("\nThe step was chosen on these problems, so its score is likely a little too good.")
    return "\n".join([*lines, *[_LOADING] * is_adapter]) + "\n"


def _method(directory: RunDirectory, config: Mapping[str, Any]) -> tuple[list[str], list[str]]:
    """The tags of what it learned from, and the settings that belong to that alone."""
    if config["loss"]["name"] == "supervised":
        return ["sft"], []
    if not (teacher := config.get("teacher", {})).get("name"):
        return ["reinforcement-learning"], ["credit.name"]
    if teacher["reward_weight"] and any(row.get("reward") for row in directory.metrics()):
        return ["reinforcement-learning", "distillation"], ["credit.name", "teacher.name"]
    return ["distillation"], ["teacher.name"]


def _score_row(name: str, score: Mapping[str, Any]) -> str:
    if score.get("measure") in _TITLES:
        bounds = {} if score["low"] is None else {"low": abs(score["high"]), "high": -score["low"]}
        score = {**score, "score": -score["score"], **bounds}
    interval = "" if score["low"] == score["high"] else f"{score['low']:.3f} to {score['high']:.3f}"
    return f"| {name} | {score['score']:.3f} | {interval} | {score['n']} |"


def _short(name: str) -> str:
    return (Path(name).name if Path(name).is_absolute() else name).replace("`", "'").replace("|", "/")
