"""How start-up grows with the rows of the data, and a step with the turns of an episode, on a tiny model.

Each line is from a process of its own, in seconds of processor time on one thread, without the imports.
"""

import argparse
import json
import logging
import multiprocessing
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import torch

sys.path.append(str(Path(__file__).parents[1] / "tests"))
import espalier
from espalier.base.memory import peak_bytes
from espalier.data.limits import MAX_ROWS
from espalier.model.cache.pages import Pages
from espalier.model.trie.blocks import BlockAttention

from support.models import tiny_model
from support.runs import tiny_config


def write_rows(path: Path, count: int) -> None:
    with path.open("w") as file:
        for n in range(count):
            question = f"A shelf holds {n} books, and {n % 9 + 1} more are added. How many are there now?"
            print(json.dumps({"prompt": question, "answer": str(n + n % 9 + 1)}), file=file)


def start(data: Path, out: Path, resume: bool) -> dict[str, float]:
    """Until the first step could begin, without the validation before it, which is of at most 512 rows."""
    config = tiny_config(env__name="prompts", env__data=str(data), env__rewards="exact_match")
    began = time.process_time()
    with espalier.Trainer(config, out=out, resume=resume) as trainer:
        seconds = time.process_time() - began
        trainer.update(trainer.advantages(trainer.rollout()))
    return {"seconds": seconds}


def refuse(data: Path) -> dict[str, float]:
    began = time.process_time()
    with suppress(espalier.InputError):
        espalier.read_rows(data)
        raise AssertionError("It was read.")
    return {"seconds": time.process_time() - began}


def step(turns: int) -> dict[str, float]:
    """Two groups of four episodes. Each token attends to its whole history, so that time is shown apart."""
    attending: list[float] = []

    def timed(function: Callable[..., object]) -> Callable[..., object]:
        def call(*arguments: object) -> object:
            began, result = time.process_time(), function(*arguments)
            attending.append(time.process_time() - began)
            return result

        return call

    for owner, name in ((BlockAttention, "forward"), (BlockAttention, "backward"), (Pages, "attend")):
        setattr(owner, name, timed(getattr(owner, name)))
    settings = {"env__turns": turns, "rollout__max_turns": turns, "rollout__history": "full"}
    config = tiny_config(model__name=tiny_model(context=16_384), **settings)
    with tempfile.TemporaryDirectory() as out, espalier.Trainer(config, out=out) as trainer:
        attending.clear()
        began = time.process_time()
        row = trainer.update(trainer.advantages(trainer.rollout()))
        seconds = time.process_time() - began
    return {
        "tokens": row["tokens/sampler"],
        "attention": sum(attending),
        "the rest": seconds - sum(attending),
    }


def report(label: str, job: Callable[..., dict[str, float]], *arguments: object) -> None:
    def run() -> None:
        figures = job(*arguments) | {"peak MB": peak_bytes() / 1e6}
        print(
            f"{label}: {', '.join(f'{name} {round(value, 2):g}' for name, value in figures.items())}",
            flush=True,
        )

    (process := multiprocessing.get_context("fork").Process(target=run)).start()
    process.join()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="*", default=[200, 20_000, 200_000])
    parser.add_argument("--turns", type=int, nargs="*", default=[20, 200])
    options = parser.parse_args()
    logging.disable(logging.WARNING)
    torch.set_num_threads(1)
    step(2)  # for the imports
    with tempfile.TemporaryDirectory() as temporary:
        for count in options.rows:
            write_rows(data := Path(temporary, f"{count}.jsonl"), count)
            for resume in (False, True):
                report(f"{count:,} rows{', resumed' * resume}", start, data, data.with_suffix(""), resume)
        (array := Path(temporary, "array.json")).write_text(json.dumps([{"prompt": "Why?"}] * (MAX_ROWS + 1)))
        report(f"Refusing a JSON array of {MAX_ROWS + 1:,} rows", refuse, array)
    for turns in options.turns:
        report(f"{turns} turns", step, turns)
