"""Who may open the viewer, how it stops, and what it says of an episode that failed."""

import signal

import httpx

from espalier.trace.record import Decision, Tree
from espalier.trace.store import write_trees
from espalier.view.episodes import StepTable

from support.servers import serving


def test_the_viewer_needs_the_token_in_its_address_and_stops_in_order_on_a_hangup(walked):
    with serving("view", walked) as (url, process):
        bare, _, token = url.partition("?token=")
        assert len(token) >= 32
        assert httpx.get(url, timeout=60).status_code == 200
        assert httpx.get(f"{bare}api/runs?token={token}", timeout=60).json()[0]["name"] == "walk"
        refused = [
            httpx.get(bare, timeout=60),
            httpx.get(f"{bare}api/runs/0", timeout=60),
            httpx.post(f"{bare}api/runs/0/fork", timeout=60),
        ]
        assert [answer.status_code for answer in refused] == [401] * 3
        process.send_signal(signal.SIGHUP)
        assert process.wait(60) == 0


def test_a_failed_episode_is_told_from_a_wrong_one_and_from_one_that_is_left_out(tmp_path):
    endings = [
        {"rewards": {"reward": 0.0}, "ending": "done"},
        {"rewards": {"reward": -1.0}, "ending": "timeout", "error": "The reward took too long"},
        {"rewards": None, "ending": "error", "error": "The judge is down"},
    ]
    tree = Tree([Decision(id=f"0/{line}/1", turn=1, **ending) for line, ending in enumerate(endings)])
    write_trees(tmp_path / "step.parquet", [tree], 1)
    shown = map(StepTable(tmp_path / "step.parquet").describe, range(3))
    assert [(one["reward"], one["failed"]) for one in shown] == [(0, False), (-1, True), (None, False)]
