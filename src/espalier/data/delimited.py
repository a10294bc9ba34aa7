"""CSV and TSV, as spreadsheets and editors save them. Every cell is text."""

import logging
import re
from collections.abc import Iterator
from itertools import chain, islice, pairwise

from espalier.base.errors import InputError
from espalier.data import limits
from espalier.data.decimals import with_decimal_points
from espalier.data.layout import Layout, find_layout, sample
from espalier.data.records import Record, split_records
from espalier.data.table import RawRow, column_name, name_columns, shorten

_log = logging.getLogger(__name__)

_TOTALS = ("total", "totals", "grand total", "sum")
_AFTER_A_SPACE = re.compile(r' +"[^"].*" *')


def read_delimited(text: str, source: str) -> Iterator[RawRow]:
    declared = re.match(r'"?sep=([^\w\n"])"?[,;\t ]*(?=\n)', text, re.IGNORECASE)
    text = text[declared.end() :] if declared else text
    layout = find_layout(text, source, declared[1] if declared else None)
    for title in layout.titles:
        _log.warning(
            "%s, line %d: skipped the title %s.", source, title.line, shorten(" ".join(title.filled))
        )
    if text.count("\n") > limits.MAX_ROWS:  # counting alone is quick
        records = split_records(text, layout.separator, "", is_padded=_is_padded(text, layout))
        limits.check_num_rows(source, sum(record.line > layout.header.line for record in records))
    rows = _rows(text, layout, source)
    if layout.separator == ";":
        return iter(with_decimal_points(list(islice(rows, limits.MAX_ROWS + 1))))
    return rows


def _rows(text: str, layout: Layout, source: str) -> Iterator[RawRow]:
    header = layout.header
    headings = {index: cell for index, cell in enumerate(header.cells) if cell.strip()}
    limits.check_num_columns(f"{source}, line {header.line}", len(headings))
    names = list(name_columns(f"{source}, line {header.line}", headings.values()))
    is_padded, width = _is_padded(text, layout), header.width
    every = split_records(text, layout.separator, source, is_padded=is_padded)
    records = (one for one in every if one.line > header.line)
    for record in _without_total(records, source) if len(names) > 1 else records:
        place = f"{source}, line {record.line}"
        if len(names) > 1 and _repeats_header(record, names):
            _log.warning("%s: skipped a repeat of the header.", place)
            continue
        _check_cells(record, headings, width, place, text)
        cells = [cell.strip(" ") for cell in record.cells] if is_padded else record.cells
        yield place, {heading: cells[index] for index, heading in headings.items()}


def _without_total(records: Iterator[Record], source: str) -> Iterator[Record]:
    """A last row that starts with such a word is a total, unless another row starts with it too."""
    words = set[str]()
    for record, following in pairwise(chain(records, [None])):
        assert record is not None
        word = record.filled[0].lower().rstrip(": ")
        if following is None and word in _TOTALS and words and word not in words:
            _log.warning("%s, line %d: skipped the total.", source, record.line)
        else:
            words.add(word if word in _TOTALS else "")
            yield record


def _is_padded(text: str, layout: Layout) -> bool:
    """Whether spaces beside the separators are layout. Otherwise they belong to the prompts."""
    records = [
        one for one in sample(text, layout.separator, is_padded=False) if one.line >= layout.header.line
    ]
    in_header, *below = [any(cell != cell.strip(" ") for cell in one.cells) for one in records] or [False]
    return in_header and 2 * sum(below) >= len(below)


def _repeats_header(record: Record, names: list[str]) -> bool:
    cells = record.filled
    return len(cells) == len(names) and all(column_name(c) == n for c, n in zip(cells, names, strict=True))


def _check_cells(record: Record, headings: dict[int, str], width: int, place: str, text: str) -> None:
    if len(record.cells) < width:
        raise InputError(
            f"{place}: the row {shorten(record.cells)} has {len(record.cells)} of the header's {width} "
            "cells. Add the missing cells, and put a cell that spans lines in quotes."
        )
    for index, cell in enumerate(record.cells):
        if _AFTER_A_SPACE.fullmatch(cell) and cell in text:  # within quotes, its own would be doubled
            raise InputError(
                f"{place}: a space stands before the quotes of {shorten(cell)}, which makes them part of the "
                "text. Remove it, or put a space after each separator of the header too."
            )
        is_row_number = index == 0 and cell.isdecimal()  # pandas and R write one, with no heading
        if index not in headings and cell.strip() and not is_row_number:
            raise InputError(
                f"{place}: the value {shorten(cell)} is in column {index + 1}, which has no name. "
                "Put a cell that holds the separator in quotes, or name every column in a header of one line."
            )
