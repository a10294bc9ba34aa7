"""Provokes a collapse of GRPO on the demo's boards by a high learning rate, with guards and without."""

import argparse
import logging
from pathlib import Path

import espalier

GRPO = {"credit": "grpo", "rollout.problems": 4, "rollout.group_size": 32, "loss.entropy": 0.05}
PROVOKED = GRPO | {"model.precision": "fp32", "optim.lr": 1e-3, "run.steps": 25}
UNGUARDED = {
    f"guards.{name}": "off"
    for name in ("validity", "entropy", "kl", "length", "reward_variance", "validation")
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("runs/collapse"))
    out = parser.parse_args().out
    logging.basicConfig(format="%(message)s")
    logging.getLogger("espalier").setLevel(logging.INFO)
    for name, guards in {"guarded": {}, "unguarded": UNGUARDED | {"guards.non_finite": "warn"}}.items():
        summary = espalier.train("sokoban-cpu", PROVOKED | guards, out=out / name, resume=True)
        print(
            name,
            summary["eval"]["after"],
            *(event["message"] for event in summary["events"]),
            sep="\n  ",
            flush=True,
        )
