"""Every recipe takes steps that move its weights, on a tiny model of its own architecture and template."""

from pathlib import Path

import pytest

import espalier
from espalier.config.files import recipes
from espalier.config.model import load_config
from espalier.online.config import load_online_config

from support.models import tiny_model
from support.runs import metrics, weights_moved
from support.teams import needs_sandbox

WORDS = tuple(sorted(Path(espalier.__file__).parent.glob("envs/cricket/*.py")))
"""Cricket has the longest prompts."""
MODELS = {
    "HuggingFaceTB/SmolLM2-135M-Instruct": ("llama", "smollm2"),
    "LiquidAI/LFM2.5-230M": ("hybrid", "lfm2_2_5"),
    "Qwen/Qwen2.5-3B-Instruct": ("qwen2", "qwen2_5"),
    "Qwen/Qwen3-0.6B": ("qwen3", "qwen3"),
    "Qwen/Qwen3-4B-Instruct-2507": ("qwen3", "qwen3_instruct_2507"),
    "Qwen/Qwen3.5-4B": ("gated-delta-vision", "qwen3_5_think"),
    "Qwen/Qwen3.5-35B-A3B": ("gated-delta-experts-vision", "qwen3_5_think"),
}
SMALL = {
    "model.precision": "fp32",
    "run.steps": 1,
    "rollout.problems": 1,
    "rollout.group_size": 2,
    "rollout.max_tokens": 3,
    "eval.episodes": 0,
    "eval.suites": None,
    "loss.entropy": 0.1,  # where a random model earns nothing, this gives the step its gradient
}
ONE_TURN = {"env.overs": 1, "rollout.max_turns": 1}
# The maths data is not here. A reward by parity lets the credit rule itself move the weights.
TEAM = {"env.name": "support.endings:Parity", "eval.data": None, "rollout.group_size": 8, "loss.entropy": 0}
CHANGES = {
    "coding": {"env.harness": "simple", "env.data": "pack:starter", "rollout.context": 2000},
    "cricket": ONE_TURN,
    "cricket-0.6b": ONE_TURN | {"rollout.max_tokens": 80},  # most of its call is forced
    "cricket-cpu": {"env.overs": 2},
    "cricket-per-over": ONE_TURN | {"rollout.group_size": 1, "rollout.fork_rate": 1, "rollout.fork_size": 2},
    "sokoban": {"rollout.max_turns": 1},
    "sokoban-published": {"rollout.max_turns": 1},
    "teams-a3": TEAM,
    "teams-cpu": {"rollout.group_size": 4},
    "teams-long": TEAM | {"credit": "mappo", "critic.warmup": 0},
    "teams-main": TEAM | {"credit": "magrpo"},
    "teams-measure": TEAM,
    "teams-reliability": TEAM,
}


def stand_in(name):
    architecture, template = MODELS[name]
    return tiny_model(architecture, context=30_000, template=template, corpus=WORDS)


@pytest.mark.parametrize(
    "recipe",
    [
        pytest.param(name, marks=[needs_sandbox] * name.startswith(("coding", "mbpp")))
        for name in sorted(recipes())
    ],
)
def test_a_recipe_moves_its_weights(tmp_path, recipe):
    changes = SMALL | CHANGES.get(recipe, {}) | {"model.name": stand_in(load_config(recipe).model.name)}
    if "critic.warmup" in changes:
        changes["critic.name"] = changes["model.name"]
    if "env.name" in changes:
        changes["env.data"] = [{"question": "What is 2 + 3?", "answer": "5"}]
    assert espalier.train(recipe, changes, out=tmp_path)["status"] == "finished"
    for run in (*tmp_path.glob("stages/*"), tmp_path):
        assert [row["unscored"] for row in metrics(run)] == [0]
        assert weights_moved(run)


@pytest.mark.parametrize("recipe", sorted(recipes("online")))
def test_an_online_recipe_learns_from_feedback(tmp_path, recipe):
    changes = {"model.name": stand_in(load_online_config(recipe, ()).model.name), "online-sdft.warmup": 1}
    changes |= {"task.codes": ["A", "B", "C"], "task.prefill": ""}  # its own are not tokens here
    with espalier.OnlineLearner(recipe, changes, state=tmp_path / "state.db") as learner:
        first = learner.decide("Lunch?")
        learner.feedback(first.id, wanted := min(first.probs, key=first.probs.get))
        assert learner.wait(60)
        assert learner.status()["updates"]
        assert learner.decide("Lunch?").probs[wanted] > first.probs[wanted]
