"""The processor time and the memory that the viewer's server takes for a large run.

python benchmarks/viewer.py RUN --episodes 100000

The large run is made of RUN's own steps, repeated.
"""

import argparse
import json
import math
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from playwright.sync_api import sync_playwright

from espalier.base.logs import write_log
from espalier.rundir.directory import RunDirectory

QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]


def enlarge(source, target, episodes):
    rows = [row for row in source.metrics() if source.trace_file(row["step"]).exists()]
    rows *= math.ceil(episodes / sum(row["episodes"] for row in rows))
    target.trace_file(1).parent.mkdir(parents=True)
    for name in ("config.yaml", "summary.json"):
        shutil.copy(source.path / name, target.path)
    for step, row in enumerate(rows, 1):
        shutil.copy(source.trace_file(row["step"]), target.trace_file(step))
    write_log(target.metrics_file, [row | {"step": step} for step, row in enumerate(rows, 1)])
    return sum(row["episodes"] for row in rows)


def measure(run, page):
    def wait_for(selector):  # Playwright's own waiting backs off to half a second
        page.wait_for_function("selector => document.querySelector(selector)", arg=selector)

    def spent():
        ticks = Path(f"/proc/{server.pid}/stat").read_text().rpartition(")")[2].split()[11:13]
        return sum(map(int, ticks)) / os.sysconf("SC_CLK_TCK")

    marks, command = {"nothing": 0}, [sys.executable, "-m", "espalier", "view", run, "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            url = re.search(r"http\S+", server.stderr.readline())[0]
            marks["start"] = spent()
            page.goto(f"{url}#tab=episodes")
            wait_for(".episode")
            marks["overview_and_episodes"] = spent()
            page.locator(".episode").first.dispatch_event("click")
            wait_for(".card")
            marks["tree"] = spent()
            page.fill("[name=text]", "no episode says this")
            page.keyboard.press("Enter")
            page.wait_for_selector("text=No episode matches", timeout=600_000)
            marks["search_of_all"] = spent()
            peak = int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{server.pid}/status").read_text())[1])
        finally:
            server.kill()
    names, times = list(marks), list(marks.values())
    seconds = {name: round(times[n] - times[n - 1], 2) for n, name in enumerate(names) if n}
    return seconds | {"server_peak_mb": peak * 1024 // 10**6}


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("run")
parser.add_argument("--episodes", type=int, default=100_000)
parser.add_argument("--repeats", type=int, default=3)
arguments = parser.parse_args()
with tempfile.TemporaryDirectory() as folder, sync_playwright() as playwright:
    count = enlarge(RunDirectory(arguments.run), RunDirectory(folder), arguments.episodes)
    browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=QUIET)
    for _ in range(arguments.repeats):
        print(
            json.dumps({"episodes": count, **measure(folder, browser.new_page(bypass_csp=True))}), flush=True
        )
