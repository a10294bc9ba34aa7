"""Runs run.sh, and succeeds if the swebench package finds in its output that the instance is resolved.

The package's grader lies beside this file. All is read first, as the code under test could change it.
"""

import json
import re
import subprocess
import sys
import tempfile
import typing
from pathlib import Path
from types import SimpleNamespace

HERE = Path(__file__).parent
sys.path.insert(0, str(HERE))
sys.modules["unidiff"] = SimpleNamespace(PatchSet=None)  # the package imports it, and grades without it
typing.TypedDict = getattr(typing, "TypedDict", dict)  # Python 3.7 has none

from swebench.harness.constants import END_TEST_OUTPUT, START_TEST_OUTPUT, TEST_EXIT_CODE  # noqa: E402
from swebench.harness.grading import get_eval_report  # noqa: E402
from swebench.harness.log_parsers import PARSER_REGISTRY  # noqa: E402
from swebench.harness.log_parsers.python import MAP_REPO_TO_PARSER_PY  # noqa: E402


def any_runner(log, spec):
    """For a repository that the package does not know. Since Python 3.11, unittest repeats a test's name."""
    found = {}
    for runner in ("sympy", "django", "pytest", "pytest_v2"):
        found.update(PARSER_REGISTRY["parse_log_" + runner](log, spec))
    return {**{re.sub(r"^(\w+) (\(.*)\.\1\)$", r"\1 \2)", name): found[name] for name in found}, **found}


instance = json.loads((HERE / "instance.json").read_bytes())
spec = SimpleNamespace(**instance)
PARSER_REGISTRY.setdefault(spec.log_parser, MAP_REPO_TO_PARSER_PY.get(spec.repo, any_runner))
is_marked = START_TEST_OUTPUT.encode() in (HERE / "run.sh").read_bytes()

lines = []
with subprocess.Popen(
    ["bash", str(HERE / "run.sh")], stdout=subprocess.PIPE, stderr=subprocess.STDOUT
) as tests:
    for line in tests.stdout:
        sys.stdout.buffer.write(line)
        sys.stdout.buffer.flush()
        lines.append(line.decode(errors="replace"))
log = "".join(lines)
if not is_marked:
    log = f"{START_TEST_OUTPUT}\n{log}\n{END_TEST_OUTPUT}\n{TEST_EXIT_CODE}: {tests.returncode}\n"

with tempfile.NamedTemporaryFile("w", encoding="utf-8") as file:
    print(log, file=file, flush=True)
    (report,) = get_eval_report(spec, {**instance, "model_patch": ""}, file.name, True).values()
if "tests_status" not in report:
    sys.exit("The output shows no test's result, or it shows no failure although the tests' command failed.")
missing = [name for group in report["tests_status"].values() for name in group["failure"]]
sys.exit(0 if report["resolved"] else "Not passed: " + ", ".join(missing[:20]))
