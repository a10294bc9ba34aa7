"""An online learner's state in the viewer. It holds people's texts, so nothing of it is kept or cached."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from itertools import islice
from pathlib import Path
from statistics import fmean
from typing import Annotated, Any, Literal

import fastapi
from pydantic import Field
from starlette.responses import HTMLResponse, Response

from espalier.base.settings import Settings
from espalier.evaluate.statistics import wilson_interval
from espalier.online.log.rows import FAILED, LogRow
from espalier.online.state import StateFile
from espalier.serve.hosting import explain_errors
from espalier.view.document import as_json, document

MOST_CHARTED = 5000
MOST_LISTED = 1000
_POINTS, _LEAST_IN_A_POINT = 30, 10
_READ_AT_ONCE = 200
_ACTIONS_SHOWN = 8


class StateQuery(Settings):
    count: Annotated[int, Field(ge=1, le=MOST_LISTED)] = 50
    kind: Literal["", "exploratory", "wrong", "silent", "failed", "example"] = ""
    action: str = ""
    text: str = ""


class ViewedState:
    """One look at the file. Each read is short, as a learner cannot erase what a reader still sees."""

    def __init__(self, file: StateFile) -> None:
        learned, self._file = file.learned(), file
        self._identity = learned["identity"] or {"task.actions": [], "task.rule": None}
        self._good_above = (learned["config"] or {}).get("task", {}).get("good_above", 0.0)

    def overview(self, query: StateQuery) -> dict[str, Any]:
        counts = self._file.counts()
        stride = max(1, math.ceil(counts["decisions"] / MOST_CHARTED))
        charted = self._file.rows("action IS NOT NULL AND number % ? = 0", stride)
        found = list(islice((row for row in self._newest() if self._passes(row, query)), query.count + 1))
        return {
            "name": self._file.path.name,
            "rule": self._identity["task.rule"],
            "actions": self._identity["task.actions"],
            "counts": counts,
            "stride": stride,
            "curves": self._curves(charted, stride),
            "rows": [self._describe(row) for row in found[: query.count]],
            "has_more": len(found) > query.count,
            "most_listed": MOST_LISTED,
        }

    def _newest(self) -> Iterator[LogRow]:
        for end in range(self._file.last("decisions"), 0, -_READ_AT_ONCE):
            yield from reversed(self._file.rows("number > ? AND number <= ?", end - _READ_AT_ONCE, end))

    def _was_right(self, row: LogRow) -> bool | None:
        """None for an example, and where no feedback says."""
        if row.action is None or row.latest is None:
            return None
        actions = list({*self._identity["task.actions"], *row.named_actions()})
        right = row.latest.right_actions(row.action, actions, self._good_above)
        return None if row.action in right and len(right) > 1 else row.action in right

    def _passes(self, row: LogRow, query: StateQuery) -> bool:
        kinds = {
            "": True,
            "exploratory": row.explored,
            "wrong": query.kind == "wrong" and self._was_right(row) is False,
            "silent": row.latest is None,
            "failed": row.latest is not None and row.latest.fate in FAILED,
            "example": row.action is None,
        }
        texts = [row.id, row.person or "", row.context, *(part.outcome for part in row.feedback)]
        has_text = any(query.text.casefold() in text.casefold() for text in texts)
        return bool(kinds[query.kind]) and query.action in ("", row.action) and has_text

    def _curves(self, rows: Sequence[LogRow], stride: int) -> dict[str, list[dict[str, float]]]:
        """Each point is a mean over a stretch of decisions."""
        values: dict[str, list[Any]] = {
            "right": [self._was_right(row) for row in rows],
            "reward": [row.latest and row.latest.reward for row in rows],
            "explored": [row.explored for row in rows],
            "heard": [row.latest is not None for row in rows],
        }
        size = _LEAST_IN_A_POINT * max(1, math.ceil(len(rows) / _POINTS / _LEAST_IN_A_POINT))

        def points(name: str) -> Iterator[dict[str, float]]:
            for start in range(0, len(rows), size):
                if known := [one for one in values[name][start : start + size] if one is not None]:
                    end = min(start + size, len(rows))
                    point: dict[str, float] = {"first": start * stride + 1, "step": end * stride}
                    if name == "right":
                        point["low"], point["high"] = wilson_interval(sum(known), len(known))
                    yield point | {"value": fmean(known), "count": len(known)}

        return {name: list(points(name)) for name in values}

    def _describe(self, row: LogRow) -> dict[str, Any]:
        beliefs, ranks = row.probs or {}, row.probs or row.behaviour or {}
        chances: Mapping[str, float | None] = {str(row.action): row.probability, **(row.behaviour or {})}
        names = sorted(ranks, key=lambda name: -ranks[name])
        label = (row.latest and row.latest.correct) or ()
        shown = dict.fromkeys([*names[:_ACTIONS_SHOWN], *filter(None, [row.action]), *label[:_ACTIONS_SHOWN]])
        own = ("id", "time", "person", "context", "allowed", "explore", "action", "probability", "explored")
        return {key: getattr(row, key) for key in own} | {
            "right": self._was_right(row),
            "actions": [{"name": n, "belief": beliefs.get(n), "chance": chances.get(n)} for n in shown],
            "other_actions": len({*names} - {*shown}),
            "feedback": [vars(part) for part in row.feedback],
        }


def state_app(path: Path, headers: Mapping[str, str]) -> fastapi.FastAPI:
    StateFile(path, writable=False).close()  # another kind of file is refused before anything is served
    app, page = (
        fastapi.FastAPI(openapi_url=None),
        document(page="state", scripts=("common", "curves", "state")),
    )
    headers = {**headers, "Cache-Control": "no-store"}
    explain_errors(app)

    @app.get("/")
    def home() -> Response:
        return HTMLResponse(page, headers=headers)

    @app.post("/api/runs/state")  # what is searched for stays out of addresses
    def overview(query: StateQuery) -> Response:
        with closing(StateFile(path, writable=False)) as file:
            found = ViewedState(file).overview(query)
        return Response(as_json(found), media_type="application/json", headers=headers)

    return app
