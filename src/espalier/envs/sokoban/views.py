"""A state as text."""

import functools

from espalier.envs.sokoban.board import Board, State, Tiles, cells_of
from espalier.envs.sokoban.settings import View


@functools.lru_cache(maxsize=4096)  # the episodes of a group pass through the same few states
def show(view: View, board: Board, state: State, tiles: Tiles) -> str:
    match view:
        case "grid":
            return _grid(board, state, tiles)
        case "coord":
            return _coordinates(board, state)
        case "grid_coord":
            return f"{_coordinates(board, state)}\n{_grid(board, state, tiles)}"
        case "interior":
            # A space before the first cell too, or a tokenizer would give that column tokens of its own.
            return "\n".join(" " + " ".join(row[1:-1]) for row in board.draw(state, tiles)[1:-1])
        case "relative":
            return _relative(board, state)


def _grid(board: Board, state: State, tiles: Tiles) -> str:
    return "\n".join("".join(row) for row in board.draw(state, tiles))


def _coordinates(board: Board, state: State) -> str:
    masks = {
        "Targets": board.targets,
        "Boxes": state.boxes & ~board.targets,
        "Boxes on target": state.boxes & board.targets,
        "Player": 1 << state.player,
    }
    lines = [f"Board size: {board.height} rows x {board.width} columns"]
    for label, mask in masks.items():
        if mask:
            lines.append(f"{label}: {', '.join(str(board.position(cell)) for cell in cells_of(mask))}")
    return "\n".join(lines)


def _relative(board: Board, state: State) -> str:
    walls = [move for move, stride in board.strides.items() if state.player + stride not in board.floor]
    sentences = [f"Walls {' '.join(walls) or 'none'}."]
    empty_targets = cells_of(board.targets & ~state.boxes)
    for box in sorted(cells_of(state.boxes), key=functools.partial(board.manhattan, state.player)):
        placed = board.targets >> box & 1
        target = box if placed else min(empty_targets, key=functools.partial(board.manhattan, box))
        sentences.append(f"Box {_offset(board, state.player, box)}. Target {_offset(board, box, target)}.")
    return " ".join(sentences)


def _offset(board: Board, origin: int, cell: int) -> str:
    (origin_row, origin_column), (row, column) = board.position(origin), board.position(cell)
    down, right = row - origin_row, column - origin_column
    return " ".join(["up"] * -down + ["down"] * down + ["left"] * -right + ["right"] * right) or "here"
