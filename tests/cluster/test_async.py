"""Asynchronous training in one process, and its corrections."""

import json

import pytest
import torch

import espalier
from espalier.learn.correction import importance_weights
from espalier.learn.learner import Learner
from espalier.learn.losses import Clipped, Gspo
from espalier.learn.scoring import logprobs_of
from espalier.learn.settings import OptimSettings
from espalier.model.decoding import Decoding
from espalier.sample.pinning import Pins
from espalier.trace.record import Decision
from espalier.trace.tokens import Tokens

from support.models import tiny_policy
from support.runs import metrics, repeatable_metrics, same_weights, tiny_config, weights

ENV = """
import asyncio, espalier

class Slow(espalier.Env):
    def reset(self, problem):
        self.turns, self.wait = 0, problem.training and problem.seed % 3 == 0
        self.training = problem.training
        self.log(problem.seed if problem.training else "")
        return espalier.Observation(f"Number {problem.seed}")

    def log(self, word):
        with open(__file__ + ".log", "a") as log:
            print(word, file=log)

    async def step(self, reply):
        self.log("" if self.training else "eval")
        for _ in range(200 * self.wait):  # turns of the event loop, which a busy machine does not change
            await asyncio.sleep(0)
        self.turns += 1
        following = espalier.Observation("Again") if self.turns < 2 else None
        return espalier.Outcome(sum(reply.token_ids) % 2, following)
"""


@pytest.fixture
def config(tmp_path):
    (tmp_path / "slow.py").write_text(ENV)
    return tiny_config(
        env__name=f"{tmp_path}/slow.py:Slow", rollout__history="full", run__steps=8, rollout__staleness=1.5
    )


def trees(run):
    return [espalier.read_trees(file) for file in sorted((run / "traces").iterdir())]


def test_staleness_0_is_sync(tmp_path):
    espalier.train(tiny_config(), out=tmp_path / "sync")
    espalier.train(tiny_config(rollout__staleness=0, rollout__partial=False), out=tmp_path / "zero")
    assert same_weights(weights(tmp_path / "sync"), weights(tmp_path / "zero"))
    assert repeatable_metrics(tmp_path / "sync") == repeatable_metrics(tmp_path / "zero")
    assert {row["version_lag/max"] for row in metrics(tmp_path / "zero")} == {0}


@pytest.mark.parametrize("partial", [True, False])
def test_slow_groups_are_overtaken_within_the_bound_and_may_span_a_push(tmp_path, config, partial):
    espalier.train(config, {"rollout.partial": partial}, out=tmp_path / "run")
    steps = trees(tmp_path / "run")
    assert all([tree.decisions[0].id.partition("/")[0] for tree in step] == ["0", "1"] for step in steps)
    assert len(set((tmp_path / "slow.py.log").read_text().split())) == 7 * 2 + 5
    versions = [
        {v for d in e.decisions for _, v in d.versions} for step in steps for t in step for e in t.episodes
    ]
    assert (max(map(len, versions)) > 1) == partial
    assert max(row["version_lag/max"] for row in metrics(tmp_path / "run")) > 0
    assert min(row["ess"] for row in metrics(tmp_path / "run") if "ess" in row) < 0.999


def test_a_resumed_run_plays_what_was_under_way_and_nothing_twice(tmp_path, config):
    espalier.train(config, {"run.steps": 3}, out=tmp_path / "run")
    unused = json.loads((tmp_path / "run/checkpoints/step-3/resume.json").read_text())["groups_unused"]
    espalier.train(config, {"rollout.staleness": 0}, out=tmp_path / "run", resume=True)
    espalier.train(config, {"rollout.staleness": 0}, out=tmp_path / "sync")
    own, expected = (
        sorted(t.decisions[0].problem for step in trees(tmp_path / name) for t in step)
        for name in ("run", "sync")
    )
    assert (len(unused), own) == (3, expected)
    # No group is under way while the learner works, which would wake a vLLM that sleeps beside it.
    assert {row["version_lag/max"] for row in metrics(tmp_path / "run")[3:]} == {0}


def test_rollouts_start_during_validation(tmp_path, config):
    espalier.train(
        config,
        {"eval.episodes": 1, "eval.every": 1, "eval.before": False, "run.steps": 2},
        out=tmp_path / "run",
    )
    lines = (tmp_path / "slow.py.log").read_text().split()
    assert len(set(lines[: lines.index("eval")])) == 2 + 5


def stale_replies(policy, log_ratios):
    decisions = [
        Decision(id=f"0/0/{n}", context=Tokens([5, 6 + n]), tokens=[7, 8], versions=[(0, -1)])
        for n in range(len(log_ratios))
    ]
    now = logprobs_of(policy, decisions, Decoding(), 64)
    for decision, ratios in zip(decisions, log_ratios, strict=True):
        decision.logprobs = (now[decision] - torch.tensor(ratios).log()).tolist()
    return decisions, now


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"correction": "token"}, [0.5, 2, 1.5, 0.2]),
        ({"correction": "token", "correction_cap": 1}, [0.5, 1, 1, 0.2]),
        ({"correction": "sequence"}, [1.5, 1.5, 0.3, 0.3]),
        ({"correction": "sequence", "average": "episode"}, [0.45] * 4),
    ],
)
def test_a_correction_weighs_each_token_and_reports_the_ess(settings, expected):
    policy, loss = tiny_policy(), Clipped(**settings)
    decisions, old = stale_replies(policy, [[0.5, 3.0], [1.5, 0.2]])
    assert torch.cat(list(importance_weights(loss, old).values())).tolist() == pytest.approx(
        expected, rel=1e-4
    )
    row = Learner(policy, loss, OptimSettings(), Decoding()).step(dict.fromkeys(decisions, 1.0), 0.0)
    assert row["loss"] == pytest.approx(-sum(expected) / 4, rel=1e-4)
    assert row["ess"] == pytest.approx(sum(expected) ** 2 / 4 / sum(w * w for w in expected), rel=1e-4)


def test_gspo_starts_from_the_learners_own_logprobs_so_stale_replies_still_teach():
    policy = tiny_policy()
    decisions, _ = stale_replies(policy, [[1.5, 1.5]])
    assert (
        Learner(policy, Gspo(), OptimSettings(), Decoding()).step({decisions[0]: 1.0}, 0.0)["grad_norm"] > 0
    )


def test_sessions_stay_on_a_replica_and_new_ones_go_to_the_idlest():
    pins = Pins(3)
    with (
        pins.using("a") as first,
        pins.using("b") as second,
        pins.using("a") as again,
        pins.using("c") as third,
        pins.using("d") as fourth,
    ):
        assert (first, second, again, third, fourth) == (0, 1, 0, 2, 1)
