"""The settings that an environment brings for the other sections, as `conversations` does for training."""

from collections.abc import Sequence
from dataclasses import replace

from espalier.config.files import dotted, recipes
from espalier.config.layers import Layer, flatten
from espalier.envs.protocol import Env

_OF_THE_METHOD = (
    *("loss", "credit", "filter", "team", "teacher", "guards", "run.steps", "run.epochs", "optim.lr"),
    *("optim.schedule", "optim.warmup", "optim.final_fraction", "optim.epochs", "optim.minibatches"),
    *("optim.minibatch_size", "optim.schedule_steps", "rollout.problems", "rollout.group_size"),
    "rollout.player",
    *("rollout.temperature", "rollout.top_k", "rollout.top_p", "rollout.max_turns", "rollout.fork_turns"),
    *("rollout.fork_rate", "rollout.playout", "rollout.staleness", "eval.data", "eval.fraction"),
    *("eval.every", "eval.metric", "eval.suites", "env.max_problems", "rollout.history"),
    *("rollout.revisit", "rollout.constrain_tools", "rollout.budget_episodes", "rollout.budget_tokens"),
)
"""The keys that belong to one way of training on one environment, and not to the model or the machine."""


def with_defaults(layers: Sequence[Layer], kind: type[Env]) -> list[Layer]:
    """They come first. If `kind` has replaced another environment, the method of that one is dropped."""
    if not kind.defaults:
        return list(layers)
    names = [
        (level, entry.value)
        for level, layer in enumerate(layers)
        for key, entry in layer.items()
        if key in (("env",), ("env", "name"))
    ]
    others = [level for level, name in names if name != names[-1][1]]
    since = min(level for level, _ in names if level > others[-1]) if others else 0
    earlier = [
        {key: entry for key, entry in layer.items() if not _is_of_method(key)} for layer in layers[:since]
    ]
    shipped = (
        next(iter(recipes().values())).absolute().parent
    )  # so LoRA scales the rate, as it does a recipe's
    defaults = {key: replace(entry, folder=shipped) for key, entry in flatten(kind.defaults)}
    return [defaults, *earlier, *layers[since:]]


def _is_of_method(key: tuple[object, ...]) -> bool:
    return key[0] in _OF_THE_METHOD or dotted(key[:2]) in _OF_THE_METHOD
