import shutil

import pytest

from common import paths


@pytest.fixture(scope="session")
def lyft(real_data):
    return real_data / "lyft"


@pytest.fixture
def copy(tmp_path):
    """The synthetic dataset, to damage."""
    return shutil.copytree(paths.samples("motion"), tmp_path / "lyft")
