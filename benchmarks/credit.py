"""GRPO against the tree rules, at equal tokens computed by the sampler and the learner.

Each method is tuned by the same search, on a seed and on problems of its own, and then runs on five paired
seeds. Finished runs are kept in `--out`, so several processes can share the work and a restart loses none.
"""

import argparse
import json
from dataclasses import dataclass
from pathlib import Path

import household
from credit_report import plot, table
from equal_tokens import Point, learning_curve
from small_model import small_model

import espalier
from espalier.base.keys import identity

METHODS = {
    "grpo": lambda episodes: {"credit.name": "grpo", "rollout.group_size": episodes},
    "fork": lambda episodes: {"credit.name": "fork", "rollout.group_size": max(2, episodes // 4)},
    "state": lambda episodes: {"credit.name": "state", "rollout.group_size": episodes},
    "restarts": lambda episodes: {
        "credit.name": "state",
        "rollout.group_size": episodes // 2,
        "rollout.budget_episodes": episodes,
    },
}
"""Each for about so many episodes of a problem. `fork` gets its own from forks at 30% of the turns."""
SHARED = {"optim.betas": [0.9, 0.99], "optim.warmup": 3}
CHOICES = {"chat.template": False, "rollout.history": "state", "env.protocol": "choice", "eval.temperature": 0.5}
TUNING, SEEDS = {"run.seed": 100, "eval.seed": 1}, range(5)


@dataclass(frozen=True)
class Task:
    config: dict
    tokens: int
    search: dict
    """The values of `rate`, `entropy` and `shape`, which is the problems of a step and the episodes of each."""
    methods: tuple = tuple(METHODS)


def sokoban(out):
    words = "Walls up down left right none. Box here. Target Move"
    model = _once(out / "sokoban-model", lambda folder: small_model(folder, [words]))
    config = {"model.name": model, "env.name": "sokoban", "env.view": "relative", "env.reward": "sparse"}
    search = {"rate": [2e-3, 1e-3], "entropy": [0.1, 0.03], "shape": [(4, 16), (2, 16)]}
    return Task(config | CHOICES | {"eval.episodes": 512}, 100_000, search)


def errands(out):
    """In place of pretraining, the model learns the task from an expert, and then a hasty player's habits."""
    config = {"env.name": f"{household.__file__}:Household", "rollout.max_tokens": 8}
    config |= {"rollout.max_turns": household.CALLS, "optim.micro_batch_tokens": 4096, "eval.episodes": 256}

    def warm_up(folder):
        model = small_model(out / "errands-blank", household.TEXTS, phrases=household.PHRASES)
        for player, steps, rate, saved in (
            ("expert", 250, 3e-3, out / "errands-expert"),
            ("hasty", 80, 1e-3, folder),
        ):
            imitation = {"loss.name": "supervised", "rollout.player": player, "rollout.group_size": 1}
            with espalier.Trainer(config | imitation | {"model.name": model, "optim.lr": rate}) as trainer:
                for _ in range(steps):
                    trainer.update(trainer.advantages(trainer.rollout()))
                trainer.save(model := str(saved))

    search = {"rate": [5e-4, 1e-3], "entropy": [0.0, 0.02], "shape": [(2, 8), (4, 8)]}
    return Task(config | {"model.name": _once(out / "errands-model", warm_up)}, 150_000, search)


def cricket(out):
    config = {
        "model.freeze": ["embeddings"],
        "env.name": "cricket",
        "env.overs": 5,
        "env.variant": "per_over",
    }
    search = {"rate": [3e-5, 6e-5], "entropy": [0.03, 0.1], "shape": [(48, 4)]}
    return Task(config | CHOICES | {"eval.episodes": 2000}, 15_000, search, ("grpo", "state"))


TASKS = {"sokoban": sokoban, "errands": errands, "cricket": cricket}


def run(task, method, tuned, seeds, points, out):
    problems, episodes = tuned["shape"]
    settings = {"optim.lr": tuned["rate"], "loss.entropy": tuned["entropy"], "rollout.problems": problems}
    settings |= SHARED | METHODS[method](episodes) | seeds
    file = out / f"{identity([task.config, task.tokens, settings])}.json"
    if not file.exists():
        file.write_text(json.dumps(learning_curve(task.config, settings, task.tokens, points)))
        print(method, tuned, seeds, Point(*json.loads(file.read_text())[-1]), flush=True)
    return [Point(*point) for point in json.loads(file.read_text())]


def tune(task, method, out):
    """One setting after the other, from the first value of each."""
    best = {name: values[0] for name, values in task.search.items()}
    for name, values in task.search.items():
        tried = [best | {name: value} for value in values]
        best = max(tried, key=lambda tuned: run(task, method, tuned, TUNING, 1, out)[-1].score)
    return best


def _once(folder, make):
    if not folder.exists():
        make(folder)
    return str(folder)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS))
    parser.add_argument("--out", type=Path, default=Path("runs/credit"))
    options, results = parser.parse_args(), {}
    options.out.mkdir(parents=True, exist_ok=True)
    for name in options.tasks:
        task, results[name] = TASKS[name](options.out), {}
        for method in (method for method in task.methods if method in options.methods):
            tuned = tune(task, method, options.out)
            curves = [run(task, method, tuned, {"run.seed": seed}, 4, options.out) for seed in SEEDS]
            results[name][method] = tuned, curves
    print(table(results))
    plot(results, options.out / "credit.png")


if __name__ == "__main__":
    main()
