"""What a converted task takes from the swebench package: its test script, and the code that grades it.

A task gets a copy of that code and runs it in its sandbox, under the limits of its tests. So the output
of an agent's code is never parsed on the trainer's machine, and Harbor grades the task as we do.
"""

import functools
import json
import os
from collections.abc import Mapping
from importlib import metadata
from pathlib import Path
from types import ModuleType
from typing import Any
from unittest.mock import patch

from espalier.base.errors import InputError, import_extra, suggest
from espalier.envs.coding.harness import SCRIPTS

VERDICT = '"$(PATH=/opt/miniconda3/bin:$PATH command -v python3)" -I -S -B -X utf8 /tests/verdict.py'
"""The command that runs and grades the tests. In SWE-bench's images, the tests' own Python may be too old."""

_GRADER = (
    "types.py",
    "utils.py",
    "harness/grading.py",
    "harness/infra_failure.py",
    "harness/constants/*.py",
    "harness/log_parsers/*.py",
)


def grader_files(instance: Mapping[str, Any]) -> dict[str, str]:
    """The files that `VERDICT` needs, apart from tests/run.sh."""
    own = {
        "tests/instance.json": json.dumps(instance, indent=1),
        "tests/verdict.py": (SCRIPTS / "verdict.py").read_text(encoding="utf-8"),
    }
    files = own | _grader()
    if (parser := instance["log_parser"]) and parser not in (known := _harness().log_parsers.PARSER_REGISTRY):
        raise InputError(f"the swebench package has no log_parser {parser}. {suggest(parser, known)}")
    if instance["eval_type"] not in (kinds := ("pass_and_fail", "fail_only")):
        raise InputError(f"its eval_type is not known. {suggest(instance['eval_type'], kinds)}")
    return files


def eval_script(instance: Mapping[str, Any], published: str) -> str:
    """As the package runs a row's script, which reinstalls the repository and then tests it."""
    spec = _harness().utils.make_test_spec({**instance, "image": "", "eval_script": published})
    return str(spec.eval_script)


@functools.cache
def _package() -> Path:
    package = import_extra("swebench", "swebench")
    if not package.__version__.startswith("5."):
        raise InputError(
            f"swebench {package.__version__} is installed, and version 5 is needed. "
            "Run `pip install '.[swebench]'` in a clone of Espalier."
        )
    return Path(package.__path__[0])


@functools.cache
def _harness() -> ModuleType:
    _package()
    with patch.dict(os.environ):  # importing it loads any .env file that lies above it
        return import_extra("swebench.harness", "swebench")


@functools.cache
def _grader() -> dict[str, str]:
    """With annotations left unevaluated, it runs on the oldest Python that a sandbox may have."""
    root, lazy = _package(), "from __future__ import annotations\n"
    files = {"tests/swebench/LICENSE": metadata.distribution("swebench").read_text("licenses/LICENSE") or ""}
    for path in (path for pattern in _GRADER for path in root.glob(pattern)):
        code = path.read_text(encoding="utf-8")
        files[f"tests/swebench/{path.relative_to(root)}"] = code if lazy in code else lazy + code
    return files
