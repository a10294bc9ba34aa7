import math

import pytest
import torch

from espalier.base.errors import EspalierError, NonFiniteError
from espalier.learn import scoring
from espalier.learn.gradient import Update
from espalier.learn.learner import Learner
from espalier.learn.losses import Clipped, Supervised
from espalier.learn.scoring import logprobs_of
from espalier.learn.settings import OptimSettings
from espalier.model.decoding import Decoding
from espalier.sample.protocol import Request
from espalier.trace.record import Decision
from espalier.trace.rows import build_rows
from espalier.trace.tokens import Tokens

from support.models import sample_all, tiny_policy
from support.trees import gradient, random_advantages, random_decisions

LAYOUTS = pytest.mark.parametrize("layout", ["trie", "flat"])


def reply(*tokens, context=(3, 4), **fields):
    return Decision(id="", context=Tokens(context), tokens=tokens, **fields)


def learner_of(policy, loss=None, decoding=None, reference=None, **settings):
    return Learner(policy, loss or Clipped(), OptimSettings(**settings), decoding or Decoding(), reference)


def sampled(policy, decoding=None, count=6):
    requests = [Request(Tokens([3, 4]), seed, 4, decoding or Decoding()) for seed in range(count)]
    samples = sample_all(policy, requests)
    return random_advantages(reply(*s.tokens, logprobs=s.logprobs, versions=s.versions) for s in samples)


def flat_weights(policy):
    return torch.cat([master.detach().flatten() for master in policy.masters.values()])


@LAYOUTS
def test_a_stop_token_that_is_also_the_pad_token_is_trained(layout):
    policy = tiny_policy(layout=layout)
    stop = policy.tokenizer.pad_token_id
    replies = [reply(7, 8, stop), reply(9, stop, context=(3, stop))]
    (rows,) = build_rows(replies, 100)
    assert (rows.lengths.tolist(), [len(nodes) for nodes in rows.readouts]) == ([4, 3], [3, 2])

    plain, total = tiny_policy(layout="flat").lm, 0
    for one in replies:
        logprobs = plain(torch.tensor([[*one.context, *one.tokens]])).logits[0, 1:-1].log_softmax(1)
        total -= logprobs[range(len(one.tokens)), one.tokens].sum().item()
    assert gradient(policy, dict.fromkeys(replies, 1), Supervised())[0]["loss"] == pytest.approx(total / 5)


def test_sampler_policy_and_reference_share_the_temperature():
    policy, decoding = tiny_policy(), Decoding(0.5)
    advantages = sampled(policy, decoding)
    metrics = learner_of(policy, Clipped(kl=1), decoding, tiny_policy(layout="flat")).step(advantages, 1e-3)
    assert metrics["logprob_gap"] < 1e-5
    assert metrics["kl_to_start"] < 1e-6
    assert metrics["loss"] == pytest.approx(-sum(advantages.values()) / len(advantages), abs=1e-5)


@LAYOUTS
@pytest.mark.parametrize(("average", "expected"), [("token", 1.0), ("sequence", 2.0)])
def test_micro_batching_does_not_change_the_update(layout, average, expected):
    policy, advantages = tiny_policy(layout=layout), {reply(5): -4.0, reply(6, 7, 8, context=(9,)): 0.0}
    (whole, one), (split, two) = (
        gradient(policy, advantages, Clipped(average=average), max_tokens=n) for n in (99, 1)
    )
    assert (whole["loss"], split["loss"]) == pytest.approx((expected, expected))
    torch.testing.assert_close(one, two)


def test_truncated_replies_leave_the_divisor_too():
    policy, cut = tiny_policy(), reply(*range(6), truncated=True)
    learner = learner_of(policy, Clipped(mask_truncated=True))
    assert learner.step({reply(5, 6): -1.0, cut: -1.0}, 1e-3)["loss"] == pytest.approx(1)
    before = flat_weights(policy)
    metrics = learner.step({cut: -1.0}, 1e-3)
    assert metrics["loss"] == 0
    assert all(map(math.isfinite, metrics.values()))
    assert flat_weights(policy).equal(before)


def test_replies_without_advantage_are_skipped_but_stay_in_the_divisor():
    metrics = learner_of(tiny_policy()).step({reply(5): -4.0, reply(6, 7, 8, context=(9,)): 0.0}, 1e-3)
    assert (metrics["loss"], metrics["tokens/learner"]) == (pytest.approx(1), 2)


def test_equal_siblings_are_computed_once_and_each_keeps_its_own_advantage():
    policy = tiny_policy()
    sums, both = gradient(policy, {reply(5, 6): 3.0, reply(5, 6): -1.0})
    assert sums["computed"] == 3
    torch.testing.assert_close(both, gradient(policy, {reply(5, 6): 1.0})[1])


def test_chunks_of_logits_do_not_change_the_gradient(monkeypatch):
    policy, advantages = tiny_policy(), random_advantages(random_decisions(2))
    _, expected = gradient(policy, advantages, Clipped(entropy=0.1))
    monkeypatch.setattr(scoring, "CHUNK_LOGITS", 3 * policy.config.vocab_size)
    torch.testing.assert_close(gradient(policy, advantages, Clipped(entropy=0.1))[1], expected)


def gradient_through(learner, policy, advantages):
    learner.gradient(Update(advantages, list(advantages)))
    return {name: master.grad for name, master in policy.masters.items()}


@LAYOUTS
def test_checkpointing_recomputes_layers_for_the_same_gradient(layout):
    policy, advantages, passes = tiny_policy(layout=layout), random_advantages(random_decisions(2)), []
    policy.lm.model.layers[0].mlp.register_forward_pre_hook(lambda *_: passes.append(1))
    found = gradient_through(learner := learner_of(policy, checkpointing=True), policy, advantages)
    torch.testing.assert_close(found, gradient(tiny_policy(), advantages)[1])
    assert len(passes) == 2
    learner.optimizer.drop_gradient()
    learner.max_tokens = 5
    torch.testing.assert_close(gradient_through(learner, policy, advantages), found)


@pytest.mark.parametrize(
    "settings", [{"freeze": ["embeddings", "*.layers.0.*"]}, {"lora": {"targets": ["q_proj"]}}]
)
def test_segments_add_up_when_some_keys_need_no_gradient(settings):
    policy, advantages = tiny_policy(**settings), random_advantages(random_decisions(2))
    torch.testing.assert_close(gradient(policy, advantages, max_tokens=4)[1], gradient(policy, advantages)[1])


def limit_memory(policy, tokens):
    def allocate(module, inputs):
        if inputs[0].shape[1] > tokens:
            torch.empty(2**60, dtype=torch.uint8)

    policy.lm.model.layers[1].mlp.register_forward_pre_hook(allocate)


def test_running_out_of_memory_gives_the_same_gradient():
    policy, advantages = tiny_policy(), random_advantages(random_decisions(2, count=30))
    limit_memory(policy, 70)
    learner = learner_of(policy)
    found = gradient_through(learner, policy, advantages)
    assert learner.max_tokens == 64
    torch.testing.assert_close(found, gradient(tiny_policy(), advantages)[1], atol=1e-5, rtol=0)


def test_a_reply_that_cannot_fit_is_explained():
    policy = tiny_policy()
    limit_memory(policy, 3)
    with pytest.raises(EspalierError, match="single reply of 8 tokens"):
        learner_of(policy).step({reply(*range(6)): 1.0}, 1e-3)


def test_a_gradient_that_is_not_finite_changes_no_weight():
    policy = tiny_policy()
    before = flat_weights(policy)
    with pytest.raises(NonFiniteError):
        learner_of(policy).step({reply(5): math.inf}, 1e-3)
    assert flat_weights(policy).equal(before)


def test_later_updates_are_clipped_against_the_samplers_logprobs():
    def rise(clip_high):
        policy = tiny_policy()
        (one,) = sampled(policy, count=1)
        learner = learner_of(policy, Clipped(clip_high=clip_high), epochs=8, betas=(0, 0.999))
        assert learner.step({one: 1.0}, 3e-4)["updates"] == 8
        return logprobs_of(policy, [one], Decoding(), 99)[one].sum().item() - sum(one.logprobs)

    assert 0 < 2 * rise(0.1) < rise(100)


@pytest.mark.parametrize("lora", [None, {"rank": 4}])
def test_the_kl_term_holds_the_policy_near_its_start(lora):
    def distance(weight):
        policy = tiny_policy(lora=lora)
        learner = learner_of(policy, Clipped(kl=weight), reference=None if lora else tiny_policy())
        return [learner.step(sampled(policy, count=16), 5e-4)["kl_to_start"] for _ in range(10)][-1]

    assert 0 < 2 * distance(20) < distance(1e-9)


def test_the_entropy_bonus_raises_entropy():
    policy, request = tiny_policy(), [Request(Tokens([3, 4]), 0, 1)]
    before = sample_all(policy, request)[0].entropy
    learner_of(policy, Clipped(entropy=0.1)).step({reply(5): 0.0}, 1e-3)
    assert sample_all(policy, request)[0].entropy > before + 0.01


@pytest.mark.parametrize(
    "change", [{"betas": (0.1, 0.5)}, {"weight_decay": 1.0}, {"max_grad_norm": 1e-7}, {"minibatches": 2}]
)
def test_each_optimiser_setting_changes_the_weights(change):
    def trained(**settings):
        policy = tiny_policy()
        learner = learner_of(policy, **settings)
        for _ in range(2):
            learner.step(sampled(policy), 1e-3)
        return flat_weights(policy)

    assert trained().equal(trained())
    assert (trained(**change) - trained()).abs().max() > 1e-4


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, [1, 1, 1, 1]),
        ({"warmup": 2}, [0.5, 1, 1, 1]),
        ({"schedule": "linear"}, [1, 0.75, 0.5, 0.25]),
        ({"schedule": "cosine", "final_fraction": 0.1}, [1, 0.8682, 0.55, 0.2318]),
        ({"schedule": "cosine", "final_fraction": 0.1, "schedule_steps": 2}, [1, 0.55, 0.1, 0.1]),
        ({"schedule": "linear", "schedule_steps": 5, "warmup": 1}, [1, 1, 0.75, 0.5]),
    ],
)
def test_schedules(settings, expected):
    rates = [OptimSettings(lr=1, **settings).rate(step, 4) for step in (1, 2, 3, 4)]
    assert rates == pytest.approx(expected, abs=1e-4)
