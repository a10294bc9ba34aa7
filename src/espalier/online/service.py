"""An online learner over HTTP."""

import os
from collections.abc import Callable
from typing import Any

from fastapi import FastAPI
from pydantic import StrictBool

from espalier.base.errors import InputError
from espalier.base.keys import identity
from espalier.base.settings import Settings, Several
from espalier.config.layers import Overrides, Source
from espalier.online.config import load_online_config
from espalier.online.learner import OnlineLearner
from espalier.online.log.calls import Contradiction, UnknownDecision
from espalier.online.log.database import announce
from espalier.online.log.learned import sections_of
from espalier.serve.hosting import AccessControl, choose_token, explain_errors, listen, run_server

_PRIVATE = ("/decisions", "/reset", "/correct", "/delete", "/import", "/retry", "/rebuild")
_LISTED = 100


class DecideRequest(Settings):
    context: str | dict[str, Any]
    id: str | None = None
    allowed: str | list[str] | None = None
    explore: StrictBool = True
    person: str | None = None


class FeedbackRequest(Settings):
    id: str
    correct: str | list[str] | None = None
    good: StrictBool | None = None
    reward: float | None = None
    outcome: str = ""


class DeleteRequest(Settings):
    ids: str | list[str] | None = None
    person: str | None = None


class ImportRequest(Settings):
    rows: list[dict[str, Any]]
    replace: StrictBool = False
    retired: Several[str] = ()


class RebuildRequest(Settings):
    """It names no settings, as a rule is code that a caller must not be able to choose."""

    renamed: dict[str, str] = {}  # noqa: RUF012
    retired: Several[str] = ()
    config_checksum: str | None = None


def config_checksum(source: Source, overrides: Overrides) -> str:
    return identity(sections_of(load_online_config(source, overrides)))


def learner_app(learner: OnlineLearner, checksum: Callable[[], str]) -> FastAPI:
    """An edit is answered once it is on disk. `/status` tells when the weights have followed."""
    app = FastAPI(openapi_url=None)
    explain_errors(app, {UnknownDecision: 404, Contradiction: 409})

    @app.post("/decide")
    def decide(request: DecideRequest) -> dict[str, Any]:
        return vars(learner.decide(**request.model_dump()))

    @app.post("/feedback")
    def feedback(request: FeedbackRequest) -> dict[str, bool]:
        return {"repeat": not learner.feedback(**request.model_dump())}

    @app.post("/correct")
    def correct(request: FeedbackRequest) -> dict[str, bool]:
        return {"repeat": not learner.correct(**request.model_dump(), wait=False)}

    @app.post("/delete")
    def delete(request: DeleteRequest) -> dict[str, int]:
        return {"deleted": learner.delete(**request.model_dump(), wait=False)}

    @app.post("/import")
    def import_rows(request: ImportRequest) -> dict[str, int]:
        return learner.import_rows(**request.model_dump(), wait=False)

    @app.post("/retry")
    def retry() -> dict[str, int]:
        return {"retried": learner.retry()}

    @app.post("/rebuild")
    def rebuild(request: RebuildRequest | None = None) -> dict[str, Any]:
        request = request or RebuildRequest()
        if request.config_checksum and request.config_checksum != checksum():
            raise InputError(
                "A service rebuilds from the config file and settings that it was started with. Edit that "
                "file and name the same, or stop the service first."
            )
        learner.rebuild(renamed=request.renamed, retired=request.retired, wait=False)
        return learner.status()

    @app.post("/reset")
    def reset() -> dict[str, Any]:
        learner.reset()
        return learner.status()

    @app.get("/decisions")
    def rows(
        person: str | None = None,
        contains: str | None = None,
        fate: str | None = None,
        explored: bool | None = None,
        last: int = _LISTED,
    ) -> dict[str, Any]:
        return {
            "rows": learner.rows(person=person, contains=contains, fate=fate, explored=explored, last=last)
        }

    app.get("/decisions/{id:path}")(learner.history)
    app.get("/status")(learner.status)
    app.get("/health")(lambda: {"status": "ok"})
    return app


def serve_online(
    source: Source,
    overrides: Overrides = (),
    *,
    state: str | os.PathLike[str],
    host: str = "127.0.0.1",
    port: int = 8000,
    token: str | None = None,
) -> None:
    """Serve an `OnlineLearner` until interrupted. Any host but this machine needs a token."""
    token = choose_token(host, token)
    with listen(host, port) as listener, OnlineLearner(source, overrides, state=state) as learner:
        own, port = listener.getsockname()[:2]
        own = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(own, own)
        announce(state, f"http://{f'[{own}]' if ':' in own else own}:{port}")
        app = learner_app(learner, lambda: config_checksum(source, overrides))
        run_server(AccessControl(app, token, private=_PRIVATE), listener)
