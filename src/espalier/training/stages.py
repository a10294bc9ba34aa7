"""Trains a config's stages in turn, each from the best model of the one before."""

import logging
import time
from contextlib import ExitStack, suppress
from dataclasses import replace
from typing import Any

from espalier.base.errors import InputError
from espalier.rundir.best_model import find_model
from espalier.rundir.directory import STAGES, RunDirectory
from espalier.rundir.provenance import check_same_sources
from espalier.rundir.resuming import Request, finished_config
from espalier.training.loop import Loop, OnStep
from espalier.training.preflight import check_inputs
from espalier.training.run_setup import check_directory
from espalier.training.trainer import Trainer
from espalier.workers.rollouts import workspace

_log = logging.getLogger(__name__)


def train_stages(
    stages: dict[str, Request], directory: RunDirectory, resume: bool, on_step: OnStep | None
) -> dict[str, Any]:
    def train(request: Request, own: RunDirectory, resume: bool) -> dict[str, Any]:
        started = time.monotonic()
        with Trainer(request, out=own.path, resume=resume) as trainer:
            return Loop(trainer, on_step).run(started)

    if len(stages) == 1:
        return train(next(iter(stages.values())), directory, resume)
    *earlier, last = (replace(stage, stages=[*stages]) for stage in stages.values())
    configs = [stage.config for stage in stages.values()]
    with workspace() as events:
        for config in configs:
            check_inputs(config, events)
    if directory.path.exists() and not (resume and directory.exists):
        check_directory(directory, resume)
    start = None
    with ExitStack() as locks:
        for number, (name, stage) in enumerate(zip(stages, earlier, strict=False), 1):
            own, stage = RunDirectory(directory.path / STAGES / name), stage.starting_from(start)
            _log.info("Stage %s, in %s.", name, own.path)
            if resume and (finished := finished_config(own, stage)):
                check_same_sources(own, finished)
            else:
                summary = train(replace(stage, later=configs[number:]), own, resume and own.exists)
                if summary["status"] != "finished":
                    return summary | {"model": summary["model"] and f"{STAGES}/{name}/{summary['model']}"}
            with suppress(InputError):  # held to the end, so that the run is seen to be live between stages
                locks.enter_context(own.locked())
            start = find_model(own)[1] or start
        _log.info("Stage %s, in %s.", [*stages][-1], directory.path)
        return train(last.starting_from(start), directory, resume and directory.exists)
