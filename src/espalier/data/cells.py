"""Delimited text cut into cells.

The standard `csv` module either misreads a stray quote in silence or rejects prompts that merely
begin with a quotation, and its limit on a cell's length is global to the process.
"""

import functools
import re
from collections.abc import Iterator
from dataclasses import dataclass

from espalier.base.errors import InputError
from espalier.data import limits
from espalier.data.table import shorten

NO_SEPARATOR = ""
"""For files of one column, whose lines may hold any separator."""


@dataclass(frozen=True)
class Record:
    line: int
    cells: list[str]
    follows_blank: bool

    @property
    def filled(self) -> list[str]:
        return [cell.strip() for cell in self.cells if cell.strip()]

    @property
    def width(self) -> int:
        """The number of cells up to the last one that holds something."""
        return max(index + 1 for index, cell in enumerate(self.cells) if cell.strip())


def split_records(text: str, separator: str, source: str) -> Iterator[Record]:
    """The records that are not blank. One spans several lines if a quoted cell does."""
    start, line, follows_blank = 0, 1, False
    blank_lines = re.compile(rf"[\s{re.escape(separator)}]*\n")
    while start < len(text):
        if gap := blank_lines.match(text, start):
            start, line, follows_blank = gap.end(), line + text.count("\n", start, gap.end()), True
        place = f"{source}, line {line}"
        end = text.find("\n", start)
        end = len(text) if end < 0 else end
        limits.check_row_length(place, end - start)
        if text.find('"', start, end) >= 0:
            cells, end = _split_quoted(text, start, separator, place)
        else:
            cells = text[start:end].split(separator) if separator else [text[start:end]]
        is_blank = not "".join(cells).strip()
        if not is_blank:
            yield Record(line, cells, follows_blank)
        start, line, follows_blank = end + 1, line + 1 + text.count("\n", start, end), is_blank


def count_records(text: str, separator: str) -> int:
    """About how many records `split_records` would give, in a fraction of its time."""
    ends = re.escape(separator) + r"\n"
    cell = rf'(?> *+"(?:[^"]++|"")*+" *(?=[{ends}]|\Z)|[^{ends}]*)'
    more = f"(?:{re.escape(separator)}{cell})*+" if separator else ""
    return re.subn(rf"[\s{ends}]*+(?:\Z|{cell}{more})", "", text)[1] - 2  # the end may match twice


def _split_quoted(text: str, start: int, separator: str, place: str) -> tuple[list[str], int]:
    cells = []
    while True:
        match = _cell_pattern(separator).match(text, start)
        assert match is not None
        if match["quoted"] is not None:
            cells.append(match["quoted"].replace('""', '"'))
        elif _is_broken(match["bare"], separator):
            raise InputError(
                f"{place}: the quotes in {shorten(match['bare'])} do not close around the cell. "
                'Put the whole cell in quotes, and write each quote inside it twice ("").'
            )
        else:
            cells.append(match["bare"])
        if match.end() == len(text) or text[match.end()] == "\n":
            return cells, match.end()
        start = match.end() + 1


@functools.cache
def _cell_pattern(separator: str) -> re.Pattern[str]:
    ends = re.escape(separator) + r"\n"
    return re.compile(rf' *+"(?P<quoted>(?:[^"]++|"")*+)" *(?=[{ends}]|\Z)|(?P<bare>[^{ends}]*)')


def _is_broken(bare: str, separator: str) -> bool:
    """Whether a cell that opens with a quote is bad quoting, as against text that begins with a quotation."""
    cell = bare.strip()
    if not cell.startswith('"'):
        return False
    if cell.count('"') % 2 or '\\"' in cell:
        return True
    if separator == NO_SEPARATOR:
        return re.match(r'"[^"]*"[,;\t]\S', cell) is not None
    return separator != "\t" and cell.endswith('"')
