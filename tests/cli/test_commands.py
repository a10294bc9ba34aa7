import io
import json
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
import yaml

import espalier

from support.models import tiny_model
from support.runs import tiny_config


@pytest.fixture
def config(tmp_path):
    path = tmp_path / "config.yaml"
    path.write_text(yaml.safe_dump(tiny_config(eval__episodes=16)))
    return path


def test_help_and_the_light_commands_load_no_torch():
    code = "from espalier.cli import main; import sys; main(['--help']); main(['env', 'sample', 'sokoban'])"
    done = subprocess.run(
        [sys.executable, "-c", f"{code}; sys.exit('torch' in sys.modules)"], capture_output=True
    )
    assert (done.returncode, b"train" in done.stdout, b'"observation"' in done.stdout) == (0, True, True)


def test_every_public_name_can_be_imported():
    assert all(getattr(espalier, name).__doc__ for name in espalier.__all__)


def test_train_eval_and_export(command, config, tmp_path):
    status, results, log = command("train", config, "run.steps=3", "--out", tmp_path / "run")
    assert (status, "Step 3/3" in log, "left" in log, "Step" in results) == (0, True, True, False)
    assert all(word in results for word in ("random", "before", "after", "checkpoints/step-3"))
    status, results, _ = command("eval", tmp_path / "run", "--json", "--held-out-seed", 9)
    score = json.loads(results)
    assert (status, score["n"], score["tier"]) == (0, 512, "held-out")
    assert score["low"] < score["score"] < score["high"]
    assert command("export", tmp_path / "run", "--out", tmp_path / "model")[0] == 0
    assert not (tmp_path / "model/optimizer.state").exists()
    assert str(tmp_path.parents[1]) not in (tmp_path / "model/README.md").read_text()
    assert command("export", tmp_path / "run", "--out", tmp_path / "model")[0] == 2


def test_the_random_baseline_solves_the_published_share(command):
    status, results, _ = command("eval", "sokoban", "eval.episodes=1024", "--baseline", "random", "--json")
    score = json.loads(results)
    assert (status, len(score["banks"])) == (0, 4)
    assert score["score"] == pytest.approx(0.17, abs=0.035)


def test_check_and_a_dry_run_write_nothing(command, config, tmp_path):
    assert command("check", config)[:2] == (0, "Ready to train.\n")
    status, results, _ = command("train", config, "--out", tmp_path / "run", "--dry-run")
    assert (status, "memory peaks" in results, (tmp_path / "run").exists()) == (0, True, False)
    assert command("check", config, "env.fault=raise", "env.always=true")[0] == 2
    longest = espalier.dry_run(config, ["env.free_text=true", "rollout.history=full", "rollout.context=700"])
    assert longest["longest_tokens"] == 700


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["optim.lrr=1"], "Did you mean optim.lr?"),
        (["model.name=./nowhere"], "there is no such folder"),
        (["model.name=not a model"], "model.name=not a model could not be loaded"),
        (["rollout.group_size=1"], "cannot learn"),
        (["rollout.context=99999"], "past the 4096 tokens"),
        (["eval.fraction=0.5"], "needs env.data"),
        (["env.data=missing.jsonl"], "missing.jsonl"),
        (["env.data=rows.csv"], "rows.csv, line 2: Walk.reset raised KeyError: 'name'"),
        (["env=prompts", "env.data=rows.csv", "env.rewards=exact_match", "env.template={query}"], "query"),
        (["env=prompts", "env.data=broken.jsonl", "env.rewards=exact_match"], "broken.jsonl, line 2"),
        (
            ["env=prompts", "env.data=rows.csv", "env.rewards=exact_match"],
            "rows.csv, line 3: its prompt of 5019 tokens",
        ),
        (["env=sokoban", "env.data=level.xsb"], "level.xsb"),
        (["optim.learning_rate=1"], "Did you mean optim.lr?"),
        (
            ["env=prompts", "env.data=rows.csv", "env.rewards=[{name: a, wieght: 2}]"],
            "key env.rewards.wieght",
        ),
        (["env=support.envs:NoArguments"], "takes (self, settings)"),
        (["--colour"], "--colour"),
    ],
)
def test_bad_input_exits_2_with_one_message_and_leaves_nothing(
    command, config, tmp_path, monkeypatch, settings, message
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "rows.csv").write_text(f"prompt,answer\nshort,1\n{'x' * 5000},2\n")
    (tmp_path / "broken.jsonl").write_text('{"prompt": "a", "answer": 1}\n{"prompt": \n')
    (tmp_path / "level.xsb").write_text("#####\n# $.#\n#####\n")
    status, results, errors = command("train", config, *settings, "--out", "run")
    assert (status, results, len(re.findall("(?m)^Error: ", errors)), (tmp_path / "run").exists()) == (
        2,
        "",
        1,
        False,
    )
    assert message in errors


def test_a_folder_with_other_things_in_it_is_left_alone(command, config, tmp_path):
    assert command("train", config, "--out", tmp_path / "run")[0] == 0
    before = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    for out, message in {
        tmp_path / "run": "holds another run",
        tmp_path: "not empty",
        config: "not empty",
    }.items():
        status, _, errors = command("train", config, "--out", out)
        assert (status, message in errors) == (2, True)
    assert {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()} == before


def test_a_run_that_a_guard_stops_exits_1_and_may_be_started_again_if_every_episode_failed(
    command, config, tmp_path
):
    assert (
        command(
            "train", config, "env.fault=raise", "env.always=true", "run.steps=3", "--out", tmp_path / "run"
        )[0]
        == 1
    )
    assert command("train", config, "--out", tmp_path / "run")[0] == 0


def test_data_show(command, tmp_path):
    (tmp_path / "rows.csv").write_bytes("Frage;Antwort\r\nGröße?;drei\r\n".encode("utf-16"))
    assert command("data", "show", tmp_path / "rows.csv")[:2] == (
        0,
        '{"frage": "Größe?", "antwort": "drei"}\n',
    )


def test_env_list_and_sample(command):
    assert [line.split()[0] for line in command("env", "list")[1].splitlines()] == [
        "agent",
        "belongings",
        "code",
        "coding",
        "conversations",
        "cricket",
        "gym",
        "math",
        "mcp",
        "mix",
        "openenv",
        "prompts",
        "reasoning-gym",
        "sokoban",
        "tally",
        "textarena",
    ]
    three = command("env", "sample", "sokoban", "env.view=grid", "--count", 3, "--seed", 5)[1].splitlines()
    assert command("env", "sample", "sokoban", "env.view=grid", "--seed", 7)[1].splitlines() == three[2:]
    assert len({json.loads(line)["id"] for line in three}) == 3
    assert command("env", "sample", "sokoban", "view=grid")[0] == command("env", "sample", "sokobn")[0] == 2


def test_env_play(command, tmp_path, monkeypatch):
    (tmp_path / "level.xsb").write_text("######\n#@ $.#\n######\n")
    monkeypatch.setattr(sys, "stdin", io.StringIO("sideways\nRight\nright\n"))
    status, results, _ = command("env", "play", "sokoban-cpu", f"env.data={tmp_path}/level.xsb")
    assert (status, "not one of the choices" in results, results.endswith("Solved.\n")) == (0, True, True)


def test_doctor(command):
    report = json.loads(command("doctor", "--json")[1])
    assert report["versions"]["torch"] in command("doctor")[1]
    assert report["extras"]["gym"]["version"]
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    assert report["extras"].keys() == project["optional-dependencies"].keys() - {"dev"}


def test_compare_pairs_problems_and_counts_runs(command, config, tmp_path):
    runs = {
        f"{rate}-{seed}": [f"optim.lr={rate}", f"run.seed={seed}"] for rate in (1e-9, 3e-3) for seed in (0, 1)
    }
    runs |= {"unscored": ["eval.episodes=0"], "elsewhere": ["eval.seed=5"]}
    for name, settings in runs.items():
        espalier.train(config, ["run.steps=8", *settings], out=tmp_path / name)
    folders = [tmp_path / name for name in runs]
    still, learning, unscored, elsewhere = json.loads(command("compare", *folders, "--json")[1])
    assert (still["run_count"], learning["run_count"], learning["settings"]["optim.lr"]) == (2, 2, 3e-3)
    difference = learning["difference"]
    assert (difference["problems"], difference["mean"]) == (
        16,
        pytest.approx(learning["score"] - still["score"]),
    )
    assert 0 < difference["over_problems"][0] < difference["mean"]
    assert (unscored["score"], elsewhere["difference"]["mean"]) == (None, None)
    assert "different problems" in command("compare", *folders)[1]


@pytest.mark.parametrize("kind", ["prompts", "env"])
def test_init_writes_a_project_for_the_named_hardware_and_overwrites_nothing(command, tmp_path, kind):
    status, results, _ = command("init", kind, "--out", tmp_path, "--hardware", "gpu-80gb")
    assert (status, "GB" in results) == (0, True)
    assert yaml.safe_load((tmp_path / "config.yaml").read_text())["model"]["lora"]["rank"] == 16
    assert command("check", tmp_path / "config.yaml", f"model.name={tiny_model()}")[0] == 0
    assert command("init", kind, "--out", tmp_path)[0] == 2
