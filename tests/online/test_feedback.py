"""Feedback that comes in parts, rules that misbehave, and a state that is whole and private."""

import json
import os
import shutil
import socket
import sys
from contextlib import closing

import httpx
import pytest
import yaml

from espalier import EspalierError, InputError, OnlineLearner
from espalier.online.rules import OnlineSdft
from espalier.online.state import StateFile

from support.online import small_task
from support.servers import serving


@pytest.fixture
def learner(tmp_path):
    with OnlineLearner(small_task(warmup=1), state=tmp_path / "state.db") as opened:
        yield opened


def stored(path):
    with closing(StateFile(path, writable=False)) as file:
        return file.counts() | {"memory": file.learned()["memory"]}


def tell(learner, id, *correct, **feedback):
    is_news = learner.feedback(id, *correct, **feedback)
    assert learner.wait(60)
    return is_news


@pytest.mark.parametrize(("reward", "rises"), [(-5, False), (0, False), (2.5, True)])
def test_the_default_rule_learns_from_a_reward_alone(learner, reward, rises):
    choice = learner.decide("a")
    tell(learner, choice.id, reward=reward)
    change = learner.decide("a").probs[choice.action] - choice.probs[choice.action]
    assert learner.history(choice.id)["fate"] == "learned"
    assert change > 0.001 if rises else change < -0.001


def test_a_label_after_a_reward_and_an_outcome_after_that_are_kept_and_learned_from(learner, tmp_path):
    choice = learner.decide("a")
    other = next(action for action in choice.probs if action != choice.action)
    assert tell(learner, choice.id, reward=1)
    assert tell(learner, choice.id, other)
    ((_, before, label),) = stored(tmp_path / "state.db")["memory"]
    assert tell(learner, choice.id, other, outcome="sent back")
    ((_, after, _),) = stored(tmp_path / "state.db")["memory"]
    assert (label, after != before) == (list(choice.probs).index(other), True)

    assert not tell(learner, choice.id, good=False, reward=1, outcome="sent back")
    for contradiction in ({"good": True}, {"reward": 2}, {"outcome": "kept"}):
        with pytest.raises(InputError, match="has other feedback"):
            learner.feedback(choice.id, **contradiction)
    assert learner.history(choice.id)["feedback"] == {"correct": [other], "reward": 1, "outcome": "sent back"}
    assert learner.status().items() >= {"feedback": 1, "updates": 6, "fates": {"learned": 1}}.items()


@pytest.mark.parametrize(("rule", "last"), [("icl", 2), ("reinforce", -3)])
def test_other_rules_keep_one_row_for_a_decision(tmp_path, rule, last):
    with OnlineLearner(small_task(), [f"task.rule={rule}"], state=tmp_path / "state.db") as learner:
        id = learner.decide("a").id
        for feedback in ({"correct": "stay"}, {"reward": -3}, {"outcome": "late"}):
            assert tell(learner, id, **feedback)
        assert learner.history(id)["fate"] == "stored"
    assert [row[-1] for row in stored(tmp_path / "state.db")["memory"]] == [last]


def test_feedback_that_grows_while_it_is_learned_from_is_not_lost(learner, tmp_path, monkeypatch):
    id, observe = learner.decide("a").id, OnlineSdft.observe

    def interrupted(*arguments):
        learner.feedback(id, "stay")
        return observe(*arguments)

    monkeypatch.setattr(OnlineSdft, "observe", interrupted)
    tell(learner, id, ["left", "stay"])
    assert [label for _, _, label in stored(tmp_path / "state.db")["memory"]] == [2]


def test_a_rule_that_exits_costs_one_lesson_or_one_decision(learner, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(OnlineSdft, "observe", lambda *_: sys.exit(0))
        tell(learner, learner.decide("a").id, "stay")
        patch.setattr(OnlineSdft, "observe", lambda *_: os.fsdecode(b"caf\xe9"))
        tell(learner, learner.decide("a").id, "stay")
        patch.setattr(OnlineSdft, "action_probs", lambda *_: sys.exit(0))
        with pytest.raises(EspalierError, match="The rule online-sdft failed: SystemExit"):
            learner.decide("a")
    tell(learner, learner.decide("a").id, "stay")
    assert learner.status()["fates"] == {"failed": 1, "caf?": 1, "learned": 1}


def test_a_state_is_private_and_whole_without_its_other_files(learner, tmp_path):
    def modes():
        return {path.name: path.stat().st_mode & 0o777 for path in tmp_path.glob("state.db*")}

    private = dict.fromkeys(("state.db", "state.db-wal", "state.db-shm"), 0o600)
    tell(learner, learner.decide("a").id, "stay")
    assert modes() == private
    assert stored(shutil.copy(tmp_path / "state.db", tmp_path / "copy.db"))["updates"] == 2
    learner.close()
    (tmp_path / "state.db").chmod(0o644)
    with closing(StateFile(tmp_path / "state.db")):
        assert modes() == private


def as_another_user(url, request):
    """The status of a request from a socket that `nobody` made."""
    os.seteuid(65534)
    try:
        connection = socket.socket()
    finally:
        os.seteuid(0)
    with connection:
        connection.connect(("127.0.0.1", httpx.URL(url).port))
        connection.sendall(f"{request} HTTP/1.1\r\nHost: localhost\r\n\r\n".encode())
        return int(connection.recv(12)[9:])


def edit_through_the_service(url, folder, command, monkeypatch):
    def run(name, *options):
        status, out, error = command(
            "online", name, folder / "task.yaml", "--state", folder / "state.db", *options
        )
        return error if status else json.loads(out)

    (folder / "rows.jsonl").write_text(
        '{"text": "Ms Zyx", "label": "stay", "person": 5}\n{"id": 7, "reward": 2}\n'
    )
    assert run("import", "--rows", folder / "rows.jsonl") == {"added": 1, "updated": 1, "unchanged": 0}
    assert [row["context"] for row in httpx.get(f"{url}/decisions?person=5", timeout=60).json()["rows"]] == [
        "Ms Zyx"
    ]
    assert run("correct", "--id", "7", "--good=false") == {"repeat": False}
    monkeypatch.setattr("espalier.commands.online._BYTES_IN_A_REQUEST", 1)
    (rows := folder / "rows.csv").write_text(f"text,label,person\na,left,5\na,left,5\n{'x' * 900},stay,5\n")
    error = run("import", "--rows", rows)
    assert ("rows.csv, line 4: The prompt has" in error, "stored before that: 2." in error) == (True, True)
    rows.write_text(rows.read_text().replace("x" * 900, "x"))
    assert run("import", "--rows", rows) == {"added": 1, "updated": 0, "unchanged": 2}
    assert (run("delete", "--person", "5"), run("retry")) == ({"deleted": 4}, {"retried": 0})
    assert not any(b"Zyx" in path.read_bytes() for path in folder.glob("state.db*"))
    assert "No decision has the id '8'" in run("delete", "--id", "8")
    (folder / "task.yaml").write_text((folder / "task.yaml").read_text().replace("left", "west"))
    assert "that it was started with" in run("rebuild", "task.rule=rag")
    assert httpx.post(f"{url}/rebuild", timeout=60).status_code == 400
    assert run("rebuild", "--renamed", "left=west")["fates"] == {"stored": 1}
    assert httpx.get(f"{url}/decisions/7", timeout=60).json()["action"] == "west"


def test_the_service_keeps_its_records_to_its_owner_and_closes_them_when_told_to_stop(
    tmp_path, command, monkeypatch
):
    (tmp_path / "task.yaml").write_text(yaml.safe_dump(small_task()))
    with serving("online", "serve", tmp_path / "task.yaml", "--state", tmp_path / "state.db") as (
        url,
        process,
    ):
        httpx.post(f"{url}/decide", json={"context": "a", "id": "7", "allowed": ["left"]}, timeout=60)
        httpx.post(f"{url}/feedback", json={"id": "7", "good": True}, timeout=60)
        assert httpx.get(f"{url}/decisions/7", timeout=60).json()["context"] == "a"
        edit_through_the_service(url, tmp_path, command, monkeypatch)
        if os.geteuid() == 0 and sys.platform == "linux":
            requests = ("GET /status", "GET /decisions/7", "POST /reset", "POST /delete", "POST /rebuild")
            assert [as_another_user(url, request) for request in requests] == [200, 403, 403, 403, 403]
        process.terminate()
        assert process.wait(60) == 0
    assert [path.name for path in tmp_path.glob("state.db*")] == ["state.db"]
    assert stored(tmp_path / "state.db").items() >= {"decisions": 1, "feedback": 1}.items()
