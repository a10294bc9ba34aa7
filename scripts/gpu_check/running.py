"""Runs checks one after another, so that one which fails, hangs or crashes costs only itself."""

import json
import multiprocessing
import os
import signal
import tempfile
import time
import traceback
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path

Row = dict[str, object]
Check = Callable[[], Row]
"""Gives its figures. It fails if it raises, or if `passed` among them is false. A `status` skips it."""


def run_all(checks: Mapping[str, tuple[Check, float]], report: Path) -> bool:
    """A check also gets the seconds that those before it left over. The report is renewed after each."""
    rows: dict[str, Row] = {name: {"status": "not run"} for name in checks}
    start, spare = time.monotonic(), 0.0
    for name, (check, seconds) in checks.items():
        began = time.monotonic()
        row = _run_one(check, seconds + spare)
        took = time.monotonic() - began
        spare, rows[name] = max(0.0, spare + seconds - took), row | {"seconds": round(took, 1)}
        print(f"{name}: {row['status']} in {took:.0f} s. {row.get('error', '')}".strip(), flush=True)
        passed = all(row["status"] in ("passed", "skipped") for row in rows.values())
        whole = {"passed": passed, "seconds": round(time.monotonic() - start, 1), "checks": rows}
        report.write_text(json.dumps(whole, indent=2) + "\n")
    return passed


def _run_one(check: Check, seconds: float) -> Row:
    with tempfile.TemporaryDirectory() as folder:
        result, output = Path(folder, "result.json"), Path(folder, "output")
        output.touch()
        process = multiprocessing.get_context("fork").Process(target=_child, args=(check, result, output))
        process.start()
        try:
            process.join(seconds)
            code = process.exitcode
        finally:
            process.kill()
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # and whatever it started
            process.join(2)  # one that is stuck in a driver may never end
        if code is None:
            row: Row = {"status": "timed out", "error": f"It did not end within {seconds:.0f} s."}
        elif result.exists():
            row = json.loads(result.read_text(), parse_constant=str)  # JSON has no NaN
        else:
            row = {"status": "crashed", "error": f"Its process ended with the status {code}."}
        if row["status"] != "passed":
            row["output"] = output.read_text(errors="replace")[-6000:].splitlines()
    return row


def _child(check: Check, result: Path, output: Path) -> None:
    os.setsid()
    log = os.open(output, os.O_WRONLY | os.O_APPEND)
    for stream in (1, 2):
        os.dup2(log, stream)
    try:
        figures = check()
        row = {"status": "passed" if figures.pop("passed", True) else "failed", **figures}
    except Exception as error:
        os.write(log, traceback.format_exc().encode(errors="replace"))
        row = {"status": "failed", "error": f"{type(error).__name__}: {error}"[:500]}
    result.write_text(json.dumps(row, default=str))
