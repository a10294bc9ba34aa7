"""Gymnasium's observations as text."""

import re
from collections.abc import Mapping

import numpy as np

from espalier.base.errors import InputError

MAX_NUMBERS = 4096

_COLOURS = ("grey", "red", "green", "yellow", "blue", "magenta", "cyan", "white")
_ESCAPE = re.compile(r"\x1b\[([0-9;?]*)([A-Za-z])")


def from_ansi(screen: str) -> str:
    """Text without escape codes. Colour can be the only mark of a state, so it is named: `[red:S]`."""
    first, *rest = _ESCAPE.split(screen)
    pieces, style = [first], ""
    for parameters, command, text in zip(rest[::3], rest[1::3], rest[2::3], strict=True):
        if command == "m":
            style = _restyle(style, [int(code) if code.isdigit() else 0 for code in parameters.split(";")])
        pieces.append(f"[{style}:{text}]" if style and text.strip("\n") else text)
    return "".join(pieces).strip("\n")


def _restyle(style: str, codes: list[int]) -> str:
    remaining = iter(codes)
    for code in remaining:
        if code in (0, 39, 49):
            style = ""
        elif code in (38, 48):  # a palette index, or red, green and blue, follows
            count = 1 if next(remaining, 5) == 5 else 3
            style = "colour " + "/".join(str(next(remaining, 0)) for _ in range(count))
        elif code // 10 in (3, 4, 9, 10):
            style = _COLOURS[code % 10 % 8]
        elif code == 7:
            style = style or "inverse"
    return style


def from_value(value: object) -> str:
    """Strings as they are, and numbers to four significant digits."""
    if isinstance(value, np.ndarray | np.generic):
        if value.size > MAX_NUMBERS:
            raise InputError(
                f"An observation of env.id holds {value.size:,} numbers, past the limit of {MAX_NUMBERS:,}. "
                "Wrap the environment so that it describes its state in text, and set env.id=file.py:Name."
            )
        return from_value(value.tolist())
    if isinstance(value, Mapping):
        return "\n".join(f"{key}: {from_value(item)}" for key, item in value.items())
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(from_value, value))}]"
    if isinstance(value, float):
        return f"{value:.4g}" if abs(value) < 1000 else f"{value:.0f}"
    return str(value)
