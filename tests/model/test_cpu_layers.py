"""The CPU's own layers, against those of transformers."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from espalier.model.cpu import linear
from espalier.model.cpu.linear import CpuLinear, PackedWeights
from espalier.model.cpu.norm import CpuRmsNorm, use_cpu_norms
from espalier.sample.builtin import BuiltinSampler
from espalier.sample.protocol import Request
from espalier.sample.settings import SamplerSettings
from espalier.trace.tokens import Tokens

from support.models import sample_all, tiny_model, tiny_policy


@pytest.fixture(autouse=True)
def every_layer_is_large_enough(monkeypatch):
    monkeypatch.setattr(linear, "MIN_WEIGHTS", 0)


@pytest.mark.parametrize(
    ("architecture", "norms"), [("llama", 5), ("qwen2", 5), ("qwen3", 9), ("gated-delta", 0)]
)
def test_they_give_the_same_logits_and_add_up_the_same_gradient(architecture, norms):
    found = []
    for is_replaced in (False, True):
        lm = AutoModelForCausalLM.from_pretrained(tiny_model(architecture, 0))
        torch.manual_seed(0)
        for weight in lm.parameters():
            weight.data += 0.1 * torch.randn_like(weight)
        if is_replaced:
            linear.use_cpu_linear(lm)
            use_cpu_norms(lm)
        for ids in torch.randint(200, (2, 1, 9)):
            lm(ids, labels=ids).loss.backward()
        with torch.no_grad():
            found.append({name: weight.grad for name, weight in lm.named_parameters()} | {"": lm(ids).logits})
    torch.testing.assert_close(*found, atol=1e-4, rtol=1e-4)
    assert sum(isinstance(module, CpuRmsNorm) for module in lm.modules()) == norms


def test_packed_weights_follow_the_version():
    policy, requests = tiny_policy("qwen2"), [Request(Tokens(range(10, 30)), 0, 16)]
    sampler = BuiltinSampler(policy, SamplerSettings())
    sample_all(policy, requests, sampler)
    assert len(sampler._packed._packed) == sum(isinstance(one, CpuLinear) for one in policy.lm.modules())
    policy.lm.load_state_dict((other := tiny_policy("qwen2", seed=1)).lm.state_dict())
    policy.version += 1
    (found,), (expected,) = sample_all(policy, requests, sampler), sample_all(other, requests, cache_gb=1e-9)
    assert found.logprobs == pytest.approx(expected.logprobs, abs=1e-5)


@pytest.mark.skipif(not linear.is_packable(torch.bfloat16), reason="this processor has no bf16")
def test_packed_weights_give_the_same_logits_in_bf16():
    lm = AutoModelForCausalLM.from_pretrained(tiny_model("qwen2", 0), dtype=torch.bfloat16)
    linear.use_cpu_linear(lm)
    packed, ids = PackedWeights(lm, 10**9), torch.arange(10, 30)[None]
    with torch.no_grad():
        expected = lm(ids).logits
        with packed.in_use(0, 100):
            assert lm.model.layers[0].mlp.up_proj.packed
            torch.testing.assert_close(lm(ids).logits, expected, atol=0.02 * expected.abs().max(), rtol=0)


def test_packed_weights_keep_to_their_budget():
    assert 10_000 < PackedWeights(tiny_policy().lm, 20_000).bytes <= 20_000


@pytest.mark.parametrize("count", [3, 250])
def test_constrained_logits_copy_the_output_layer_only_if_few_tokens_are_allowed(count):
    policy, columns, kept = tiny_policy("llama"), torch.arange(2, count + 2), []
    weight = policy.lm.get_output_embeddings().weight
    features = torch.ones(2, weight.shape[1], requires_grad=True)
    with torch.autograd.graph.saved_tensors_hooks(lambda one: kept.append(one) or one, lambda one: one):
        found = policy.logits(features, columns)
    torch.testing.assert_close(found, policy.logits(features)[:, columns])
    assert max(one.numel() for one in kept if one.data_ptr() != weight.data_ptr()) < weight.numel() / 4
