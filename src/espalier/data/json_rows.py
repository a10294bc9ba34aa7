"""JSON and JSON Lines. Either extension may hold either form."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from espalier.base.errors import InputError
from espalier.data import limits
from espalier.data.table import RawRow, column_name, shorten

_GAP = re.compile(r"(?:[\s,\ufeff]+|(?://|#).*)*+")
_WRAPPERS = ("data", "rows", "records", "items", "examples", "results", "prompts", "questions", "problems")


def read_json(text: str, source: str, *, is_lines: bool) -> Iterator[RawRow]:
    """The rows. `is_lines` says that a lone object is one row, and not a wrapper or columns."""
    if text.count("{") > limits.MAX_ROWS:
        limits.check_num_rows(source, _least_rows(text))
    for place, value in _values(_Scanner(text, source), is_lines):
        if not isinstance(value, dict):
            raise InputError(
                f'{place}: the row {shorten(value)} is not a JSON object. Write it as {{"prompt": ...}}.'
            )
        yield place, value


def _least_rows(text: str) -> int:
    """A count that keeps no row, so that a file with too many is refused at once."""
    with suppress(RecursionError, ValueError):
        if isinstance(whole := json.loads(text, object_pairs_hook=len), list):
            return len(whole)
    return text.count("}\n{") + 1  # only rows meet like this


def _values(scanner: "_Scanner", is_lines: bool) -> Iterator[tuple[str, Any]]:
    if scanner.take("["):
        while not scanner.take("]"):
            if scanner.at_end():
                raise InputError(
                    f"{scanner.place}: the file ends inside the array. Is it cut short? Close it with ]."
                )
            yield scanner.next_value()
        if not scanner.at_end():
            raise InputError(
                f"{scanner.place}: more follows the array. Write one array, or one object a line."
            )
    elif not scanner.at_end():
        place, first = scanner.next_value()
        if scanner.at_end() and not is_lines and isinstance(first, dict):
            limits.check_num_rows(scanner.source, len(rows := _unpack(first, scanner.source)))
            for number, row in enumerate(rows, 1):
                yield f"{scanner.source}, row {number}", row
        else:
            yield place, first
        while not scanner.at_end():
            yield scanner.next_value()


def _unpack(document: dict[str, Any], source: str) -> list[Any]:
    """The rows of a file that is one object: under a wrapping key, as columns, or the object itself."""
    values = list(document.values())
    tables = [key for key, value in document.items() if _is_table(value)]
    all_lists = bool(values) and all(isinstance(value, list) for value in values)
    if len(tables) == 1 and (len(values) == 1 or (column_name(tables[0]) in _WRAPPERS and not all_lists)):
        return list(document[tables[0]])
    if len(tables) == len(values) > 1:
        raise InputError(f"{source} holds several lists of rows: {', '.join(tables)}. Keep one in each file.")
    if all_lists and {"columns", "data"} <= document.keys() <= {"columns", "data", "index"}:
        return [_named(document["columns"], cells, source) for cells in document["data"]]
    if all_lists and not any(map(_is_chat, values)):
        if len({len(value) for value in values}) > 1:
            lengths = ", ".join(f"{key} has {len(value)}" for key, value in document.items())
            raise InputError(
                f"{source}: the columns differ in length ({lengths}). Give each a value per row."
            )
        return [dict(zip(document, cells, strict=True)) for cells in zip(*values, strict=True)]
    if values and all(isinstance(value, dict) and all(map(str.isdecimal, value)) for value in values):
        labels = dict.fromkeys(label for value in values for label in value)  # the default of pandas
        return [{key: value.get(label) for key, value in document.items()} for label in labels]
    return [document]


def _is_chat(value: object) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], dict) and "role" in value[0]


def _is_table(value: object) -> bool:
    return isinstance(value, list) and any(isinstance(row, dict) for row in value) and not _is_chat(value)


def _named(columns: list[Any], cells: object, source: str) -> dict[str, Any]:
    names = dict.fromkeys(map(str, columns))
    if not isinstance(cells, list) or not len(cells) == len(columns) == len(names):
        raise InputError(
            f"{source}: {shorten(cells)} does not fit the columns. Give one value for each name."
        )
    return dict(zip(names, cells, strict=True))


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found = dict(pairs)
    if len(found) < len(pairs):
        key = Counter(key for key, _ in pairs).most_common(1)[0][0]
        raise InputError(f"the key {shorten(key)} appears twice. Rename or remove one.")
    return found


def _constant(name: str) -> float | None:
    return None if name == "NaN" else float(name)  # Python writes a table's empty cell as NaN


_DECODER = json.JSONDecoder(object_pairs_hook=_object, parse_constant=_constant)


class _Scanner:
    """Reads one JSON value after another, and keeps count of the line."""

    def __init__(self, text: str, source: str) -> None:
        self.text, self.source = text, source
        self.position, self.line = 0, 1
        self._advance(0)

    @property
    def place(self) -> str:
        return f"{self.source}, line {self.line}"

    def at_end(self) -> bool:
        return self.position == len(self.text)

    def take(self, bracket: str) -> bool:
        found = self.text.startswith(bracket, self.position)
        if found:
            self._advance(self.position + 1)
        return found

    def next_value(self) -> tuple[str, Any]:
        place = self.place
        try:
            value, end = _DECODER.raw_decode(self.text, self.position)
        except RecursionError:
            raise limits.too_deep(place) from None
        except json.JSONDecodeError as error:
            near = self.text[max(error.pos - 20, self.position) : error.pos + 20]
            raise InputError(
                f"{place}: this is not valid JSON ({error.msg.removesuffix(' at')} at line {error.lineno}, "
                f"column {error.colno}, near {near!r}). Check the quotes, commas and brackets there."
            ) from None
        except InputError as error:
            raise InputError(f"{place}: {error}") from None
        except ValueError:
            raise InputError(f"{place}: a number has too many digits. Put it in quotes.") from None
        self._advance(end)
        return place, value

    def _advance(self, end: int) -> None:
        gap = _GAP.match(self.text, end)
        assert gap is not None
        self.line += self.text.count("\n", self.position, gap.end())
        self.position = gap.end()
