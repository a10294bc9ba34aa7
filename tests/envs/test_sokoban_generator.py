import json
import os
import subprocess
import sys
from collections import Counter

import pytest

from espalier.base.errors import InputError
from espalier.base.keys import identity
from espalier.envs.sokoban import Sokoban
from espalier.envs.sokoban.board import from_rows
from espalier.envs.sokoban.distances import Distances

# Per cent of 4,000 boards from RAGEN's generator whose shortest solution has 1, 2, ... 10 and more moves.
RAGEN_LENGTHS = [8.6, 23.7, 10.0, 14.7, 17.2, 10.6, 6.0, 5.4, 2.2, 1.1, 0.6]


def boards(count, **values):
    env = Sokoban(Sokoban.Settings(**values))
    return [env.generate(seed) for seed in range(count)]


def solution_length(rows):
    board, state = from_rows(rows)
    return Distances(board, 100_000, "").table[state]


def test_solution_lengths_match_ragen():
    lengths = [solution_length(rows) for rows in boards(10_000)]
    counts = Counter(min(length, 11) for length in lengths)
    assert [counts[length] / 100 for length in range(1, 12)] == pytest.approx(RAGEN_LENGTHS, abs=1.5)
    assert sum(lengths) / len(lengths) == pytest.approx(4.17, abs=0.15)


@pytest.mark.parametrize("hash_seed", ["1", "2"])
def test_a_seed_gives_the_same_board_in_every_process(hash_seed):
    code = (
        "import json; from espalier.envs.sokoban import Sokoban; env = Sokoban(Sokoban.Settings());"
        "print(json.dumps([env.generate(seed) for seed in range(200)]))"
    )
    output = subprocess.check_output(
        [sys.executable, "-c", code], env=os.environ | {"PYTHONHASHSEED": hash_seed}
    )
    assert json.loads(output) == boards(200)


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ({}, "09c7a1e90f3d118b"),
        ({"size": 7, "boxes": 2}, "7d71bc39a76ff759"),
        ({"min_solution": 3, "max_solution": 5}, "0cd6633a0552f706"),
    ],
)
def test_seeds_keep_their_boards(values, expected):
    # Recorded scores are comparable only while this holds.
    assert identity(boards(20, **values)) == expected


@pytest.mark.parametrize(("size", "boxes"), [(5, 1), (6, 2), (8, 2)])
def test_boards_are_walled_solvable_and_start_with_no_box_placed(size, boxes):
    for rows in boards(10, size=size, boxes=boxes):
        assert [len(row) for row in rows] == [size] * size
        assert set(rows[0] + rows[-1] + "".join(row[0] + row[-1] for row in rows)) == {"#"}
        assert "".join(rows).count("$") == boxes
        assert solution_length(rows) >= boxes


def test_solution_length_filter():
    assert {solution_length(rows) for rows in boards(60, min_solution=3, max_solution=5)} == {3, 4, 5}


@pytest.mark.parametrize(
    ("values", "message"),
    [({"size": 5, "min_solution": 40}, "they took 1 to"), ({"size": 5, "boxes": 9}, "lower env.boxes")],
)
def test_impossible_boards_fail_the_check(values, message):
    with pytest.raises(InputError, match=message):
        Sokoban(Sokoban.Settings(**values)).check(training=True)
