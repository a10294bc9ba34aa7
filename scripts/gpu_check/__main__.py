"""`make gpu-check`: runs each check in a process of its own, and writes one report. It needs no network."""

import argparse
import os
import signal
import sys
import tempfile
from functools import partial
from importlib import import_module
from pathlib import Path

from running import run_all

ROOT = Path(__file__).resolve().parents[2]
SECONDS = {
    "machine": 30,
    "model": 40,
    "gpu_tests": 80,
    "trie_against_flat": 80,
    "sampler_against_learner": 50,
    "memory_plan": 60,
    "sharded_learners": 70,
    "learning": 100,
    "timed_step": 80,
}
"""The time limit of each check. Together they stay under ten minutes."""
WITH_VLLM = {"vllm_on_one_card": 240, "vllm_with_an_adapter": 240, "vllm_on_another_card": 240}
"""These come on top where it is installed. Most of their time is its start."""


def check(name: str, folder: Path, options: argparse.Namespace) -> dict[str, object]:
    if name == "machine":
        return import_module("machine").describe(ROOT, options.device)
    checks = import_module("checks")
    bench = checks.Bench.of(ROOT, folder, options.device)
    if name in WITH_VLLM:
        return import_module("beside_vllm").run(name, bench, options.vllm)
    return getattr(checks if hasattr(checks, name) else import_module(name), name)(bench)


def keep_to_itself(folder: Path) -> None:
    """The source is this checkout's, and neither the hub nor the user's own settings are read."""
    for name in [name for name in os.environ if name.startswith("ESPALIER_") and "__" in name]:
        del os.environ[name]
    (site := folder / "site.yaml").write_text("cluster: {learners: 1}\n")
    paths = filter(None, [str(ROOT / "src"), os.environ.get("PYTHONPATH")])
    os.environ.update(ESPALIER_SITE=str(site), HF_HUB_OFFLINE="1", PYTHONPATH=os.pathsep.join(paths))
    sys.path[1:1] = [str(ROOT / "src"), str(ROOT / "tests")]


def main() -> int:
    parser = argparse.ArgumentParser(prog="gpu_check", description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("runs"), help="the folder for gpu-check.json")
    parser.add_argument("--device", choices=("auto", "cuda", "cpu"), default="auto")
    parser.add_argument("--time-factor", type=float, default=1.0, help="multiplies every time limit")
    parser.add_argument("--vllm", metavar="COMMAND", help="what starts vLLM, if that is not `vllm serve`")
    options = parser.parse_args()
    try:
        options.out.mkdir(parents=True, exist_ok=True)
        (report := options.out / "gpu-check.json").touch()
    except OSError as error:
        parser.error(f"The report cannot be written ({error}). Name another folder with OUT.")
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the check under way is ended too
    with tempfile.TemporaryDirectory() as scratch:
        keep_to_itself(folder := Path(scratch))
        if options.device == "cpu":  # once for all checks; CUDA would not survive the fork
            import_module("checks")
        checks = {
            name: (partial(check, name, folder, options), seconds * options.time_factor)
            for name, seconds in (SECONDS | WITH_VLLM).items()
        }
        passed = run_all(checks, report)
    print(f"{'No check failed' if passed else 'Some checks failed'}. The report is {report}.")
    return 0 if passed else 1


sys.exit(main())
