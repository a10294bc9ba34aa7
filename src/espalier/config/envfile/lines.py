"""Reads a `.env` file. It is parsed, and never executed."""

import io
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from dotenv.parser import parse_stream

from espalier.base.errors import InputError
from espalier.config.files import MAX_BYTES, Entry
from espalier.data.text import read_text

_VARIABLE = re.compile(r"\\\$|\$(?:([A-Za-z_]\w*)|\{([A-Za-z_]\w*)(?::?-([^{}]*))?\})")
_COMMAND = re.compile(r"(?<!\\)(\$\(|`)")
_MODULES = re.compile(r"^[ \t]*TEMPLATE_MODULES=\(((?:#.*|[^#)])*+)\)", re.MULTILINE)
SECRET = "WANDB_API_KEY"


@dataclass(frozen=True)
class Lines:
    entries: dict[str, Entry]
    used: set[str]
    """The names that a line refers to."""


def read_lines(path: Path, below: Mapping[str, str], above: Mapping[str, str]) -> Lines:
    """`$NAME` is looked up in `above`, then in the lines so far, then in `below`."""
    if path.is_file() and path.stat().st_size > MAX_BYTES:
        raise InputError(f"{path} is over 1 MB, too large for a run file. Put data in a file of its own.")
    lines, own = Lines({}, set()), dict[str, str]()
    for binding in parse_stream(io.StringIO(_MODULES.sub(_on_one_line, read_text(path)))):
        text = binding.original.string
        number = binding.original.line + text[: len(text) - len(text.lstrip())].count("\n")
        place, name, value = f"{path}, line {number}", binding.key, binding.value
        if name is None and not binding.error:
            continue
        if name is None or value is None or not name.isidentifier():
            raise InputError(f"{place} is not KEY=VALUE. This file is read, never run, so remove the line.")
        if name == SECRET:
            if value in ("", f"${SECRET}", f"${{{SECRET}}}", f"${{{SECRET}:-}}"):
                continue
            raise InputError(f"{place}: {SECRET} comes only from the environment. Remove it from the file.")
        if not text.partition("=")[2].lstrip().startswith("'"):
            value = _expanded(value, {**below, **own, **above}, lines.used, place)
        own[name], lines.entries[name] = value, Entry(value, place, path.absolute().parent, is_typed=False)
    return lines


def _on_one_line(array: re.Match[str]) -> str:
    """The one shell array that Lego-RL's files hold. Later lines keep their numbers."""
    words = re.sub(r"""#.*|["']""", "", array[1]).split()
    return f"TEMPLATE_MODULES='{' '.join(words)}'" + "\n" * array[0].count("\n")


def _expanded(value: str, known: Mapping[str, str], used: set[str], place: str) -> str:
    def fill(match: re.Match[str]) -> str:
        if (name := match[1] or match[2]) is None:
            return "$"
        used.add(name)
        if name == SECRET or (name not in known and match[3] is None):
            raise InputError(f"{place}: ${name} is not available. Set it, or put the value in single quotes.")
        return known.get(name) or _VARIABLE.sub(fill, match[3] or "")

    if _COMMAND.search(value):
        raise InputError(
            f"{place} holds a command, which is never run. Write its result, or use single quotes."
        )
    if len(value := _VARIABLE.sub(fill, value)) > MAX_BYTES:
        raise InputError(f"{place} expands to over 1 MB. Shorten it.")
    return value
