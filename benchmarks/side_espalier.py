"""Times GRPO steps of Espalier, through the same `train` that users call. Run by step.py."""

import json
import sys
import tempfile
import time
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM
from workloads import LEARNING_RATE, MODEL, WORKLOADS, report

import espalier
from espalier.model.hardware import pick_dtype


def model_flops(tokens: int, scored: int) -> float:
    """Of a forward and backward pass: the layers for each token, the output layer where there is a loss."""
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(MODEL))
    layers = sum(weight.numel() for weight in model.base_model.layers.parameters())
    return 6 * (layers * tokens + model.get_output_embeddings().weight.numel() * scored)


def peak_flops(device: str) -> float:
    """The best rate of a large matrix product, in the precision that Espalier picks."""
    size = 8192 if device == "cuda" else 2048
    matrix = torch.randn(size, size, device=device).to(pick_dtype("auto", torch.device(device)))

    def seconds() -> float:
        start = time.perf_counter()
        (matrix @ matrix)[0, 0].item()
        return time.perf_counter() - start

    return 2 * size**3 / min(seconds() for _ in range(12))


def main(workload: str, steps: int, device: str, settings: dict | None = None) -> None:
    work = WORKLOADS[workload]
    config = {
        "model": {"name": MODEL, "device": device},
        "env": {"name": work.env},
        "rollout": {
            "problems": work.problems,
            "group_size": work.group_size,
            "max_tokens": work.reply_tokens,
            "ignore_eos": True,
        },
        "optim": {"lr": LEARNING_RATE},
        "eval": {"episodes": 0},
        "diagnostics": {"kl": False},  # the peer computes none either
        "run": {"steps": steps},
    }
    with tempfile.TemporaryDirectory() as folder:
        espalier.train(config, settings or {}, out=folder)
        rows = [json.loads(line) for line in (Path(folder) / "metrics.jsonl").read_text().splitlines()]
    on_gpu = {"gpu_gb": rows[-1]["peak_memory_gb"]} if device == "cuda" else {}
    for row in rows:
        # The sampler computes each distinct token once, whatever the learner's path repeats.
        row["flops"] = model_flops(
            row["tokens/sampler"], row["episodes"] * row["turns"] * row["reply_tokens"]
        )
    report(rows=rows, peak_flops=peak_flops(device), **on_gpu)


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
