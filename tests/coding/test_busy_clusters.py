"""Docker and Kubernetes when they are far away, busy, or unable to run a trial at all."""

import asyncio
import json
import math
import os
import signal
import threading
import time
from itertools import repeat

import pytest

from espalier.base.errors import InputError
from espalier.envs.coding.env import check_sandbox
from espalier.envs.coding.task import read_task
from espalier.envs.coding.trial import by_replay, run_trial
from espalier.sandbox import backend, waiting
from espalier.sandbox.docker_backend import provide_image
from espalier.sandbox.settings import SandboxSettings

from support.coding import ASK, make_task, trial
from support.engines import Docker, Kubernetes, certificates, pod_status, serving
from support.teams import needs_sandbox

pytestmark = needs_sandbox

SOLVE = f"{ASK}echo done > answer.txt\n"
QUOTA = 'pods "a" is forbidden: exceeded quota: share, requested: {}, used: {}, limited: {}'
FULL_QUOTA = (403, QUOTA.format("limits.memory=8256Mi,pods=1", *["limits.memory=9Gi,pods=1"] * 2))
RATE_LIMIT = "toomanyrequests: You have reached your pull rate limit."
BACK_OFF = 'Back-off pulling image "a:429"'
NO_ROOM = "0/2 nodes are available: 2 Insufficient cpu. preemption: 0/2 nodes are available: 2 "


def stuck(reason, message=None):
    return {"waiting": {"reason": reason, "message": message}}


def unscheduled(message, reason="Unschedulable"):
    condition = {"type": "PodScheduled", "status": "False", "reason": reason, "message": message}
    return {"phase": "Pending", "conditions": [condition]}


@pytest.fixture(scope="module")
def keys(tmp_path_factory):
    return certificates(tmp_path_factory.mktemp("keys"))


@pytest.fixture(autouse=True)
def _alone(monkeypatch, tmp_path):
    for name in ("DOCKER_HOST", "DOCKER_CONTEXT", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"):
        monkeypatch.delenv(name, raising=False)
    (tmp_path / "config.json").write_text("{}")
    monkeypatch.setenv("DOCKER_CONFIG", str(tmp_path))
    monkeypatch.setattr(waiting.Clock, "_told_at", -math.inf)
    monkeypatch.setattr(waiting.NotReady, "longest_pause", 0.05)
    monkeypatch.setattr(waiting.Busy, "longest_pause", 0.2)


@pytest.fixture
def docker(keys, monkeypatch):
    pytest.importorskip("docker")
    monkeypatch.setenv("DOCKER_CERT_PATH", str(keys))
    monkeypatch.setenv("DOCKER_TLS_VERIFY", "1")
    with serving(Docker, keys) as server:
        server.sandbox = {"backend": "docker", "docker_host": f"tcp://127.0.0.1:{server.server_port}"}
        server.sandbox["start_timeout"] = 20
        yield server


@pytest.fixture
def kubernetes(keys, tmp_path):
    pytest.importorskip("kubernetes")
    with serving(Kubernetes, keys) as server:
        place = {
            "server": f"https://127.0.0.1:{server.server_port}",
            "certificate-authority": f"{keys}/ca.pem",
        }
        user = {"client-certificate": f"{keys}/cert.pem", "client-key": f"{keys}/key.pem"}
        config = {
            "current-context": "test",
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "clusters": [{"name": "test", "cluster": place}],
            "users": [{"name": "test", "user": user}],
        }
        (kubeconfig := tmp_path / "kubeconfig").write_text(json.dumps(config))
        server.sandbox = {"backend": "kubernetes", "kubeconfig": str(kubeconfig), "start_timeout": 20}
        yield server


@pytest.fixture
def task(tmp_path):
    return make_task(tmp_path / "task", task_toml="[environment]\ndocker_image = 'a:429'")


def idle_trial(task, server, **settings):
    return run_trial(read_task(task), SandboxSettings(**server.sandbox | settings), by_replay({}))


@pytest.mark.parametrize("name", ["docker", "kubernetes"])
def test_a_quiet_trial_outlasts_an_idle_limit_over_tls(request, monkeypatch, task, name):
    server = request.getfixturevalue(name)
    server.idle_seconds = 1.5
    monkeypatch.setattr(backend, "_SECONDS_BETWEEN_PINGS", 0.05)
    last = trial(task, f"sleep 2; head -c 300000 /dev/urandom > large; {SOLVE}", sandbox=server.sandbox)
    assert (last.error, last.rewards, last.metrics["waited"], server.made) == (None, {"reward": 1}, 0, {})


@pytest.mark.parametrize(("name", "pulls"), [("docker.io/library/a:1", 0), ("a", 1), ("docker.io/b:1", 1)])
def test_an_image_is_pulled_once_and_only_if_the_engine_lacks_that_tag(docker, name, pulls):
    docker.images.add("a:1")
    for _ in range(2):
        provide_image(SandboxSettings(**docker.sandbox), name, None, 5)
    assert docker.asked.count("pull") == pulls


@pytest.mark.parametrize("chosen_by", ["config", "variable"])
def test_dockers_context_names_the_engine_and_its_certificates(
    docker, keys, monkeypatch, tmp_path, chosen_by
):
    from docker import ContextAPI, TLSConfig, constants, utils

    for module in (constants, utils.utils):  # so that no fault can lead to this machine's own engine
        monkeypatch.setattr(module, "DEFAULT_UNIX_SOCKET", f"http+unix://{tmp_path}/none")
    for name in ("DOCKER_CERT_PATH", "DOCKER_TLS_VERIFY"):
        monkeypatch.delenv(name)
    tls = TLSConfig((f"{keys}/cert.pem", f"{keys}/key.pem"), f"{keys}/ca.pem", verify=True)
    ContextAPI.create_context("far", host=docker.sandbox["docker_host"], tls_cfg=tls)
    ContextAPI.set_current_context("far") if chosen_by == "config" else monkeypatch.setenv(
        "DOCKER_CONTEXT", "far"
    )
    check_sandbox(settings := SandboxSettings(backend="docker"))
    assert docker.asked
    monkeypatch.setenv("DOCKER_CONTEXT", "gone")
    with pytest.raises(InputError, match="context, gone"):
        check_sandbox(settings)
    monkeypatch.setenv("DOCKER_HOST", f"unix://{tmp_path}/other")
    with pytest.raises(InputError, match=f"{tmp_path}/other"):
        check_sandbox(settings)


def test_a_registrys_limit_and_an_engines_hiccups_only_delay_a_trial(docker, task, caplog):
    docker.refusals.update(
        pull=[(500, RATE_LIMIT), (429, "Slow down"), (500, "net/http: TLS handshake timeout")]
    )
    docker.refusals.update(
        create=[None], start=[(503, "Try later")], delete=[(404, "None"), (503, "Try later")]
    )
    verdict = asyncio.run(idle_trial(task, docker))
    assert (verdict.error, verdict.reward, docker.made) == (None, 0, {})
    assert (verdict.metrics["waited"] > 0, RATE_LIMIT in caplog.text) == (True, True)


def test_a_build_waits_for_its_base_but_not_for_a_step_that_fails(docker, tmp_path):
    failed = "The command '/bin/sh -c grep \"rate limit\" a' returned a non-zero code: 2"
    docker.statuses = iter([{"error": RATE_LIMIT}, {"error": failed}])
    assert failed in asyncio.run(idle_trial(make_task(tmp_path / "task"), docker)).error


def test_an_image_that_does_not_exist_fails_at_once(docker, task):
    docker.refusals["pull"] = [(404, "manifest for a:429 not found: manifest unknown")]
    assert "manifest unknown" in asyncio.run(idle_trial(task, docker)).error


def test_every_refusal_of_a_busy_cluster_only_delays_a_trial(kubernetes, task, caplog):
    later = (429, "Too many requests, please try again later.")
    race = (409, 'Operation cannot be fulfilled on resourcequotas "share": the object has been modified')
    unknown = (403, 'pods "a" is forbidden: status unknown for quota: share')
    kubernetes.refusals.update(
        create=[FULL_QUOTA, later, race, unknown, (500, "etcdserver: request timed out"), None]
    )
    kubernetes.refusals.update({kind: [later] for kind in ("list", "trial", "firewall", "delete")})
    kubernetes.statuses = iter(
        [
            unscheduled("Scheduling is blocked due to non-empty scheduling gates", "SchedulingGated"),
            {"phase": "Failed", "reason": "OutOfcpu", "message": "Node didn't have enough resource: cpu"},
            pod_status(stuck("ContainerCreating")),
            pod_status(stuck("ErrImagePull", "dial tcp: i/o timeout")),
            pod_status(firewall=stuck("ImagePullBackOff", f"{BACK_OFF}: ErrImagePull: {RATE_LIMIT}")),
        ]
    )
    last = trial(task, SOLVE, sandbox=kubernetes.sandbox)
    assert (last.error, last.rewards, kubernetes.made) == (None, {"reward": 1}, {})
    assert (any(kubernetes.refusals.values()), list(kubernetes.statuses)) == (False, [])
    assert caplog.text.count("waiting to start") == 1
    assert "1 sandbox is waiting to start (0:00 so far). Kubernetes is busy: pods" in caplog.text


def test_waiting_is_no_part_of_a_trials_time(kubernetes, task, monkeypatch):
    pauses, pause, now = [], waiting.NotReady.pause, time.monotonic

    def skip_ahead(error, elapsed):
        pauses.append(pause(error, elapsed))
        return 0

    monkeypatch.setattr(time, "monotonic", lambda: now() + sum(pauses))
    monkeypatch.setattr(waiting.Busy, "pause", skip_ahead)
    monkeypatch.setattr(waiting.Busy, "longest_pause", 20)
    full = unscheduled(f"{NO_ROOM}No preemption victims found for incoming pod.")
    throttled = pod_status(stuck("ErrImagePull", "pull QPS exceeded"))
    kubernetes.refusals.update(look=[(429, "Too many", {"Retry-After": 100})], create=[FULL_QUOTA] * 4)
    kubernetes.statuses = iter(
        [*[full] * 4, throttled, *[pod_status(stuck("ImagePullBackOff", BACK_OFF))] * 3]
    )
    verdict = asyncio.run(idle_trial(task, kubernetes, start_timeout=60, deadline=60))
    assert (verdict.error, verdict.reward, verdict.metrics["waited"] > sum(pauses)) == (None, 0, True)
    assert (pauses[0] >= 100, min(pauses) >= 20, len(pauses)) == (True, True, 13)
    assert kubernetes.asked.count("delete") == 2  # the first pod had used up its spare time on the node


@pytest.mark.parametrize(
    ("refusal", "statuses", "said"),
    [
        (
            {"create": [(403, QUOTA.format("limits.cpu=1100m", "limits.cpu=0", "limits.cpu=1"))]},
            [],
            "whole quota",
        ),
        ({"create": [(403, 'User "ann" cannot create resource "pods"')]}, [], "cannot create"),
        ({"trial": [(403, 'User "ann" cannot get resource "pods/attach"')]}, [], 'failed: User "ann"'),
        ({}, [pod_status(stuck("ErrImagePull", "a:429: not found"))], "not found"),
        ({}, [pod_status(stuck("ErrImagePull", RATE_LIMIT), stuck("InvalidImageName"))], "InvalidImageName"),
        ({}, [pod_status({"terminated": {"exitCode": 128, "message": "python3: not in $PATH"}})], "$PATH"),
    ],
)
def test_what_can_never_work_fails_at_once_with_its_cause(kubernetes, task, refusal, statuses, said):
    kubernetes.refusals.update({kind: list(answers) for kind, answers in refusal.items()})
    kubernetes.statuses = iter(statuses)
    verdict = asyncio.run(idle_trial(task, kubernetes))
    assert (verdict.ending, said in verdict.error, kubernetes.made) == ("env_setup_failed", True, {})


def test_a_pod_that_fits_no_node_has_only_its_time_to_start(kubernetes, task):
    kubernetes.statuses = repeat(unscheduled(f"{NO_ROOM}Preemption is not helpful for scheduling."))
    check_sandbox(SandboxSettings(**kubernetes.sandbox))  # which imports the client
    error = asyncio.run(idle_trial(task, kubernetes, start_timeout=2)).error
    assert ("start_timeout" in error, "Insufficient cpu" in error, kubernetes.made) == (True, True, {})


@pytest.mark.parametrize("when", ["trial", "reading"])
def test_ctrl_c_ends_a_wait_and_leaves_no_pod(kubernetes, tmp_path, monkeypatch, when):
    def long_pause(*_):
        pods.extend(kubernetes.made)
        threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT)).start()
        return 20

    pods = []
    monkeypatch.setattr(waiting.Busy, "pause", long_pause)
    kubernetes.statuses = iter([unscheduled("0/1 nodes are available: 1 Too many pods.")])
    task = make_task(tmp_path / "task", "echo pip install a" if when == "reading" else "true")
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            trial(task, sandbox=kubernetes.sandbox | {"inline_build": True})
    finally:
        signal.signal(signal.SIGINT, previous)
    assert (len(pods), kubernetes.made, "trial" in kubernetes.asked) == (1, {}, False)
