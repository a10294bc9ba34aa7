"""The one training loop, and what happens when a step goes wrong."""

import gc
import logging
import math
import time
from collections import deque
from collections.abc import Mapping
from statistics import fmean
from typing import Any

from safetensors import SafetensorError

from espalier.base.errors import EspalierError, NonFiniteError, RunStopped
from espalier.base.plugins import describe_error
from espalier.base.progress import duration
from espalier.evaluate.problems import Problems
from espalier.rollout.batch import failures
from espalier.rollout.calls import EventLoop
from espalier.run.config.model import Config
from espalier.run.guards import Trip, Watch
from espalier.run.interrupts import Interrupts
from espalier.run.journal import Journal
from espalier.run.trackers import Trackers
from espalier.run.trainer import Batch, Trainer

_log = logging.getLogger(__name__)


class Loop:
    def __init__(self, trainer: Trainer, journal: Journal, events: EventLoop, step: int) -> None:
        """`trainer` holds the weights of `step`."""
        self._config: Config = trainer.config
        self._problems: Problems = trainer.problems
        self._trainer, self._journal, self._events = trainer, journal, events
        self._interrupts = Interrupts()
        self._seconds: deque[float] = deque(maxlen=20)
        self._errors_seen: deque[str] = deque(maxlen=100)
        state = journal.checkpoints.state(step) if step else {}
        self._rollbacks: list[int] = state.get("rollbacks", [])
        """The step that each rollback went to."""
        journal.summary["events"] = state.get("events", [])
        self._step, self._is_whole = step, True
        self._watch, self._best_score, self._empty_steps = Watch(self._config.guards), -math.inf, 0
        self._go_back_to(step)

    def run(self, started: float) -> None:
        """However it ends, the summary says how, and the last whole step is saved."""
        config, summary = self._config, self._journal.summary
        self._trackers = Trackers(
            config.run.trackers, self._journal.directory.path, config.to_dict(), self._step
        )
        with self._interrupts.caught():
            try:
                self._train(started)
            except KeyboardInterrupt as interrupt:
                self._end("stopped", f"Interrupted by {str(interrupt) or 'SIGINT'}. Go on with --resume.")
                raise RunStopped(summary["reason"]) from None
            except (OSError, SafetensorError) as error:
                self._is_whole = False  # another save would only fail too
                self._end(
                    "failed",
                    f"A file could not be used: {error}. If the disk is full, make room and --resume.",
                )
                raise EspalierError(summary["reason"]) from error
            except Exception as error:
                reason = str(error) if isinstance(error, EspalierError) else describe_error(error)
                self._end("stopped" if isinstance(error, RunStopped) else "failed", reason)
                raise
            finally:
                self._trackers.close()

    def _train(self, started: float) -> None:
        run = self._config.run
        self._score_start()
        while self._step < run.steps:
            self._interrupts.check()
            trip = self._take_step(self._step + 1)
            if trip is not None:
                self._react(trip)
            elif run.time_limit and time.monotonic() - started > run.time_limit and self._step < run.steps:
                self._score_early_end()
                return self._end(
                    "stopped", f"run.time_limit={run.time_limit:g} was reached. Go on with --resume."
                )
        return self._end("finished", None)

    def _take_step(self, step: int) -> Trip | None:
        """Returns a guard's trip if it calls for more than a warning."""
        config, trainer, start = self._config, self._trainer, time.perf_counter()
        try:
            batch = trainer.play(step)
        except NonFiniteError as error:
            self._is_whole = False
            action = (
                "rollback" if config.guards.non_finite == "rollback" else "stop"
            )  # there is nothing to skip
            return Trip(
                "non_finite", action, step - 1, f"{error} Lower optim.lr, or set model.precision=fp32."
            )
        self._check_failures(batch)
        row = {"step": step, **batch.metrics, **trainer.measure_information(batch, self._latest)}
        with self._interrupts.held():
            self._is_whole = False
            try:
                row |= trainer.learn(batch, config.guards.rate_factor ** len(self._rollbacks))
                row["seconds"] = time.perf_counter() - start
                row |= self._validate(step)
            except NonFiniteError as error:
                message = f"{error} Lower optim.lr, and check the loss and the size of the rewards."
                if config.guards.non_finite != "warn":
                    return Trip("non_finite", config.guards.non_finite, step, message)
                self._journal.note(step, "non_finite", f"{message} The update is skipped.")
                row["seconds"] = time.perf_counter() - start
            return self._finish_step(batch, row)

    def _finish_step(self, batch: Batch, row: dict[str, Any]) -> Trip | None:
        run, step, best = self._config.run, batch.step, self._best_score
        self._journal.record_step(
            batch, row, with_trace=bool(run.trace_every) and step % run.trace_every == 0
        )
        self._step, self._is_whole = step, True
        trips = self._observe(row)
        self._trackers.log(row)
        self._report(row)
        for trip in trips:
            if trip.action == "warn":
                self._journal.note(step, trip.guard, trip.message)
        if serious := [trip for trip in trips if trip.action != "warn"]:
            return min(serious, key=lambda trip: (trip.action != "stop", trip.since))
        is_best = row.get("eval/score") is not None and row["eval/score"] >= best
        if is_best or (run.save_every and step % run.save_every == 0):
            self._save()
        if self._empty_steps >= self._config.filter.patience:
            raise RunStopped(
                f"filter.name={self._config.filter.name} kept no group for {self._empty_steps} steps in a "
                "row, as the returns within groups are equal. Use problems that the model sometimes solves, "
                "or raise rollout.group_size."
            )
        return None

    def _observe(self, row: Mapping[str, Any]) -> list[Trip]:
        """All that the loop knows of earlier steps comes through here, so the log can restore it."""
        self._latest |= row
        self._empty_steps = self._empty_steps + 1 if row.get("groups/kept") == 0 else 0
        if row["step"] and row.get("eval/score") is not None:
            self._best_score = max(self._best_score, row["eval/score"])
        return self._watch.see(row)

    def _go_back_to(self, step: int, keep_as: str | None = None) -> None:
        self._journal.directory.rewind(step, keep_as=keep_as)
        self._step = self._journal.summary["step"] = step
        self._is_whole = True
        """Whether the weights in memory are those of `_step`."""
        self._watch, self._best_score, self._empty_steps = Watch(self._config.guards), -math.inf, 0
        self._latest: dict[str, Any] = {}
        if step:
            state = self._journal.checkpoints.state(step)
            self._trainer.policy.version = state["version"]
            self._trainer.learner.max_tokens = min(
                self._trainer.learner.max_tokens, state["micro_batch_tokens"]
            )
        if before := self._journal.directory.score(0):
            self._observe({"step": 0, "eval/score": before["score"]})
        for row in self._journal.directory.metrics():
            self._observe(row)
        self._journal.write_summary()

    def _react(self, trip: Trip) -> None:
        guards, journal = self._config.guards, self._journal
        good = self._last_good_step(trip)
        message = f"Guard {trip.guard}: {trip.message}"
        if trip.action == "stop" or len(self._rollbacks) >= guards.max_rollbacks:
            journal.good_step = good
            spent = f" It had been rolled back {len(self._rollbacks)} times." if self._rollbacks else ""
            raise RunStopped(f"{message}{spent}")
        self._rollbacks = [*self._rollbacks, good]
        scale = guards.rate_factor ** len(self._rollbacks)
        journal.note(
            self._step, "rollback", f"{message} Going back to step {good}, at {scale:.3g} times the rate."
        )
        self._is_whole = False
        plan = self._trainer.plan
        del self._trainer  # two sets of weights may not fit
        gc.collect()
        checkpoint = journal.checkpoints.path(good) if good else None
        self._trainer = Trainer(self._config, self._problems, self._events, checkpoint, plan)
        self._go_back_to(good, keep_as="rolled_back.jsonl")

    def _last_good_step(self, trip: Trip) -> int:
        """The best on validation, else the newest from before the trouble. 0 is the starting model."""
        journal = self._journal
        steps = [step for step in journal.directory.ranked_steps() if step < trip.since]
        if self._rollbacks and trip.since <= self._rollbacks[-1] + 1:  # it was bad from its first step on
            steps = [step for step in steps if step < self._rollbacks[-1]]
        before = journal.directory.score(0)
        if before:
            steps = [
                s
                for s in steps
                if (journal.directory.score(s) or before)["score"] >= (before["low"] or -math.inf)
            ]
        return journal.checkpoints.first_whole(steps, for_resume=True) or 0

    def _check_failures(self, batch: Batch) -> None:
        errors = failures(batch.trees)
        if errors.total() > self._config.guards.max_failed * batch.metrics["episodes"]:
            raise RunStopped(
                f"{errors.total()} of {batch.metrics['episodes']} episodes of step {batch.step} failed. "
                f"The commonest cause: {errors.most_common(1)[0][0]}"
            )
        for error, count in errors.most_common(3):
            if error not in self._errors_seen:
                self._errors_seen.append(error)
                _log.warning("Step %d: %d unscored: %s", batch.step, count, error)

    def _score_start(self) -> None:
        problems, journal = self._problems.validation, self._journal
        if not problems or journal.directory.eval_file(0).exists():
            return
        for player in self._config.env_class.baselines:
            score = self._trainer.players.evaluate(problems, player)
            journal.summary["eval"]["baselines"][player] = None if score.score is None else score.to_dict()
            _log.info("Baseline %s: %s", player, score)
        journal.write_summary()
        score = self._trainer.players.evaluate(problems)
        _log.info("Before training: %s", score)
        self._observe({"step": 0, **journal.record_score(0, score)})
        journal.write_summary()

    def _validate(self, step: int, *, always: bool = False) -> dict[str, Any]:
        every = self._config.eval.every
        if not self._problems.validation or not (
            always or step == self._config.run.steps or (every and step % every == 0)
        ):
            return {}
        score = self._trainer.players.evaluate(self._problems.validation, step=step)
        _log.info("Validation after step %d: %s", step, score)
        return self._journal.record_score(step, score)

    def _score_early_end(self) -> None:
        """It stays out of the metrics, which must equal those of a run that was never stopped."""
        self._save()
        if "eval/score" not in self._journal.directory.metrics()[-1]:
            self._validate(self._step, always=True)

    def _report(self, row: Mapping[str, Any]) -> None:
        self._seconds.append(row["seconds"])
        steps = self._config.run.steps
        shown = [
            f"{name} {row[name]:.3f}"
            for name in ("reward", "success", "entropy")
            if row.get(name) is not None
        ]
        if not self._config.loss.uses_advantages and "loss" in row:
            shown = [f"loss {row['loss']:.3f}"]
        left = duration(fmean(self._seconds) * (steps - row["step"]))
        _log.info(
            "Step %d/%d: %s, %.1f s, %s left", row["step"], steps, ", ".join(shown), row["seconds"], left
        )

    def _save(self) -> None:
        state = {
            "version": self._trainer.policy.version,
            "micro_batch_tokens": self._trainer.learner.max_tokens,
            "rollbacks": self._rollbacks,
        }
        self._journal.save(self._step, self._trainer.save, state)

    def _end(self, status: str, reason: str | None) -> None:
        summary = self._journal.summary
        with self._interrupts.held():
            if self._is_whole and (status == "finished" or self._step):
                self._is_whole = False
                self._save()
            summary["status"], summary["reason"] = status, reason
            try:
                self._journal.write_summary()
            except OSError as error:
                _log.warning("%s could not be written: %s", self._journal.directory.summary_file, error)
