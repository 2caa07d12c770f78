import shutil

import pytest

from common import paths
from tests.motion import helpers


@pytest.fixture(scope="session")
def lyft(real_data):
    return real_data / "lyft"


@pytest.fixture
def copy(tmp_path):
    """The synthetic dataset, to damage."""
    return shutil.copytree(paths.samples("motion"), tmp_path / "lyft")


@pytest.fixture(scope="session")
def motion_records(tmp_path_factory):
    folder = tmp_path_factory.mktemp("motion")
    helpers.write_records(folder)
    return folder
