"""Runs on a real Ray cluster of two nodes, each with one core, on loopback."""

import json
import logging
import os
import pickle
import re
import signal
import socket
import subprocess
import sys
import time
from contextlib import closing

import numpy as np
import pyarrow.parquet as pq
import pytest
import ray
import torch
from packaging.version import Version
from ray.cluster_utils import Cluster
from safetensors.torch import load_file

import espalier
from espalier.cluster.connection import connected
from espalier.cluster.handles import Payload
from espalier.cluster.placement import Node, Placement, WorkerSlot, place
from espalier.cluster.settings import ClusterSettings
from espalier.cluster.workers import WorkerGroup
from espalier.config.model import load_config
from espalier.rollout.event_loop import EventLoop
from espalier.workers.ray_driver import RemoteLearners, open_worker_group

from support.forking import forking_python
from support.models import tiny_model
from support.runs import metrics, tiny_config, weights

PRELOADED = (
    *("espalier.workers.ray_actors", "espalier.workers.build", "espalier.learn.shard_loading"),
    *("peft", "transformers.models.llama.modeling_llama"),
)


@pytest.fixture(scope="module")
def address():
    """As at full size, a config and a group's tokens go through the object store, and not inside a call."""
    is_old = Version(ray.__version__) < Version("2.61")  # it may read a worker's variables as it is imported
    job = json.dumps({"runtime_env": {} if is_old else {"py_executable": forking_python(PRELOADED)}})
    node = {"num_cpus": 1, "num_gpus": 2, "include_dashboard": False, "object_store_memory": 10**8}
    node |= {"no_monitor": True, "include_log_monitor": False}
    cluster = Cluster()
    cluster.add_node(**node, _system_config={"max_direct_call_object_size": 1000})
    cluster.add_node(**node)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RAY_JOB_CONFIG_JSON_ENV_VAR", job)
        yield cluster.address
    cluster.shutdown()


@pytest.fixture
def fetched(monkeypatch):
    """Grows by one whenever this process, the driver, fetches the tokens of a group."""
    calls, fetch = [], Payload.fetch
    monkeypatch.setattr(Payload, "fetch", lambda payload: calls.append(1) or fetch(payload))
    return calls


@pytest.fixture
def batches(monkeypatch):
    """For each step, the episodes that each learner is sent."""
    found, send = [], RemoteLearners._send

    def sending(learners, method, packed):
        if method == "step":
            found.append([{decision.line for decision in sent} for sent, _ in ray.get(packed)])
        return send(learners, method, packed)

    monkeypatch.setattr(RemoteLearners, "_send", sending)
    return found


def wait_until(look):
    deadline = time.monotonic() + 300
    while not (found := look()):
        assert time.monotonic() < deadline
        time.sleep(0.1)
    return found


def assert_same_traces(run, alone):
    ours, theirs = (pq.read_table(one / "traces").to_pydict() for one in (run, alone))
    for name in ("entropy", "advantage", "logprobs"):
        rounded = (np.hstack(columns.pop(name), dtype=float, casting="unsafe") for columns in (ours, theirs))
        np.testing.assert_allclose(*rounded, atol=1e-3)
    assert ours == theirs


@pytest.fixture
def signalling(caplog):
    """Makes an `on_step` that signals some workers after a step."""
    caplog.set_level(logging.INFO, "espalier")

    def on_step(step, number, *names):
        def send(row):
            for name in names if row["step"] == step else ():
                told = re.compile(rf"The {name} (?:is|was lost, and is now) process (\d+)")
                os.kill(int(wait_until(lambda told=told: told.findall(caplog.text))[-1]), number)

        return send

    return on_step


def test_losing_each_kind_of_worker_changes_nothing_and_another_world_size_resumes(
    address, tmp_path, signalling, caplog, fetched, batches
):
    """The learners repeat step 3 from tokens whose rollout worker and sampler have been killed.

    The teacher is sharded too, and follows them.
    """
    config = tiny_config(run__steps=8, run__save_every=2, loss__kl=0.05, loss__kl_target=0.01, optim__lr=1e-4)
    config |= {"teacher.name": "self", "teacher.context": "Say a, {name}.", "teacher.update_rate": 0.5}
    config |= {"optim.minibatches": 2}
    espalier.train(config, out=tmp_path / "alone")
    cluster = {
        "cluster.address": address,
        "cluster.learners": 2,
        "cluster.samplers": 2,
        "cluster.rollout_workers": 1,
    }
    kill = signalling(3, signal.SIGKILL, "rollout worker 0", "sampler 1", "learner 1")
    espalier.train(config, cluster | {"run.steps": 6}, out=tmp_path / "run", on_step=kill)
    assert [f"{name} was lost" in caplog.text for name in ("worker 0", "sampler 1", "A learner")] == [
        True
    ] * 3
    assert len(fetched) == caplog.text.count("A sample reply") - 1 == 1
    for first, second in batches:  # of 8 episodes, of which each minibatch has 4
        assert (len(first | second), first & second) == (8, set())
        assert all({line[0] for line in share} == {"0", "1"} for share in (first, second))
    assert len(batches) == 6
    assert sorted(path.name for path in (tmp_path / "run/checkpoints/step-6").glob("*.state")) == [
        "optimizer-00000.state",
        "optimizer-00001.state",
    ]
    espalier.train(config, {"run.steps": 7}, out=tmp_path / "run", resume=True)
    espalier.train(
        config,
        cluster | {"cluster.sequence_parallel": 2, "cluster.rollout_workers": 0, "cluster.samplers": 1},
        out=tmp_path / "run",
        resume=True,
    )

    assert [row["step"] for row in metrics(tmp_path / "run")] == list(range(1, 9))
    assert_same_traces(tmp_path / "run", tmp_path / "alone")
    torch.testing.assert_close(weights(tmp_path / "run"), weights(tmp_path / "alone"), atol=2e-5, rtol=0)
    exported = espalier.export(tmp_path / "run", out=tmp_path / "model")
    assert (list(tmp_path.glob("model/*.state")), load_file(f"{exported}/model.safetensors").keys()) == (
        [],
        weights(tmp_path / "alone").keys(),
    )


def test_an_async_run_on_two_pools_outlives_a_frozen_worker(
    address, tmp_path, signalling, caplog, fetched, monkeypatch
):
    """Time flies for the frozen worker alone. On a busy machine, a short timeout would end others too."""
    frozen, stop, longest = (
        [],
        signalling(2, signal.SIGSTOP, "rollout worker 0"),
        WorkerGroup._longest_silence,
    )

    def freeze(row):
        stop(row)
        frozen.extend(["rollout worker 0"] * (row["step"] == 2))

    def shortened(group, worker, has_started):
        is_frozen = worker.name in frozen and "has been silent" not in caplog.text
        return longest(group, worker, has_started) / (1000 if is_frozen else 1)

    monkeypatch.setattr(WorkerGroup, "_longest_silence", shortened)
    changes = {"cluster.address": address, "cluster.pools": "separate"}
    changes |= {
        "rollout.staleness": 1,
        "loss.correction": "token",
        "model.lora": True,
        "run.steps": 5,
        "eval.episodes": 2,
    }
    summary = espalier.train(tiny_config(), changes, out=tmp_path / "run", on_step=freeze)
    assert (summary["status"], re.findall("The (.*) has been silent", caplog.text)) == ("finished", frozen)
    assert len(list(tmp_path.glob("run/traces/*"))) == 5
    assert len(fetched) == caplog.text.count("A sample reply") == 1
    assert max(row["version_lag/max"] for row in metrics(tmp_path / "run")) >= 1
    assert espalier.eval(tmp_path / "run", ["eval.episodes=2"]).to_dict() == summary["eval"]["after"] | {
        "tier": "validation",
        "step": 5,
        "trained_on": 0,
    }


def test_a_trainer_on_a_cluster_works_as_in_one_process_and_fetches_only_tokens_that_are_read(
    address, tmp_path, fetched, signalling, monkeypatch
):
    """Its default rollout worker has the driver's variables. In the end it loses a learner for good."""
    monkeypatch.setenv("RIGHT_ANSWER", "a")
    rows = [{"prompt": f"Say {number}."} for number in range(4)]
    rewards = [lambda completions: [float(text == os.environ["RIGHT_ANSWER"]) for text in completions]]
    parts = {
        "rows": {"name": "prompts", "data": rows, "choices": ["a", "b"], "rewards": rewards},
        "walk": {"name": "support.envs:Walk", "rollout": {"max_turns": 1}},
    }
    config = tiny_config(env__name="mix", env__parts=parts, optim__lr=1e-4)
    config |= {"loss.kl": 0.1, "loss.kl_in": "reward", "credit": "leave_one_out", "rollout.group_size": 8}

    def two_steps(trainer):
        for step in range(2):
            first, second = trees = trainer.rollout()
            if not step:
                second.decisions[0].text, second.decisions[1].rewards = "changed", {"changed": 2.0}
            siblings = trainer.fork(first.decisions[0], count=5)
            row = trainer.update(trainer.advantages(trees))
        figures = [row[name] for name in ("reward", "reply_tokens", "entropy", "kl_to_start", "grad_norm")]
        return trees, figures + [value for own in trainer.logprobs(siblings).values() for value in own]

    def contents(tree):
        return [
            (d.id, d.part, list(d.context), d.tokens, d.text, d.messages, d.sizes) for d in tree.decisions
        ]

    with espalier.Trainer(config, out=tmp_path / "alone") as trainer:
        alone, expected = two_steps(trainer)
    cluster = {"cluster.address": address, "cluster.learners": 2, "cluster.max_restarts": 0}
    with espalier.Trainer(config, cluster, out=tmp_path / "run") as trainer:
        trees, figures = two_steps(trainer)
        assert (figures, fetched) == (pytest.approx(expected, abs=1e-4), [])
        assert (trees[0].decisions[0].tokens, len(fetched)) == (alone[0].decisions[0].tokens, 1)
        pickled = pickle.dumps(trees[0])
        trainer.save()
        signalling(0, signal.SIGKILL, "learner 0")({"step": 0})
        with pytest.raises(espalier.EspalierError, match=r"A learner was lost, and cluster\.max_restarts is"):
            trainer.logprobs(trees[0].decisions)
    assert_same_traces(tmp_path / "run", tmp_path / "alone")
    assert contents(pickle.loads(pickled)) == contents(alone[0])
    assert contents(trees[1]) == contents(alone[1])  # first read after the cluster was left
    assert {earned for tree in alone for earned in tree.returns} == {0, 1}


def test_a_wrong_token_is_named(address):
    code = f"from espalier.cluster.connection import connected\nwith connected({address!r}): pass"
    variables = os.environ | {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": "another"}
    said = subprocess.run([sys.executable, "-c", code], env=variables, capture_output=True, text=True).stderr
    assert "do not share a token. Set RAY_AUTH_MODE=token" in said


def test_a_fault_in_a_learner_is_told_as_it_is(address, tmp_path):
    config = load_config(tiny_config(cluster__address=address, model__freeze="nothing"))
    with (
        open_worker_group(config, trains=True) as group,
        pytest.raises(espalier.InputError, match=r"^model\.freeze"),
    ):
        RemoteLearners(config, group, EventLoop(), None, tmp_path)


def test_a_piece_of_work_is_taken_up_max_restarts_times_and_a_workers_warnings_are_shown(
    address, tmp_path, caplog
):
    class Fragile:
        def work(self, file, *faults):
            with file.open("a") as attempts:
                attempts.write(".")
            match faults[len(file.read_text()) - 1]:
                case "exit":
                    os._exit(1)
                case "memory":  # as Ray's memory monitor ends a call
                    raise ray.exceptions.OutOfMemoryError("The node is low on memory.")
                case warning:
                    logging.getLogger("espalier.sandbox").warning(warning)
                    return file.read_text()

    with (
        connected(address) as nodes,
        closing(WorkerGroup(ClusterSettings(max_restarts=2), Placement([], [], []))) as group,
        closing(EventLoop()) as loop,
    ):
        worker = group.start("worker", WorkerSlot(nodes[0].id), Fragile, computes=False)
        assert loop.run(worker.call("work", tmp_path / "a", "exit", "memory", "It is busy.")) == "..."
        wait_until(lambda: "It is busy." in caplog.text)
        with pytest.raises(
            espalier.EspalierError, match=r"The worker was lost, and cluster\.max_restarts is"
        ):
            loop.run(worker.call("work", tmp_path / "b", "memory", "memory", "memory", "Too late."))
    assert (tmp_path / "b").read_text() == "..."


def test_processes_get_the_nodes_and_gpus_of_their_slots(address):
    """The nodes only claim to have GPUs."""

    def whereabouts():
        return [ray.get_runtime_context().get_node_id(), os.environ["CUDA_VISIBLE_DEVICES"]]

    settings = ClusterSettings(learners=2, samplers=1, rollout_workers=3, pools="separate")
    with connected(address) as nodes:
        group = WorkerGroup(settings, placement := place(nodes, settings, 2, on_gpus=True, trains=True))
        slots = [*placement.learners, *placement.samplers, *placement.rollout_workers]
        workers = [group.start(str(n), slot, whereabouts, computes=False) for n, slot in enumerate(slots)]
        seen = [EventLoop().run(worker.call("copy")) for worker in workers]
        group.close()
    assert seen == [
        [slot.node, gpus] for slot, gpus in zip(slots, ["0", "1", "0,1", "", "", ""], strict=True)
    ]
    assert placement.learners[0].node == placement.learners[1].node != placement.samplers[0].node


@pytest.mark.parametrize(
    ("settings", "devices", "said"),
    [
        ({"learners": 17}, 1, "need 17 GPUs.*the larger number, 17. There are 16 free.*cluster.learners"),
        ({"learners": 12, "samplers": 2, "pools": "separate"}, 4, "2 x 4 = 8.*both, 20.*cluster.samplers"),
        ({"samplers": 1}, 16, "at most 8 on a node"),
    ],
)
def test_a_topology_that_cannot_be_placed_is_refused_with_the_arithmetic(settings, devices, said):
    with pytest.raises(espalier.InputError, match=said):
        place(
            [Node("a", 64, 8), Node("b", 64, 8)],
            ClusterSettings(**settings),
            devices,
            on_gpus=True,
            trains=True,
        )


def test_default_rollout_workers_are_beside_the_driver_and_others_are_spread():
    def nodes_of(trains=True, **settings):
        nodes = [Node("a", 64), Node("head", 8, has_driver=True), Node("b", 64)]
        placed = place(nodes, ClusterSettings(**settings), 1, on_gpus=False, trains=trains)
        return [slot.node for slot in placed.rollout_workers]

    assert [nodes_of(address="auto", samplers=n) for n in (0, 9, 100)] == [["head"] * n for n in (1, 2, 8)]
    assert nodes_of() == nodes_of(False, address="auto") == nodes_of(address="auto", rollout_workers=0) == []
    assert sorted(nodes_of(address="auto", rollout_workers=3)) == ["a", "b", "head"]


def test_preflight_counts_this_machines_cores_and_names_a_cluster_that_is_not_there():
    with pytest.raises(espalier.InputError, match="need 4096 cores"):
        espalier.check(tiny_config(cluster__learners=4096))
    with pytest.raises(espalier.InputError, match="HOST:PORT"):
        espalier.check(tiny_config(cluster__address="head"))
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        place = f"127.0.0.1:{unused.getsockname()[1]}"
        with pytest.raises(espalier.EspalierError, match=f"cluster.address={place} cannot be reached"):
            espalier.check(tiny_config(cluster__address=place, model__name=tiny_model()))
