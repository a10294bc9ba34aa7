import asyncio
import json
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import httpx
import pytest
from openenv.core.generic_client import GenericEnvClient
from websockets.exceptions import WebSocketException
from websockets.sync.client import connect

import espalier
from espalier import Problem, Reply
from espalier.envs.cricket.env import Cricket
from espalier.envs.remote import Remote

from support.rollouts import play
from support.runs import metrics, tiny_config
from support.servers import openenv_python, running, serving
from support.teams import decisions

OPENENV = Path(sys.executable).with_name("openenv")


@pytest.fixture(scope="module")
def url():
    with serving("env", "serve", "cricket", "env.overs=2", "--max-sessions", 32) as (url, _):
        yield url


def openenv(*words, cwd=None):
    done = subprocess.run(
        [openenv_python(), OPENENV, *map(str, words)], capture_output=True, text=True, cwd=cwd
    )
    assert done.returncode == 0, done.stdout + done.stderr


def hosted(app, folder):
    return running(openenv_python(), "-m", "uvicorn", app, "--port", 0, cwd=folder)


def test_the_official_check_passes_on_the_running_server(url):
    openenv("validate", "--url", url)


def test_the_official_client_plays_32_matches_at_once_and_a_33rd_is_refused(url):
    async def match(seed, all_in, turned_away):
        twin = Cricket(Cricket.Settings(overs=2))
        seen = twin.reset(Problem({"seed": seed}, ""))
        async with GenericEnvClient(url) as client:
            result = await client.reset(seed=seed)
            await all_in.wait()
            await turned_away.wait()
            while not result.done:
                assert result.observation["messages"] == seen.chat
                text = twin.scripted("expert", seen, None)
                result, outcome = await client.step({"text": text}), twin.step(Reply(text, "", text))
                seen = outcome.observation
                assert (result.observation["rewards"], result.done) == (outcome.reward, seen is None)
            return twin.game.match.innings[0].runs

    async def all_matches():
        all_in, turned_away = asyncio.Barrier(33), asyncio.Event()
        matches = asyncio.gather(*(match(seed, all_in, turned_away) for seed in range(32)))
        await asyncio.wait_for(all_in.wait(), 60)
        with pytest.raises(RuntimeError, match="CAPACITY_REACHED"):
            async with GenericEnvClient(url) as late:
                await late.reset()
        turned_away.set()
        return await matches

    assert len(set(asyncio.run(all_matches()))) > 10


def test_tool_actions_bad_messages_and_an_oversized_one(url):
    with connect(url.replace("http", "ws") + "/ws", proxy=None) as socket:

        def send(kind, **data):
            socket.send(json.dumps({"type": kind, "data": data}))
            return json.loads(socket.recv())["data"]

        assert "Send reset first" in send("step", text="")["message"]
        assert "from 1 to 50" in send("reset", problem={"seed": 1, "overs": 10**6})["message"]
        assert "but not overs" in send("reset", overs=20)["message"]
        send("reset", seed=1)
        assert len(send("step", type="list_tools")["observation"]["tools"]) == 14
        assert send("step", nonsense=1)["code"] == "VALIDATION_ERROR"
        tossed = send(
            "step", type="call_tool", tool_name="call_toss", arguments={"call": "heads", "decision": "bat"}
        )
        assert tossed["observation"]["fields"]["balls_left"] == 12
        with pytest.raises(WebSocketException):
            send("step", text="x" * 3_000_000)
    assert httpx.get(f"{url}/health", timeout=60).json() == {"status": "healthy"}
    assert httpx.post(f"{url}/step", json={"action": {}}, timeout=60).status_code == 400


def test_without_a_token_other_sites_are_kept_out(url):
    for headers in ({"Origin": "http://elsewhere.test"}, {"Host": "elsewhere.test"}):
        assert httpx.get(f"{url}/schema", headers=headers, timeout=60).status_code == 403


def test_the_bench_is_the_same_by_url(url, command):
    local, remote = (
        command("cricket", "bench", "--captain", "expert", "--matches", 2, *more)
        for more in ([], ["--url", url])
    )
    assert (local[:2], local[1].count("[END]")) == (remote[:2], 2)
    assert "other settings" in command("cricket", "bench", "env.wickets=9", "--url", url)[2]


def test_an_episode_that_a_limit_cuts_short_earns_the_same_by_url(url):
    here, there = (
        play(kind, env, {"seed": 1}, group_size=1, max_turns=2, max_tokens=1).episodes[0]
        for kind, env in ((Cricket, {"overs": 2}), (Remote, {"url": url}))
    )
    assert (there.parts, there.last.success) == (here.parts, False)
    assert here.parts["result"] < 0


def test_training_by_url_with_forks_and_few_slots_sees_the_same_episodes(tmp_path, monkeypatch):
    config = tiny_config(credit="fork", rollout__fork_turns=3, run__steps=1, eval__episodes=0)
    espalier.train(config, out=tmp_path / "local")
    with serving("env", "serve", "support.envs:Walk", "--max-sessions", 3, ESPALIER_TOKEN="s3cret") as (
        url,
        _,
    ):
        remote = config | {"env.name": "openenv", "env.url": url.replace("http", "ws")}
        with pytest.raises(espalier.InputError, match="401"):
            espalier.check(remote)
        monkeypatch.setenv("WALK_KEY", "s3cret")
        espalier.train(remote | {"env.key_variable": "WALK_KEY"}, out=tmp_path / "remote")
    local, by_url = (decisions(tmp_path / name, "agent") for name in ("local", "remote"))
    assert [(d.id, d.messages) for d in by_url] == [(d.id, d.messages) for d in local]
    assert all(d.rewards == {"reward": d.text == "a"} for d in by_url)


@pytest.mark.parametrize("written", ["wss://a.test/env", "wss://a.test/env/ws/", "https://a.test/env/"])
def test_an_address_may_be_written_as_a_websockets(written):
    assert Remote.Settings(url=written).url == "https://a.test/env"


def test_an_outcomes_feedback_crosses_the_server():
    async def feedback_at(url):
        env = Remote(Remote.Settings(url=url))
        await env.reset(Problem({}, "", 1))
        outcome = await env.step(Reply("b"))
        await env.close()
        return outcome.feedback

    with serving("env", "serve", "support.envs:CoachedWalk", "env.turns=1") as (url, _):
        assert asyncio.run(feedback_at(url)) == "Not b<|im_end|>"


def test_a_dropped_connection_costs_its_episode():
    with serving("env", "serve", "support.envs:Walk") as (url, server):

        def reply(observation):
            server.kill()
            with suppress(httpx.TransportError):  # its fork ends just after the process that stands for it
                while True:
                    httpx.get(f"{url}/health", timeout=60)
            return "a"

        with pytest.raises(espalier.InputError, match=f"The server {url} failed"):
            espalier.play("openenv", [f"env.url={url}"], reply=reply)


def test_a_connection_that_is_cut_between_turns_is_not_opened_again(url):
    async def play():
        env = Remote(Remote.Settings(url=url))
        await env.reset(Problem({}, "", 1))
        await env._client._ws.close()
        with pytest.raises(espalier.Unscored, match="failed"):
            await env.step(Reply("a"))
        await env.close()

    asyncio.run(play())


def test_a_step_that_hangs_holds_up_neither_the_server_nor_another_episode():
    with serving("env", "serve", "support.faults:Stuck") as (url, server):
        address = url.replace("http", "ws") + "/ws"
        with connect(address, proxy=None) as stuck, connect(address, proxy=None) as other:
            for socket, text in ((stuck, "b"), (other, "a")):
                socket.send(json.dumps({"type": "reset", "data": {"seed": 1}}))
                socket.recv(timeout=30)
                socket.send(json.dumps({"type": "step", "data": {"text": text}}))
            assert json.loads(other.recv(timeout=30))["data"]["reward"] == 2
            assert httpx.get(f"{url}/health", timeout=60).status_code == 200
            server.terminate()
            server.wait(30)


def test_a_step_trains_against_the_environment_that_openenv_ships(tmp_path):
    # With no program on the path, `init` leaves out its lock file, which would need the network.
    subprocess.run(
        [openenv_python(), OPENENV, "init", "echo"],
        cwd=tmp_path,
        env={"PATH": ""},
        capture_output=True,
        check=True,
    )
    with hosted("echo.server.app:app", tmp_path) as (url, _):
        config = tiny_config(
            env__name="openenv", env__url=url, env__system="Say much.", rollout__max_turns=2, run__steps=1
        )
        espalier.train(
            config | {"rollout.concurrency": 1, "credit": "fork", "rollout.fork_turns": 2},
            out=tmp_path / "run",
        )
    (row,) = metrics(tmp_path / "run")
    assert (row["unscored"], row["episodes"], row["grad_norm"] > 0) == (0, 16, True)
    first = decisions(tmp_path / "run", "agent")[0]
    assert (first.messages[0]["content"], first.rewards["reward"]) == (
        "Say much.",
        pytest.approx(0.1 * len(first.text.strip())),
    )


def test_a_space_validates_and_serves_from_its_own_folder_without_torch(tmp_path, command):
    espalier.init("prompts", out=tmp_path / "project")
    assert command("env", "space", tmp_path / "project/config.yaml", "--out", tmp_path / "space")[0] == 0
    (tmp_path / "project").rename(tmp_path / "gone")
    openenv("validate", tmp_path / "space", "--level", "static")
    needed = (tmp_path / "space/requirements.txt").read_text()
    assert ("openenv" in needed, "torch" in needed) == (True, False)
    (tmp_path / "space/torch.py").write_text("raise ImportError")
    with hosted("server.app:app", tmp_path / "space") as (url, _):
        (outcome,) = espalier.play("openenv", [f"env.url={url}"], reply=lambda _: "Paris")
    assert outcome.reward == {"correct": 1, "brief": 1}
