import os
from pathlib import Path

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def test_data():
    folder = os.environ.get("ESPALIER_TEST_DATA")
    if not folder or not Path(folder).is_dir():
        pytest.skip("ESPALIER_TEST_DATA does not name a folder of public data")
    return Path(folder)


@pytest.fixture(autouse=True)
def _no_outside_config(monkeypatch, tmp_path_factory):
    """A developer's own site file must not reach the tests."""
    site = tmp_path_factory.getbasetemp() / "site.yaml"
    if not site.exists():
        site.write_text("cluster: {learners: 1}\n")
    monkeypatch.setenv("ESPALIER_SITE", str(site))


@pytest.fixture
def command(capsys):
    """Runs `espalier` in this process, and returns its exit status, stdout and stderr."""
    from espalier.cli import main

    def run(*arguments):
        capsys.readouterr()
        status = main([str(argument) for argument in arguments])
        return status, *capsys.readouterr()

    return run
