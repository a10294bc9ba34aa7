"""Sokoban from the grid itself, where every held-out board is new to the model.

The model is a small Llama with random weights, and it learns from the sparse reward alone.
"""

import argparse
import json
from pathlib import Path

from small_model import small_model

import espalier

CONFIG = {
    "chat": {"template": False},
    "env": {"name": "sokoban", "view": "interior", "protocol": "choice", "reward": "sparse"},
    "rollout": {"problems": 8, "group_size": 16, "history": "state"},
    "credit": {"name": "state", "per_state": True, "episode_weight": 0.3},
    "loss": {"entropy": 0.15},
    "optim": {"lr": 1e-3, "betas": [0.9, 0.99], "warmup": 10, "schedule": "linear"},
    "eval": {"episodes": 512, "temperature": 0.5},
    "run": {"steps": 1200, "save_every": 400, "trace_every": 100},
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("settings", nargs="*", help="changes to the config, as in run.seed=1")
    parser.add_argument("--out", type=Path, default=Path("runs/grid"))
    options = parser.parse_args()
    model = small_model(options.out / "model", [" # _ O X P √ S\nMove up down left right"])
    config = CONFIG | {"model": {"name": model, "precision": "fp32"}}
    summary = espalier.train(config, options.settings, out=options.out / "run")
    print(json.dumps(summary["eval"], indent=1))


if __name__ == "__main__":
    main()
