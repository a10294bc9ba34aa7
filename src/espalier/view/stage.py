"""One run directory as the viewer reads it. It may be half written, and a link may not lead out of it."""

import json
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from espalier.base.errors import InputError
from espalier.config.files import leaves
from espalier.rundir.directory import SET_ASIDE, RunDirectory

Row = dict[str, Any]
_OF_REWARDS = ("reward", "group_std")


@dataclass(frozen=True)
class Rollback:
    """The steps that one rollback undid."""

    number: int
    """From 1, counted through all the stages."""
    rows: Sequence[Row]
    directory: RunDirectory | None
    """Where their traces lie. The first release deleted them."""


@dataclass
class Stage:
    """A run without stages has one, with no name. Each file is read once, so a request makes its own."""

    directory: RunDirectory
    root: Path
    name: str = ""
    earlier: Sequence["Stage"] = ()
    warnings: list[str] = field(default_factory=list)

    def holds(self, path: Path) -> bool:
        return path.exists() and path.resolve().is_relative_to(self.root)

    @cached_property
    def summary(self) -> dict[str, Any]:
        return self._read(self.directory.summary_file, self.directory.summary)

    @cached_property
    def settings(self) -> dict[str, Any]:
        """By dotted key, and without secrets."""
        return dict(leaves(self._read(self.directory.config_file, self.directory.frozen_config)))

    @cached_property
    def rows(self) -> list[Row]:
        return self._rows(self.directory.metrics_file)

    @property
    def steps(self) -> int:
        return int(self.rows[-1]["step"]) if self.rows else 0

    @property
    def offset(self) -> int:
        """The steps of the stages before it."""
        return sum(stage.steps for stage in self.earlier)

    @cached_property
    def rollbacks(self) -> list[Rollback]:
        """Oldest first. Those of the first release share one file, in which their events tell them apart."""
        folders = self.directory.path.glob(f"{SET_ASIDE}/rollback-*")
        aside = map(RunDirectory, sorted(folders, key=lambda path: (len(path.name), path.name)))
        found = [(rows, one) for one in aside if (rows := self._rows(one.metrics_file))]
        rows = self._rows(self.directory.path / "rolled_back.jsonl")
        ends = [event["step"] for event in self.summary.get("events", []) if event["kind"] == "rollback"]
        older: list[list[Row]] = []
        for row in rows[: max(0, len(rows) - sum(len(own) for own, _ in found))]:
            last = older[-1][-1]["step"] if older else None
            if last != row["step"] - 1 or last in ends[len(older) - 1 : len(older)]:
                older.append([])
            older[-1].append(row)
        first = 1 + sum(len(stage.rollbacks) for stage in self.earlier)
        return [Rollback(n, *one) for n, one in enumerate([*((own, None) for own in older), *found], first)]

    def _rows(self, path: Path) -> list[Row]:
        """The lines that can be read. Where no episode has a reward, as in SFT, the mean of 0 is left out."""
        rows = []
        for line in path.read_bytes().splitlines() if self.holds(path) else ():
            try:
                row = json.loads(line)
            except ValueError:
                continue
            if isinstance(row, dict) and isinstance(row.get("step"), int):
                rows.append(row)
        if all("episodes" in row and not any(name.startswith("reward/") for name in row) for row in rows):
            return [{k: v for k, v in row.items() if v or k not in _OF_REWARDS} for row in rows]
        return rows

    def _read(self, path: Path, read: Callable[[], dict[str, Any]]) -> dict[str, Any]:
        try:
            return read() if self.holds(path) else {}
        except InputError as error:
            self.warnings.append(str(error))
            return {}


@dataclass(frozen=True)
class Trace:
    stage: Stage
    step: int
    """Within its stage."""
    rollback: Rollback | None
    path: Path

    @property
    def row(self) -> Row:
        return next((row for row in (self.rollback or self.stage).rows if row["step"] == self.step), {})


def traces_of(stage: Stage, rollback: Rollback | None = None) -> dict[int, Trace]:
    """By their steps on the run's timeline, in order."""
    if (directory := (rollback or stage).directory) is None:
        return {}
    if not stage.holds(folder := directory.trace_file(0).parent):
        return {}
    paths = (path for path in folder.glob("step-*.parquet") if not path.is_symlink() or stage.holds(path))
    names = {int(name[1]): path for path in paths if (name := re.fullmatch(r"step-(\d+)", path.stem))}
    return {stage.offset + step: Trace(stage, step, rollback, names[step]) for step in sorted(names)}
