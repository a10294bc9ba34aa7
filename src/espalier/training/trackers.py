"""Copies of the metrics for TensorBoard and Weights & Biases. A tracker's failure never stops a run."""

import logging
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from espalier.base.errors import import_extra
from espalier.base.keys import identity
from espalier.config.model import Config
from espalier.rundir.directory import SET_ASIDE, RunDirectory

_log = logging.getLogger(__name__)

Row = Mapping[str, Any]


class _TensorBoard:
    def __init__(self, directory: RunDirectory, config: Config, history: Sequence[Row]) -> None:
        from torch.utils.tensorboard import SummaryWriter

        first_new = history[-1]["step"] + 1 if history else 0
        self._writer = SummaryWriter(str(directory.path / "tensorboard"), purge_step=first_new)

    def log(self, row: Row) -> None:
        for name, value in _numbers(row).items():
            self._writer.add_scalar(name, value, row["step"])

    def close(self, ending: Row, has_failed: bool) -> None:
        self._writer.close()


class _WandB:
    """It cannot forget a step. So once steps are set aside, a new run of the group takes those that stand."""

    def __init__(self, directory: RunDirectory, config: Config, history: Sequence[Row]) -> None:
        folder = directory.path.resolve()
        group = identity([str(folder), (folder / ".lock").stat().st_mtime_ns])
        rewinds = len([*folder.glob(f"{SET_ASIDE}/*/{directory.metrics_file.name}")])
        self._run = import_extra("wandb", "wandb").init(
            project=config.run.wandb_project or os.environ.get("WANDB_PROJECT", "espalier"),
            mode=config.run.wandb_mode,
            name=folder.name,
            group=os.environ.get("WANDB_RUN_GROUP", f"{folder.name}-{group[:6]}"),
            id=f"{group}-{rewinds}" if rewinds else group,
            resume="allow",
            dir=str(folder),
            config=config.to_dict(),
        )
        self._run.define_metric("*", step_metric="step")
        for row in () if self._run.resumed else history:
            self.log(row)

    def log(self, row: Row) -> None:
        self._run.log(_numbers(row))

    def close(self, ending: Row, has_failed: bool) -> None:
        self._run.summary.update(dict(ending))
        self._run.finish(exit_code=int(has_failed))


_KINDS: dict[str, type[_TensorBoard | _WandB]] = {"tensorboard": _TensorBoard, "wandb": _WandB}


def check_installed(names: Sequence[str]) -> None:
    for name in names:
        import_extra(name, name)


class Trackers:
    def __init__(self, config: Config) -> None:
        self._config = config
        self._open: dict[str, _TensorBoard | _WandB] = {}

    def open(self, directory: RunDirectory, history: Sequence[Row]) -> None:
        """`history` has the rows that stand. Whatever a tracker holds of later steps no longer counts."""
        for name in self._config.run.trackers:
            if (tracker := _attempt(name, _KINDS[name], directory, self._config, history)) is not _FAILED:
                self._open[name] = tracker

    def log(self, row: Row) -> None:
        self._open = {n: t for n, t in self._open.items() if _attempt(n, t.log, row) is not _FAILED}

    def close(self, status: str, reason: str | None, *, has_failed: bool) -> None:
        closing, self._open = self._open, {}
        for name, tracker in closing.items():
            _attempt(name, tracker.close, {"status": status, "reason": reason}, has_failed)


def _numbers(row: Row) -> dict[str, float]:
    return {name: value for name, value in row.items() if isinstance(value, int | float)}


_FAILED = object()


def _attempt(name: str, function: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return function(*arguments)
    except Exception as error:
        _log.warning(
            "The run goes on without %s, which failed: %s. metrics.jsonl has every row.", name, error
        )
        return _FAILED
