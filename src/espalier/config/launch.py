"""The preflight that `train`, `eval` and `select` share, and the way from a `.env` file into them."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from espalier.base.errors import InputError
from espalier.base.files import writing
from espalier.base.notebook import show_progress
from espalier.config.checks import check_can_learn
from espalier.config.envfile.keys import Command
from espalier.config.envfile.mapping import config_layer, default_folder
from espalier.config.envfile.model_facts import read_facts
from espalier.config.envfile.readiness import judge_readiness
from espalier.config.envfile.resolving import is_run_file, resolve
from espalier.config.envfile.rules import Finding, judge
from espalier.config.files import leaves
from espalier.config.layers import Overrides, Resolved, Source
from espalier.config.model import load_stages
from espalier.config.objects import with_names

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Preflight:
    """What `preflight` found. `str` of it is the report."""

    keys: dict[str, Any]
    """Of a run file: each key as it would launch."""
    findings: list[Finding]
    """Each has a `rule`, a `message`, and a `status` of OK, WARN, FATAL or SKIP."""
    plan: dict[str, Any] = field(default_factory=dict)
    """The config that would run, by dotted key."""

    def __str__(self) -> str:
        keys = [f"{name}={'' if value is None else value}" for name, value in self.keys.items()]
        return "\n".join([*keys, *map(str, self.findings)])

    def require(self) -> None:
        """Raise `InputError` if any finding is fatal."""
        if fatal := [finding.message for finding in self.findings if finding.status == "FATAL"]:
            raise InputError(f"Preflight failed. {' '.join(fatal)}")


def launch(source: Source, overrides: Overrides, command: Command | None) -> tuple[Source, Overrides]:
    """A run file is reported on, and becomes a config. Any other source stays as it is."""
    show_progress()
    source, overrides = with_names(source), with_names(overrides)  # once, as the layers are read many times
    if not is_run_file(source):
        return source, overrides
    report, source, overrides, _ = examine(source, overrides, command, structure_only=False)
    _log.info("%s", report)
    report.require()
    return source, overrides


def run_directory(source: Source, overrides: Overrides) -> Path | None:
    """The one that a run file names."""
    if not is_run_file(source):
        return None
    return default_folder(resolve(Path(str(source)).expanduser(), overrides, "train"), "checkpoints")


@contextmanager
def logging_for(directory: Path | None) -> Iterator[None]:
    """Copies the log of a run file's run to a file of the same name."""
    if directory is None:
        yield
        return
    path, logger = Path("logs", f"{directory.name}.log"), logging.getLogger("espalier")
    with writing(path.absolute(), "Start in another folder."):
        path.parent.mkdir(parents=True, exist_ok=True)
        logger.addHandler(handler := logging.FileHandler(path, encoding="utf-8"))
    try:
        yield
    finally:
        logger.removeHandler(handler)
        handler.close()


def examine(
    source: Source, overrides: Overrides, command: Command | None, structure_only: bool
) -> tuple[Preflight, Source, Overrides, Command | None]:
    """The report, and the config and the command that a run file stands for."""
    keys, findings, facts = {}, [], None
    if is_run_file(source):
        run = resolve(Path(str(source)).expanduser(), overrides, command)
        facts = None if structure_only or not run["MODEL_PATH"] else read_facts(run["MODEL_PATH"])
        keys, findings, command = dict(leaves(run.values)), judge(run, facts), run.command
        if any(finding.status == "FATAL" for finding in findings):
            return Preflight(keys, findings), source, overrides, command
        source, overrides = Resolved(config_layer(run, facts)), run.overrides
        if run["N_TASKS"]:  # `eval` takes a limit only from its overrides
            overrides = [f"eval.episodes={run['N_TASKS']}", *overrides]
    try:
        for config in load_stages(source, overrides).values():
            if command in (None, "train"):
                check_can_learn(config)
    except InputError as error:
        findings.append(Finding("config", "FATAL", str(error)))
        return Preflight(keys, findings), source, overrides, command
    findings += [
        Finding("config", "OK"),
        *(judge_readiness(config, command, facts) if facts and command else ()),
    ]
    return Preflight(keys, findings, dict(leaves(config.to_dict()))), source, overrides, command
