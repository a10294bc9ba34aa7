"""Short runs of a team of tiny models, and an endpoint on loopback."""

import json
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

import espalier
from espalier.sandbox.bubblewrap import require_sandbox

from support.runs import tiny_config

PAIR = {"first": {"system": "A"}, "second": {"system": "B", "depends_on": ["first"]}}


def team_config(**changes):
    return tiny_config(
        **{"env__name": "belongings", "team__roles": PAIR, "credit__name": "c3", "rollout__problems": 3}
        | changes
    )


def trees(run, step=1):
    return espalier.read_trees(Path(run) / "traces" / f"step-{step:06d}.parquet")


def decisions(run, role, step=1):
    return [d for tree in trees(run, step) for d in tree.decisions if d.role == role]


def ledger(run):
    return [json.loads(line) for line in (Path(run) / "ledger.jsonl").read_text().splitlines()]


def write_rows(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def _sandbox_fault():
    try:
        return require_sandbox()
    except espalier.InputError as error:
        return str(error)


needs_sandbox = pytest.mark.skipif(bool(_sandbox_fault()), reason="bubblewrap cannot run here")


@contextmanager
def chat_server(answer, retry_after="0.001"):
    """`answer(body, count)` gives a status and a reply's text. Yields the address and the requests."""
    requests = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            requests.append({**body, "path": self.path, "key": self.headers["Authorization"]})
            requests[-1]["headers"] = str(self.headers)
            status, text = answer(body, len(requests))
            choice = {"message": {"role": "assistant", "content": text}, "finish_reason": "stop"}
            usage = {"prompt_tokens": 11, "completion_tokens": 3}
            data = json.dumps({"choices": [choice], "usage": usage} if status == 200 else {"error": text})
            self.send_response(status)
            self.send_header("Retry-After", retry_after)
            self.send_header("Content-Length", str(len(data)))
            self.end_headers()
            with suppress(ConnectionError):  # the client has given up
                self.wfile.write(data.encode())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/v1", requests
        server.shutdown()
