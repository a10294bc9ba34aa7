"""`eval --models`: several models on the same problems, in one table."""

import logging
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from espalier.base.errors import EspalierError, InputError
from espalier.base.settings import Settings, parse_settings
from espalier.commands.scores.eval import score_source
from espalier.config.files import read_yaml
from espalier.config.layers import Overrides, Source, as_arguments
from espalier.config.model import load_config
from espalier.evaluate.score import Score
from espalier.evaluate.statistics import mean_interval
from espalier.evaluate.tables import Table
from espalier.rundir.best_model import find_model
from espalier.rundir.directory import RunDirectory

_log = logging.getLogger(__name__)


class _Entry(Settings):
    model: str | None = None
    """On the hub, or a model's folder, or a run."""
    baseline: str | None = None
    label: str | None = None
    settings: dict[str, Any] = {}  # noqa: RUF012
    """Changes to the config for this one alone."""


def eval_models(
    source: Source,
    overrides: Overrides = (),
    *,
    models: str | os.PathLike[str] | Sequence[str | Mapping[str, Any]],
    held_out_seed: int | None = None,
) -> list[dict[str, Any]]:
    """Score each of `models`, a list or a YAML file of one. A model that fails gets a row with the reason.

    Each row has the `label`, the score's fields, and its `difference` from the first, paired by problem.
    """
    plans = [
        (
            one.label or one.model or one.baseline,
            one.baseline,
            [*as_arguments(overrides), *_changes(one, folder)],
        )
        for one, folder in _entries(models)
    ]
    # All are read first, as a mistake in the last entry should not wait for the others.
    rivals = [load_config(source, changes).model.name for _, _, changes in plans]
    rows, first = [], None
    for label, baseline, changes in plans:
        try:
            score = score_source(source, changes, baseline, held_out_seed, rivals)
        except EspalierError as error:
            score = Score(None, 0, details={"reason": str(error)})
        _log.info("%s: %s", label, score)
        rows.append({"label": label, **score.to_dict(), "difference": first and _difference(score, first)})
        first = first or score
    return rows


def ranking_table(rows: Sequence[Mapping[str, Any]]) -> str:
    def cells(row: Mapping[str, Any]) -> list[str]:
        if row["score"] is None:
            return [row["label"], f"not available: {row['reason']}", "", "", ""]
        form, gap = ".1%" if row["measure"] == "success" else ".4g", row["difference"]

        def between(one: Mapping[str, Any]) -> str:
            return "none" if one["low"] == one["high"] else f"{one['low']:{form}} to {one['high']:{form}}"

        against = f"{gap['mean']:+{form}} ({between(gap)})" if gap else ""
        count = f"{row['n']} ({row['trained_on']} trained on)" if row.get("trained_on") else str(row["n"])
        return [row["label"], f"{row['score']:{form}}", between(row), count, against]

    header = ["Model", "Score", "95% interval", "Problems", "Against the first, paired"]
    return Table("", header, [cells(row) for row in rows]).markdown().strip()


def _entries(models: Any) -> list[tuple[_Entry, Path]]:
    place, folder = "models", Path()
    if isinstance(models, str | os.PathLike):
        path = Path(models).expanduser()
        place, folder, models = str(path), path.parent, read_yaml(path)
        models = models.get("models") if isinstance(models, dict) else models
    if not isinstance(models, list | tuple) or not models:
        raise InputError(
            f"{place} holds no list of models. Write one on each line, as in `- Qwen/Qwen3-0.6B`."
        )
    found = []
    for number, item in enumerate(models, 1):
        try:
            one = parse_settings(_Entry, item if isinstance(item, Mapping) else {"model": item}, "models")
            if bool(one.model) == bool(one.baseline):
                raise InputError("it needs either a model or a baseline.")
        except InputError as error:
            raise InputError(f"{place}, entry {number}: {error}") from None
        found.append((one, folder))
    return found


def _changes(one: _Entry, folder: Path) -> list[str]:
    """An adapter that is named as a model is merged as it loads, so the config's own LoRA does not apply."""
    if one.model is None:
        return as_arguments(one.settings)
    name, path, revision = one.model, folder / Path(one.model).expanduser(), None
    if (run := RunDirectory(path)).exists:
        checkpoint, start = (
            find_model(run)[1] or run.frozen_config()["run"].get("start_from"),
            run.main_model(),
        )
        name, revision = (str(checkpoint), None) if checkpoint else (start["name"], start.get("revision"))
    elif path.is_dir() or name.startswith(".") or ("/" in name and path.parent.is_dir()):
        name = str(path.resolve())
    own = {"model.name": name, "model.revision": revision, "model.lora": None, "run.start_from": None}
    return [*as_arguments(own), *as_arguments(one.settings)]


def _difference(score: Score, first: Score) -> dict[str, Any] | None:
    gaps = [value - first.by_problem[id] for id, value in score.by_problem.items() if id in first.by_problem]
    if not gaps or score.details["measure"] != first.details["measure"]:
        return None
    low, high = mean_interval(gaps)
    return {"mean": sum(gaps) / len(gaps), "low": low, "high": high, "problems": len(gaps)}
