"""Finding the model of a run, however the run ended."""

import logging
from pathlib import Path

from espalier.run.directory import RunDirectory

_log = logging.getLogger(__name__)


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
    summary, steps = directory.summary(), directory.ranked_steps()
    if summary["status"] != "finished":
        _log.warning("%s", describe_ending(directory))
    if summary["status"] != "running":  # a killed run's summary may be one checkpoint behind
        steps.sort(key=lambda step: f"checkpoints/step-{step}" != summary["model"])
    step = directory.checkpoints.first_whole(steps, for_resume=False)
    if step is None:
        _log.warning("%s has no whole checkpoint, so this is the model that it started from.", directory.path)
        return 0, None
    return step, directory.checkpoints.path(step)
