import json

import pytest
import yaml
from scipy import stats

import espalier
from espalier.online.notifications import bench

from support.models import tiny_model
from support.online import tiny_encoder

OWN_RULE = """
import espalier

class Lean(espalier.OnlineRule):
    name = "lean"
    toward: int = 0
    epsilon: float = 0

    def action_probs(self, observation):
        return [float(action == self.toward) for action in range(3)]
"""


@pytest.fixture
def short(monkeypatch):
    whole = bench.make_stream
    monkeypatch.setattr(bench, "make_stream", lambda seed: whole(seed)[::8])


def test_baselines_need_no_model_and_are_paired(command, tmp_path):
    flags = ["--methods", "always-archive,random", "--seeds", 3, "--first-seed", 4, "--out", tmp_path]
    status, output, _ = command("online", "bench", "model.name=./none", *flags, "--json")
    results = json.loads(output)
    assert (status, list(results)) == (0, ["always-archive", "random"])
    archive, random = ([one["regret"] for one in results[name]["streams"]] for name in results)
    assert archive == pytest.approx([sum(e.regret(2) for e in bench.make_stream(seed)) for seed in (4, 5, 6)])
    paired = stats.ttest_rel(random, archive).confidence_interval()
    assert results["random"]["paired"]["regret"]["interval"] == pytest.approx(tuple(paired))
    assert (results["always-archive"]["censored"], results["always-archive"]["pending"]) == (224, 16)
    assert command("online", "bench", "model.name=./none", *flags)[1] == (tmp_path / "tables.md").read_text()
    assert (tmp_path / "curves.png").stat().st_size > 10_000


@pytest.mark.usefixtures("short")
def test_the_published_preset_runs_every_method_on_a_tiny_lfm2(tmp_path):
    small = [f"model.name={tiny_model('hybrid')}", "online-sdft.batch_size=2", "rft.warmup=1"]
    small += ["online-sdft.epsilon=0.9", "online-sdft.probe_weight=1", "online-sdft.probe_below=1"]
    small += [f"cases.encoder={tiny_encoder()}", "cases.temperature=100"]
    methods = ["rules", "ablations"]
    results = espalier.bench_online(small, preset="notifications", methods=methods, seeds=1, out=tmp_path)
    idle = {name for name, result in results.items() if not result["updates"]}
    assert idle == {"base", "icl", "rag", "sdft-no-exploration", "sdft-neither"}  # this model archives all
    for name in results.keys() - {"cases"}:
        (run,) = tmp_path.glob(f"{name}-??????/seed-0")
        config = yaml.safe_load((run / "config.yaml").read_text())
        modules = ["k_proj", "out_proj", "q_proj", "v_proj"]
        assert config["provenance"]["adapter"] == {
            "modules": modules,
            "layers": [1],
            "tensors": 8,
            "parameters": 1280,
        }
        assert config.get("online-sdft", {}).get("teacher_weight", 0.05) == 0.05 * (name != "sdft-no-teacher")
    (run,) = tmp_path.glob("online-sdft-*/seed-0")
    decisions = [
        tree.decisions[0] for file in sorted(run.glob("traces/*")) for tree in espalier.read_trees(file)
    ]
    assert sum(one.success for one in decisions) / 30 == results["online-sdft"]["accuracy"]
    for one in decisions:
        assert (one.rewards is None) == (one.ending == "pending") == (one.notes["released"] is None)
        assert (one.notes["target"] is not None) == (one.ending in ("stored", "learned"))


@pytest.mark.usefixtures("short")
def test_a_users_rule_is_played_again_only_if_it_changed(tmp_path, monkeypatch):
    (file := tmp_path / "lean.py").write_text(OWN_RULE)
    plays, play = [], bench.play_stream
    monkeypatch.setattr(bench, "play_stream", lambda *all: plays.append(all[2]) or play(*all))

    def regrets(*settings, seeds=1):
        options = {"methods": [f"{file}:Lean", "always-later"], "seeds": seeds, "out": tmp_path}
        options["preset"] = "notifications"
        settings += ("model.lora.targets=null",)
        results = espalier.bench_online([f"model.name={tiny_model()}", *settings], **options)
        return results["lean"]["regret"] == results["always-later"]["regret"]

    assert regrets("lean.toward=1")
    assert regrets("lean.toward=1", seeds=2)
    assert plays == [0, 0, 1, 1]
    assert not regrets()
    file.write_text(OWN_RULE.replace("== self.toward", "== 1"))
    assert regrets()
    assert plays[4:] == [0, 0]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--methods", "rog"], "Did you mean rag?"),
        (["--methods", "none.py:Mine"], "there is no file"),
        (["--seeds", 0], "--seeds must be from 1"),
        (["--preset", "notification"], "Did you mean notifications?"),
        (["task.actions.SNOOZE=wait", "task.codes=null"], "INTERRUPT, LATER, ARCHIVE, in that order"),
    ],
)
def test_bad_input(command, tmp_path, arguments, message):
    status, _, error = command("online", "bench", *arguments, "--out", tmp_path / "out")
    assert (status, message in error, (tmp_path / "out").exists()) == (2, True, False)
