import json
import logging
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from huggingface_hub import HfApi

import espalier
from espalier.online.bundle import adapter_export
from espalier.online.bundle.graphs import _convolution_backward
from espalier.online.bundle.runner import BundleError, Runner
from espalier.online.config import load_online_config
from espalier.online.lessons import Feedback, Lesson, Observed
from espalier.online.log.learned import load_learned
from espalier.online.rule import replay_rng, teach
from espalier.online.state import StateFile

from support.hub import hub  # noqa: F401
from support.java import decided_in_java, needs_java
from support.online import small_task

HERE = Path(__file__).parent
RULE = {"rows": 8, "learning_rate": 0.003, "probe": "left", "settle_after": 9}


def task(**changes):
    """Tracing takes longer with each adapter. The gradient of these two crosses the whole layer."""
    config = small_task(**RULE | changes)
    config["model"]["lora"]["targets"] = ["k_proj", "v_proj"]
    return config


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    """Of a learner that has learned a little."""
    folder = tmp_path_factory.mktemp("export")
    logging.getLogger("torch.__trace").handlers.clear()  # with pytest's, torch describes every tensor to it
    with espalier.OnlineLearner(task(), state=folder / "state.db") as learner:
        for _ in range(3):
            learner.feedback(learner.decide("a").id, "stay")
        learner.wait()
        espalier.export_online(task(), out=folder / "bundle", state=folder / "state.db")
        assert Runner(folder / "bundle", folder / "slots").probs("a") == pytest.approx(
            list(learner.decide("a").probs.values()), abs=1e-5
        )
    return folder / "bundle"


def twin(bundle, **changes):
    config = load_online_config(task(**changes), ())
    policy = load_learned(
        StateFile(bundle.parent / "state.db", writable=False), config, config.load_policy()
    ).policy
    shipped, rule = policy.adapter(), config.rule.started(policy)
    policy.restore(shipped, updates=0)
    return rule


def test_the_runner_follows_torch_through_replay_and_restarts(bundle, tmp_path):
    rule, runner = twin(bundle), Runner(bundle, tmp_path)
    first = runner.probs("a")
    for step in range(1, 12):
        text, support = "ab" * step, (0, 1) if step % 4 == 0 else (step % 3,)
        snapshot = json.loads(json.dumps(runner.decide(text)))
        probs, action = rule.policy.probs(text), runner.actions.index(snapshot["action"])
        assert snapshot["probs"] == pytest.approx(probs, abs=1e-4)
        assert runner.behaviour(np.array(probs), step) == pytest.approx(rule.behaviour_probs(probs, step))
        teach(rule, Lesson(Observed(text), action, Feedback(support), probs, probs), step, 0)
        runner.learn(snapshot, [runner.actions[one] for one in support], rng=replay_rng(0, step))
        runner = Runner(bundle, tmp_path) if step == 6 else runner
    assert rule.policy.updates == 20
    assert runner.probs("a") == pytest.approx(rule.policy.probs("a"), abs=1e-4)
    assert runner.probs("a") != pytest.approx(first, abs=0.01)
    runner.reset()
    assert np.array_equal(Runner(bundle, tmp_path).probs("a"), first)


def test_a_torn_slot_costs_one_lesson_and_bad_lessons_cost_none(bundle, tmp_path):
    runner, seen = Runner(bundle, tmp_path), []
    for text in "abc":
        runner.learn(snapshot := runner.decide(text), "left")
        seen.append(runner.probs("a"))
    assert runner.learn(snapshot, "left") is None
    assert runner.learn(runner.decide("d"), None) is None
    assert runner.learn(runner.decide("d") | {"probs": [np.nan] * 3}, "left") is None
    for correct, message in (("right", "other feedback"), ("up", "'up' is no action")):
        with pytest.raises(BundleError, match=message):
            runner.learn(snapshot, correct)
    with pytest.raises(BundleError, match="the limit is 768"):
        runner.decide("a" * 800)
    assert {path.stat().st_mode & 0o777 for path in tmp_path.glob("slot-*")} == {0o600}
    grown = Runner(bundle, tmp_path / "grown")
    for text in "ab":
        grown.learn(last := grown.decide(text), ["left", "right"])
    assert grown.learn(last, "left") is not None
    assert grown.learn(last, None, "sent back") is not None
    assert grown.learn(last, ["left", "right"], "sent back") is None
    assert np.array_equal(runner.probs("a"), seen[2])
    (tmp_path / "slot-1").write_bytes((tmp_path / "slot-1").read_bytes()[:-9])
    assert np.array_equal(Runner(bundle, tmp_path).probs("a"), seen[1])
    (tmp_path / "slot-0").write_bytes(b"")
    with pytest.raises(BundleError, match="Both slots"):
        Runner(bundle, tmp_path)


def test_a_copy_runs_without_torch_until_a_file_changes(bundle, tmp_path):
    copy = shutil.copytree(bundle, tmp_path / "copy")
    code = "import runner, sys; runner.Runner('.', '../state').decide('a')"
    code += "; print({'torch', 'espalier'} & {*sys.modules})"
    assert subprocess.check_output([sys.executable, "-c", code], cwd=copy, text=True) == "set()\n"
    assert not any(sys.prefix.encode() in path.read_bytes() for path in bundle.iterdir())
    (copy / "adapter.bin").write_bytes((copy / "adapter.bin").read_bytes()[::-1])
    with pytest.raises(BundleError, match=r"adapter\.bin is missing or has the wrong hash"):
        Runner(copy, tmp_path / "state")


def test_the_sample_in_the_docs(bundle):
    sample = (HERE.parents[1] / "docs/devices.md").read_text().split("```python")[1].partition("```")[0]
    code = [sys.executable, "-B", "-c", sample.replace("north", "left")]
    assert subprocess.check_output(code, cwd=bundle.parent, text=True).endswith(" None\n")


@pytest.fixture
def _traced_already(bundle, monkeypatch):
    def others_graphs(policy, folder, is_split):
        for graph in bundle.glob("*.onnx"):
            shutil.copy(graph, folder)

    monkeypatch.setattr(adapter_export, "write_graphs", others_graphs)


@pytest.mark.usefixtures("_traced_already")
def test_a_bundle_names_the_commit_of_its_model(hub, tmp_path):  # noqa: F811
    hub.private = False
    hub.files = {path.name: path.read_bytes() for path in Path(task()["model"]["name"]).iterdir()}
    espalier.export_online(task(), ["model.name=me/model"], out=tmp_path / "out")
    named = json.loads((tmp_path / "out/manifest.json").read_text())["model"]
    assert named == {"name": "me/model", "revision": HfApi().model_info("me/model").sha}


@pytest.mark.usefixtures("_traced_already")
def test_a_bundle_that_differs_from_torch_is_not_published(tmp_path):
    with pytest.raises(espalier.EspalierError, match="from torch's, so it was not written"):
        espalier.export_online(task(), ["model.lora.alpha=80"], out=tmp_path / "out")
    assert not list(tmp_path.iterdir())


def test_export_refuses_other_rules_and_taken_folders(command, tmp_path):
    (tmp_path / "mine").touch()
    for setting, message in (
        ("task.rule=rag", "Set task.rule=online-sdft"),
        ("task.max_tokens=99", "is taken"),
    ):
        status, _, error = command("online", "export", "notifications-cpu", setting, "--out", tmp_path)
        assert (status, message in error) == (2, True)


def test_the_gradient_through_a_convolution():
    signal, weight, gradient = (
        torch.randn(1, 4, 7, requires_grad=True),
        torch.randn(4, 1, 3),
        torch.randn(1, 4, 9),
    )
    torch.nn.functional.conv1d(signal, weight, padding=2, groups=4).backward(gradient)
    found = _convolution_backward(gradient, signal, weight, None, [1], [2], [1], False, [0], 4, None)[0]
    torch.testing.assert_close(found, signal.grad)


@needs_java
def test_the_java_class_follows_torch(bundle, tmp_path):
    rule = twin(bundle)
    actions = list(rule.policy.task.actions)
    lessons = [
        ("a", "left"),
        ("bb", "stay"),
        ("é", "left,right"),
        ("a", "right"),
        ("d", "stay"),
        ("e", "left"),
    ]
    decided = decided_in_java(bundle, lessons, tmp_path)
    for (text, correct), (action, found) in zip(lessons, decided, strict=True):
        probs = rule.policy.probs(text)
        assert found == pytest.approx(probs, abs=1e-4)
        feedback = Feedback(tuple(map(actions.index, correct.split(","))), "noted")
        teach(rule, Lesson(Observed(text), actions.index(action), feedback, probs, probs), 1, 0)
