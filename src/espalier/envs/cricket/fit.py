"""`cricket fit`: counts the deliveries of clean matches into a table."""

import hashlib
import json
import logging
import os
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from espalier.base.errors import InputError
from espalier.base.files import write_text, writing
from espalier.envs.cricket.cricsheet import Record, read_matches
from espalier.envs.cricket.table import FORMAT, Ball, State, pressure_of

_log = logging.getLogger(__name__)

CREDIT = "Fitted from data by Cricsheet (https://cricsheet.org), Open Data Commons Attribution License 1.0."


def fit_cricket(
    sources: Sequence[str | os.PathLike[str]], *, out: str | os.PathLike[str], overs: int | None = None
) -> dict[str, Any]:
    """Write a table for `env.table`, and return its `matches` and `deliveries`, and the `skipped`.

    `overs` is 20 or 50, and by default that of most matches.
    """
    _check_target(Path(out).expanduser())
    paths, records, skipped = [Path(source).expanduser() for source in sources], {}, Counter[str]()
    for name, record in (found for path in paths for found in read_matches(path)):
        if isinstance(record, str):
            _log.warning("%s cannot be read as a match (%s), so it is skipped.", name, record)
            skipped["unreadable"] += 1
        elif record.flaw or Path(name).stem in records:
            skipped[record.flaw or "repeated"] += 1
        else:
            records[Path(name).stem] = record
    overs = (
        overs or next(iter(Counter(record.overs for record in records.values()).most_common(1)), (20, 0))[0]
    )
    clean = [record for record in records.values() if record.overs == overs]
    skipped.update(["another format"] * (len(records) - len(clean)))
    if not clean:
        raise InputError(
            f"No clean match of {overs} overs was found (skipped: {dict(skipped)}). Name files from "
            "Cricsheet."
        )
    counts, scoring = _count(clean, overs)
    balls = sorted({ball for cell in counts.values() for ball in cell})
    report = {
        "overs": overs,
        "matches": len(clean),
        "deliveries": sum(cell.total() for cell in counts.values()),
        "skipped": dict(skipped),
    }
    stored = {
        "format": FORMAT,
        "credit": CREDIT,
        **report,
        "sources": {path.name: _hash(path) for path in paths},
    }
    stored["balls"] = balls
    stored["counts"] = _cells(
        {state: {balls.index(b): n for b, n in cell.items()} for state, cell in counts.items()}
    )
    stored["runs_in_an_over"] = _cells(scoring)
    with writing(out):
        write_text(Path(out).expanduser(), json.dumps(stored, separators=(",", ":")) + "\n")
    return report


def _check_target(path: Path) -> None:
    if path.is_file():
        with path.open("rb") as file:
            if b'"credit":"Fitted' not in file.read(100):
                raise InputError(f"{path} exists, and is not a table to replace. Choose another --out.")


def _count(
    records: Sequence[Record], overs: int
) -> tuple[dict[State, Counter[Ball]], dict[State, Counter[int]]]:
    counts: dict[State, Counter[Ball]] = defaultdict(Counter)
    scoring: dict[State, Counter[int]] = defaultdict(Counter)
    for record in records:
        target = None
        for innings in record.innings:
            runs = wickets = legal = 0
            opening: tuple[State, int] | None = None
            for ball, fallen in innings:
                pressure = pressure_of(target and target - runs, 6 * overs - legal)
                state = min(4, wickets // 2), pressure, min(overs - 1, legal // 6)
                counts[state][ball] += 1
                opening = opening or (state, runs)
                runs, wickets, legal = runs + ball.runs, wickets + fallen, legal + (ball.kind == "legal")
                if ball.kind == "legal" and legal % 6 == 0:
                    scoring[opening[0]][runs - opening[1]] += 1
                    opening = None
            target = runs + 1
    return counts, scoring


def _cells(cells: Mapping[State, Mapping[int, int]]) -> dict[str, list[int]]:
    return {
        " ".join(map(str, state)): [number for pair in sorted(cells[state].items()) for number in pair]
        for state in sorted(cells)
    }


def _hash(path: Path) -> str:
    digest = hashlib.sha256()
    for file in sorted(path.rglob("*")) if path.is_dir() else [path]:
        digest.update(file.read_bytes() if file.is_file() else b"")
    return digest.hexdigest()
