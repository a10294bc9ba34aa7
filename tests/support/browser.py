"""The system's Chromium, kept off the network."""

import os
import shutil
from contextlib import contextmanager

import pytest
from playwright.sync_api import expect, sync_playwright

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
needs_chromium = pytest.mark.skipif(CHROMIUM is None, reason="Chromium is not installed")
_QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
_FLAGS = [*_QUIET, "--disable-gpu"]


@contextmanager
def browsing(url):
    """A page on which no script may fail."""
    with sync_playwright() as playwright:
        page, errors = (
            playwright.chromium.launch(executable_path=CHROMIUM, args=_FLAGS).new_page(),
            [],
        )
        page.set_default_timeout(60_000)
        expect.set_options(timeout=60_000)
        page.on("pageerror", lambda error: errors.append(error))
        page.goto(url)
        yield page
        assert errors == []


def fits_wide_and_narrow(page, name):
    for size, width in (("wide", 1280), ("narrow", 375)):
        page.set_viewport_size({"width": width, "height": 900})
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        if folder := os.environ.get("ESPALIER_SCREENSHOTS"):
            page.screenshot(path=f"{folder}/{name}-{size}.png", full_page=True)
    page.set_viewport_size({"width": 1280, "height": 900})
