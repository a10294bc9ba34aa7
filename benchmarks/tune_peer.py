"""Finds TRL's fastest precision and micro-batch size on this machine, and records every trial."""

import argparse
import json

from sides import HERE, SideFailed, processor, run_side
from workloads import WORKLOADS

RECORD = HERE / "peer_settings.json"
MICRO_BATCHES = {"cpu": (4, 2, 8), "cuda": (16, 8, 4)}


def machine_class(device: str) -> str:
    return "cuda" if device == "cuda" else processor()[1]


def best_settings(workload: str, device: str) -> dict:
    """The fastest recorded trial for this class of machine. Tunes first if there is none."""
    trials = _recorded().get(machine_class(device), {}).get(workload) or tune(workload, device)
    best = min((trial for trial in trials if "seconds" in trial), key=lambda trial: trial["seconds"])
    return {"precision": best["precision"], "micro_batch": best["micro_batch"]}


def tune(workload: str, device: str) -> list[dict]:
    """Try the precisions at one micro-batch size, then the other sizes at the best precision.

    A precision that never finished on another workload is not tried again.
    """
    trials: list[dict] = []

    def best() -> dict:
        return min(trials, key=lambda trial: trial.get("seconds", float("inf")), default={})

    def attempt(precision: str, micro_batch: int) -> None:
        trial = {"precision": precision, "micro_batch": micro_batch}
        steps = 2 if device == "cuda" else 1  # on a CPU, warm-up is lost in a step of a minute
        # Without the instructions for it, a step in bf16 can take an hour.
        limit = 30 + 1.2 * steps * best()["seconds"] if "seconds" in best() else None
        try:
            result = run_side("trl", limit, workload=workload, steps=steps, device=device, **trial)
            trial |= {"seconds": round(result["seconds"][-1], 2), "peak_gb": round(result["peak_gb"], 1)}
        except SideFailed as error:
            trial["failed"] = str(error).splitlines()[-1]
        trials.append(trial)

    first, *others = MICRO_BATCHES[device]
    earlier = [trial for found in _recorded().get(machine_class(device), {}).values() for trial in found]
    hopeless = {t["precision"] for t in earlier} - {t["precision"] for t in earlier if "seconds" in t}
    for precision in (name for name in ("fp32", "mixed", "bf16") if name not in hopeless):
        attempt(precision, first)
    if "seconds" not in best():
        raise SideFailed(f"No trial of TRL finished: {trials}")
    for micro_batch in others:
        attempt(best()["precision"], micro_batch)
    record = _recorded()
    record.setdefault(machine_class(device), {})[workload] = trials
    RECORD.write_text(json.dumps(record, indent=1) + "\n")
    return trials


def _recorded() -> dict:
    return json.loads(RECORD.read_text()) if RECORD.exists() else {}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workload", choices=WORKLOADS)
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    options = parser.parse_args()
    for name in [options.workload] if options.workload else WORKLOADS:
        print(name, *tune(name, options.device), sep="\n  ", flush=True)
