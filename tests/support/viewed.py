"""A short run of each kind that the viewer shows."""

import json
import urllib.error
from contextlib import suppress
from typing import Literal

from espalier import Outcome, ToolEnv, tool
from espalier.chat import ToolCall, render_tool_call
from espalier.chat.messages import call_message

from support.coding import ASK, make_task
from support.functions import message
from support.models import tiny_model
from support.runs import tiny_config
from support.teams import needs_sandbox, team_config, write_rows


def calls(*named):
    return "\n".join(render_tool_call(ToolCall(name, arguments)) for name, arguments in named)


class Larder(ToolEnv):
    """Its script makes four calls, then three of which the second ends the episode."""

    def generate(self, seed):
        return {"order": seed % 1000}

    def start(self, problem):
        self.basket = []
        return f"Fetch order {problem.content['order']}."

    @tool
    def take(self, thing: Literal["tea", "jam", "egg", "ham"]):
        """Take it."""
        self.basket.append(thing)
        return f"{thing} is number {len(self.basket)}"

    @tool
    def pay(self):
        """Pay."""
        return Outcome(len(self.basket) / 4, success=bool(self.basket))

    def answer(self, reply):
        return Outcome(0, success=False)

    def scripted(self, player, observation, rng):
        takes = [("take", {"thing": thing}) for thing in ("tea", "jam", "egg", "ham")]
        return calls(takes[0], ("pay", {}), takes[1]) if self.basket else calls(*takes)


def fetching_agent(row, llm):
    """It calls tools until it is refused."""
    messages = [{"role": "user", "content": row["prompt"]}]
    with suppress(urllib.error.HTTPError):
        while True:
            messages.append(
                reply := message(llm, messages, tools=[Larder.take.schema], tool_choice="required")
            )
            messages.append(
                {
                    "role": "tool",
                    "tool_call_id": reply["tool_calls"][0]["id"],
                    "content": f"Shelf {len(messages)}",
                }
            )
    return float("tea" in json.dumps(messages))


def conversation(number):
    asked = [call_message(id, "take", {"thing": thing}) for id, thing in (("a", "tea"), ("b", "jam"))]
    messages = [
        {"role": "user", "content": f"Fetch order {number}."},
        {"role": "assistant", "content": "", "tool_calls": asked},
        {"role": "tool", "tool_call_id": "b", "content": "Jam taken"},
        {"role": "tool", "tool_call_id": "a", "content": "Tea taken"},
        {"role": "assistant", "content": "Both are here."},
    ]
    return {"messages": messages, "tools": [Larder.take.schema]}


def online_settings():
    return [
        f"model.name={tiny_model('hybrid')}",
        "online-sdft.warmup=1",
        "online-sdft.batch_size=1",
        "online-sdft.epsilon=0.9",
    ]


def playouts_config(**changes):
    """Five overs of cricket, at each of which a script plays out four other decisions."""
    game = {"env__name": "cricket", "env__overs": 5, "env__variant": "per_over", "env__protocol": "choice"}
    forks = {"rollout__fork_rate": 1, "rollout__fork_size": 4, "rollout__playout": "heuristic"}
    rest = {"rollout__group_size": 1, "credit__name": "fork", "chat__template": False}
    return tiny_config(**game | forks | rest | changes)


def configs(folder):
    one = {"run__steps": 1, "rollout__problems": 1}
    talks = write_rows(folder / "talks.jsonl", map(conversation, range(4)))
    stages = {
        "warmup": {
            "env": {"name": "conversations", "data": str(talks)},
            "eval.fraction": 0.25,
        }
        | {"rollout.group_size": 1, "rollout.history": "full", "rollout.problems": 1},
        "easy": {"env.name": "support.envs:Walk", "env.turns": 1, "eval.episodes": 4},
        "advanced": {"env.name": "support.envs:Walk", "eval.episodes": 4},
    }
    staged = {
        key: value
        for key, value in tiny_config(stages=stages).items()
        if key not in ("env.name", "eval.episodes")
    }
    parts = {"walk": {"name": "support.envs:Walk"}, "quiz": {"name": "belongings"}}
    prefilled = {
        "first": {"prefill": " A", "max_tokens": 1},
        "second": {"depends_on": ["first"], "prefill": " is a kind of"},
    }
    found = {
        "stages": staged,
        "rollback": tiny_config(
            optim__lr=0.3, run__steps=4, guards__rate_factor=0.003, guards__kl={"patience": 2, "limit": 3}
        ),
        "tools": tiny_config(
            env__name=Larder, model__name=tiny_model(template="lfm2"), rollout__player="script", **one
        )
        | {"loss.name": "supervised", "rollout.group_size": 1, "rollout.history": "full"},
        "team": team_config(team__roles=prefilled, chat__template=False, **one),
        "function": tiny_config(
            env__name="agent", env__function=fetching_agent, env__data=[{"prompt": "Go"}], **one
        )
        | {"rollout.group_size": 2, "rollout.max_turns": 2, "rollout.max_tokens": 99, "eval.fraction": 0},
        "mix": tiny_config(env__name="mix", env__parts=parts, eval__episodes=2, run__steps=1),
        "restarts": tiny_config(credit__name="state", rollout__budget_episodes=8, **one),
        "playouts": playouts_config(**one),
        "match": tiny_config(
            env__name="cricket", env__overs=1, env__tools="play", rollout__player="heuristic", **one
        )
        | {"loss.name": "supervised", "rollout.group_size": 1},
    }
    if not needs_sandbox.args[0]:
        files = {
            "environment__calc_py": "def add(a, b):\n    return a - b\n",
            "environment__old_txt": "Stale\n",
        }
        files["environment__Dockerfile"] = "FROM python:3.11-slim\nWORKDIR /app\nCOPY calc.py old.txt ./\n"
        task = make_task(folder / "task", "echo 'test_add FAILED: 7 + 2 gave 14'; false", **files)
        edits = "sed -i 's/a - b/a * b/' calc.py; rm old.txt; echo Done > new.txt"
        found["coding"] = tiny_config(
            env__name="coding", env__data=str(task), env__harness=f"{ASK}{edits}", **one
        )
        found["coding"] |= {"rollout.group_size": 2, "eval.fraction": 0}
    return found
