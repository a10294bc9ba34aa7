"""Templates in which `{column}` stands for a row's value, and JSON or LaTeX braces stand for themselves."""

import functools
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from espalier.base.errors import InputError, suggest
from espalier.data import column_name, find_column

_BRACES = re.compile(r"\{\{|\{(?P<name>[^{}\n]+)\}|[{}]")
_AFTER_LATEX_COMMAND = re.compile(r"\\[A-Za-z]{2,}(\{[^{}]*\})*\Z")
_NAME = re.compile(r" *[^\W\d][\w -]*")
_EXPRESSION = re.compile(r"(?P<column>\w+)[.\[!:]\S+")


@dataclass(frozen=True)
class _Braced:
    """Text between single braces. The row's columns decide whether it is a field."""

    text: str
    is_latex_argument: bool


def fill(template: str, values: Mapping[str, Any], key: str) -> tuple[str, list[str]]:
    """The text for one row, and the values that went into it. `key` is the setting, for messages."""
    pieces, inserted = [], []
    for piece in _parse(template):
        if isinstance(piece, str):
            pieces.append(piece)
        elif column := _column(piece, values, key):
            inserted.append(_as_text(values[column], column, key))
            pieces.append(inserted[-1])
        else:
            pieces.append("{" + piece.text + "}")
    return "".join(pieces), inserted


@functools.lru_cache(maxsize=64)
def _parse(template: str) -> tuple[str | _Braced, ...]:
    pieces: list[str | _Braced] = []
    opened: list[str] = []  # `}}` is one brace only where it closes `{{`, so nested JSON survives
    position = 0
    while match := _BRACES.search(template, position):
        pieces.append(template[position : match.start()])
        position = match.end()
        if match["name"]:
            is_argument = _AFTER_LATEX_COMMAND.search(template, 0, match.start()) is not None
            pieces.append(_Braced(match["name"], is_argument))
        elif match[0] == "}":
            pieces.append("}")
            if opened and opened.pop() == "{{" and template.startswith("}", position):
                position += 1
        else:
            pieces.append("{")
            opened.append(match[0])
    return (*pieces, template[position:])


def _column(braced: _Braced, values: Mapping[str, Any], key: str) -> str | None:
    single = "{" + braced.text + "}"
    double = "{" + single + "}"
    column = find_column(braced.text, values)
    if braced.is_latex_argument:
        if column:
            # A guess here could put the answer into the prompt.
            raise InputError(
                f"{key} has {single} after a LaTeX command, and {column} is a column. Write {double} "
                f"for the text itself, or {{{double}}} for the column's value in braces."
            )
        return None
    if column:
        return column
    if _NAME.fullmatch(braced.text):
        raise InputError(
            f"{key} uses {single}, but this row has no such column. "
            f"{suggest(column_name(braced.text), values)} For the text itself, write {double}."
        )
    if (expression := _EXPRESSION.fullmatch(braced.text)) and find_column(expression["column"], values):
        raise InputError(
            f"{key} uses {single}, but only a column's name may stand in braces. "
            f"Give that value a column of its own, or write {double} for the text itself."
        )
    return None


def _as_text(value: Any, column: str, key: str) -> str:
    if isinstance(value, list) and value and all(isinstance(item, dict) and "role" in item for item in value):
        if len(value) > 1:
            raise InputError(
                f"{key} uses the column {column}, which holds a conversation and not text. "
                "A conversation goes in the prompt column, with no env.template."
            )
        value = value[0].get("content") or ""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, sort_keys=True)
