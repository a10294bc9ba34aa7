"""`measure`: studies of credit on a frozen team, a cell at a time."""

import logging
import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import groupby, product
from pathlib import Path
from typing import Any

from espalier.base.errors import EspalierError, InputError, suggest
from espalier.base.files import writing
from espalier.base.keys import identity
from espalier.base.logs import read_log, write_log
from espalier.commands.scores.suites import suite_problems
from espalier.commands.studies.collecting import Collector, measures_own_rule
from espalier.commands.studies.jobs import as_typed
from espalier.commands.studies.sweep import cell_name
from espalier.config.layers import Overrides, Source, as_arguments
from espalier.config.model import Config
from espalier.evaluate.problems import read_problems
from espalier.learn.critic import Critic
from espalier.rundir.checkpoints import CRITIC
from espalier.rundir.directory import RunDirectory
from espalier.rundir.eval_problems import choose_eval_set
from espalier.rundir.fingerprints import fingerprint, settings_by_content
from espalier.rundir.held_out import ids_of
from espalier.rundir.sources import choose_model, open_source
from espalier.workers.build import open_rollouts
from espalier.workers.rollouts import workspace

_log = logging.getLogger(__name__)

GRIDS = {
    "reliability": ((2, 3, 4, 6, 8), (4,)),
    "noise": ((2, 4, 8), (2, 4, 8)),
    "ablation": ((4,), (4,)),
    "credit": ((4,), (4,)),
    "start": ((0,), (0,)),
}
"""The default numbers of alternatives and of continuations."""


@dataclass(frozen=True)
class _Cell:
    run: RunDirectory | None
    config: Config
    checkpoint: Path | None
    labels: dict[str, Any]
    file: Path
    command: str


def measure(
    study: str,
    source: Source,
    overrides: Overrides = (),
    *,
    out: str | os.PathLike[str] = "measurements",
    dry_run: bool = False,
) -> list[dict[str, str]]:
    """Write each cell of a study into `out`, for `analyse`. Returns its `file`, `command` and `status`.

    Finished cells are skipped, and a failure does not end the others.
    """
    if study not in GRIDS:
        raise InputError(f"There is no study {study}. {suggest(study, GRIDS)}")
    cells = list(_cells(study, source, as_arguments(overrides), Path(out).expanduser()))
    status: dict[Path, str] = {}
    for _, alike in groupby(cells, key=lambda cell: id(cell.config)):
        status |= _status(study, list(alike))
    waiting = [] if dry_run else [cell for cell in cells if status[cell.file] == "planned"]
    for _, alike in groupby(waiting, key=lambda cell: id(cell.config)):
        group = list(alike)
        try:
            for cell in _collect(study, group):
                status[cell.file] = "finished"
        except (EspalierError, MemoryError, RuntimeError) as error:
            if isinstance(error, InputError) and len(group) == len(cells):
                raise
            _log.warning("%s, %s failed: %s", group[0].labels["team"], group[0].labels["model"], error)
            status |= {cell.file: "failed" for cell in group if status[cell.file] == "planned"}
    return [{"file": str(cell.file), "command": cell.command, "status": status[cell.file]} for cell in cells]


def _cells(study: str, source: Source, arguments: list[str], out: Path) -> Iterator[_Cell]:
    base = open_source(source, arguments)[1].measure
    grid = GRIDS[study]
    if study != "start":
        grid = base.alternatives or grid[0], base.continuations or grid[1]
    for team, model in product(base.teams or [None], base.models or [None]):
        own = [f"{key}={value}" for key, value in (("team.name", team), ("model.name", model)) if value]
        run, config = open_source(source, [*arguments, *own])
        _check_team(study, config)
        step, checkpoint = choose_model(run, config)
        names = {"team": team or config.team.name or "-".join(config.team.order) or "agent"}
        names["model"] = f"{run.path.resolve().name} step {step}" if run and checkpoint else config.model.name
        for n, c in product(*grid):
            labels = names | ({"n": n, "c": c} if n else {})
            picked = {"teams": team, "models": model, "alternatives": n, "continuations": c}
            words = [*arguments, *(f"measure.{key}={value}" for key, value in picked.items() if value)]
            named = os.fspath(source) if isinstance(source, str | os.PathLike) else "CONFIG"
            command = as_typed(["measure", study, named, *words, "--out", str(out)])
            yield _Cell(run, config, checkpoint, labels, out / study / f"{cell_name(labels)}.jsonl", command)


def _status(study: str, cells: list[_Cell]) -> dict[Path, str]:
    """Of the cells of one team and model."""
    stored = {cell.file: rows[0]["key"] for cell in cells if (rows := read_log(cell.file))}
    key = _key(study, cells[0].config, cells[0].checkpoint) if stored else None
    if stale := next((file for file, made in stored.items() if made != key), None):
        raise InputError(
            f"{stale} was measured with other settings, weights, code or data. Choose another --out, or "
            "delete it."
        )
    return {cell.file: "skipped" if cell.file in stored else "planned" for cell in cells}


def _key(study: str, config: Config, checkpoint: Path | None) -> str:
    """Of all that decides a cell's rows. Sets that are not at hand were not measured."""
    data = []
    for part in config.parts.values():
        env, suites = part.make_env(), (suite.data for suite in part.eval.suites.values())
        for source in filter(None, (part.eval.data or part.env.data, *suites)):
            with suppress(InputError):
                data.append(ids_of(read_problems(env, source)))
    chosen = config.eval.model_dump(include={"episodes", "fraction"})
    own = config.measure.model_dump(exclude={"teams", "models", "alternatives", "continuations"})
    if study == "credit" and measures_own_rule(config):
        own |= settings_by_content(config, lambda key: key.startswith("credit."))
    return identity([fingerprint(config, checkpoint), data, chosen, own, config.rollout.group_size])


def _check_team(study: str, config: Config) -> None:
    order, role = config.team.order, config.measure.role
    if study != "start" and len(order) < 2:
        raise InputError(
            f"The study {study} needs a team of two or more roles. Set team.name, as in team=a2."
        )
    if role is not None and role not in order[:-1]:
        raise InputError(
            f"measure.role={role} must be a role that another follows. {suggest(role, order[:-1])}"
        )


def _collect(study: str, cells: list[_Cell]) -> Iterator[_Cell]:
    """The cells of one team and model. Yields each once its file is written."""
    config, checkpoint = cells[0].config, cells[0].checkpoint
    with workspace() as events:
        suites = suite_problems(config) if study == "start" else {}
        suites = suites or {"validation": choose_eval_set(cells[0].run, config, events).problems}
        with writing(cells[0].file.parent):
            cells[0].file.parent.mkdir(parents=True, exist_ok=True)
        folder = checkpoint / CRITIC if study == "credit" and checkpoint else None
        critic = Critic(config.critic, config.model, folder) if folder and folder.is_dir() else None
        collector = Collector(config, open_rollouts(config, events, checkpoint), critic)
        problems = [] if study == "start" else collector.screened(suites["validation"])
        made = _key(study, config, checkpoint)
        for cell in cells:
            _log.info("Measuring %s.", cell.file)
            if study == "start":
                most = config.measure.problems
                rows = [
                    row for name, own in suites.items() for row in collector.start_accuracy(name, own[:most])
                ]
            else:
                rows = [
                    b.to_row() for b in collector.buckets(study, problems, cell.labels["n"], cell.labels["c"])
                ]
            if not rows:
                raise EspalierError("No problem earned mixed rewards. Raise measure.screen, or set it to 0.")
            sampler = config.rollout.model_dump(include={"temperature", "top_k", "top_p", "max_tokens"})
            common = {"cell": cell.labels, "settings": sampler, "key": made}
            write_log(cell.file, [row | common for row in rows])
            yield cell
