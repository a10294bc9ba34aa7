"""The flags with which train, eval and select stop after judging their settings."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from cyclopts import Parameter

import espalier


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class Preflight:
    """Whether a command stops after checking its settings.

    Args:
        preflight_only: Check the settings and the files that they name, and then stop.
        structure_only: Check the settings without reading the files that they name, and then stop.
    """

    preflight_only: bool = False
    structure_only: bool = False

    def stops(self, source: str, settings: Sequence[str], command: Any, dry_run: bool = False) -> bool:
        """Prints its report if it was asked for, with the plan of a `dry_run`."""
        if not (self.preflight_only or self.structure_only or dry_run):
            return False
        report = espalier.preflight(source, settings, command=command, structure_only=self.structure_only)
        print(report)
        report.require()
        for key, value in report.plan.items() if dry_run else ():
            print(f"{key}={json.dumps(value)}")
        return True


NO_PREFLIGHT = Preflight()
