"""What one step costs a cluster's driver, on synthetic trees: `driver.py --gpus 1024`.

The batch is that of docs/scaling.md. The loop, the driver and Ray are real, on one machine. One rollout
worker makes up the trees. One process is each learner in turn, which reads its share and learns nothing.
"""

import argparse
import json
import pickle
import sys
import tempfile
import time
from pathlib import Path
from random import Random
from unittest.mock import patch

import numpy as np
import pyarrow.parquet as pq

import espalier
from espalier.base.memory import GB, peak_bytes
from espalier.cluster.connection import import_ray
from espalier.trace.record import Decision, Tree
from espalier.trace.tokens import Tokens
from espalier.training.loop import Loop

ray = import_ray(None)

from espalier.cluster.handles import split  # noqa: E402
from espalier.cluster.sampling import PackedRequest, SentContexts  # noqa: E402
from espalier.sample.protocol import Request  # noqa: E402
from espalier.workers import ray_actors, ray_driver  # noqa: E402

TRIALS, TURNS, VOCABULARY = 8, 40, 150_000
KINDS = 17
"""Of trees, which repeat. Fewer fit in a row group of the trace, so repeats do not help to compress it."""


def synthetic_tree(seed: int, turn_tokens: int) -> Tree:
    """Ids follow Zipf's law, and each has four letters of text, so the trace is about as hard to compress."""
    rng, decisions = np.random.default_rng(seed), list[Decision]()
    replied = turn_tokens // 4

    def draw(count: int) -> tuple[list[int], str]:
        ids = (VOCABULARY ** rng.random(count)).astype(np.int64)
        letters = (ids[:, None] * 7919 // 26 ** np.arange(4) % 26 + ord("a")).astype(np.uint8)
        return ids.tolist(), letters.tobytes().decode()

    ids, task = draw(turn_tokens - replied)
    opening = Tokens(ids)
    for trial in range(TRIALS):
        last = None
        for turn in range(1, TURNS + 1):
            (observed, shown), (tokens, text) = draw(turn_tokens - replied), draw(replied)
            last = Decision(
                id=f"0/{trial}/{turn}",
                parent=last and last.id,
                turn=turn,
                context=last.context.extend(last.tokens).extend(observed) if last else opening,
                tokens=tokens,
                logprobs=(-rng.exponential(size=replied)).tolist(),
                entropy=rng.random(),
                extends=last,
                versions=[(0, 0)],
                messages=[{"role": "user", "content": shown if last else task}],
                text=text,
                metrics={"valid": 1.0},
                notes={"follows": last and last.id},
                ending="done" if turn == TURNS else None,
            )
            decisions.append(last)
    return Tree(decisions)


def note(folder: str, **figures: float) -> None:
    with Path(folder, "figures.jsonl").open("a") as file:
        print(json.dumps(figures), file=file)


def measure(gpus: int, turn_tokens: int, folder: str) -> dict[str, float]:
    class Player(ray_actors.RolloutActor):
        groups = None

        def pack(self):
            trees = [synthetic_tree(number, turn_tokens) for number in range(KINDS)]
            split(trees[0])  # pyarrow imports pandas at its first table
            start = time.process_time()
            groups = [split(tree) for tree in trees]
            note(folder, packing=(time.process_time() - start) / KINDS * gpus)
            return groups

        async def play(self, request):
            self.groups = self.groups or self.pack()
            (handles, payload), rng = self.groups[request.index % KINDS], Random(request.index)
            Tree(handles := pickle.loads(pickle.dumps(handles))).renumber(request.index)
            for decision in handles:
                decision.problem = request.problem.id
                decision.rewards = {"reward": float(rng.random() < 0.5)} if decision.ending else {}
            note(folder, stored=sum(map(len, payload)))
            return (handles, 0), payload

        async def write_trace(self, *arguments):
            start = time.process_time()
            await super().write_trace(*arguments)
            note(folder, writer=time.process_time() - start)

    class Reader(ray_actors.LearnerActor):
        def do(self, method, packed):
            if method == "save" and any(packed[1][0].iterdir()):
                return None, self._learners.state()
            if method != "step":
                return super().do(method, packed)
            start, decisions = time.process_time(), packed[1][0]
            tokens = sum(len(d.context.tail) + len(d.tokens) for d in decisions)
            fetched = sum(sum(map(len, one.fetch())) for one in {d.payload for d in decisions})
            note(folder, reading=time.process_time() - start, share=tokens, fetched=fetched)
            return {"updates": 0}, self._learners.state()

    class Learners(ray_driver.RemoteLearners):
        _num_shares = property(lambda _: gpus // 2, lambda *_: None)

        def _start(self):
            return super()._start() * (gpus // 2)

    from support.models import tiny_model

    rows = [{"prompt": str(number)} for number in range(gpus)]
    config = {"model.name": tiny_model(), "model.device": "cpu", "cluster.rollout_workers": 1}
    config |= {"env.name": "prompts", "env.data": rows, "env.rewards": [lambda completions: [0.0] * TRIALS]}
    config |= {"rollout.problems": gpus, "rollout.group_size": TRIALS, "run.steps": 1, "eval.fraction": 0}
    with (
        patch.multiple(ray_driver, RolloutActor=Player, LearnerActor=Reader, RemoteLearners=Learners),
        espalier.Trainer(config, out=Path(folder, "run")) as trainer,
    ):
        start, before = time.process_time(), peak_bytes()
        Loop(trainer, None).run(time.monotonic())
        figures = {"driver": time.process_time() - start, "memory": peak_bytes() - before}
    trace = Path(folder, "run/traces/step-000001.parquet")
    assert pq.read_metadata(trace).num_rows == gpus * TRIALS * TURNS
    (tree,), made = (
        espalier.read_trees(trace, group=gpus - 1),
        synthetic_tree((gpus - 1) % KINDS, turn_tokens),
    )
    assert list(tree.decisions[-1].context) == list(made.decisions[-1].context)
    return figures | {"trace": trace.stat().st_size}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gpus", type=int, default=64)
    parser.add_argument("--turn-tokens", type=int, default=800, help="A quarter of them are the reply.")
    gpus, turn_tokens = vars(parser.parse_args()).values()
    sys.path.append(str(Path(__file__).parents[1] / "tests"))
    with tempfile.TemporaryDirectory() as folder:
        own = measure(gpus, turn_tokens, folder)
        rows = [json.loads(line) for line in Path(folder, "figures.jsonl").read_text().splitlines()]

    def noted(name: str) -> list[float]:
        return [row[name] for row in rows if name in row]

    sent, decisions = SentContexts(), synthetic_tree(0, turn_tokens).decisions
    asked = sum(len(pickle.dumps(PackedRequest.of(Request(d.context, 0, 1), sent))) for d in decisions) * gpus
    shares, stored, packing = noted("share"), sum(noted("stored")), sum(noted("packing"))
    print(f"{gpus} GPUs: {gpus * TRIALS * TURNS:,} decisions, {sum(shares):,} tokens")
    print(f"The driver: {own['driver']:.1f} s of processor time, and {own['memory'] / GB:.2f} GB more memory")
    print(f"The trace: {own['trace'] / GB:.3f} GB, which a worker writes in {noted('writer')[0]:.1f} s")
    print(f"Trees in the object store: {stored / GB:.3f} GB, which rollout workers pack in {packing:.1f} s")
    print(f"Requests: {asked / GB:.3f} GB")
    print(f"The largest share: {max(shares):,} tokens, and the smallest: {min(shares):,}")
    print(f"A learner fetches at most {max(noted('fetched')) / GB:.3f} GB, in {max(noted('reading')):.2f} s")


if __name__ == "__main__":
    main()
