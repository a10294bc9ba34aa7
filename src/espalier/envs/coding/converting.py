"""From a row of repository, commit, instruction and tests to a task folder."""

import functools
import json
import logging
import re
import shlex
import shutil
import subprocess
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from espalier.base.errors import InputError
from espalier.base.keys import identity
from espalier.data import column_name
from espalier.envs.coding.layout import REWARD_BY_STATUS, write_task
from espalier.envs.coding.swe_bench import VERDICT, eval_script, grader_files

_log = logging.getLogger(__name__)

_COLUMNS = {
    "name": ("instance_id", "id", "name"),
    "repo": ("repo", "repository"),
    "commit": ("base_commit", "commit"),
    "instruction": ("problem_statement", "instruction"),
    "command": ("test_command", "tests"),
    "patch": ("patch", "solution"),
    "image": ("docker_image", "image"),
}
_PYTEST = "python -m pytest -rA -p no:cacheprovider"
_RUNNERS = {
    "django/django": "LC_ALL=C.UTF-8 PYTHONPATH=. python tests/runtests.py --verbosity 2 "
    "--settings=test_sqlite --parallel 1",
    "sympy/sympy": "python bin/test -C --verbose",
}
"""For rows from before SWE-bench gave each an eval_script. Since then its package has no test commands."""


def convert_row(given: Mapping[str, Any], source_folder: Path, out: Path) -> Path:
    """Returns the task's folder, and leaves alone one that is there. Local paths start at `source_folder`."""
    row = {column_name(name).lower(): value for name, value in given.items() if value not in (None, "")}
    row |= {name: row[found] for name, names in _COLUMNS.items() for found in names[::-1] if found in row}
    for name in ("repo", "commit", "instruction"):
        if name not in row:
            raise InputError(f"it has no {' or '.join(_COLUMNS[name])}. Add that column.")
    repo, commit = str(row["repo"]).strip(), str(row["commit"]).strip()
    if not re.fullmatch(r"\w[\w./-]*", commit) or re.search(r"^-|\n", repo):
        raise InputError(f"{repo!r} at {commit!r} is not a repository and a commit. Correct them.")
    name = str(row.get("name") or f"{Path(repo).stem}-{identity(given)[:8]}")
    folder = out / (re.sub(r"[^\w.-]+", "-", name).strip(".-")[:200] or identity(name))
    if folder.exists():
        return folder
    partial = folder.with_name(f".{folder.name}.partial")
    try:
        files = {"instruction.md": f"{str(row['instruction']).strip()}\n", **_tests(row, name, repo)}
        files |= _environment(row, name, _origin(repo, source_folder, partial), commit)
        if "patch" in row:
            files["solution/fix.patch"] = _as_patch(row["patch"])
            files["solution/solve.sh"] = "#!/bin/bash\ngit apply --ignore-whitespace /solution/fix.patch\n"
        write_task(partial, files)
        partial.rename(folder)
    finally:
        shutil.rmtree(partial, ignore_errors=True)
    return folder


def _origin(repo: str, source_folder: Path, task: Path) -> str | None:
    """An address to clone, or None once a local repository has been bundled into the task."""
    local = source_folder / Path(repo).expanduser()
    if not local.is_dir():
        if re.fullmatch(r"[\w-][\w.-]*/[\w.-]+", repo):
            return f"https://github.com/{repo}.git"
        if "://" not in repo:
            raise InputError(f"{repo} is no folder, address or owner/name. Check the path.")
        return repo
    (task / "environment").mkdir(parents=True, exist_ok=True)
    command = ["git", "-C", str(local), "bundle", "create", str(task.absolute() / "environment/repo.bundle")]
    try:
        subprocess.run([*command, "--all"], capture_output=True, text=True, check=True)
    except (OSError, subprocess.CalledProcessError) as error:
        raise InputError(f"git cannot read {local}: {str(getattr(error, 'stderr', error)).strip()}") from None
    return None


def _environment(row: Mapping[str, Any], name: str, origin: str | None, commit: str) -> dict[str, str]:
    settings = (
        'schema_version = "1.4"\n\n[verifier]\ntimeout_sec = 1800\n\n[environment]\nworkdir = "/testbed"\n'
    )
    image = row.get("image")
    if _gets_published_image(row):
        image = f"swebench/sweb.eval.x86_64.{name.lower().replace('__', '_1776_')}:latest"
    if _gets_published_image(row) or (image and "conda activate testbed" in str(row.get("eval_script"))):
        paths = "/opt/miniconda3/envs/testbed/bin:/opt/miniconda3/bin:/usr/local/bin:/usr/bin:/bin"
        settings += f'env = {{ PATH = "{paths}" }}\n'
    if image is not None:
        return {"task.toml": f"{settings}docker_image = {json.dumps(str(image))}\n"}
    source = "/tmp/repo.bundle" if origin is None else shlex.quote(origin)
    steps = [
        "FROM python:3.11",
        "WORKDIR /testbed",
        *[f"COPY repo.bundle {source}"] * (origin is None),
        f"RUN git clone -q {source} . && git checkout -q {commit}" + f" && rm {source}" * (origin is None),
        "RUN python3 -m venv /opt/venv",
        "ENV PATH=/opt/venv/bin:$PATH",
        "COPY install.sh /tmp/install.sh",
        "RUN bash -e /tmp/install.sh",
    ]
    install = str(row.get("install", "pip install -e . pytest")).replace("\r\n", "\n")
    return {
        "task.toml": f"{settings}build_timeout_sec = 1800\n",
        "environment/Dockerfile": "\n".join([*steps, ""]),
        "environment/install.sh": f"{install}\n",
    }


def _gets_published_image(row: Mapping[str, Any]) -> bool:
    return "environment_setup_commit" in row and not {"image", "install"} & row.keys()


def _tests(row: Mapping[str, Any], name: str, repo: str) -> dict[str, str]:
    lists = {column.upper(): _names(row, column) for column in ("fail_to_pass", "pass_to_pass")}
    wanted = [name for names in lists.values() for name in names]
    patch = _as_patch(row["test_patch"]) if "test_patch" in row else ""
    touched = list(dict.fromkeys(re.findall(r"(?m)^(?:--- a|\+\+\+ b)/([^\t\r\n]+)", patch)))
    if not wanted and not isinstance(row.get("command"), str):
        raise InputError("it has no tests. Add a shell command as test_command, or names as FAIL_TO_PASS.")
    defaults = {"version": "", "log_parser": "", "eval_type": "pass_and_fail"}
    instance = {"instance_id": name, "repo": repo, **lists}
    instance |= {column: str(row.get(column, default)).strip() for column, default in defaults.items()}
    files = grader_files(instance) if wanted else {}
    if is_published := "eval_script" in row and "command" not in row:
        files["tests/run.sh"] = eval_script(instance, _as_patch(row["eval_script"]))
    else:
        command = row.get("command") or _default_command(row, repo, wanted, touched)
        files["tests/run.sh"] = str(command).replace("\r\n", "\n") + "\n"
    script = "#!/bin/bash\nexport PIP_RETRIES=0  # there is no network to wait for\n"
    if patch:
        script += (
            "# The agent's own versions of the tests give way.\n"
            f"for file in {shlex.join(touched)}; do\n"
            '    git checkout -q HEAD -- "$file" 2> /dev/null || rm -rf "$file"\ndone\n'
        )
    if patch and not is_published:
        files["tests/tests.patch"] = patch
        script += "git apply --ignore-whitespace /tests/tests.patch || exit 1\n"
    script += VERDICT if wanted else "bash /tests/run.sh"
    return files | {"tests/test.sh": f"{script}\n{REWARD_BY_STATUS}"}


def _default_command(row: Mapping[str, Any], repo: str, wanted: list[str], touched: list[str]) -> str:
    files = [name.partition("::")[0] for name in wanted if "::" in name]
    files = files or [name for name in touched if name.endswith(".py")]
    if repo == "django/django":
        files = [name.removeprefix("tests/").removesuffix(".py").replace("/", ".") for name in files]
    command = f"{_RUNNERS.get(repo, _PYTEST)} {shlex.join(dict.fromkeys(files))}"
    if not _gets_published_image(row):
        return command
    _warn_of_old_rows()
    return f"python -m pip install -q --no-deps -e .\n{command}"  # some images hold a copy of the old code


@functools.cache
def _warn_of_old_rows() -> None:
    _log.warning(
        "These rows of SWE-bench have no eval_script, so their tests are run by a plain command and not by "
        "the benchmark's own. For scores to compare with others', convert the present rows of the same set, "
        "such as SWE-bench/SWE-bench_Verified."
    )


def _names(row: Mapping[str, Any], column: str) -> list[str]:
    names = row.get(column, [])
    if isinstance(names, str):
        try:
            names = json.loads(names) if names.lstrip().startswith("[") else names.strip().splitlines()
        except ValueError:
            names = None
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        raise InputError(f'its {column.upper()} is not a list of names. Write it as ["tests/a.py::test_b"].')
    return names


def _as_patch(text: object) -> str:
    """A spreadsheet trims the last line end, and may change the others."""
    patch = str(text)
    patch = patch.replace("\r\n", "\n") if patch.partition("\n")[0].endswith("\r") else patch
    return patch if patch.endswith("\n") else f"{patch}\n"
