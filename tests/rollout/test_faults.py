"""Whatever users' code does costs one episode, which counts against the model unless it had no part in it."""

import asyncio
import os
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import pytest

from espalier import Decision, Env, Observation, Outcome, Problem, Tree
from espalier.envs.protocol import Progress
from espalier.evaluate.score import score_trees
from espalier.rollout.agent import Agent
from espalier.rollout.batch import play_group
from espalier.rollout.context import RolloutContext
from espalier.rollout.event_loop import EventLoop
from espalier.rollout.hosting.env_host import EnvHost
from espalier.rollout.hosting.processes import ForkServer
from espalier.rollout.settings import RolloutSettings

from support.faults import ERRORS, FAULTS, HANGS, KINDS, ODD_NAME, SURROUNDINGS, Faulty


class InTurn(Agent):
    """Its episodes take the choices in turn."""

    async def reply(self, decision, observation, *_):
        choice = observation.choices[int(decision.id.split("/")[1]) % len(observation.choices)]
        return await super().reply(decision, observation, 0, None, choice)


def play(kind, env=None, groups=1, training=False, **rollout):
    settings = RolloutSettings(**{"group_size": 3, "timeout": 0.4, **rollout})
    env_host, own = EnvHost(settings.timeout, settings.workers, settings.isolate), kind.Settings(**env or {})
    shared = RolloutContext(lambda: kind(own), env_host, asyncio.Semaphore(99), (0,), Progress())

    async def play_all():
        problems = [Problem({}, str(index), index, training) for index in range(groups)]
        return await asyncio.gather(*(play_group(shared, InTurn(settings), p, p.seed) for p in problems))

    with closing(EventLoop()) as events, closing(env_host):
        return events.run(play_all())


def results(fault, place="step", style="plain", **settings):
    trees = play(KINDS[place], {"fault": fault, "place": place, "style": style}, **settings)
    (found,) = {tuple((e.reward, e.last.ending, e.last.success) for e in tree.episodes) for tree in trees}
    assert (found[0], found[2]) == ((2, "done", True), (-1, "done", False))
    return found[1]


@pytest.mark.parametrize(
    ("fault", "place", "style"),
    [
        *((fault, "step", "plain") for fault in HANGS),
        ("regex", "step", "blocking"),
        ("power", "reward", "plain"),
        ("sleep", "reward", "async"),
        ("sleep", "step", "async"),
        ("regex", "step", "task"),
        ("sleep", "tool", "plain"),
        ("sleep", "tool", "blocking"),
        ("native loop", "step", "blocking"),
    ],
)
def test_a_call_that_hangs_fails_its_episode(fault, place, style):
    assert results(fault, place, style) == (-1, "timeout", False)


@pytest.mark.parametrize("style", ["plain", "async", "task", "blocking"])
def test_whatever_a_call_raises_or_returns_fails_its_episode(style):
    for fault in ERRORS:
        assert results(fault, "step", style, timeout=20) == (-1, "error", False), fault


@pytest.mark.parametrize(("fault", "ending"), [("native loop", "timeout"), ("os exit", "error")])
def test_a_reward_that_takes_its_worker_down_costs_no_other_episode_or_group(fault, ending):
    assert results(fault, "reward", groups=1 if ending == "timeout" else 3) == (-1, ending, False)


def test_an_isolated_environment_survives_a_crash_and_its_bystanders_are_unscored():
    (tree,) = play(Faulty, {"fault": "killed"}, isolate=True, timeout=20)
    assert [(e.reward, e.last.ending) for e in tree.episodes] == [(2, "done"), (0, "error"), (None, "error")]


@pytest.mark.parametrize("fault", SURROUNDINGS)
@pytest.mark.parametrize("place", ["step", "reward", "tool"])
def test_a_fault_of_the_surroundings_is_unscored(fault, place):
    assert results(fault, place, timeout=20)[0] is None


def test_a_timeout_names_the_line_that_hung():
    assert "faults.py, line" in play(Faulty, {"fault": "regex"})[0].episodes[1].last.error


def test_a_failure_before_the_model_acts_is_unscored():
    (tree,) = play(Faulty, {"place": "reset"}, training=True)
    assert [episode.reward for episode in tree.episodes] == [None] * 3


def test_waiting_for_ever_is_timed_even_if_it_ignores_cancelling():
    class Deaf(Faulty):
        async def step(self, reply):
            for _ in range(2 * (reply.text == "b")):
                try:  # noqa: SIM105
                    await asyncio.Event().wait()
                except asyncio.CancelledError:
                    pass
            return Outcome(1.0)

    assert [(e.reward, e.last.ending) for e in play(Deaf)[0].episodes][:2] == [(1, "done"), (0, "timeout")]


def test_a_hang_is_timed_in_a_notebook_and_in_a_thread():
    async def cell():
        found = results("regex")
        await asyncio.sleep(0)  # its own loop still works
        return found

    with ThreadPoolExecutor(1) as pool:
        assert asyncio.run(cell()) == pool.submit(results, "regex").result() == (-1, "timeout", False)


@pytest.mark.parametrize("style", ["plain", "async", "blocking"])
def test_a_users_signal_is_not_taken_for_a_timeout(style, monkeypatch):
    """It comes once the call is under way, however long a worker takes to start."""
    pid = os.getpid()
    monkeypatch.setitem(FAULTS, "sleep", lambda: (os.kill(pid, signal.SIGUSR1), time.sleep(1e4)))
    previous = signal.signal(signal.SIGUSR1, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            results("sleep", style=style, timeout=60)
    finally:
        signal.signal(signal.SIGUSR1, previous)


def test_native_code_that_nothing_interrupts_ends_the_process_with_the_way_on():
    code = (
        "import itertools, espalier.base.calls as calls; calls._GRACE = 0.1;"
        "calls.Call('step', 0.1).run(sum, itertools.repeat(1))"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=60)
    assert (done.returncode, "rollout.isolate=true" in done.stderr) == (-signal.SIGKILL, True)


class Whereabouts(Faulty):
    def step(self, reply):
        return Outcome({}, metrics={"pid": os.getpid()})

    def score_group(self, problem, episodes, progress):
        time.sleep(0.05)
        return [{"pid": os.getpid()}] * len(episodes)


@pytest.mark.parametrize("workers", [0, 1, 3])
def test_rewards_run_in_so_many_workers_which_end_with_the_run(workers):
    lasts = [tree.episodes[0].last for tree in play(Whereabouts, groups=8, workers=workers, timeout=20)]
    others = {int(last.rewards["pid"]) for last in lasts} - {os.getpid()}
    assert ({last.metrics["pid"] for last in lasts}, len(others)) == ({os.getpid()}, workers)
    deadline = time.monotonic() + 20
    while any(Path(f"/proc/{pid}/cwd").exists() for pid in others):
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_blocking_episodes_wait_side_by_side(tmp_path):
    class Meeting(Faulty):
        def step(self, reply):
            (tmp_path / reply.text).touch()
            while len(list(tmp_path.iterdir())) < 3:
                time.sleep(0.01)
            return Outcome(1.0)

    assert play(Meeting, {"style": "blocking"}, timeout=20)[0].returns == [1] * 3


@pytest.mark.parametrize("place", ["step", "tool"])
def test_blocking_code_may_run_an_event_loop_of_its_own(place):
    class Client(KINDS[place]):
        def strike(self, *_):
            return asyncio.run(asyncio.sleep(0, 2.0))

    assert play(Client, {"style": "blocking"}, timeout=20)[0].returns == [2] * 3


def test_a_log_that_a_reward_keeps_open_loses_nothing(tmp_path):
    with (tmp_path / "log").open("w") as log:

        class Logged(Faulty):
            def score_group(self, problem, episodes, progress):
                log.write("group\n")

        log.write("start\n")
        play(Logged, groups=2, timeout=20)
    assert (tmp_path / "log").read_text().split() == ["start", "group", "group"]


def test_text_that_is_not_unicode_is_spelt_out():
    class Listing(Env):
        def reset(self, problem):
            return Observation([{"role": "user", "content": ODD_NAME}], choices=["a"])

        def step(self, reply):
            raise FileNotFoundError(ODD_NAME)

    first = play(Listing)[0].decisions[0]
    assert (first.messages[0]["content"], r"caf\udce9" in first.error) == (r"caf\udce9.txt", True)


def alone(number, reward, success=None, ending="done", error=None):
    rewards = None if reward is None else {"reward": reward}
    last = Decision(id="0", problem=str(number), rewards=rewards, success=success, ending=ending, error=error)
    return Tree([last])


@pytest.mark.parametrize(
    ("episodes", "score", "n"),
    [
        ([(1,)] * 21 + [(0, None, "error", "ValueError")] * 19, 21 / 40, 40),
        ([(-4,), (-2,), (0, None, "error", "ValueError")], -10 / 3, 3),
        ([(1, True)] * 3 + [(0, None, "timeout", "too long")] * 3, 0.5, 6),
        ([(1, True), (0, False), (None, None, "error", "down")], 0.5, 2),
        ([(1, True)] + [(0, False)] * 4 + [(1,)] * 7, 1 / 5, 5),
        ([(1, True), (0, False), (0, None, "turns")], 1 / 3, 3),
        ([(1, True)] + [(0,)] * 3, 1 / 4, 4),
        ([(0, None, "error", "ValueError")] * 2, None, 0),
    ],
)
def test_what_counts_in_a_score(episodes, score, n):
    found = score_trees([alone(number, *episode) for number, episode in enumerate(episodes)])
    assert (found.score, found.n) == (pytest.approx(score), n)


@pytest.mark.parametrize(
    ("returns", "line"),
    [([0, 0], "0 mean return over 2"), ([0, 1], "0.5 (-5.853 to 6.853) mean return over 2")],
)
def test_equal_returns_are_shown_without_an_interval(returns, line):
    assert str(score_trees([alone(number, reward) for number, reward in enumerate(returns)])) == line


def test_workers_keep_no_connection_of_a_server_open():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        client, (accepted, _) = socket.create_connection(listener.getsockname(), 60), listener.accept()
        with client, closing(ForkServer(Faulty, 60)):
            accepted.close()
            assert client.recv(1) == b""
