"""The cockpit in a real browser."""

import pytest
from playwright.sync_api import expect

from support.browser import browsing, fits_wide_and_narrow, needs_chromium
from support.servers import serving

pytestmark = needs_chromium


@pytest.fixture(scope="module")
def cockpit():
    with (
        serving("env", "serve", "cricket", ESPALIER_TOKEN="s3cret") as (url, _),
        browsing(f"{url}/web?token=s3cret") as page,
    ):
        yield page


@pytest.fixture
def page(cockpit):
    expect(cockpit.locator("#lines tr").first).to_be_visible()
    cockpit.evaluate("sessionStorage.clear()")
    cockpit.reload()
    expect(cockpit.locator("#board")).to_contain_text("Call the toss")
    return cockpit


def submit(form):
    said = form.page.locator("#commentary li")
    count = said.count()
    form.locator("button").click()
    expect(said).to_have_count(count + 1)


def test_play_an_over_rewind_fork_and_compare(page):
    board, said = page.locator("#board"), page.locator("#commentary li")
    while "(1.0)" not in board.inner_text():
        submit(page.locator("#tools form").first)
    page.locator("[data-tool=reflect] input").fill("<img src=x onerror=alert(1)>")
    submit(page.locator("[data-tool=reflect]"))
    expect(page.locator("#rubrics")).to_contain_text("<img src=x")

    turns, after_over = said.count(), board.inner_text()
    said.nth(1).get_by_text("Rewind").click()
    expect(said).to_have_count(turns - 2)
    submit(page.locator("#tools form").first)
    assert board.inner_text() == after_over  # the same ball, with the same luck

    page.get_by_text("Play to the end").click()
    expect(page.locator("#tools")).to_contain_text("The match is over")
    page.locator("#fresh").check()
    said.nth(said.count() - 4).get_by_text("Fork").click()
    expect(said.first).to_contain_text("New luck")
    page.locator("#watch select").select_option("random")
    page.get_by_text("Play an over").click()
    expect(board).to_contain_text("(1.0)")
    rows = page.locator("#lines tr")
    expect(rows.nth(2)).to_contain_text("Fork 1 at 0.3 of innings 1")
    expect(page.locator("#chart polyline")).to_have_count(4)
    fits_wide_and_narrow(page, "cockpit")

    lines, score = rows.all_inner_texts(), board.inner_text()
    page.reload()
    expect(rows).to_have_count(3)
    assert (rows.all_inner_texts(), board.inner_text()) == (lines, score)
    said.nth(said.count() - 2).get_by_text("Rewind").click()
    expect(rows.nth(2)).to_contain_text("Fork 1 at 0.1 of innings 1")
    rows.nth(1).locator("button").click()
    expect(page.locator("#tools")).to_contain_text("The match is over")


def test_planning_keeps_the_delivery_form_and_stops_before_a_default_ball(page):
    forms = page.locator("#tools form")
    submit(forms.first)
    chosen = forms.first.locator("select").first.select_option(index=2)
    for left in (3, 2, 1):
        expect(page.locator("#plans-left")).to_contain_text(f"you have {left} left")
        submit(forms.nth(1))
    expect(page.locator("#plans-left")).to_contain_text("Play now")
    expect(page.locator("#tools button:enabled")).to_have_count(1)
    assert [forms.first.locator("select").first.input_value()] == chosen
    submit(forms.first)
    expect(page.locator("#plans-left")).to_contain_text("you have 3 left")
    expect(page.locator("#commentary .error")).to_have_count(0)


def test_a_new_match_that_fails_leaves_the_old_one_to_play(page):
    page.get_by_label("Seed").fill("99999999999999999")
    page.get_by_text("New match").click()
    submit(page.locator("#tools form").first)
    page.get_by_label("Seed").fill("5")
    page.route("**/web/line*", lambda route: route.abort(), times=1)
    page.get_by_text("New match").click()
    expect(page.locator("#fault")).to_be_visible()
    submit(page.locator("#tools form").first)
    expect(page.locator("#commentary li")).to_have_count(2)
    expect(page.locator("#fault")).to_be_hidden()
