"""Converted rows of SWE-bench, whose verdicts are held against the swebench package's own."""

import ast
import json
import subprocess
import sys

import pytest
from swebench.harness.grading import get_eval_report
from swebench.harness.log_parsers.python import MAP_REPO_TO_PARSER_PY
from swebench.harness.utils import make_test_spec

import espalier
from espalier.envs.coding.converting import convert_row
from espalier.envs.coding.task import read_task

SCRIPT = """#!/bin/bash
set -uxo pipefail
cp code.txt installed.txt
: '>>>>> Start Test Output'
cat installed.txt
: '>>>>> End Test Output'
"""
ROW = {
    "instance_id": "a-1",
    "repo": "me/mine",
    "version": "1.0",
    "base_commit": "abc",
    "problem_statement": "Mend it.",
    "image": "a:1",
    "PASS_TO_PASS": "[]",
}
# For each parser: a test as SWE-bench lists it, output in which it passed, and output in which it did not.
PATH = "t.py::a[/x]", "PASSED t.py::a[/testbed/x]", "SKIPPED t.py::a[/testbed/x]"
DASH = "t.py::a[1 - 2]", "\x1b[32mPASSED\x1b[0m t.py::a[1 - 2]", "FAILED t.py::a[1 - 2] - assert 0"
CUT = "t.py::a[1", "PASSED t.py::a[1 - 2]", "ERROR t.py::a[1 - 2] - no fixture"
LOGS = {
    "parse_log_pytest": CUT,
    "parse_log_pytest_options": PATH,
    "parse_log_pytest_v2": DASH,
    "parse_log_matplotlib": ("t.py::a[1]", "PASSED t.py::a[MouseButton.LEFT]", "PASSED t.py::a[3]"),
    "parse_log_seaborn": ("t.py::a", "t.py::a PASSED  [ 50%]", "FAILED t.py::a - assert 0"),
    "parse_log_django": ("It adds.", "test_a (m.T)\nIt adds. ... printed\nok", "It adds. ... FAIL"),
    "parse_log_sympy": ("test_a", "test_a F\ntest_a ok", "test_a ok\ntest_a F"),
}


def ours(folder, task, log):
    (folder / "code.txt").write_text(f"{log}\n")
    command = [sys.executable, "-I", "-S", task / "tests/verdict.py"]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert (log in done.stdout, "Traceback" in done.stderr) == (True, False), done.stderr
    return done.returncode == 0


def theirs(folder, row):
    spec, log = make_test_spec(row), folder / "log.txt"
    with log.open("w") as output:
        subprocess.run(["bash", "-c", spec.eval_script], cwd=folder, stdout=output, stderr=output)
    return get_eval_report(spec, {**row, "model_patch": ""}, log, False)["a-1"]["resolved"]


def published(repo, names):
    columns = {"log_parser": MAP_REPO_TO_PARSER_PY[repo].__name__, "eval_type": "pass_and_fail"}
    return ROW | columns | {"repo": repo, "eval_script": SCRIPT, "FAIL_TO_PASS": json.dumps(names)}


@pytest.mark.parametrize("repo", {parser: repo for repo, parser in MAP_REPO_TO_PARSER_PY.items()}.values())
def test_verdicts_are_the_packages_in_each_format(tmp_path, repo):
    name, passed, failed = LOGS[MAP_REPO_TO_PARSER_PY[repo].__name__]
    task = convert_row(row := published(repo, [name]), tmp_path, tmp_path)
    for log in (passed, failed):
        assert ours(tmp_path, task, log) == theirs(tmp_path, row) == (log == passed)
    old = {"instance_id": "old", "repo": repo, "FAIL_TO_PASS": [name], "test_command": "cat code.txt"}
    assert ours(tmp_path, convert_row(ROW | old, tmp_path, tmp_path), passed)


@pytest.mark.parametrize("command", [None, "cat code.txt; false"])
def test_a_pass_that_is_only_printed_does_not_count(tmp_path, command):
    row = published("pallets/flask", ["t.py::a"]) | {"test_command": command}
    row["eval_script"] = SCRIPT.replace("cat installed.txt", "cat installed.txt; false")
    assert not ours(tmp_path, convert_row(row, tmp_path, tmp_path), "PASSED t.py::a")


def test_the_tests_of_another_repository_may_be_in_any_of_pythons_formats(tmp_path):
    passed = {
        DASH[0]: DASH[1],
        "t.py::b": "XFAIL t.py::b - known",
        "test_c (m.T)": "test_c (m.T.test_c) ... ok",
        "test_d (m.T.test_d)": "test_d (m.T.test_d) ... ok",
        "test_e": "test_e ok",
    }
    task = convert_row(ROW | {"FAIL_TO_PASS": [*passed], "test_command": "cat code.txt"}, tmp_path, tmp_path)
    log = "\n".join(passed.values())
    assert ours(tmp_path, task, log)
    assert not ours(tmp_path, task, log.replace("c) ... ok", "c) ... FAIL"))
    for file in task.glob("tests/**/*.py"):  # a sandbox may have no later Python
        ast.parse(file.read_text(), feature_version=(3, 7))


def test_the_agent_gets_the_python_of_a_published_image(tmp_path):
    row = published("pallets/flask", ["a"]) | {"eval_script": f"{SCRIPT}conda activate testbed"}
    environment = read_task(convert_row(row, tmp_path, tmp_path)).file.environment
    assert (environment.docker_image, "envs/testbed/bin:" in environment.env["PATH"]) == ("a:1", True)


@pytest.mark.parametrize(
    ("change", "said"),
    [({"log_parser": "parse_log_pytst"}, "Did you mean parse_log_pytest"), ({"eval_type": "x"}, "fail_only")],
)
def test_a_parser_that_the_package_lacks_is_named(tmp_path, change, said):
    with pytest.raises(espalier.InputError, match=said):
        convert_row(published("pallets/flask", ["a"]) | change, tmp_path, tmp_path)
    assert not list(tmp_path.iterdir())
