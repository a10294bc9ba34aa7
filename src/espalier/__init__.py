"""Reinforcement learning for language-model agents, on forkable trees of rollouts.

The names in `__all__` are the public API. Each is imported on first use, so that importing is quick.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from espalier.base.errors import EspalierError, InputError, RunStopped
    from espalier.credit.filters import Filter
    from espalier.credit.rules import Credit
    from espalier.data import read_rows
    from espalier.envs.protocol import Env, EnvSettings, Observation, Outcome, Problem, Reply
    from espalier.evaluate.score import Score
    from espalier.learn.losses import Loss, LossInputs
    from espalier.run.comparing import compare
    from espalier.run.exploring import list_envs, play, sample_problems
    from espalier.run.exporting import export
    from espalier.run.machine import doctor
    from espalier.run.scaffold import init
    from espalier.run.scoring import eval
    from espalier.run.training import check, dry_run, train
    from espalier.trace.record import Decision, Episode, Tree
    from espalier.trace.store import read_trees

__all__ = [
    "Credit",
    "Decision",
    "Env",
    "EnvSettings",
    "Episode",
    "EspalierError",
    "Filter",
    "InputError",
    "Loss",
    "LossInputs",
    "Observation",
    "Outcome",
    "Problem",
    "Reply",
    "RunStopped",
    "Score",
    "Tree",
    "check",
    "compare",
    "doctor",
    "dry_run",
    "eval",
    "export",
    "init",
    "list_envs",
    "play",
    "read_rows",
    "read_trees",
    "sample_problems",
    "train",
]

_HOMES = {
    "base.errors": "EspalierError InputError RunStopped",
    "credit.filters": "Filter",
    "credit.rules": "Credit",
    "data": "read_rows",
    "envs.protocol": "Env EnvSettings Observation Outcome Problem Reply",
    "evaluate.score": "Score",
    "learn.losses": "Loss LossInputs",
    "run.comparing": "compare",
    "run.machine": "doctor",
    "run.scaffold": "init",
    "run.exploring": "list_envs play sample_problems",
    "run.exporting": "export",
    "run.scoring": "eval",
    "run.training": "check dry_run train",
    "trace.record": "Decision Episode Tree",
    "trace.store": "read_trees",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        for module, names in _HOMES.items():
            if name in names.split():
                return getattr(importlib.import_module(f"espalier.{module}"), name)
        raise AttributeError(f"espalier has no attribute {name!r}")

    def __dir__() -> list[str]:
        return __all__
