"""`sweep`: a run for each combination of the values in a config's `sweep` section."""

import json
import math
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any

import yaml

from espalier.base.errors import InputError
from espalier.base.keys import identity
from espalier.commands.studies.jobs import as_typed, run_jobs
from espalier.config.checks import check_can_learn
from espalier.config.files import dotted
from espalier.config.layers import Overrides, as_arguments, read_layers
from espalier.config.model import load_config
from espalier.envs.grade import CORES
from espalier.rundir.directory import RunDirectory
from espalier.rundir.provenance import check_same_sources
from espalier.rundir.resuming import Request, finished_config

MAX_CELLS = 1000


@dataclass(frozen=True)
class _Cell:
    directory: RunDirectory
    request: Request
    train: list[str]

    @property
    def is_finished(self) -> bool:
        """A run with other settings, code or data is refused."""
        if config := finished_config(self.directory, self.request):
            check_same_sources(self.directory, config)
        return config is not None

    @property
    def commands(self) -> list[list[str]]:
        return [self.train, *[["suites", str(self.directory.path)]] * bool(self.request.config.eval.suites)]


def sweep(
    source: str | os.PathLike[str],
    overrides: Overrides = (),
    *,
    out: str | os.PathLike[str] = "runs",
    jobs: int = 1,
    dry_run: bool = False,
) -> list[dict[str, str]]:
    """Train each cell in a folder of `out`, and score its suites. Returns its `run`, `command` and `status`.

    Finished cells are skipped, others resumed, and a failure does not end the sweep. A signal does,
    with `RunStopped`, once the runs under way have saved.
    Setting a swept key in `overrides` selects that value.
    """
    if jobs < 1:
        raise InputError(f"--jobs {jobs} would run nothing. Set it to 1 or more.")
    settings = as_arguments(overrides)
    axes = _axes(source, settings)
    keys = {text: text.partition("=")[0] for text in settings if not text.startswith("sweep.")}
    fixed = [text for text, key in keys.items() if not any(_is_same(key, swept) for swept in axes)]
    cells = []
    for values in product(*axes.values()):
        chosen = dict(zip(axes, values, strict=True))
        own = [*fixed, *as_arguments(chosen)]
        check_can_learn(config := load_config(source, own))
        directory = RunDirectory(Path(out) / cell_name(chosen))
        resume = ["--resume"] * directory.path.exists()
        train = ["train", os.fspath(source), *own, "--out", str(directory.path), *resume]
        cells.append(_Cell(directory, Request.of(config, source, own), train))
    if len({cell.directory.path for cell in cells}) < len(cells):
        raise InputError("The sweep section lists a value twice. Remove one.")
    finished = [cell.is_finished for cell in cells]
    threads = {"OMP_NUM_THREADS": str(max(1, CORES // jobs))} if jobs > 1 else {}
    statuses = ["skipped" if is_done else "planned" for is_done in finished]
    if not dry_run:
        live = [cell.directory.is_live() for cell in cells]  # as after a sweep that was killed
        wanted = [[] if live[n] else cell.commands[finished[n] :] for n, cell in enumerate(cells)]
        for n, succeeded in enumerate(run_jobs(wanted, jobs, threads)):
            if live[n]:
                statuses[n] = "running"
            elif not (succeeded and cells[n].directory.summary()["status"] == "finished"):
                statuses[n] = "failed"
            elif not finished[n]:
                statuses[n] = "finished"
    return [
        {
            "run": str(cell.directory.path),
            "command": " && ".join(map(as_typed, cell.commands)),
            "status": status,
        }
        for cell, status in zip(cells, statuses, strict=True)
    ]


def cell_name(values: Mapping[str, Any]) -> str:
    """Such as `c3-seed0`."""
    parts = []
    for key, value in values.items():
        label, text = key.rpartition(".")[2], str(value)
        slug = re.sub(r"[^\w.+-]+", "_", text.rpartition("/")[2]).strip("_.")[:40]
        slug += f"_{identity(text)[:4]}" * ("/" in text or len(text) > 40)
        parts.append(slug if label in ("name", "credit", "team", "model") else f"{label}{slug}")
    return "-".join(parts)


def _axes(source: str | os.PathLike[str], settings: Sequence[str]) -> dict[str, list[Any]]:
    axes: dict[str, list[Any]] = {}
    for key, entry in (item for layer in read_layers(source, settings) for item in layer.items()):
        if key[0] == "sweep" and key[1:]:
            values = entry.value if entry.is_typed else _from_text(entry.value)
            name = dotted(key[1:])
            axes = {name if _is_same(name, other) else other: own for other, own in axes.items()}
            axes[name] = values if isinstance(values, list) else [values] * (values is not None)
    axes = {key: values for key, values in axes.items() if values}
    if not axes:
        raise InputError(
            f"{source} has no sweep section. Add one, or a setting such as 'sweep.run.seed=[0,1,2]'."
        )
    for name, _, value in (text.partition("=") for text in settings):
        axes |= {
            swept: [value] if value[:1] in "[{" else value.split(",")
            for swept in axes
            if _is_same(name, swept)
        }
    if (count := math.prod(map(len, axes.values()))) > MAX_CELLS:
        raise InputError(f"The sweep has {count:,} cells, and the limit is {MAX_CELLS:,}. Split it.")
    return axes


def _is_same(key: str, other: str) -> bool:
    """`credit` is short for `credit.name`."""
    return key.removesuffix(".name") == other.removesuffix(".name")


def _from_text(text: str) -> Any:
    try:
        return yaml.safe_load(
            text if text.lstrip().startswith("[") else f"[{text}]" if text != "null" else text
        )
    except yaml.YAMLError:
        raise InputError(f"{json.dumps(text)} is not a list of values to sweep. Write [a, b].") from None
