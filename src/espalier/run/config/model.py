"""A whole config, and the checks that span its sections."""

from dataclasses import dataclass
from functools import partial
from typing import Any, get_type_hints

from pydantic import BaseModel

from espalier.base.errors import InputError
from espalier.base.plugins import load_class
from espalier.chat.renderer import ChatSettings
from espalier.credit.filters import BUILTIN_FILTERS, Filter
from espalier.credit.rules import BUILTIN_CREDIT, Credit, Fork, Grpo, LeaveOneOut
from espalier.envs.protocol import Env, EnvSettings
from espalier.envs.registry import make_env
from espalier.evaluate.settings import EvalSettings
from espalier.learn.losses import BUILTIN_LOSSES, Loss
from espalier.learn.optimizer import OptimSettings
from espalier.model.settings import ModelSettings
from espalier.rollout.settings import RolloutSettings
from espalier.run.config.layers import Overrides, Source, read_layers
from espalier.run.config.sections import Sections
from espalier.run.config.settings import ClusterSettings, DiagnosticsSettings, RunSettings
from espalier.run.guards import GuardSettings
from espalier.sample.settings import SamplerSettings


@dataclass(frozen=True)
class Config:
    model: ModelSettings
    chat: ChatSettings
    env: EnvSettings
    rollout: RolloutSettings
    sampler: SamplerSettings
    credit: Credit
    filter: Filter
    loss: Loss
    optim: OptimSettings
    eval: EvalSettings
    guards: GuardSettings
    diagnostics: DiagnosticsSettings
    run: RunSettings
    cluster: ClusterSettings
    env_name: str
    env_class: type[Env]
    overridden: frozenset[str]
    """The keys that were given as `key=value`."""

    def make_env(self) -> Env:
        return make_env(self.env_class, self.env)

    def to_dict(self) -> dict[str, Any]:
        values = {name: getattr(self, name).model_dump(mode="json") for name in SECTIONS}
        return values | {"env": {"name": self.env_name, **values["env"]}}


SECTIONS: dict[str, type[BaseModel]] = {
    name: kind
    for name, kind in get_type_hints(Config).items()
    if isinstance(kind, type) and issubclass(kind, BaseModel)
}
_PLUGINS = {
    "credit": ("grpo", BUILTIN_CREDIT),
    "filter": ("none", BUILTIN_FILTERS),
    "loss": ("clipped", BUILTIN_LOSSES),
}


def load_config(source: Source, overrides: Overrides = ()) -> Config:
    sections = Sections(read_layers(source, overrides))
    sections.check_names(
        SECTIONS, [f"{name}.{key}" for name, kind in SECTIONS.items() for key in kind.model_fields]
    )
    values: dict[str, Any] = {}
    for name, kind in SECTIONS.items():
        if name in _PLUGINS:
            default, builtins = _PLUGINS[name]
            load = partial(load_class, key=f"{name}.name", base=kind, builtins=builtins)
            values[name] = sections.plugin(name, default, load)
        elif name == "env":
            values["env_name"], values["env_class"], values["env"] = sections.env()
        else:
            values[name] = sections.settings(name, kind)
    return Config(**values, overridden=frozenset(sections.overridden))


def check_can_learn(config: Config) -> None:
    rollout, loss = config.rollout, config.loss
    if not loss.uses_advantages:
        faults = {
            f"loss.name={loss.name} needs replies to imitate. Set rollout.player": rollout.player is None,
            f"loss.name={loss.name} does not compare returns. Set filter.name=none": config.filter.name
            != "none",
            f"loss.name={loss.name} imitates what top-k or top-p could rule out. Remove rollout.top_k "
            "and rollout.top_p": rollout.top_k is not None or rollout.top_p < 1,
        }
    else:
        compares_starts = isinstance(config.credit, Grpo | LeaveOneOut) or (
            isinstance(config.credit, Fork) and not rollout.forks
        )
        faults = {
            f"rollout.player={rollout.player} is not the model. Remove it or set loss.name=supervised": (
                rollout.player is not None
            ),
            "rollout.group_size=1 leaves an episode nothing to be compared with. Set it to 2 or more": (
                rollout.group_size == 1 and compares_starts
            ),
            "rollout.top_k=1 makes every episode of a group the same. Raise it or remove it": rollout.top_k
            == 1,
            "With rollout.ignore_eos every reply is cut off, and loss.mask_truncated leaves all of them out. "
            "Remove one": rollout.ignore_eos and loss.mask_truncated,
        }
    kind = config.env_class
    faults[f"{kind.__name__} has snapshot() but no restore(), so it cannot fork. Define both or neither"] = (
        rollout.forks and kind.snapshot is not Env.snapshot and kind.restore is Env.restore
    )
    faults["rollout.temperature=0 leaves no probability to raise. Set it above 0"] = rollout.temperature == 0
    for message, found in faults.items():
        if found:
            raise InputError(f"These settings cannot learn. {message}.")
