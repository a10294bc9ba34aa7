"""Grades with a task's own grader, in the sandbox unless that one is known never to evaluate an answer."""

import functools
import pickle
from collections.abc import Mapping
from importlib import metadata
from typing import Any

from espalier.envs.grade import run_grader
from espalier.envs.reasoning import runner
from espalier.sandbox.bubblewrap import Limits

CHECKED_VERSION = "0.1.25"
EVALUATING = frozenset(
    (
        *("binary_matrix", "n_queens", "spiral_matrix", "string_insertion"),  # eval
        *("countdown", "intermediate_integration", "polynomial_multiplication", "puzzle24"),  # sympy
        "simple_integration",
    )
)
"""The tasks of that version whose graders run an answer as Python."""


def needs_sandbox(task: str, dataset: Any) -> bool:
    """Nothing is known of another version's graders, or of a task that another package has registered."""
    is_checked = _version() == CHECKED_VERSION and type(dataset).__module__.startswith("reasoning_gym.")
    return task in EVALUATING or not is_checked


def grade_in_sandbox(dataset: Any, entry: Mapping[str, Any], answer: str, limits: Limits) -> float:
    """An answer that makes the grader fail, hang or end earns 0."""
    names = type(dataset).__module__.split(".")
    job = {
        "packages": [".".join(names[:length]) for length in range(1, len(names))],
        "task": pickle.dumps((type(dataset), dataset.config, entry)),
        "answer": answer,
    }
    result = run_grader(runner.__file__, job, limits, runner.STARTED)
    try:
        return float(result.stdout.removeprefix(runner.STARTED))
    except ValueError:
        return 0.0


@functools.cache
def _version() -> str:
    return metadata.version("reasoning-gym")
