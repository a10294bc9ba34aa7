"""The passwords and files of this machine stay out of sandboxes. Every secret here is made up."""

import json
import shutil
import socket
import subprocess
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote

import pytest

import espalier
from espalier.sandbox import bubblewrap_backend
from espalier.sandbox.backend import SandboxError, SandboxSpec
from espalier.sandbox.docker_backend import DockerBackend, provide_image
from espalier.sandbox.settings import SandboxSettings

from support.coding import ASK, make_task, trial
from support.teams import needs_sandbox


@needs_sandbox
def test_run_steps_get_the_package_index_and_proxies_without_their_passwords(tmp_path, monkeypatch):
    monkeypatch.setenv("PIP_INDEX_URL", "https://ann:hunter@2@index.invalid/simple")
    monkeypatch.setenv("https_proxy", "ann:hunter2@proxy.invalid:3128")
    (settings := tmp_path / "pip.conf").write_text("[global]\nindex-url = https://hunter2@other.invalid/\n")
    monkeypatch.setattr(bubblewrap_backend, "_PIP_SETTINGS", settings)
    step = "RUN (echo $PIP_INDEX_URL $https_proxy; cat /etc/pip.conf; ls /etc/ssl) > /opt/seen"
    task = make_task(tmp_path / "task", environment__Dockerfile=f"FROM python:3.11\nWORKDIR /app\n{step}\n")
    assert espalier.prepare_tasks(task) == [{"task": "task", "fault": None}]
    seen = trial(task, f"{ASK}cat /opt/seen").notes["agent_output"]
    assert "https://index.invalid/simple proxy.invalid:3128\n" in seen
    assert ("= https://other.invalid/" in seen, "hunter" in seen, "private" in seen) == (True, False, False)


def test_dockers_proxies_stay_out_of_a_trial_and_their_passwords_out_of_a_build(tmp_path, monkeypatch):
    pytest.importorskip("docker")
    asked = {}

    class Engine(BaseHTTPRequestHandler):
        def do_GET(self):
            self.reply(200 if "version" in self.path else 404, {"ApiVersion": "1.41", "message": "None"})

        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            asked[self.path.partition("?")[0].rpartition("/")[2]] = unquote(self.path).encode() + body
            self.reply(500, {"message": "This engine only listens"})

        def reply(self, status, content):
            self.send_response(status)
            self.end_headers()
            self.wfile.write(json.dumps(content).encode())

    proxies = {"default": {"httpsProxy": "http://ann:hunter2@proxy.invalid:3128"}}
    (tmp_path / "config.json").write_text(json.dumps({"proxies": proxies}))
    monkeypatch.setenv("DOCKER_CONFIG", str(tmp_path))
    with ThreadingHTTPServer(("127.0.0.1", 0), Engine) as server, socket.socket() as line:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        settings = SandboxSettings(backend="docker", docker_host=f"tcp://127.0.0.1:{server.server_port}")
        with suppress(SandboxError):
            provide_image(settings, "image", make_task(tmp_path / "task") / "environment", 5)
        with suppress(SandboxError):
            DockerBackend(SandboxSpec(settings, "image")).start(line)
        server.shutdown()
    assert (b"http://proxy.invalid:3128" in asked["build"], b"hunter2" in asked["build"]) == (True, False)
    assert b"proxy.invalid" not in asked["create"]


@needs_sandbox
@pytest.mark.parametrize("place", ["bin/python3.0", "share/pythons/one/bin/python3.0"])
def test_a_harness_brings_its_python_and_nothing_that_lies_beside_it(tmp_path, place):
    local, system = tmp_path / ".local", Path("/usr/bin/python3").resolve()
    for folder in (local / "bin", local / "share", (local / place).parent):
        folder.mkdir(parents=True, exist_ok=True)
    shutil.copy(system, local / place)
    ((local / place).parents[1] / "lib").symlink_to("/usr/lib")
    (local / "bin/python3").symlink_to(local / place)
    for name in ("bin/secret", "share/secret"):
        (local / name).write_text("hunter2")
    subprocess.run([local / "bin/python3", "-m", "venv", "--without-pip", tmp_path / "venv"], check=True)
    harness = f"{ASK}{tmp_path}/venv/bin/python -c 'import sys; print(sys.prefix)'\n"
    harness += f"find {local} -maxdepth 2 -name secret"
    last = trial(make_task(tmp_path / "task"), harness, harness_home=str(tmp_path / "venv"))
    assert last.notes["agent_output"] == f"Hello\n{tmp_path}/venv\n"
