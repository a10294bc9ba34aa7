"""`make gpu-check`, small, so that it cannot rot while no GPU is at hand."""

import json
import os
import runpy
import subprocess
import sys
import time
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


def test_every_check_passes_on_a_cpu(tmp_path):
    command = ["make", "gpu-check", f"PYTHON={sys.executable}", "OPTIONS=--device cpu --time-factor 5"]
    done = subprocess.run(command, cwd=ROOT, env=os.environ | {"OUT": str(tmp_path)}, capture_output=True)
    assert [path.name for path in tmp_path.iterdir()] == ["gpu-check.json"], done.stderr
    report = json.loads((tmp_path / "gpu-check.json").read_text())
    beside_vllm = [report["checks"].pop(name) for name in list(report["checks"]) if name.startswith("vllm")]
    assert [row["status"] for row in beside_vllm] == ["skipped"] * 3
    assert {name: row for name, row in report["checks"].items() if row["status"] != "passed"} == {}
    assert (done.returncode, report["passed"], len(report["checks"])) == (0, True, 9)


@pytest.mark.filterwarnings("ignore:.*multi-threaded")
def test_it_goes_on_past_a_failure_a_crash_and_a_hang(tmp_path):
    checks = {
        "hangs": (lambda: time.sleep(60), 0.2),
        "raises": (lambda: 1 / 0, 60),
        "crashes": (lambda: os.kill(os.getpid(), 9), 60),
        "misses": (lambda: {"passed": False, "gap": float("nan")}, 60),
        "holds": (lambda: {"gap": 0.5}, 60),
    }
    run_all = runpy.run_path(ROOT / "scripts/gpu_check/running.py")["run_all"]
    assert not run_all(checks, tmp_path / "report.json")
    rows = json.loads((tmp_path / "report.json").read_text())["checks"]
    assert [row["status"] for row in rows.values()] == ["timed out", "failed", "crashed", "failed", "passed"]
    assert rows["raises"]["error"] == rows["raises"]["output"][-1] == "ZeroDivisionError: division by zero"
    assert (rows["misses"]["gap"], rows["holds"]["gap"]) == ("NaN", 0.5)
