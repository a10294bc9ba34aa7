"""The one training loop."""

import logging
import time
from collections.abc import Callable
from typing import Any

from espalier.base.errors import NonFiniteError, RunStopped
from espalier.rundir.rewinding import last_good_step
from espalier.training.endings import end, ending_on_error
from espalier.training.guards import Violation
from espalier.training.monitor import Monitor
from espalier.training.status import StatusLine
from espalier.training.trainer import Trainer

_log = logging.getLogger(__name__)

OnStep = Callable[[dict[str, Any]], object]


class Loop:
    """A step is learned, saved if that is due, and only then judged, by validation and the guards.

    A resumed run judges its step again, so an ending between the two loses nothing.
    """

    def __init__(self, trainer: Trainer, on_step: OnStep | None) -> None:
        assert trainer.recorder is not None
        self._trainer, self._recorder, self._on_step = trainer, trainer.recorder, on_step
        self._config = trainer.config

    def run(self, started: float) -> dict[str, Any]:
        """However it ends, the last whole step is saved, and then the summary says how."""
        with ending_on_error(self._recorder, self._trainer.save, self._trainer.interrupts):
            end(self._recorder, self._trainer.save, self._train(started))
        return self._recorder.summary

    def _train(self, started: float) -> str | None:
        """Returns the reason if it stops early."""
        trainer, settings = self._trainer, self._config.run
        self._monitor = Monitor(self._config, self._recorder.directory, before=trainer.step)
        if trainer.step and (violation := self._judge(is_new=False)):
            self._react(violation)
        self._status = StatusLine(self._config, started)
        while trainer.step < settings.steps:
            if violation := self._step() or self._judge(is_new=True):
                self._react(violation)
                continue
            self._stop_for(self._monitor.filter_fault())
            self._recorder.directory.check_in_place()
            limit = settings.time_limit
            if limit and time.monotonic() - started > limit and trainer.step < settings.steps:
                trainer.save()
                if trainer.problems.validation and not self._is_validation_due():
                    # It stays out of the metrics, which are then those of an unbroken run.
                    self._recorder.record_score(score := trainer.evaluate(trainer.problems.validation))
                    _log.info("Validation after step %d: %s", trainer.step, score)
                return f"run.time_limit={limit:g} was reached. Go on with --resume."
        trainer.interrupts.check()  # or a further stage would start
        return None

    def _step(self) -> Violation | None:
        """Returns a violation if a number was not finite, and that calls for more than a warning."""
        trainer, guards, step = self._trainer, self._config.guards, self._trainer.step + 1
        try:
            trees = trainer.rollout()
            advantages = trainer.advantages(trees)  # the filter, then credit
            if (every := self._config.diagnostics.information_every) and step % every == 0:
                advantages.metrics |= trainer.information(trees, self._monitor.latest)
        except NonFiniteError as error:
            trainer.distrust_weights()
            return self._non_finite(error, step - 1)
        self._stop_for(self._monitor.episode_fault(step, trees, advantages.metrics))
        trainer.rate_scale = guards.rate_factor ** len(self._recorder.rollbacks)
        try:
            row = trainer.update(advantages)
        except NonFiniteError as error:
            message = f"{error} Lower optim.lr, and check the loss and the size of the rewards."
            if guards.non_finite != "warn":
                return Violation("non_finite", guards.non_finite, step, message)
            self._recorder.note(step, "non_finite", f"{message} The update is skipped.")
            row = trainer.skip(advantages)
        self._status.show(row, trees)
        return None

    def _is_validation_due(self) -> bool:
        every, step = self._config.eval.every, self._trainer.step
        return step == self._config.run.steps or (every > 0 and step % every == 0)

    def _judge(self, is_new: bool) -> Violation | None:
        """Returns a guard's violation if it calls for more than a warning."""
        trainer, recorder = self._trainer, self._recorder
        if trainer.problems.validation and self._is_validation_due() and "eval/score" not in recorder.row:
            try:
                _log.info("Validation after step %d: %s", trainer.step, trainer.evaluate())
            except NonFiniteError as error:
                return self._non_finite(error, trainer.step)
        recorder.log()
        if is_new and self._on_step is not None:
            with trainer.interrupts.allowed():
                self._on_step(dict(recorder.row))
        violations = self._monitor.see(recorder.row)
        for violation in violations:
            if violation.action == "warn":
                recorder.note(trainer.step, violation.guard, f"Guard {violation.guard}: {violation.message}")
        if serious := [violation for violation in violations if violation.action != "warn"]:
            return min(serious, key=lambda violation: (violation.action != "stop", violation.since))
        if recorder.row.get("eval/score") == self._monitor.best_score:
            trainer.save()
        return None

    def _non_finite(self, error: NonFiniteError, since: int) -> Violation:
        """The weights themselves are broken, so there is no update to skip."""
        action = "rollback" if self._config.guards.non_finite == "rollback" else "stop"
        return Violation("non_finite", action, since, f"{error} Lower optim.lr.")

    def _react(self, violation: Violation) -> None:
        guards, recorder, rollbacks = self._config.guards, self._recorder, self._recorder.rollbacks
        recorder.log()
        recorder.suspect(violation.since)
        message = f"Guard {violation.guard}: {violation.message}"
        if violation.action == "stop" or len(rollbacks) >= guards.max_rollbacks:
            spent = f" Rollbacks so far: {len(rollbacks)}." if rollbacks else ""
            self._stop_for(
                f"{message}{spent} To go on regardless, resume with guards.{violation.guard}=warn."
            )
        rollbacks.append(good := last_good_step(recorder.directory, violation.since, rollbacks))
        scale = guards.rate_factor ** len(rollbacks)
        message += f" Going back to step {good}, at {scale:.3g} times the rate."
        recorder.note(recorder.step, "rollback", message)
        self._trainer.distrust_weights()
        recorder.roll_back(good, self._config.run.keep_steps)
        self._trainer.load(recorder.checkpoints.path(good) if good else None)
        self._monitor = Monitor(self._config, recorder.directory)

    def _stop_for(self, fault: str | None) -> None:
        if fault:
            self._recorder.add_event(self._recorder.step, "stop", fault)
            raise RunStopped(fault)
