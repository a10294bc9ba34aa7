"""The run directory: the stored format."""

import fcntl
import json
import logging
import math
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import yaml

from espalier.base.errors import InputError, RunStopped
from espalier.base.files import write_text, writing
from espalier.base.logs import read_log
from espalier.config.files import migrated, relocated
from espalier.rollout.roles import TeamSettings
from espalier.rundir.checkpoints import Checkpoints

_log = logging.getLogger(__name__)

FORMAT = 1
SET_ASIDE = "set-aside"
STAGES = "stages"
"""The folder of the stages before the last, and the key of the provenance that names them all."""


class RunDirectory:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._place(Path(path).expanduser())
        self._locked: tuple[int, Path] | None = None
        """The folder's descriptor, and where it lay, while this process trains in it."""
        self._passed_over: set[Path] = set()

    def _place(self, path: Path) -> None:
        self.path = path
        self.config_file = self.path / "config.yaml"
        self.summary_file = self.path / "summary.json"
        self.metrics_file = self.path / "metrics.jsonl"
        self.ledger_file = self.path / "ledger.jsonl"
        self.checkpoints = Checkpoints(self.path / "checkpoints")

    @property
    def exists(self) -> bool:
        return self.summary_file.is_file()

    def earlier_stages(self) -> list["RunDirectory"]:
        """Those that have begun, sorted by name."""
        return [RunDirectory(file.parent) for file in sorted(self.path.glob(f"{STAGES}/*/summary.json"))]

    def trace_file(self, step: int) -> Path:
        return self.path / "traces" / f"step-{step:06d}.parquet"

    def eval_file(self, step: int) -> Path:
        return self.path / "evals" / f"step-{step:06d}.json"

    def summary(self) -> dict[str, Any]:
        if not self.exists and (stages := ", ".join(str(stage.path) for stage in self.earlier_stages())):
            raise InputError(f"{self.path} has not reached its last stage. Name one of: {stages}.")
        if not self.exists:
            raise InputError(f"{self.path} is not a run: it has no summary.json. Name the --out of `train`.")
        try:
            summary: dict[str, Any] = json.loads(self.summary_file.read_text(encoding="utf-8"))
            newer = summary["format"] > FORMAT
        except (KeyError, TypeError, ValueError):
            raise InputError(
                f"{self.summary_file} is damaged. The folders in {self.checkpoints.folder} still load."
            ) from None
        if newer:
            raise InputError(
                f"{self.path} is a run of format {summary['format']}, and this version reads up to "
                f"format {FORMAT}. Upgrade Espalier."
            )
        return summary

    def frozen_config(self) -> dict[str, Any]:
        """As plain values, so that the environment's code need not be at hand."""
        try:
            config = yaml.safe_load(self.config_file.read_text(encoding="utf-8"))
        except (OSError, ValueError, yaml.YAMLError):
            config = None
        if not isinstance(config, dict) or "provenance" not in config:
            raise InputError(
                f"{self.config_file} is missing or damaged. Put back the one that the run wrote."
            )
        config["model"] = {migrated(("model", key))[1]: value for key, value in config["model"].items()}
        return dict(relocated(config, config["provenance"].get("directory"), self.path))

    def main_model(self) -> dict[str, Any]:
        """The `model` section of the policy at the top of its checkpoints, the last trained role's."""
        config = self.frozen_config()
        model, team = config["model"], TeamSettings(**config.get("team", {}))
        names = [None, *(team.roles[name].model for name in team.order if team.roles[name].is_trained)]
        return dict(model) | (
            {} if names[-1] in (None, model["name"]) else {"name": names[-1], "revision": None}
        )

    def write_summary(self, summary: Mapping[str, Any]) -> None:
        write_text(self.summary_file, json.dumps(summary, indent=2) + "\n")

    def score(self, step: int) -> dict[str, Any] | None:
        """The validation score after a step, if there is one."""
        score = self._evaluation(step)
        return None if score.get("score") is None else {k: v for k, v in score.items() if k != "by_problem"}

    def results(self, step: int) -> dict[str, float]:
        """What each validation problem scored after a step."""
        return dict(self._evaluation(step).get("by_problem", {}))

    def _evaluation(self, step: int) -> dict[str, Any]:
        path = self.eval_file(step)
        try:
            return dict(json.loads(path.read_text()))
        except FileNotFoundError:
            return {} if step else self._summarised(step)
        except (TypeError, ValueError):
            if path not in self._passed_over:
                self._passed_over.add(path)
                _log.warning("%s is damaged, so it is passed over.", path)
            return self._summarised(step)

    def _summarised(self, step: int) -> dict[str, Any]:
        """The summary has a copy of the scores that decide which model is handed over."""
        summary = self.summary() if self.exists else {}
        scores = summary.get("eval", {})
        best = dict(scores.get("best") or {})
        copies = {summary.get("step"): scores.get("after"), best.pop("step", None): best}
        return dict({**copies, 0: scores.get("before")}.get(step) or {})

    def metrics(self) -> list[dict[str, Any]]:
        return read_log(self.metrics_file)

    def ledger(self) -> list[dict[str, Any]]:
        """What each step spent, with the steps that a rollback undid."""
        undone = sorted(self.path.glob(f"{SET_ASIDE}/rollback-*/{self.ledger_file.name}"))
        return [row for file in (*undone, self.ledger_file) for row in read_log(file)]

    def ranked_steps(self) -> list[int]:
        """The checkpoints, best on validation first, then the others, newest first."""
        scores = {
            step: (self.score(step) or {"score": -math.inf})["score"] for step in self.checkpoints.steps()
        }
        return sorted(scores, key=lambda step: (scores[step], step), reverse=True)

    @contextmanager
    def locked(self) -> Iterator[None]:
        """The kernel lets go of the lock however the process ends."""
        with writing(self.path):
            self.path.mkdir(parents=True, exist_ok=True)
            file = (self.path / ".lock").open("a")
        with file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise InputError(
                    f"Another process is training in {self.path}. Wait for it, or choose another --out."
                ) from None
            self._locked = (descriptor := os.open(self.path, os.O_RDONLY)), self.path.resolve()
            try:
                yield
            finally:
                self._locked = None
                os.close(descriptor)

    def follow(self) -> None:
        """Finds the locked folder again if it has been renamed, so that its run can still be saved."""
        if self._locked is None:
            return
        descriptor, first = self._locked
        for path in (self.path, first, Path(os.path.realpath(f"/proc/self/fd/{descriptor}"))):
            with suppress(OSError):
                if os.path.samestat(path.stat(), os.fstat(descriptor)):
                    self._place(path)
                    return
        raise RunStopped(f"{first} was deleted or moved away while the run was training in it.")

    def check_in_place(self) -> None:
        """The files of a run's project may have moved with it, so it does not train on."""
        self.follow()
        if self._locked and self.path.resolve() != (first := self._locked[1]):
            raise RunStopped(
                f"{first} was renamed while the run was training in it. "
                f"Go on with --out {self.path} --resume."
            )

    def is_live(self) -> bool:
        try:
            with (self.path / ".lock").open() as file:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except OSError as error:
            return isinstance(error, BlockingIOError)
        return False
