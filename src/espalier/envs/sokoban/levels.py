"""Level files in XSB notation, which Boxoban uses too."""

import itertools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from espalier.base.errors import InputError
from espalier.data.text import read_text
from espalier.envs.sokoban.board import XSB

MAX_SIDE = 100
SUFFIXES = (".xsb", ".sok", ".txt")
LEGEND = "# wall, space or - or _ floor, . target, $ box, * box on target, @ player, + player on target"

_FLOORS = str.maketrans("-_\u00a0", "   ")
_SYMBOLS = frozenset(XSB)
_PLAYERS = (XSB.player, XSB.player_on_target)
_COMMENT_BLOCK = re.compile(r"^comment:(?:(?!^comment:).)*?^comment[-_]end", re.I | re.M | re.S)
_WORD = re.compile(r"(?![pbPBXOS]{3})[^\W\d]{3}")  # other notations draw with those letters
_WALLED_PIECE = re.compile(r"\s*#[ #.*+]*[@$][ #.*+@$]*#")
_RUN_LENGTH = re.compile(r"[\d|()]")


class _Row(NamedTuple):
    line: int
    text: str


def read_levels(source: str) -> list[tuple[str, list[str]]]:
    """The place and the rows of each level in a file, or in the level files of a folder."""
    path = Path(source).expanduser()
    return [level for file in (_level_files(path) if path.is_dir() else [path]) for level in _read(file)]


def _level_files(folder: Path) -> list[Path]:
    files = [
        file
        for file in sorted(folder.iterdir())
        if file.is_file()
        and file.suffix.lower() in SUFFIXES
        and not file.name.lower().startswith((".", "readme", "license", "licence"))
    ]
    if not files:
        raise InputError(
            f"{folder} has no file that ends in {', '.join(SUFFIXES)}. "
            "Subfolders are not searched: name a level file, or the folder that holds it."
        )
    return files


def _read(path: Path) -> list[tuple[str, list[str]]]:
    levels = [(f"{path}, line {rows[0].line}", _level(path, rows)) for rows in _blocks(read_text(path))]
    if not levels:
        raise InputError(f"{path} holds no Sokoban level. Draw one row to a line, with {LEGEND}.")
    return levels


def _blocks(text: str) -> Iterator[list[_Row]]:
    """The runs of lines that draw a board. Any other line separates two levels."""
    text = _COMMENT_BLOCK.sub(lambda comment: "\n" * comment[0].count("\n"), text).translate(_FLOORS)
    lines = (_Row(number, line.partition(";")[0].rstrip()) for number, line in enumerate(text.split("\n"), 1))
    for drawn, group in itertools.groupby(lines, key=lambda row: _is_drawn(row.text)):
        rows = list(group)
        is_rule = len(rows) == 1 and set(rows[0].text.strip()) == {XSB.wall}
        if drawn and not is_rule:
            yield rows


def _is_drawn(line: str) -> bool:
    """Whether a line is meant as a row. A row with a typo must count, so that it is reported."""
    if _WALLED_PIECE.match(line):
        return True
    if XSB.wall not in line or _WORD.search(line):
        return False
    if _SYMBOLS.issuperset(line.strip()) or XSB.player in line or XSB.box in line:
        return True
    inner = line.lstrip(" \t(0123456789").rstrip(" |)")
    return inner.startswith(XSB.wall) and inner.endswith(XSB.wall)


def _level(path: Path, rows: list[_Row]) -> list[str]:
    """A checked level in the generator's form: a rectangle that is wall wherever the player cannot go."""

    def error(row: int, problem: str) -> InputError:
        return InputError(f"{path}, line {rows[row].line}: {problem}")

    indent = _shared_indent([text for _, text in rows])
    texts = [text[indent:] for _, text in rows]
    height, width = len(texts), max(map(len, texts))
    for row, text in enumerate(texts):
        if problem := _symbol_problem(text):
            raise error(row, problem)
    if max(height, width) > MAX_SIDE:
        raise error(
            0,
            f"the level has {height} rows and {width} columns, past the limit of {MAX_SIDE} each. "
            "Shrink or remove it.",
        )
    tiles = {(r, c): tile for r, text in enumerate(texts) for c, tile in enumerate(text.ljust(width))}

    players = [cell for cell, tile in tiles.items() if tile in _PLAYERS]
    if not players:
        raise error(0, "the level has no player. Add one @, or remove any blank or text line inside it.")
    if len(players) > 1:
        raise error(players[1][0], "a second player. Keep one @ or +, and put a blank line between levels.")

    inside, frontier = set(players), players.copy()
    for row, column in frontier:
        if row in (0, height - 1) or not 0 < column < len(texts[row]) - 1:
            fix = "Close it with #"
            if row in (0, height - 1):
                side = "above" if row == 0 else "below"
                fix += f", or remove the line {side} if it cuts the level in two"
            raise error(row, f"the wall is open at column {indent + column + 1}. {fix}.")
        for cell in ((row - 1, column), (row + 1, column), (row, column - 1), (row, column + 1)):
            if tiles[cell] != XSB.wall and cell not in inside:
                inside.add(cell)
                frontier.append(cell)

    if problem := _count_problem("".join(texts)):
        raise error(0, problem)
    for (row, column), tile in tiles.items():
        if (row, column) in inside:
            continue
        if tile in (XSB.box, XSB.target):
            raise error(
                row,
                f"the {tile} at column {indent + column + 1} is walled off. Open a way to it, or move it.",
            )
        tiles[row, column] = XSB.wall  # authors decorate with floor, and with boxes on targets, out of reach
    return ["".join(tiles[row, column] for column in range(width)) for row in range(height)]


def _shared_indent(texts: list[str]) -> int:
    columns = zip(*texts, strict=False)
    margin = itertools.takewhile(lambda column: len(set(column)) == 1 and column[0].isspace(), columns)
    return len(list(margin))


def _symbol_problem(text: str) -> str | None:
    unknown = next((symbol for symbol in text if symbol not in _SYMBOLS), None)
    if unknown is None:
        return None
    if unknown == "\t":
        return "a tab has no fixed width. Replace it with spaces."
    if _RUN_LENGTH.match(unknown):
        return f"{unknown!r} belongs to run-length encoding, which is not read. Write each row out in full."
    return f"{unknown!r} is not a Sokoban symbol. Use {LEGEND}."


def _count_problem(tiles: str) -> str | None:
    placed = tiles.count(XSB.box_on_target)
    boxes = placed + tiles.count(XSB.box)
    targets = placed + tiles.count(XSB.target) + tiles.count(XSB.player_on_target)
    if boxes != targets:
        return f"the level's boxes ({boxes}) and targets ({targets}) differ in number. Make them equal."
    if boxes == placed:
        return "the level is already solved, as no box is off a target. Add a $ and a ., or remove the level."
    return None
