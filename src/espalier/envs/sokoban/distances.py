"""The fewest moves that solve each state of a board, from one search backwards."""

from collections import deque
from random import Random

from espalier.base.errors import InputError
from espalier.envs.sokoban.board import MOVES, Board, State

CACHED_STATES = 1_000_000


class Distances:
    """A table of every state that can still be solved. `place` names the board in messages."""

    def __init__(self, board: Board, max_states: int, place: str) -> None:
        self.board = board
        solved = [(cell, board.targets) for cell in board.floor if board.is_free(cell, board.targets)]
        self.table = table = dict.fromkeys(solved, 0)
        queue = deque(solved)
        strides = tuple(board.strides.values())
        while queue:
            if len(table) > max_states:
                raise InputError(
                    f"{place} has more than {max_states:,} solvable states, too many for the distance table "
                    "behind env.shaping, the solver and the solution-length filter. "
                    "Use smaller boards or fewer boxes, raise env.max_states, or go without these."
                )
            player, boxes = state = queue.popleft()
            distance = table[state] + 1
            for stride in strides:
                origin, behind = player + stride, player - stride
                if not board.is_free(origin, boxes):
                    continue
                earlier = [(origin, boxes)]
                if boxes >> behind & 1:
                    earlier.append((origin, boxes ^ (1 << behind) ^ (1 << player)))
                for found in earlier:
                    if found not in table:
                        table[found] = distance
                        queue.append(found)
        self.dead = max(table.values()) + 1

    def __getitem__(self, state: State) -> int:
        """A state that cannot be solved is one move further away than the furthest that can."""
        return self.table.get(state, self.dead)

    def solution(self, state: State, rng: Random) -> list[str]:
        """One of the shortest solutions. Empty if there is none."""
        moves: list[str] = []
        while distance := self.table.get(state):
            closer = [move for move in MOVES if self[self.board.move(state, move)] == distance - 1]
            moves.append(rng.choice(closer))
            state = self.board.move(state, moves[-1])
        return moves


class DistanceCache:
    """The newest tables. It is bounded by states, as one table can be a thousand times another's size."""

    def __init__(self, capacity: int = CACHED_STATES) -> None:
        self._capacity = capacity
        self._tables: dict[tuple[Board, int], Distances] = {}
        self._states = 0

    def get(self, board: Board, max_states: int, place: str) -> Distances:
        key = board, max_states
        if key not in self._tables:
            distances = Distances(board, max_states, place)
            self._states += len(distances.table)
            while self._tables and self._states > self._capacity:
                self._states -= len(self._tables.pop(next(iter(self._tables))).table)
            self._tables[key] = distances
        return self._tables[key]
