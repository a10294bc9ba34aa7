"""The tables of a state, rows on their way in and out, and the migration from format 1."""

import json
import sqlite3
from bisect import bisect_left
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import fields
from itertools import accumulate, groupby
from typing import Any

from espalier.online.log.rows import LoggedFeedback, LogRow

FORMAT = 2
APPLICATION = int.from_bytes(b"Espa")

_SCHEMA = f"""
CREATE TABLE decisions (
    number INTEGER PRIMARY KEY AUTOINCREMENT, id TEXT UNIQUE, time REAL, person TEXT, allowed TEXT,
    explore INTEGER, action TEXT, probability REAL, explored INTEGER, lessons_seen INTEGER, step INTEGER,
    updates INTEGER, context TEXT, behaviour TEXT, probs TEXT);
CREATE TABLE feedback (
    lesson INTEGER PRIMARY KEY AUTOINCREMENT, id TEXT, time REAL, fate TEXT, correct TEXT, good INTEGER,
    reward REAL, outcome TEXT);
CREATE INDEX steps ON decisions (step);
CREATE INDEX parts ON feedback (id);
CREATE INDEX waiting ON feedback (lesson) WHERE fate IS NULL;
CREATE TABLE learned (identity TEXT, config TEXT, updates INTEGER, lesson INTEGER, memory TEXT, tensors BLOB);
CREATE TABLE edits (made INTEGER, learned INTEGER, last_deletion INTEGER, unerased INTEGER, rebuild TEXT);
INSERT INTO learned VALUES (NULL, NULL, 0, 0, '[]', NULL);
INSERT INTO edits VALUES (0, 0, 0, 0, NULL);
PRAGMA application_id = {APPLICATION};
PRAGMA user_version = {FORMAT}
"""
_AS_JSON = ("allowed", "behaviour", "probs", "correct", "identity", "config", "memory", "rebuild")
_SWITCHES = ("explore", "explored", "good")
_OF_DECISION = [field.name for field in fields(LogRow) if field.name != "feedback"]
_OF_FEEDBACK = [field.name for field in fields(LoggedFeedback)]


def create(db: sqlite3.Connection) -> None:
    for statement in _SCHEMA.split(";"):  # `executescript` would end the transaction
        db.execute(statement)


def encoded(values: Mapping[str, Any]) -> dict[str, Any]:
    return {k: json.dumps(v) if k in _AS_JSON and v is not None else v for k, v in values.items()}


def decoded(names: Iterable[str], values: Iterable[Any]) -> dict[str, Any]:
    def one(name: str, value: Any) -> Any:
        if value is None or name not in _AS_JSON:
            return bool(value) if value is not None and name in _SWITCHES else value
        return tuple(json.loads(value)) if name in ("allowed", "correct") else json.loads(value)

    return {name: one(name, value) for name, value in zip(names, values, strict=True)}


def insert(db: sqlite3.Connection, table: str, values: Mapping[str, Any]) -> None:
    places = ", ".join(f":{name}" for name in values)
    db.execute(f"INSERT INTO {table} ({', '.join(values)}) VALUES ({places})", encoded(values))


def update(db: sqlite3.Connection, table: str, key: str | None = None, /, **values: Any) -> None:
    """The rows that match in `key`, which is one of the `values`, or else all."""
    changes = ", ".join(f"{name} = :{name}" for name in values if name != key)
    db.execute(f"UPDATE {table} SET {changes} WHERE {f'{key} = :{key}' if key else 1}", encoded(values))


def insert_row(db: sqlite3.Connection, row: LogRow) -> None:
    insert(db, "decisions", {name: getattr(row, name) for name in _OF_DECISION})
    for part in row.feedback:
        insert_feedback(db, row.id, part)


def insert_feedback(db: sqlite3.Connection, id: str, part: LoggedFeedback) -> None:
    """One without a number becomes the last lesson."""
    insert(db, "feedback", vars(part) | {"id": id, "lesson": part.lesson or None})


def query_of_rows(where: str) -> str:
    columns = [*(f"d.{name}" for name in _OF_DECISION), *(f"f.{name}" for name in _OF_FEEDBACK)]
    joined = "decisions AS d LEFT JOIN feedback AS f USING (id)"
    return f"SELECT {', '.join(columns)} FROM {joined} WHERE {where} ORDER BY number, lesson"


def as_rows(found: Iterable[Sequence[Any]]) -> list[LogRow]:
    rows, width = [], len(_OF_DECISION)
    for decision, joined in groupby(found, lambda values: values[:width]):
        parts = (LoggedFeedback(**decoded(_OF_FEEDBACK, values[width:])) for values in joined)
        rows.append(LogRow(**decoded(_OF_DECISION, decision), feedback=tuple(p for p in parts if p.lesson)))
    return rows


def migrate(db: sqlite3.Connection) -> None:
    """From format 1, which had actions by number, and kept the order of learning only as times."""
    decisions = [dict(row) for row in db.execute("SELECT * FROM decisions ORDER BY rowid")]
    feedback = [dict(row) for row in db.execute("SELECT * FROM feedback ORDER BY number")]
    learned = dict(db.execute("SELECT * FROM learned").fetchone())
    steps = db.execute("SELECT steps FROM clock").fetchone()[0]
    for table in ("feedback", "decisions", "learned", "clock"):
        db.execute(f"DROP TABLE {table}")
    create(db)
    actions = json.loads(learned["identity"])["task.actions"] if learned["identity"] else []
    taken = {row["id"]: actions[row["action"]] for row in decisions}
    before_reset = len(decisions) - steps
    # The reset's own time was not kept. What was heard up to the next decision is taken to be before it.
    reset_time = 0 if not before_reset else decisions[before_reset]["time"] if steps else float("inf")
    times, last_learned = [], 0
    for row in feedback:
        content = json.loads(row["content"])
        taught = content.get("taught") if row["fate"] is None else None  # it grew, and waits again
        fate = "reset" if row["fate"] and row["time"] < reset_time else row["fate"]
        for told, its_fate in [(taught, taught["fate"]), (content, fate)] if taught else [(content, fate)]:
            times.append(row["time"])
            insert_feedback(db, row["id"], _feedback(told, taken[row["id"]], actions, row["time"], its_fate))
        last_learned = len(times) if fate else last_learned
    all_heard_by = list(accumulate(times, max))
    for place, row in enumerate(decisions):
        probs, behaviour = (
            dict(zip(actions, json.loads(row[k]), strict=True)) for k in ("probs", "behaviour")
        )
        action = taken[row["id"]]
        new = LogRow(
            **{name: row[name] for name in ("id", "context", "time", "updates")},
            action=action,
            probability=behaviour[action],
            explored=probs[action] < max(probs.values()),
            behaviour=behaviour,
            probs=probs,
            step=row["step"] if place >= before_reset else 0,
            lessons_seen=min(bisect_left(all_heard_by, row["time"]), last_learned),
        )
        insert_row(db, new)
    kept = "identity = :identity, updates = :updates, memory = :memory, tensors = :tensors"
    db.execute(f"UPDATE learned SET {kept}, lesson = :lesson", learned | {"lesson": last_learned})


def _feedback(
    told: Mapping[str, Any], action: str, actions: Sequence[str], time: float, fate: str | None
) -> LoggedFeedback:
    """A support of all other actions came from `good=False`, which leaves room for one that is added."""
    support = tuple(actions[one] for one in told["support"])
    is_wrong = len(actions) > 2 and {*support} == {*actions} - {action}
    correct = None if is_wrong or len(support) == len(actions) else support
    return LoggedFeedback(
        correct, False if is_wrong else None, told["reward"], told["outcome"], time, 0, fate
    )
