import os
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def test_data():
    folder = os.environ.get("ESPALIER_TEST_DATA")
    if not folder or not Path(folder).is_dir():
        pytest.skip("ESPALIER_TEST_DATA does not name a folder of public data")
    return Path(folder)
