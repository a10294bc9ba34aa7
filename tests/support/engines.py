"""Stand-ins for a Docker engine and a Kubernetes cluster, which the official clients reach over real TLS.

Their containers are real wardens in bubblewrap, and their refusals are worded as the real ones word them.
"""

import base64
import hashlib
import json
import select
import socket
import ssl
import struct
import subprocess
import threading
import time
from collections import defaultdict
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, unquote, urlsplit

from espalier.sandbox.backend import SandboxSpec
from espalier.sandbox.bubblewrap_backend import BubblewrapBackend
from espalier.sandbox.settings import SandboxSettings

RUNNING = {"running": {}}


def certificates(folder):
    """As Docker names them. One certificate is the authority's, the server's and the client's."""
    request = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test -keyout key.pem"
    words = f"openssl {request} -out cert.pem -addext subjectAltName=IP:127.0.0.1".split()
    subprocess.run(words, cwd=folder, check=True, capture_output=True)
    (folder / "ca.pem").write_bytes((folder / "cert.pem").read_bytes())
    return folder


@contextmanager
def serving(handler, keys):
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=keys / "ca.pem")
    context.load_cert_chain(keys / "cert.pem", keys / "key.pem")
    context.verify_mode = ssl.CERT_REQUIRED
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        server.socket = context.wrap_socket(server.socket, server_side=True)
        server.asked, server.made, server.images = [], {}, set()
        server.refusals = defaultdict(list)
        """For each kind of request, the next answers: a status and a message, or None to hang up."""
        server.statuses = iter(())
        """What the next looks at a pod show, before it runs."""
        server.idle_seconds = 60
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


def pod_status(trial=RUNNING, firewall=RUNNING):
    known = {"image": "a", "imageID": "", "ready": False, "restartCount": 0}
    states = [known | {"name": "trial", "state": trial}, known | {"name": "firewall", "state": firewall}]
    return {"phase": "Pending", "startTime": "2026-01-01T00:00:00Z", "containerStatuses": states}


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def answer(self):
        address = urlsplit(self.path)
        self.parts, self.query = unquote(address.path).split("/")[1:], dict(parse_qsl(address.query))
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.asked.append(kind := self.kind())
        if not self.server.refusals[kind]:
            getattr(self, kind)()
        elif refusal := self.server.refusals[kind].pop(0):
            self.reply(refusal[0], {"message": refusal[1]}, *refusal[2:])
        else:
            self.close_connection = True

    do_GET = do_POST = do_DELETE = answer

    def log_message(self, *_):
        pass

    def reply(self, status, content, headers=()):
        body = json.dumps(content).encode()
        self.send_response(status)
        for header in {
            "Content-Type": "application/json",
            "Content-Length": len(body),
            **dict(headers),
        }.items():
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(body)

    def upgrade(self, protocol, headers=()):
        self.close_connection = True
        self.send_response(101)
        for header in {"Connection": "Upgrade", "Upgrade": protocol, **dict(headers)}.items():
            self.send_header(*header)
        self.end_headers()

    def run_warden(self, receive, wrap, is_started=lambda: True):
        """Until either side hangs up, or no data has passed for `idle_seconds`."""
        line, theirs = socket.socketpair()
        while not is_started():
            time.sleep(0.01)
        (sandbox := BubblewrapBackend(SandboxSpec(SandboxSettings(), writable=["/app"]))).start(theirs)
        peer, idle = self.connection, self.server.idle_seconds
        with line, suppress(OSError):
            while ready := [peer] * peer.pending() or select.select([peer, line], [], [], idle)[0]:
                if not (block := line.recv(2**16) if ready[0] is line else receive()):
                    break
                peer.sendall(wrap(block)) if ready[0] is line else line.sendall(block)
        sandbox.remove()


class Docker(_Handler):
    def kind(self):
        kinds = {"_ping": "version", "json": "look", "create": "pull" if "images" in self.parts else "create"}
        return "delete" if self.command == "DELETE" else kinds.get(self.parts[-1], self.parts[-1])

    def version(self):
        self.reply(200, {"ApiVersion": "1.41"})

    def look(self):
        if name := "/".join(self.parts[2:-1]):
            is_there = _familiar(name if ":" in name else f"{name}:latest") in self.server.images
            return self.reply(*((200, {"Id": "1"}) if is_there else (404, {"message": "No such image"})))
        wanted = json.loads(self.query["filters"])["reference"][0]
        return self.reply(
            200, [{"Id": "1"} for one in self.server.images if wanted in (one, one.split(":")[0])]
        )

    def pull(self):
        self.server.images.add(_familiar(f"{self.query['fromImage']}:{self.query['tag']}"))
        self.stream({"status": "Downloaded"})

    def build(self):
        step = next(self.server.statuses, {"stream": "Successfully built"})
        self.server.images |= set() if "error" in step else {self.query["t"]}
        self.stream(step)

    def stream(self, step):
        self.send_response(200)
        self.send_header("Transfer-Encoding", "chunked")
        self.end_headers()
        self.wfile.write(b"%x\r\n%s\r\n0\r\n\r\n" % (len(body := json.dumps(step).encode()), body))

    def create(self):
        self.server.made[name := self.query.get("name", "unnamed")] = "created"
        self.reply(201, {"Id": name})

    def start(self):
        self.server.made[self.parts[2]] = "running"
        self.reply(200, {})

    def attach(self):
        self.upgrade("tcp")
        self.run_warden(
            lambda: self.connection.recv(2**16),
            lambda block: struct.pack(">BxxxI", 1, len(block)) + block,
            lambda: self.server.made.get(self.parts[2]) != "created",
        )

    def delete(self):
        self.reply(
            200 if self.server.made.pop(self.parts[2], None) else 404, {"message": "No such container"}
        )


def _familiar(image):
    return image.removeprefix("docker.io/").removeprefix("library/")


class Kubernetes(_Handler):
    def kind(self):
        if self.parts[-1] == "attach":
            return self.query["container"]
        kinds = {"GET": "list" if self.parts[-1] == "pods" else "look", "POST": "create", "DELETE": "delete"}
        return kinds[self.command]

    def list(self):
        self.reply(200, {"items": []})

    def create(self):
        pod = json.loads(self.body)
        if any(len(one.get("resources", {}).get("limits", ())) < 2 for one in pod["spec"]["containers"]):
            return self.reply(403, {"message": "failed quota: share: must specify limits.cpu for: trial"})
        self.server.made[pod["metadata"]["name"]] = pod
        return self.reply(201, {})

    def look(self):
        if self.parts[-1] not in self.server.made:
            return self.reply(404, {"message": "not found"})
        return self.reply(200, {"status": next(self.server.statuses, pod_status())})

    def delete(self):
        self.reply(200 if self.server.made.pop(self.parts[-1], None) else 404, {})

    def trial(self):
        self.run_warden(*self.websocket())

    def firewall(self):
        receive, wrap = self.websocket()
        self.wfile.write(wrap(b"offline\n" if receive() == b"go\n" else b""))

    def websocket(self):
        """How to read the standard input, and how to write the standard output."""
        from websocket import ABNF, frame_buffer

        key = self.headers["Sec-WebSocket-Key"] + "258EAFA5-E914-47DA-95CA-C5AB0DC85B11"
        accepted = base64.b64encode(hashlib.sha1(key.encode()).digest()).decode()
        self.upgrade("websocket", {"Sec-WebSocket-Accept": accepted})

        def read(count):
            if not (block := self.connection.recv(count)):
                raise ConnectionError
            return block

        frames = frame_buffer(read, skip_utf8_validation=True)
        return (
            lambda: frames.recv_frame().data[1:],
            lambda block: ABNF(1, 0, 0, 0, ABNF.OPCODE_BINARY, 0, b"\1" + block).format(),
        )
