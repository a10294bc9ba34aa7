"""Boards from seeds, by the method of gym-sokoban and RAGEN: carve a room, then play it backwards."""

from random import Random
from typing import NamedTuple

from espalier.base.errors import InputError
from espalier.envs.sokoban.board import Board, State, mask_of, to_rows
from espalier.envs.sokoban.distances import Distances
from espalier.envs.sokoban.settings import SokobanSettings

NORTH, SOUTH, WEST, EAST, SOUTH_WEST = (-1, 0), (1, 0), (0, -1), (0, 1), (1, -1)
HEADINGS = (NORTH, SOUTH, WEST, EAST)
STAMPS = ((WEST, EAST), (NORTH, SOUTH), (WEST, SOUTH), (WEST, SOUTH, SOUTH_WEST), (EAST, SOUTH))
TURN_PROBABILITY = 0.35
SEARCH_DEPTH = 300
SEARCH_STATES = 300_000

# Giving up is decided by work done, never by the clock, so that it is the same on every machine.
MAX_ATTEMPTS = 10_000
MAX_SEARCHED_STATES = 3_000_000


class _Scramble(NamedTuple):
    state: State | None
    displacement: int
    searched: int


def generate(seed: int, settings: SokobanSettings) -> list[str]:
    rng = Random(seed)
    filtered = settings.min_solution > 1 or settings.max_solution is not None
    attempts = searched = 0
    lengths: set[int] = set()
    while attempts < MAX_ATTEMPTS and searched < MAX_SEARCHED_STATES:
        attempts += 1
        floor = _carve(settings.size, rng)
        if len(floor) < settings.boxes + 2:
            continue
        player, *targets = rng.sample(sorted(floor), settings.boxes + 1)
        board = Board(settings.size, settings.size, floor, mask_of(targets))
        scramble = _play_backwards(board, player, tuple(targets))
        searched += scramble.searched
        if scramble.state is None:
            continue
        state = scramble.state
        if rng.random() < (0.8 if scramble.displacement == 1 else 0.5):
            state = _wander(board, state, rng)
        if not filtered:
            return to_rows(board, state)
        distances = Distances(board, settings.max_states, f"A board from seed {seed}")
        searched += len(distances.table)
        length = distances[state]
        if settings.min_solution <= length <= (settings.max_solution or length):
            return to_rows(board, state)
        lengths.add(length)
    failure = f"No board with env.size={settings.size} and env.boxes={settings.boxes} in {attempts:,} tries"
    if not lengths:
        raise InputError(f"{failure} could be played. Raise env.size or lower env.boxes.")
    raise InputError(
        f"{failure} passed the solution-length filter: they took {min(lengths)} to {max(lengths)} moves. "
        "Widen the range from env.min_solution to env.max_solution, or change the size or the boxes."
    )


def _carve(size: int, rng: Random) -> frozenset[int]:
    """The floor that a random walk opens in solid wall."""
    last = size - 2
    row, column = rng.randint(1, size - 1), rng.randint(1, size - 1)
    heading = rng.choice(HEADINGS)
    floor = set()
    for _ in range(int(1.7 * 2 * size)):
        if rng.random() < TURN_PROBABILITY:
            heading = rng.choice(HEADINGS)
        row, column = min(max(row + heading[0], 1), last), min(max(column + heading[1], 1), last)
        floor.add(row * size + column)
        for down, right in rng.choice(STAMPS):
            if 1 <= row + down <= last and 1 <= column + right <= last:
                floor.add((row + down) * size + column + right)
    return frozenset(floor)


def _play_backwards(board: Board, player: int, targets: tuple[int, ...]) -> _Scramble:
    """The first best state of a depth-first search in which the player pulls boxes off their targets."""
    best, best_score, best_displacement = None, 0, 0
    seen: set[tuple[int, int]] = set()
    strides = list(reversed(board.strides.values()))  # so that the stack yields them in order
    stack = [(player, board.targets, targets, -1, 0, 0)]
    while stack and len(seen) < SEARCH_STATES:
        player, mask, boxes, last_pulled, changes, depth = stack.pop()
        if depth >= SEARCH_DEPTH or (player, mask) in seen:
            continue
        seen.add((player, mask))
        if not (mask | 1 << player) & board.targets:
            displacement = sum(map(board.manhattan, boxes, targets))
            if displacement * changes > best_score:
                best, best_score, best_displacement = (
                    State(player, mask),
                    displacement * changes,
                    displacement,
                )
        for stride in strides:
            ahead, behind = player + stride, player - stride
            if not board.is_free(ahead, mask):
                continue
            if mask >> behind & 1:
                pulled = boxes.index(behind)
                moved = (*boxes[:pulled], player, *boxes[pulled + 1 :])
                moved_mask = mask ^ (1 << behind) ^ (1 << player)
                stack.append((ahead, moved_mask, moved, pulled, changes + (pulled != last_pulled), depth + 1))
            else:
                stack.append((ahead, mask, boxes, last_pulled, changes, depth + 1))
    return _Scramble(best, best_displacement, len(seen))


def _wander(board: Board, state: State, rng: Random) -> State:
    """Walk up to three cells, so that the first push is not always at hand."""
    path = [state.player]
    for _ in range(3):
        around = (path[-1] + stride for stride in board.strides.values())
        options = [cell for cell in around if board.is_free(cell, state.boxes) and cell not in path]
        if not options:
            break
        path.append(rng.choice(options))
        if rng.random() >= 0.5:
            break
    return State(path[-1], state.boxes)
