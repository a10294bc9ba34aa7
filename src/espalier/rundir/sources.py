"""Opens what a command was given, a run or a config, and chooses the model to play."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from espalier.base.errors import InputError
from espalier.config.layers import Overrides, Resolved, Source
from espalier.config.model import Config, load_config
from espalier.config.policies import trained_policies
from espalier.rollout.roles import SHARED, TeamSettings
from espalier.rundir.best_model import find_model, holding_step
from espalier.rundir.directory import RunDirectory
from espalier.rundir.provenance import check_own_files


def open_source(source: Source, overrides: Overrides) -> tuple[RunDirectory | None, Config]:
    """The run, if the source is one, and its config."""
    if isinstance(source, Mapping | Resolved) or not (run := RunDirectory(source)).exists:
        return None, load_config(source, overrides)
    run.summary()  # a newer format is refused before its config is read
    check_own_files(run, config := load_config(source, overrides))
    return run, with_fitting_model(run, config)


def with_fitting_model(run: RunDirectory, config: Config) -> Config:
    """A run's start does not belong to another model, and each of its adapters only to its own base."""
    if "model.name" in config.overridden:
        start = config.run.start_from if "run.start_from" in config.overridden else None
        return replace(config, run=config.run.model_copy(update={"start_from": start}))
    if trained_policies(config) != [SHARED]:
        return replace(config, team=_with_fitting_roles(run, config))
    if (name := run.main_model()["name"]) != run.frozen_config()["model"]["name"]:
        return replace(config, model=config.model.model_copy(update={"name": name, "revision": None}))
    return config


def _with_fitting_roles(run: RunDirectory, config: Config) -> TeamSettings:
    """A role gets the weights of the run's role of that name, or else the main ones, and so their base."""
    frozen, team, main = run.frozen_config(), config.team, run.main_model()["name"]
    own = TeamSettings(**frozen.get("team", {})).roles
    bases = {name: role.model or frozen["model"]["name"] for name, role in own.items() if role.is_trained}
    for name in trained_policies(config):
        base, named = bases.get(name, main), team.roles[name].model
        if named is None and base != config.model.name:
            team = team.with_role(name, model=base)
        elif named not in (None, base) and config.eval.step != 0:
            key = f"team.roles.{name}"
            raise InputError(
                f"{key}.model is {named}, but the weights that {run.path} has for this role were trained "
                f"from {base}. Remove that key, or set {key}.frozen=true to play {named} as it is."
            )
    return team


def choose_model(run: RunDirectory | None, config: Config) -> tuple[int, Path | None]:
    """The checkpoint of `eval.step`, or else the run's best. 0 and None are the config's own model."""
    step = config.eval.step
    if run is None or step == 0 or "model.name" in config.overridden:
        return 0, None
    if step is None:
        return find_model(run)
    with holding_step(run, step, "eval.step=") as found:
        return found
