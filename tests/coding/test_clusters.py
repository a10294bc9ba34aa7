"""What Docker and Kubernetes are asked for, and that nothing is left in them."""

import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import espalier
from espalier.sandbox.backend import LABEL, SandboxSpec
from espalier.sandbox.kubernetes_api import cluster as _cluster
from espalier.sandbox.kubernetes_pod import pod_manifest
from espalier.sandbox.settings import SandboxSettings

from support.coding import make_task, peer, processes_with, trial
from support.forking import forking_python
from support.kubernetes import api_server


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with api_server(peer("kubernetes") / "bin", tmp_path_factory.mktemp("cluster")) as kubeconfig:
        yield {"backend": "kubernetes", "kubeconfig": str(kubeconfig)}


def pods(cluster):
    with _cluster(SandboxSettings(**cluster)) as api:
        return api.list_namespaced_pod("default", label_selector=LABEL).items


@pytest.mark.filterwarnings("ignore:Unverified HTTPS")
@pytest.mark.parametrize(
    ("toml", "settings", "image"),
    [
        ("", {"registry": "images.test/team"}, "images.test/team/openswe-task:latest"),
        ("", {"inline_build": True}, "python:3.11-slim"),
        ("docker_image = 'far.test/swe/a:1'", {"mirror": "near.test"}, "near.test/swe/a:1"),
    ],
)
def test_a_real_api_server_takes_our_pod_which_goes_when_it_never_starts(
    tmp_path, cluster, toml, settings, image
):
    task = make_task(tmp_path / "task", task_toml=f"[environment]\ncpus = 2\nmemory_mb = 512\n{toml}")
    mounts = [{"host_path": "/data", "mount_path": "/srv/data"}]
    sandbox = (
        cluster | settings | {"start_timeout": 2, "deadline": 77, "mounts": mounts, "firewall_image": "wall"}
    )
    with ThreadPoolExecutor() as pool:
        running = pool.submit(trial, task, sandbox=sandbox)
        while not (found := pods(cluster)):
            assert not running.done(), running.result().error
    agent, firewall = (spec := found[0].spec).containers
    assert (agent.image, firewall.image, spec.active_deadline_seconds) == (image, "wall", 77 + 2)
    assert (agent.resources.requests["cpu"], agent.resources.limits["memory"]) == ("2", "1Gi")
    assert (agent.volume_mounts[-1].read_only, spec.automount_service_account_token) == (True, False)
    assert ["NET_ADMIN" in one.security_context.capabilities.add for one in spec.containers] == [False, True]
    assert (running.result().ending, pods(cluster)) == ("env_setup_failed", [])


@pytest.mark.filterwarnings("ignore:Unverified HTTPS")
def test_clean_removes_ended_pods_and_on_request_the_others(cluster, command):
    settings = SandboxSettings(**cluster)
    with _cluster(settings) as api:
        for name in ("ended", "waiting"):
            api.create_namespaced_pod("default", pod_manifest(name, SandboxSpec(settings, "image")))
        api.patch_namespaced_pod_status("ended", "default", {"status": {"phase": "Succeeded"}})
    words = ["tasks", "clean", *(f"env.sandbox.{key}={value}" for key, value in cluster.items())]
    assert command(*words, "env.sandbox.namespace=other")[1] == "Removed 0.\n"
    assert command(*words)[1] == "Removed 1.\n"
    assert [pod.metadata.name for pod in pods(cluster)] == ["waiting"]
    assert (command(*words, "--running")[1], pods(cluster)) == ("Removed 1.\n", [])


@pytest.fixture
def namespace(cluster):
    """The API, and the settings of a trial in a new namespace."""
    name = f"n{time.time_ns()}"
    with _cluster(SandboxSettings(**cluster)) as api:
        pass
    api.create_namespace({"metadata": {"name": name}})
    return api, name, cluster | {"namespace": name, "inline_build": True, "start_timeout": 3}


def set_quota(api, name, hard, used):
    """No controller runs here to count what is used."""
    if not api.list_namespaced_resource_quota(name).items:
        api.create_namespaced_resource_quota(name, {"metadata": {"name": "share"}, "spec": {"hard": hard}})
    status = {"hard": hard, "used": dict.fromkeys(hard, "0") | used}
    api.patch_namespaced_resource_quota_status("share", name, {"status": status})


def first_pod(api, name, running):
    while not (found := api.list_namespaced_pod(name).items):
        assert not running.done(), running.result().error
        time.sleep(0.1)
    return found[0]


@pytest.mark.filterwarnings("ignore:Unverified HTTPS")
def test_a_real_quota_is_waited_for_unless_one_pod_is_larger(tmp_path, namespace):
    (api, name, sandbox), task = namespace, make_task(tmp_path / "task")
    hard = {"requests.cpu": "4", "limits.cpu": "4", "requests.memory": "9Gi", "limits.memory": "9Gi"}
    set_quota(api, name, hard, {"limits.memory": "5Gi"})
    assert "larger than the whole quota" in trial(task, sandbox=sandbox | {"memory_mb": 5000}).error
    with ThreadPoolExecutor() as pool:
        running = pool.submit(trial, task, sandbox=sandbox)
        time.sleep(4)
        set_quota(api, name, hard, {})
        assert first_pod(api, name, running).spec.containers[0].resources.limits["cpu"] == "1"


@pytest.mark.filterwarnings("ignore:Unverified HTTPS")
def test_a_real_limit_range_may_give_the_firewall_more(tmp_path, namespace):
    api, name, sandbox = namespace
    limits = [{"type": "Container", "min": {"memory": "200Mi"}}]
    api.create_namespaced_limit_range(name, {"metadata": {"name": "least"}, "spec": {"limits": limits}})
    with ThreadPoolExecutor() as pool:
        running = pool.submit(trial, make_task(tmp_path / "task"), sandbox=sandbox)
        assert first_pod(api, name, running).spec.containers[1].resources.requests["memory"] == "200Mi"


@pytest.mark.filterwarnings("ignore:Unverified HTTPS")
def test_a_real_scheduler_tells_full_nodes_from_nodes_that_are_too_small(tmp_path, namespace):
    api, name, sandbox = namespace
    room = {"cpu": "2", "memory": "64Gi", "pods": "9"}
    api.create_node({"metadata": {"name": name}, "status": {"allocatable": room, "capacity": room}})
    api.patch_node(name, {"spec": {"taints": None}})
    other = {"name": "other", "image": "a", "resources": {"requests": {"cpu": "2"}}}
    api.create_namespaced_pod(
        name, {"metadata": {"name": "other"}, "spec": {"nodeName": name, "containers": [other]}}
    )
    too_large = trial(make_task(tmp_path / "a", task_toml="[environment]\ncpus = 3"), sandbox=sandbox).error
    assert ("start_timeout" in too_large, "Insufficient cpu" in too_large) == (True, True)
    with ThreadPoolExecutor() as pool:
        running = pool.submit(trial, make_task(tmp_path / "b"), sandbox=sandbox)
        time.sleep(5)
        has_waited = not running.done()
        api.delete_namespaced_pod("other", name, grace_period_seconds=0)
    api.delete_node(name)
    assert (has_waited, "Insufficient" in running.result().error) == (True, False)


def test_an_engine_or_a_cluster_that_is_not_there_is_named(tmp_path, command):
    task = make_task(tmp_path / "task")
    for backend, key in (
        ("docker", f"docker_host=unix://{tmp_path}/none"),
        ("kubernetes", f"kubeconfig={tmp_path}/none"),
    ):
        status, _, err = command("tasks", "vet", task, f"env.sandbox.backend={backend}", f"env.sandbox.{key}")
        assert (status, f"env.sandbox.{key.partition('=')[0]}" in err) == (2, True)


def test_a_sandbox_ends_when_its_trainer_is_killed(tmp_path, sandbox):
    task, mark = make_task(tmp_path / "task"), f"300.{time.time_ns()}"
    (script := tmp_path / "trainer.py").write_text(
        f"from support.coding import play\nplay({str(task)!r}, 'sleep {mark}', sandbox={sandbox})"
    )
    with subprocess.Popen(
        [forking_python(), script], env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    ) as trainer:
        while not processes_with(mark):
            assert trainer.poll() is None
            time.sleep(0.1)
        trainer.kill()
    deadline = time.monotonic() + 30
    while processes_with(mark):
        assert time.monotonic() < deadline
        time.sleep(0.1)
    espalier.clean_sandboxes({f"env.sandbox.{key}": value for key, value in sandbox.items()})
