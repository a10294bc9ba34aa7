"""The commands that make and check coding tasks."""

import json
import sys
from typing import Any

from cyclopts import App

import espalier

tasks = App(name="tasks", help="Make, prepare, vet and regrade coding tasks.")


@tasks.command
def starter(*, out: str) -> None:
    """Write out the built-in starter tasks, to read or to copy.

    Args:
        out: Write the tasks to this folder.
    """
    print(espalier.write_starter_tasks(out=out))


@tasks.command
def convert(rows: str, /, *settings: str, out: str, no_vet: bool = False) -> int:
    """Make a coding task of each row of a file, prepare and check them, and index the good ones.

    Args:
        rows: Name a data file whose rows each have a repository, a commit, an instruction and tests.
        settings: Override the sandbox's settings, each as env.sandbox.key=value.
        out: Write the tasks and their index to this folder.
        no_vet: Only write the tasks and the index, without checking them.
    """
    return _report(espalier.convert_tasks(rows, settings, out=out, vet=not no_vet))


@tasks.command
def index(folder: str, /, *settings: str, out: str, no_vet: bool = False) -> int:
    """Check tasks as `tasks vet` does, and write an index of the good ones.

    Args:
        folder: Name a folder of tasks, or an index file.
        settings: Override the sandbox's settings, each as env.sandbox.key=value.
        out: Write the index to this Parquet file.
        no_vet: List every task that can be read, without checking it.
    """
    return _report(espalier.index_tasks(folder, settings, out=out, vet=not no_vet))


@tasks.command
def vet(folder: str, /, *settings: str) -> int:
    """Check that each task's solution scores 1, and that doing nothing scores 0.

    Args:
        folder: Name a task, a folder of tasks, or an index file.
        settings: Override the sandbox's settings, each as env.sandbox.key=value.
    """
    return _report(espalier.index_tasks(folder, settings))


@tasks.command
def prepare(folder: str, /, *settings: str, docker: bool = False, rootfs: str | None = None) -> int:
    """Build the tasks' environments for bubblewrap, by default on top of this machine's own system.

    Args:
        folder: Name a task, a folder of tasks, or an index file.
        settings: Override the sandbox's settings, each as env.sandbox.key=value.
        docker: Build or pull each image with Docker, and unpack it.
        rootfs: Unpack this tar archive as the image, such as one from `docker export`.
    """
    return _report(espalier.prepare_tasks(folder, settings, docker=docker, rootfs=rootfs))


@tasks.command
def regrade(results: str, /, *settings: str) -> None:
    """Run the tasks' present tests again on the work of stored trials, and print each in JSON Lines.

    Args:
        results: Name a run directory, or the folder of eval.results.
        settings: Override the sandbox's settings, each as env.sandbox.key=value.
    """
    rows = espalier.regrade(results, settings)
    for row in rows:
        print(json.dumps(row))
    graded = [row for row in rows if row["reward"] is not None]
    changed = sum(row["reward"] != row["before"] for row in graded)
    print(f"{len(graded)} of {len(rows)} trials were regraded, and {changed} changed.", file=sys.stderr)


@tasks.command
def clean(*settings: str, running: bool = False) -> None:
    """Remove the containers or pods that a killed run left.

    Args:
        settings: Say which engine or cluster to clean, each as env.sandbox.key=value.
        running: Also remove those that are still waiting or running, whichever run they belong to.
    """
    print(f"Removed {espalier.clean_sandboxes(settings, running=running)}.")


def _report(rows: list[dict[str, Any]]) -> int:
    faults = [row for row in rows if row["fault"]]
    for row in faults:
        print(f"{row['task']}: {row['fault']}")
    print(f"{len(rows) - len(faults)} of {len(rows)} tasks are good.")
    return int(bool(faults))
