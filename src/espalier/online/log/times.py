"""Times in a user's file, as programs and spreadsheets write them."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

from espalier.base.errors import InputError
from espalier.data.table import Row, shorten

_COLUMNS = ("time", "heard")
_YEAR_LAST = re.compile(r"\s*(\d\d?)([/.-])(\d\d?)\2(\d{4}),?\s*(.*?)\s*")
_CLOCKS = ("", "%H:%M", "%H:%M:%S", "%I:%M %p", "%I:%M:%S %p")
_SECONDS = 1e8, 1e10
"""A smaller number is a spreadsheet's count of days, and a larger one may be a date's digits."""


def time_in(values: Mapping[str, Any], key: str) -> float | None:
    if (value := values.get(key)) is None:
        return None
    with suppress(OverflowError, TypeError, ValueError):
        seconds = float(value) / (1000 if float(value) >= 1e12 else 1)
        if _SECONDS[0] < seconds < _SECONDS[1]:
            return seconds
    with suppress(OverflowError, ValueError):
        moment = datetime.fromisoformat(str(value).strip().replace("/", "-"))
        return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
    raise InputError(
        f"{key}={shorten(value)} is not a time. Write it as 2026-01-31 09:30:00 or in seconds since 1970, "
        "or remove the column."
    )


def with_years_first(rows: Sequence[Row]) -> list[Row]:
    """Whether the day or the month comes first is judged from the whole file, and is never guessed."""
    cells = ((row, key) for row in rows for key in _COLUMNS)
    dates = [
        (row, key, found) for row, key in cells if (found := _YEAR_LAST.fullmatch(str(row.values.get(key))))
    ]
    is_day_first = any(int(found[1]) > 12 or found[2] == "." for _, _, found in dates)
    is_month_first = any(int(found[3]) > 12 for _, _, found in dates)
    for row, key, found in dates:
        if is_day_first == is_month_first and int(found[1]) != int(found[3]):
            raise InputError(
                f"{row.place}: {key}={shorten(found[0])} may have its day or its month first. Write the "
                "times as 2026-01-31 09:30:00, or remove the column."
            )
        day, month = found.group(1, 3) if is_day_first else found.group(3, 1)
        for clock in _CLOCKS:
            with suppress(ValueError):
                row.values[key] = datetime.strptime(
                    f"{found[4]}-{month}-{day}T{found[5]}", f"%Y-%m-%dT{clock}"
                ).isoformat()
    return list(rows)
