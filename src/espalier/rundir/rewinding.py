"""Taking a run's directory back to a step, for a resume or a rollback. What came later is set aside."""

import re
from collections.abc import Collection, Sequence
from itertools import count
from pathlib import Path
from typing import Literal

from espalier.base.errors import InputError
from espalier.base.logs import append_log, read_log, write_log
from espalier.rundir.best_model import candidates
from espalier.rundir.directory import SET_ASIDE, RunDirectory


def step_to_resume(directory: RunDirectory) -> int:
    """The newest whole checkpoint, or 0. It refuses a run that has lost more than a crash would cost."""
    checkpoints, summary = directory.checkpoints, directory.summary()
    steps = checkpoints.steps()
    if steps and checkpoints.lacks_only_optimizer(steps[-1]):
        raise _refusal(directory, f"the optimiser's files of {checkpoints.path(steps[-1])} are missing")
    if (step := checkpoints.first_whole(reversed(steps), for_resume=True)) is None:
        if steps or summary["status"] == "finished" or (summary["status"] != "running" and summary["model"]):
            raise _refusal(directory, f"it made {summary['step']} steps, and no checkpoint of them is whole")
        return 0
    logged = {row["step"] for row in directory.metrics()}
    logged |= {step} if checkpoints.state(step).get("row") else set()
    if missing := sorted(set(range(1, step + 1)) - logged):
        lack = f"{len(missing)} of {step} steps, from step {missing[0]}"
        raise _refusal(directory, f"{directory.metrics_file.name}, which its guards replay, lacks {lack}")
    return step


def last_good_step(directory: RunDirectory, since: int, rollbacks: Sequence[int]) -> int:
    """Of the checkpoints from before the trouble began at `since`, the best on validation or else the newest.

    0 is the starting model. `rollbacks` are the steps that the run has already gone back to.
    """
    steps = [step for step in directory.ranked_steps() if step < since]
    if (before := directory.score(0)) and before["low"] is not None:
        worse = {step for step in steps if (directory.score(step) or before)["score"] < before["low"]}
        steps = [step for step in steps if step < min(worse, default=since) or directory.score(step)]
        steps = [step for step in steps if step not in worse]
    if len(rollbacks) > 1 and rollbacks[-1] == rollbacks[-2]:  # that one has failed twice
        steps = [step for step in steps if step != rollbacks[-1]]
    return directory.checkpoints.first_whole(steps, for_resume=True) or 0


def new_run_advice(directory: RunDirectory) -> str:
    best = directory.checkpoints.first_whole(candidates(directory, directory.summary()), for_resume=False)
    start = f" and run.start_from={directory.checkpoints.path(best)}" if best else ""
    return f"start a new run with another --out{start}"


def _refusal(directory: RunDirectory, why: str) -> InputError:
    return InputError(
        f"{directory.path} cannot be resumed: {why}. Put back what is lost, or {new_run_advice(directory)}."
    )


def rewind(
    directory: RunDirectory, step: int, cause: Literal["resume", "rollback"], keep: Collection[int] = ()
) -> None:
    """Checkpoints go first, so that none is ever ahead of the log. A rollback deletes those not in `keep`."""
    folders = (directory.path / SET_ASIDE / f"{cause}-{number}" for number in count(1))
    aside = next(folder for folder in folders if not folder.exists())

    def place(path: Path) -> Path:
        (new := aside / path.relative_to(directory.path)).parent.mkdir(parents=True, exist_ok=True)
        return new

    checkpoints, rows = directory.checkpoints, directory.metrics()
    for later in (later for later in reversed(checkpoints.steps()) if later > step):
        if cause == "rollback" and later not in keep:
            checkpoints.remove([later])
        else:
            checkpoints.path(later).rename(place(checkpoints.path(later)))
    if cause == "rollback":
        append_log(directory.path / "rolled_back.jsonl", [row for row in rows if row["step"] > step])
    for log in (directory.metrics_file, directory.ledger_file):
        logged = read_log(log)
        if undone := [row for row in logged if row["step"] > step]:
            write_log(place(log), undone)
            write_log(log, [row for row in logged if row["step"] <= step])
    for path in (*directory.trace_file(0).parent.glob("*"), *directory.eval_file(0).parent.glob("*")):
        if (name := re.fullmatch(r"step-(\d+)\.(parquet|json)", path.name)) and int(name[1]) > step:
            path.rename(place(path))
    is_scored = any(row["step"] == step and "eval/score" in row for row in rows)
    if step and not is_scored and (score := directory.eval_file(step)).exists():
        score.rename(place(score))  # made only because the run stopped there
