"""What the viewer makes of a run's files: timelines, filters, diffs, and what the first release stored."""

import csv
import json
import shutil

import pytest
import yaml
from matplotlib.image import imread

import espalier
from espalier.base.logs import write_log
from espalier.trace.record import Decision, Tree
from espalier.trace.store import write_trees
from espalier.view.episodes import Query, StepTable
from espalier.view.runs import Runs, one_run
from espalier.view.transcripts import turns_of
from espalier.view.trees import stored_tree

from support.coding import ASK, Scripted, make_task, play, trial
from support.runs import tiny_config
from support.teams import needs_sandbox, trees
from support.viewed import Larder, calls


def outline(run):
    overview = one_run(run).overview()
    stages = [(stage["name"], stage["offset"]) for stage in overview["stages"]]
    return overview["status"], stages, overview["waiting"]


def without_notes(run, step, *names):
    own = trees(run, step)
    for decision in (decision for tree in own for decision in tree.decisions):
        decision.notes = {name: value for name, value in decision.notes.items() if name not in names}
    write_trees(run / f"traces/step-{step:06d}.parquet", own, step)


def test_a_run_is_live_in_its_first_stage_and_between_stages(tmp_path, monkeypatch):
    from espalier.training import stages

    seen, find_model = [], stages.find_model
    monkeypatch.setattr(stages, "find_model", lambda own: seen.append(outline(tmp_path)) or find_model(own))
    config = tiny_config(stages={"short": {"env.turns": 1}, "long": {}}, run__steps=1)
    espalier.train(config, out=tmp_path, on_step=lambda _: seen.append(outline(tmp_path)))
    both = [("short", 0), ("long", 1)]
    assert seen == [*[("running", both[:1], ["long"])] * 2, ("running", both, [])]
    assert (outline(tmp_path), len(Runs([tmp_path]).renewed())) == (("finished", both, []), 1)


def test_the_stages_of_the_first_release_are_ordered_by_their_starts(kinds, tmp_path):
    run = shutil.copytree(kinds / "stages", tmp_path / "run")
    (run / "stages/easy").rename(run / "stages/a")
    starts = {"stages/warmup": None, "stages/a": "/old/run/stages/warmup", ".": "/old/run/stages/a"}
    for folder, start in starts.items():
        config = yaml.safe_load((file := run / folder / "config.yaml").read_text())
        config["run"]["start_from"] = start and f"{start}/checkpoints/step-2"
        del config["provenance"]["stages"]
        file.write_text(yaml.safe_dump(config))
    assert outline(run) == ("finished", [("warmup", 0), ("a", 2), ("last", 4)], [])


def test_the_rollbacks_of_the_first_release_are_told_apart_and_take_their_warnings(copy):
    write_log(copy / "rolled_back.jsonl", [{"step": step, "reward": -1} for step in (1, 2, 3, 3)])
    events = [(2, "entropy"), (2, "rollback"), (2, "length"), (3, "rollback"), (3, "rollback"), (3, "stop")]
    summary = json.loads((copy / "summary.json").read_text())
    summary["events"] = [{"step": step, "kind": kind, "message": ""} for step, kind in events]
    (copy / "summary.json").write_text(json.dumps(summary))
    (stage,) = one_run(copy).overview()["stages"]
    assert [one["metrics"]["step"] for one in stage["rollbacks"]] == [[1, 2], [3], [3]]
    assert [event["rollback"] for event in stage["events"]] == [1, 1, 0, 2, 3, 0]


def test_a_plot_has_every_stage_and_what_was_rolled_back(kinds, tmp_path):
    run = shutil.copytree(kinds / "stages", tmp_path / "run")
    for stage in (run / "stages/easy", run):
        shutil.copytree(kinds / "rollback/set-aside", stage / "set-aside")
    assert [[*one_run(run).traces(rollback)] for rollback in (1, 2, 3)] == [[3, 4], [5, 6], []]
    espalier.plot(run, out=tmp_path / "run.png")
    rows = list(csv.DictReader((tmp_path / "run.csv").open(newline="")))
    assert [(float(row["step"]), row["stage"], row["rollback"]) for row in rows] == [
        *((step, "warmup", "") for step in (1, 2)),
        *((step, "easy", rollback) for rollback in ("", "1.0") for step in (3, 4)),
        *((step, "advanced", rollback) for rollback in ("", "2.0") for step in (5, 6)),
    ]
    espalier.plot(tmp_path / "run.csv", out=tmp_path / "again.png")
    picture = imread(tmp_path / "run.png")
    assert (imread(tmp_path / "again.png") == picture).all()
    assert (picture[..., 0] - picture[..., 2] > 0.5).any()  # only what was rolled back is red


@pytest.mark.parametrize(
    ("query", "found"),
    [
        ({"result": "solved"}, [0]),
        ({"result": "unsolved"}, [1, 2]),
        ({"result": "failed"}, [2]),
        ({"result": "unscored"}, [3]),
        ({"result": "cut"}, [1]),
        ({"min_reward": 1.63}, [0, 1]),
        ({"min_reward": 1.633}, [1]),
        ({"max_reward": 1.63}, [0, 1, 2]),
        ({"text": "CAFÉ"}, [1]),
        ({"text": "tests_output"}, []),
    ],
)
def test_filters_by_result_by_the_shown_return_and_by_notes(tmp_path, query, found):
    endings = [
        {"rewards": {"reward": 1.625}, "success": True},
        {"rewards": {"reward": 1.634}, "truncated": True, "notes": {"tests_output": "No café"}},
        {"rewards": {"reward": 0.0}, "error": "Too slow"},
        {"rewards": None, "error": "The judge is down"},
    ]
    tree = Tree([Decision(id=f"0/{line}/1", ending="done", **own) for line, own in enumerate(endings)])
    write_trees(tmp_path / "step.parquet", [tree])
    assert StepTable(tmp_path / "step.parquet").matching(Query(**query)).tolist() == found


def test_online_decisions_say_if_they_were_trained_also_in_the_first_release(kinds, tmp_path):
    def shown(run):
        trace = one_run(run).trace(1)
        return [stored_tree(trace, group)["decisions"][0] for group in range(1, 21)]

    (run,) = kinds.glob("online-sdft-*/seed-0")
    assert {one["trained"] for one in shown(run) if one["ending"] == "learned"} == {"yes"}
    assert {one["trained"][:3] for one in shown(run) if one["ending"] != "learned"} == {"no:"}
    without_notes(older := shutil.copytree(run, tmp_path / "run"), 1, "actions", "trained", "no_fork")
    assert shown(older) == shown(run)


@needs_sandbox
def test_a_trial_of_the_first_release_shows_its_files_whole(kinds, tmp_path):
    without_notes(run := shutil.copytree(kinds / "coding", tmp_path / "run"), 1, "diff", "no_fork")
    notes = stored_tree(one_run(run).trace(1), 0)["decisions"][0]["notes"]
    assert "shown whole: calc.py\n def add(a, b):\n     return a * b\n" in notes["diff"]
    assert ("Removed: old.txt" in notes["diff"], "no_fork" in notes, "work" in notes) == (True, True, False)


@needs_sandbox
def test_a_diff_of_odd_files(tmp_path):
    odd = r"printf 'a\0' > binary; printf end > open; touch empty; ln -s far/away link; "
    odd += "mkdir y; head -c 70M /dev/zero > y/z"
    assert trial(make_task(tmp_path), ASK + odd).notes["diff"].splitlines() == [
        "[It wrote too much to read, so files may be missing here.]",
        "Written, and binary or too large to show: binary",
        "Added, and empty: empty",
        *("--- /dev/null", "+++ b/link", "@@ -0,0 +1 @@", "+A link to far/away"),
        *("--- /dev/null", "+++ b/open", "@@ -0,0 +1 @@", "+end", "\\ No newline at end of file"),
        "Written, and binary or too large to show: y/z",
    ]


def test_the_last_results_are_kept_when_the_turns_run_out():
    config = tiny_config(
        env__name=Larder, rollout__player="script", rollout__max_turns=1, loss__name="supervised"
    )
    with espalier.Trainer(config, {"rollout.group_size": 1, "rollout.problems": 1}) as trainer:
        (turn,) = turns_of(trainer.rollout()[0]).values()
    assert turn["said"]["results"][::3] == ["tea is number 1", "ham is number 4"]


@needs_sandbox
def test_a_harness_gets_its_results_by_id_even_past_its_last_turn(tmp_path):
    harness = f"""python3 - <<'END'
import json, os, urllib.request as u
messages = [{{"role": "user", "content": "Go"}}]
for turn in (1, 2, 3):
    body = json.dumps({{"messages": messages, "tools": {[Larder.take.schema]}}}).encode()
    answer = json.load(u.urlopen(os.environ["OPENAI_BASE_URL"] + "/chat/completions", body))
    messages.append(reply := answer["choices"][0]["message"])
    for call in reversed(reply["tool_calls"]):
        result = str(turn) + call["function"]["arguments"][-5:-2]
        messages.append({{"role": "tool", "tool_call_id": call["id"], "content": result}})
END"""
    policy = Scripted(calls(("take", {"thing": "tea"}), ("take", {"thing": "jam"})))
    (episode,) = play(make_task(tmp_path), harness, policy, {"max_turns": 2})
    turns = turns_of(Tree(episode.decisions)).values()
    assert [turn["said"]["results"] for turn in turns] == [["1tea", "1jam"], ["2tea", "2jam"]]
    assert [len(turn["told"]) for turn in turns] == [1, 0]
