"""C3 against MAGRPO at equal computed tokens, with small models that are trained from scratch.

    python benchmarks/team_credit.py --out runs/team-credit

Each run is added to `runs.jsonl` there, and the same command goes on from it.
"""

import argparse
import json
import time
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean, variance
from typing import Any, NamedTuple

from equal_tokens import in_points, learning_curve
from team_start import RECIPE, REPORTED, TASKS, TUNING, task_settings, warm_up

import espalier
from espalier.envs.registry import env_class

TOKENS = {"belongings": 18_000, "tally": 32_000}
RATES = {"belongings": (1.5e-4, 4e-4, 1e-3, 2.5e-3), "tally": (1.5e-4, 4e-4, 1e-3)}
FANOUTS = ((2, 4), (4, 4), (8, 2))
METHODS = {
    "MAGRPO": {"credit.name": "magrpo"},
    "C3": {"credit.name": "c3"},
    "C3, normalised": {"credit.name": "c3", "credit.normalize": "group"},
}
_MESSAGES = 16
"""The first messages of a step under every method, so that none has a smaller batch of them."""
_FIRST_TUNING_SEED, _PROBLEMS = 100, 256


class Run(NamedTuple):
    task: str
    method: str
    fanout: tuple[int, int]
    lr: float
    seed: int
    tokens: int
    problems: int

    @property
    def settings(self) -> dict[str, Any]:
        messages, answers = self.fanout
        return {
            **METHODS[self.method],
            **({"credit.fanout": self.fanout} if answers > 1 else {}),
            **(TUNING if self.seed >= _FIRST_TUNING_SEED else REPORTED),
            "rollout.problems": _MESSAGES // messages,
            "rollout.group_size": messages * answers,
            "optim.lr": self.lr,
            "run.seed": self.seed,
            "eval.episodes": self.problems,
        }


def fanouts(method: str) -> list[tuple[int, int]]:
    return [(messages, 1 if method == "MAGRPO" else answers) for messages, answers in FANOUTS]


def result(run: Run, out: Path) -> dict[str, Any]:
    """From the log, or else trained now."""
    (log := out / "runs.jsonl").touch()
    for row in map(json.loads, log.read_text().splitlines()):
        if row["run"] == json.loads(json.dumps(run)):
            return row
    start = time.process_time()
    (end,) = learning_curve(RECIPE, task_settings(run.task, out / run.task) | run.settings, run.tokens)
    row = {"run": run, **end._asdict(), "seconds": round(time.process_time() - start, 1)}
    with log.open("a") as file:
        print(json.dumps(row), file=file)
    return row


def describe_start(task: str, out: Path, problems: int) -> None:
    settings = (
        task_settings(task, out / task) | REPORTED | {"eval.episodes": problems, "rollout.problems": 64}
    )
    with espalier.Trainer(RECIPE, settings) as trainer:
        for player in (*env_class(task).baselines, None):
            print(f"{player or 'the starting model'}: {trainer.evaluate(player=player)}")
        trees = trainer.rollout()
    groups = [
        [[e.reward for e in tree.episodes if e.decisions[0] is message] for message in tree.children(None)]
        for tree in trees
    ]
    noise = fmean(variance(rewards) for group in groups for rewards in group)
    signal = fmean(variance(map(fmean, group)) - noise / len(group[0]) for group in groups)
    print(f"The last role's draws cause {noise / (noise + signal):.0%} of a problem's variance in reward.")


def tune(task: str, method: str, out: Path, tokens: int, problems: int) -> float:
    """The rate with the best mean over the method's fan-outs, each of which has a seed of its own."""
    scores = {
        lr: fmean(
            result(Run(task, method, fanout, lr, seed, tokens, problems), out)["score"]
            for seed, fanout in enumerate(fanouts(method), _FIRST_TUNING_SEED)
        )
        for lr in RATES[task]
    }
    print(
        f"Tuning {method}:", ", ".join(f"{score:.1%} at {lr:g}" for lr, score in scores.items()), flush=True
    )
    return max(scores, key=scores.__getitem__)


def compare(task: str, out: Path, seeds: int, tokens: int, problems: int) -> None:
    """A row is paired with the MAGRPO runs that sent as many first messages, on the same problems."""
    rates = {method: tune(task, method, out, tokens, problems) for method in METHODS}

    def by_seed(method: str, places: Sequence[int], name: str) -> list[float]:
        runs = [Run(task, method, fanouts(method)[at], rates[method], 0, tokens, problems) for at in places]
        return [fmean(result(run._replace(seed=seed), out)[name] for run in runs) for seed in range(seeds)]

    print("\n| Method | Fan-out | Graded episodes | Seconds | Right, % | Against MAGRPO |\n|-|-|-|-|-|-|")
    for method in METHODS:
        rows = {"{}, {}".format(*fanout): [at] for at, fanout in enumerate(fanouts(method))}
        for label, places in (rows | {"mean": list(range(len(rows)))}).items():
            scores, baseline = (by_seed(one, places, "score") for one in (method, "MAGRPO"))
            gain = in_points([a - b for a, b in zip(scores, baseline, strict=True)], "+") * (
                method != "MAGRPO"
            )
            episodes, seconds = (fmean(by_seed(method, places, name)) for name in ("episodes", "seconds"))
            print(f"| {method} | {label} | {episodes:,.0f} | {seconds:.1f} | {in_points(scores)} | {gain} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--out", type=Path, required=True, help="a folder for the models and the results")
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--seeds", type=int, choices=range(1, _FIRST_TUNING_SEED), default=5, metavar="N")
    parser.add_argument("--tokens", type=int, help="the budget of a run, in place of each task's own")
    options = parser.parse_args()
    for task in options.tasks:
        print(f"\n{task}")
        if not (options.out / task).exists():
            warm_up(task, unfinished := options.out / "warming")
            unfinished.rename(options.out / task)
        describe_start(task, options.out, _PROBLEMS)
        compare(task, options.out, options.seeds, options.tokens or TOKENS[task], _PROBLEMS)


if __name__ == "__main__":
    main()
