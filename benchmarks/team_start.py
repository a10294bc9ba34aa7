"""The tasks of `team_credit.py`, and for each a small model that plays it half well.

In place of pretraining, random weights are taught both roles by example: first a careful team's, which gives
them the skill, and then a careless team's, which leaves RL something to gain.
"""

from collections.abc import Callable, Iterable, Mapping
from itertools import count, islice
from pathlib import Path
from random import Random
from typing import Any, NamedTuple

import torch
from small_model import small_model
from torch.nn.functional import cross_entropy
from transformers import AutoModelForCausalLM, AutoTokenizer

import espalier
from espalier.commands.envs.explore import find_env
from espalier.envs.kinds import KIND_OF
from espalier.training.train import single_stage

RECIPE = "teams-cpu"
TUNING, REPORTED = {"eval.seed": 1}, {"eval.seed": 0}
"""Two sets of held-out problems. The warm-up sees neither."""
_BATCH, _CARELESS_STEPS = 32, 60
_KINDS = sorted(set(KIND_OF.values()))

Examples = list[tuple[str, ...]]
"""A role's prompts as the recipe writes them, each with a reply and, if guided, the thing to attend to."""


def _name_a_thing(things: list[str], answer: str, rng: Random | None) -> tuple[list[str], str]:
    """If careless, anyone's three times in four. The answer follows from it, so the last role is sure."""
    asked = next(thing for thing in things if KIND_OF[thing] == answer)
    named = rng.choice([asked, *things]) if rng else asked
    return [named], KIND_OF[named]


def _list_the_kinds(things: list[str], answer: str, rng: Random | None) -> tuple[list[str], str]:
    """If careless, a quarter at random. The answer stays the true one, so the last role learns to hedge."""
    return [rng.choice(_KINDS) if rng and rng.random() < 0.25 else KIND_OF[one] for one in things], answer


class Task(NamedTuple):
    settings: Mapping[str, Any]
    example: Callable[[list[str], str, Random | None], tuple[list[str], str]]
    """From a problem's things and answer to a first message and an answer. With a `Random` it is careless."""
    careful_steps: int
    careful_lr: float
    guided: bool = False
    """The first role is also told where to attend. Otherwise it is slow to learn who has what."""


TASKS = {
    "belongings": Task({}, _name_a_thing, 500, 3e-3, guided=True),
    "tally": Task(
        {
            "env.name": "tally",
            "team.roles.reasoner.prefill": " Their kinds are",
            "team.roles.reasoner.max_tokens": 16,
            "team.roles.actor.system": "Which kind is the most common?",
            "team.roles.actor.prefill": " The answer is",
        },
        _list_the_kinds,
        300,
        1.5e-3,
    ),
}


def task_settings(name: str, model: Path) -> dict[str, Any]:
    """What turns the recipe into this task, played by the model in that folder."""
    own = {"model.name": str(model), "model.freeze": [], "model.precision": "fp32", "optim.warmup": 0}
    return {**TASKS[name].settings, **own}


def warm_up(name: str, folder: Path) -> None:
    task, (_, kind, env_settings) = TASKS[name], find_env(name, ())
    rows = map(kind(env_settings).generate, count())
    small_model(folder, ["".join(one[:2]) for role in _examples(task, islice(rows, 500)) for one in role])
    held = set()
    for problems in (TUNING, REPORTED):
        with espalier.Trainer(RECIPE, task_settings(name, folder) | problems) as trainer:
            held |= {problem.content["question"] for problem in trainer.problems.validation}
    rows = (row for row in rows if row["question"] not in held)
    model = AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")
    tokenizer = AutoTokenizer.from_pretrained(folder)
    for steps, lr, rng in ((task.careful_steps, task.careful_lr, None), (_CARELESS_STEPS, 1e-3, Random(0))):
        _teach(model, tokenizer, _examples(task, islice(rows, steps * _BATCH), rng), steps, lr)
    model.save_pretrained(folder)


def _teach(model: Any, tokenizer: Any, examples: Iterable[Examples], steps: int, lr: float) -> None:
    roles = [
        [torch.tensor(tokenizer(texts).input_ids).split(_BATCH) for texts in zip(*role, strict=True)]
        for role in examples
    ]
    optimizer = torch.optim.AdamW(model.parameters(), lr, (0.9, 0.99), fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min(1, 4 * (1 - step / steps)))
    for step in range(steps):
        sum(_loss(model, *(batches[step] for batches in role)) for role in roles).backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()


def _examples(task: Task, rows: Iterable[Mapping[str, str]], rng: Random | None = None) -> list[Examples]:
    first, last = single_stage(RECIPE, task.settings).config.team.roles.values()
    messages, answers = [], []
    for row in rows:
        things = [word for word in row["question"].replace(".", "").split() if word in KIND_OF]
        words, answer = task.example(things, row["answer"], rng)
        message = "".join(f" {word}" for word in words)
        asked = [f" {thing}" for thing in things if task.guided and KIND_OF[thing] == row["answer"]]
        messages.append((row["question"] + first.prefill, message, *asked))
        answers.append((f"{last.system}\n{first.prefill.strip()}{message}{last.prefill}", f" {answer}"))
    return [messages, answers]


def _loss(model: Any, prompts: torch.Tensor, replies: torch.Tensor, asked: Any = None) -> torch.Tensor:
    ids = torch.cat([prompts, replies[:, :-1]], 1)
    out = model(ids, logits_to_keep=replies.shape[1], use_cache=False, output_attentions=asked is not None)
    loss = cross_entropy(out.logits.flatten(0, 1), replies.flatten())
    if asked is None:
        return loss
    # Two heads look three words back, to a name, and two of the next layer look at that person's thing.
    first, second = (layer[:, :2] for layer in out.attentions)
    to_thing = (second[:, :, -1] * (ids == asked)[:, None]).sum(-1)
    return loss - first.diagonal(-3, 2, 3).log().mean() - to_thing.log().mean()
