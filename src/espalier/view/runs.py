"""Finds the runs in folders, and those that appear there later."""

import os
import threading
import time
from collections import Counter
from collections.abc import Collection, Sequence
from pathlib import Path

from espalier.base.errors import InputError
from espalier.view.timeline import ViewedRun, is_run

Source = str | os.PathLike[str]

MAX_RUNS = 200
_DEPTH = 3
_REST = 10
"""After a search of the folders, the next waits so many times as long as it took."""


class Runs:
    """Each source is a run, or a folder of runs. A run keeps its number when others come and go."""

    def __init__(self, sources: Sequence[Source]) -> None:
        self._folders = [Path(source).expanduser().resolve() for source in sources]
        self._runs: dict[Path, ViewedRun] = {}
        self._lock, self._due = threading.Lock(), 0.0
        for source, folder in zip(sources, self._folders, strict=True):
            if not (found := _runs_in(folder, _DEPTH)):
                raise InputError(f"{source} is not a run, and holds none. Name the --out of `train`.")
            self._add(found)
        if not 0 < len(self._runs) <= MAX_RUNS:
            raise InputError(f"That is {len(self._runs)} runs. Name from 1 to {MAX_RUNS}.")

    def __getitem__(self, number: int) -> ViewedRun:
        if not 0 <= number < len(self._runs):
            raise InputError(f"There is no run {number}.")
        return list(self._runs.values())[number]

    def renewed(self) -> list[ViewedRun]:
        with self._lock:
            if (start := time.monotonic()) >= self._due:
                self._add([path for folder in self._folders for path in _runs_in(folder, _DEPTH)])
                self._due = start + _REST * (time.monotonic() - start)
            return list(self._runs.values())

    def _add(self, paths: Sequence[Path]) -> None:
        if new := {path: ViewedRun(path, "") for path in paths if path not in self._runs}:
            runs = self._runs | new
            for run, name in zip(runs.values(), _short_names(runs), strict=True):
                run.name = name
            self._runs = runs


def one_run(source: Source) -> ViewedRun:
    run = Runs([source])[0]
    if run.path != Path(source).expanduser().resolve():
        raise InputError(f"{source} is a folder of runs. Name one of them, such as {run.path}.")
    return run


def _short_names(paths: Collection[Path]) -> list[str]:
    """The end of each path that no other has."""
    endings = [[path.parts[-length:] for length in range(1, len(path.parts) + 1)] for path in paths]
    counts = Counter(ending for own in endings for ending in own)
    return ["/".join(next(ending for ending in own if counts[ending] == 1)) for own in endings]


def _runs_in(folder: Path, depth: int) -> list[Path]:
    try:
        if is_run(folder):
            return [folder]
        inner = sorted(folder.glob("[!.]*/")) if depth else []
    except OSError:  # another user's folder, or one that was deleted just now
        return []
    return [found for path in inner if not path.is_symlink() for found in _runs_in(path, depth - 1)]
