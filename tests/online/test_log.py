"""The log is the truth: whatever is done to it, the weights are those that it alone would give."""

import json
import shutil
import sqlite3
import threading
from contextlib import closing
from pathlib import Path

import pytest
import torch
import yaml
from safetensors.torch import load

from espalier import EspalierError, InputError, OnlineLearner, read_online_log, rebuild_online
from espalier.online import worker
from espalier.online.log.importing import planned, read_log_file, read_source
from espalier.online.log.rows import LogRow
from espalier.online.rules import OnlineSdft
from espalier.online.state import StateFile, read_log

from support.models import tiny_model
from support.online import case_task, small_task

STORED = Path(__file__).parents[1] / "stored"
CASES = {"1": ("rain", "stay"), "2": ("Ms Zyx is ill", "left"), "3": ("fog", "right"), "4": ("sun", "left")}


def task(**rule):
    return small_task(**{"warmup": 1, "steps": 1, "decision_weight": 0.3} | rule)


def learned(path):
    """The weights, the optimiser and the memory, and what each row carries of them."""
    with closing(StateFile(path, writable=False)) as file:
        stored, carried = file.learned(), [(row.id, row.step, row.probs, row.updates) for row in file.rows()]
    assert stored["memory"]
    return stored["tensors"], stored["memory"], stored["updates"], carried


def live(learner, cases):
    """Some feedback comes late and in parts, and one decision never gets any."""
    for id, (text, label) in cases.items():
        learner.decide(text, id=id, person="zyx" if id == "2" else None)
        learner.feedback(id, ["stay", "right"] if id == "1" else label)
        learner.wait(60)
        if id == "3":
            learner.decide("hail", id="unheard")
            learner.feedback("1", cases["1"][1])
            learner.wait(60)
    return learner


def all_bytes(folder):
    return b"".join(path.read_bytes() for path in folder.iterdir())


def test_after_a_correction_it_equals_a_learner_that_was_told_the_truth(tmp_path):
    config = task(epsilon=1)  # both take the same actions, which the teacher is shown
    with OnlineLearner(config, state=tmp_path / "right.db") as learner:
        live(learner, CASES)
    with OnlineLearner(config, state=tmp_path / "state.db") as learner:
        live(learner, CASES | {"2": (CASES["2"][0], "right")})
        assert learned(tmp_path / "state.db")[0] != learned(tmp_path / "right.db")[0]
        assert learner.correct("2", "left")
        assert not learner.correct("2", ["left"])
    assert learned(tmp_path / "state.db") == learned(tmp_path / "right.db")


def test_after_a_deletion_it_equals_a_learner_that_never_met_the_person(tmp_path, monkeypatch):
    config, state = task(teacher_weight=0), tmp_path / "own/state.db"
    monkeypatch.setattr(worker, "_RETRY_SECONDS", 0.01)
    with OnlineLearner(config, state=tmp_path / "right.db") as learner:
        expected = live(learner, {id: case for id, case in CASES.items() if id != "2"}).decide("snow", id="5")
    with OnlineLearner(config, state=state) as learner, closing(sqlite3.connect(state)) as reader:
        live(learner, CASES)
        reader.executescript("BEGIN; SELECT * FROM decisions")
        assert learner.delete(person="zyx ", wait=False) == 1
        while "held_up_by" not in learner.status()["rebuilding"]:
            assert not learner.wait(0.1)
        reader.rollback()
        assert learner.delete(person="zyx") == 0
        assert learner.decide("snow", id="5") == expected
        assert (b"zyx" in all_bytes(state.parent).lower(), b"hail" in all_bytes(state.parent)) == (
            False,
            True,
        )
    assert learned(state) == learned(tmp_path / "right.db")


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    state = tmp_path_factory.mktemp("trained") / "state.db"
    with OnlineLearner(task(epsilon=0.6), state=state) as learner:
        live(learner, CASES)
        learner.decide('=1+1,"é"\n', id="@5", allowed="left", explore=False, person="+43")
        learner.feedback("@5", good=False, reward=-2, outcome="-\r\n'\0")
        learner.wait(60)
    return state


@pytest.fixture
def state(trained, tmp_path):
    return Path(shutil.copy(trained, tmp_path))


@pytest.mark.parametrize("name", ["log.csv", "log.jsonl", "log.parquet"])
def test_an_exported_log_gives_the_same_rows_and_weights(state, tmp_path, name):
    rows = read_online_log(state, out=tmp_path / name)
    with OnlineLearner(task(epsilon=0.6), state=tmp_path / "new.db") as learner:
        assert learner.import_rows(tmp_path / name) == {"added": 6, "updated": 0, "unchanged": 0}
        assert learner.import_rows(tmp_path / name) == {"added": 0, "updated": 0, "unchanged": 6}
        assert learner.rows() == rows
    assert learned(tmp_path / "new.db") == learned(state)
    assert (tmp_path / name).stat().st_mode & 0o077 == 0
    if name.endswith(".csv"):
        assert """,'@5,'+43,"'=1+1,""" in (tmp_path / name).read_text()


def test_rows_say_how_each_action_was_drawn_and_can_be_filtered(state):
    *free, limited = rows = read_online_log(state)
    for row in free:
        assert row["explored"] == (row["action"] != max(row["probs"], key=row["probs"].get))
        assert row["probability"] == pytest.approx(0.2 if row["explored"] else 0.6)
    assert limited.items() >= {"action": "left", "probability": 1, "explored": False}.items()
    assert [] != read_online_log(state, explored=True) == [row for row in rows if row["explored"]]
    assert read_online_log(state, person="zyx") == read_online_log(state, contains="ms ZYX") == rows[1:2]
    assert read_online_log(state, last=6) == rows != read_online_log(state, last=2) == rows[-2:]
    assert [row["id"] for row in read_online_log(state, fate="learned", last=3)] == ["3", "4", "@5"]


def test_a_call_can_limit_the_actions_or_forbid_exploring_and_be_repeated_in_any_order(tmp_path):
    with OnlineLearner(task(epsilon=1), state=tmp_path / "state.db") as learner:
        limited = [learner.decide("a", allowed=["stay", "left"]) for _ in range(8)]
        assert {choice.action for choice in limited} == {"left", "stay"}
        assert (limited[0].probs["right"], sum(limited[0].probs.values())) == (0, pytest.approx(1))
        assert learner.history(limited[0].id)["probability"] == 0.5
        sure = [learner.decide("a", explore=False) for _ in range(5)]
        assert {choice.action for choice in sure} == {max(sure[0].probs, key=sure[0].probs.get)}

        first = learner.decide({"a": "x\ny", "b": {"c": 1, "d": 2}}, id="7", allowed=["left", "stay"])
        assert learner.decide({"b": {"d": 2, "c": 1}, "a": "x\ny"}, id="7", allowed=["stay", "left"]) == first
        for context, options, message in (
            ({"b": {"d": 1, "c": 2}, "a": "x\ny"}, {"allowed": ["left", "stay"]}, "another context"),
            ({"a": "x\ny"}, {"allowed": ["left", "stay"]}, "another context"),
            ({"a": "x\ny", "b": {"c": 1, "d": 2}}, {"allowed": "right"}, "another allowed"),
            ("a", {"allowed": []}, "names no action"),
            ("a", {"allowed": ["lef"]}, "Did you mean left"),
        ):
            with pytest.raises(InputError, match=message):
                learner.decide(context, id="7", **options)


def with_actions(*actions):
    config = task(epsilon=0.6)
    config["task"]["actions"] = list(actions)
    return config


def test_actions_are_added_renamed_and_retired(state, tmp_path):
    config, rows = with_actions("up", "west", "stay"), read_online_log(state)
    with OnlineLearner(task(epsilon=0.6), state=state) as learner:
        for changes, message in (
            ({}, "--renamed left=up or --retired left"),
            ({"renamed": {"lef": "west"}}, "Did you mean left"),
            ({"renamed": {"left": "stay"}}, "cannot be merged"),
            ({"renamed": {"left": "east"}}, "not in task.actions"),
            ({"retired": ["stay"]}, "still in task.actions"),
        ):
            with pytest.raises(InputError, match=message):
                learner.rebuild(config, **changes)
        learner.rebuild(config, renamed={"left": "west"}, retired=["right"])
        assert learner.history("2")["feedback"]["correct"] == ["west"]
        assert learner.history("@5")["feedback"]["correct"] == ["up", "stay"]  # "wrong" admits a new one
        assert (learner.history("3")["fate"], learner.feedback("unheard", "up")) == ("retired", True)
        learner.wait(60)
    with OnlineLearner(config, state=tmp_path / "new.db") as learner:
        learner.import_rows(json.loads(json.dumps(rows).replace('"left"', '"west"')), retired=["right"])
        learner.import_rows([{"id": "unheard", "correct": "up"}])
        learner.wait(60)
    assert learned(state) == learned(tmp_path / "new.db")


def test_another_model_or_rule_and_back_again_gives_the_first_weights(state):
    before, other = learned(state), ["task.rule=rag", f"model.name={tiny_model(seed=1)}"]
    assert rebuild_online(task(), other, state=state)["updates"] == 0
    assert (read_log(state).rule, len(learned(state)[1])) == ("rag", 4)
    rebuild_online(task(epsilon=0.6), ["task.rule=online-sdft"], state=state)
    assert learned(state) == before


def test_the_old_learner_answers_during_a_rebuild_and_is_whole_if_that_is_cut_short(
    state, tmp_path, monkeypatch
):
    busy, may_end, observe = threading.Event(), threading.Event(), OnlineSdft.observe

    def slowly(*arguments):
        busy.set()
        may_end.wait(60)
        return observe(*arguments)

    monkeypatch.setattr(OnlineSdft, "observe", slowly)
    config, before = with_actions("left", "right", "stay", "up"), learned(state)
    with OnlineLearner(task(epsilon=0.6), state=state) as learner:
        learner.rebuild(config, wait=False)
        assert busy.wait(60)
        for id in "abcd":
            assert "up" not in learner.decide(id, id=id).probs
        learner.feedback("a", "stay")
        assert learner.status()["rebuilding"] == {"done": 1, "of": 12}
        with pytest.raises(InputError, match="Another rebuild"):
            learner.rebuild()
        killed = shutil.copy(state, tmp_path / "killed.db")
        assert learned(killed)[:3] == before[:3]
        may_end.set()
        assert learner.wait(60)
        assert ("up" in learner.history("d")["probs"], learner.history("a")["fate"]) == (True, "learned")
        after = learned(state)
        learner.rebuild()
    assert learned(state) == after
    may_end.clear()
    with OnlineLearner(config, state=killed) as learner:
        assert "up" not in learner.decide("e").probs
        may_end.set()
        assert learner.wait(60)
        assert "up" in learner.decide("e").probs


def test_a_rebuild_that_fails_changes_nothing_and_failed_lessons_can_be_retried(state, monkeypatch):
    before = learned(state)
    with OnlineLearner(task(epsilon=0.6), state=state) as learner:
        with monkeypatch.context() as patch:
            patch.setattr(OnlineSdft, "observe", lambda *_: 1 / 0)
            with pytest.raises(EspalierError, match=r"failed on decision '1'.*ZeroDivisionError"):
                learner.rebuild()
            assert (learned(state), "ZeroDivision" in learner.status()["rebuild_error"]) == (before, True)
            learner.feedback("unheard", "stay")
            learner.wait(60)
        learner.feedback(learner.decide("a").id, "left")
        learner.wait(60)
        assert (learner.retry(), learner.wait(60), learner.retry()) == (1, True, 0)
        after = learned(state)
        learner.rebuild()
        rebuilt = learned(state)
        assert (learner.status()["fates"], rebuilt[2:]) == ({"learned": 7}, after[2:])
        # The failed lesson left its text in the prefix cache, which changes the rounding of its teacher.
        torch.testing.assert_close(load(rebuilt[0]), load(after[0]))
        assert rebuilt[1] == [[text, pytest.approx(target), action] for text, target, action in after[1]]


def test_a_rebuild_does_not_bring_back_what_a_reset_forgot(state):
    with OnlineLearner(task(), state=state) as learner:
        learner.reset()
        learner.feedback(learner.decide("a").id, "left")
        learner.wait(60)
        before = learned(state)
        learner.delete("4")
    assert learned(state)[:3] == before[:3]


def test_examples_that_a_reset_forgot_are_learned_again_when_they_are_imported_again(tmp_path):
    examples = [{"text": "red", "label": "fish"}, {"text": "sky", "label": "apple"}]
    with OnlineLearner(case_task(), state=tmp_path / "state.db") as learner:
        learner.import_rows(examples)
        taught = learner.decide("red").probs
        learner.reset()
        assert learner.import_rows(learner.rows())["updated"] == 0
        assert learner.decide("red").probs != taught
        assert [learner.import_rows(examples)["updated"] for _ in range(2)] == [2, 0]
        assert learner.wait(60)
        assert learner.decide("red").probs == taught


@pytest.mark.parametrize("rule", ["cases", "rag"])
def test_an_example_that_is_too_long_to_learn_from_is_refused(tmp_path, rule):
    config = case_task() if rule == "cases" else small_task()
    rows = [{"text": text, "label": next(iter(config["task"]["actions"]))} for text in ("a", "x " * 900)]
    with OnlineLearner(config, [f"task.rule={rule}"], state=tmp_path / "state.db") as learner:
        with pytest.raises(InputError, match=r"row 2: .*task\.max_tokens"):
            learner.import_rows(rows)
        assert learner.rows() == []


@pytest.fixture
def config_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("task.yaml").write_text(yaml.safe_dump(task(epsilon=0.6), sort_keys=False))
    return "task.yaml"


def test_the_commands_start_from_examples_and_edit_them(config_file, command):
    def run(name, *options):
        status, out, error = command("online", name, config_file, "--state", "state.db", *options)
        assert status == 0, error
        return json.loads(out)

    Path("a.csv").write_text(
        "Text;Label\n" + "".join(f"{n};{'left' if n < 4 else 'stay'}\n" for n in range(8))
    )
    assert run("import", "--rows", "a.csv")["added"] == 8
    rows = [json.loads(line) for line in command("online", "log", "state.db")[1].splitlines()]
    assert [row["context"] for row in rows] == list("04152637")  # they were sorted by label
    assert (rows[0]["action"], rows[0]["fate"], rows[-1]["probs"] != rows[0]["probs"]) == (
        None,
        "learned",
        True,
    )
    assert run("delete", "--id", rows[0]["id"], "--id", rows[1]["id"]) == {"deleted": 2}
    Path("b.csv").write_text(f"id,correct\n{rows[2]['id']},right\n")
    assert run("import", "--rows", "b.csv", "--replace") == {"added": 0, "updated": 1, "unchanged": 0}
    assert [label for _, _, label in learned("state.db")[1]] == [1, 2, 0, 2, 0, 2]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("2,b,lef,0.5,true,", "'lef' is no action. Did you mean left"),
        ("2,b,left,0.5,,up", "add it to task.actions"),
        ("2,b,left,0,true,", "probability 0 is outside (0, 1]"),
        ("2,b,left,1.5,true,", "probability 1.5 is outside (0, 1]"),
        ("2,b,left,nan,true,", "probability='nan' is not a number"),
        ("2,b,left,1,maybe,", "Write true or false"),
        ("2,b,left,1,true,right", "leaves no action"),
        ("2,b,,,true,", "No action was taken"),
        ("2,b,,,,", "names no right action"),
        ("2,,left,1,true,", "has no context"),
        ("1,b,left,1,true,", "also that of log.csv, line 2"),
        ("2,b,left", "3 of the header's 6 cells"),
    ],
)
def test_a_bad_row_is_named_before_anything_is_written(config_file, command, line, message):
    Path("log.csv").write_text(f"id,context,action,probability,good,correct\n1,a,left,1,true,\n{line}\n")
    status, _, error = command("online", "import", config_file, "--state", "state.db", "--rows", "log.csv")
    assert (status, "log.csv, line 3: " in error, Path("state.db").exists()) == (2, True, False)
    assert message in error


def test_an_import_or_a_deletion_that_does_not_fit_the_log_changes_nothing(state):
    good, before = {"context": "new", "correct": "LEFT", "time": "2026/01/31"}, read_online_log(state)
    with OnlineLearner(task(), state=state) as learner:
        assert learner.import_rows([before[0] | before[0]["earlier"][0]], replace=True)["unchanged"] == 1
        for row, message in (
            ({"id": "2", "correct": "stay"}, "add --replace"),
            ({"id": "2", "context": "other", "correct": "left"}, "another context"),
            ({"id": "1", "person": "zyx", "correct": "stay"}, "not logged as this person's"),
            (good | {"time": 46053.4}, "is not a time"),
            (good | {"time": 202601310930}, "is not a time"),
            (good | {"time": "01/02/2026"}, "its day or its month first"),
            (
                good | {"action": "left", "allowed": "left", "behaviour": {"left": 0.5, "stay": 0.5}},
                "not allowed",
            ),
            ({"context": "x" * 900, "correct": "left"}, "task.max_tokens"),
            ({"context": "a", "action": "left", "behaviour": {"left": 0.2}}, "not a distribution"),
        ):
            with pytest.raises(InputError, match=f"row 2: .*{message}"):
                learner.import_rows([good, row])
        for options in ({}, {"ids": ["2", "9"]}):
            with pytest.raises(InputError, match=r"either ids or a person|No decision has the id '9'"):
                learner.delete(**options)
    assert read_online_log(state) == before


@pytest.mark.parametrize(
    ("time", "heard"),
    [
        ("01/02/2026 14:30", "13/02/2026"),
        ("2/1/2026 2:30:00 PM", "2/13/2026"),
        ("1.2.2026, 14:30:00", "2026-02-13"),
        (1769956200000, "1770940800"),
    ],
)
def test_times_and_numbers_are_read_as_other_programs_write_them(time, heard):
    given = {"context": "a", "action": "left", "time": time, "heard": heard, "reward": "\N{MINUS SIGN}2.5"}
    given |= {"probability": "0.4%", "behaviour": {"Left": 0, "stay": 1}}
    (row,) = read_log_file([given], ["left", "stay"], ())
    assert (row.time, row.latest.time, row.latest.reward) == (1769956200, 1770940800, -2.5)
    assert row.behaviour == {"left": 0.004, "stay": 1}


def test_a_known_id_is_found_with_the_spaces_that_it_has():
    table = read_source([{"id": " 7", "correct": "left"}])
    assert list(planned(table, ["left", "stay"], (), {" 7": LogRow(" 7", "a")}, replaces=False).told) == [
        " 7"
    ]


def test_a_state_of_format_1_keeps_its_calls_and_its_reset_and_can_be_edited(tmp_path):
    stored = STORED / "online-1-reset"
    expected = json.loads((stored / "expected.json").read_text())
    state = Path(shutil.copy(stored / "state.db", tmp_path))
    rows = read_online_log(state)
    assert [(row["fate"], row["good"]) for row in rows[:3]] == [
        ("reset", None),
        ("learned", None),
        ("learned", False),
    ]
    with pytest.raises(InputError, match=r"another task\.rule"):
        OnlineLearner(stored / "task.yaml", ["task.rule=rag"], state=state)
    assert state.read_bytes() == (stored / "state.db").read_bytes()
    with OnlineLearner(stored / "task.yaml", state=state) as learner:
        assert learner.rows() == rows
        again = learner.decide(
            {"note": "a\nb", "from": {"zip": 8010, "city": "Graz"}, "size": 3}, id="mapping"
        )
        assert vars(again) == expected["mapping"]
        learner.rebuild()
        assert learner.status()["updates"] == expected["updates"]
        assert learner.decide("a").probs == pytest.approx(expected["probs"], abs=1e-4)
        learner.delete("wrong")
        assert b"private words" not in all_bytes(tmp_path)
