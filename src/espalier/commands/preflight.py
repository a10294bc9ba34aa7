"""`preflight`: what would stop a run, found without a model, a sandbox or a cluster."""

from dataclasses import replace
from functools import partial

from espalier.config.envfile.keys import Command
from espalier.config.envfile.readiness import tried
from espalier.config.envfile.resolving import is_run_file
from espalier.config.launch import Preflight, examine
from espalier.config.layers import Overrides, Source
from espalier.config.model import load_config
from espalier.workers.topology import check_fits_here


def preflight(
    source: Source, overrides: Overrides = (), *, command: Command | None = None, structure_only: bool = False
) -> Preflight:
    """Judge a config or a `.env` file without a model, a sandbox or a cluster. It writes nothing.

    `command` is train, eval or select. With `structure_only`, neither the files that it names nor this
    machine are looked at.
    """
    report, layers, rest, command = examine(source, overrides, command, structure_only)
    if structure_only or not (report.plan and is_run_file(source)):
        return report
    fits = partial(check_fits_here, load_config(layers, rest), trains=command == "train")
    return replace(report, findings=[*report.findings, tried("devices", fits)])
