import json
import shutil
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy import optimize

import espalier
from espalier import InputError, OnlineLearner
from espalier.online.bundle.case_runner import BundleError, Runner
from espalier.online.cases.classifier import CONSTANTS, softmax
from espalier.online.cases.features import named_numbers, unit
from espalier.online.config import load_online_config
from espalier.online.lessons import Observed
from espalier.online.rule import choose
from espalier.online.state import StateFile

from support.java import decided_in_java, needs_java
from support.models import tiny_model
from support.online import case_task, small_task, tiny_encoder

LESSONS = [("red car 3", [0]), ("red cars 9", [1, 2]), ("tall tree", [2]), ("car 20", [1]), ("tree", [0, 2])]


def policy_of(lessons=(), **rule):
    policy = load_online_config(case_task(**rule), ()).load_policy()
    for lesson in lessons:
        policy.learn(*lesson)
    return policy


def learned(state):
    with closing(StateFile(state, writable=False)) as file:
        return file.learned()["tensors"]


def test_it_starts_from_the_names_uses_the_first_lesson_and_keeps_it(tmp_path):
    with OnlineLearner(case_task(), state=tmp_path / "state.db") as learner:
        assert [learner.decide(text).action for text in ("apples", "moons")] == ["apple", "moon"]
        first = learner.decide("a pool")
        learner.feedback(first.id, good=False)
        learner.wait()
        second = learner.decide("a pool")
        assert all((second.probs[one] > first.probs[one]) == (one != first.action) for one in first.probs)
        learner.feedback(first.id, "fish")
        learner.wait()
        last = learner.decide("a pool")
    with OnlineLearner(case_task(), state=tmp_path / "state.db") as learner:
        assert (last.action, learner.decide("a pool").probs) == ("fish", last.probs)
        learner.reset()
        assert learner.decide("a pool").probs == first.probs
    with pytest.raises(InputError, match=r"another cases\.encoder\. "):
        OnlineLearner(case_task(encoder=tiny_encoder(1)), state=tmp_path / "state.db")


def test_the_weights_reach_the_optimum_of_the_kernel_regression(monkeypatch):
    monkeypatch.setitem(CONSTANTS, "sweeps", 500)
    policy = policy_of(LESSONS)
    state, classifier = policy.arrays, policy.classifier
    kernel, prior = classifier._kernel(state, state), state["scale"] * classifier._cosines(state, state)

    def loss(flat):
        weights = flat.reshape(prior.shape)
        inside = (softmax(prior + kernel @ weights) * state["supports"]).sum(1)
        return np.sum(weights * (kernel @ weights)) / 2 - np.log(inside).sum()

    best = optimize.minimize(loss, np.zeros(prior.size)).x.reshape(prior.shape)
    assert state["weights"] == pytest.approx(best, abs=1e-3)


def test_feedback_that_grows_takes_its_earlier_place():
    grown, direct = policy_of([("red", [0]), ("red", [1], [0])]), policy_of([("red", [1])])
    for name in ("sums", "supports", "lessons"):
        assert grown.arrays[name] == pytest.approx(direct.arrays[name])


def test_misleading_names_lose_their_weight():
    wrong, right = (policy_of([("moons", [action]), ("fishes", [action + 1])]) for action in (0, 1))
    assert wrong.arrays["scale"] < CONSTANTS["scale"] / 2 < right.arrays["scale"]


def test_it_learns_a_threshold_on_a_number_in_any_unit():
    amounts = np.random.default_rng(0).lognormal(8, 0.7, 100)
    cases = [(f"amount: ${one:,.2f}", [int(one > 3500)]) for one in amounts]

    def right(**rule):
        policy = policy_of(cases[:40], **rule)
        return sum([np.argmax(policy.probs(text))] == support for text, support in cases[40:])

    assert right() >= 55 > right(number_weight=0)
    assert named_numbers('Size: -3.5\nA4 at 1,2 {"n": 7, "n": 8}') == {"size": -3.5, "at": 1, "n": 7}


def test_the_state_is_bounded_and_keeps_the_case_that_surprised():
    policy = policy_of([("apples", [2]), *[("moon" + "s" * n, [1]) for n in range(9)]], rows=4)
    assert (len(policy.arrays["vectors"]), np.argmax(policy.probs("apples"))) == (4, 2)


@pytest.mark.parametrize(
    "key", ["half_life", "description_weight", "prototype_weight", "case_weight", "word_share"]
)
def test_a_setting_has_an_effect(key):
    assert policy_of(LESSONS, **{key: 0.9}).probs("cart") != pytest.approx(policy_of(LESSONS).probs("cart"))


def test_actions_are_drawn_as_often_as_is_logged():
    def drawn(**rule):
        config = load_online_config(case_task(description_weight=0, **rule), ())
        rule = config.rule.started(config.load_policy())
        draws = [choose(rule, Observed("a"), step, 0) for step in range(1, 301)]
        shares = np.bincount([action for action, _, _ in draws], minlength=3) / 300
        assert shares == pytest.approx(draws[0][2], abs=0.08)
        return draws[0][2]

    assert drawn() == pytest.approx([1 / 3] * 3)
    assert drawn(temperature=0, epsilon=0.3) == pytest.approx([0.8, 0.1, 0.1])
    assert drawn(temperature=1, probe="fish") == pytest.approx(softmax(np.array([0, 0, 1])))


def test_hundreds_of_actions_go_by_their_own_names(tmp_path):
    names = [f"desk_{number}" for number in range(1000)]
    with OnlineLearner(case_task(names[:200]), state=tmp_path / "state.db") as learner:
        learner.import_rows([{"text": "a lost card", "label": "desk_177"}])
        assert learner.decide("a lost card").action == "desk_177"
    for config, settings, message in (
        (case_task([*names, "more"]), [], "Keep it to 1,000 or fewer"),
        (case_task(names), ["task.rule=rag"], "letters for 52 actions.*Set task.rule=cases"),
    ):
        with pytest.raises(InputError, match=message):
            load_online_config(config, settings)


def test_a_long_text_is_read_whole_or_refused_and_an_unreadable_one_is_reported(caplog):
    policy = policy_of()
    first, second = "moon " * 7, "fish " * 7
    halves = sum(policy.case(text)["vectors"] for text in (first, second))
    assert policy.case(first + second)["vectors"] == pytest.approx(unit(halves), abs=1e-6)
    with pytest.raises(InputError, match=r"800 tokens, and task\.max_tokens is 768"):
        policy.probs("moon " * 200)
    for text in ("我的卡丢了", "请帮我退款"):
        policy.probs(text)
    assert caplog.text.count("cannot read most of a text") == 1


def test_an_encoder_pools_as_its_files_say(tmp_path):
    folder = shutil.copytree(tiny_encoder(), tmp_path / "encoder")
    (folder / "1/config.json").write_text(json.dumps({"pooling_mode": "cls"}))
    policy = policy_of(encoder=str(folder))
    ids = torch.tensor([policy.encoder.tokenizer.encode("ab").ids])
    first = policy.encoder.model(ids).last_hidden_state[:, 0].numpy()
    assert policy.case("ab")["vectors"] == pytest.approx(unit(first), abs=1e-6)
    (folder / "1/config.json").write_text(json.dumps({"pooling_mode_max_tokens": True}))
    for name, message in (
        (folder, "no sentence encoder"),
        (tiny_model(), "no sentence"),
        ("./no", "no such"),
    ):
        with pytest.raises(InputError, match=rf"cases\.encoder=.*{message}"):
            policy_of(encoder=str(name))


def test_edits_give_the_learner_that_had_the_right_log(tmp_path):
    def run(name, rows, edit=lambda learner: None):
        with OnlineLearner(case_task(rows=3), state=tmp_path / name) as learner:
            for id, (text, label) in rows.items():
                learner.feedback(learner.decide(text, id=id).id, label)
                learner.wait()
            edit(learner)
        return learned(tmp_path / name)

    right = {
        str(n): (text, ["apple", "moon", "fish"][support[0]]) for n, (text, support) in enumerate(LESSONS)
    }
    wrong = {"x": ("secret 5", "moon")} | right | {"1": (right["1"][0], "fish")}
    edited = run("edited.db", wrong, lambda one: (one.correct("1", "moon"), one.delete("x")))
    assert run("right.db", right) == edited != run("wrong.db", wrong)


def test_a_rule_that_is_not_named_follows_the_state_or_the_settings(tmp_path, caplog):
    plain = {"task": {"prompt": "Pick.", "actions": ["a", "b"]}}
    for settings, stored, rule in (
        ([], None, "cases"),
        (["task.prefill="], "cases", "cases"),
        ([], "online-sdft", "online-sdft"),
        (["model.name=other"], "rag", "rag"),
        (["model=other"], None, "online-sdft"),
        (["task.prefill=It is"], "cases", "online-sdft"),
        (["online-sdft.warmup=2"], None, "online-sdft"),
        (["model.name=other", "task.rule=cases"], "rag", "cases"),
    ):
        assert load_online_config(plain, settings, stored_rule=stored).rule.name == rule
    for _ in range(2):
        OnlineLearner(small_task(), state=tmp_path / "state.db").close()
    assert caplog.text.count("model.name is a setting of a language model") == 1
    with OnlineLearner(small_task(), state=tmp_path / "state.db") as learner:
        learner.feedback(learner.decide("a").id, "stay")
        learner.rebuild(case_task(["left", "right", "stay"]), ["task.rule=cases"])
        learner.wait()
        assert learner.decide("a").action == "stay"


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    """Of a learner that has had one lesson."""
    folder = tmp_path_factory.mktemp("export")
    with OnlineLearner(case_task(rows=4), state=folder / "state.db") as learner:
        learner.import_rows([{"text": "blue 5", "label": "fish"}])
    espalier.export_online(case_task(rows=4), out=folder / "bundle", state=folder / "state.db")
    return folder / "bundle"


def test_the_bundle_follows_the_learner_through_restarts(bundle, tmp_path):
    policy = policy_of([("blue 5", [2])], rows=4)
    first = policy.probs("cart")
    for text, support in [*LESSONS, ("a long text " * 9, [0, 1])]:
        snapshot = (runner := Runner(bundle, tmp_path)).decide(text)
        assert snapshot["probs"] == pytest.approx(policy.probs(text), abs=1e-4)
        assert runner.learn(snapshot, [runner.actions[one] for one in support]) > 0
        policy.learn(text, support)
    policy.learn(text, [1], support)
    assert [runner.learn(snapshot, one) is None for one in ("moon", "moon", None)] == [False, True, True]
    with pytest.raises(BundleError, match="other feedback"):
        runner.learn(snapshot, "apple")
    assert runner.probs("cart") == pytest.approx(policy.probs("cart"), abs=1e-4)
    runner.reset()
    assert Runner(bundle, tmp_path).probs("cart") == pytest.approx(first, abs=1e-4)


def test_a_bundle_with_a_states_cases_is_private(bundle):
    assert bundle.stat().st_mode & 0o077 == 0


def test_no_bundle_ships_a_record_that_is_still_to_be_unlearned(bundle, tmp_path):
    with closing(StateFile(shutil.copy(bundle.parent / "state.db", tmp_path))) as file:
        file.delete([row.id for row in file.rows()])
    with pytest.raises(InputError, match="have not yet followed an edit"):
        espalier.export_online(case_task(), out=tmp_path / "out", state=file.path)


@needs_java
def test_the_java_class_follows_the_learner(bundle, tmp_path):
    policy = policy_of([("blue 5", [2])], rows=4)
    actions, lessons = (
        list(policy.task.actions),
        [*LESSONS, ("Blue: €1,200.5 car -3 " * 5, [0]), ("car 9", [1])],
    )
    named = [(text, ",".join(actions[one] for one in support)) for text, support in lessons]
    for (text, support), (action, found) in zip(
        lessons, decided_in_java(bundle, named, tmp_path), strict=True
    ):
        assert found == pytest.approx(policy.probs(text), abs=1e-4)
        assert found[actions.index(action)] > 0.1 * max(found)
        policy.learn(text, support)


def test_the_sample_in_the_docs_runs_on_the_bundle_alone(bundle):
    sample = (
        (Path(__file__).parents[2] / "docs/devices.md").read_text().split("```python")[1].partition("```")[0]
    )
    code = f"{sample.replace('north', 'moon')}import sys; print({{'torch', 'espalier'}} & {{*sys.modules}})"
    output = subprocess.check_output([sys.executable, "-B", "-c", code], cwd=bundle.parent, text=True)
    assert (output.endswith("set()\n"), "None" in output) == (True, False)
    assert not any(tiny_encoder().encode() in path.read_bytes() for path in bundle.iterdir())
