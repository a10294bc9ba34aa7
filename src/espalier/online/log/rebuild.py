"""Learns a whole log anew beside the learner that answers, and takes its place in one transaction."""

import math
import os
from collections.abc import Callable, Collection, Mapping
from contextlib import AbstractContextManager, closing, nullcontext
from dataclasses import replace
from typing import Any

from espalier.base.errors import EspalierError, InputError, suggest
from espalier.base.progress import progress
from espalier.config.layers import Overrides, Source
from espalier.online.config import OnlineConfig
from espalier.online.log.learned import config_for, description_of, learned_values
from espalier.online.log.replay import Decided, Taught, decide, replay
from espalier.online.log.rows import FAILED, LogRow
from espalier.online.state import StateFile

_FEW = 2
"""So many decisions are caught up with while new ones wait."""


def rebuild_online(
    source: Source,
    overrides: Overrides = (),
    *,
    state: str | os.PathLike[str],
    renamed: Mapping[str, str] | None = None,
    retired: Collection[str] = (),
) -> dict[str, Any]:
    """Learn a state's log anew under this config, and return its status. No learner may have it open."""
    with closing(StateFile(state, must_exist=True)) as file:
        config = config_for(file, source, overrides)
        names = checked_renames(file, config, renamed or {}, retired)
        Rebuild(config, names, is_strict=True).run(file)
        if not file.erase():
            raise EspalierError(f"Deleted records stay in {state} while another program reads it. End that.")
        return file.counts()


def checked_renames(
    file: StateFile, config: OnlineConfig, renamed: Mapping[str, str], retired: Collection[str]
) -> dict[str, str]:
    """An action that goes as another comes may be either, and a wrong guess would lose its lessons."""
    old, new = file.identity().get("task.actions", []), list(config.task.actions)
    retired = [retired] if isinstance(retired, str) else retired
    logged = {*old}.union(*(row.named_actions() for row in (file.rows() if renamed or retired else ())))
    for name in (*renamed, *retired):
        if name not in logged:
            raise InputError(f"{name!r} is no action of {file.path}. {suggest(name, logged)}")
    if kept := [name for name in retired if name in new]:
        raise InputError(f"{kept[0]!r} is to be retired, and is still in task.actions. Remove it there.")
    for name, other in renamed.items():
        if other not in new:
            raise InputError(f"{other!r}, the new name of {name!r}, is not in task.actions. Put it there.")
        if other in logged - {*renamed} or [*renamed.values()].count(other) > 1:
            raise InputError(
                f"{other!r} is taken, and two actions cannot be merged. Retire {name!r} instead."
            )
    gone = [name for name in old if name not in (*new, *renamed, *retired)]
    come = [name for name in new if name not in (*old, *renamed.values())]
    if gone and come:
        raise InputError(
            f"{gone[0]!r} has left task.actions, and {come[0]!r} is new. Say whether it was renamed or "
            f"retired, as in --renamed {gone[0]}={come[0]} or --retired {gone[0]}."
        )
    return dict(renamed)


class Rebuild:
    """If it `is_strict`, it fails where the old learner did not, so that a bad config replaces nothing."""

    def __init__(
        self, config: OnlineConfig, renamed: Mapping[str, str], twin: Any = None, *, is_strict: bool
    ) -> None:
        """`twin` lends its frozen weights. Nothing that it has learned is used."""
        self.config, self._renamed, self.is_strict = config, renamed, is_strict
        self.deciding = config.rule.started(config.load_policy(twin))
        self.learning = config.rule.started(config.load_policy(self.deciding.policy))
        self.done = self.total = self.lesson = 0

    def run(
        self,
        file: StateFile,
        lock: AbstractContextManager[Any] | None = None,
        must_stop: Callable[[], bool] = lambda: False,
        take_over: Callable[["Rebuild"], None] = lambda rebuild: None,
    ) -> bool:
        """False if it was stopped, and nothing has changed. No call adds to the log while `lock` is held."""
        lock = lock or nullcontext()
        self.deciding, self.learning = (
            self.config.rule.started(r.policy) for r in (self.deciding, self.learning)
        )
        with lock:
            edits, self.lesson, last = file.edits()["made"], file.last("feedback"), file.last("decisions")
        old = {row.id: self._as_of_start(row) for row in file.rows("number <= ?", last)}
        self.done, self.total = 0, sum(1 + sum(p.fate != "reset" for p in r.feedback) for r in old.values())
        rows, fates = [], {}
        with progress("Rebuilding", self.total, "decisions and lessons") as advance:
            for event in replay([*old.values()], self.learning, deciding=self.deciding):
                if must_stop():
                    return False
                self._check(event, old[event.row.id])
                if isinstance(event, Decided):
                    rows.append(event.row)
                else:
                    fates[event.lesson] = event.fate
                self.done += 1
                advance()
        behind = math.inf
        while _FEW < (count := file.last("decisions") - last) < behind and not must_stop():
            last, behind = self._catch_up(file, rows, last), count
        with lock:
            if must_stop():
                return False
            self._catch_up(file, rows, last)
            with file.writing():
                file.rebuilt(edits, rows, self._renamed)
                learned = learned_values(self.learning, self.lesson)
                file.settle(fates, learned | description_of(self.config, self.learning.policy))
                if self.is_strict:
                    file.set("edits", rebuild=None)
            take_over(self)
        return True

    def _as_of_start(self, row: LogRow) -> LogRow:
        """Later feedback waits, and is learned from as usual."""
        parts = tuple(part for part in row.feedback if part.lesson <= self.lesson)
        return replace(row, feedback=parts).renamed(self._renamed)

    def _catch_up(self, file: StateFile, rows: list[LogRow], after: int) -> int:
        """The old learner made these decisions meanwhile. They now count as made after the rebuild."""
        last, step = file.last("decisions"), max((row.step for row in rows), default=0)
        for row in file.rows("number > ? AND number <= ?", after, last):
            seen, step = max(row.lessons_seen, self.lesson), step + bool(row.step)
            new = replace(row.renamed(self._renamed), lessons_seen=seen, step=row.step and step)
            self._check(event := decide(self.deciding, new), row)
            rows.append(event.row)
        return last

    def _check(self, event: Decided | Taught, old: LogRow) -> None:
        if isinstance(event, Decided):
            worked = old.probs is not None
        else:
            worked = any(
                p.lesson == event.lesson and p.fate not in (*FAILED, None, "retired") for p in old.feedback
            )
        if self.is_strict and event.error and worked:
            raise InputError(
                f"The rebuild failed on decision {old.id!r}, so the learner stays as it was: {event.error}"
            )
