"""Rows, and the one form that they take whichever format they came from."""

import functools
import math
import re
import unicodedata
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from espalier.base.errors import InputError
from espalier.data import limits

RawRow = tuple[str, dict[str, Any]]
"""A place, and values under the names that the source uses."""


@dataclass(frozen=True)
class Row:
    place: str
    """Such as `train.csv, line 7`."""
    values: dict[str, Any]
    """JSON values by `column_name`. A null is left out, as Parquet cannot tell it from a missing key."""


@dataclass(frozen=True)
class Table:
    rows: list[Row]
    spellings: dict[str, str]
    """Each heading as the source spells it, and the name that it has in the rows."""


@functools.lru_cache(maxsize=4096)
def column_name(heading: str) -> str:
    """The normal form of a column's name: trimmed, in lower case, with single spaces."""
    visible = re.sub("[\u200b\ufeff]", "", unicodedata.normalize("NFC", heading))
    return " ".join(visible.lower().split())


def find_column(name: str, columns: Collection[str]) -> str | None:
    """The column that a template or a function means. `final_answer` also finds `Final Answer`."""
    name = column_name(name)
    if name in columns:
        return name
    return next((column for column in columns if _as_identifier(column) == _as_identifier(name)), None)


def _as_identifier(name: str) -> str:
    return name.replace(" ", "_").replace("-", "_")


def shorten(value: object) -> str:
    """A value as a message shows it."""
    text = repr(value)
    return text if len(text) <= 70 else f"{text[:67]}..."


def bad_rows(faults: Sequence[tuple[str, str]]) -> InputError:
    """From the place and the fault of each. It names the others too, to be mended in one go."""
    (place, fault), others = faults[0], [other.rpartition(", ")[2] for other, _ in faults[1:]]
    named = f"{', '.join(others[:8])}{f' and {len(others) - 8} more' * (len(others) > 8)}"
    return InputError(f"{place}: {fault}{f' Also at fault: {named}.' * bool(others)}")


def build_table(source: str, raw_rows: Iterable[RawRow]) -> Table:
    """Give the columns their normal names, and hold every row to the limits."""
    table = Table([], {})
    for place, raw in raw_rows:
        limits.check_num_rows(source, len(table.rows) + 1)
        headings = name_columns(place, raw)
        table.spellings.update({heading.strip(): name for name, heading in headings.items()})
        limits.check_num_columns(source, len(table.spellings))
        limits.check_row_length(place, _measure(raw, place, depth=0))
        values = {name: raw[heading] for name, heading in headings.items() if raw[heading] is not None}
        table.rows.append(Row(place, values))
    if not table.rows:
        raise InputError(f"{source} has no rows. Add at least one.")
    return table


def name_columns(place: str, headings: Iterable[str]) -> dict[str, str]:
    """The heading of each column, by its normal name."""
    columns: dict[str, str] = {}
    for heading in headings:
        name = column_name(heading)
        if name in columns:
            raise InputError(
                f"{place}: the columns {shorten(columns[name])} and {shorten(heading)} have the same name. "
                "Rename or remove one."
            )
        columns[name] = heading
    return columns


def _measure(value: object, place: str, depth: int) -> int:
    """About how many characters a value holds. Refuses what could not be written as JSON."""
    if isinstance(value, str):
        if not value.isascii() and (half := re.search("[\ud800-\udfff]", value)):
            raise InputError(f"{place}: {half[0]!r} is half of a character. Remove it or add its other half.")
        return len(value) + 1
    if isinstance(value, (dict, list)):
        if depth > limits.MAX_NESTING:
            raise limits.too_deep(place)
        size = 1
        for part in (*value, *value.values()) if isinstance(value, dict) else value:
            is_plain = type(part) is str and part.isascii()  # most are, and a call for each is slow
            size += len(part) + 1 if is_plain else _measure(part, place, depth + 1)
        return size
    if isinstance(value, float) and not math.isfinite(value):
        raise InputError(f"{place}: the number {value} is not finite. Write it as text, or remove it.")
    return 1
