"""A learner's state: the log of its decisions and feedback, and what it has learned from that.

A lesson's fate and the weights after it are written in one transaction, so each counts exactly once.
An edit of the log is counted in `edits`, and no lesson is learned until a rebuild has caught up with it.
"""

from bisect import bisect_right
from collections.abc import Iterable, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any

from espalier.base.errors import InputError
from espalier.base.files import PathLike
from espalier.online.log import tables
from espalier.online.log.database import Database
from espalier.online.log.rows import FAILED, Log, LoggedFeedback, LogRow

_LATEST = "lesson IN (SELECT max(lesson) FROM feedback GROUP BY id)"


def read_log(path: PathLike) -> Log:
    """It writes nothing, and a learner may have the state open."""
    with closing(StateFile(path, writable=False)) as file, file.reading():
        if (identity := (learned := file.learned())["identity"]) is None:
            raise InputError(f"No learner has been started on {path}. Name another file.")
        actions, rule = identity["task.actions"], identity["task.rule"]
        return Log(file.rows(), actions, rule, learned["config"], file.counts())


class StateFile(Database):
    def learned(self) -> dict[str, Any]:
        return self._values("SELECT * FROM learned")[0]

    def identity(self) -> dict[str, Any]:
        """What the weights are tied to. It is empty for a new state."""
        return self._values("SELECT identity FROM learned")[0]["identity"] or {}

    def edits(self) -> dict[str, Any]:
        """How many were `made` and `learned`, whether deleted bytes are `unerased`, and a `rebuild` begun."""
        return self._values("SELECT * FROM edits")[0]

    def steps(self) -> int:
        """The decisions since the last reset."""
        return self._value("SELECT coalesce(max(step), 0) FROM decisions")

    def last(self, table: str) -> int:
        """The highest number that a row of `decisions` or of `feedback` ever had."""
        return self._value("SELECT coalesce(max(seq), 0) FROM sqlite_sequence WHERE name = ?", table)

    def rows(self, where: str = "1", *values: object) -> list[LogRow]:
        with self.reading() as db:
            found = db.execute(tables.query_of_rows(where), values).fetchall()
        return tables.as_rows(found)

    def row(self, id: str) -> LogRow | None:
        return next(iter(self.rows("id = ?", id)), None)

    def next_waiting(self) -> tuple[LogRow, int] | None:
        """A row, and the number of its lesson."""
        query = "SELECT id, lesson FROM feedback WHERE fate IS NULL AND (SELECT made = learned FROM edits)"
        with self.reading():
            first = self._values(f"{query} ORDER BY lesson LIMIT 1")
            return (self.rows("id = ?", first[0]["id"])[0], first[0]["lesson"]) if first else None

    def counts(self) -> dict[str, Any]:
        with self.reading():
            fates = self._values(
                f"SELECT fate, count(*) AS count FROM feedback WHERE {_LATEST} GROUP BY fate"
            )
            (totals,) = self._values(
                "SELECT (SELECT count(*) FROM decisions) AS decisions, updates FROM learned"
            )
        by_fate = {row["fate"]: row["count"] for row in fates}
        return totals | {"feedback": sum(by_fate.values()), "waiting": by_fate.pop(None, 0), "fates": by_fate}

    def set(self, table: str, /, **values: Any) -> None:
        """Columns of `learned` or `edits`."""
        with self.writing() as db:
            tables.update(db, table, **values)

    def add_decision(self, row: LogRow) -> None:
        with self.writing() as db:
            tables.insert_row(db, row)

    def add_feedback(self, id: str, part: LoggedFeedback) -> None:
        with self.writing() as db:
            tables.insert_feedback(db, id, part)

    def settle(self, fates: Mapping[int, str], learned: Mapping[str, Any]) -> None:
        with self.writing() as db:
            db.executemany(
                "UPDATE feedback SET fate = ? WHERE lesson = ?", ((f, n) for n, f in fates.items())
            )
            tables.update(db, "learned", **learned)

    def reset(self) -> None:
        with self.writing() as db:
            tables.update(db, "feedback", fate="reset")
            tables.update(db, "decisions", step=0)
            tables.update(db, "learned", updates=0, lesson=self.last("feedback"), memory=[], tensors=None)

    def retry(self) -> int:
        """Failed lessons become the last ones. They left nothing behind, so the weights stay true."""
        failed = f"id IN (SELECT id FROM feedback WHERE fate IN (?, ?) AND {_LATEST})"
        with self.writing() as db:
            parts = {row.id: row.feedback[-1] for row in self.rows(failed, *FAILED)}
            for id, part in sorted(parts.items(), key=lambda pair: pair[1].lesson):
                db.execute("DELETE FROM feedback WHERE lesson = ?", [part.lesson])
                tables.insert_feedback(db, id, replace(part, lesson=0, fate=None))
        return len(parts)

    def append(self, rows: Sequence[LogRow]) -> None:
        """An edit. The rows' lessons come after all others, in their own order."""
        numbers = sorted((part.lesson, place) for place, row in enumerate(rows) for part in row.feedback)
        with self.writing() as db:
            first, step = self.last("feedback"), self.steps()
            for place, row in enumerate(rows):
                parts = (
                    replace(p, lesson=first + bisect_right(numbers, (p.lesson, place))) for p in row.feedback
                )
                seen, step = (
                    first + bisect_right(numbers, (row.lessons_seen, len(rows))),
                    step + bool(row.step),
                )
                tables.insert_row(
                    db, replace(row, feedback=(*parts,), lessons_seen=seen, step=row.step and step)
                )
            db.execute("UPDATE edits SET made = made + 1")

    def correct(self, id: str, part: LoggedFeedback) -> None:
        """An edit. `part` takes the place of all the decision's feedback, as if it had come first."""
        with self.writing() as db:
            first = self._value("SELECT min(lesson) FROM feedback WHERE id = ? AND fate IS NOT 'reset'", id)
            db.execute("DELETE FROM feedback WHERE id = ?", [id])
            tables.insert_feedback(db, id, replace(part, lesson=first or 0, fate=None))
            db.execute("UPDATE edits SET made = made + ?", [bool(first)])

    def delete(self, ids: Iterable[str]) -> None:
        """An edit."""
        with self.writing() as db:
            for id in ids:
                db.execute("DELETE FROM feedback WHERE id = ?", [id])
                db.execute("DELETE FROM decisions WHERE id = ?", [id])
            db.execute("UPDATE edits SET made = made + 1, last_deletion = made + 1")

    def rebuilt(self, edits: int, rows: Iterable[LogRow], renamed: Mapping[str, str]) -> None:
        """Store what a rebuild of the log after so many `edits` made of its decisions."""
        with self.writing() as db:
            for row in rows:
                derived = {name: getattr(row, name) for name in ("step", "probs", "updates", "lessons_seen")}
                tables.update(db, "decisions", "id", id=row.id, **derived)
            for row in (row.renamed(renamed) for row in (self.rows() if renamed else ())):
                named = {name: getattr(row, name) for name in ("action", "allowed", "behaviour")}
                tables.update(db, "decisions", "id", id=row.id, **named)
                for part in row.feedback:
                    tables.update(db, "feedback", "lesson", lesson=part.lesson, correct=part.correct)
            db.execute(
                "UPDATE edits SET unerased = unerased OR last_deletion > learned, learned = ?", [edits]
            )

    def erase(self) -> bool:
        """Whether nothing that was deleted, and has been unlearned, is left in the file's bytes."""
        if self.edits()["unerased"]:
            if not self.vacuum():
                return False
            self.set("edits", unerased=0)
        return True

    def _value(self, query: str, *values: object) -> int:
        with self.reading() as db:
            return int(db.execute(query, values).fetchone()[0] or 0)

    def _values(self, query: str) -> list[dict[str, Any]]:
        with self.reading() as db:
            return [tables.decoded(row.keys(), row) for row in db.execute(query).fetchall()]
