"""`check` and `dry_run`: trials of a config that write nothing. They read it before they import torch."""

import logging
import time
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from espalier.base.errors import InputError
from espalier.config.checks import check_can_learn
from espalier.config.layers import Overrides, Source
from espalier.config.model import Config
from espalier.config.parts import naming
from espalier.rollout.failures import failures
from espalier.trace.record import Decision, Tree
from espalier.trace.tokens import Tokens
from espalier.training.train import read_stages

_log = logging.getLogger(__name__)


def check(source: Source, overrides: Overrides = ()) -> None:
    """Raise the `InputError` that `train` would, and play one problem of each part. It writes nothing."""
    for request in read_stages(source, overrides).values():
        check_can_learn(config := request.config)
        from espalier.training.trainer import Trainer

        size = config.rollout.group_size if config.team.roles else 2  # a fan-out needs its whole budget
        fewer = {"problems": 1, "group_size": size}
        fewer |= {"budget_episodes": size + 1} if config.rollout.restarts else {}
        small = replace(config, rollout=config.rollout.model_copy(update=fewer))
        with Trainer(replace(request, config=small)) as trainer:
            trees = trainer.rollout()
            for name, own in trainer.problems.parts.items():
                if config.weights[name] and name != trees[0].decisions[0].part:
                    trees += trainer.rollout(own.for_step(1, 1)[0])
            trainer.advantages(trees)
        for tree in trees:
            with naming(tree.decisions[0].part):
                _check_episodes(config, [tree])


def dry_run(source: Source, overrides: Overrides = ()) -> dict[str, Any]:
    """The checks, then one step with every reply at its longest. Returns its time and peak memory."""
    *_, request = read_stages(source, overrides).values()
    check_can_learn(config := request.config)
    from espalier.training.trainer import Trainer

    longest = replace(
        config,
        rollout=config.rollout.model_copy(update={"ignore_eos": True}),
        loss=config.loss.model_copy(update={"mask_truncated": False}),
        critic=config.critic.model_copy(update={"warmup": 0}),
        optim=config.optim.model_copy(update={"schedule_steps": None}),
        run=config.run.model_copy(update={"steps": max(2, config.run.steps), "epochs": None}),
    )
    with Trainer(replace(request, config=longest)) as trainer:
        start = time.perf_counter()
        _check_episodes(config, trees := trainer.rollout())
        replies = [d for tree in trees for d in tree.decisions if d.tokens]
        advantages = trainer.advantages(trees)
        advantages.update(dict.fromkeys(replies, 1.0))
        turns = trainer.update(advantages)["turns"]
        seconds = time.perf_counter() - start
        length = max(len(decision.context) + len(decision.tokens) for decision in replies)
        if config.rollout.context and config.rollout.history == "full" and turns > 1:
            length = config.rollout.context  # other episodes may fill it
            advantages[Decision(id="filled", context=Tokens([0] * (length - 1)), tokens=[0])] = 1.0
        # Adam's state exists only after a first update, so the peak comes with the second.
        peak = trainer.update(advantages)["peak_memory_gb"]
    return {
        "seconds_per_step": seconds,
        "seconds": seconds * config.in_steps(trainer.problems.epoch).run.steps,
        "peak_memory_gb": peak,
        "longest_tokens": length,
    }


def _check_episodes(config: Config, trees: Sequence[Tree]) -> None:
    errors, episodes = failures(trees), [episode for tree in trees for episode in tree.episodes]
    lost = sum(episode.reward is None and episode.last.error is not None for episode in episodes)
    limit = config.guards.max_failed
    if lost > limit * len(episodes) or (errors.total() == len(episodes) and limit < 1):
        raise InputError(f"The trial episodes failed: {errors.most_common(1)[0][0]}")
    for error, _ in errors.most_common(3):
        _log.warning("A trial episode failed: %s", error)
    if not (config.teacher.name or any(tree.returns for tree in trees)):
        _log.warning("No trial episode got a reward. If none does in training, the run will stop.")
