"""A whole config."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, get_type_hints

from pydantic import BaseModel

from espalier.base.errors import InputError, suggest
from espalier.base.plugins import load_class
from espalier.base.secrets import dump_settings
from espalier.chat.settings import ChatSettings
from espalier.cluster.settings import ClusterSettings
from espalier.config.defaults import with_defaults
from espalier.config.files import recipes
from espalier.config.guards import GuardSettings
from espalier.config.layers import Overrides, Source, rate_is_for_all_weights, read_layers
from espalier.config.parts import PartEnv, check_eval, eval_of, keys_of
from espalier.config.sections import Sections
from espalier.config.settings import DiagnosticsSettings, RunSettings
from espalier.config.stages import stage_names, with_stage
from espalier.config.teams import with_team
from espalier.config.trl_names import TRL_ADVICE
from espalier.credit.filters import BUILTIN_FILTERS, Filter
from espalier.credit.rules import BUILTIN_CREDIT, Credit
from espalier.envs.mix import MixSettings
from espalier.envs.protocol import Env, EnvSettings
from espalier.envs.registry import make_env
from espalier.evaluate.settings import EvalSettings, MeasureSettings, SelectSettings
from espalier.learn.losses import BUILTIN_LOSSES, Loss
from espalier.learn.settings import CriticSettings, OptimSettings, TeacherSettings
from espalier.model.settings import ModelSettings
from espalier.rollout.roles import TeamSettings
from espalier.rollout.settings import RolloutSettings
from espalier.sample.settings import SamplerSettings


@dataclass(frozen=True)
class Config:
    model: ModelSettings
    chat: ChatSettings
    env: EnvSettings
    team: TeamSettings
    rollout: RolloutSettings
    sampler: SamplerSettings
    credit: Credit
    critic: CriticSettings
    teacher: TeacherSettings
    filter: Filter
    loss: Loss
    optim: OptimSettings
    eval: EvalSettings
    select: SelectSettings
    measure: MeasureSettings
    guards: GuardSettings
    diagnostics: DiagnosticsSettings
    run: RunSettings
    cluster: ClusterSettings
    env_name: str
    env_class: type[Env]
    overridden: frozenset[str]
    """The keys that were given as `key=value`."""
    missing_variables: Mapping[str, str] = field(default_factory=dict)
    """A message for each key whose variable is not set. Such a config can be compared, but not played."""
    part_envs: Mapping[str, PartEnv] = field(default_factory=dict)
    """Those of a mix."""
    part: str = ""
    """With `weight` and `rollout_changes`, this is set in the configs that `parts` gives for a mix."""
    weight: float = 1.0
    rollout_changes: Mapping[str, Any] = field(default_factory=dict)
    auto_sampler: SamplerSettings | None = None
    """The section as it was given, if its name is `auto`. `sampler` then has this machine's choice."""

    @cached_property
    def parts(self) -> dict[str, "Config"]:
        """For each environment, the config of a run on it alone. A plain run is one unnamed part."""
        if not isinstance(self.env, MixSettings):
            return {self.part: self}
        return {
            name: replace(
                self,
                env=(own := self.part_envs[name]).settings,
                env_name=part.name,
                env_class=own.kind,
                eval=eval_of(self.eval, name, part, own.settings),
                rollout_changes=(changes := part.rollout.model_dump(exclude_none=True)),
                rollout=self.rollout.model_copy(update=changes),
                overridden=keys_of(self.overridden, name),
                part_envs={},
                part=name,
                weight=part.weight,
            )
            for name, part in sorted(self.env.parts.items())
        }

    @property
    def weights(self) -> dict[str, float]:
        return {name: part.weight for name, part in self.parts.items()}

    @property
    def gives_rewards(self) -> bool:
        return any(part.env.gives_rewards for part in self.parts.values())

    def part_named(self, name: str, key: str = "Each Problem's `part`") -> "Config":
        if name not in self.parts:
            advice = "This is no mix, so leave it empty." if "" in self.parts else suggest(name, self.parts)
            raise InputError(f"{key} must name a part of the mix, and is {name!r}. {advice}")
        return self.parts[name]

    def with_variables_of(self, other: "Config") -> "Config":
        """With the environments of `other`, whose secrets were given again, on its own data."""
        if {n: p.env_class for n, p in self.parts.items()} != {
            n: p.env_class for n, p in other.parts.items()
        }:
            return self
        envs = {n: p.env.model_copy(update={"data": self.parts[n].env.data}) for n, p in other.parts.items()}
        part_envs = {name: replace(part, settings=envs[name]) for name, part in self.part_envs.items()}
        return replace(
            self, env=envs.get("", self.env), part_envs=part_envs, missing_variables=other.missing_variables
        )

    @property
    def fanout(self) -> tuple[int, ...]:
        """The messages of each role from one history. A single agent has one entry, the group's size."""
        roles = {name: self.team.roles[name].is_trained for name in self.team.order}
        return self.credit.plan_fanout(roles, self.rollout.group_size)

    @property
    def needs_reference(self) -> bool:
        """Whether the KL term takes a second copy of the model. With LoRA the base model serves."""
        return bool(self.loss.kl and not self.model.lora)

    @property
    def sampler_sleeps(self) -> bool:
        """Whether it leaves the learners' devices to them for each of their passes."""
        takes_turns = self.cluster.pools == "shared" and not self.rollout.staleness
        return takes_turns and "sleep" in self.sampler.engine.keys and self.sampler.sleep

    @property
    def has_critic(self) -> bool:
        return self.credit.uses_critic and self.loss.uses_advantages

    @property
    def critic_only_steps(self) -> int:
        """The first steps, after which the policy's schedule starts."""
        return self.critic.warmup if self.has_critic else 0

    def in_steps(self, rows: int) -> "Config":
        """With `run.epochs` over so many rows as a number of steps, and a validation after each epoch."""
        if self.run.epochs is None:
            return self
        each = rows / self.rollout.problems
        run = self.run.model_copy(update={"steps": math.ceil(self.run.epochs * each - 1e-9), "epochs": None})
        is_set = "every" in self.eval.model_fields_set
        every = {} if is_set or self.run.epochs <= 1 else {"every": math.ceil(each)}
        return replace(self, run=run, eval=self.eval.model_copy(update=every))

    def check_variables(self) -> None:
        if self.missing_variables:
            raise InputError(" ".join(self.missing_variables.values()))

    def make_env(self) -> Env:
        self.check_variables()
        return make_env(self.env_class, self.env)

    def to_dict(self, *, secrets: bool = False) -> dict[str, Any]:
        """Safe to store, as it names each secret's variable. `secrets` is for the run's other processes."""
        values = {name: dump_settings(getattr(self, name), name, secrets=secrets) for name in SECTIONS}
        if self.auto_sampler and not secrets:  # another machine chooses again, but a run's processes agree
            values["sampler"] = dump_settings(self.auto_sampler, "sampler", secrets=False)
        if self.team.name not in recipes("teams"):
            values["team"]["name"] = None  # the roles are written out, so their file is not needed again
        for name, part in self.part_envs.items():
            values["env"]["parts"][name] |= part.to_dict(name, secrets=secrets)
        return values | {"env": {"name": self.env_name, **values["env"]}}


SECTIONS: dict[str, type[BaseModel]] = {
    name: kind
    for name, kind in get_type_hints(Config).items()
    if isinstance(kind, type) and issubclass(kind, BaseModel)
}
PLUGINS = {
    "credit": ("grpo", BUILTIN_CREDIT),
    "filter": ("none", BUILTIN_FILTERS),
    "loss": ("clipped", BUILTIN_LOSSES),
}


def load_config(
    source: Source, overrides: Overrides = (), stage: str | None = None, *, has_env: bool = True
) -> Config:
    """Of a config with stages, the last by default. One that only loads a model needs no environment."""
    layers = with_stage(read_layers(source, overrides), stage)
    sections = Sections(with_team(layers), needs_variables=False, advice=TRL_ADVICE)
    sections.check_names(SECTIONS)
    layers = with_team(with_defaults(layers, sections.class_with_defaults()) if has_env else layers)
    sections = Sections(layers, needs_variables=False, advice=TRL_ADVICE)
    values: dict[str, Any] = {}
    for name, kind in SECTIONS.items():
        if name in PLUGINS:
            default, builtins = PLUGINS[name]
            load = partial(load_class, key=f"{name}.name", base=kind, builtins=builtins)
            values[name] = sections.plugin(name, default, load)
        elif name == "env":
            values["env_name"], values["env_class"], values["env"] = (
                sections.env() if has_env else ("", Env, sections.settings("env", EnvSettings))
            )
        else:
            values[name] = sections.settings(name, kind)
    parts = values["part_envs"] = sections.parts() if has_env else {}
    if has_env:
        check_eval(values["eval"], parts)
    kinds = [values["env_class"], *(part.kind for part in parts.values())]
    if all(kind.forkable for kind in kinds) and not values["team"].roles:  # a team has its fan-out
        values["rollout"] = _with_default_forks(values["rollout"], values["credit"], values["loss"])
    if values["model"].lora and rate_is_for_all_weights(layers):
        values["optim"] = values["optim"].for_lora()
    if (sampler := values["sampler"]).name == "auto":
        team = values["team"]
        policies = {team.policy_of(name) for name in team.order if team.roles[name].has_model}
        suits_vllm = len(policies) <= 1 and values["model"].device != "cpu"
        values |= {"auto_sampler": sampler, "sampler": sampler.resolved(suits_vllm=suits_vllm)}
    return Config(**values, overridden=frozenset(sections.overridden), missing_variables=sections.missing)


def _with_default_forks(rollout: RolloutSettings, credit: Credit, loss: Loss) -> RolloutSettings:
    is_set = rollout.fork_turns or "fork_rate" in rollout.model_fields_set
    if is_set or not (credit.default_fork_rate and loss.uses_advantages):
        return rollout
    return rollout.model_copy(update={"fork_rate": credit.default_fork_rate})


def load_stages(source: Source, overrides: Overrides) -> dict[str, Config]:
    """A config without stages is one."""
    names = stage_names(read_layers(source, overrides)) or [""]
    stages = {name: load_config(source, overrides, name) for name in names}
    for config in stages.values():
        config.check_variables()
    return stages
