"""The settings that an environment brings for the other sections, as `conversations` does for training."""

from collections.abc import Sequence
from dataclasses import replace

from espalier.config.files import RECIPES, Key, dotted
from espalier.config.layers import Layer, flatten
from espalier.envs.protocol import Env

_OF_THE_METHOD = {
    "env": "max_problems",
    "rollout": "problems group_size player temperature top_k top_p max_turns history constrain_tools "
    "fork_turns fork_rate playout budget_episodes budget_tokens revisit staleness",
    "optim": "lr schedule schedule_steps warmup final_fraction epochs minibatches minibatch_size",
    "eval": "data fraction every metric suites",
    "run": "steps epochs",
}
"""The keys that belong to one way of training on one environment, and not to the model or the machine."""
_SECTIONS_OF_THE_METHOD = ("loss", "credit", "filter", "team", "teacher", "guards")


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
    # They count as a recipe's, so that LoRA scales the rate.
    defaults = {key: replace(entry, folder=RECIPES) for key, entry in flatten(kind.defaults)}
    return [defaults, *earlier, *layers[since:]]


def _is_of_method(key: Key) -> bool:
    return key[0] in _SECTIONS_OF_THE_METHOD or dotted(key[1:2]) in _OF_THE_METHOD.get(key[0], "").split()
