import shutil
from pathlib import Path
from unittest.mock import patch

import pytest

import espalier
from espalier.online.notifications import bench

from support import viewed
from support.runs import tiny_config


@pytest.fixture(scope="session")
def walked(tmp_path_factory):
    """A run of three steps with forks, whose texts are markup."""
    out = tmp_path_factory.mktemp("view") / "walk"
    forks = {"rollout__fork_turns": [2], "credit__name": "fork", "run__save_every": 1}
    espalier.train(
        tiny_config(env__name="support.envs:MarkupWalk", run__steps=3, eval__episodes=4, **forks), out=out
    )
    return out


@pytest.fixture
def copy(walked, tmp_path):
    return shutil.copytree(walked, tmp_path / "copy")


@pytest.fixture(scope="session")
def kinds(tmp_path_factory):
    """A folder with a short run of each kind, under its name."""
    inputs, folder = tmp_path_factory.mktemp("inputs"), tmp_path_factory.mktemp("kinds")
    for name, config in viewed.configs(inputs).items():
        espalier.train(config, out=folder / name)
    stream = bench.make_stream
    with patch.object(bench, "make_stream", lambda seed: stream(seed)[::12]):
        espalier.bench_online(
            viewed.online_settings(),
            preset="notifications",
            methods=["icl", "online-sdft"],
            seeds=1,
            out=folder,
        )
    shutil.copytree(Path(__file__).parents[1] / "stored/format-1", folder / "stored")
    return folder
