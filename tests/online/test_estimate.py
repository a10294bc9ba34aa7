"""`online estimate` on states and files: what a candidate may know, and which decisions are scored."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import espalier
from espalier.online.config import OnlineConfig
from espalier.online.log.exporting import read_online_log
from espalier.online.notifications.methods import NoModel

from support.online import case_task, small_task

ACTIONS = ["left", "right", "stay"]
STORED = Path(__file__).parents[1] / "stored/online-1"


class Remembers(espalier.OnlineRule):
    """It takes the last label that it heard for a text, and otherwise `left`."""

    name = "remembers"
    epsilon: float = 0.0

    def action_probs(self, observation):
        if observation.text == "broken":
            raise ValueError("no such case")
        return np.eye(len(self.policy.task.actions))[dict(self.memory).get(observation.text, 0)]

    def observe(self, lesson, rng):
        if lesson.feedback.label is not None:
            self.memory.append([lesson.observation.text, lesson.feedback.label])


REMEMBERS = [f"task.rule={__file__}:Remembers"]


@pytest.fixture
def no_model(monkeypatch):
    """That rule never asks the model, and copying its weights for each lesson of a long log is slow."""
    monkeypatch.setattr(OnlineConfig, "load_policy", lambda config: NoModel(config.task))


def estimate(rows, *overrides, **options):
    return espalier.estimate_online(small_task(), [*REMEMBERS, *overrides], log=rows, **options)


def uniform_log(count=300):
    """Each text is its right action, and the logged policy draws at random."""
    rng = np.random.default_rng(0)
    pairs = zip(rng.choice(ACTIONS, count).tolist(), rng.choice(ACTIONS, count).tolist(), strict=True)
    behaviour = dict.fromkeys(ACTIONS, 1 / 3)
    return [
        {"context": text, "action": one, "behaviour": behaviour, "good": text == one} for text, one in pairs
    ]


def labelled(texts, **columns):
    own = ({key: values[n] for key, values in columns.items()} for n in range(len(texts)))
    return [{"context": text, "action": "stay", "correct": "right", **next(own)} for text in texts]


@pytest.mark.usefixtures("no_model")
def test_the_command_finds_the_better_rule_on_a_file_of_rows(tmp_path, command):
    (tmp_path / "task.yaml").write_text(json.dumps(small_task()))
    (log := tmp_path / "log.jsonl").write_text("\n".join(map(json.dumps, uniform_log())))
    arguments = "online", "estimate", tmp_path / "task.yaml", *REMEMBERS, "--log", log
    result = json.loads(command(*arguments, "--json", "--last", 200)[1])
    assert (result["scored"], result["verdict"], result["refusal"]) == (200, "better", None)
    assert result["effective_size"] == pytest.approx(200 / 3)
    assert result["logged"]["low"] < 1 / 3 < result["logged"]["high"]
    assert result["doubly_robust"]["value"] == pytest.approx(1, abs=0.05)
    assert result["doubly_robust"]["low"] > result["inverse_propensity"]["low"]
    status, text, _ = command(*arguments)
    assert status == 0
    assert "| remembers, doubly robust | 9" in text
    assert "remembers does better" in text
    assert "Logged without `time` or `heard`: 300." in text

    with log.open("a") as file:
        file.write('\n{"context": "a", "action": "up", "good": false}')
    status, _, error = command(*arguments)
    assert (status, "line 301" in error, "--retired" in error) == (2, True, True)
    assert command(*arguments, "--retired", "up")[0] == 0


@pytest.mark.usefixtures("no_model")
def test_a_candidate_learns_from_a_row_only_after_it_and_only_once_its_feedback_had_come():
    assert estimate(labelled("abcd"))["replay"]["value"] == 0
    assert estimate(labelled("aaaa"))["replay"]["value"] == 3 / 4
    late = labelled("aaaa", time=1e9 + np.array([10, 20, 30, 40]), heard=1e9 + np.array([35, 50, 50, 50]))
    assert estimate(late)["replay"]["value"] == estimate(late[::-1])["replay"]["value"] == 1 / 4


def test_examples_are_learned_from_and_never_scored():
    examples = [{"context": "a", "correct": "right"}]
    result = estimate(examples + labelled("ab"))
    assert (result["examples"], result["scored"], result["replay"]["value"]) == (1, 2, 0.5)
    with pytest.raises(espalier.InputError, match="no decisions to score"):
        estimate(examples)


@pytest.mark.usefixtures("no_model")
def test_a_candidate_keeps_to_each_calls_limits_and_to_the_actions_of_its_time():
    limited = labelled("ab", allowed=[["right", "stay"], ["left", "stay"]])
    assert estimate(limited)["replay"]["value"] == 0.5
    rows = labelled("ab", correct=["left"] * 2, explore=[False, True])
    assert estimate(rows, "remembers.epsilon=0.6")["replay"]["value"] == pytest.approx((1 + 0.6) / 2)
    grown = labelled("ab", behaviour=[{"right": 0, "stay": 1}, {"left": 0, "right": 0, "stay": 1}])
    assert estimate(grown)["replay"]["value"] == 0.5


def test_a_decision_that_the_candidate_cannot_make_counts_against_it():
    result = estimate(labelled(["a", "broken"], correct=["left"] * 2))
    assert (result["replay"]["value"], result["failed_decisions"], result["failed_lessons"]) == (0.5, 1, 1)
    with pytest.raises(espalier.InputError, match="no such case"):
        estimate(labelled(["broken"]))


@pytest.mark.usefixtures("no_model")
def test_a_log_that_never_explored_names_the_labels_that_settle_it():
    rows = [
        {"id": n, "context": text, "action": "stay", "probability": 1, "good": text == "stay"}
        for n, text in enumerate(["left", "left", "stay", "right"] * 20)
    ]
    result = estimate(rows)
    assert (result["verdict"], result["doubly_robust"]) == ("undecided", None)
    assert result["to_label"] == [str(row["id"]) for row in rows if not row["good"]]
    result = estimate([row if row["good"] else row | {"correct": row["context"]} for row in rows])
    assert (result["verdict"], result["replay"]["value"], result["to_label"]) == ("better", 78 / 80, [])


def without_feedback(rows, is_silent):
    return [row | {"good": None} if is_silent(n, row) else row for n, row in enumerate(rows)]


@pytest.mark.usefixtures("no_model")
def test_silence_is_left_out_unless_it_depends_on_the_action_or_the_outcome():
    result = estimate(without_feedback(uniform_log(), lambda n, row: n % 3 == 0 or n >= 290))
    assert (result["scored"], result["silent"], result["recent"], result["refusal"]) == (193, 97, 10, None)

    result = estimate(without_feedback(uniform_log(), lambda n, row: row["action"] == "stay"))
    assert result["refusal"].startswith("Feedback came for 0% of the decisions for 'stay' and for 100%")
    assert result["logged"]["value"] is result["doubly_robust"] is None
    assert result["logged"]["at_least"] < 1 / 3 < result["logged"]["at_most"]
    few = without_feedback(uniform_log(60), lambda n, row: row["good"] or n % 4)
    assert estimate(few)["logged"]["value"] is None
    assert estimate(few, silence="random")["logged"]["value"] == 0

    complaints = without_feedback(uniform_log(), lambda n, row: row["good"])
    assert estimate(complaints)["refusal"].startswith("All feedback says the same")
    result = estimate(complaints, silence="right")
    assert (result["logged"]["value"], result["refusal"]) == (pytest.approx(1 / 3, abs=0.05), None)
    assert estimate(complaints, silence="wrong")["logged"]["value"] == 0
    assert estimate(complaints, silence="unknown")["logged"]["at_most"] == result["logged"]["value"]


@pytest.mark.usefixtures("no_model")
def test_decisions_wait_for_slow_feedback_but_not_for_labels_that_came_in_one_batch():
    def heard_by(now, delay):
        rows = [
            row | {"time": 1e9 + n, "heard": 1e9 + n + delay(n, row)} for n, row in enumerate(uniform_log())
        ]
        return estimate(without_feedback(rows, lambda n, row: row["heard"] > 1e9 + now))

    result = heard_by(299, lambda n, row: 100 if row["good"] else 1)
    assert (result["scored"], result["recent"], result["refusal"]) == (200, 100, None)
    assert result["logged"]["value"] == pytest.approx(np.mean([row["good"] for row in uniform_log()[:200]]))
    result = heard_by(300, lambda n, row: 300 - n if n % 3 else 999)
    assert (result["scored"], result["recent"]) == (200, 0)


@pytest.mark.usefixtures("no_model")
def test_where_several_actions_are_good_a_reward_does_not_count_the_others_as_wrong():
    rows = [row | {"good": row["action"] != "stay", "context": str(n)} for n, row in enumerate(uniform_log())]
    assert estimate(rows)["replay"]["at_most"] < 0.75
    result = estimate(rows, measure="reward")
    assert (result["replay"]["at_most"], result["doubly_robust"]["value"]) == pytest.approx((1, 1), abs=0.02)


@pytest.mark.usefixtures("no_model")
def test_rewards_are_scored_in_their_own_units_and_say_nothing_of_other_actions():
    rows = [row | {"good": None, "reward": 5 if row["good"] else 2} for row in uniform_log()]
    result = estimate(rows, "task.good_above=3")
    assert (result["measure"], result["verdict"]) == ("reward", "better")
    assert result["logged"]["value"] == pytest.approx(np.mean([row["reward"] for row in rows]))
    assert result["doubly_robust"]["low"] < 4.95 < result["doubly_robust"]["high"] <= 5
    share = estimate(rows, "task.good_above=3", measure="accuracy")["logged"]["value"]
    assert 2 + 3 * share == pytest.approx(result["logged"]["value"])
    with pytest.raises(espalier.InputError, match="is no reward"):
        estimate(rows, measure="reward", silence="right")
    clicks = [row | {"reward": 5 if row["reward"] == 5 else None} for row in rows]
    assert estimate(clicks, silence="2")["logged"]["value"] == pytest.approx(2 + 3 * share, abs=0.03)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"state": "a.db"}, "Name one log"),
        ({"last": 0}, "--last 0 is not valid"),
        ({"silence": "nan"}, "--silence nan is not valid"),
        ({"measure": "regret"}, "Give accuracy or reward"),
        ({"measure": "reward"}, "None of the 2 decisions has a reward"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(espalier.InputError, match=message):
        estimate(labelled("ab"), **options)


def test_a_live_state_gives_its_own_rule_its_own_score_and_so_does_its_export(tmp_path):
    state, task = tmp_path / "state.db", small_task()
    with espalier.OnlineLearner(task, state=state) as learner:
        for n in range(6):
            learner.feedback(learner.decide(f"case {n % 2}").id, ACTIONS[n % 2])
            learner.wait()
        assert learner.status()["updates"] > 0
        rows = read_online_log(state, out=tmp_path / "log.csv")
        result = espalier.estimate_online(task, state=state)
        assert read_online_log(state) == rows
    own = np.mean([row["behaviour"][row["correct"][0]] for row in rows])
    assert (result["replay"]["value"], result["effective_size"]) == pytest.approx((own, 6))
    assert espalier.estimate_online(task, log=tmp_path / "log.csv") == result
    task["task"]["actions"] = ["left", "rihgt"]
    with pytest.raises(espalier.InputError, match="has no action 'rihgt'"):
        espalier.estimate_online(task, state=state)


def test_the_default_rule_is_scored_on_its_own_log_and_on_that_of_an_older_rule(tmp_path):
    task, texts = case_task(), {"red": "fish", "sky": "apple", "wet": "moon"}
    with espalier.OnlineLearner(task, state=(state := tmp_path / "state.db")) as learner:
        for text, label in [*texts.items()] * 15:
            choice = learner.decide(text)
            learner.feedback(choice.id, good=choice.action == label)
            learner.wait()
    own = espalier.estimate_online(task, state=state)
    assert (own["rule"], own["verdict"], own["effective_size"]) == ("cases", "undecided", pytest.approx(45))
    assert own["inverse_propensity"]["value"] == pytest.approx(own["logged"]["value"])
    assert espalier.estimate_online(task, ["cases.epsilon=1"], state=state)["verdict"] == "worse"

    task = case_task(["apple", "moon", "fish", "pear"])  # no decision has had the new action on offer
    espalier.rebuild_online(task, state=state)
    assert espalier.estimate_online(task, state=state)["logged"] == own["logged"]

    old, task = shutil.copy(STORED / "state.db", tmp_path / "old.db"), case_task(["left", "right"])
    result = espalier.estimate_online(task, ["task.rule=cases"], state=old)
    assert (result["rule"], result["failed_decisions"], result["failed_lessons"]) == ("cases", 0, 0)


def test_a_correction_is_not_known_early_and_a_reset_starts_the_scoring_anew(tmp_path):
    with espalier.OnlineLearner(small_task(), REMEMBERS, state=(state := tmp_path / "state.db")) as learner:
        learner.feedback(learner.decide("a").id, "right")
        learner.reset()
        learner.feedback(first := learner.decide("a").id, "stay")
        learner.wait()
        learner.feedback(learner.decide("a").id, "right")
        learner.correct(first, "right")
    result = espalier.estimate_online(small_task(), REMEMBERS, state=state)
    assert (result["decisions"], result["replay"]["value"]) == (2, 0)


def test_a_state_of_the_first_format_is_read_and_left_as_it_was(tmp_path):
    state = Path(shutil.copy(STORED / "state.db", tmp_path))
    overrides = [*REMEMBERS, f"model.name={small_task()['model']['name']}"]
    assert espalier.estimate_online(STORED / "task.yaml", overrides, state=state)["scored"] > 0
    assert state.read_bytes() == (STORED / "state.db").read_bytes()
