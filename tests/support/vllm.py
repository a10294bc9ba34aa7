"""The `sampler` section for a real vLLM, where there is one, or for its stand-in."""

import os
from pathlib import Path

import pytest

from support.coding import peer
from support.forking import forking_python

_TESTS = Path(__file__).parents[1]


@pytest.fixture
def real(monkeypatch):
    variables = {"KVCACHE_SPACE": "1", "NUM_OF_RESERVED_CPU": "0", "OMP_THREADS_BIND": "nobind"}
    for name, value in variables.items():
        monkeypatch.setenv(f"VLLM_CPU_{name}", value)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.setenv("PYTHONPATH", str(_TESTS), prepend=os.pathsep)
    return {"name": "vllm", "command": f"{peer('vllm')}/bin/vllm serve", "extra_args": "--enforce-eager"}


@pytest.fixture
def stand_in(monkeypatch, tmp_path):
    """Its notes are in `tmp_path`."""
    monkeypatch.setenv("PYTHONPATH", str(_TESTS), prepend=os.pathsep)
    command = f"{forking_python()} -m support.vllm_stand_in"
    return {"name": "vllm", "command": command, "extra_args": f"--notes {tmp_path}", "timeout": 120}


@pytest.fixture(params=["stand_in", "real"])
def either(request):
    return request.getfixturevalue(request.param)
