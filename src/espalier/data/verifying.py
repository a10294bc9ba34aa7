"""`data verify` and `data overlap`: that prepared files are what they claim, and hold no test problem."""

import logging
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from espalier.base.errors import InputError
from espalier.base.files import PathLike
from espalier.data.manifest import (
    Entry,
    data_folder,
    known_sets,
    recorded_sets,
    select,
    sha256,
)
from espalier.data.problem_text import PROBLEM_COLUMNS, problem_text
from espalier.data.sources import read_rows
from espalier.data.table import Row

_log = logging.getLogger(__name__)


def verify_data(
    names: Sequence[str] = (),
    *,
    folder: PathLike | None = None,
    manifest: PathLike | None = None,
    allow_unpinned: bool = False,
) -> list[str]:
    """Check the named data sets, or all of the `manifest` or the folder's own. Returns their names.

    Raises one `InputError` with every fault.
    """
    target = data_folder(folder)
    entries, named = known_sets(target, manifest)
    chosen, faults, rows = select(entries, [*(names or named or recorded_sets(target))]), [], {}
    for entry in entries.values():
        try:
            rows[entry.name] = read_rows(str(target / entry.path)) if (target / entry.path).exists() else []
        except InputError as error:
            faults += [f"{entry.name}: {error}"] * (entry in chosen)
    for entry in chosen:
        unpinned = [f"{entry.name}: {fault}" for fault in _unpinned(entry)]
        for fault in unpinned if allow_unpinned else ():
            _log.warning("%s", fault)
        faults += [] if allow_unpinned else unpinned
        if entry.name in rows:
            faults += [
                f"{entry.name}: {fault}" for fault in _faults(entry, target / entry.path, rows[entry.name])
            ]
    for train in (entry for entry in entries.values() if entry.use == "train"):
        for test in (e for e in entries.values() if e.use == "test" and (e in chosen or train in chosen)):
            if shared := _shared(rows.get(train.name, []), rows.get(test.name, [])):
                faults.append(
                    f"{train.name}: {len(shared):,} of its problems are in the test set {test.name}, such as "
                    f"{shared[0]['train']}. Use another source, or add {test.name} to its subtract."
                )
    if faults:
        raise InputError("\n  ".join([f"The data in {target} fails verification:", *faults]))
    return [entry.name for entry in chosen]


def find_overlap(train: PathLike, tests: Sequence[PathLike]) -> list[dict[str, Any]]:
    """The problems of a training file that are also in a test file, apart from whitespace."""
    if not tests:
        raise InputError(
            "There is nothing to compare with. Name a training file, then one or more test files."
        )
    training, *others = (_with_problems(os.fspath(source)) for source in (train, *tests))
    return [found for rows in others for found in _shared(training, rows)]


def _with_problems(source: str) -> list[Row]:
    rows = read_rows(source)
    if not any(problem_text(row.values) for row in rows):
        raise InputError(f"{source} holds no problem. Name their column {' or '.join(PROBLEM_COLUMNS)}.")
    return rows


def _unpinned(entry: Entry) -> Iterator[str]:
    fix = f"Run `espalier data prepare {entry.name} --repin`."
    if entry.sha256 is None:
        yield f"its hash is unpinned. {fix}"
    if entry.rows is None:
        yield f"its row count is unpinned. {fix}"
    if not entry.has_fixed_source:
        yield f"its revision is {entry.revision or 'unpinned'}, which can change. {fix}"


def _faults(entry: Entry, path: Path, rows: Sequence[Row]) -> Iterator[str]:
    again = f"Run `espalier data prepare {entry.name}`."
    if not rows:
        yield f"{path} is missing. {again}"
        return
    if entry.sha256 is not None and (found := sha256(path)) != entry.sha256:
        yield f"{path} has the hash {found}, and {entry.sha256} is pinned. {again}"
    if entry.rows not in (None, len(rows)):
        yield f"it has {len(rows)} rows, and the manifest says {entry.rows}. {again}"
    label = "answer" if entry.kind == "math" else "tests"
    if blank := [
        r for r in rows if not problem_text(r.values) or str(r.values.get(label, "")).strip() in ("", "[]")
    ]:
        yield f"{len(blank):,} rows have a blank problem or blank {label}, such as {blank[0].place}. {again}"


def _shared(train: Sequence[Row], test: Sequence[Row]) -> list[dict[str, Any]]:
    places = {problem_text(row.values): row.place for row in test}
    texts = ((row, problem_text(row.values)) for row in train)
    return [
        {"train": r.place, "test": places[text], "problem": text}
        for r, text in texts
        if text and text in places
    ]
