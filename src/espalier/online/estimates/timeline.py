"""A log as a candidate may meet it: no feedback before it arrived, and no action before it was added."""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import accumulate

from espalier.online.log.rows import LogRow


def as_it_happened(rows: Sequence[LogRow]) -> list[LogRow]:
    """In the order of time, with the lessons numbered anew.

    A rebuild learns a correction in the place of what it mends, and an imported row's feedback at once.
    Here each waits for its own time too.
    """
    last = -math.inf
    times = [last := last if row.time is None else row.time for row in rows]
    order = sorted(range(len(rows)), key=times.__getitem__)
    seen = list(accumulate((row.lessons_seen for row in rows), max))
    if order != list(range(len(rows))):  # then the order of the lessons is not that of time either
        rows, times, seen = [rows[place] for place in order], sorted(times), []
    lessons = []
    for place, row in enumerate(rows):
        due = place + 1
        for index, part in enumerate(row.feedback):
            is_timed = part.time is not None and times[-1] > -math.inf
            due = max(due, bisect_left(seen, part.lesson), bisect_right(times, part.time or 0) * is_timed)
            lessons.append((due, part.lesson, place, index))
    lessons.sort()
    numbers = {one[2:]: number for number, one in enumerate(lessons, 1)}
    return [
        replace(
            row,
            lessons_seen=bisect_right(lessons, place, key=lambda one: one[0]),
            feedback=tuple(replace(p, lesson=numbers[place, n]) for n, p in enumerate(row.feedback)),
        )
        for place, row in enumerate(_with_actions_of_the_time(rows))
    ]


def _with_actions_of_the_time(rows: Sequence[LogRow]) -> Iterator[LogRow]:
    """Feedback could not name an action that was added later, so a candidate may not choose it either."""
    offered: set[str] = set()
    for row in rows:
        offered.update(row.behaviour or ())
        yield replace(row, allowed=tuple(sorted(offered))) if row.behaviour and row.allowed is None else row
        offered.update(row.named_actions())
