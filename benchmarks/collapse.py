"""Provokes a collapse of the demo with a high learning rate, with the default guards and with none."""

import argparse
import logging
from pathlib import Path

import espalier

PROVOKED = {"optim.lr": 1e-3, "run.steps": 25}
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
