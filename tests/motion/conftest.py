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


@pytest.fixture(scope="session")
def motion_records(tmp_path_factory):
    from tests.motion import helpers  # Loads Keras, which must wait for the runtime.

    folder = tmp_path_factory.mktemp("motion")
    helpers.write_records(folder)
    return folder
