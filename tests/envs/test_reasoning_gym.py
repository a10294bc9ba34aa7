import asyncio
import inspect
import random
import re
from contextlib import closing
from random import Random

import numpy as np
import pytest

from espalier import InputError, Problem, Reply
from espalier.config.model import load_config
from espalier.envs.reasoning import grader
from espalier.envs.reasoning.env import ReasoningGym, ReasoningSettings
from espalier.rollout.event_loop import EventLoop
from espalier.training.preflight import check_inputs

from support.runs import tiny_config
from support.teams import needs_sandbox


def started(task, training=True, **settings):
    env = ReasoningGym(ReasoningSettings(task=task, **settings))
    problem = Problem(env.generate(3), "", training=training)
    return env, env.reset(problem), problem.content.values["answer"]


def said(env, text):
    return asyncio.run(env.step(Reply(text, answer=text)))


@pytest.mark.parametrize("episodes", [10, 70])
def test_a_held_out_question_is_never_trained_on_under_another_seed(episodes):
    """There are only 100 questions, each under millions of seeds."""
    task = {"name": "reasoning-gym", "task": "products", "options": {"max_digits": 1}}
    with closing(EventLoop()) as events:
        problems = check_inputs(load_config(tiny_config(eval__episodes=episodes), {"env": task}), events)
        trained, hits = problems.parts[""].for_step(1, 200)
    held, met = ({one.content.values["question"] for one in own} for own in (problems.validation, trained))
    assert (len(held), held & met) == (episodes, set())
    assert hits


def test_partial_credit_is_a_reward_and_no_success():
    env, seen, answer = started("gcd")
    partly = said(env, f"<answer>{answer}{'!' * len(answer)}</answer>")
    assert (partly.reward, partly.success) == (0.5, False)
    for text in (env.scripted("oracle", seen, Random(0)), f"<answer>0</answer> <answer> {answer}", answer):
        assert (said(env, text).reward, said(env, text).success) == (1, True)
    strict = said(started("gcd", partial_credit=False)[0], answer + "!" * len(answer))
    assert (strict.reward, strict.metrics) == (0, {"score": 0.5})


def test_a_prefill_is_no_part_of_the_answer_and_the_baselines_use_it():
    env, seen, answer = started("gcd", system="", prefill="It is", options={"max_value": 9})
    assert said(env, f"It is {answer}").success
    assert [message["role"] for message in seen.chat] == ["user"]
    assert env.scripted("most_common", seen, Random(0)) in ("It is 1", "It is 2", "It is 3")
    assert len({env.scripted("random", seen, Random(seed)) for seed in range(20)}) > 2


def test_a_task_that_seeds_numpy_leaves_the_users_draws_alone():
    before = random.getstate(), np.random.get_state()[1].tolist()
    for task in ("pool_matrix", "list_functions"):
        assert started(task)[1] == started(task)[1]
    assert (random.getstate(), np.random.get_state()[1].tolist()) == before


@needs_sandbox
def test_a_grader_that_evaluates_the_reply_does_so_in_the_sandbox(tmp_path):
    env, _, answer = started("spiral_matrix", limits={"seconds": 3})
    assert said(env, answer).success
    as_code = f"[int(x) for x in {answer!r}.split()]"
    assert 0 < said(env, as_code).reward < 1  # so it was evaluated
    assert said(env, f"open({str(tmp_path / 'mark')!r}, 'w') and {as_code}").reward == 0
    assert said(env, "__import__('os')._exit(0)").reward == 0
    assert not (tmp_path / "mark").exists()


@needs_sandbox
def test_every_grader_of_another_version_runs_in_the_sandbox(monkeypatch):
    env, _, answer = started("gcd")
    here = [said(env, text) for text in (answer, f"{answer}.", "")]
    monkeypatch.setattr(grader, "CHECKED_VERSION", "0")
    runs, run = [], grader.run_grader
    monkeypatch.setattr(grader, "run_grader", lambda *arguments: runs.append(1) or run(*arguments))
    assert ([said(env, text) for text in (answer, f"{answer}.", "")], len(runs)) == (here, 3)


def test_the_list_of_graders_that_evaluate_is_that_of_the_pinned_version():
    from reasoning_gym.factory import DATASETS

    calls = re.compile(r"\b(eval|exec|parse_expr|sympify)\((?!entry\[)")
    found = {
        name for name, (kind, _) in DATASETS.items() if calls.search(inspect.getsource(kind.score_answer))
    }
    assert (grader._version(), found) == (grader.CHECKED_VERSION, grader.EVALUATING)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"task": "chainsum"}, "Did you mean chain_sum"),
        ({"task": "gcd", "options": {"seed": 1}}, "seed is not among the options"),
        ({"task": "gcd", "options": {"min_value": 0}}, "refuses its options: AssertionError"),
        ({"task": "composite"}, "Use env.name=mix"),
        ({"task": "ransom_note"}, "PYTHONHASHSEED=0"),
    ],
)
def test_bad_input(settings, message, monkeypatch):
    monkeypatch.delenv("PYTHONHASHSEED", raising=False)
    with pytest.raises(InputError, match=message):
        ReasoningGym(ReasoningSettings(**settings)).check(training=True)
