"""The viewer and the report in a real browser, on every kind of run."""

import json
import re
import shutil
from statistics import fmean
from urllib.parse import urlencode

import httpx
import pytest
from playwright.sync_api import expect

import espalier
from espalier.base.logs import append_log, write_log
from espalier.trace.store import read_advantages

from support.browser import browsing, fits_wide_and_narrow, needs_chromium
from support.envs import MARKUP
from support.servers import serving
from support.teams import decisions, needs_sandbox

pytestmark = needs_chromium


class Viewer:
    """One server and one page for all the tests. Runs that they put in `folder` appear in it."""

    def __init__(self, page, url, folder):
        self.page, self.url, self.folder = page, url, folder

    def open(self, name=None, **place):
        """With a run's name, only that one is ticked."""
        self.page.goto("about:blank")
        names = [run["name"] for run in httpx.get(self.url.replace("?", "api/runs?"), verify=False).json()]
        number = next(n for n, own in enumerate(names) if own.startswith(name or ""))
        self.page.goto(f"{self.url}#{urlencode({'run': number, **place})}")
        if name and not place:
            self.page.locator("#scores th input").uncheck()
            self.page.get_by_label(names[number], exact=True).first.check()
        return self.page

    def episode(self, name, **place):
        page = self.open(name, tab="episodes", **place)
        page.locator(".episode").last.click()
        expect(page.locator(".card.chosen")).to_be_visible()
        return page


@pytest.fixture(scope="module")
def viewer(walked, kinds, tmp_path_factory):
    shutil.copytree(walked, (folder := tmp_path_factory.mktemp("live")) / "copy")
    with serving("view", walked, kinds, folder) as (url, _), browsing(url) as page:
        yield Viewer(page, url, folder)


def calls(page):
    """Each call of the transcript with its result."""
    return [tuple(row.locator("> div").all_inner_texts()) for row in page.locator(".call").all()]


def write_run(folder, rows):
    folder.mkdir(parents=True)
    write_log(folder / "metrics.jsonl", rows)


def test_filter_open_and_fork(viewer):
    page = viewer.open("walk", tab="episodes")
    expect(page.locator(".episode")).to_have_count(48)
    page.get_by_label("Last step").fill("1")
    page.get_by_role("button", name="Find").click()
    expect(page.locator(".episode")).to_have_count(16)
    page.locator(".episode").first.click()
    expect(page.locator(".node")).to_have_count(4 * 5)
    page.locator(".node").nth(1).press("Enter")
    expect(page.locator(".node").nth(1)).to_have_class(re.compile("chosen"))
    expect(page.locator(".node").nth(1)).to_be_focused()
    expect(page.locator(".card")).to_have_count(2)
    expect(page.locator(".turn.chosen")).to_contain_text(MARKUP)
    expect(page.locator(".seen > .picture")).to_contain_text("<img> [")
    page.locator(".token").first.hover()
    expect(page.locator("#token-facts")).to_contain_text("), trained")

    reply, fork = (
        page.get_by_label("A reply of your own"),
        page.get_by_role("button", name="Fork", exact=True),
    )
    reply.fill("c")
    fork.click()
    expect(page.locator("#fork .error")).to_have_text("Here the reply is one of: a, b<img>.")
    reply.fill("b<img>")
    fork.click()
    expect(page.locator(".node.forked")).to_have_count(2)
    fits_wide_and_narrow(page, "tree")
    assert page.locator("img").count() == 0

    page.locator(".episode").last.click()
    expect(page.locator(".node.forked")).to_have_count(0)
    page.go_back()
    expect(page.locator(".card.chosen")).to_contain_text("Fork 1: typed, then checkpoint 3")
    page.go_back()
    expect(reply).to_have_value("b<img>")
    page.go_forward()
    page.reload()
    expect(page.locator("#tree-head")).to_contain_text("A fork lasts only until")


def test_stages_are_one_timeline_and_conversations_read_as_transcripts(viewer):
    page = viewer.open("stages")
    assert page.locator("svg[aria-label=entropy] .stage").all_text_contents() == [
        "warmup",
        "easy",
        "advanced",
    ]
    expect(page.locator("#scores .stage").last).to_contain_text("steps 5 to 6")
    expect(page.locator("svg[aria-label=reward] circle")).to_have_count(4)  # SFT has no reward
    expect(page.locator("svg[aria-label='eval/loss']")).to_be_visible()
    fits_wide_and_narrow(page, "stages")
    page.get_by_role("link", name="Settings").click()
    expect(page.locator(".differs", has_text=re.compile("^env.turns"))).to_contain_text(
        "1stage easy3stage advanced"
    )
    expect(page.locator(".owner", has_text="walk")).to_have_count(0)
    page.set_viewport_size({"width": 375, "height": 900})
    assert page.locator("#settings td").nth(1).bounding_box()["width"] > 300
    fits_wide_and_narrow(page, "settings")

    page = viewer.open("stages", tab="episodes", step=3, group=0)
    expect(page.locator("h2")).to_contain_text("Step 3 (step 1 of easy)")
    page.get_by_role("button", name="Fork", exact=True).click()
    expect(page.locator(".card.chosen")).to_contain_text("Fork 1: checkpoint 2 of easy")
    page.locator(".episode").last.click()
    expect(page.locator("#outcome")).to_contain_text("No reward was given")
    expect(page.locator(".episode b").last).to_be_empty()
    assert calls(page) == [('take(thing="tea")', "Tea taken"), ('take(thing="jam")', "Jam taken")]
    fits_wide_and_narrow(page, "sft")


def test_a_collapse_is_drawn_with_its_rollback_and_its_episodes(viewer):
    page = viewer.open("rollback")
    chart = page.locator("svg[aria-label=kl_to_previous]")
    collapse = chart.locator(".undone").get_attribute("points").split()
    healthy = [float(dot.get_attribute("cy")) for dot in chart.locator("circle").all()]
    assert (len(collapse), len(healthy)) == (2, 4)
    assert float(collapse[-1].split(",")[1]) < min(healthy) - 50
    expect(chart.locator(".rollback")).to_contain_text("Going back to step 0")
    expect(chart.locator(".event")).to_have_count(0)
    chart.hover()
    fits_wide_and_narrow(page, "rollback")
    page.get_by_text("Read the episodes that it undid").click()
    expect(page.locator(".episode")).to_have_count(16)
    page.locator(".episode").first.click()
    expect(page.locator("h2")).to_have_text("Step 2, group 0, undone by rollback 1")
    expect(page.locator("#decision")).to_contain_text("rolled back, so it cannot be forked")
    page.get_by_label("Which steps").select_option("")
    expect(page.locator(".episode")).to_have_count(32)


def test_each_call_stands_beside_its_result_in_any_format_and_to_the_last(viewer):
    page = viewer.episode("tools")
    assert calls(page) == [
        *(
            (f'take(thing="{thing}")', f"{thing} is number {n}")
            for n, thing in enumerate(("tea", "jam", "egg", "ham"), 1)
        ),
        ('take(thing="tea")', "tea is number 5"),
        ("pay()", "(This call ended the episode.)"),
        ('take(thing="jam")', "(This call was not made.)"),
    ]
    expect(page.locator(".node text").first).to_contain_text("4 calls: take(tea) take(jam)")
    expect(page.locator(".episode code")).to_contain_text("take(tea) take(jam)")
    assert len({result.bounding_box()["x"] for result in page.locator(".result").all()}) == 1
    fits_wide_and_narrow(page, "tools")

    page = viewer.episode("function")
    assert [result for _, result in calls(page)] == ["Shelf 2", "Shelf 4"]
    expect(page.locator("#fork")).to_contain_text("its tools run again")
    fits_wide_and_narrow(page, "function")

    page = viewer.episode("match")
    expect(page.locator(".node text", has_text="play_delivery").first).to_have_text(
        re.compile(r"\(\w+, \w+\)")
    )
    assert re.search("Won|Lost|Tied", calls(page)[-1][1])
    fits_wide_and_narrow(page, "match")


@needs_sandbox
def test_a_coding_trial_shows_why_it_got_its_reward_and_then_its_diff(viewer):
    page = viewer.episode("coding")
    expect(page.locator("#outcome")).to_contain_text(
        re.compile(r"^Not solved\. Return 0\..*gave 14.*a/calc\.py", re.S)
    )
    assert page.locator(".diff .removed").all_inner_texts() == ["-    return a - b", "-Stale"]
    assert page.locator(".diff .added").all_inner_texts() == ["+    return a * b", "+Done"]
    assert "H4sI" not in page.locator("#reader").text_content()  # how gzip starts in base64
    expect(page.locator("#decision")).to_contain_text("cannot be forked")
    fits_wide_and_narrow(page, "coding")
    expect(page.locator(".episode").first).to_contain_text("cut off")
    expect(page.locator(".card.chosen")).to_contain_text("cut off at the token limit")
    page.get_by_label("Result", exact=True).select_option("solved")
    expect(page.locator("#more")).to_contain_text("No episode matches")
    page.get_by_label("Text").fill("TEST_ADD failed")
    page.get_by_label("Result", exact=True).select_option("cut")
    expect(page.locator(".episode")).to_have_count(2)


def test_playouts_hang_under_their_turns(viewer):
    page = viewer.episode("playouts")
    frame = page.locator("#tree").bounding_box()
    assert page.locator("#tree svg").bounding_box()["height"] < min(160, frame["height"])
    places = page.locator(".node").evaluate_all("nodes => nodes.map(node => node.getAttribute('transform'))")
    assert len(set(places)) == len(places) > 25
    page.locator(".node.playout").first.click()
    expect(page.locator("#outcome")).to_contain_text("A scripted player finished it")
    fits_wide_and_narrow(page, "playouts")


@pytest.mark.parametrize(
    ("name", "place", "text"),
    [
        ("team", "#transcript .reply >> nth=1", r"^secondturn 2.*is a kind of \w+"),
        ("mix", "#episodes", r"Step 1, (walk|quiz), .*group 1, part (walk|quiz)"),
        ("restarts", "#outcome", "It is a restart"),
        ("run", "#transcript", r"Walls.*turn 4"),
        ("icl", ".card", r"Trainedno: this rule changed no weights.*ActionPolicyDrawn withINTERRUPT"),
    ],
)
def test_other_kinds_of_run(viewer, name, place, text):
    page = viewer.episode(name)
    expect(page.locator(place)).to_contain_text(re.compile(text, re.S))
    fits_wide_and_narrow(page, name)


def test_replies_to_one_state_are_compared_across_episodes(viewer, kinds):
    met = [one for one in decisions(kinds / "restarts", "agent") if one.turn == 3]
    credit = read_advantages(kinds / "restarts/traces/step-000001.parquet", 0)
    page = viewer.open("restarts", tab="episodes", step=1, group=0, decision=met[0].id)
    expect(page.locator("#decision")).to_contain_text(f"meets this state {len(met)} times")
    rows = [row.split("\t") for row in page.locator("#same-state tr").all_inner_texts()[1:]]
    by_reply = {one.text: [credit[other.id] for other in met if other.text == one.text] for one in met}
    assert {reply: (int(times), float(mean)) for reply, times, mean in rows} == {
        reply: (len(own), pytest.approx(fmean(own), rel=0.01)) for reply, own in by_reply.items()
    }
    fits_wide_and_narrow(page, "state")


def test_a_mix_has_a_score_and_curves_for_each_part(viewer):
    page = viewer.open("mix")
    expect(page.locator("#scores tr", has_text="Part quiz")).to_contain_text("%")
    expect(page.locator("figcaption span", has_text=re.compile(" of (quiz|walk)"))).to_have_text(
        [f"{name} of {part}" for part in ("quiz", "walk") for name in ("Validation score", "Reward")]
    )
    fits_wide_and_narrow(page, "parts")


def test_axes_and_the_readout_tell_values_apart(viewer):
    for name, steps in (("close", (1, 2, 3)), ("sparse", (1, 9))):
        write_run(
            viewer.folder / name, [{"step": n, "entropy": 1.48 + n / 1e4, "lr": 5e-6 * n} for n in steps]
        )
    page = viewer.open()
    expect(page.locator("#scores")).to_contain_text("sparse")
    page.locator("#scores th input").uncheck()
    for name in ("close", "sparse"):
        page.get_by_label(name, exact=True).first.check()
    page.get_by_label("Add a curve").select_option("lr")
    labels = [page.locator(f"svg[aria-label={name}] .level") for name in ("entropy", "lr")]
    assert labels[0].all_text_contents()[:3] == ["1.4800", "1.4802", "1.4804"]
    assert labels[1].all_text_contents()[:3] == ["0", "1e-5", "2e-5"]
    page.locator("svg[aria-label=entropy] circle").nth(1).hover(force=True)
    assert page.locator(".readout:visible div").all_inner_texts() == [
        "Step 2",
        "1.48020 close",
        "1.48010 sparse, at step 1",
    ]
    page.get_by_label("Remove lr").click()
    expect(page.locator("figure")).to_have_count(1)


def test_live_runs_grow_appear_and_go(viewer):
    page, copy = viewer.open("copy", tab="episodes"), viewer.folder / "copy"
    expect(page.locator(".episode")).to_have_count(48)
    shutil.copy(copy / "traces/step-000003.parquet", copy / "traces/step-000004.parquet")
    summary = json.loads((copy / "summary.json").read_text())
    (copy / "summary.json").write_text(
        json.dumps(summary | {"events": [{"step": 2, "kind": "kl", "message": MARKUP}]})
    )
    append_log(copy / "metrics.jsonl", [{"step": 4, "reward": 2}])
    for number in range(30):
        rows = [{"step": step, "regret": number + step / 2} for step in (1, 2)]
        write_run(viewer.folder / f"many/rule-{'abcdefghij'[number // 3]}/seed-{number % 3}", rows)
    expect(page.locator("#news")).to_contain_text("The run has 1 newer step")
    page.get_by_role("button", name="Show", exact=True).click()
    expect(page.locator(".episode").first).to_contain_text("Step 4")
    page.get_by_role("link", name="Curves").click()
    expect(page.locator("#events")).to_contain_text(MARKUP)
    swatches = page.locator("#scores tr:has-text('rule-') .swatch")
    expect(swatches).to_have_count(30)
    assert len(set(swatches.evaluate_all("all => all.map(one => one.style.background)"))) == 30
    fits_wide_and_narrow(page, "curves")
    shutil.rmtree(copy)
    expect(page.locator("#notice")).to_contain_text("copy: This run was deleted")
    expect(page.locator("#scores")).not_to_contain_text("copy")


def test_a_report_stands_alone_and_holds_every_stage(viewer, walked, kinds, tmp_path, command):
    page, requests = viewer.page, []
    assert command("report", walked, "--out", tmp_path / "new/report.html")[0] == 0
    page.goto("about:blank")
    page.on("request", lambda request: requests.append(request.url))
    page.goto((tmp_path / "new/report.html").as_uri())
    expect(page.locator("#scores")).to_contain_text("Baseline: random")
    page.get_by_role("link", name="Settings").click()
    expect(page.locator("tr", has_text=re.compile(r"^credit\.name"))).to_contain_text("fork")
    page.get_by_role("link", name="Episodes").click()
    expect(page.locator(".episode")).to_have_count(6)
    page.locator(".episode").last.click()
    expect(page.locator("#transcript")).to_contain_text(MARKUP)
    assert (page.locator("img, #fork").count(), len(requests)) == (0, 1)

    page.goto(espalier.report(kinds / "stages", out=tmp_path / "stages.html").as_uri())
    expect(page.locator("#scores .stage")).to_have_text(
        [re.compile(n) for n in ("warmup.*loss", "easy.*of warmup", "advanced")]
    )
    fits_wide_and_narrow(page, "report")
    page.get_by_role("link", name="Episodes").click()
    page.locator(".episode", has_text="Step 1 (warmup)").first.click()
    expect(page.locator("#transcript")).to_contain_text("Both are here.")
    page.goto(espalier.report(kinds / "rollback", out=tmp_path / "rollback.html").as_uri())
    page.get_by_text("Read the episodes that it undid").click()
    page.locator(".episode").first.click()
    expect(page.locator("h2")).to_contain_text("undone by rollback 1")
