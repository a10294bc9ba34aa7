import sys
from pathlib import Path
from random import Random

import numpy as np
import pytest
import yaml

from espalier.base.errors import InputError
from espalier.base.plugins import load_object
from espalier.base.settings import parse_settings
from espalier.envs.gym import Gym
from espalier.envs.gym.text import from_ansi, from_value
from espalier.envs.protocol import Problem, Reply

pytest.importorskip("gymnasium")

WORLDS = """
import gymnasium
from gymnasium import spaces

class Echo(gymnasium.Env):
    closed = 0

    def __init__(self, word="apple"):
        self.word, self.action_space = word, spaces.Text(8)

    def reset(self, *, seed=None, options=None):
        return f"Say {self.word}.", {}

    def step(self, action):
        right = action == self.word
        return f"Not {action}.", int(right), right, False, {"is_success": right}

    def close(self):
        Echo.closed += 1

def dial():
    world = Echo(word=-1)
    world.action_space = spaces.Discrete(3, start=-1)
    return world

class Broken(Echo):
    def reset(self, *, seed=None, options=None):
        raise KeyError("map")
"""


@pytest.fixture
def worlds(tmp_path):
    (tmp_path / "worlds.py").write_text(WORLDS)
    return tmp_path / "worlds.py"


def make(**values):
    return Gym(parse_settings(Gym.Settings, values, "env"))


def start(seed=0, **values):
    env = make(**values)
    return env, env.reset(Problem({"seed": seed}, "id", seed=seed))


def seen(observation):
    return observation.chat[-1]["content"]


def test_the_example_can_be_won():
    values = yaml.safe_load((Path(__file__).parents[2] / "examples/gym/config.yaml").read_text())["env"]
    del values["name"]
    env, first = start(**values)
    assert first.chat == [
        {"role": "system", "content": values["system"]},
        {"role": "user", "content": "[red:S]FF\nFFH\nFFG"},
    ]
    assert first.choices == ("left", "down", "right", "up")
    outcomes = [env.step(Reply(move)) for move in ("down", "right", "down", "right")]
    assert outcomes[1].observation.chat == [{"role": "user", "content": "  (Right)\nSFF\nF[red:F]H\nFFG"}]
    assert [outcome.reward for outcome in outcomes] == [0, 0, 0, 1]
    assert (outcomes[-1].observation, outcomes[-1].success) == (None, None)


def test_an_episode_depends_on_its_seed_alone():
    def replay(seed):
        env, first = start(seed, id="CartPole-v1")
        return [seen(first), *(seen(env.step(Reply(action)).observation) for action in "0101")]

    assert replay(2**62) == replay(2**62) != replay(1)


def test_the_render_can_be_turned_off():
    assert seen(start(id="FrozenLake-v1", options={"render_mode": None})[1]) == "0"


@pytest.mark.parametrize("values", [{"max_turns": 2}, {"options": {"max_episode_steps": 2}}])
def test_turn_limits(values):
    env, _ = start(id="CartPole-v1", **values)
    assert [env.step(Reply(action)).observation is None for action in "01"] == [False, True]


def test_text_actions_are_the_answer_without_the_thinking(worlds):
    env, first = start(id=f"{worlds}:Echo", options={"word": "pear"})
    assert (first.chat, first.choices) == ([{"role": "user", "content": "Say pear."}], None)
    assert env.scripted("random", first, Random(1)) == env.scripted("random", first, Random(1))
    assert env.scripted("random", first, Random(1)) != env.scripted("random", first, Random(2))
    wrong = env.step(Reply("fig", answer="fig"))
    assert (seen(wrong.observation), wrong.success) == ("Not fig.", None)
    right = env.step(Reply("<think>Easy.</think>pear", answer="pear"))
    assert (right.reward, right.success) == (1, True)


def test_a_factory_with_actions_that_do_not_start_at_zero(worlds):
    env, first = start(id=f"{worlds}:dial")
    assert first.choices == ("-1", "0", "1")
    assert env.scripted("random", first, Random(0)) in first.choices
    with pytest.raises(InputError, match="is not an action"):
        env.step(Reply("2"))
    assert env.step(Reply("-1")).success is True


def test_every_world_is_closed_once(worlds):
    env, _ = start(id=f"{worlds}:Echo")
    env.close()
    env.close()
    env.check(training=True)
    assert load_object(f"{worlds}:Echo", "env.id").closed == 2


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"id": "FrozenLak-v1"}, "Did you mean FrozenLake-v1"),
        ({"id": "Pendulum-v1"}, "has a Box action space"),
        ({"id": "FrozenLake-v1", "actions": ["left", "right"]}, "has 2 names, but FrozenLake-v1 has 4"),
        ({"id": "CartPole-v1", "actions": ["left", "left"]}, "name of its own"),
        ({"id": "FrozenLake-v1", "options": {"slipery": False}}, "slipery.*env.options"),
        ({"id": "FrozenLake-v1", "data": "rows.csv"}, "Remove env.data"),
        ({"id": "{worlds}:Echo", "actions": ["a"]}, "Remove env.actions"),
        ({"id": "{worlds}:Broken"}, r"KeyError.*worlds\.py, line"),
        ({"id": "{worlds}"}, r"file\.py:Name"),
        ({"id": "collections:Counter"}, r"must make a gymnasium\.Env"),
    ],
)
def test_unusable_settings(worlds, values, message):
    with pytest.raises(InputError, match=message):
        make(**values | {"id": values["id"].format(worlds=worlds)}).check(training=True)


def test_a_missing_extra_gives_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "gymnasium", None)
    with pytest.raises(InputError, match="pip install gymnasium"):
        make(id="FrozenLake-v1").check(training=True)


@pytest.mark.parametrize(
    ("screen", "text"),
    [
        ("|\x1b[43m \x1b[0m|\x1b[34;1mB\x1b[0m:\n\n", "|[yellow: ]|[blue:B]:"),
        ("\x1b[2J\x1b[1mbold\x1b[m \x1b[91ma\x1b[39mb", "bold [red:a]b"),
        ("\x1b[38;5;0ma\x1b[48;2;1;2;3mb\x1b[0m\x1b[7mc", "[colour 0:a][colour 1/2/3:b][inverse:c]"),
    ],
)
def test_colours_are_named(screen, text):
    assert from_ansi(screen) == text


def test_numbers_are_compact():
    value = {"at": np.array([[0.123456, 12345.6]], np.float32), "hand": (np.int64(11), True), "note": "hi"}
    assert from_value(value) == "at: [[0.1235, 12346]]\nhand: [11, True]\nnote: hi"
    with pytest.raises(InputError, match="describes its state in text"):
        from_value(np.zeros((96, 96, 3)))
