"""A schedule with a length of its own, and the time that a run has left."""

import logging
from types import SimpleNamespace

import pytest

import espalier
from espalier.base import progress
from espalier.config.model import load_config
from espalier.training import status

from support.runs import metrics, tiny_config, weights_moved

OPEN_ENDED = {"run.steps": 10**6, "optim.schedule": "cosine", "optim.schedule_steps": 2}


def test_a_run_with_a_time_limit_follows_its_own_schedule_across_resumes(tmp_path):
    config = tiny_config(optim__final_fraction=0.1, run__time_limit=1e-9) | OPEN_ENDED
    for _ in range(3):
        espalier.train(config, out=tmp_path, resume=True)
    assert [row["lr"] for row in metrics(tmp_path)] == pytest.approx([1e-3, 5.5e-4, 1e-4])
    assert weights_moved(tmp_path)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({}, "takes the learning rate to 0 after optim.schedule_steps=2"),
        ({"optim.schedule": "constant"}, "needs a schedule"),
        ({"optim.warmup": 2}, "includes the warm-up"),
    ],
)
def test_a_schedule_that_would_stop_the_learning_or_do_nothing_is_refused(changes, message):
    with pytest.raises(espalier.InputError, match=message):
        espalier.check(tiny_config() | OPEN_ENDED | changes)


@pytest.mark.parametrize("schedule", ["constant", "linear"])
def test_a_final_fraction_that_the_rate_never_falls_to_is_pointed_out(caplog, schedule):
    espalier.check(tiny_config(optim__final_fraction=0.1, optim__schedule=schedule))
    assert ("optim.final_fraction has no effect" in caplog.text) == (schedule == "constant")


@pytest.mark.parametrize(("limit", "left"), [(None, "8:10"), (60, "0:40"), (10, "0:00")])
def test_the_time_left_counts_validation_and_the_time_limit(monkeypatch, caplog, limit, left):
    """It starts up for 10 s. Two steps then take 2 s each, with 6 s of validation between them."""
    clock = iter([10, 12, 20])
    monkeypatch.setattr(status, "time", SimpleNamespace(monotonic=lambda: next(clock)))
    imitating = {"loss.name": "supervised", "rollout.player": "teacher"}
    line = status.StatusLine(load_config(tiny_config(run__steps=100, run__time_limit=limit) | imitating), 0)
    with caplog.at_level(logging.INFO, "espalier"):
        for step in (1, 2):
            line.show({"step": step, "seconds": 2, "tokens/sampler": 1, "failed": 0, "unscored": 0}, [])
    assert caplog.messages[-1].endswith(f" {left} left")


@pytest.mark.parametrize(
    ("ends", "told"),
    [([20, 40, 60], ["", ", 2:40 left", ", 2:20 left"]), ([120, 135, 150], ["", "", ""])],
    ids=["in turn", "side by side"],
)
def test_progress_tells_the_time_left_only_at_a_steady_pace(monkeypatch, caplog, ends, told):
    monkeypatch.setattr(progress, "time", SimpleNamespace(monotonic=iter([0, *ends]).__next__))
    with caplog.at_level(logging.INFO, "espalier"), progress.progress("Scoring", 10) as advance:
        for _ in ends:
            advance()
    assert [message.partition("problems")[2] for message in caplog.messages] == told
