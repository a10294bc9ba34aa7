import torch

from espalier.learn.learner import Learner
from espalier.learn.losses import Clipped
from espalier.learn.settings import OptimSettings
from espalier.model import load
from espalier.model.decoding import Decoding

from support.models import tiny_model, tiny_policy
from support.second_device import DEVICE, SecondDevice, is_remote
from support.trees import random_advantages, random_decisions

ADVANTAGES = random_advantages(random_decisions(0, count=4))


def learner_of(**settings):
    policy, reference = tiny_policy(), tiny_policy(seed=1)
    return (
        Learner(policy, Clipped(kl=0.1), OptimSettings(**settings), Decoding(), reference),
        policy,
        reference,
    )


def weights_of(policy):
    return torch.cat([master.detach().flatten() for master in policy.masters.values()]).cpu()


def test_the_optimiser_and_the_reference_wait_on_the_host_and_change_no_weight(monkeypatch, tmp_path):
    tiny_model("llama", 0), tiny_model("llama", 1)  # they are written on the host
    monkeypatch.setattr(load, "pick_device", lambda name: DEVICE)
    found = []
    with SecondDevice():
        for offload in ([], ["optimizer", "reference"]):
            learner, policy, reference = learner_of(offload=offload)
            start = weights_of(policy)
            for _ in range(2):
                learner.step(ADVANTAGES, 1e-2)
                waiting = [*learner.optimizer.state().values(), *reference.lm.parameters()]
                assert {is_remote(tensor) for tensor in waiting} == {not offload}
                learner.optimizer.restore(learner.optimizer.state())
                assert {is_remote(tensor) for tensor in learner.optimizer.state().values()} == {not offload}
            found.append(weights_of(policy))
    assert found[0].equal(found[1])
    assert not found[0].equal(start)


def test_only_the_inputs_of_recomputed_layers_go_to_the_host(monkeypatch):
    moved, found = [], []

    class Watched(torch.autograd.graph.save_on_cpu):
        def __enter__(self):
            pack = self.pack_hook
            self.pack_hook = lambda tensor: moved.append(tensor.shape) or pack(tensor)
            super().__enter__()

    monkeypatch.setattr(torch.autograd.graph, "save_on_cpu", Watched)
    for settings in ({}, {"checkpointing": True, "offload": "activations"}):
        learner, policy, _ = learner_of(**settings)
        start, tokens = weights_of(policy), learner.step(ADVANTAGES, 1e-2)["tokens/learner"]
        found.append(weights_of(policy))
    assert [shape for shape in moved if shape.numel()] == [(1, tokens, 32)] * 2
    assert found[0].equal(found[1])
    assert not found[0].equal(start)
