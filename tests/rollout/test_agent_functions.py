"""An agent that a user already has: what is recorded of it, and what its faults cost."""

import asyncio
import itertools
import os
import re
import signal
import time
import urllib.error
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

import espalier
from espalier import InputError, Outcome, RunStopped, Unscored
from espalier.chat import ToolCall, render_tool_call
from espalier.envs import agent_function
from espalier.rollout.functions.warnings import FunctionWarnings

from support.functions import Dice, ask, message, play
from support.runs import metrics, tiny_config, weights_moved

TOOLS = [{"type": "function", "function": {"name": "look", "parameters": {"type": "object"}}}]
ROWS = [{"question": f"Question {number // 2}", "id": number} for number in range(24)]


def user(text):
    return {"role": "user", "content": text}


def planner_and_writer(row, llm):
    plan = ask(llm, row["question"], "Plan.", response_format={"type": "json_object"})
    history = [user(plan), message(llm, plan, "Write."), user("Again")]
    drafts = [ask(llm, history, "Write."), ask(llm, [user("In short"), *history[1:]], "Write.")]
    ask(llm.untrained, str(drafts), "Judge.")
    return Outcome({"sum": sum(str(drafts).encode()) % 7}, success=len(plan) > 6, metrics={"calls": 5})


def test_a_run_trains_every_call_but_those_set_aside_and_resumes_and_is_scored_and_forked(tmp_path):
    config = tiny_config(env__name="agent", env__function=planner_and_writer, env__data=ROWS)
    config |= {"rollout.group_size": 2, "eval.episodes": 2, "eval.before": False, "run.save_every": 1}
    with espalier.Trainer(config, out=(whole := tmp_path / "whole")) as trainer:
        problems = trainer.problems.parts[""]
        trained, held = ({p.content["question"] for p in one} for one in (problems.pool, problems.validation))
        assert (len(trained), len(held), trained & held) == (11, 1, set())
        for _ in range(2):
            row = trainer.update(credit := trainer.advantages(trees := trainer.rollout()))
        calls = trees[0].episodes[0].decisions
        assert [call in credit for call in calls] == [True, True, True, True, False]
        assert [call.extends for call in calls] == [None, None, calls[1], None, None]
        assert (row["turns"], row["env/calls"], row["completed"]) == (5, 5, 1)
        assert (calls[0].text[0], bool(calls[0].allowed), row["logprob_gap"] < 1e-4) == ("{", True, True)
        siblings = trainer.fork(calls[2], count=2)
        assert [(one.parent, list(one.context)) for one in siblings] == [
            (calls[1].id, [*calls[2].context])
        ] * 2
        assert len({tuple(one.tokens) for one in (calls[2], *siblings)}) == 3
    assert weights_moved(whole)

    espalier.train(config, {"run.steps": 1, "eval.episodes": 2}, out=(parts := tmp_path / "parts"))
    espalier.train(config, out=parts, resume=True)
    first, second = (espalier.read_trees(next(run.glob("traces/*2.parquet"))) for run in (whole, parts))
    assert [d.text for t in first for d in t.decisions] == [d.text for t in second for d in t.decisions]
    assert metrics(parts)[-1]["eval/n"] == 2

    forked = espalier.fork(parts, 2, "0/1/2", reply="Typed").decisions  # as the viewer does
    assert [d.turn for d in forked] == [1, 2, 3, 4, 5]
    assert (forked[1].text, forked[2].extends, forked[-1].ending) == ("Typed", forked[1], "done")


def test_the_order_of_arrival_changes_nothing():
    async def agent(row, llm):
        async def call(number):
            await asyncio.sleep(0.02 * row["delays"][number])
            return await asyncio.to_thread(ask, llm, "Same" if number else "Other", seed=number)

        return len(await asyncio.to_thread(ask, llm, str(await asyncio.gather(*map(call, range(3))))))

    def play_with(delays):
        return play(agent, [{"delays": delays}], Dice(is_ready=lambda _, requests: len(requests) >= 3))[0]

    trees = map(play_with, ([0, 1, 2], [2, 1, 0]))
    first, second = ([(d.id, d.messages, d.text) for d in tree.decisions] for tree in trees)
    assert first == second
    assert len({text for _, _, text in first}) == 4


def test_equal_requests_draw_apart_and_episodes_share_no_globals():
    shared = {}

    def agent(row, llm):
        shared["llm"] = llm
        with ThreadPoolExecutor() as pool:
            return len(set(pool.map(lambda _: ask(shared["llm"], "Go", seed=llm.seed, temperature=0), "ab")))

    policy = Dice(is_ready=lambda _, requests: len(requests) == 8)  # so they must all be in play at once
    (tree,) = play(agent, policy=policy, group_size=4)
    assert [(len(episode.decisions), episode.reward) for episode in tree.episodes] == [(2, 2)] * 4
    assert len({request.seed for request in policy.requests}) == 8


@pytest.mark.parametrize(("processes", "free", "used"), [(3, 0, 3), (None, 6 * 10**8, 2)])
def test_episodes_share_as_many_processes_as_the_setting_or_the_memory_allows(
    monkeypatch, processes, free, used
):
    monkeypatch.setattr(agent_function, "free_bytes", lambda: free)
    (tree,) = play(lambda row, llm: ask(llm, "Go") and os.getpid(), processes=processes, group_size=5)
    assert (len(tree.returns), len(set(tree.returns))) == (5, used)


def test_a_function_spells_columns_as_it_likes():
    def agent(row, llm):
        ask(llm, row["Gold SQL"])
        return (row.get("gold_sql"), row.get("other", 1), "Gold SQL" in row, "other" in row) == ("a", 1, 1, 0)

    assert play(agent, [{"gold sql": "a"}])[0].returns == [1]


def test_a_history_goes_on_from_the_sampled_ids_only_while_it_is_unchanged():
    def agent(row, llm):
        said = message(llm, "Go", tools=TOOLS)
        result = {"role": "tool", "tool_call_id": said["tool_calls"][0]["id"], "content": "Seen"}
        ask(llm, [user("Go"), said, result], tools=TOOLS)
        said["tool_calls"][0]["function"]["arguments"] = '{"at": "cut"}'
        ask(llm, [user("Go"), said, result], tools=TOOLS)
        for _ in range(3):  # a harness would be ended here
            stopped = message(llm, "Chat", tools=TOOLS, stop="Two")
        ask(llm, [user("Chat"), stopped, user("More")], tools=TOOLS)
        return 1

    call = render_tool_call(ToolCall("look", {"at": "everything"}))
    policy = Dice(lambda prompt, _: "One Two" if "Chat" in prompt else call)
    first, kept, edited, *_, last = play(agent, policy=policy)[0].decisions
    assert (kept.extends, edited.extends, last.turn, last.rewards) == (first, None, 7, {"reward": 1})
    assert ("everything" in policy.text(edited), '"cut"' in policy.text(edited)) == (False, True)
    assert "Two" not in policy.text(last)


def faulty(row, llm):
    match row["fault"]:
        case "raises at once":
            raise KeyError("key")
        case "never calls":
            return 1
        case "sets all aside":
            return len(ask(llm.untrained, "Go"))
        case "is refused":
            with suppress(urllib.error.HTTPError):
                ask(llm, "word " * 200)
            return 1
    reply = ask(llm, "Go", max_tokens=9 if row["fault"] == "waits for the model" else None)
    match row["fault"]:
        case "raises":
            raise ValueError(reply)
        case "is unscored":
            raise Unscored("The service is down")
        case "sleeps":
            time.sleep(60)
        case "awaits":
            return asyncio.sleep(60)
        case "ignores signals":
            signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
            time.sleep(60)
        case "crashes":
            os._exit(1)
        case "returns text":
            return reply
        case "returns NaN":
            return float("nan")
        case "returns nothing":
            return None
        case "overflows":
            ask(llm, "word " * 200)
        case "talks on":
            while True:
                ask(llm, "Go")
    return -1


FAULTS = {  # the return, the ending and the error
    "waits for the model": (-1, "done", None),
    "raises at once": (None, "error", r"^The agent function raised KeyError: 'key' \(.*, line \d+\)"),
    "never calls": (None, "error", "no reply from the model. Give its client llm.base_url"),
    "sets all aside": (None, "error", "all its calls through llm.untrained"),
    "is refused": (None, "error", "was refused: .*maximum context length"),
    "raises": (0, "error", "raised ValueError"),
    "is unscored": (None, "error", "The service is down"),
    "sleeps": (0, "timeout", r"longer than rollout.timeout=3 seconds \(.*test_agent_functions.py, line"),
    "awaits": (0, "timeout", "longer than rollout.timeout"),
    "ignores signals": (0, "timeout", "longer than rollout.timeout"),
    "crashes": (0, "error", "ended its worker process"),
    "returns text": (0, "error", r"returned '\d+', but must return a number"),
    "returns NaN": (0, "error", "is nan"),
    "returns nothing": (0, "error", "returned None"),
    "overflows": (0, "context", "HTTP Error 400"),
    "talks on": (0, "turns", "HTTP Error 400"),
}


def test_a_fault_costs_one_episode_and_the_models_time_is_not_the_functions():
    rows = [{"fault": fault} for fault in FAULTS]
    polls = itertools.count()
    policy = Dice(is_ready=lambda request, _: request.max_tokens != 9 or next(polls) > 400)  # over 4 seconds
    trees = play(faulty, rows, policy, timeout=3, processes=len(rows), context=100, max_turns=2)
    for (fault, (reward, ending, error)), tree in zip(FAULTS.items(), trees, strict=True):
        (episode,) = tree.episodes
        assert (episode.reward, episode.last.ending) == (reward, ending), (fault, episode.last.error)
        assert re.search(error or "^$", episode.last.error or ""), fault


def test_a_refusal_that_the_function_swallows_is_told(caplog):
    def agent(row, llm):
        with suppress(urllib.error.HTTPError):
            ask(llm, ask(llm, "Go") * 200)
        return 0

    FunctionWarnings().see(play(agent, context=100)[0])
    assert "went on after one of its requests was refused: This model's maximum context" in caplog.text


def test_a_failing_sampler_ends_the_step():
    with pytest.raises(ZeroDivisionError):
        play(faulty, [{"fault": "none"}], Dice(lambda *_: 1 / 0))


@pytest.mark.parametrize(
    ("changes", "error", "said"),
    [
        ({"env.function": lambda row: 1}, InputError, r"Write `def agent\(row, llm\):`"),
        ({"env.function": "nowhere.py:agent"}, InputError, "there is no file"),
        ({"rollout.player": "random", "loss.name": "supervised"}, InputError, "takes its own turns"),
        ({"env.function": lambda row, llm: 1}, RunStopped, "2 of 2 episodes .* Give its client llm.base_url"),
        ({"env.data": [{"fault": "returns text"}]}, RunStopped, "steps 1 to 3 failed.*must return a number"),
    ],
)
def test_a_run_that_cannot_learn_says_why(tmp_path, changes, error, said):
    config = tiny_config(env__name="agent", env__function=faulty, env__data=[{"fault": "none"}], run__steps=4)
    with pytest.raises(error, match=said):
        espalier.train(
            config | {"rollout.problems": 1, "rollout.group_size": 2} | changes, out=tmp_path / "a"
        )
    assert (tmp_path / "a").exists() == (error is RunStopped)
