"""An online learner's state in the viewer."""

import httpx
import pytest
from fastapi.testclient import TestClient
from playwright.sync_api import expect

import espalier
from espalier.view import state as viewed

from support.browser import browsing, fits_wide_and_narrow, needs_chromium
from support.envs import MARKUP
from support.online import small_task
from support.servers import serving


@pytest.fixture
def learner(tmp_path):
    """Sixty decisions, of which the first twenty were wrong and the last twenty have no feedback."""
    rows = [
        {"id": f"old-{n}", "context": f"case {n}", "action": "left", "probability": 0.9, "explored": n == 3}
        | ({"good": n >= 20} if n < 40 else {})
        for n in range(60)
    ]
    with espalier.OnlineLearner(small_task(), ["task.rule=base"], state=tmp_path / "desk.db") as learner:
        learner.import_rows([{"context": "an example", "correct": "stay"}, *rows])
        yield learner


def test_curves_filters_and_a_sample_of_a_long_log(learner, tmp_path, monkeypatch):
    monkeypatch.setattr(viewed, "_READ_AT_ONCE", 7)
    client = TestClient(viewed.state_app(tmp_path / "desk.db", {}))

    def ask(**query):
        return client.post("/api/runs/state", json=query).json()

    curves = {name: [point["value"] for point in points] for name, points in ask()["curves"].items()}
    assert (curves["right"], curves["heard"], curves["reward"]) == ([0, 0, 1, 1], [1, 1, 1, 1, 0, 0], [])
    assert curves["explored"] == [0.1, 0, 0, 0, 0, 0]
    kinds = {"": 61, "exploratory": 1, "wrong": 20, "silent": 20, "failed": 0, "example": 1}
    assert {kind: len(ask(kind=kind, count=99)["rows"]) for kind in kinds} == kinds
    assert [row["id"] for row in ask(text="CASE 5", action="left", count=2)["rows"]] == ["old-59", "old-58"]
    assert ask(action="stay")["rows"] == []
    monkeypatch.setattr(viewed, "MOST_CHARTED", 40)
    assert [(one["step"], one["value"]) for one in ask()["curves"]["right"]] == [(20, 0), (40, 1)]


def test_only_a_state_is_opened_and_only_on_its_own(learner, tmp_path, command):
    (tmp_path / "notes.txt").write_text("No state is as short as this.")
    assert "is not a learner's state" in command("view", tmp_path / "notes.txt")[2]
    assert "on its own" in command("view", tmp_path / "desk.db", tmp_path)[2]


@needs_chromium
def test_the_page_needs_its_token_and_follows_new_rows_feedback_and_deletions(learner, tmp_path):
    with serving("view", tmp_path / "desk.db") as (url, _), browsing(url) as page:
        bare, _, token = url.partition("?token=")
        assert httpx.post(f"{bare}api/runs/state", json={}).status_code == 401
        answer = httpx.post(f"{bare}api/runs/state?token={token}", json={})
        assert answer.headers["Cache-Control"] == "no-store"
        expect(page.locator(".row")).to_have_count(50)
        expect(page.locator("figcaption").first).to_contain_text("50% in all")
        page.get_by_role("button", name="More").click()
        expect(page.locator(".row")).to_have_count(61)
        expect(page.locator(".row", has=page.locator(".exploratory"))).to_contain_text("case 3")

        choice = learner.decide(f"{MARKUP} {'long' * 99}", allowed=["right", "stay"], person="ann")
        newest = page.locator(".row").first
        expect(newest).to_contain_text(MARKUP)
        newest.locator("summary").click()
        expect(newest.locator("tr", has_text="left").locator("td").last).to_have_text("0%")
        learner.feedback(choice.id, "left", outcome=MARKUP)
        expect(newest.locator("summary")).to_contain_text("Wrong, correct: left")
        expect(newest.locator(".taken")).to_be_visible()
        assert page.locator("img").count() == 0
        page.get_by_label("Kind").select_option("wrong")
        expect(page.locator(".row")).to_have_count(21)
        fits_wide_and_narrow(page, "state")

        learner.delete(person="ann")
        expect(page.locator(".row")).to_have_count(20)
        assert "longlong" not in page.content()
