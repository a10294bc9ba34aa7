import json
import shutil
import sqlite3
import subprocess
import sys
import threading
from pathlib import Path

import httpx
import pytest
from transformers import AutoModelForCausalLM, AutoTokenizer

from espalier import EspalierError, InputError, OnlineLearner
from espalier.online import worker
from espalier.online.rules import OnlineSdft
from espalier.online.state import StateFile

from support.forking import forking_python
from support.models import tiny_model
from support.online import small_task, tiny_encoder
from support.servers import serving

ROOT = Path(__file__).parents[2]


@pytest.fixture
def learner(tmp_path):
    with OnlineLearner(small_task(), state=tmp_path / "state.db") as opened:
        yield opened


def drill(learner, count, **feedback):
    for _ in range(count):
        learner.feedback(learner.decide("a").id, **feedback)
        learner.wait(60)
    assert learner.wait(60)
    return learner.decide("a").probs


@pytest.mark.parametrize("rule", ["online-sdft", "reinforce", "rag"])
def test_it_learns_keeps_that_over_a_restart_and_resets(tmp_path, rule):
    settings = [
        f"task.rule={rule}",
        "reinforce.batch_size=1",
        "reinforce.learning_rate=0.005",
        "reinforce.entropy=0",
    ]
    with OnlineLearner(small_task(), settings, state=tmp_path / "state.db") as learner:
        first = learner.decide({"size": 3, "name": "é"})
        before, after = learner.decide("a").probs, drill(learner, 12, correct="stay")
    assert after != before
    assert rule == "rag" or after["stay"] > before["stay"] + 0.1
    with OnlineLearner(small_task(), settings, state=tmp_path / "state.db") as learner:
        assert learner.decide("a").probs == pytest.approx(after, abs=1e-5)  # its cache is cold now
        assert learner.history(first.id)["context"] == "size: 3\nname: é"
        assert learner.feedback(first.id, good=True)
        learner.reset()
        assert learner.decide("a").probs == pytest.approx(before, abs=1e-5)
        assert learner.status().items() >= {"updates": 0, "feedback": 13, "waiting": 0}.items()


def test_feedback_counts_once_and_cannot_be_contradicted(learner):
    choice = learner.decide("a", id="order 7")
    assert learner.decide("a", id="order 7") == choice
    others = [action for action in choice.probs if action != choice.action]
    assert learner.feedback(choice.id, good=False, outcome="sent back")
    assert not learner.feedback(choice.id, others[::-1])
    for call, message in (
        (lambda: learner.feedback(choice.id, good=True), "has other feedback, which stands"),
        (lambda: learner.feedback(choice.id, outcome="kept"), "has other feedback"),
        (lambda: learner.feedback("order 8", good=True), "No decision has the id 'order 8'"),
        (lambda: learner.feedback(choice.id, "lef"), "Did you mean left"),
        (lambda: learner.feedback(choice.id), "needs correct, good or reward"),
        (lambda: learner.feedback(choice.id, others, good=True), "leaves no action"),
        (lambda: learner.feedback(choice.id, reward=float("nan")), "not a finite number"),
        (lambda: learner.feedback(learner.decide("b").id, good=False, outcome="x" * 800), "task.max_tokens"),
        (lambda: learner.decide("b", id="order 7"), "belongs to another context"),
        (lambda: learner.decide("x" * 650), "task.max_tokens"),
        (lambda: learner.decide(" "), "must be some text"),
    ):
        with pytest.raises(InputError, match=message):
            call()
    learner.wait()
    assert learner.status() == {
        "decisions": 2,
        "updates": 0,
        "feedback": 1,
        "waiting": 0,
        "fates": {"stored": 1},
    }


def test_decisions_go_on_while_it_learns(learner, monkeypatch):
    before, busy, may_end, observe = (
        drill(learner, 2, correct="left"),
        threading.Event(),
        threading.Event(),
        OnlineSdft.observe,
    )

    def slowly(*arguments):
        fate = observe(*arguments)
        busy.set()
        may_end.wait(60)
        return fate

    monkeypatch.setattr(OnlineSdft, "observe", slowly)
    learner.feedback(learner.decide("a").id, "stay")
    assert busy.wait(60)
    during, is_done = learner.decide("a").probs, learner.wait(0)
    may_end.set()
    assert (during, is_done) == (before, False)
    assert drill(learner, 0) != before


def test_a_failed_write_is_tried_again_and_a_failed_rule_is_passed_over(learner, monkeypatch):
    settle, faults = StateFile.settle, [EspalierError("The disk is full.")]

    def failing(*arguments):
        if faults:
            raise faults.pop()
        settle(*arguments)

    drill(learner, 1, correct="left")
    monkeypatch.setattr(worker, "_RETRY_SECONDS", 0)
    monkeypatch.setattr(StateFile, "settle", failing)
    before = drill(learner, 1, correct="left")
    monkeypatch.setattr(OnlineSdft, "observe", lambda rule, *_: rule.memory.append(object()))
    assert drill(learner, 1, correct="left") == before
    assert (
        learner.status().items() >= {"updates": 2, "fates": {"stored": 1, "learned": 1, "failed": 1}}.items()
    )


def test_a_state_is_tied_to_its_task_and_to_one_learner(learner, tmp_path):
    state = tmp_path / "state.db"
    with pytest.raises(InputError, match="Another learner has"):
        OnlineLearner(small_task(), state=state)
    learner.close()
    for setting in (
        f"model.name={tiny_model(seed=1)}",
        "model.lora.rank=2",
        "task.actions.up=x",
        "task.rule=icl",
    ):
        with pytest.raises(
            InputError, match=f"made with another {'.'.join(setting.split('=')[0].split('.')[:2])}"
        ):
            OnlineLearner(small_task(), [setting], state=state)
    (text := tmp_path / "notes.txt").write_text("Not a database, and not to be lost.\n" * 9)
    sqlite3.connect(theirs := tmp_path / "theirs.db").execute("CREATE TABLE decisions (a)").close()
    sqlite3.connect(state).execute("PRAGMA user_version = 99").close()
    for path in (text, theirs, state):
        content = path.read_bytes()
        with pytest.raises(InputError, match="is not a learner's state"):
            OnlineLearner(small_task(), state=path)
        assert path.read_bytes() == content


@pytest.mark.parametrize("name", ["online-1", "online-2"])
def test_a_stored_state_opens_whole(tmp_path, name):
    stored = ROOT / "tests/stored" / name
    expected = json.loads((stored / "expected.json").read_text())
    with OnlineLearner(stored / "task.yaml", state=shutil.copy(stored / "state.db", tmp_path)) as learner:
        assert learner.status() == expected["status"]
        assert "rows" not in expected or learner.rows() == expected["rows"]
        assert learner.decide("a").probs == pytest.approx(expected["probs"], abs=1e-4)
        assert learner.feedback("open", "right")
        assert drill(learner, 0) == pytest.approx(expected["probs_after"], abs=1e-3)


def test_the_example_learns_over_http(tmp_path):
    settings = [f"cases.encoder={tiny_encoder()}", "--state", tmp_path / "state.db"]
    with serving("online", "serve", ROOT / "examples/online/triage.yaml", *settings) as (url, _):
        script = [sys.executable, ROOT / "examples/online/help_desk.py", "--url", url, "--tickets", "30"]
        assert "of 30 right" in subprocess.check_output(script, text=True)
        with httpx.Client(base_url=url, timeout=60) as http:
            assert http.get("/status").json()["updates"] > 0
            assert http.post("/decide", json={"context": {"a": 1}, "id": "x/1"}).json()["id"] == "x/1"
            for body, status, said in (
                ({"id": "x/1", "correct": "west"}, 200, '"repeat":false'),
                ({"id": "x/1", "correct": ["west"]}, 200, '"repeat":true'),
                ({"id": "x/1", "correct": "north"}, 409, "other feedback"),
                ({"id": "x/2", "good": True}, 404, "No decision"),
                ({"id": "x/1", "corect": "west"}, 400, "corect"),
                ([], 400, "JSON object"),
            ):
                answer = http.post("/feedback", json=body)
                assert (answer.status_code, said in answer.text) == (status, True)
            assert http.get("/decisions/x/1").json()["feedback"]["correct"] == ["west"]
            assert http.post("/reset", headers={"origin": "https://other.example"}).status_code == 403
            assert http.post("/reset").json()["updates"] == 0


def test_kills_lose_nothing_and_apply_nothing_twice():
    script = [forking_python(), ROOT / "benchmarks/online_faults.py", tiny_model(), "--kills", "3"]
    report = json.loads(subprocess.check_output(script, timeout=300))
    assert report.items() >= {"lost": 0, "deleted": 1, "unerased": 0, "same_weights": True}.items()
    assert report["updates"] > 0


def test_a_state_made_on_the_text_half_of_a_multimodal_model_opens_on_the_whole(tmp_path):
    config, whole = small_task("gated-delta-vision", warmup=1), tiny_model("gated-delta-vision")
    AutoModelForCausalLM.from_pretrained(whole).save_pretrained(half := tmp_path / "half")
    AutoTokenizer.from_pretrained(whole).save_pretrained(half)
    with OnlineLearner(config, [f"model.name={half}"], state=tmp_path / "state.db") as learner:
        first = learner.decide("a")
        learner.feedback(first.id, "stay")
        learner.wait()
        learned = learner.decide("a").probs
    with OnlineLearner(config, state=tmp_path / "state.db") as learner:
        assert learner.decide("a").probs == pytest.approx(learned, abs=1e-5)
    assert learned != pytest.approx(first.probs, abs=0.01)
