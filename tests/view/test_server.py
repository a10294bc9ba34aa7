import json
import math
from pathlib import Path

import pytest
from starlette.testclient import TestClient

import espalier
from espalier.rundir.directory import RunDirectory
from espalier.serve.hosting import AccessControl
from espalier.view import episodes
from espalier.view.document import as_json
from espalier.view.runs import Runs
from espalier.view.server import viewer_app

from support.teams import trees


def client(*runs):
    return TestClient(AccessControl(viewer_app(Runs(runs)), None), "http://127.0.0.1/api/runs/")


def all_pages(http, **filters):
    found, following = [], {}
    while following is not None:
        page = http.get("0/episodes", params=filters | following).raise_for_status().json()
        found, following = found + page["episodes"], page["next"]
    return [(one["step"], one["id"], one["reward"]) for one in found]


@pytest.mark.parametrize(
    ("filters", "holds"),
    [
        ({}, lambda step, episode: True),
        ({"first_step": 2, "last_step": 2}, lambda step, episode: step == 2),
        ({"min_reward": 1, "max_reward": 1}, lambda step, episode: episode.reward == 1),
        ({"text": "B<IMG>"}, lambda step, episode: episode.reward < 3),
        ({"text": 'onerror="doc', "ending": "done", "role": "agent"}, lambda step, episode: True),
        ({"ending": " DONE", "role": "Agent"}, lambda step, episode: True),
        ({"text": "role"}, lambda step, episode: False),
        ({"text": "picture"}, lambda step, episode: False),
        ({"ending": "error"}, lambda step, episode: False),
        ({"role": "judge"}, lambda step, episode: False),
    ],
)
@pytest.mark.parametrize(("size", "seconds"), [(5, 60), (50, -1)])
def test_filters_and_pages_agree_with_the_trees(walked, monkeypatch, filters, holds, size, seconds):
    monkeypatch.setattr(episodes, "PAGE", size)
    monkeypatch.setattr(episodes, "_SECONDS", seconds)
    every = [
        (step, episode) for step in (3, 2, 1) for tree in trees(walked, step) for episode in tree.episodes
    ]
    expected = [(step, episode.last.id, episode.reward) for step, episode in every if holds(step, episode)]
    assert all_pages(client(walked), **filters) == expected


def test_a_tree_shows_credit_and_which_tokens_were_trained(walked):
    nodes = client(walked).get("0/trees/1/1").json()["decisions"]
    (tree,) = espalier.read_trees(walked / "traces/step-000001.parquet", group=1)
    for node, decision in zip(nodes, tree.decisions, strict=True):
        pieces, logprobs, trained = zip(*node["tokens"], strict=True)
        assert ("".join(pieces).strip(), logprobs) == (decision.text, tuple(decision.logprobs))
        assert [place for place, is_trained in enumerate(trained) if is_trained] == list(decision.drawn)
    first, second = (node for node in nodes if node["parent"] == "1/0/1")
    assert first["credit"] == pytest.approx(first["value"] - second["value"])


def test_a_live_killed_or_torn_run_opens(copy):
    http, summary = client(copy), json.loads((copy / "summary.json").read_text())
    stamp = http.get("0").json()["stamp"]
    (copy / "summary.json").write_text(json.dumps(summary | {"status": "running"}))
    with RunDirectory(copy).locked():
        assert http.get("0").json()["status"] == "running"
    lines = (copy / "metrics.jsonl").read_bytes().splitlines()
    (copy / "metrics.jsonl").write_bytes(b"\n".join([lines[0], b"\0\xff", b"[]", lines[1], lines[2][:20]]))
    (copy / "traces/step-000003.parquet").write_bytes(b"PAR1")
    overview = http.get("0").json()
    assert (overview["status"], overview["stages"][0]["metrics"]["step"]) == ("killed", [0, 1, 2])
    assert overview["stamp"] != stamp
    page = http.get("0/episodes").json()
    assert (page["unreadable"], page["episodes"][0]["step"]) == ([3], 2)
    assert http.get("0/trees/3/0").status_code == 400
    (copy / "summary.json").write_text("{")
    (copy / "config.yaml").write_text("")
    assert len(client(copy).get("0").json()["warnings"]) == 2
    assert client(copy).get("0/trees/1/0").status_code == 200
    assert espalier.report(copy, out=copy / "r.html").exists()


def test_nothing_outside_the_run_is_served_and_other_sites_are_refused(copy, walked):
    for name in ("metrics.jsonl", "traces/step-000001.parquet"):
        (copy / name).unlink()
        (copy / name).symlink_to(walked / name)
    http = client(copy)
    assert http.get("0").json()["stages"][0]["metrics"]["step"] == [0]
    order = {"step": 1, "decision": "0/0/1", "checkpoint": 1}
    for path in ("0/trees/1/0", "0/trees/2/9", "-1", "1", "0/trees/..%2F..%2Fx/0", "0/episodes?min_reward=x"):
        assert http.get(path).status_code in (400, 404)
    assert http.post("0/fork", json=order).status_code == 400
    for headers in ({"origin": "https://other.example"}, {"host": "other.example"}):
        assert http.post("0/fork", json=order | {"step": 2}, headers=headers).status_code == 403
    assert http.post("0/fork", json=order | {"step": 2}).status_code == 200


def test_folders_of_runs_and_the_first_format(walked, tmp_path, command):
    stored = Path(__file__).parents[1] / "stored/format-1"
    runs = Runs([stored, walked, walked]).renewed()
    assert [run.path for run in runs] == [
        *(p.parent for p in stored.glob("*/summary.json")),
        walked,
    ]
    assert all_pages(client(stored))
    for arguments, message in (
        (["view", tmp_path], "is not a run"),
        (["view"], "Name from 1"),
        (["report", walked.parent, "--out", tmp_path / "a.html"], "a folder of runs"),
        (["report", walked, "--out", tmp_path / "a.json"], "End its name with .html"),
    ):
        status, _, error = command(*arguments)
        assert (status, message in error) == (2, True)


def test_numbers_that_are_not_finite_reach_the_page_as_null():
    assert as_json({"a": [math.nan, -math.inf, "NaN"]}) == '{"a":[null,null,"NaN"]}'
