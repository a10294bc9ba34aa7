"""The log as ordinary rows, and as a file of them."""

import csv
import json
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from espalier.base.errors import InputError
from espalier.base.files import replacing
from espalier.online.log.calls import checked_person
from espalier.online.log.rows import LoggedFeedback, LogRow
from espalier.online.state import StateFile

_FORMULA = re.compile(r"\s*[=+@-]|\t")
_NOT_KEPT_BY_CSV = re.compile(r"""^'|[\r\0]""")


def read_online_log(
    state: str | os.PathLike[str],
    *,
    person: str | None = None,
    contains: str | None = None,
    fate: str | None = None,
    explored: bool | None = None,
    last: int | None = None,
    out: str | os.PathLike[str] | None = None,
) -> list[dict[str, Any]]:
    """A state's decisions with their feedback, oldest first. A learner may have it open.

    Each filter that is given must hold, and `last` keeps the newest of the rows that pass. `out` names a
    JSONL, CSV or Parquet file to write them to.
    """
    with closing(StateFile(state, writable=False)) as file:
        return selected(file, person, contains, fate, explored, last, out)


def selected(
    file: StateFile,
    person: str | None = None,
    contains: str | None = None,
    fate: str | None = None,
    explored: bool | None = None,
    last: int | None = None,
    out: str | os.PathLike[str] | None = None,
) -> list[dict[str, Any]]:
    def passes(row: LogRow) -> bool:
        text = "\n".join([row.context, *(part.outcome for part in row.feedback)]).casefold()
        has_fate = fate is None or (row.latest is not None and (row.latest.fate or "waiting") == fate)
        return has_fate and (contains or "").casefold() in text and explored in (None, row.explored)

    if last is not None and last < 1:
        raise InputError(f"last={last} would list nothing. Give 1 or more.")
    if out is not None and Path(out).expanduser().resolve() == file.path:
        raise InputError(f"{out} is the state itself. Name another file.")
    if person is not None:
        found = file.rows("person = ?", checked_person(person))
    elif last and (contains, fate, explored) == (None, None, None):
        found = file.rows(
            "number IN (SELECT number FROM decisions ORDER BY number DESC LIMIT ?)", min(last, 2**62)
        )
    else:
        found = file.rows()
    rows = [as_dict(row) for row in [*filter(passes, found)][-(last or len(found)) :]]
    if out is not None:
        _write(Path(out).expanduser(), rows)
    return rows


def as_dict(row: LogRow) -> dict[str, Any]:
    """Its last columns let an import learn in the same order, and so reach the same weights."""
    *earlier, latest = [_told(part) for part in row.feedback or [LoggedFeedback()]]
    return {
        "time": _stamp(row.time),
        "id": row.id,
        "person": row.person,
        "context": row.context,
        "allowed": row.allowed and list(row.allowed),
        "explore": row.explore,
        "action": row.action,
        "probability": row.probability,
        "explored": row.explored,
        **{name: value for name, value in latest.items() if name != "lesson"},
        "probs": row.probs,
        "behaviour": row.behaviour,
        "step": row.step,
        "lessons_seen": row.lessons_seen,
        "lesson": latest["lesson"],
        "earlier": earlier or None,
    }


def text_of_cell(cell: str) -> str:
    """Undoes what makes text safe in a CSV file."""
    if cell.startswith("'") and _FORMULA.match(cell[1:]):
        return cell[1:]
    try:
        return str(json.loads(cell[1:])) if cell.startswith("'\"") else cell
    except ValueError:
        return cell


def _cell(value: Any) -> Any:
    """A spreadsheet would run text that starts like a formula, so an apostrophe goes before it."""
    if isinstance(value, list) and len(value) == 1 and isinstance(value[0], str):
        value = value[0]
    if isinstance(value, str) and _NOT_KEPT_BY_CSV.search(value):
        return f"'{json.dumps(value, ensure_ascii=False)}"
    if isinstance(value, str):
        return f"'{value}" if _FORMULA.match(value) else value
    return None if value is None else json.dumps(value, ensure_ascii=False)


def _told(part: LoggedFeedback) -> dict[str, Any]:
    return {
        "correct": part.correct and list(part.correct),
        "good": part.good,
        "reward": part.reward,
        "outcome": part.outcome or None,
        "heard": _stamp(part.time),
        "fate": part.fate or ("waiting" if part.lesson else None),
        "lesson": part.lesson or None,
    }


def _stamp(time: float | None) -> str | None:
    return None if time is None else datetime.fromtimestamp(time, UTC).isoformat(timespec="microseconds")


def as_lines(rows: Sequence[Mapping[str, Any]]) -> Iterator[str]:
    return (json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def _write(path: Path, rows: Sequence[Mapping[str, Any]]) -> None:
    if (kind := path.suffix.lower()) not in (".jsonl", ".csv", ".parquet"):
        raise InputError(f"The format of {path} is not known. Name it .jsonl, .csv or .parquet.")
    names = list(as_dict(LogRow("", "")))
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as temporary:
            temporary.touch(0o600)  # it holds people's texts
            if kind == ".parquet":
                import pyarrow.parquet

                pyarrow.parquet.write_table(
                    pyarrow.table({k: [row[k] for row in rows] for k in names}), temporary
                )
                return
            # Without the byte-order mark, Excel takes a CSV file to be in the local encoding.
            with temporary.open("w", encoding="utf-8-sig" if kind == ".csv" else "utf-8", newline="") as file:
                if kind == ".csv":
                    csv.writer(file).writerows([names, *(map(_cell, row.values()) for row in rows)])
                else:
                    file.writelines(as_lines(rows))
    except OSError as error:
        raise InputError(f"{path} cannot be written: {error.strerror}. Choose another --out.") from None
