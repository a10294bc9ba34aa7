import json
from pathlib import Path

import pytest
import yaml

import espalier
from espalier import InputError

from support.models import tiny_model
from support.teams import PAIR, team_config


@pytest.fixture
def config():
    return team_config(eval__episodes=12, rollout__max_tokens=2)


def buckets(cell):
    return [json.loads(line) for line in Path(cell["file"]).read_text().splitlines()]


def test_the_noise_of_a_tiny_model_follows_the_law(config, tmp_path):
    changes = {"measure.alternatives": 4, "measure.continuations": [2, 4], "eval.episodes": 100}
    cells = espalier.measure("noise", config, changes, out=tmp_path)
    (arm, *_), prefix = (buckets(cells[1])[0][name] for name in ("alternatives", "prefix"))
    assert (len(arm["returns"]), len(arm["again"][0]), len(arm["outputs"]), prefix[0]["content"]) == (
        4,
        4,
        4,
        "A",
    )
    result = espalier.analyse(tmp_path)["noise"]
    assert [(row["n"], row["c"], row["in_band"]) for row in result["rows"]] == [(4, 2, True), (4, 4, True)]
    assert Path(result["figure"]).read_bytes().startswith(b"\x89PNG")


def test_finished_cells_are_skipped_and_other_settings_refused(config, tmp_path):
    espalier.measure("reliability", config, ["measure.alternatives=3"], out=tmp_path)
    cells = espalier.measure("reliability", config, ["measure.alternatives=[2,3]"], out=tmp_path)
    assert [cell["status"] for cell in cells] == ["finished", "skipped"]
    with pytest.raises(InputError, match="was measured with other settings"):
        espalier.measure("reliability", config, ["rollout.temperature=0.5"], out=tmp_path)


def test_a_failing_cell_does_not_end_the_others(config, tmp_path, command):
    (file := tmp_path / "config.yaml").write_text(yaml.safe_dump(config))
    settings = [
        f"measure.models=[{tmp_path}, {tiny_model()}]",
        "measure.teams=[a2]",
        "measure.alternatives=3",
    ]
    status, output, error = command(
        "measure", "reliability", file, *settings, "measure.problems=4", "--out", tmp_path
    )
    assert (status, "holds no config.json" in error, "Reliability, a2" in output) == (1, True, True)
    (row,) = json.loads(command("measure", "analyse", tmp_path, "--json")[1])["reliability"]
    assert row["buckets"] + row["excluded"] == 4


def test_ablation_puts_each_null_message_in_a_later_roles_place(config, tmp_path):
    roles = {**PAIR, "third": {"depends_on": ["second"]}}
    changes = {"measure.role": "second", "measure.null_messages": ["", "Pass."], "measure.problems": 3}
    (cell,) = espalier.measure("ablation", config | {"team.roles": roles}, changes, out=tmp_path)
    for bucket in buckets(cell):
        assert (bucket["prefix"][0]["content"], len(bucket["alternatives"])) == ("B", 4)
        assert [(null["text"], len(null["returns"])) for null in bucket["nulls"]] == [("", 4), ("Pass.", 4)]
    assert [row["null_message"] for row in espalier.analyse(tmp_path)["ablation"]["rows"]] == ["", "Pass."]


def test_the_credit_of_a_runs_critic_is_measured_too(config, tmp_path):
    espalier.train(config | {"credit.name": "mappo"}, out=tmp_path / "run")
    (cell,) = espalier.measure("credit", tmp_path / "run", ["measure.reference=5"], out=tmp_path)
    assert [len(fresh) for fresh in buckets(cell)[0]["alternatives"][0]["again"]] == [5, 5]
    rows = espalier.analyse(tmp_path)["credit"]["rows"]
    assert [row["method"] for row in rows] == ["c3", "magrpo", "critic", "second reference"]
    assert all(row["variance"]["mean"] > 0 for row in rows)


def test_a_measured_rule_is_not_taken_for_another_or_for_its_edited_self(config, tmp_path):
    (file := tmp_path / "rule.py").write_text("from espalier.credit.rules import Grpo as Mine\n")
    settings = ["measure.problems=2", "measure.reference=2", f"credit.name={file}:Mine"]
    for status in ("finished", "skipped"):
        assert espalier.measure("credit", config, settings, out=tmp_path)[0]["status"] == status
    with pytest.raises(InputError, match="was measured with other settings"):
        espalier.measure("credit", config, [*settings, "credit.scale=false"], out=tmp_path)
    file.write_text("from espalier.credit.rules import Grpo\nclass Mine(Grpo): ...\n")
    with pytest.raises(InputError, match="was measured with other settings"):
        espalier.measure("credit", config, settings, out=tmp_path)


def test_screening_keeps_problems_with_mixed_rewards(config, tmp_path):
    (cell,) = espalier.measure("ablation", config, ["measure.screen=2"], out=tmp_path)
    assert 0 < len(buckets(cell)) < 12


def test_the_start_probe_flags_a_hopeless_task(config, tmp_path):
    espalier.measure("start", config | {"env.name": "math"}, out=tmp_path)
    rows = espalier.analyse(tmp_path)["start"]["rows"]
    assert [(row["samples"], row["in_band"], row["truncated"] > 0.9) for row in rows] == [
        (1, False, True),
        (4, False, True),
    ]


@pytest.mark.parametrize(
    ("arguments", "last"),
    [
        (["reliability", "teams-reliability"], "60 cells"),
        (["noise", "teams-measure"], "9 cells"),
        (["start", "teams-measure"], "1 cell"),
    ],
)
def test_a_dry_run_lists_the_published_cells(command, arguments, last):
    *commands, count = command("measure", *arguments, "--dry-run")[1].splitlines()
    assert (count, len(set(commands))) == (last, int(last.split()[0]))
    assert command(*commands[-1].split()[1:], "--dry-run")[1].endswith("\n1 cell\n")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["nois", "teams-cpu"], "Did you mean noise?"),
        (["noise", "gsm8k-cpu"], "needs a team"),
        (["noise", "teams-cpu", "measure.role=actor"], "a role that another follows"),
        (["analyse", "absent"], "holds no measurements"),
    ],
)
def test_a_bad_measurement_exits_2(command, arguments, message):
    status, _, error = command("measure", *arguments)
    assert (status, message in error) == (2, True)
