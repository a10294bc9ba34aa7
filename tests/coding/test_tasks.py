"""Reading, converting, preparing and vetting tasks."""

import csv
import json
import os
import shutil
import subprocess

import pytest

import espalier
from espalier.envs.coding.dockerfile import read_dockerfile
from espalier.envs.coding.env import Coding
from espalier.envs.coding.index import read_tasks
from espalier.envs.coding.settings import CodingSettings
from espalier.envs.coding.task import read_task

from support.coding import ASK, make_task, peer, trial
from support.teams import needs_sandbox

BROKEN = {
    "is missing": {"instruction_md": None},
    "is empty": {"tests__test_sh": "\n"},
    "not valid TOML": {"task_toml": "[verifier"},
    "verifier.timeout_sec": {"task_toml": "[verifier]\ntimeout_sec = 'long'"},
    "several steps": {"task_toml": "[[steps]]\nname = 'a'"},
    "GPUs": {"task_toml": "[environment]\ngpus = 1"},
    "separate": {"task_toml": "[verifier]\nenvironment_mode = 'separate'"},
    "for its verifier": {"task_toml": "[verifier.environment]"},
}


def git(folder, *words):
    command = ["git", "-C", folder, "-c", "user.name=a", "-c", "user.email=", *words]
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


@pytest.mark.parametrize("said", BROKEN)
def test_a_broken_task_is_named_and_left_out(tmp_path, caplog, said):
    make_task(
        tmp_path / "tasks/good",
        task_toml='version = "1.0"\n[environment]\nmemory = "2G"\nallow_internet = true',
    )
    make_task(tmp_path / "tasks/bad", **BROKEN[said])
    (task,) = read_tasks(str(tmp_path / "tasks"))
    assert (task.name, task.file.environment.megabytes) == ("good", 2048)
    assert "task bad" in caplog.text
    assert said in caplog.text


def test_an_index_has_the_published_rows_and_may_move_with_its_tasks(tmp_path, command):
    task = make_task(tmp_path / "old/one")
    assert command("tasks", "index", task.parent, "--out", task.parent / "index.parquet", "--no-vet")[0] == 0
    (row,) = espalier.read_rows(str(task.parent / "index.parquet"))
    assert row.values["prompt"] == [{"role": "user", "content": str(task)}]
    assert row.values["extra_info"] == {
        "harbor_task_path": str(task),
        "instance_id": "one",
        "data_source": "harbor",
    }
    before = read_task(task).fingerprint
    task.parent.rename(tmp_path / "new")
    assert [task.fingerprint for task in read_tasks(str(tmp_path / "new/index.parquet"))] == [before]


@needs_sandbox
def test_vetting_names_each_bad_task_and_indexes_the_rest(tmp_path, command):
    tasks = tmp_path / "tasks"
    for name, files in {"good": {}, "free": {"test": "true"}, "hard": {"test": "false"}}.items():
        make_task(tasks / name, **files)
    make_task(tasks / "mute", tests__test_sh="true")
    status, out, _ = command("tasks", "index", tasks, "--out", tmp_path / "index.parquet")
    assert (status, out.splitlines()[-1]) == (1, "1 of 4 tasks are good.")
    assert [line[:29] for line in out.splitlines()[:3]] == [
        "free: Doing nothing scores 1,",
        "hard: The solution scores 0, ",
        "mute: The tests wrote no rewa",
    ]
    assert [task.name for task in read_tasks(str(tmp_path / "index.parquet"))] == ["good"]


@needs_sandbox
def test_every_starter_task_is_sound(command):
    assert command("tasks", "vet", "pack:starter")[:2] == (0, "102 of 102 tasks are good.\n")


DOWNLOAD = "python3 -c \"import socket; socket.getaddrinfo('packages.invalid', 443)\""


@needs_sandbox
@pytest.mark.parametrize(
    ("files", "said"),
    [
        ({"environment__Dockerfile": "FROM python:3.11\nRUN touch /opt/tool\n"}, "tasks prepare"),
        (
            {"task_toml": "[environment]\ndocker_image = 'a:1'", "environment__Dockerfile": None},
            "tasks prepare",
        ),
        ({"environment__Dockerfile": "FROM absent:1\n", "test": "absent --test"}, "tasks prepare"),
        ({"test": "uvx-absent pytest > /dev/null 2>&1"}, "get no network"),
        ({"test": f"echo pip install pytest; {DOWNLOAD}", "solution__solve_sh": None}, "get no network"),
    ],
)
def test_a_task_that_nobody_could_solve_here_is_named_and_left_out(tmp_path, caplog, files, said):
    make_task(tmp_path / "tasks/good", "echo pip install pytest; grep -q done answer.txt")
    make_task(tmp_path / "tasks/bad", **files)
    env = Coding(CodingSettings())
    assert [task.name for _, task in env.read(str(tmp_path / "tasks"))] == ["good"]
    assert ("Left out the task bad" in caplog.text, said in caplog.text) == (True, True)
    with pytest.raises(espalier.InputError, match=said):
        env.read(str(tmp_path / "tasks/bad"))


@needs_sandbox
def test_a_download_that_shows_only_in_a_trial_is_no_failed_attempt(tmp_path):
    last = trial(make_task(tmp_path / "task", DOWNLOAD))
    assert (last.ending, last.rewards, "get no network" in last.error) == ("env_setup_failed", None, True)


def test_harbor_loads_our_tasks(tmp_path, repository):
    python = peer("harbor") / "bin/python"
    espalier.write_starter_tasks(out=tmp_path / "tasks")
    (tmp_path / "rows.json").write_text(json.dumps([repository, repository | SWE_BENCH]))
    espalier.convert_tasks(tmp_path / "rows.json", out=tmp_path / "tasks", vet=False)
    load = "import sys; from harbor.models.task.task import Task as T; "
    load += "print(sum(T.is_valid_dir(f) and bool(T(f).instruction) for f in sys.argv[1:]))"
    folders = [path for path in (tmp_path / "tasks").iterdir() if path.is_dir()]
    assert subprocess.check_output([python, "-c", load, *folders], text=True) == "104\n"


SWE_BENCH = {
    "instance_id": "django__django-1",
    "repo": "django/django",
    "environment_setup_commit": "abc",
    "install": "",
    "test_command": "",
    "test_patch": "--- a/tests/forms/test_a.py\n+++ b/tests/forms/test_a.py\n",
    "FAIL_TO_PASS": '["test_a (forms.test_a.A)"]',
}


@pytest.fixture
def repository(tmp_path):
    """A row about a local repository, whose history goes on to the fix."""
    (folder := tmp_path / "repo").mkdir()
    git(folder, "init", "-q")
    for code, test in [("1 - 1", "pass"), ("1 + 1", "assert two == 2")]:
        (folder / "code_.py").write_text(f"two = {code}\n")
        (folder / "test_code.py").write_text(
            "import unittest\nfrom code_ import two\n"
            f"class T(unittest.TestCase):\n  def test_two(self): {test}\n"
        )
        git(folder, "add", ".")
        git(folder, "commit", "-qm", code)
    return {
        "instance_id": "two",
        "repo": "repo",
        "base_commit": git(folder, "rev-parse", "HEAD~").strip(),
        "problem_statement": "Two is wrong.",
        "patch": git(folder, "diff", "HEAD~", "code_.py"),
        "test_patch": git(folder, "diff", "HEAD~", "test_code.py"),
        "FAIL_TO_PASS": '["test_two (test_code.T)"]',
        "test_command": "python -m unittest -v",
        "install": "echo kept > /opt/installed",
    }


def needs_system_venv():
    if subprocess.run(["/usr/bin/python3", "-c", "import ensurepip"], capture_output=True).returncode:
        pytest.skip("the system's Python has no venv")


@needs_sandbox
def test_rows_become_prepared_and_vetted_tasks(tmp_path, repository, command):
    needs_system_venv()
    rows = [
        repository,
        repository | {"instance_id": "lost", "base_commit": "f" * 40},
        repository | {"repo": ""},
    ]
    with (tmp_path / "rows.csv").open("w", newline="") as file:
        (writer := csv.DictWriter(file, repository)).writeheader()
        writer.writerows(rows)
    status, out, _ = command("tasks", "convert", tmp_path / "rows.csv", "--out", tmp_path / "tasks")
    assert (status, "1 of 3 tasks" in out, "no repo" in out, "lost: It could not be prepared" in out) == (
        1,
        *[True] * 3,
    ), out
    last = trial(
        tmp_path / "tasks/index.parquet",
        f"{ASK}cat /opt/installed; git log --all --oneline | wc -l; > test_code.py",
    )
    assert (last.notes["agent_output"], last.rewards) == ("Hello\nkept\n1\n", {"reward": 0})
    assert "AssertionError" in last.notes["tests_output"]


def test_an_old_row_of_swe_bench_gets_its_image_a_reinstall_and_its_runner(tmp_path, repository):
    (tmp_path / "rows.jsonl").write_text(json.dumps(repository | SWE_BENCH))
    espalier.convert_tasks(tmp_path / "rows.jsonl", out=tmp_path / "tasks", vet=False)
    task = read_task(tmp_path / "tasks/django__django-1")
    assert task.file.environment.docker_image == "swebench/sweb.eval.x86_64.django_1776_django-1:latest"
    reinstall, tests = (task.folder / "tests/run.sh").read_text().splitlines()
    assert (reinstall.endswith("-e ."), tests.endswith("--parallel 1 forms.test_a")) == (True, True)


@needs_sandbox
def test_a_real_repository_with_dependencies_scores_1_with_its_fix_and_0_without(tmp_path):
    """Jinja 3.1.4 closed a hole in `xmlattr`. Preparing installs MarkupSafe and pytest."""
    releases, repo = peer("jinja"), tmp_path / "jinja"
    for version in ("3.1.3", "3.1.4"):
        (source,) = releases.glob(f"?inja2-{version}")
        for part in ("src/jinja2", "tests"):
            shutil.copytree(source / part, repo / part, dirs_exist_ok=True, copy_function=shutil.copy)
        for words in (["init"], ["add", "."], ["commit", "-m", version]):
            git(repo, *words)
    row = {
        "repo": str(repo),
        "commit": git(repo, "rev-parse", "HEAD~").strip(),
        "instruction": "xmlattr must refuse keys with a slash, a greater-than sign or an equals sign.",
        "patch": git(repo, "diff", "HEAD~", "src/jinja2/filters.py"),
        "test_patch": git(repo, "diff", "HEAD~", "tests/test_filters.py"),
        "FAIL_TO_PASS": [f"tests/test_filters.py::TestFilter::test_xmlattr_key_invalid[{c}]" for c in "/>="],
        "PASS_TO_PASS": ["tests/test_filters.py::TestFilter::test_xmlattr"],
        "install": "pip install markupsafe pytest\n"
        "echo /testbed/src > $(echo /opt/venv/lib/*/site-packages)/src.pth",
    }
    (tmp_path / "rows.json").write_text(json.dumps([row]))
    assert [
        row["fault"] for row in espalier.convert_tasks(tmp_path / "rows.json", out=tmp_path / "tasks")
    ] == [None]


@needs_sandbox
@pytest.mark.parametrize("route", ["rootfs", "docker"])
def test_bubblewrap_runs_an_unpacked_image(tmp_path, command, route):
    dockerfile = (
        "FROM python:3.11-slim\nENV SET=yes\nRUN mkdir /app && echo built > /app/file\nWORKDIR /app\n"
    )
    task = make_task(tmp_path / "task", environment__Dockerfile=dockerfile)
    if route == "docker" and "ESPALIER_TEST_DOCKER" not in os.environ:
        pytest.skip("ESPALIER_TEST_DOCKER is not set")
    engine = f"env.sandbox.docker_host={os.environ.get('ESPALIER_TEST_DOCKER')}"
    words = ["--docker", engine] if route == "docker" else ["--rootfs", peer("rootfs.tar")]
    assert command("tasks", "prepare", task, *words)[:2] == (0, "1 of 1 tasks are good.\n")
    last = trial(task, f"{ASK}echo done > answer.txt; ls /etc/debian_version; cat file; echo $SET")
    assert (last.rewards, "\n/etc/debian_version\n" in last.notes["agent_output"]) == ({"reward": 1}, True)
    assert last.notes["agent_output"].endswith("built\nyes\n") == (route == "docker")


def test_a_dockerfile_is_built_or_followed(tmp_path, sandbox):
    dockerfile = (
        """FROM python:3.11-slim
    ARG PLACE=/srv
    ENV A="x y" \\
        B=${PLACE}/b
    WORKDIR /srv/work
    COPY data/ ./in/
    COPY data/a.txt b.txt
    """
        + "RUN echo ran > ran.txt" * bool(sandbox)
    )
    task = make_task(tmp_path / "task", environment__Dockerfile=dockerfile, environment__data__a_txt="a")
    said = trial(task, f'{ASK}echo "$PWD $A $B"; find . -type f | sort', sandbox=sandbox).notes[
        "agent_output"
    ]
    assert said == "Hello\n/srv/work x y /srv/b\n./b.txt\n./in/a.txt\n" + "./ran.txt\n" * bool(sandbox)


def test_a_last_step_that_ends_in_a_backslash_is_kept(tmp_path):
    whole, cut = (
        read_dockerfile(f"FROM a\nWORKDIR /app{end}", tmp_path / "Dockerfile") for end in ("\n", " \\")
    )
    assert cut.workdir == whole.workdir == "/app"
