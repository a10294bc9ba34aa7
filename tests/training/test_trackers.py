"""What TensorBoard and Weights & Biases hold, as their own readers find it."""

import json

import pytest
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator
from wandb.proto.wandb_internal_pb2 import Record

import espalier

from support.runs import metrics, summary, tiny_config


def in_tensorboard(run, name):
    events = EventAccumulator(str(run / "tensorboard")).Reload().Tensors(name)
    return [(event.step, pytest.approx(event.tensor_proto.float_val[0])) for event in events]


def records(file):
    """W&B's log is LevelDB's: blocks of 32 kB, with a header of 7 bytes before each piece of a record."""
    data, at, pieces = file.read_bytes(), 7, b""
    while at + 7 <= len(data):
        if (room := -at % 2**15) < 7:
            at += room
        length, kind = int.from_bytes(data[at + 4 : at + 6], "little"), data[at + 6]
        pieces, at = pieces + data[at + 7 : at + 7 + length], at + 7 + length
        if kind in (1, 4):  # whole, or the last piece
            yield Record.FromString(pieces)
            pieces = b""


def in_wandb(run):
    """The rows and the exit code of each of its runs, the oldest first."""
    for file in sorted(run.glob("wandb/offline-run-*/*.wandb"), key=lambda file: file.stat().st_mtime_ns):
        found = list(records(file))
        items = [one.history.item for one in found if one.HasField("history")]
        rows = [{one.key or one.nested_key[0]: json.loads(one.value_json) for one in row} for row in items]
        yield rows, next(one.exit.exit_code for one in found if one.HasField("exit"))


def curve(rows, name):
    return [(row["step"], row[name]) for row in rows if name in row]


def test_trackers_hold_the_steps_that_stand_and_tell_how_a_run_ended(tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    collapse = {"optim__lr": 0.3, "guards__rate_factor": 0.003, "guards__kl": {"patience": 1, "limit": 3}}
    config = tiny_config(**collapse, run__steps=4, eval__episodes=2, run__trackers="tensorboard,wandb")
    config |= {"run.wandb_mode": "offline", "run.wandb_project": "mine"}

    def fail(row):
        if row["lr"] < 0.3 and row["step"] == 3:
            raise ValueError("The callback broke")

    with pytest.raises(ValueError, match="broke"):
        espalier.train(config, out=tmp_path, on_step=fail)
    espalier.train(config, out=tmp_path, resume=True)
    rows = [{"step": 0, "eval/score": summary(tmp_path)["eval"]["before"]["score"]}, *metrics(tmp_path)]
    (undone, rolled_back), (_, failed), (last, finished) = in_wandb(tmp_path)
    assert (undone[-1]["lr"], rolled_back, failed, finished) == (0.3, 1, 1, 0)
    begun = [one for file in tmp_path.glob("wandb/*/*.wandb") for one in records(file) if one.HasField("run")]
    assert {one.run.project for one in begun} == {"mine"}
    for name in ("lr", "reward", "eval/score"):
        assert in_tensorboard(tmp_path, name) == curve(rows, name) == curve(last, name)


def test_a_tracker_that_fails_does_not_stop_the_run(tmp_path, caplog):
    espalier.train(tiny_config(), out=tmp_path)
    (tmp_path / "tensorboard").write_text("in the way")
    result = espalier.train(tiny_config(run__steps=3, run__trackers="tensorboard"), out=tmp_path, resume=True)
    assert (result["status"], result["step"]) == ("finished", 3)
    assert "goes on without tensorboard" in caplog.text
