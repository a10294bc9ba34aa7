"""What a run writes as it goes, in an order that a crash at any point leaves consistent."""

import json
import logging
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from espalier.base.errors import InputError
from espalier.base.files import replacing, write_text
from espalier.base.logs import append_log, with_finite_numbers, write_log
from espalier.config.model import Config
from espalier.evaluate.score import KL_TO_TEACHER, Score
from espalier.rundir.best_model import candidates, suspect_steps, why_the_start
from espalier.rundir.checkpoints import Checkpoints
from espalier.rundir.directory import FORMAT, RunDirectory
from espalier.rundir.rewinding import rewind
from espalier.trace.advantage import mean_of
from espalier.training.crediting import Batch
from espalier.training.metrics import budget_row
from espalier.training.trackers import Trackers
from espalier.workers.rollout_worker import RolloutWorker, WriteTrace

_log = logging.getLogger(__name__)

_LASTING = ("stop", "settings")
"""The events that would not happen again when steps are made again."""


class Recorder:
    def __init__(self, directory: RunDirectory, config: Config, step: int, *, resume: bool) -> None:
        """`step` is that of the checkpoint that the run goes on from, or 0."""
        self._directory, self._config, self.step = directory, config, step
        self.rollbacks: list[int] = directory.checkpoints.state(step).get("rollbacks", [])
        """The step that each rollback went to."""
        self.row: Mapping[str, Any] = {}
        """The metrics of `step`. They join the log once it has been validated."""
        self._trackers, self._has_failed = Trackers(config), True
        self.summary: dict[str, Any] = {
            "format": FORMAT,
            "status": "running",
            "reason": None,
            "step": 0,
            "model": None,
            "note": None,
            "eval": {"before": None, "after": None, "best": None, "baselines": {}},
            "events": [],
            "suspect": [],
        }
        if resume:
            stored = directory.summary()
            suspect = suspect_steps(stored, directory.checkpoints.steps())
            self.summary |= {**stored, "status": "running", "reason": None, "suspect": suspect}
        self._logged: Mapping[str, Any] = {}
        """The last row of the log."""

    @property
    def directory(self) -> RunDirectory:
        self._directory.follow()
        return self._directory

    @property
    def checkpoints(self) -> Checkpoints:
        return self.directory.checkpoints

    def begin(self) -> None:
        """Sets aside what came after the checkpoint."""
        state = self.checkpoints.state(self.step)
        saved = state.get("events", [])
        lasting = [one for one in self.summary["events"] if one["kind"] in _LASTING and one not in saved]
        self.summary["events"] = [*saved, *lasting]
        rewind(self.directory, self.step, "resume")
        self._after_rewind()
        self.row = self._logged if self._logged.get("step", 0) == self.step else dict(state["row"])

    def open_trackers(self, stack: ExitStack) -> None:
        stack.callback(
            lambda: self._trackers.close(
                self.summary["status"], self.summary["reason"], has_failed=self._has_failed
            )
        )
        self._trackers.open(self.directory, self._history())

    def roll_back(self, step: int, keep: Sequence[int]) -> None:
        """What came later is set aside, but for the checkpoints that are not in `keep`."""
        self.log()
        self.step, self.row = step, {}
        rewind(self.directory, step, "rollback", keep)
        self._after_rewind()
        self._trackers.close("rolled back", f"The run went back to step {step}.", has_failed=True)
        self._trackers.open(self.directory, self._history())

    def start_trace(self, batch: Batch, step: int, worker: RolloutWorker) -> WriteTrace | None:
        """For `record_step`, if the step's trace is to be stored."""
        if (every := self._config.run.trace_every) <= 0 or step % every:
            return None
        advantages = {decision.id: mean_of(value) for decision, value in batch.advantages.items()}
        return worker.start_trace(batch.trees, step, advantages)

    def record_step(self, batch: Batch, row: Mapping[str, Any], write_trace: WriteTrace | None) -> bool:
        """Returns whether a checkpoint is due. The step before has been judged by now, and is settled."""
        self.log()
        if self.step in self.checkpoints.steps():
            self._prune()
        settings, step = self._config.run, row["step"]
        self.step, self.summary["step"], self.row = step, step, row
        append_log(self.directory.ledger_file, [budget_row(self._config, step, batch.trees)])
        if write_trace is not None:
            path = self.directory.trace_file(step)
            path.parent.mkdir(exist_ok=True)
            with replacing(path) as temporary:
                write_trace(temporary)
        is_round = settings.save_every > 0 and step % settings.save_every == 0
        return is_round or step in (settings.steps, *settings.keep_steps)

    def log(self) -> None:
        """Writes `row`, if it is news. One that was logged before its validation is replaced."""
        if not (row := self.row) or row is self._logged:
            return
        if row["step"] == self._logged.get("step"):
            write_log(self.directory.metrics_file, [*self.directory.metrics()[:-1], row])
            self._trackers.log(
                {name: row[name] for name in row.keys() - self._logged} | {"step": row["step"]}
            )
        else:
            append_log(self.directory.metrics_file, [row])
            self._trackers.log(row)
        self._logged = row

    def score_start(self, evaluate: Callable[..., Score]) -> None:
        """The baselines and the untrained model, so that no model worse than its start is handed over."""
        if self.step or self.directory.eval_file(0).exists():
            return
        for player in dict.fromkeys(
            p for part in self._config.parts.values() for p in part.env_class.baselines
        ):
            try:
                score = evaluate(player=player)
            except InputError:
                reason = "the environment has no such player for these settings"
                score = Score(None, 0, details={"reason": reason})
            is_known = any(one.score is not None for one in (score, *score.parts.values()))
            self.summary["eval"]["baselines"][player] = score.to_dict() if is_known else None
            _log.info("Baseline %s: %s", player, score)
        self._write_summary()
        _log.info("Before training: %s", evaluate())
        self._write_summary()

    def record_score(self, score: Score) -> dict[str, Any]:
        """Stores each problem's result, for paired comparisons. Returns the columns for the metrics."""
        path = self.directory.eval_file(self.step)
        path.parent.mkdir(exist_ok=True)
        write_text(path, json.dumps({**score.to_dict(), "by_problem": score.by_problem}))
        if not self.step:  # the log has no row for it
            self._trackers.log({"step": 0, **_columns(score)})
        return _columns(score)

    def note(self, step: int, kind: str, message: str) -> None:
        if self.add_event(step, kind, message):
            _log.warning("Step %d: %s", step, message)

    def add_event(self, step: int, kind: str, message: str) -> bool:
        """Returns whether it is news, which it may not be when a step is judged again."""
        event = {"step": step, "kind": kind, "message": message}
        if is_news := kind == "rollback" or event not in self.summary["events"]:
            self.summary["events"].append(event)
        return is_news

    def suspect(self, since: int) -> None:
        """Marks the weights from that step on, so that they are not offered as the run's model."""
        steps = {*self.checkpoints.steps(), self.summary["step"]}
        self.summary["suspect"] = sorted({*self.summary["suspect"], *(s for s in steps if s >= since)})
        self._write_summary()

    def save(self, write: Callable[[Path], None], state: Mapping[str, Any]) -> Path | None:
        """Returns the checkpoint of `step`, if it is new."""
        if not self.step or self.step in self.checkpoints.steps():
            return None
        row, events = with_finite_numbers(self.row), self.summary["events"]
        self.checkpoints.save(self.step, write, dict(state, rollbacks=self.rollbacks, row=row, events=events))
        return self.checkpoints.path(self.step)

    def end(self, status: str, reason: str | None, *, has_failed: bool) -> None:
        self.summary |= {"status": status, "reason": reason}
        self._has_failed = has_failed
        self._prune()

    def _prune(self) -> None:
        """The best trained checkpoint stays even if the start is better."""
        self._write_summary()
        best = [*candidates(self.directory, self.summary)[:1], *self.directory.ranked_steps()[:1]]
        self.checkpoints.prune([*best, *self._config.run.keep_steps])

    def _write_summary(self) -> None:
        directory, summary, scores = self.directory, self.summary, self.summary["eval"]
        chosen = next(iter(candidates(directory, summary)), 0)
        is_start = not chosen and bool(directory.checkpoints.steps())
        summary["model"] = f"checkpoints/step-{chosen}" if chosen else None
        summary["note"] = why_the_start(directory) if is_start else None
        best = directory.score(chosen) if chosen or is_start else None
        scores["best"] = best and {**best, "step": chosen}
        scores["before"] = directory.score(0)
        scores["after"] = directory.score(summary["step"]) if summary["step"] else None
        directory.write_summary(summary)

    def _history(self) -> list[dict[str, Any]]:
        start = self.directory.score(0)
        return [
            *([{"step": 0, **_columns(Score.from_dict(start))}] if start else []),
            *self.directory.metrics(),
        ]

    def _after_rewind(self) -> None:
        step, self._logged = self.step, next(reversed(self.directory.metrics()), {})
        self.summary |= {"step": step, "suspect": [one for one in self.summary["suspect"] if one <= step]}
        self._write_summary()


def _columns(score: Score) -> dict[str, Any]:
    taught = {f"eval/{KL_TO_TEACHER}": kl["mean"]} if (kl := score.details.get(KL_TO_TEACHER)) else {}
    values, names = score.to_dict(), ("score", "n", "low", "high", "loss")
    parts = {f"parts/{name}/{k}": v for name, own in score.parts.items() for k, v in _columns(own).items()}
    return {f"eval/{name}": values[name] for name in names if name in values} | taught | parts
