"""Finds episodes, newest first. It reads a step at a time, so a run's size does not delay its first page."""

import json
import time
from collections.abc import Callable, Iterable, Iterator
from decimal import ROUND_HALF_UP, Context
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from numpy.typing import NDArray

from espalier.base.errors import InputError
from espalier.base.settings import Settings
from espalier.view.notes import searched_texts
from espalier.view.timeline import ViewedRun
from espalier.view.transcripts import label_of, texts_of

PAGE = 50
UNREADABLE = (InputError, OSError, pa.ArrowException)
_SECONDS = 0.7
_PREVIEW = 160
_COLUMNS = [
    *("id", "parent", "group", "role", "text", "truncated"),
    *("reward", "rewards", "ending", "error", "success", "messages"),
]
_LATER_COLUMNS = ["part", "notes"]
"""The first traces lack them."""
Mask = NDArray[np.bool_]


class Query(Settings):
    rollback: int = 0
    """The number of a rollback, for the episodes that it undid."""
    first_step: int = 0
    last_step: int | None = None
    min_reward: float | None = None
    max_reward: float | None = None
    result: Literal["solved", "unsolved", "failed", "unscored", "cut"] | None = None
    ending: str | None = None
    role: str | None = None
    text: str | None = None
    """In a reply, in what the agent was told, or in a note, such as the tests' output."""
    skip: int = 0
    """The matches in `last_step` that an earlier page had."""


def find_episodes(run: ViewedRun, query: Query) -> dict[str, Any]:
    """A page, or what was found in a moment. `next` holds the changes to the query that go on from there."""
    traces = run.traces(query.rollback)
    steps = [s for s in traces if query.first_step <= s and (query.last_step is None or s <= query.last_step)]
    page: dict[str, Any] = {"episodes": [], "endings": set(), "roles": set(), "unreadable": [], "next": None}
    deadline, episodes = time.monotonic() + _SECONDS, page["episodes"]
    for step in reversed(steps):
        skip = query.skip if step == query.last_step else 0
        if len(episodes) == PAGE or (time.monotonic() > deadline and step != steps[-1]):
            page["next"] = {"last_step": step, "skip": 0}
            break
        try:
            table = StepTable(traces[step].path)
            matches = table.matching(query)
        except UNREADABLE:
            page["unreadable"].append(step)
            continue
        page["endings"].update(table.distinct("ending") - {"playout"})
        page["roles"].update(table.distinct("role"))
        taken = matches[skip : skip + PAGE - len(episodes)]
        episodes += [{"step": step, "rollback": query.rollback, **table.describe(index)} for index in taken]
        if skip + len(taken) < len(matches):
            page["next"] = {"last_step": step, "skip": skip + len(taken)}
            break
    return page | {name: sorted(page[name]) for name in ("endings", "roles")}


class StepTable:
    """The episodes of one trace file, as columns."""

    def __init__(self, path: Path) -> None:
        with pq.ParquetFile(path) as file:
            table = file.read(_COLUMNS + _LATER_COLUMNS, use_threads=False)
        if missing := set(_COLUMNS) - set(table.column_names):
            raise InputError(f"{path} has no column {min(missing)}.")
        for name in set(_LATER_COLUMNS) - set(table.column_names):
            table = table.append_column(name, pa.nulls(len(table), pa.string()))
        self._table = table
        parents = pc.index_in(table["parent"], table["id"]).fill_null(-1).to_numpy()
        self._parents = np.where(parents < np.arange(len(parents)), parents, -1)  # so no path is a circle
        is_end = ~self._equals("ending", "playout")
        is_end[self._parents[self._parents >= 0]] = False
        self._ends = np.flatnonzero(is_end)
        self.returns = self._summed(table["reward"].to_numpy())
        """NaN where an episode is unscored."""
        is_scored, is_solved = ~np.isnan(self.returns), _mask(table["success"])[self._ends]
        self._results = {
            "solved": is_solved,
            "unsolved": is_scored & ~is_solved,
            "failed": is_scored & _mask(table["error"].is_valid())[self._ends],
            "unscored": ~is_scored,
            "cut": self._anywhere(_mask(table["truncated"])),
        }

    def matching(self, query: Query) -> NDArray[np.intp]:
        """Letter case never matters, and a return is within a bound if its shown, rounded figure is."""
        kept = self._results[query.result].copy() if query.result else np.ones(len(self._ends), dtype=bool)
        if query.min_reward is not None:
            kept &= np.maximum(self.returns, _as_shown(self.returns)) >= query.min_reward - 1e-9
        if query.max_reward is not None:
            kept &= np.minimum(self.returns, _as_shown(self.returns)) <= query.max_reward + 1e-9
        if query.ending:
            kept &= self._equals("ending", query.ending)[self._ends]
        if query.role:
            kept &= self._anywhere(self._equals("role", query.role))
        if query.text:
            in_json = self._says("messages", query.text, texts_of)
            in_json |= self._says("notes", query.text, searched_texts)
            kept &= self._anywhere(self._contains("text", query.text) | in_json)
        return np.flatnonzero(kept)

    def describe(self, index: int) -> dict[str, Any]:
        path = list(self._path(self._ends[index]))
        (last,) = self._table.slice(path[0], 1).to_pylist()
        said = " · ".join(self._label(row) for row in path[:-30:-1])
        told = json.loads(self._table["messages"][path[-1]].as_py())[-1:]
        return {name: last[name] for name in ("id", "group", "part", "ending", "success")} | {
            "reward": None if np.isnan(self.returns[index]) else float(self.returns[index]),
            "has_rewards": any(self._table["rewards"][row].as_py() != [] for row in path),
            **{name: bool(self._results[name][index]) for name in ("failed", "cut")},
            "turns": len(path),
            "prompt": " ".join(texts_of(told)).strip()[:_PREVIEW],
            "preview": said[:_PREVIEW],
        }

    def distinct(self, column: str) -> set[str]:
        return set(self._table[column].unique().drop_null().to_pylist())

    def _label(self, row: int) -> str:
        text, notes = (self._table[name][row].as_py() for name in ("text", "notes"))
        return label_of(text, json.loads(notes or "{}"))[:_PREVIEW]

    def _path(self, row: int) -> Iterator[int]:
        while row >= 0:
            yield int(row)
            row = self._parents[row]

    def _summed(self, values: NDArray[Any]) -> NDArray[np.float64]:
        """Over the decisions of each episode."""
        totals, episodes, rows = np.zeros(len(self._ends)), np.arange(len(self._ends)), self._ends
        while len(rows):
            totals[episodes] += values[rows]
            goes_on = self._parents[rows] >= 0
            episodes, rows = episodes[goes_on], self._parents[rows][goes_on]
        return totals

    def _anywhere(self, holds: Mask) -> Mask:
        return self._summed(holds) > 0

    def _equals(self, column: str, value: str) -> Mask:
        return _mask(pc.equal(pc.utf8_lower(self._table[column]), value.strip().lower()))

    def _contains(self, column: str, text: str) -> Mask:
        return _mask(pc.match_substring(self._table[column], text, ignore_case=True))

    def _says(self, column: str, text: str, texts: Callable[[Any], Iterable[str]]) -> Mask:
        """For a column of JSON, whose keys do not count. Only the rows that may hold the text are parsed."""
        found = self._contains(column, json.dumps(text, ensure_ascii=False)[1:-1])
        if not text.isascii():
            found |= self._contains(column, "\\u")
        known: dict[str, bool] = {}
        for row in np.flatnonzero(found):
            if (stored := self._table[column][row].as_py()) not in known:
                known[stored] = any(text.lower() in one.lower() for one in texts(json.loads(stored)))
            found[row] = known[stored]
        return found


def _mask(column: Any) -> Mask:
    return np.array(column.fill_null(False), dtype=bool)


def _as_shown(returns: NDArray[np.float64]) -> NDArray[np.float64]:
    """Rounded as the page's `number` does it."""
    rounding = {digits: Context(digits, ROUND_HALF_UP).create_decimal_from_float for digits in (3, 7)}
    return np.array([float(rounding[3 if abs(one) < 1000 else 7](one)) for one in returns.tolist()])
