"""A run as one timeline: its stages end to end, each with the steps that its rollbacks undid."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from espalier.base.errors import InputError
from espalier.base.secrets import scrub
from espalier.rundir.directory import STAGES, RunDirectory
from espalier.view.stage import Rollback, Row, Stage, Trace, traces_of

_UNNAMED = "last"


class ViewedRun:
    """It may be live or killed, so only its overview is kept, and only while its stamp holds."""

    def __init__(self, path: Path, name: str) -> None:
        self.path, self.name = path.resolve(), name
        self._kept: dict[str, Any] = {}

    def stamp(self) -> str | None:
        """It changes whenever the overview would, and is None once the run is deleted."""
        if not is_run(self.path):
            return None
        directories = [RunDirectory(path) for path in (*stage_folders(self.path), self.path)]
        files = [
            path for one in directories for path in (one.summary_file, one.metrics_file, one.config_file)
        ]
        files += [path for one in directories for path in (one.trace_file(0).parent, one.checkpoints.folder)]
        return str([*map(_changed, files), *(one.is_live() for one in directories)])

    def stages(self) -> list[Stage]:
        """Those that have begun, in order."""
        last = Stage(RunDirectory(self.path), self.path)
        found = {path.name: Stage(RunDirectory(path), self.path) for path in stage_folders(self.path)}
        if not found:
            return [last]
        has_begun = _is_run_directory(self.path)
        latest = (
            last if has_begun else max(found.values(), key=lambda one: _changed(one.directory.config_file))
        )
        *earlier, last.name = _planned(latest) or _by_starts(latest, found, has_begun)
        stages = [found[name] for name in earlier if name in found] + [last] * has_begun
        for number, stage in enumerate(stages):
            stage.name = stage.name if stage is last else stage.directory.path.name
            stage.earlier = stages[:number]
        return stages or [last]

    def traces(self, rollback: int = 0) -> dict[int, Trace]:
        """By step: those that count, or those that the rollback with this number, from 1, undid."""
        if not rollback:
            return {step: trace for stage in self.stages() for step, trace in traces_of(stage).items()}
        undone = {one.number: (stage, one) for stage in self.stages() for one in stage.rollbacks}
        return traces_of(*undone[rollback]) if rollback in undone else {}

    def trace(self, step: int, rollback: int = 0) -> Trace:
        if (trace := self.traces(rollback).get(step)) is None:
            raise InputError(f"{self.name} has no trace of step {step}.")
        return trace

    def overview(self) -> dict[str, Any]:
        if (stamp := self.stamp()) is None or stamp != self._kept.get("stamp"):
            self._kept = {"stamp": stamp, **self._overview()}
        return {"name": self.name, **self._kept}

    def _overview(self) -> dict[str, Any]:
        stages = self.stages()
        described = list(map(_described, stages))
        planned, status = _planned(stages[-1]), described[-1]["status"]
        waiting = planned[planned.index(stages[-1].name) + 1 :] if stages[-1].name in planned else []
        if stages[-1].directory.path != self.path:
            is_live = any(stage.directory.is_live() for stage in stages)
            status = "running" if is_live else "stopped" if status == "finished" else status
        return {
            "status": status,
            "reason": (reason := stages[-1].summary.get("reason")) and scrub(str(reason)),
            "stages": described,
            "waiting": waiting,
            "traced": [step for stage in stages for step in traces_of(stage)],
            "warnings": [warning for stage in stages for warning in stage.warnings],
        }


def is_run(folder: Path) -> bool:
    """Until its last stage begins, a run's folder holds only the earlier ones."""
    return _is_run_directory(folder) or (
        bool(stage_folders(folder)) and [path.name for path in folder.glob("[!.]*/")] == [STAGES]
    )


def stage_folders(run: Path) -> list[Path]:
    folders = sorted((run / STAGES).glob("[!.]*/"))
    return [
        path for path in folders if path.resolve().is_relative_to(run.resolve()) and _is_run_directory(path)
    ]


def _is_run_directory(folder: Path) -> bool:
    run = RunDirectory(folder)
    is_starting = run.config_file.is_file() and (folder / ".lock").exists()
    return run.exists or run.metrics_file.is_file() or is_starting


def _changed(path: Path) -> int:
    try:
        return path.stat().st_mtime_ns
    except OSError:
        return 0


def _planned(stage: Stage) -> list[str]:
    return list(stage.settings.get(f"provenance.{STAGES}") or ())


def _start(stage: Stage) -> tuple[str, int] | None:
    """The stage and the step whose checkpoint it began with."""
    found = re.search(
        rf"/{STAGES}/([^/]+)/checkpoints/step-(\d+)$", stage.settings.get("run.start_from") or ""
    )
    return (found[1], int(found[2])) if found else None


def _by_starts(latest: Stage, found: dict[str, Stage], is_last: bool) -> list[str]:
    """The first release stored no names, but each stage began with a checkpoint of the one before."""
    names = [] if is_last else [latest.directory.path.name]
    while (start := _start(latest)) and start[0] in found and start[0] not in names:
        names.insert(0, start[0])
        latest = found[start[0]]
    return [*names, _UNNAMED if names else ""]


def _described(stage: Stage) -> dict[str, Any]:
    settings = stage.settings  # first, so that `scrub` knows the keys that an old run stored
    scores, status, rows = stage.summary.get("eval") or {}, stage.summary.get("status", "running"), stage.rows
    if before := scores.get("before"):
        named = {"": before, **{f"parts/{name}/": own for name, own in before.get("parts", {}).items()}}
        keys = ("score", "low", "high", "loss")
        first = {f"{at}eval/{key}": own[key] for at, own in named.items() for key in keys if key in own}
        rows = [{"step": 0, **first}, *rows]
    rollbacks = [
        {
            "number": one.number,
            "metrics": _columns(one.rows, stage.offset),
            "traced": [*traces_of(stage, one)],
        }
        for one in stage.rollbacks
    ]
    return {
        "name": stage.name,
        "offset": stage.offset,
        "steps": stage.steps,
        "status": status if status != "running" or stage.directory.is_live() else "killed",
        "start": _start(stage),
        "scores": scores,
        "note": stage.summary.get("note"),
        "events": _events(stage.summary.get("events", []), stage.rollbacks),
        "metrics": _columns(rows, stage.offset),
        "rollbacks": rollbacks,
        "settings": settings,
        "checkpoints": stage.directory.checkpoints.steps(),
    }


def _events(stored: Sequence[Row], rollbacks: Sequence[Rollback]) -> list[Row]:
    """Each with the number of the rollback that undid its step, or 0. Its step is that within its stage."""
    events = [event | {"message": scrub(str(event["message"])), "rollback": 0} for event in stored]
    for place, event in enumerate(events):
        rollback = next((one for one in rollbacks if one.rows[-1]["step"] == event["step"]), None)
        if event["kind"] == "rollback" and rollback:
            rollbacks = [one for one in rollbacks if one.number > rollback.number]
            for earlier in events[: place + 1]:
                if not earlier["rollback"] and earlier["step"] >= rollback.rows[0]["step"]:
                    earlier["rollback"] = rollback.number
    return events


def _columns(rows: Sequence[Row], offset: int) -> dict[str, list[Any]]:
    names = dict.fromkeys(
        name for row in rows for name, value in row.items() if isinstance(value, int | float)
    )
    columns = {name: [row.get(name) for row in rows] for name in names}
    return columns | {"step": [offset + row["step"] for row in rows]}
