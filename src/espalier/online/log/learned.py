"""What a rule has learned and what that is tied to, on their way into a state and out of it."""

import logging
from typing import TYPE_CHECKING, Any

import safetensors.torch

from espalier.base.errors import InputError
from espalier.config.layers import Overrides, Source
from espalier.online.config import OnlineConfig, load_online_config
from espalier.online.rule import OnlineRule
from espalier.online.state import StateFile

if TYPE_CHECKING:
    from espalier.online.rule import AnyPolicy

_log = logging.getLogger(__name__)


def config_for(file: StateFile, source: Source, overrides: Overrides) -> OnlineConfig:
    """A state keeps its rule, whatever the default for new ones has become."""
    config = load_online_config(source, overrides, stored_rule=file.identity().get("task.rule"))
    if config.implied_by:
        _log.warning(
            "%s is a setting of a language model, so the rule is online-sdft. The default rule, cases, needs "
            "far less feedback. Remove such settings to get it, or name either rule as task.rule.",
            config.implied_by,
        )
    return config


def sections_of(config: OnlineConfig) -> dict[str, Any]:
    """The task is stored as it is: an action that is called `password` holds no secret."""
    return config.to_dict(config.rule) | {"task": config.task.model_dump(mode="json")}


def identity_of(config: OnlineConfig, policy: "AnyPolicy") -> dict[str, Any]:
    """What a state is tied to."""
    return {"task.rule": config.rule.name, "task.actions": list(config.task.actions)} | policy.identity()


def description_of(config: OnlineConfig, policy: "AnyPolicy") -> dict[str, Any]:
    return {"identity": identity_of(config, policy), "config": sections_of(config)}


def learned_values(rule: OnlineRule, lesson: int) -> dict[str, Any]:
    tensors = safetensors.torch.save(rule.policy.state())
    return {"updates": rule.policy.updates, "lesson": lesson, "memory": rule.memory, "tensors": tensors}


def load_learned(file: StateFile, config: OnlineConfig, policy: "AnyPolicy") -> OnlineRule:
    """The config's rule on `policy`, as the file has them."""
    stored = file.learned()
    stored["tensors"] = stored["tensors"] and safetensors.torch.load(stored["tensors"])
    stored, rule = policy.migrated(stored), config.rule.started(policy)
    for key, value in identity_of(config, policy).items():
        if stored["identity"] is not None and (old := stored["identity"][key]) != value:
            was = "" if key.endswith((".name", ".encoder")) else f" ({old})"
            raise InputError(
                f"{file.path} was made with another {key}{was}. Use that, or learn its log anew under this "
                "config, with `espalier online rebuild`."
            )
    if stored["tensors"] is not None:
        policy.restore(stored["tensors"], stored["updates"])
    rule.memory[:] = stored["memory"]
    return rule
