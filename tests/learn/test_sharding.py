"""Four learners on CPUs against one. What they do is in `support/sharding.py`."""

import os
import subprocess
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

from espalier.learn.optimizer import Optimizer
from espalier.learn.settings import OptimSettings

from support.forking import forking_python
from support.models import tiny_policy
from support.sharding import GRADIENTS, LEARNERS


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder, paths = tmp_path_factory.mktemp("learners"), [Path(__file__).parents[1], os.getenv("PYTHONPATH")]
    variables = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, filter(None, paths)))}
    subprocess.run([forking_python(), "-m", "support.sharding", folder], env=variables, check=True)
    return folder


@pytest.fixture(scope="module")
def results(folder):
    """For a piece of work, what one learner found, and what each of the four did."""
    alone, *four = (torch.load(folder / f"{name}.pt") for name in ("alone", *range(LEARNERS)))
    return lambda work: (alone[work], [own[work] for own in four])


def assert_same_step(found, expected, tolerance=2e-5):
    assert found["metrics"] == pytest.approx(expected["metrics"], rel=tolerance, abs=tolerance)
    assert expected["gradients"]
    for own, whole in zip(found["gradients"], expected["gradients"], strict=True):
        assert (own - whole).abs().max() < tolerance * whole.abs().max()


@pytest.mark.parametrize("case", GRADIENTS)
def test_four_learners_give_one_learners_gradient(results, case):
    alone, four = results(case)
    for own in four:
        assert_same_step(own, alone, 0.1 if case == "bf16" else 2e-5)


def test_each_holds_a_quarter_of_the_trained_state(results):
    """Weights, gradients and moments. The embeddings and the output layer are over a third of this model."""
    alone, four = results("memory")
    assert alone["trained"] == pytest.approx(16 * alone["weights"], rel=0.03)
    assert [own["trained"] / alone["trained"] for own in four] == pytest.approx([0.25] * 4, abs=0.01)


def test_each_keeps_only_its_own_rows_of_the_weights_as_they_are_read(results):
    alone, four = results("memory")
    assert max(alone["loading"]) >= 4 * alone["weights"]
    assert all(max(own["loading"]) < 0.3 * 4 * alone["weights"] for own in four)


def test_all_take_the_plan_of_the_one_with_the_least_memory(results):
    (memory,) = set(results("plan")[1])
    assert memory <= 1.5e9


@pytest.mark.parametrize("work", ["out of memory", "out of memory in split passes"])
def test_when_one_runs_out_of_memory_all_try_again_and_give_the_same_gradient(results, work):
    alone, four = results(work)
    for own in four:
        assert {fault: step["tokens"] for fault, step in own.items()} == dict.fromkeys(alone, 8)
        for fault, step in own.items():
            assert_same_step(step, alone[fault])


def test_each_answers_for_its_share_and_reports_on_the_whole_batch(results):
    alone, four = results("learners")
    assert {"kl_to_start", "kl_to_previous", "kl_weight"} < alone["metrics"].keys()
    replies = {place: reply for own in four for place, reply in own["replies"].items()}
    assert [len(own["replies"]) for own in four] == [2, 2, 2, 0]
    assert_close(replies, alone["replies"], atol=1e-4, rtol=0)
    for own in four:
        for name in ("metrics", "information", "state"):
            assert_close(own[name], alone[name], atol=1e-4, rtol=1e-4, check_dtype=False)


def test_a_checkpoint_of_two_learners_goes_on_with_four_and_theirs_with_one(folder):
    start, one, four = (load_file(folder / name / "model.safetensors") for name in ("start", "one", "four"))
    assert not any(start[name].equal(four[name]) for name in start)
    assert_close(four, one, atol=2e-5, rtol=0)
    assert len(list(folder.glob("four/*.state"))) == 4
    (optimizer := Optimizer(tiny_policy(), OptimSettings())).load(folder / "start/optimizer.state")
    assert_close(optimizer.state(), load_file(folder / "optimizer.state"), atol=0, rtol=0)
    optimizer.load(folder / "four/optimizer.state")
    assert_close(optimizer.state(), load_file(folder / "one/optimizer.state"), atol=1e-6, rtol=1e-3)


def test_an_adapter_is_merged_and_a_stored_pair_is_tied_as_for_one_learner(results):
    alone, four = results("other files")
    assert not alone["adapter"][name := "model.layers.0.mlp.up_proj.weight"].equal(alone["both"][name])
    assert "lm_head.weight" not in alone["both"]
    assert_close(four, [alone] * 4, atol=0, rtol=0)


def test_moments_stored_under_the_names_of_a_models_text_half_find_their_weights(tmp_path):
    policy = tiny_policy("gated-delta-vision", lora=True)
    expected = {f"{name}/exp_avg": torch.randn_like(master) for name, master in policy.masters.items()}
    stored = {label.replace(".language_model.", "."): moment for label, moment in expected.items()}
    assert stored.keys().isdisjoint(expected)
    save_file(stored, tmp_path / "optimizer.state")
    (optimizer := Optimizer(policy, OptimSettings())).load(tmp_path / "optimizer.state")
    assert_close(optimizer.state(), expected)
