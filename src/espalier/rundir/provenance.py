"""The frozen config: every setting, the versions, and a hash of each input."""

import logging
import platform
from collections.abc import Mapping
from contextlib import closing
from importlib import metadata
from pathlib import Path
from typing import Any

import yaml

from espalier.base.errors import InputError
from espalier.base.files import checksum, write_text
from espalier.base.keys import identity
from espalier.config.model import Config, load_config
from espalier.evaluate.mixture import Mixture
from espalier.rollout.event_loop import EventLoop
from espalier.rundir.directory import RunDirectory
from espalier.rundir.fingerprints import source_checksums, weights_of
from espalier.rundir.held_out import ROWS, SPLIT_FILE, VALIDATION, inputs_of, open_problems
from espalier.rundir.resuming import refuse_changes

_log = logging.getLogger(__name__)

_OF_MODEL, _START = " of model.name", "the weights of run.start_from"
_TEACHER = "the weights of teacher.name"


def freeze(config: Config, problems: Mixture) -> dict[str, Any]:
    values, inputs = config.to_dict(), source_checksums(config)
    for name, part in problems.parts.items():
        inputs |= inputs_of(part, name)
    inputs |= _base_checksums(config)
    if config.run.start_from and Path(config.run.start_from).is_dir():
        inputs[_START] = weights_of(config.run.start_from)
    if (teacher := config.teacher).name and not teacher.is_self:
        inputs[_TEACHER] = weights_of(teacher.name, teacher.revision)
    versions = {name: metadata.version(name) for name in ("espalier-rl", "torch", "transformers", "peft")}
    made = {"versions": {"python": platform.python_version(), **versions}, "inputs": inputs}
    is_legacy = any(part.split.is_legacy for part in problems.parts.values())
    return values | {"provenance": made | ({} if is_legacy else {"split": SPLIT_FILE})}


def write_frozen(directory: RunDirectory, frozen: Mapping[str, Any]) -> None:
    placed = {**frozen, "provenance": {**frozen["provenance"], "directory": str(directory.path.resolve())}}
    write_text(directory.config_file, yaml.safe_dump(placed, sort_keys=False, allow_unicode=True))


def made_from(directory: RunDirectory, *, with_start: bool = True) -> dict[str, str]:
    """A hash each of a run's code, data and starting weights, wherever their files lay."""
    made = directory.frozen_config()["provenance"]
    kinds = {"code": [str(made["versions"].get("espalier-rl"))], "data": [], "weights": []}
    for name, hash in made.get("inputs", {}).items():
        is_weights = name in (_START, _TEACHER) or name.endswith(_OF_MODEL)
        kind = "weights" if is_weights else "data" if name.startswith((ROWS, VALIDATION)) else "code"
        if with_start or name != _START:
            kinds[kind].append(hash)
    return {kind: identity(sorted(hashes))[:8] for kind, hashes in kinds.items()}


def check_same_inputs(directory: RunDirectory, frozen: Mapping[str, Any]) -> None:
    before = directory.frozen_config()["provenance"]
    now = frozen["provenance"]
    refuse_changes(directory, _changed_inputs(directory, frozen))
    for name, version in before["versions"].items():
        if now["versions"].get(name) != version:
            _log.warning("The run began with %s %s, so it may not go on bit for bit.", name, version)


def check_same_sources(directory: RunDirectory, config: Config) -> None:
    """That a finished run may stand for this config: its code, data and starting weights are as they were."""
    for stage in directory.earlier_stages():
        check_same_sources(stage, load_config(stage.path))
    with closing(EventLoop()) as events:
        now = freeze(config, open_problems(config, events, directory))
    if changed := _changed_inputs(directory, now):
        raise InputError(
            f"{directory.path} is out of date: {'; '.join(changed)} since it ran. Undo that, move the run "
            "away to have it trained again, or choose another --out."
        )


def check_own_files(directory: RunDirectory, config: Config) -> None:
    """A run that has moved finds its files beside it. Those of another project may have the same names."""
    frozen = directory.frozen_config()
    stored = yaml.safe_load(directory.config_file.read_text(encoding="utf-8"))
    inputs, code = frozen["provenance"].get("inputs", {}), source_checksums(config, skip=config.overridden)
    for name, hash in inputs.items():
        if code.get(name, hash) == hash:
            continue
        if name not in stored["provenance"]["inputs"]:
            raise InputError(
                f"{directory.path} has moved, and {name} is not the file that it was trained with. Put that "
                "one there, or choose a file by giving its setting again, as in env.rewards=reward.py:name."
            )
        _log.info("%s has changed since the run, so this score does not compare with the run's own.", name)
    has_moved = stored["model"]["name"] != frozen["model"]["name"]
    if "model.name" not in config.overridden and (has_moved or config.model.lora):
        for name, hash in _base_checksums(config).items():
            if inputs.get(name, hash) != hash:
                raise InputError(
                    f"{config.model.name} no longer holds the weights that {directory.path} started from. "
                    "Put them back."
                )


def _base_checksums(config: Config) -> dict[str, str]:
    files = sorted(Path(config.model.name).glob("*.safetensors"))
    return {f"{file.name}{_OF_MODEL}": checksum(file) for file in files}


def _changed_inputs(directory: RunDirectory, frozen: Mapping[str, Any]) -> list[str]:
    """A start that has been deleted since is no change, as the run has its own checkpoints by then."""
    before, now = directory.frozen_config()["provenance"]["inputs"], frozen["provenance"]["inputs"]
    now = {_START: before.get(_START), **now}
    return [f"{name} changed" for name, hash in before.items() if now.get(name) != hash]
