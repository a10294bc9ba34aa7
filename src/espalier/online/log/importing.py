"""Rows of a user's file, checked as a whole before any of them joins the log."""

import logging
import os
import time
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import Any

from espalier.base.errors import InputError
from espalier.base.keys import identity
from espalier.data.sources import read_rows
from espalier.data.table import Row, bad_rows, build_table, find_column, shorten
from espalier.online.log import calls, cells
from espalier.online.log.exporting import as_dict, text_of_cell
from espalier.online.log.rows import LoggedFeedback, LogRow
from espalier.online.log.times import with_years_first
from espalier.online.state import StateFile

_log = logging.getLogger(__name__)

Rows = str | os.PathLike[str] | Sequence[Mapping[str, Any]] | Sequence[Row]

_OTHER_NAMES = {
    "context": ("text", "message"),
    "correct": ("label", "category", "intent"),
    "probability": ("propensity",),
}
_OF_AN_UNKNOWN_ACTION = (
    " If it was renamed, write its new name. If it is new, add it to task.actions, and rebuild any state "
    "that you have. If it has left the task, give it as --retired."
)
_SIGNS_OF_A_LOG = {"correct", "good", "reward", "probability", "lessons_seen"}
_COLUMNS = {name: (name, *_OTHER_NAMES.get(name, ())) for name in as_dict(LogRow("", ""))}


@dataclass
class Plan:
    """What an import will do."""

    added: list[LogRow] = field(default_factory=list)
    told: dict[str, LoggedFeedback] = field(default_factory=dict)
    """Further feedback on decisions that are known."""
    corrected: dict[str, LoggedFeedback] = field(default_factory=dict)
    known: dict[str, LogRow] = field(default_factory=dict)
    """Those of the log's rows that the file names."""
    places: dict[str, str] = field(default_factory=dict)
    """Where each id stands in the file."""

    def counts(self) -> dict[str, int]:
        updated = len(self.told) + len(self.corrected)
        return {"added": len(self.added), "updated": updated, "unchanged": len(self.known) - updated}

    def holds_for(self, file: StateFile) -> bool:
        """Whether no call has touched its rows since it was made."""
        now = [(file.row(id), self.known[id]) for id in (*self.told, *self.corrected)]
        same = all(new is not None and len(new.feedback) == len(old.feedback) for new, old in now)
        return same and not any(file.row(row.id) for row in self.added)

    def write(self, file: StateFile) -> None:
        with file.writing():
            for write, parts in ((file.add_feedback, self.told), (file.correct, self.corrected)):
                for id, part in parts.items():
                    write(id, replace(part, time=time.time(), lesson=0, fate=None))
            if self.added:
                file.append(self.added)


def read_log_file(source: Rows, actions: Sequence[str], retired: Collection[str]) -> list[LogRow]:
    return planned(read_source(source), actions, retired, {}, replaces=False).added


def read_source(source: Rows) -> list[Row]:
    """With the log's names for the columns, and without empty cells."""
    if isinstance(source, str | os.PathLike):
        name, rows = os.fspath(source), read_rows(source)
    elif isinstance(source, Sequence) and (read := [row for row in source if isinstance(row, Row)]):
        return read
    elif isinstance(source, Sequence) and len(given := [r for r in source if isinstance(r, Mapping)]) == len(
        source
    ):
        raw = ((f"rows, row {n}", {str(k): v for k, v in row.items()}) for n, row in enumerate(given, 1))
        name, rows = "rows", build_table("rows", raw).rows
    else:
        raise InputError(f"{shorten(source)} is neither a file nor a list of dicts. Give one of those.")
    headings = list(dict.fromkeys(heading for row in rows for heading in row.values))
    found = {
        key: next(filter(None, (find_column(one, headings) for one in names)), None)
        for key, names in _COLUMNS.items()
    }
    columns = {key: heading for key, heading in found.items() if heading}
    if not (columns.keys() & {"context", "id"} and columns.keys() & _SIGNS_OF_A_LOG):
        raise InputError(
            f"{name} has the columns {', '.join(headings)[:200]}. Name that of the text `context`, and "
            "that of the right action `correct`. Decisions have `action`, and `correct`, `good` or `reward`."
        )
    if unread := [heading for heading in headings if heading not in columns.values()]:
        _log.warning("%s: these columns are not read: %s.", name, ", ".join(unread)[:200])
    is_delimited = name.lower().endswith((".csv", ".tsv", ".tab", ".txt"))

    def filled(values: Mapping[str, Any]) -> dict[str, Any]:
        own = {key: values[heading] for key, heading in columns.items() if heading in values}
        own = {key: value for key, value in own.items() if not isinstance(value, str) or value.strip()}
        return {k: text_of_cell(v) if is_delimited and isinstance(v, str) else v for k, v in own.items()}

    return with_years_first([Row(row.place, filled(row.values)) for row in rows])


def planned(
    table: Sequence[Row],
    actions: Sequence[str],
    retired: Collection[str],
    known: Mapping[str, LogRow],
    replaces: bool,
    check: Callable[[LogRow, LoggedFeedback], None] = lambda row, told: None,
) -> Plan:
    """`known` is the log by id. `check` may refuse a row's feedback."""
    retired = [retired] if isinstance(retired, str) else retired
    logged = sorted({name for row in known.values() for name in row.named_actions()})
    names = list(dict.fromkeys([*actions, *retired, *logged]))
    plan, faults, repeats = Plan(), [], Counter[str]()
    for one in table:
        try:
            id = _id_of(one.values, repeats, known)
            if (first := plan.places.setdefault(id, one.place)) != one.place:
                raise InputError(f"The id {id!r} is also that of {first}. Give each row its own.")
            if (row := known.get(id)) is None:
                plan.added.append(row := _new_row(one.values, id, names))
                check(row, row.latest or LoggedFeedback())
            else:
                _plan_update(plan, one.values, row, names, replaces)
                if told := plan.told.get(id) or plan.corrected.get(id):
                    check(row, told)
        except InputError as error:
            faults.append((one.place, f"{error}{_OF_AN_UNKNOWN_ACTION * (' is no action. ' in str(error))}"))
    if faults:
        raise bad_rows(faults)
    plan.added = _in_order(plan.added)
    return plan


def _id_of(values: Mapping[str, Any], repeats: Counter[str], known: Collection[str]) -> str:
    """One that follows from the row, so that a file which is imported twice counts once."""
    if "id" in values:
        return calls.checked_id(cells.name(values["id"], strips=str(values["id"]) not in known))
    own = identity(
        [cells.name(values.get(key), strips=False) for key in ("context", "person", "action", "time")]
    )
    repeats[own] += 1
    return f"{own}-{repeats[own]}"


def _new_row(values: Mapping[str, Any], id: str, actions: Sequence[str]) -> LogRow:
    row = cells.decision_of(values, id, actions)
    if (told := cells.feedback_in(values, row, actions)) is None:
        if row.action is None:
            raise InputError("The row names no right action, and none that was taken. Add one, or remove it.")
        return row
    earlier = [*filter(None, (cells.feedback_in(part, row, actions) for part in cells.earlier_in(values)))]
    try:
        whole = calls.joined(replace(row, feedback=(*earlier,)), told, actions)
    except calls.Contradiction:
        whole = None
    if earlier and whole != told:  # it was corrected in the file
        earlier, told = [], replace(told, lesson=earlier[0].lesson)
    return replace(row, feedback=(*earlier, told))


def _plan_update(
    plan: Plan, values: Mapping[str, Any], row: LogRow, actions: Sequence[str], replaces: bool
) -> None:
    plan.known[row.id] = row
    if not calls.is_same_context(values.get("context", row.context), row.context):
        raise InputError(
            f"The id {row.id!r} belongs to another context. Use a new id, or leave the context out."
        )
    if cells.action_named(values.get("action", row.action), actions) != row.action:
        raise InputError(
            f"Decision {row.id!r} took the action {row.action!r}. Name the right one as correct."
        )
    if "person" in values and calls.checked_person(cells.name(values["person"])) != row.person:
        raise InputError(
            f"Decision {row.id!r} was not logged as this person's, and an import cannot change that. Leave "
            "the person out, and delete such a record by its id."
        )
    told = cells.feedback_in(values, replace(row, feedback=()) if replaces else row, actions)
    is_forgotten_example = row.action is None and row.latest is not None and row.latest.fate == "reset"
    if is_forgotten_example and told and told.correct and told.fate != "reset":
        plan.corrected[row.id] = told
        return
    if told is None or calls.is_known(row, told, actions):
        return
    for end, part in enumerate(row.feedback, 1):  # an export that is older than the latest part
        is_same_time = part.time and told.time and abs(part.time - told.time) < 1e-5
        if is_same_time and calls.is_known(replace(row, feedback=row.feedback[:end]), told, actions):
            return
    if replaces:
        plan.corrected[row.id] = told
        return
    try:
        if whole := calls.joined(row, told, actions):
            plan.told[row.id] = whole
    except calls.Contradiction:
        raise InputError(f"Decision {row.id!r} has other feedback. To correct it, add --replace.") from None


def _in_order(rows: list[LogRow]) -> list[LogRow]:
    """Unless the file gives the order of its lessons, each follows straight on its own row."""
    numbers = [part.lesson for row in rows for part in row.feedback]
    if all(number > 0 for number in numbers) and len({*numbers}) == len(numbers):
        return rows
    labels = [row.feedback[-1].correct for row in rows if row.action is None]
    if len(labels) == len(rows) >= 4 * len([*groupby(labels)]):
        # Examples that are sorted by label would leave a rule with the last label alone.
        sizes, seen = Counter(labels), Counter[Any]()
        ranks = {}
        for row, label in zip(rows, labels, strict=True):
            seen[label] += 1
            ranks[row.id] = seen[label] / sizes[label]
        rows = sorted(rows, key=lambda row: ranks[row.id])
    ordered, last = [], 0
    for row in rows:
        parts = tuple(replace(part, lesson=number) for number, part in enumerate(row.feedback, last + 1))
        ordered.append(replace(row, feedback=parts, lessons_seen=last))
        last += len(parts)
    return ordered
