"""A learner for a user's own decisions. It decides on one copy of the weights while the other learns."""

import atexit
import os
import time
import uuid
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from espalier.base.errors import EspalierError, InputError
from espalier.base.plugins import describe_error
from espalier.config.layers import Overrides, Source, as_arguments
from espalier.online.config import load_online_config
from espalier.online.lessons import Observed
from espalier.online.log import calls, exporting, importing
from espalier.online.log.calls import Contradiction, UnknownDecision
from espalier.online.log.learned import config_for, sections_of
from espalier.online.log.rebuild import checked_renames
from espalier.online.log.replay import feedback_of
from espalier.online.log.rows import LoggedFeedback, LogRow
from espalier.online.rule import choose, within
from espalier.online.state import StateFile
from espalier.online.worker import LessonWorker

Names = str | Sequence[str] | None


@dataclass(frozen=True)
class Choice:
    action: str
    id: str
    probs: dict[str, float]
    """The learner's belief. To explore, it sometimes takes another action than the likeliest."""


class OnlineLearner:
    """Decides now and learns later. All that a call has returned is on disk. Threads may share it.

    A call that edits the log returns once the weights have followed, or at once with `wait=False`.
    """

    def __init__(self, source: Source, overrides: Overrides = (), *, state: str | os.PathLike[str]) -> None:
        """`source` is a config file or its sections, and `state` a SQLite file, which is made if need be."""
        load_online_config(source, overrides)  # a bad config leaves no file behind
        self._source, self._file = (source, overrides), StateFile(state)
        try:
            config, begun = config_for(self._file, source, overrides), self._file.edits()["rebuild"]
            resumes = begun is not None and begun["config"] == sections_of(config)
            before = load_online_config(self._file.learned()["config"], ()) if resumes else config
            self._worker = LessonWorker(self._file, before)
        except BaseException:
            self._file.close()
            raise
        atexit.register(self.close)  # torch aborts a process that ends in the middle of an update
        try:
            self._file.set("edits", rebuild=None)
            if resumes:
                self._worker.rebuild(config, begun["renamed"])
        except BaseException:
            self.close()
            raise

    def decide(
        self,
        context: str | Mapping[str, Any],
        *,
        id: str | None = None,
        allowed: Names = None,
        explore: bool = True,
        person: str | None = None,
    ) -> Choice:
        """One of the `allowed` actions, and without `explore` the likeliest. `person` is for `delete`.

        With an `id` of your own, a call that is repeated returns the first one's action.
        """
        text, id = calls.as_text(context), uuid.uuid4().hex if id is None else calls.checked_id(id)
        with self._worker.lock:
            rule, actions = self._worker.deciding, self._actions
            row = calls.checked_call(id, text, actions, allowed, explore, person)
            if (earlier := self._file.row(id)) is not None:
                if difference := calls.difference(earlier, row, context):
                    raise Contradiction(f"The id {id!r} belongs to {difference}. Use a new id.")
                return Choice(str(earlier.action), id, _shown_probs(earlier))
            step, numbers = self._file.steps() + 1, [*map(actions.index, row.allowed or ())] or None
            try:
                action, probs, behaviour = choose(rule, Observed(text), step, 0, numbers, explore)
            except (EspalierError, KeyboardInterrupt):
                raise
            except BaseException as error:  # a user's rule that exits must not end the app
                raise EspalierError(f"The rule {rule.name} failed: {describe_error(error)}") from error
            row = replace(
                row,
                time=time.time(),
                action=actions[action],
                probability=behaviour[action],
                explored=probs[action] < max(probs[one] for one in numbers or range(len(probs))),
                behaviour=dict(zip(actions, behaviour, strict=True)),
                probs=dict(zip(actions, probs, strict=True)),
                lessons_seen=self._worker.lessons_seen,
                step=step,
                updates=rule.policy.updates,
            )
            self._check_teachable(row, LoggedFeedback())
            self._file.add_decision(row)
        return Choice(actions[action], id, _shown_probs(row))

    def feedback(
        self,
        id: str,
        correct: Names = None,
        *,
        good: bool | None = None,
        reward: float | None = None,
        outcome: str = "",
    ) -> bool:
        """Store what came of a decision, to be learned from soon. False if it is a repeat.

        `correct` is the right action, or several of which one was right. `good` says whether the one
        taken was, and so does a `reward` that comes alone. `outcome` tells the teacher what happened.
        A later call may add to an earlier one, but not contradict it.
        """
        with self._worker.lock:
            row = self._known(id)
            told = calls.checked_feedback(row, self._actions, correct, good, reward, outcome)
            if (whole := calls.joined(row, told, self._actions)) is None:
                return False
            self._check_teachable(row, whole)
            self._file.add_feedback(row.id, replace(whole, time=time.time()))
        self._worker.wake()
        return True

    def correct(
        self,
        id: str,
        correct: Names = None,
        *,
        good: bool | None = None,
        reward: float | None = None,
        outcome: str = "",
        wait: bool = True,
    ) -> bool:
        """Replace all of a decision's feedback, and unlearn what it said. False if nothing changes."""
        with self._worker.lock:
            row = self._known(id)
            told = calls.checked_feedback(
                replace(row, feedback=()), self._actions, correct, good, reward, outcome
            )
            if is_news := not calls.is_known(row, told, self._actions):
                self._check_teachable(row, told)
                self._file.correct(row.id, replace(told, time=time.time()))
        self._worker.follow_edits(wait=wait)
        return is_news

    def delete(self, ids: Names = None, *, person: str | None = None, wait: bool = True) -> int:
        """Erase these records, or a person's, with all that was learned from them. Returns their number."""
        if (ids is None) == (person is None):
            raise InputError("Say what to delete: give either ids or a person.")
        with self._worker.lock:
            if person is not None:
                rows = self._file.rows("person = ?", calls.checked_person(person))
            else:
                rows = [self._known(id) for id in (ids if isinstance(ids, list | tuple | set) else [ids])]
            if found := {row.id for row in rows}:
                self._file.delete(found)
        self._worker.follow_edits(wait=wait)
        return len(found)

    def import_rows(
        self, rows: importing.Rows, *, replace: bool = False, retired: Collection[str] = (), wait: bool = True
    ) -> dict[str, int]:
        """Add a file or a list of labelled examples or logged decisions, and learn from them.

        With `replace`, a row whose id is known corrects that decision's feedback. Rows may name actions that
        were `retired`. Returns how many were `added`, `updated` and `unchanged`.
        """
        table, actions = importing.read_source(rows), self._actions
        known = {row.id: row for row in self._file.rows()}
        plan = importing.planned(table, actions, retired, known, replace, self._check_imported)
        with self._worker.lock:
            if actions != self._actions or not plan.holds_for(self._file):
                raise Contradiction("The log changed while the rows were read. Import them again.")
            plan.write(self._file)
        self._worker.follow_edits(wait=wait)
        return plan.counts()

    def rebuild(
        self,
        source: Source | None = None,
        overrides: Overrides = (),
        *,
        renamed: Mapping[str, str] | None = None,
        retired: Collection[str] = (),
        wait: bool = True,
    ) -> None:
        """Learn the log anew, under another config or under its own as that reads now.

        `renamed` gives actions' new names by their old ones. The old weights decide until it has ended.
        """
        if source is None:
            source, own = self._source
            overrides = [*as_arguments(own), *as_arguments(overrides)] if overrides else own
        config = config_for(self._file, source, overrides)
        names = checked_renames(self._file, config, renamed or {}, retired)
        future = self._worker.rebuild(config, names, lambda: setattr(self, "_source", (source, overrides)))
        if wait:
            future.result()

    def retry(self) -> int:
        """Let the lessons that failed wait again, and return their number."""
        with self._worker.paused():
            return self._file.retry()

    def rows(self, **filters: Any) -> list[dict[str, Any]]:
        """The log, as `read_online_log` gives it, and with the same filters."""
        return exporting.selected(self._file, **filters)

    def history(self, id: str) -> dict[str, Any]:
        """A decision, its feedback, and what became of that."""
        row = self._known(id)
        told = {"feedback": calls.described(row, self._actions), "probs": _shown_probs(row)}
        names = ("id", "action", "context", "time", "updates", "person", "allowed", "probability", "explored")
        last = row.latest or LoggedFeedback()
        return {name: getattr(row, name) for name in names} | told | {"heard": last.time, "fate": last.fate}

    def status(self) -> dict[str, Any]:
        """Counts of decisions, feedback, feedback that is `waiting`, its `fates`, and `updates`.

        During a rebuild it also has `rebuilding`, and after one that failed, `rebuild_error`.
        """
        rebuild = self._worker.status()
        return self._file.counts() | rebuild

    def wait(self, seconds: float | None = None) -> bool:
        """Until all feedback and all edits so far have been learned from. False if the time ran out."""
        return self._worker.wait(seconds)

    def reset(self) -> None:
        """Forget all that was learned, and feedback that is waiting. The records stay."""
        self._worker.reset()

    def close(self) -> None:
        """Feedback that is still waiting is learned from when the file is next opened."""
        atexit.unregister(self.close)
        self._worker.close()
        self._file.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *details: object) -> None:
        self.close()

    @property
    def _actions(self) -> list[str]:
        return list(self._worker.config.task.actions)

    def _known(self, id: object) -> LogRow:
        if (row := self._file.row(calls.checked_id(id))) is None:
            raise UnknownDecision(f"No decision has the id {id!r}. Use one that decide returned.")
        return row

    def _check_imported(self, row: LogRow, told: LoggedFeedback) -> None:
        """No decision has shown that its text fits."""
        with self._worker.lock:
            self._worker.deciding.policy.check_length(row.context)
            self._check_teachable(row, told)

    def _check_teachable(self, row: LogRow, told: LoggedFeedback) -> None:
        """The teacher's prompt is the longer one. Found out later, that would cost the lesson."""
        with self._worker.lock:
            rule, task = self._worker.deciding, self._worker.config.task
            if rule.needs_teacher and (found := feedback_of(row, told, task)):
                rule.policy.prompts.teacher(task.view(row.context, *found))


def _shown_probs(row: LogRow) -> dict[str, float]:
    names = list(row.probs or ())
    allowed = [number for number, name in enumerate(names) if name in (row.allowed or ())]
    return dict(zip(names, within((*(row.probs or {}).values(),), allowed or None), strict=True))
