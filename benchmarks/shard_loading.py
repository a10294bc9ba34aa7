"""The host memory that a learner takes to load a model and to resume: `shard_loading.py MODEL LEARNERS`.

On a CPU the shards themselves lie in that memory. Mapped files are counted apart, as a machine's learners
share their pages, and the kernel drops them when it needs the room.
"""

import os
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
import torch.distributed as dist

from espalier.base.allocator import keeping_memory, return_freed_memory
from espalier.learn.optimizer import Optimizer
from espalier.learn.settings import OptimSettings
from espalier.learn.shard_loading import Sharded
from espalier.model.load import load_policy
from espalier.model.settings import ModelSettings


def resident() -> torch.Tensor:
    """In GB: this process's own memory, and the files that it has mapped."""
    lines = dict(line.split(":") for line in Path("/proc/self/status").read_text().splitlines())
    return torch.tensor([int(lines[key].split()[0]) * 1024 / 1e9 for key in ("RssAnon", "RssFile")])


@contextmanager
def watched(label: str) -> Iterator[None]:
    start, seen, is_done = resident(), [], threading.Event()

    def watch() -> None:
        while not is_done.wait(0.01):
            seen.append(resident())

    (thread := threading.Thread(target=watch)).start()
    try:
        yield
    finally:
        is_done.set()
        thread.join()
    own, mapped = (torch.stack([*seen, resident()]).amax(0) - start).tolist()
    print(f"{label}: at most {own:.2f} GB more, and {mapped:.2f} GB of mapped files", flush=True)


@keeping_memory()  # as in a run
def learner(rank: int, count: int, model: str, folder: str) -> None:
    if count > 1:
        dist.init_process_group("gloo", f"file://{folder}/meeting", world_size=count, rank=rank)
    settings, who = ModelSettings(name=model, device="cpu", precision="bf16"), f"Learner {rank} of {count}"
    with watched(f"{who}, loading"):
        policy = load_policy(settings, trainable=True, placement=Sharded() if count > 1 else None)
    optimizer, path = Optimizer(policy, OptimSettings()), Path(folder, "optimizer.state")
    if count > 1:
        return_freed_memory()
        with watched(f"{who}, reading Adam's moments"):
            optimizer.load(path)
        dist.barrier()
        return
    for weight in policy.masters.values():
        weight.grad = weight.detach()
    optimizer.step(0.0)
    optimizer.save(path)


if __name__ == "__main__":
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    with tempfile.TemporaryDirectory() as scratch:
        for count in (1, int(sys.argv[2])):
            torch.multiprocessing.start_processes(
                learner, (count, sys.argv[1], scratch), count, start_method="fork"
            )
