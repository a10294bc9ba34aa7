"""Finding the model of a run, however the run ended."""

import logging
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from espalier.base.errors import InputError
from espalier.rundir.directory import RunDirectory

_log = logging.getLogger(__name__)

_NONE_WHOLE = "The run has no whole checkpoint, so its model is the one that it started from."


def describe_ending(directory: RunDirectory) -> str:
    summary = directory.summary()
    if summary["status"] != "running":
        reason = f": {summary['reason']}" if summary["reason"] else "."
        return f"The run {summary['status']} at step {summary['step']}{reason}"
    step = max((row["step"] for row in directory.metrics()), default=0)
    if directory.is_live():
        return f"The run is still going, at step {step}."
    return f"The run was killed after step {step}, with no chance to say why. Go on with --resume."


def find_model(directory: RunDirectory) -> tuple[int, Path | None]:
    """The step and folder of the best whole checkpoint, or 0 and None for the starting model."""
    with holding_model(directory) as found:
        return found


@contextmanager
def holding_model(directory: RunDirectory) -> Iterator[tuple[int, Path | None]]:
    """What `find_model` gives, which a live run leaves in place meanwhile."""
    checkpoints, damaged = directory.checkpoints, set[int]()
    if (summary := directory.summary())["status"] != "finished":
        _log.warning("%s", describe_ending(directory))
    while steps := [step for step in candidates(directory, summary) if step not in damaged]:
        with checkpoints.held(step := steps[0]):
            if not checkpoints.path(step).exists():
                continue  # pruned just now, so there is a newer one
            if checkpoints.first_whole([step], for_resume=False):
                yield step, checkpoints.path(step)
                return
        damaged.add(step)
    _log.warning("%s: %s", directory.path, _NONE_WHOLE if damaged else why_the_start(directory))
    yield 0, None


@contextmanager
def holding_step(directory: RunDirectory, step: int, key: str) -> Iterator[tuple[int, Path | None]]:
    """Like `holding_model`, for the step that the user chose with `key`."""
    checkpoints = directory.checkpoints
    with checkpoints.held(step):
        steps = checkpoints.steps()
        if step and not checkpoints.first_whole({step} & set(steps), for_resume=False):
            raise InputError(
                f"{key}{step}: {directory.path} has no whole checkpoint of that step. Choose from: "
                f"{', '.join(str(one) for one in (0, *steps) if one != step)}. A run keeps further "
                "checkpoints only if run.keep_steps lists them."
            )
        if step in suspect_steps(directory.summary(), steps):
            _log.warning("A guard found the weights of step %d unsound.", step)
        yield step, checkpoints.path(step) if step else None


def candidates(directory: RunDirectory, summary: Mapping[str, Any]) -> list[int]:
    """The checkpoints that a run may hand over, best first. With none, it hands over its start.

    Validation rules out those below the start, and overrules a guard about those above it.
    """
    steps, start = directory.ranked_steps(), directory.score(0)
    scores = {step: score["score"] for step in steps if (score := directory.score(step))}
    gains = {step: score - start["score"] for step, score in scores.items()} if start else {}
    suspects = [step for step in suspect_steps(summary, steps) if gains.get(step, 0) <= 0]
    steps = [step for step in steps if step not in suspects and gains.get(step, 0) >= 0]
    has_only_fallen = min(gains.values(), default=0) < 0 and not gains.keys() & steps
    return [] if has_only_fallen else steps


def why_the_start(directory: RunDirectory) -> str:
    """For a run without candidates."""
    if not (steps := directory.ranked_steps()):
        return _NONE_WHOLE
    start, best = directory.score(0), directory.score(steps[0])
    why = "a guard found the trained weights unsound"
    if start and best and best["score"] < start["score"]:
        what, sign = (
            ("the held-out loss rose", -1) if start.get("measure") == "loss" else ("validation fell", 1)
        )
        why = (
            f"{what} from {sign * start['score']:.3g} to {sign * best['score']:.3g} at best (step {steps[0]})"
        )
    return f"Training did not help: {why}. The run's model is the one that it started from."


def suspect_steps(summary: Mapping[str, Any], steps: Sequence[int]) -> list[int]:
    """Those that a guard found unsound.

    The first release kept no list. After a guard's stop it named the last good step, or else the last.
    """
    if "suspect" in summary or not re.match("Guard (?!non_finite)", summary.get("reason") or ""):
        return list(summary.get("suspect", ()))
    named = int((summary["model"] or "-0").rpartition("-")[2])
    return [step for step in steps if step > named or named == summary["step"]]
