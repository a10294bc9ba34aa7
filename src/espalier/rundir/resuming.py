"""The settings under which a run goes on, and whether it may."""

import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel

from espalier.base.errors import InputError
from espalier.base.objects import CALLABLE
from espalier.base.secrets import MASK
from espalier.config.files import RECIPES, dotted, leaves
from espalier.config.layers import Overrides, Source, read_layers
from espalier.config.model import SECTIONS, Config, load_config
from espalier.config.parts import section_of
from espalier.config.stages import with_stage
from espalier.config.teams import with_team
from espalier.rundir.directory import RunDirectory
from espalier.rundir.held_out import read_split
from espalier.rundir.rewinding import new_run_advice

_log = logging.getLogger(__name__)

_FREE = (
    *("run.time_limit", "run.memory_gb", "run.trackers", "run.save_every", "run.keep_steps"),
    *("run.trace_every", "eval.every", "guards", "cluster", "sampler", "optim.micro_batch_tokens"),
    *("optim.checkpointing", "rollout.staleness", "rollout.partial", "rollout.concurrency"),
    *("rollout.workers", "rollout.isolate", "optim.offload", "run.wandb_project", "run.wandb_mode"),
)
_MAY_FALL, _MAY_CHANGE = ("rollout.max_tokens", "rollout.context"), ("rollout.timeout",)
"""As the advice after a stop says. They change the episodes, so the run's events record them."""
_ABSENT: Any = object()


@dataclass(frozen=True)
class Request:
    """A config, and which parts of it are the user's own, as defaults and recipes change between releases."""

    config: Config
    keys: frozenset[str]
    recipe: str | None
    later: Sequence[Config] = ()
    """The stages that follow, whose validation problems are held out too."""
    stages: Sequence[str] = ()
    """The names of all the stages in order, if there are several."""

    @classmethod
    def of(cls, config: Config, source: Source, overrides: Overrides, stage: str | None = None) -> Self:
        keys, recipe = set(), None
        for layer in with_team(with_stage(read_layers(source, overrides), stage)):
            for key, entry in layer.items():
                if entry.folder is None or not entry.folder.is_relative_to(RECIPES):
                    keys.add(dotted(key if key[1:] else (*key, "name")))
                elif entry.folder == RECIPES:
                    recipe = Path(entry.place.rpartition(",")[0]).stem
        return cls(config, frozenset(keys), recipe)

    def starting_from(self, checkpoint: Path | str | None) -> Self:
        checkpoint = checkpoint.resolve() if isinstance(checkpoint, Path) else checkpoint
        changes = {} if checkpoint is None else {"start_from": str(checkpoint)}
        return replace(self, config=replace(self.config, run=self.config.run.model_copy(update=changes)))

    def to_dict(self) -> dict[str, Any]:
        return {"recipe": self.recipe, "keys": sorted(self.keys)}


def resumed_config(directory: RunDirectory, request: Request) -> tuple[Config, list[str]]:
    """The config to go on with, and the changes that the run should record. Others are refused.

    What the user has not set, then or now, keeps the run's value.
    """
    stored = load_config(directory.config_file)  # a key that is newer than the run has its default
    splits = (read_split(directory, name) for name, weight in stored.weights.items() if weight)
    if request.config.run.epochs and (rows := sum(len(split.pool or ()) for split in splits if split)):
        request = replace(request, config=request.config.in_steps(rows))
        request = replace(
            request, keys=request.keys | {"run.steps"} if "run.epochs" in request.keys else request.keys
        )
    config = _with_stored_values(directory, request, stored)
    before, now = _values(stored), _values(config)
    changes = {key: f"{key} was {before.get(key)!r} and is now {now.get(key)!r}" for key in before | now}
    changes = {key: text for key, text in changes.items() if before.get(key) != now.get(key)}
    recorded = [key for key in _MAY_FALL if key in changes and now[key] and now[key] < (before[key] or 2**63)]
    recorded += [key for key in _MAY_CHANGE if key in changes]
    allowed = [*recorded, *["run.steps"] * (config.run.steps > stored.run.steps)]
    refuse_changes(
        directory, [text for key, text in changes.items() if not (_is_free(key) or key in allowed)]
    )
    for text in changes.values():
        _log.info("%s.", text)
    return config, [changes[key] for key in recorded]


def finished_config(directory: RunDirectory, request: Request) -> Config | None:
    """The config of this run, if the directory holds it at its end. One with other settings is refused."""
    if not (directory.exists and (summary := directory.summary())["step"]):
        return None
    if not request.config.run.start_from:  # a stage's start is not in the config that names the stages
        request = request.starting_from(directory.frozen_config()["run"].get("start_from"))
    config, recorded = resumed_config(directory, request)
    if summary["status"] != "finished" or summary["step"] != config.run.steps:
        return None
    refuse_changes(directory, recorded)  # no step would be made under them
    return config


def refuse_changes(directory: RunDirectory, changes: list[str]) -> None:
    if not changes:
        return
    advice = new_run_advice(directory)
    if any(CALLABLE in change or "__main__:" in change for change in changes):
        changes = [*changes, "a function counts as changed if a list or other value that it refers to has"]
    if any(change.startswith("model.") for change in changes):  # a checkpoint may not fit the other model
        advice = (
            f"run `espalier export {directory.path} --merge --out MODEL` and start a new run with another "
            "--out and model.name=MODEL"
        )
    raise InputError(f"{directory.path} cannot be resumed: {'; '.join(changes)}. Undo that, or {advice}.")


def _with_stored_values(directory: RunDirectory, request: Request, stored: Config) -> Config:
    config, then = request.config, directory.frozen_config()["provenance"].get("given")
    if _envs(config) != _envs(stored) or (then and request.recipe != then["recipe"]):
        return config  # not the same request
    # The first release did not store which keys were set.
    own = {"model.name", *request.keys, *(["run.start_from", *then["keys"]] if then else [])}
    own |= {"run.steps"} if config.run.steps > stored.run.steps else set()
    asked = _values(config)
    secrets = {key: value for key, value in _values(stored).items() if MASK in str(value)}

    def stays(key: str) -> bool:
        if key in secrets:  # it is read from its variable again, and an old run's copy is the last resort
            return _is_within(key, request.keys) or (not then and asked.get(key) == secrets[key])
        return _is_free(key) or _is_within(key, own) or any(one.startswith(f"{key}.") for one in own)

    sections = {name: _merged(getattr(config, name), getattr(stored, name), name, stays) for name in SECTIONS}
    missing = {key: message for key, message in stored.missing_variables.items() if not stays(key)}
    sections["part_envs"] = {
        name: replace(own, settings=_merged(own.settings, stored.parts[name].env, section_of(name), stays))
        for name, own in config.part_envs.items()
    }
    merged = replace(config, **sections, missing_variables={**config.missing_variables, **missing})
    merged.check_variables()
    kept = {key: value for key, value in _values(merged).items() if asked.get(key) != value}
    if shown := ", ".join(f"{key}={value}" for key, value in kept.items() if key not in secrets):
        _log.warning("%s keeps what it began with: %s.", directory.path, shown)
    return merged


def _envs(config: Config) -> dict[str, str]:
    return {name: part.env_name for name, part in config.parts.items()}


def _merged(now: Any, before: Any, key: str, stays: Callable[[str], bool]) -> Any:
    if now == before:
        return now
    if isinstance(now, BaseModel) and type(now) is type(before):
        fields = _merged(dict(now), dict(before), key, stays)
        return now.model_copy(update={name: fields[name] for name, value in now if fields[name] != value})
    if isinstance(now, Mapping) and isinstance(before, Mapping):
        pairs = {name: (now.get(name, _ABSENT), before.get(name, _ABSENT)) for name in {**before, **now}}
        values = {name: _merged(*pair, f"{key}.{name}", stays) for name, pair in pairs.items()}
        return {name: value for name, value in values.items() if value is not _ABSENT}
    return now if stays(key) else before


def _values(config: Config) -> dict[str, Any]:
    return dict(leaves(config.to_dict()))


def _is_free(key: str) -> bool:
    return _is_within(key, _FREE) and key != "guards.rate_factor"


def _is_within(key: str, others: Iterable[str]) -> bool:
    return any(f"{key}.".startswith(f"{other}.") for other in others)
