"""A real Kubernetes API server and scheduler on loopback, with no node."""

import json
import socket
import subprocess
import time
from contextlib import ExitStack, contextmanager

import httpx


def _free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextmanager
def api_server(programs, folder):
    """Yields the path of its kubeconfig."""
    store, peers, port = (f"127.0.0.1:{_free_port()}" for _ in range(3))
    key, tokens = folder / "key.pem", folder / "tokens.csv"
    subprocess.run(["openssl", "genrsa", "-out", key, "2048"], check=True, capture_output=True)
    tokens.write_text("test-token,tester,1,system:masters\n")
    etcd = (
        f"--data-dir={folder}/etcd --listen-client-urls=http://{store} --advertise-client-urls=http://{store}"
    )
    etcd += f" --listen-peer-urls=http://{peers}"
    server = (
        f"--etcd-servers=http://{store} --bind-address=127.0.0.1 --secure-port={port.partition(':')[2]} "
        f"--cert-dir={folder} --token-auth-file={tokens} --service-account-key-file={key} "
        f"--service-account-signing-key-file={key} --service-account-issuer=test "
        "--disable-admission-plugins=ServiceAccount --advertise-address=127.0.0.1 "
        "--endpoint-reconciler-type=none --service-cluster-ip-range=10.0.0.0/24"
    )
    config = {
        "current-context": "test",
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
        "clusters": [
            {"name": "test", "cluster": {"server": f"https://{port}", "insecure-skip-tls-verify": True}}
        ],
        "users": [{"name": "test", "user": {"token": "test-token"}}],
    }
    (kubeconfig := folder / "kubeconfig").write_text(json.dumps(config))
    with ExitStack() as stack, (folder / "log").open("w") as log:
        for name, arguments in (("etcd", etcd), ("kube-apiserver", server)):
            process = stack.enter_context(subprocess.Popen([programs / name, *arguments.split()], stderr=log))
            stack.callback(process.kill)
        deadline = time.monotonic() + 120
        while not _has_namespace(port):
            assert time.monotonic() < deadline, (folder / "log").read_text()[-2000:]
            time.sleep(0.3)
        scheduler = [f"--kubeconfig={kubeconfig}", "--secure-port=0", "--leader-elect=false"]
        process = stack.enter_context(subprocess.Popen([programs / "kube-scheduler", *scheduler], stderr=log))
        stack.callback(process.kill)
        yield kubeconfig


def _has_namespace(address):
    try:
        headers = {"Authorization": "Bearer test-token"}
        return httpx.get(
            f"https://{address}/api/v1/namespaces/default", headers=headers, verify=False
        ).is_success
    except httpx.TransportError:
        return False
