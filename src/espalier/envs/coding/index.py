"""The tasks that `env.data` names: a folder of them, an index, or the starter pack."""

import logging
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from espalier.base.errors import InputError
from espalier.data import read_rows
from espalier.envs.coding.starter import starter_folder
from espalier.envs.coding.task import Task, read_task

_log = logging.getLogger(__name__)

STARTER = "pack:starter"


def read_tasks(source: str) -> list[Task]:
    """A broken task is named and left out. Several sources are joined by commas."""
    tasks, faults = [], []
    for folder, row in _entries(source):
        try:
            tasks.append(read_task(folder, row))
        except InputError as error:
            faults.append(f"{folder.name}: {error}")
    if not tasks:
        first = f"The first fault is in {faults[0]}" if faults else "A task is a folder with a task.toml."
        raise InputError(f"{source} holds no task that can be used. {first}")
    for fault in faults:
        _log.warning("Left out the task %s", fault)
    name, count = Counter(task.name for task in tasks).most_common(1)[0]
    if count > 1:
        raise InputError(f"{source} holds {count} tasks named {name}. Rename or remove all but one.")
    return tasks


def task_folders(source: str) -> list[Path]:
    return [folder for folder, _ in _entries(source)]


def _entries(source: str) -> Iterator[tuple[Path, Mapping[str, Any] | None]]:
    for part in [source] if Path(source).exists() else source.split(","):
        yield from _entries_of_one(part)


def _entries_of_one(source: str) -> Iterator[tuple[Path, Mapping[str, Any] | None]]:
    if source.startswith("pack:") and source != STARTER:
        raise InputError(
            f"There is no {source}. The one pack of tasks is {STARTER}; name others by their folder."
        )
    path = starter_folder() if source == STARTER else Path(source).expanduser()
    if not path.exists():
        raise InputError(f"There is no folder or index of tasks {path.absolute()}. Check the path.")
    if path.is_dir():
        yield from ((folder, None) for folder in _task_folders(path))
        return
    for row in read_rows(str(path)):
        info = row.values.get("extra_info")
        if not (isinstance(info, dict) and isinstance(info.get("harbor_task_path"), str)):
            raise InputError(
                f"{row.place} has no extra_info.harbor_task_path. Make an index with `espalier tasks index`, "
                "or tasks from rows with `espalier tasks convert`."
            )
        folder = path.parent / info["harbor_task_path"]
        beside = path.parent / folder.name  # the index and its tasks may have moved together
        yield beside if beside.is_dir() and not folder.is_dir() else folder, row.values


def _task_folders(folder: Path, depth: int = 0) -> Iterator[Path]:
    if any((folder / name).exists() for name in ("task.toml", "instruction.md", "tests/test.sh")):
        yield folder
    elif depth < 3:
        for child in sorted(folder.iterdir()):
            if child.is_dir() and not child.name.startswith((".", "__")):
                yield from _task_folders(child, depth + 1)
