"""`tasks`: converts, prepares, vets and regrades coding tasks. None of it needs a model."""

import asyncio
import logging
import os
import shutil
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any, TypeVar

from espalier.base.errors import InputError
from espalier.base.files import writing
from espalier.base.progress import progress
from espalier.base.threads import in_thread
from espalier.commands.envs.explore import find_env
from espalier.config.layers import Overrides
from espalier.data.columnar import write_parquet
from espalier.data.sources import read_as_written
from espalier.envs.coding.converting import convert_row
from espalier.envs.coding.env import Coding, check_sandbox
from espalier.envs.coding.images import is_unbuilt
from espalier.envs.coding.index import read_tasks
from espalier.envs.coding.preparing import prepare_from_archive, prepare_from_docker, prepare_on_host
from espalier.envs.coding.settings import CodingSettings
from espalier.envs.coding.soundness import remember_as_sound
from espalier.envs.coding.starter import starter_folder
from espalier.envs.coding.task import Task, read_task
from espalier.envs.coding.trial import by_replay, run_trial
from espalier.envs.grade import CORES
from espalier.envs.harnessed import Verdict
from espalier.envs.protocol import Problem
from espalier.rollout.event_loop import EventLoop
from espalier.rundir.attempts import Attempts
from espalier.sandbox.backend import SandboxError
from espalier.sandbox.client import BACKENDS
from espalier.trace.store import read_trees

_log = logging.getLogger(__name__)

T = TypeVar("T")
Place = str | os.PathLike[str]
Rows = list[dict[str, Any]]


def write_starter_tasks(*, out: Place) -> Path:
    """Write the starter tasks into a new folder."""
    target = Path(out).expanduser()
    with writing(target):
        return Path(shutil.copytree(starter_folder(), target, dirs_exist_ok=not any(target.glob("*"))))


def convert_tasks(rows: Place, overrides: Overrides = (), *, out: Place, vet: bool = True) -> Rows:
    """Make a task in `out` of each row, prepare and vet them, and list the good ones in its index.parquet.

    Returns each task's name and fault, which is None for a good one.
    """
    target, report, tasks = Path(out).expanduser(), [], dict[Path, Task]()
    settings = _settings(overrides) if vet else None
    with writing(target):
        for row, values in read_as_written(os.fspath(rows)):
            try:
                folder = convert_row(values, Path(rows).parent, target)
                if folder in tasks:
                    raise InputError(f"an earlier row is also named {folder.name}. Rename one.")
                tasks[folder] = read_task(folder)
            except InputError as error:
                report.append({"task": row.place, "fault": str(error)})
    if not tasks:
        raise InputError(f"No row makes a task. {report[0]['task']}: {report[0]['fault']}")
    for found in (made := _index([*tasks.values()], settings, target / "index.parquet", prepare=True)):
        if found["fault"]:
            found["fault"] += f" After correcting its row, delete {target / found['task']} and convert again."
    return report + made


def index_tasks(
    tasks: Place, overrides: Overrides = (), *, out: Place | None = None, vet: bool = True
) -> Rows:
    """Vet tasks: the solution must score 1, and doing nothing 0. With `out`, list the good ones in an index.

    Returns each task's name and fault, which is None for a good one.
    """
    if out is not None and Path(out).suffix != ".parquet":
        raise InputError("--out must name a Parquet file, as in --out index.parquet.")
    settings = _settings(overrides) if vet else None
    return _index(read_tasks(os.fspath(tasks)), settings, None if out is None else Path(out), prepare=False)


def prepare_tasks(
    tasks: Place, overrides: Overrides = (), *, docker: bool = False, rootfs: Place | None = None
) -> Rows:
    """Build each task's environment for bubblewrap: on this machine's system, with Docker, or from `rootfs`.

    Returns each task's name and fault. One that is built already is left as it is.
    """
    settings, found = _settings(overrides), read_tasks(os.fspath(tasks))
    if rootfs is not None and (docker or not Path(rootfs).is_file()):
        raise InputError("--rootfs must name a tar archive of a system, and cannot go with --docker.")
    if settings.sandbox.backend != "bubblewrap":
        raise InputError("Only bubblewrap needs tasks to be prepared. Remove env.sandbox.backend.")
    if docker:
        BACKENDS["docker"].check(settings.sandbox)
    faults = _each("Preparing", found, lambda task: _prepare(task, settings, docker, rootfs), at_once=1)
    return [{"task": task.name, "fault": fault} for task, fault in zip(found, faults, strict=True)]


def regrade(results: Place, overrides: Overrides = ()) -> Rows:
    """Run the tasks' present tests on the work stored in a run or a results folder, which is not changed.

    Returns each trial's task and name, its `before` and `reward`, and the fault if it has no new reward.
    """
    folder = Path(results).expanduser()
    if not (folder / "config.yaml").is_file():
        raise InputError(f"{folder} holds no config.yaml. Name a run, or the folder of eval.results.")
    sandbox, stored = _settings(overrides, str(folder)).sandbox, list(_stored_trials(folder))
    if not stored:
        raise InputError(f"{folder} holds no trial of a coding task. Name one that does.")

    async def again(trial: tuple[str, float | None, Any]) -> dict[str, Any]:
        name, before, notes = trial
        try:
            if "work" not in notes:
                raise InputError("Its work was not stored, as it failed or was too large.")
            verdict = await run_trial(read_task(Path(notes["folder"])), sandbox, by_replay(notes))
        except InputError as error:
            verdict = Verdict("env_setup_failed", error=str(error))
        return {
            "task": notes["task"],
            "trial": name,
            "before": before,
            "reward": verdict.reward,
            "fault": verdict.error,
        }

    return _each("Regrading", stored, again)


def clean_sandboxes(overrides: Overrides = (), *, running: bool = False) -> int:
    """Remove the containers or pods that a killed run left, and count them. With `running`, live ones too."""
    sandbox = _settings(overrides).sandbox
    return BACKENDS[sandbox.backend].clean(sandbox, running)


def _settings(overrides: Overrides, source: str = "coding") -> CodingSettings:
    _, _, settings = find_env(source, overrides)
    if not isinstance(settings, CodingSettings):
        raise InputError(f"{source} is not about coding tasks. Name one with env.name=coding.")
    check_sandbox(settings.sandbox)
    return settings


def _index(
    tasks: Sequence[Task], settings: CodingSettings | None, out: Path | None, *, prepare: bool
) -> Rows:
    """Without settings, every task counts as good."""

    async def examine(task: Task) -> str | None:
        if settings is None:
            return None
        return (await _prepare(task, settings) if prepare else None) or await _vet(task, settings)

    faults = _each("Vetting", tasks, examine)
    if out is not None and None in faults:
        write_parquet(out, [task.row for task, fault in zip(tasks, faults, strict=True) if fault is None])
    return [{"task": task.name, "fault": fault} for task, fault in zip(tasks, faults, strict=True)]


async def _prepare(
    task: Task, settings: CodingSettings, docker: bool = False, rootfs: Place | None = None
) -> str | None:
    try:
        if not is_unbuilt(task, settings.sandbox):
            return None
        if rootfs is not None:
            with Path(rootfs).open("rb") as archive:
                await in_thread(prepare_from_archive, task, archive)
        elif docker:
            await prepare_from_docker(task, settings.sandbox)
        else:
            await prepare_on_host(task, settings.sandbox)
    except SandboxError as error:
        return f"It could not be prepared. {error}"
    return None


async def _vet(task: Task, settings: CodingSettings) -> str | None:
    checks = {"nothing": ("Doing nothing", 0), "solution": ("The solution", 1)}
    for player, (label, wanted) in checks.items():
        if player == "solution" and not task.has_solution:
            _log.warning("%s has no solution, so it may be impossible.", task.name)
            continue
        verdict = await Coding(settings).trial(Problem(task, task.fingerprint), player)
        if verdict.reward is None:
            return verdict.error
        if verdict.reward != wanted:
            said = verdict.notes["agent_output" if verdict.notes["agent_status"] else "tests_output"]
            return f"{label} scores {verdict.reward:g}, not {wanted}. {' '.join(said.split())[-300:]}"
    if task.has_solution:
        remember_as_sound(task, settings)
    return None


def _stored_trials(folder: Path) -> Iterator[tuple[str, float | None, Any]]:
    for record in Attempts(folder).records():
        if "task" in record["notes"]:
            yield f"trial_{record['trial']}", record["reward"], record["notes"]
    for file in sorted(folder.glob("traces/*.parquet")):
        for episode in (episode for tree in read_trees(file) for episode in tree.episodes):
            if "task" in episode.last.notes:
                yield f"{file.stem}/{episode.last.line}", episode.reward, episode.last.notes


def _each(label: str, items: Sequence[Any], work: Callable[[Any], Awaitable[T]], at_once: int = 0) -> list[T]:
    async def all_of_them(advance: Callable[[], None]) -> list[T]:
        slots = asyncio.Semaphore(at_once or min(16, 2 * CORES))

        async def one(item: Any) -> T:
            async with slots:
                result = await work(item)
            advance()
            return result

        return await asyncio.gather(*map(one, items))

    with closing(EventLoop()) as events, progress(label, len(items), "tasks") as advance:
        return events.run(all_of_them(advance))
