"""How weights reach vLLM, and the proof that they did."""

# ruff: noqa: F811

import os
import signal
from functools import partialmethod
from random import Random

import pytest
from safetensors.torch import load_file, save_file

import espalier
from espalier.config.model import load_config
from espalier.sample.vllm_proof import Probe, Prover
from espalier.workers.engines import choose_transport
from espalier.workers.learners import Learners

from support import fake_cards
from support.models import tiny_model
from support.runs import metrics, summary, tiny_config
from support.vllm import either, real, stand_in  # noqa: F401


def config_of(architecture="wide", **changes):
    small = {
        "rollout__problems": 1,
        "rollout__group_size": 2,
        "rollout__max_turns": 1,
        "rollout__context": 512,
    }
    return tiny_config(model__name=tiny_model(architecture), loss__entropy=0.3, **small | changes)


def step(trainer):
    return trainer.update(trainer.advantages(trainer.rollout()))


def routes(folder):
    return (folder / "routes").read_text().split()


@pytest.mark.parametrize(
    ("either", "transport"), [("stand_in", "nccl"), ("real", "nccl"), ("real", "ipc")], indirect=["either"]
)
def test_whole_weights_go_directly_and_are_written_only_for_a_replacement(
    either, monkeypatch, tmp_path, transport, caplog
):
    fake_cards.in_learner(monkeypatch.setattr, transport, tmp_path)
    either["extra_args"] += " --worker-extension-cls support.fake_cards.Extension"
    config = config_of(
        "wide-experts", cluster__scratch=str(tmp_path), model__freeze="*.k_proj.*", run__steps=9
    )
    with espalier.Trainer(config, {"sampler": either}) as trainer:
        rows = [step(trainer), step(trainer)]
        assert list(tmp_path.glob(".espalier-*/**/*.safetensors")) == []
        if transport == "nccl":  # whose group must then be made again
            (sampler,) = trainer._models.rollouts.worker._samplers.values()
            os.killpg(sampler._server._process.pid, signal.SIGKILL)
            rows += [step(trainer), step(trainer)]
    assert max(row["logprob_gap"] for row in rows) < 1e-3 < min(row["kl_to_previous"] for row in rows[:3])
    assert ("Starting it again" in caplog.text) == (transport == "nccl")
    assert "through files" not in caplog.text


def test_a_transfer_that_fails_goes_through_files(stand_in, monkeypatch, tmp_path, caplog):
    fake_cards.in_learner(monkeypatch.setattr, "ipc", tmp_path)
    (tmp_path / "loses a layer").touch()
    espalier.train(config_of(run__steps=3), {"sampler": stand_in}, out=tmp_path / "run")
    assert "This and all later pushes go through files" in caplog.text
    assert routes(tmp_path).count("/update_weights") == 2
    assert max(row["logprob_gap"] for row in metrics(tmp_path / "run")) < 1e-3


@pytest.mark.parametrize("kind", ["ipc", "lora"])
def test_a_push_that_does_not_take_stops_the_run_though_rounding_hides_it(
    stand_in, monkeypatch, tmp_path, kind
):
    if kind == "ipc":
        fake_cards.in_learner(monkeypatch.setattr, kind, tmp_path)
    config = config_of(model__precision="bf16", model__lora=kind == "lora", optim__lr=1e-5, run__steps=9)
    with pytest.raises(espalier.EspalierError, match="version 2: it still gives the log-probs of") as caught:
        espalier.train(
            config,
            {"sampler": stand_in},
            out=tmp_path / "run",
            on_step=lambda _: (tmp_path / "keeps its weights").touch(),
        )
    assert ("sampler.transport=files" in str(caught.value)) == (kind == "ipc")
    assert (summary(tmp_path / "run")["status"], len(metrics(tmp_path / "run"))) == ("failed", 1)


def test_an_adapter_with_wrong_names_is_refused_before_the_first_step(either, monkeypatch, tmp_path):
    def publish(self, folder, versions, publish=Learners.publish):
        publish(self, folder, versions)
        (file,) = folder.glob("*/*.safetensors")
        save_file({k.replace("layers.1.", "blocks.1."): v for k, v in load_file(file).items()}, file)

    monkeypatch.setattr(Learners, "publish", publish)
    with pytest.raises(espalier.EspalierError, match=r"no layer for 7 .* such as model\.blocks\.1\.mlp"):
        espalier.train(
            config_of(model__lora=True, model__precision="bf16"), {"sampler": either}, out=tmp_path / "r"
        )
    assert not (tmp_path / "r").exists()


def test_a_cache_that_is_not_cleared_costs_the_engine(stand_in, tmp_path, caplog):
    (tmp_path / "keeps its cache").touch()
    espalier.train(config_of(run__steps=1, sampler__sleep=False), {"sampler": stand_in}, out=tmp_path / "run")
    assert "did not clear its prefix cache" in caplog.text
    assert routes(tmp_path)[-10:] == ["/reset_prefix_cache", "/health", *["/v1/completions"] * 8]
    assert "/sleep" not in routes(tmp_path)


def test_it_sleeps_through_every_pass_of_the_learner(stand_in, monkeypatch, tmp_path):
    def noting(self, method, *arguments):
        seen.append((method.__name__, routes(tmp_path)[-1]))
        return method(self, *arguments)

    seen = []
    for name in ("step", "kl_penalties", "logprobs"):
        monkeypatch.setattr(Learners, name, partialmethod(noting, getattr(Learners, name)))
    with espalier.Trainer(config_of(loss__kl=0.1, loss__kl_in="reward"), {"sampler": stand_in}) as trainer:
        step(trainer)
        trainer.logprobs(trainer.rollout()[0].decisions)
        assert trainer.generate("Hello")  # which wakes it
    assert seen == [("kl_penalties", "/sleep"), ("step", "/sleep"), ("logprobs", "/sleep")]


@pytest.mark.parametrize(
    ("changes", "transport"),
    [
        ({}, "ipc"),
        ({"cluster.learners": 4, "cluster.samplers": 2, "sampler.tensor_parallel": 2}, "ipc"),
        ({"sampler.tensor_parallel": 2}, None),
        ({"cluster.pools": "separate"}, "nccl"),
        ({"cluster.pools": "separate", "model.lora": True}, None),
        ({"sampler.transport": "files"}, None),
        ({"cluster.pools": "separate", "rollout.staleness": 1}, "nccl"),
        ({"cluster.pools": "separate", "rollout.staleness": 1, "rollout.partial": False}, None),
    ],
)
def test_the_transport_follows_from_the_layout(changes, transport):
    config = load_config(tiny_config(sampler__name="vllm"), changes)
    assert (choose_transport(config, "cuda"), choose_transport(config, "cpu")) == (transport, None)


def test_the_proof_allows_rounding_and_no_more():
    rng = Random(0)

    def near(rows, by):
        return [[value + rng.gauss(0, by) for value in row] for row in rows]

    def fault(expected, found, is_repeatable=True):
        prover = Prover(0.25)
        assert prover.fault(Probe([], start, True, None), first) is None
        return prover.fault(Probe([], expected, is_repeatable, None), found)

    start = near([[-5.0] * 15] * 8, 2)
    first, little, far = near(start, 0.03), near(start, 1e-4), near(start, 2)
    assert "still gives" in fault(little, first)
    assert fault(little, first, is_repeatable=False) is None
    assert fault(start, first) is fault([start[0], *little[1:]], first) is None
    assert fault(little, near(little, 0.03)) is fault(far, near(far, 0.2)) is None
    assert "still gives" in fault(far, near(start, 0.03))
    assert "rounding explains" in fault(little, near(little, 0.2))
    prover, creeping = Prover(0.25), [Probe([], little[:n] + start[n:], True, None) for n in (0, 4, 8)]
    assert [bool(prover.fault(probe, first)) for probe in creeping] == [False, False, True]
    assert "sampler.max_gap" in Prover(0.25).fault(Probe([], start, True, None), far)
    assert Prover(9).fault(Probe([], start, True, None), far) is None
