"""Kills runs at random moments and resumes them, then tries a full disk, damage, a NaN and a hang.

Each run is a forked process, which saves importing torch a few hundred times.
"""

import argparse
import logging
import multiprocessing
import shutil
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from random import Random

import torch

sys.path.append(str(Path(__file__).parents[1] / "tests"))
import espalier
from espalier.run.directory import RunDirectory

from support.runs import metrics, repeatable_metrics, same_weights, saved_steps, summary, tiny_config, weights

STEPS = 8


def config(**changes) -> dict:
    settings = {"run__steps": STEPS, "run__save_every": 2, "eval__episodes": 4, "eval__every": 3}
    return tiny_config(**settings | {"optim__schedule": "cosine", "optim__lr": 2e-4} | changes)


def start(run: Path) -> multiprocessing.Process:
    options = {"source": config(), "out": run, "resume": True}
    process = multiprocessing.get_context("fork").Process(target=espalier.train, kwargs=options)
    process.start()
    return process


def expect(holds: bool, what: str) -> None:
    if not holds:
        sys.exit(f"FAILED: {what}")


def resume_and_compare(run: Path, unbroken: Path) -> None:
    espalier.export(run, out=run.with_name("exported"))
    espalier.eval(config(model__name=run.with_name("exported")))
    shutil.rmtree(run.with_name("exported"))
    espalier.train(config(), out=run, resume=True)
    expect(same_weights(weights(run), weights(unbroken)), "the weights differ from the unbroken run's")
    expect(repeatable_metrics(run) == repeatable_metrics(unbroken), "the log differs from the unbroken run's")
    expect(summary(run) == summary(unbroken), "the summary differs from the unbroken run's")


def kills(folder: Path, unbroken: Path, count: int, rng: Random) -> str:
    """Every other kill is aimed at a save. A run that ends before its kill does not count."""
    landed: Counter[str] = Counter()
    step_seconds = max(row["seconds"] for row in metrics(unbroken)[1:])
    while landed.total() < count:
        run, step, aimed = folder / "killed", rng.randrange(STEPS), landed.total() % 2
        directory, process = RunDirectory(run), start(run)
        while process.is_alive() and not (directory.exists and len(directory.metrics()) >= step):
            time.sleep(0.001)
        while aimed and process.is_alive() and not any(run.glob("checkpoints/.*.partial")):
            time.sleep(0.0005)
        time.sleep(rng.uniform(0, 0.01 if aimed else 2 * step_seconds))
        process.kill()
        process.join()
        if summary(run)["status"] == "running":
            landed["inside a save" if any(run.rglob(".*.partial")) else "elsewhere"] += 1
            resume_and_compare(run, unbroken)
        shutil.rmtree(run)
    return f"{count} resumed to the unbroken run: {dict(landed)}"


def full_disk(folder: Path, unbroken: Path) -> str:
    disk = folder / "disk"
    disk.mkdir()
    size = 2.5 * sum(path.stat().st_size for path in (unbroken / f"checkpoints/step-{STEPS}").iterdir())
    if subprocess.run(["mount", "-t", "tmpfs", "-o", f"size={int(size)}", "tmpfs", disk]).returncode:
        return "not run, as a small disk could not be mounted. Use `unshare -rm` or root."
    try:
        try:
            espalier.train(config(), out=disk / "run")
        except espalier.EspalierError as error:
            reason = str(error)
        else:
            expect(False, "the run did not notice the full disk")
        run = shutil.copytree(disk / "run", folder / "moved")
    finally:
        subprocess.run(["umount", disk], check=True)
    expect(
        summary(run)["status"] == "failed" and len(saved_steps(run)) > 0, "no checkpoint or reason was left"
    )
    resume_and_compare(run, unbroken)
    return f"resumed to the unbroken run after: {reason}"


def damage(folder: Path, unbroken: Path) -> str:
    run = shutil.copytree(unbroken, folder / "damaged")
    path = run / f"checkpoints/step-{STEPS}/model.safetensors"
    path.write_bytes(path.read_bytes()[:1000])
    resume_and_compare(run, unbroken)
    return "fell back, and resumed to the unbroken run"


def nan(folder: Path) -> str:
    (event,) = espalier.train(config(loss="support.envs:NanOnce"), out=folder / "nan")["events"]
    expect(all(tensor.isfinite().all() for tensor in weights(folder / "nan").values()), "a weight is NaN")
    return event["message"]


def hang(folder: Path) -> str:
    hanging = config(env__fault="hang", rollout__timeout=0.1, guards__max_failed=1)
    espalier.train(hanging, out=folder / "hang")
    lost = sum(row.get("ended/timeout", 0) for row in metrics(folder / "hang"))
    expect(0 < lost == sum(row["unscored"] for row in metrics(folder / "hang")), "the hangs were not counted")
    return f"finished, with {lost} episodes unscored"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    torch.set_num_threads(1)  # a pool of threads does not survive a fork
    logging.getLogger("espalier").setLevel(logging.ERROR)
    with tempfile.TemporaryDirectory() as name:
        folder, unbroken = Path(name), Path(name) / "unbroken"
        espalier.train(config(), out=unbroken)
        print("Kills:", kills(folder, unbroken, options.kills, Random(options.seed)), flush=True)
        print("Full disk:", full_disk(folder, unbroken))
        print("Damaged checkpoint:", damage(folder, unbroken))
        print("NaN:", nan(folder))
        print("Hanging reward:", hang(folder))


if __name__ == "__main__":
    main()
