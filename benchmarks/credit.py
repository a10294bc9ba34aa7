"""GRPO against the tree rules, at equal tokens computed by the sampler and the learner.

Each method is tuned by the same search, on a seed and on problems of its own, and then runs on paired
seeds. Finished runs are kept in `--out`, so several processes can share the work and a restart loses none.
"""

import argparse
import json
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import household
from credit_report import plot, table
from equal_tokens import Point, learning_curve
from small_model import small_model

import espalier
from espalier.base.keys import identity

METHODS = {
    "grpo": lambda episodes: {"credit.name": "grpo", "rollout.group_size": episodes},
    "state": lambda episodes: {"credit.name": "state", "rollout.group_size": episodes},
    "restarts": lambda episodes: {
        "credit.name": "state",
        "rollout.group_size": episodes // 2,
        "rollout.budget_episodes": episodes,
    },
}
"""Each for at most so many episodes of a problem."""
SHARED = {"model.precision": "fp32", "optim.betas": [0.9, 0.99], "optim.warmup": 3}
CHOICES = {"chat.template": False, "rollout.history": "state", "env.protocol": "choice"}
WITHOUT_LUCK = {"grpo": {}} | {name: {"credit.per_state": True} for name in ("state", "restarts")}
TUNING = {"run.seed": 100, "eval.seed": 1}


@dataclass(frozen=True)
class Task:
    config: dict
    tokens: int
    search: list
    """For each thing that is tuned, what to try. A `shape` is a step's problems and their episodes."""
    methods: dict
    """With the settings that only they have."""
    reported: dict = field(default_factory=dict)
    """Settings of the five runs that are reported."""
    rival: str | None = None


def each(key, *values):
    return [{key: value} for value in values]


def sokoban(out):
    words = "Walls up down left right none. Box here. Target Move"
    model = _once(out / "sokoban-model", lambda folder: small_model(folder, [words]))
    config = {"model.name": model, "env.name": "sokoban", "env.view": "relative", "env.reward": "sparse"}
    search = [
        each("optim.lr", 2e-3, 1e-3, 4e-3),
        each("loss.entropy", 0.1, 0.03),
        each("shape", (4, 16), (2, 32)),
    ]
    return Task(
        config | CHOICES | {"eval.episodes": 512, "eval.temperature": 0.5}, 100_000, search, WITHOUT_LUCK
    )


def errands(out):
    """In place of pretraining, the model learns the task from an expert, and then a hasty player's habits."""
    config = {"env.name": "household:Household", "rollout.max_tokens": 8, "eval.episodes": 256}
    config |= {"rollout.max_turns": household.CALLS, "optim.micro_batch_tokens": 4096}

    def imitate(model, player, steps, rate, decay, folder):
        settings = {
            "model.name": model,
            "model.precision": "fp32",
            "loss.name": "supervised",
            "optim.lr": rate,
        }
        settings |= {"rollout.player": player, "rollout.group_size": 1}
        with espalier.Trainer(config | settings | decay) as trainer:
            for _ in range(steps):
                trainer.update(trainer.advantages(trainer.rollout()))
            trainer.save(folder)

    blank = _once(
        out / "errands-blank", partial(small_model, texts=household.TEXTS, phrases=household.PHRASES)
    )
    expert = _once(out / "errands-expert", partial(imitate, blank, "expert", 250, 3e-3, {}))
    model = _once(
        out / "errands-model",
        partial(imitate, expert, "hasty", 150, 1e-3, {"optim.schedule": "linear", "run.steps": 150}),
    )
    search = [each("optim.lr", 5e-4, 1e-3), each("loss.entropy", 0, 0.02), each("shape", (1, 8), (2, 8))]
    return Task(config | {"model.name": model}, 100_000, search, WITHOUT_LUCK)


def cricket(out):
    config = {"model.freeze": ["embeddings"], "env.name": "cricket", "env.overs": 5}
    config |= {"env.variant": "per_over", "eval.episodes": 2000, "eval.temperature": 0.5}
    scales = [{"credit.scale": False, "loss.entropy": 0.005}, {"credit.scale": True, "loss.entropy": 0.03}]
    search = [scales, each("optim.lr", 3e-5, 6e-5), each("shape", (64, 6))]
    methods = {"grpo": {}, "state": {"credit.discount": 1, "credit.episode_weight": 0.1}}
    return Task(config | CHOICES, 8_000, search, methods, {"eval.data": "pack:easy"}, "heuristic")


TASKS = {"sokoban": sokoban, "errands": errands, "cricket": cricket}


def run(task, method, tuned, out, seed=None):
    """Without a seed, it is a run for tuning."""
    settings = SHARED | task.methods[method] | tuned
    problems, episodes = settings.pop("shape")
    settings |= {"rollout.problems": problems, **METHODS[method](episodes)}
    settings |= TUNING if seed is None else {"run.seed": seed, **task.reported}
    file = out / f"{identity([task.config, task.tokens, settings])}.json"
    if not file.exists():
        reporting = () if seed is None else (4, task.rival)
        file.write_text(json.dumps(curve := learning_curve(task.config, settings, task.tokens, *reporting)))
        print(method, tuned, "tuning" if seed is None else f"seed {seed}", curve[-1], flush=True)
    return [Point(*point) for point in json.loads(file.read_text())]


def untuned(task):
    return {key: value for options in task.search for key, value in options[0].items()}


def tune(task, method, out):
    """One thing after the other. A change must gain a point, which is less than the noise of any score."""
    best = untuned(task)
    for option in (option for options in task.search for option in options[1:]):
        before, after = (run(task, method, tuned, out)[-1].score for tuned in (best, best | option))
        best = best | option if after > before + 0.01 else best
    return best


def _once(folder, make):
    if not folder.exists():
        make(folder)
    return str(folder)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS))
    parser.add_argument("--seeds", nargs=2, type=int, default=(0, 5), metavar=("FIRST", "BEYOND"))
    parser.add_argument(
        "--untuned", action="store_true", help="take the settings that the search starts from"
    )
    parser.add_argument("--out", type=Path, default=Path("runs/credit"))
    options, results = parser.parse_args(), {}
    options.out.mkdir(parents=True, exist_ok=True)
    for name in options.tasks:
        task, results[name] = TASKS[name](options.out), {}
        for method in (method for method in task.methods if method in options.methods):
            tuned = untuned(task) if options.untuned else tune(task, method, options.out)
            curves = [run(task, method, tuned, options.out, seed) for seed in range(*options.seeds)]
            results[name][method] = tuned, curves
    print(table(results))
    plot(results, options.out / "credit.png")


if __name__ == "__main__":
    main()
