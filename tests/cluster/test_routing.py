"""Routing replay, on a tiny Qwen3-MoE."""

import asyncio

import numpy as np
import pytest
import torch

import espalier
from espalier.learn.scoring import logprobs_of
from espalier.model.decoding import Decoding
from espalier.sample.builtin import BuiltinSampler
from espalier.sample.protocol import Request
from espalier.sample.settings import SamplerSettings
from espalier.trace.record import Decision
from espalier.trace.routes import covered, end_of_routes, unpack_routes
from espalier.trace.tokens import Tokens

from support.models import sample_all, tiny_model, tiny_policy
from support.runs import metrics, tiny_config
from support.trees import gradient


def routers(policy):
    return [weight for name, weight in policy.lm.named_parameters() if name.endswith("mlp.gate.weight")]


def perturbed(**settings):
    """Its routers differ a little from the sampler's, as another engine's rounding would make them."""
    policy = tiny_policy("experts", **settings)
    torch.manual_seed(1)
    with torch.no_grad():
        for weight in routers(policy):
            weight.add_(torch.randn_like(weight) * 0.02)
    return policy


def two_turns(policy):
    decisions, context = [], Tokens(range(10, 40))
    for turn in range(2):
        before = decisions[-1] if decisions else None
        (sample,) = sample_all(policy, [Request(context, turn, 40, routes_from=end_of_routes(before))])
        values = {name: getattr(sample, name) for name in ("tokens", "logprobs", "routing")}
        decisions.append(Decision(id=str(turn), context=context, extends=before, **values))
        context = context.extend(sample.tokens).extend([3, 4, 5])
    return decisions


def gap(policy, decisions):
    found = logprobs_of(policy, decisions, Decoding(), 16)
    return torch.cat([found[d] - torch.tensor(d.logprobs) for d in decisions]).abs().mean()


@pytest.mark.parametrize("layout", ["trie", "flat"])
def test_replay_forces_the_experts_narrows_the_gap_and_leaves_the_router_a_gradient(layout):
    first, second = decisions = two_turns(tiny_policy("experts", replay_routing=True, layout=layout))
    recorded = np.concatenate([unpack_routes(d.routing)[1] for d in decisions])
    known, tokens = covered(decisions)
    assert (recorded.shape, unpack_routes(second.routing)[0], known) == ((112, 2, 2), 69, tokens)

    learner = perturbed(replay_routing=True, layout=layout)
    logprobs_of(learner, [second], Decoding(), 1000)
    assert learner.routers.chosen.tolist() == recorded.tolist()
    assert gap(learner, decisions) < gap(perturbed(), decisions) / 1.5

    _, whole = gradient(learner, dict.fromkeys(decisions, 1.0))
    assert all(weight.grad.abs().max() > 1e-4 for weight in routers(learner))
    torch.testing.assert_close(
        gradient(learner, dict.fromkeys(decisions, 1.0), max_tokens=7)[1], whole, atol=1e-5, rtol=1e-4
    )

    first.routing = None
    logprobs_of(learner, [second], Decoding(), 1000)
    assert learner.routers.chosen[69:].tolist() == recorded[69:].tolist()
    assert learner.routers.chosen[:69].tolist() != recorded[:69].tolist()
    assert covered([second]) == (43, 112)


def test_tokens_keep_their_experts_across_new_weights():
    policy, request = tiny_policy("experts", replay_routing=True), Request(Tokens(range(10, 40)), 0, 20)
    (before,) = sample_all(policy, [request])

    def push(tokens):
        if len(tokens) == 10:
            with torch.no_grad():
                for weight in routers(policy):
                    weight.neg_()
            policy.version += 1

    after = asyncio.run(
        BuiltinSampler(policy, SamplerSettings()).sample(Request(request.context, 0, 20, watch=push))
    )
    old, new = (unpack_routes(sample.routing)[1] for sample in (before, after))
    assert (after.versions, len(new), new[:39].tolist()) == ([(0, 0), (10, 1)], 49, old[:39].tolist())


def test_a_run_records_and_replays_and_a_dense_model_is_refused(tmp_path):
    config = tiny_config(model__replay_routing=True, rollout__history="full", optim__checkpointing=True)
    espalier.train(config, {"model.name": tiny_model("experts")}, out=tmp_path / "run")
    assert all(
        row["routing_coverage"] == 1 and row["logprob_gap"] < 1e-4 for row in metrics(tmp_path / "run")
    )
    with pytest.raises(espalier.InputError, match="no router"):
        espalier.check(config)
