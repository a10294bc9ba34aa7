"""`view`: the viewer's server. Runs are known by their numbers, so no request names a path."""

import os
import secrets
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import fastapi
from pydantic import Field
from starlette.responses import HTMLResponse, Response

from espalier.base.errors import InputError
from espalier.base.settings import Settings
from espalier.serve.hosting import AccessControl, choose_token, explain_errors, listen, run_server
from espalier.view.document import as_json, document
from espalier.view.episodes import Query, find_episodes
from espalier.view.runs import Runs
from espalier.view.stage import Trace
from espalier.view.state import state_app
from espalier.view.trees import describe, stored_tree

if TYPE_CHECKING:
    from espalier.workers.stored_forks import Forker

_HEADERS = {
    "Content-Security-Policy": "frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}


class ForkOrder(Settings):
    step: int
    decision: str
    checkpoint: int
    """A step of the decision's own stage."""
    reply: Annotated[str, Field(max_length=100_000)] | None = None
    count: int = 1
    seed: int = 0


class Forks:
    """One at a time, on one thread, with only the latest checkpoint in memory."""

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1)
        self._loaded: dict[object, Forker] = {}

    def play(self, trace: Trace, order: ForkOrder) -> list[dict[str, Any]]:
        return self._thread.submit(self._play, trace, order).result()

    def _play(self, trace: Trace, order: ForkOrder) -> list[dict[str, Any]]:
        from espalier.workers.stored_forks import Forker

        stage = trace.stage
        folder = stage.directory.checkpoints.path(order.checkpoint)
        key = folder, folder.stat().st_mtime_ns if stage.holds(folder) else None  # a rollback writes it anew
        if key not in self._loaded:
            while self._loaded:
                self._loaded.popitem()[1].close()
            self._loaded[key] = Forker(stage.directory, order.checkpoint)
        tree = self._loaded[key].fork(trace.step, order.decision, order.reply, order.count, order.seed)
        return describe(stage, tree, {})


def viewer_app(runs: Runs) -> fastapi.FastAPI:
    app, forks, page = fastapi.FastAPI(openapi_url=None), Forks(), document()
    explain_errors(app)

    def answer(value: Any) -> Response:
        return Response(as_json(value), media_type="application/json", headers=_HEADERS)

    @app.get("/")
    def home() -> Response:
        return HTMLResponse(page, headers=_HEADERS)

    @app.get("/api/runs")
    def stamps() -> Response:
        return answer([{"name": run.name, "stamp": run.stamp()} for run in runs.renewed()])

    @app.get("/api/runs/{number}")
    def overview(number: int) -> Response:
        return answer(runs[number].overview())

    @app.get("/api/runs/{number}/episodes")
    def episodes(number: int, query: Annotated[Query, fastapi.Query()]) -> Response:
        return answer(find_episodes(runs[number], query))

    @app.get("/api/runs/{number}/trees/{step}/{group}")
    def tree(
        number: int, step: int, group: Annotated[int, fastapi.Path(ge=0, lt=2**31)], rollback: int = 0
    ) -> Response:
        return answer(stored_tree(runs[number].trace(step, rollback), group))

    @app.post("/api/runs/{number}/fork")
    def fork(number: int, order: ForkOrder) -> Response:
        return answer(forks.play(runs[number].trace(order.step), order))

    return app


def _app_for(sources: Sequence[str | os.PathLike[str]]) -> fastapi.FastAPI:
    if not (files := [path for one in sources if (path := Path(one).expanduser()).is_file()]):
        return viewer_app(Runs(sources))
    if len(sources) > 1:
        raise InputError(f"{files[0]} is a file. Name run directories, or one learner's state on its own.")
    return state_app(files[0], _HEADERS)


def view_runs(
    runs: Sequence[str | os.PathLike[str]] | str | os.PathLike[str],
    *,
    host: str = "127.0.0.1",
    port: int = 8080,
    token: str | None = None,
) -> None:
    """Serve the viewer for runs, folders of runs or one online learner's state, until interrupted.

    A fork runs the run's code and a state holds people's texts, so it always needs a token. If none is
    given, the printed address has one.
    """
    found = _app_for([runs] if isinstance(runs, str | os.PathLike) else runs)
    given, own = choose_token(host, token), secrets.token_urlsafe(24)
    app = AccessControl(found, given or own)
    with listen(host, port) as listener:
        run_server(app, listener, "" if given else f"/?token={own}")
