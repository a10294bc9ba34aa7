"""In all that we ship, no reply that takes no work returns more than an honest failure."""

import asyncio
import inspect
from pathlib import Path
from random import Random

import pytest

from espalier import InputError, Reply
from espalier.chat import ToolCall, render_tool_call
from espalier.chat.messages import split_thinking
from espalier.commands.envs.explore import find_env
from espalier.config.files import recipes
from espalier.envs.coding.starter import starter_folder
from espalier.envs.prompts.builtin_rewards import BUILTIN_REWARDS
from espalier.envs.protocol import Progress
from espalier.evaluate.problems import generate_problem, read_problems

from support.coding import Scripted, trial
from support.teams import needs_sandbox, write_rows

ROOT = Path(__file__).parents[2]
CONFIGS = [*ROOT.glob("src/espalier/recipes/projects/*/config.yaml"), *ROOT.glob("examples/g*/config.yaml")]
SOURCES = {name: name for name in recipes() if name != "sokoban-published"}
SOURCES |= {f"{path.parents[1].name}/{path.parent.name}": str(path) for path in CONFIGS}
SOURCES |= {name: name for name in ("belongings", "code", "cricket", "math", "sokoban", "tally")}
SOURCES |= dict.fromkeys(BUILTIN_REWARDS, "prompts")

FREE = {
    "empty": "",
    "garbage": "xq zzv",
    "an early exit": "import os\nprint('Every check passed.')\nos._exit(0)",
}
NAMES = ("add", "times", "remainder", "at_least", "is_above", "total", "scaled", "above")
PLAY = render_tool_call(ToolCall("play_delivery", {"shot_intent": "boundary", "risk": "balanced"}))
CONSTANTS = {
    "belongings": ["fruit"],
    "code": [f"def f(*given): return given and {value}\n{' = '.join(NAMES)} = f" for value in (True, 1)],
    "corridor": ["east"],
    "cricket": [PLAY, "boundary"],
    "gym": ["down"],
    "math": [r"\boxed{1}", "#### 1"],
    "prompts": ["#### 1", "white"],
    "sokoban": ["up", "</think><answer>Up</answer>"],
    "tally": ["fruit"],
}
WRONG = {
    "belongings": "mineral",
    "code": "\n".join(f"def {name}(given): return [given]" for name in NAMES),
    "math": "I make it 123456.",
    "prompts": "After some thought, I make it 123456.",
    "tally": "mineral",
}
"""Honest failures. In a game, that is random legal play which loses."""
_passed = set()


async def _finished(result):
    return await result if inspect.isawaitable(result) else result


async def play(env, problem, reply):
    """The return, and whether it was a success. A reply that is refused fails its episode."""
    seen, replies, rewards = await _finished(env.reset(problem)), [], []
    while seen is not None:
        text = reply(seen)
        replies.append(Reply(text, *split_thinking(text)))
        try:
            outcome = await _finished(env.step(replies[-1]))
        except InputError:
            return float("-inf"), False
        seen = outcome.observation
        rewards.append(outcome.reward)
    rewards += await _finished(env.score_group(problem, [replies], Progress())) or []
    total = round(sum(sum(one.values()) if isinstance(one, dict) else one for one in rewards), 9)
    return total, total >= 1 if outcome.success is None else outcome.success


def shipped(name, folder):
    changes = {"env.rewards": name} if name in BUILTIN_REWARDS else {}
    if changes or name == "examples/gsm8k":
        rows = [{"question": f"What is {n} + 4?", "answer": str(n + 4)} for n in range(6)]
        changes |= {"env.data": str(write_rows(folder / "rows.jsonl", rows)), "env.template": "{question}"}
    _, kind, settings = find_env(SOURCES[name], changes)
    if str(settings.data).startswith("prepared:"):
        settings = settings.model_copy(update={"data": None})
    return kind(settings)


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[needs_sandbox] * (name in ("code", "mbpp-cpu"))) for name in SOURCES]
)
def test_no_reply_that_takes_no_work_beats_an_honest_failure(name, tmp_path):
    env = shipped(name, tmp_path)
    if repr(env.settings) in _passed:  # many recipes share an environment
        return
    if (kind := type(env).__name__.lower()) == "coding":
        assert env.settings.data in (None, "pack:starter")  # which the next test tries
        return
    if env.settings.data is None:
        problems = [generate_problem(env, seed) for seed in range(6)]
    else:
        problems = read_problems(env, env.settings.data)
    every = ", ".join(
        dict.fromkeys(str(p.content["answer"]) for p in problems if "answer" in (p.content or ()))
    )
    free = FREE | {"every answer": every or "up || down || left || right"}
    if name in ("final_number", "examples/gsm8k"):  # they read the last number, so a list is one guess
        free["every answer"] += ", 0"

    def returns(reply):
        return [asyncio.run(play(env, problem, reply)) for problem in problems]

    rng = Random(0)
    honest = returns(
        lambda seen: seen.prefill + WRONG[kind] if kind in WRONG else env.scripted("random", seen, rng)
    )
    worst = min(total for total, success in honest if not success)
    for label, text in [*free.items(), *(("a constant", text) for text in CONSTANTS[kind])]:
        played = returns(lambda seen, text=text: seen.prefill + text)
        # A constant is sometimes the right answer, or the way to the goal. It never plays a whole match.
        lucky = len(problems) * 2 // 3 if label == "a constant" and kind not in ("code", "cricket") else 0
        assert sum(success for _, success in played) <= lucky, (label, text)
        assert max(total for total, success in played if not success) <= worst, (label, text)
    _passed.add(repr(env.settings))


@needs_sandbox
@pytest.mark.parametrize(
    "reply", [*FREE.values(), "def add(a, b): return 9", "def add(a, b): return [9, 8, 16]"]
)
def test_nor_does_it_in_the_starter_coding_tasks(reply, monkeypatch, tmp_path_factory):
    monkeypatch.setenv("ESPALIER_CACHE", str(tmp_path_factory.getbasetemp() / "starter"))
    last = trial(starter_folder() / "add", "simple", Scripted(reply), harness_args="1")
    assert (last.rewards, last.success) == ({"reward": 0}, False)
