"""The rules of the game. A cell is `row * width + column`, and a set of cells is a bit mask."""

import functools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

MOVES = ("up", "down", "left", "right")
MOVE_REWARD = -0.1
TARGET_REWARD = 1.0
SOLVED_REWARD = 10.0


class Tiles(NamedTuple):
    """What to draw for each kind of cell."""

    wall: str
    floor: str
    target: str
    box: str
    box_on_target: str
    player: str
    player_on_target: str


XSB = Tiles("#", " ", ".", "$", "*", "@", "+")


class State(NamedTuple):
    """All that a move can change."""

    player: int
    boxes: int


def mask_of(cells: Iterable[int]) -> int:
    return sum(1 << cell for cell in cells)


def cells_of(mask: int) -> list[int]:
    """The cells of a mask, in reading order."""
    cells = []
    while mask:
        cells.append((mask & -mask).bit_length() - 1)
        mask &= mask - 1
    return cells


class Board:
    """All that stays the same during an episode. Walls must enclose the player."""

    def __init__(self, height: int, width: int, floor: frozenset[int], targets: int) -> None:
        self.height = height
        self.width = width
        self.floor = floor
        self.targets = targets
        self.strides = dict(zip(MOVES, (-width, width, -1, 1), strict=True))

    def position(self, cell: int) -> tuple[int, int]:
        return divmod(cell, self.width)

    def manhattan(self, first: int, second: int) -> int:
        width = self.width
        return abs(first // width - second // width) + abs(first % width - second % width)

    def is_free(self, cell: int, boxes: int) -> bool:
        return cell in self.floor and not boxes >> cell & 1

    def is_solved(self, state: State) -> bool:
        return state.boxes == self.targets

    def move(self, state: State, move: str) -> State:
        """The state after a move, which is the same state if the move is blocked."""
        stride = self.strides[move]
        ahead = state.player + stride
        if self.is_free(ahead, state.boxes):
            return State(ahead, state.boxes)
        if ahead in self.floor and self.is_free(ahead + stride, state.boxes):
            return State(ahead, state.boxes ^ (1 << ahead) ^ (1 << ahead + stride))
        return state

    def reward(self, before: State, after: State) -> float:
        """The game's reward for one move."""
        placed = (after.boxes & self.targets).bit_count() - (before.boxes & self.targets).bit_count()
        return MOVE_REWARD + TARGET_REWARD * placed + SOLVED_REWARD * self.is_solved(after)

    def draw(self, state: State, tiles: Tiles) -> list[list[str]]:
        """The tile of every cell, row by row."""
        drawn = [tiles.wall] * (self.height * self.width)
        for cell in self.floor:
            drawn[cell] = tiles.floor
        for cell in cells_of(self.targets):
            drawn[cell] = tiles.target
        for cell in cells_of(state.boxes):
            drawn[cell] = tiles.box_on_target if self.targets >> cell & 1 else tiles.box
        drawn[state.player] = tiles.player_on_target if self.targets >> state.player & 1 else tiles.player
        return [drawn[start : start + self.width] for start in range(0, len(drawn), self.width)]


def to_rows(board: Board, state: State) -> list[str]:
    """A problem's content: a rectangle of XSB rows, so that equal boards have equal content."""
    return ["".join(row) for row in board.draw(state, XSB)]


def from_rows(rows: Sequence[str]) -> tuple[Board, State]:
    """The inverse of `to_rows`. Episodes and forks of one problem share the board."""
    return _parse(tuple(rows))


@functools.lru_cache(maxsize=1024)
def _parse(rows: tuple[str, ...]) -> tuple[Board, State]:
    tiles = "".join(rows)

    def holding(*wanted: str) -> list[int]:
        return [cell for cell, tile in enumerate(tiles) if tile in wanted]

    floor = frozenset(range(len(tiles))).difference(holding(XSB.wall))
    targets = mask_of(holding(XSB.target, XSB.box_on_target, XSB.player_on_target))
    (player,) = holding(XSB.player, XSB.player_on_target)
    boxes = mask_of(holding(XSB.box, XSB.box_on_target))
    return Board(len(rows), len(rows[0]), floor, targets), State(player, boxes)
