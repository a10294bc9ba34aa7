"""`export --push`, through the hub's own client, against a stand-in for the hub on loopback."""

import base64
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from huggingface_hub import constants

import espalier

from support.runs import tiny_config


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        self.reply(
            {"id": "me/model", "private": self.server.private}, 404 if self.server.private is None else 200
        )

    def do_POST(self):
        body, hub = self.rfile.read(int(self.headers["Content-Length"])), self.server
        if self.headers["Authorization"] != "Bearer hf_test":
            self.reply({"error": "Invalid credentials"}, 401)
        elif self.path == "/api/repos/create":
            request = json.loads(body)
            if hub.private is None:
                hub.private = request.get("private") or request.get("visibility") == "private"
            self.reply({"url": f"{hub.url}/me/model"})
        elif "/preupload/" in self.path:
            files = json.loads(body)["files"]
            self.reply(
                {
                    "files": [
                        {"path": f["path"], "uploadMode": "regular", "shouldIgnore": False} for f in files
                    ]
                }
            )
        elif "/commit/" in self.path:
            files = [line["value"] for line in map(json.loads, body.splitlines()) if line["key"] == "file"]
            hub.files |= {file["path"]: base64.b64decode(file["content"]) for file in files}
            self.reply({"commitUrl": f"{hub.url}/me/model/commit/{'0' * 40}", "commitOid": "0" * 40})
        else:
            self.reply({})

    def reply(self, content, status=200):
        data = json.dumps(content).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    def log_message(self, *arguments):
        pass


@pytest.fixture
def hub(monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.url, server.private, server.files = f"http://127.0.0.1:{server.server_port}", None, {}
        monkeypatch.setattr(constants, "ENDPOINT", server.url)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", True)
        monkeypatch.setenv("HF_TOKEN", "hf_test")
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    espalier.train(tiny_config(), out=folder)
    return folder


@pytest.mark.parametrize("flags", [[], ["--public"]])
def test_the_upload_is_the_export_and_private_by_default(command, hub, run, tmp_path, flags):
    assert command("export", run, "--out", tmp_path, "--push", "me/model", *flags)[0] == 0
    assert hub.private == (not flags)
    assert hub.files == {path.name: path.read_bytes() for path in tmp_path.iterdir()}


def test_nothing_goes_to_a_public_repository_unasked(command, hub, run, tmp_path):
    hub.private = False
    status, _, errors = command("export", run, "--out", tmp_path, "--push", "me/model")
    assert (status, "--public" in errors, hub.files) == (2, True, {})


def test_a_bad_login_is_explained(command, hub, run, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_wrong")
    status, _, errors = command("export", run, "--out", tmp_path, "--push", "me/model")
    assert (status, "hf auth login" in errors) == (2, True)
