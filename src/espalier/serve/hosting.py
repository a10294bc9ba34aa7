"""What every server has in common: who may reach it, and how much they may send."""

import asyncio
import hmac
import logging
import os
import signal
import socket
import sys
import threading
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import parse_qs, urlsplit

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from starlette.datastructures import Headers
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from espalier.base.errors import EspalierError, InputError
from espalier.chat.openai_api import ChatRequest

_log = logging.getLogger(__name__)

MAX_MESSAGE_BYTES = 2**21
_LOOPBACK = ("127.0.0.1", "localhost", "::1")
_TOKEN = "ESPALIER_TOKEN"
_ESTABLISHED = "01"


def choose_token(host: str, token: str | None) -> str | None:
    token = token or os.environ.get(_TOKEN) or None
    if token is None and host not in _LOOPBACK:
        raise InputError(
            f"--host {host} would let other machines in. Set {_TOKEN}, which they must then send."
        )
    return token


class AccessControl:
    """With a token, every request but `/health` needs it. Without one, other sites' pages are kept out.

    Paths that start with one of `private` are then also kept from the machine's other users.
    """

    def __init__(self, app: ASGIApp, token: str | None, private: tuple[str, ...] = ()) -> None:
        self._app, self._token, self._private = app, token, private

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await self._app(scope, receive, send)
        refusal = self._refusal(scope)
        if scope["type"] == "websocket":
            return await (send({"type": "websocket.close"}) if refusal else self._app(scope, receive, send))
        parts: list[Message] = []
        size = 0
        while not refusal and (not parts or parts[-1].get("more_body")):
            parts.append(await receive())
            if (size := size + len(parts[-1].get("body", b""))) > MAX_MESSAGE_BYTES:
                refusal = 413, f"The request is over {MAX_MESSAGE_BYTES:,} bytes. Send less."
        if refusal:
            return await error_response(*refusal)(scope, receive, send)

        async def again() -> Message:
            return parts.pop(0) if parts else await receive()

        return await self._app(scope, again, send)

    def _refusal(self, scope: Scope) -> tuple[int, str] | None:
        headers = Headers(scope=scope)
        if self._token is None:
            host, origin = headers.get("host", ""), headers.get("origin")
            is_local = host.rsplit(":", 1)[0].strip("[]") in _LOOPBACK
            is_own = origin is None or urlsplit(origin).netloc == host
            if not (is_local and is_own):
                return 403, f"This server is for its own machine, unless {_TOKEN} is set."
            if scope["path"].startswith(self._private) and not _is_from_owner(scope):
                return 403, f"This is for the user who started the server, unless {_TOKEN} is set."
            return None
        in_address = parse_qs(scope["query_string"].decode(errors="replace")).get("token", [""])[0]
        given = headers.get("authorization", "").removeprefix("Bearer ")
        given = given or headers.get("x-api-key") or in_address  # as Anthropic's clients send it
        is_known = hmac.compare_digest(given.encode(), self._token.encode())
        advice = "Send the token as `Authorization: Bearer`, or open the address that ends in `?token=`."
        return None if is_known or scope["path"] == "/health" else (401, advice)


def _is_from_owner(scope: Scope) -> bool:
    """Linux lists each socket with its user. Elsewhere there is no telling."""
    tables = [path for path in map(Path, ("/proc/net/tcp", "/proc/net/tcp6")) if path.exists()]
    ends = tuple(f":{scope[side][1]:04X}" for side in ("client", "server"))
    for _ in range(3):  # a table that changes while it is read may skip a row
        for row in (line.split() for path in tables for line in path.read_text().splitlines()):
            if (row[1][-5:], row[2][-5:]) == ends and row[3] == _ESTABLISHED:
                return int(row[7]) in (0, os.geteuid())
    return not tables


def error_response(status: int, message: str) -> JSONResponse:
    """In the shape of OpenAI's errors."""
    return JSONResponse(ChatRequest.error(status, message), status)


def explain_errors(app: FastAPI, statuses: Mapping[type[EspalierError], int] | None = None) -> None:
    """Bad input is answered with 400 and its one message, unless `statuses` names another for it."""

    def malformed(request: Request, error: Any) -> JSONResponse:
        faults = [one for one in error.errors() if len(one["loc"]) > 1 and isinstance(one["loc"][1], str)]
        said = " ".join(f"{one['loc'][1]!a}: {one['msg']}." for one in faults[:3])
        fix = "The body must be a valid JSON object, sent with `Content-Type: application/json`."
        return error_response(400, said or fix)

    def refused(status: int, request: Request, error: Exception) -> JSONResponse:
        return error_response(status, str(error))

    app.add_exception_handler(RequestValidationError, malformed)
    for kind, status in ((EspalierError, 503), (InputError, 400), *(statuses or {}).items()):
        app.add_exception_handler(kind, partial(refused, status))


def listen(host: str, port: int) -> socket.socket:
    """Port 0 takes any that is free."""
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, OverflowError) as error:
        raise InputError(f"{host}:{port} cannot be listened on ({error}). Choose another --port.") from None


def run_server(app: ASGIApp, listener: socket.socket, path: str = "") -> None:
    """Until it is interrupted. After SIGTERM or SIGHUP it returns, so that callers close what they hold."""
    import uvicorn

    host, port = listener.getsockname()[:2]
    config = uvicorn.Config(
        app,
        log_level="warning",
        ws_max_size=MAX_MESSAGE_BYTES,
        timeout_graceful_shutdown=2,
        proxy_headers=False,
    )
    server = uvicorn.Server(config)
    logging.getLogger("uvicorn.error").addFilter(_is_no_cancellation)

    def stop(*details: object) -> None:
        server.should_exit = True

    # Once it has stopped, uvicorn raises SIGTERM again, which by default would end the process on the spot.
    stops = (signal.SIGTERM, signal.SIGHUP) if threading.current_thread() is threading.main_thread() else ()
    taken = [number for number in stops if signal.getsignal(number) is signal.SIG_DFL]
    for number in taken:
        signal.signal(number, stop)
    try:
        line = f"Serving at http://{f'[{host}]' if ':' in host else host}:{port}{path}"
        if _log.isEnabledFor(logging.INFO):
            _log.info("%s", line)
        elif "?token=" in path:  # nobody could get in without it
            print(line, file=sys.stderr, flush=True)
        server.run([listener])
    finally:
        for number in taken:
            signal.signal(number, signal.SIG_DFL)


def _is_no_cancellation(record: logging.LogRecord) -> bool:
    """uvicorn says in one line how many requests a stop has cut short, and would add a traceback for each."""
    return not (record.exc_info and isinstance(record.exc_info[1], asyncio.CancelledError))
