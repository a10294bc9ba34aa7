"""The files in a run's `suites` folder: a record for each step, suite and seed."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from espalier.base.files import read_record
from espalier.base.keys import identity
from espalier.rundir.directory import RunDirectory

FIELDS = {"suite", "seed", "score", "step", "position", "key"}


def record_file(run: RunDirectory, step: int, plan: Mapping[str, Any]) -> Path:
    return run.path / "suites" / f"{identity(plan['suite'])}-step{step}-seed{plan['seed']}.json"


def trained_records(run: RunDirectory) -> list[dict[str, Any]]:
    """Those of the latest trained step."""
    records = [record for record in _by_age(run) if record["step"]]
    step = max((record["step"] for record in records), default=0)
    return _like_the_newest([record for record in records if record["step"] == step])


def starting_records(run: RunDirectory, trained: Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
    """Those of step 0, if it was scored as the `trained` step was on each of its suites."""
    wanted = {record["suite"]: conditions_of(record) | {"step": 0} for record in trained}
    records = [record for record in _by_age(run) if conditions_of(record) == wanted.get(record["suite"])]
    return _like_the_newest(records) if {record["suite"] for record in records} == wanted.keys() else []


def _by_age(run: RunDirectory) -> list[dict[str, Any]]:
    files = sorted(run.path.glob("suites/*.json"), key=lambda file: file.stat().st_mtime_ns)
    return [record for file in files if (record := read_record(file, FIELDS))]


def _like_the_newest(records: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    """Of a suite's repeats, only those that are like its newest."""
    newest = {record["suite"]: record for record in records}
    alike = [
        record
        for record in records
        if conditions_of(record) == conditions_of(last := newest[record["suite"]])
        and ("conditions" not in record or record["key"] == last["key"])
    ]
    return sorted(alike, key=lambda record: record["position"])


def conditions_of(record: Mapping[str, Any]) -> dict[str, Any]:
    """What two scores must share to be pooled. Older records say less of it."""
    older = {name: record.get(name) for name in ("data", "samples", "temperature")}
    return {**record.get("conditions", older), "step": record["step"]}
