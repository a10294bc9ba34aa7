import json
import math
import shutil
from collections import Counter
from contextlib import closing

import pytest
import yaml
from pydantic import SecretStr

import espalier
from espalier import Env, EnvSettings, InputError, Observation, Outcome, Score
from espalier.config.model import load_config
from espalier.evaluate.mixture import Draws, locate
from espalier.evaluate.part_scores import combine
from espalier.rollout.event_loop import EventLoop
from espalier.rundir.fingerprints import fingerprint
from espalier.training.preflight import check_inputs
from espalier.view.runs import one_run

from support.coding import ASK, make_task
from support.models import tiny_model
from support.runs import metrics, repeatable_metrics, same_weights, tiny_config, weights, weights_moved
from support.teams import needs_sandbox, write_rows

WALK = "support.envs:Walk"


class QuizSettings(EnvSettings):
    system: str = ""
    api_key: SecretStr | None = None


class Quiz(Env):
    """`a` is right, but for the rows that say what every reply earns."""

    Settings = QuizSettings

    def generate(self, seed):
        return {"number": seed % 400}

    def reset(self, problem):
        self.row = row = problem.content
        question = row.get("question") or f"What is {row['number']}?"
        chat = [{"role": "system", "content": self.settings.system}, {"role": "user", "content": question}]
        return Observation(chat, choices=["a", "b"])

    def step(self, reply):
        reward = self.row.get("earns", float(reply.text == "a"))
        return Outcome(reward, success=reward == 1)


def quiz(numbers, **columns):
    return [{"question": f"What is {number}?", **columns} for number in numbers]


def mix(parts, **changes):
    return tiny_config(env__name="mix", env__parts=parts, **changes)


def opened(config):
    with closing(EventLoop()) as events:
        problems = check_inputs(load_config(config), events)
        return {name: (own.validation, own.for_step(1, 300)[0]) for name, own in problems.parts.items()}


def roots(run):
    files = sorted(run.glob("traces/*.parquet"))
    return [tree.decisions[0] for file in files for tree in espalier.read_trees(file)]


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    """A config and its run: rows with a success rate, and generated problems with a return."""
    parts = {
        "quiz": {"name": Quiz, "data": quiz(range(40)), "weight": 3},
        "walk": {"name": WALK, "eval": {"episodes": 6}, "rollout": {"max_turns": 2}},
    }
    config = mix(parts, eval__episodes=None, rollout__problems=4, run__steps=3)
    espalier.train(config, out=(run := tmp_path_factory.mktemp("mix") / "run"))
    return config, run


def test_each_part_has_its_share_its_metrics_and_its_baselines(mixed):
    _, run = mixed
    assert weights_moved(run)
    for row in metrics(run):
        assert (row["parts/quiz/groups"], row["parts/walk/groups"]) == (3, 1)
        assert (row["parts/quiz/turns"], row["parts/walk/turns"]) == (1, 2)
        assert row["success"] == row["parts/quiz/success"] == row["parts/quiz/reward"]
        assert "parts/walk/success" not in row
    overview = one_run(run).overview()["stages"][0]
    before, random = overview["scores"]["before"], overview["scores"]["baselines"]["random"]
    assert [(own["measure"], own["n"]) for own in before["parts"].values()] == [("success", 4), ("return", 6)]
    assert overview["metrics"]["parts/walk/eval/score"][::3] == [
        overview["scores"][when]["parts"]["walk"]["score"] for when in ("before", "after")
    ]
    assert (random["score"], random["parts"]["quiz"]["score"], random["parts"]["walk"]["n"]) == (
        None,
        None,
        6,
    )


def test_a_part_scores_as_it_would_alone_and_the_whole_is_their_mean(mixed, command):
    _, run = mixed
    score = json.loads(command("eval", run, "eval.step=0", "--json")[1])
    alone = espalier.eval(tiny_config(eval__episodes=6, rollout__max_turns=2))
    assert score["parts"]["walk"].items() <= json.loads(json.dumps(alone.to_dict())).items()
    assert score["score"] == pytest.approx(0.75 * score["parts"]["quiz"]["score"] + 0.25 * alone.score)
    assert "units differ\n  quiz: " in str(Score.from_dict(score))
    trained = espalier.eval(run, {"env.parts.quiz.eval.data": quiz(range(40))})
    assert (espalier.eval(run).details["trained_on"], trained.details["trained_on"]) == (0, 9)


def test_the_interval_and_the_paired_values_follow_the_weights():
    def part(values, half):
        mean, details = sum(values) / len(values), {"measure": "success", "stderr": half / 2, "unscored": 0}
        return Score(mean, len(values), mean - half, mean + half, details, dict(enumerate(values)))

    scores = {"a": part([1, 0], 0.4), "b": part([1, 1, 1, 0], 0.2), "unseen": part([0], 0.1)}
    whole = combine(scores, shares := {"a": 1, "b": 3, "unseen": 0})
    assert (whole.score, whole.n, whole.details["measure"]) == (0.6875, 6, "success")
    assert whole.high - whole.score == pytest.approx(math.hypot(0.1, 0.15))
    assert sum(whole.by_problem.values()) / 6 == pytest.approx(whole.score)
    assert combine(scores | {"a": Score(None, 0, details={"reason": "down"})}, shares).score is None


@pytest.mark.parametrize("numbers", [[1], [1, 1], [0, 2.5], [7, 0.1, 0], [0.1, 1, 2.5, 7], [1, 1, 1, 1]])
def test_parts_take_turns_by_weight(numbers):
    shares, counts = dict(zip("abcd", numbers, strict=False)), Counter()
    for number in range(60):
        part, place = locate(number, shares)
        assert place == counts[part]
        assert shares[part]
        counts[part] += 1
        assert all(abs(counts[n] - (number + 1) * w / sum(numbers)) <= 1.5 for n, w in shares.items())


def test_a_question_that_one_part_scores_is_trained_in_no_other():
    """The parts differ in system message, columns and template, and in having rows at all."""
    parts = {
        "generated": {"name": Quiz, "system": "One."},
        "rows": {"name": Quiz, "system": "Two.", "data": quiz(range(400), source="a")},
        "templated": {
            "name": "prompts",
            "data": quiz(range(400), answer="1"),
            "template": "Solve: {question}",
            "rewards": "exact_match",
        },
    }
    suite = {"eval__suites": {"test": {"part": "rows", "data": quiz([5, 6, 7])}}, "eval__episodes": 20}

    def questions(problems):
        return {one.content.get("question") or f"What is {one.content['number']}?" for one in problems}

    for exclude in (True, False):
        found = opened(mix(parts, eval__exclude=exclude, **suite))
        scored = {row["question"] for row in quiz([5, 6, 7])}.union(
            *(questions(v) for v, _ in found.values())
        )
        assert [scored.isdisjoint(questions(trained)) for _, trained in found.values()] == [exclude] * 3


def test_a_question_that_every_problem_asks_keeps_none_from_training():
    rows = [{"question": "Your move.", "id": number} for number in range(30)]
    parts = {"a": {"name": Quiz, "data": rows}, "b": {"name": Quiz, "data": [row | {"b": 1} for row in rows]}}
    assert [len({one.id for one in trained}) for _, trained in opened(mix(parts)).values()] == [27, 27]


def test_a_mix_resumes_exactly_and_refuses_other_weights(mixed, tmp_path):
    config, unbroken = mixed
    espalier.train(config, {"run.time_limit": 1e-6}, out=tmp_path)
    with pytest.raises(InputError, match=r"env\.parts\.walk\.weight was 1\.0 and is now 2\.0"):
        espalier.train(config, {"env.parts.walk.weight": 2}, out=tmp_path, resume=True)
    espalier.train(config, out=tmp_path, resume=True)
    assert repeatable_metrics(tmp_path) == repeatable_metrics(unbroken)
    assert same_weights(weights(tmp_path), weights(unbroken))


def test_a_stored_decision_of_each_part_forks(mixed):
    _, run = mixed
    for root in {root.part: root for root in roots(run)[-4:]}.values():
        new = espalier.fork(run, 3, root.id, count=2).children(None)
        assert [(one.part, one.messages) for one in new] == [(root.part, root.messages)] * 2


def test_a_parts_paths_secrets_and_code_are_treated_as_an_environments(tmp_path, monkeypatch):
    (home := tmp_path / "project").mkdir()
    (home / "mine.py").write_text("def reward(completions, **_):\n    return [len(c) for c in completions]\n")
    write_rows(home / "rows.jsonl", quiz(range(3)))
    (home / "config.yaml").write_text(
        "env:\n  name: mix\n  parts:\n    a: {name: prompts, data: rows.jsonl, rewards: 'mine.py:reward'}\n"
        "    b: sokoban\n    c: {name: math, seconds: 3}\n"
    )
    monkeypatch.setenv("QUIZ_KEY", "hunter2hunter2")
    changes = ["model.name=x", "env.parts.b=null", "env.parts.c=belongings", "env.parts.c.people=2"]
    secret = {"env.parts.d": {"name": Quiz, "api_key": "hunter2hunter2"}, "model.name": "x"}
    assert load_config(home, secret).to_dict()["env"]["parts"]["d"]["api_key"] == "${env:QUIZ_KEY}"
    config = load_config(home, changes)
    assert {name: part.env_name for name, part in config.parts.items()} == {"a": "prompts", "c": "belongings"}
    assert (config.parts["a"].env.data, config.parts["c"].env.people) == (str(home / "rows.jsonl"), 2)
    assert load_config(yaml.safe_load(yaml.safe_dump(config.to_dict()))).to_dict() == config.to_dict()
    marks, moved = fingerprint(config, None), shutil.copytree(home, tmp_path / "moved")
    assert fingerprint(load_config(moved, [*changes, "env.parts.a.weight=5"]), None) == marks
    (moved / "mine.py").write_text("def reward(**_): ...")
    assert fingerprint(load_config(moved, changes), None) != marks


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("env.parts.a.turn=2", r"Unknown key env\.parts\.a\.turn\. Did you mean env\.parts\.a\.turns"),
        ("env.parts.a.wieght=2", "Every part also takes: name, weight"),
        ("env.parts.a.weight=-1", r"env\.parts\.a\.weight=-1 is not valid"),
        ("env.parts.a.weight=0", "No part of env.parts has a weight"),
        ("env.parts.b.weight=1", r"no part b\..* set env\.parts\.b\.name"),
        ("env.parts.b=maths", r"env\.parts\.b\.name=maths is not known\. Did you mean math"),
        ("env.parts.b=conversations", "share one loss"),
        ("run.epochs=1", r"passes over the rows of env\.parts\.a\.data"),
        ("env.parts.b=mix", "is a mix itself"),
        ("env.parts.a/b=math", "cannot name a part"),
        ("env.data=rows.jsonl", r"Set env\.parts\.NAME\.data"),
        ("eval.data=rows.jsonl", r"Move eval\.data to env\.parts\.NAME\.eval\.data"),
        ("eval.fraction=0.1", "needs a part with data"),
        ("eval.suites.test.data=rows.jsonl", r"eval\.suites\.test\.part must name"),
        ("env.parts.a.max_problems=3", r"env\.parts\.a\.max_problems needs env\.parts\.a\.data"),
    ],
)
def test_bad_input_names_the_part(change, message, tmp_path):
    with pytest.raises(InputError, match=message):
        espalier.train(mix({"a": WALK}), [change], out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_a_part_without_weight_is_only_scored_and_each_has_its_own_settings():
    free = {"name": WALK, "free_text": True, "turns": 2, "rollout": {"max_tokens": 2, "history": "full"}}
    unseen = {"name": Quiz, "data": quiz(range(10)), "weight": 0, "eval": {"fraction": 0.5}}
    with espalier.Trainer(mix({"free": free, "unseen": unseen}, eval__episodes=6)) as trainer:
        decisions, score = [d for tree in trainer.rollout() for d in tree.decisions], trainer.evaluate()
        with pytest.raises(InputError, match="must name a part of the mix"):
            trainer.rollout(quiz([20]))
    assert ({d.part for d in decisions}, max(len(d.tokens) for d in decisions)) == ({"free"}, 2)
    assert any(decision.extends for decision in decisions)
    assert (score.score, score.parts["unseen"].n) == (score.parts["free"].score, 5)


def test_a_run_stops_when_one_part_keeps_failing(tmp_path):
    parts = {
        "sound": {"name": Quiz, "weight": 3},
        "broken": {"name": WALK, "turns": 1, "fault": "raise", "always": True},
    }
    with pytest.raises(espalier.RunStopped, match=r"env\.parts\.broken has failed.*KeyError"):
        espalier.train(mix(parts, run__steps=20, rollout__group_size=2), out=tmp_path)
    assert len(metrics(tmp_path)) in (8, 9)  # it has a group in every other step


def test_a_mix_of_conversations_is_supervised_and_has_a_loss_for_each(tmp_path):
    def part(word):
        return {
            "name": "conversations",
            "data": [{"prompt": f"{word} {n}", "completion": word} for n in range(10)],
        }

    config = {"model.name": tiny_model(), "env.name": "mix", "env.parts": {"a": part("yes"), "b": part("no")}}
    after = espalier.train(config, ["run.epochs=1", "rollout.problems=9"], out=tmp_path)["eval"]["after"]
    assert [row["epoch"] for row in metrics(tmp_path)] == [0.5, 1]
    assert after["loss"] == pytest.approx(sum(own["loss"] for own in after["parts"].values()) / 2)
    assert str(Score.from_dict(after)).count("loss ") == 3
    assert weights_moved(tmp_path)


def test_suites_and_select_take_one_part(mixed, tmp_path):
    config, _ = mixed
    (record,) = espalier.score_suites(config, {"eval.suites.test": {"part": "quiz", "data": quiz([50, 51])}})
    assert (record["n"], record["measure"]) == (2, "success")
    with pytest.raises(InputError, match=r"select\.part must name a part"):
        espalier.select(config, out=tmp_path / "out.parquet")
    changes = {"select.part": "quiz", "env.parts.quiz.data": quiz([1, 2])}
    assert len(espalier.select(config, changes, out=tmp_path / "out.parquet")) == 2


def agent(row, llm):
    import httpx

    body = {"messages": [{"role": "user", "content": row["question"]}]}
    reply = httpx.post(f"{llm.base_url}/chat/completions", json=body, timeout=60).json()
    return float(len(reply["choices"][0]["message"]["content"]))


@needs_sandbox
def test_the_env_commands_take_one_part(mixed, command, tmp_path):
    _, run = mixed
    assert command("env", "sample", run, "--part", "walk")[:2] == command("env", "sample", WALK)[:2]
    assert espalier.play(str(run), part="quiz", reply=lambda _: "a")[0].reward == 1
    assert WALK in (espalier.write_space(str(run), part="walk", out=tmp_path) / "env.yaml").read_text()
    assert "Choose one with --part" in command("env", "sample", run)[2]
    assert "Did you mean walk?" in command("env", "sample", run, "--part", "wlak")[2]
    assert "This is no mix" in command("env", "play", WALK, "--part", "walk")[2]


def test_one_agent_an_agent_function_and_a_harness_in_one_step(tmp_path):
    parts = {
        "alone": WALK,
        "function": {"name": "agent", "function": agent, "data": quiz([1])},
        "harness": {"name": "coding", "harness": ASK, "data": make_task(tmp_path / "task")},
    }
    espalier.train(mix(parts, rollout__problems=3, rollout__group_size=2, run__steps=1), out=tmp_path / "run")
    (row,) = metrics(tmp_path / "run")
    assert [row[f"parts/{name}/turns"] for name in parts] == [3, 1, 1]
    assert (row["unscored"], row["failed"], row["parts/harness/ended/agent_completed"]) == (0, 0, 2)
    assert weights_moved(tmp_path / "run")


ROWS = [*quiz(range(6), earns=1), *quiz(range(6, 12), earns=0), *quiz(range(12, 18))]
REVISITING = {"env__name": Quiz, "env__data": ROWS, "eval__fraction": 0, "rollout__revisit": 0.6}
REVISITING |= {"rollout__problems": 6, "rollout__group_size": 6, "run__steps": 5, "optim__lr": 1e-5}


@pytest.mark.parametrize(("revisit", "share"), [(0, 0.1), (0.5, 0.55)])
def test_revisits_take_their_share_of_the_groups(revisit, share):
    """One problem in ten has rewards that differ."""
    draws, places = Draws({"": 1}, revisit, 0, {}), []
    for number in range(2000):
        places.append(draws.start(number)[1])
        draws.finish(number, places[-1] % 10 == 0)
    assert sum(place % 10 == 0 for place in places) / 2000 == pytest.approx(share, abs=0.03)
    assert draws.finished_places(2000, ()) == {"": sorted(set(places))}


def test_only_problems_with_a_signal_are_revisited_and_that_survives_a_resume(tmp_path):
    espalier.train(config := tiny_config(**REVISITING), out=(run := tmp_path / "unbroken"))
    asked = [int(root.messages[1]["content"][8:-1]) for root in roots(run)]
    again = [n for n, count in Counter(asked[:18]).items() if count > 1]  # within the first pass
    assert again
    assert min(again) >= 12
    assert espalier.eval(run).details["trained_on"] == len(set(asked))
    last = roots(run)[-1]
    assert espalier.fork(run, 5, last.id).decisions[0].problem == last.problem
    for limit in (1e-6, 1e-6, None):
        espalier.train(config, {"run.time_limit": limit}, out=tmp_path / "resumed", resume=True)
    assert repeatable_metrics(tmp_path / "resumed") == repeatable_metrics(run)
    assert same_weights(weights(tmp_path / "resumed"), weights(run))
    assert weights_moved(run)


@pytest.mark.parametrize("staleness", [0, 1])
def test_a_rollback_forgets_what_later_groups_showed(tmp_path, staleness):
    def steps(count):
        for _ in range(count):
            trainer.skip(trainer.advantages(trees := trainer.rollout()))
            yield [tree.decisions[0].problem for tree in trees]

    parts = {"rows": {"name": Quiz, "data": ROWS}, "generated": Quiz}
    config = mix(parts, rollout__revisit=0.6, rollout__problems=4, rollout__staleness=staleness)
    with espalier.Trainer(config) as trainer:
        early = list(steps(2))
        trainer.save(tmp_path / "two")
        later = list(steps(3))
        trainer.load(tmp_path / "two")
        again = list(steps(3))
    assert again == later
    assert {id for step in early for id in step} & {id for step in later for id in step}


def test_a_mistyped_part_is_pointed_to_the_nearest():
    config = {"env": {"name": "mix", "parts": {"ag": {"name": WALK}, "pr": {"name": WALK}}}}
    with pytest.raises(InputError, match=r"no part agg\. Did you mean ag\? .* set env\.parts\.agg\.name"):
        load_config(config, ["env.parts.agg.weight=2"])
