import os
from pathlib import Path

import pytest

from common.speech import samples


@pytest.fixture(scope="session")
def real_data():
    default = Path(__file__).absolute().parents[2] / "shared" / "data"
    folder = Path(os.environ.get("TPU_NOTEBOOKS_REAL_DATA", default)).absolute()
    if not folder.is_dir():
        pytest.skip(f"No real data at {folder}. Set TPU_NOTEBOOKS_REAL_DATA.")
    return folder


@pytest.fixture
def optimised(monkeypatch):
    """Have the processes that this test starts compile as a user's would."""
    monkeypatch.delenv("XLA_FLAGS")


@pytest.fixture(scope="session")
def speech_records(tmp_path_factory):
    return samples.write_records(tmp_path_factory.mktemp("speech") / "records")


@pytest.fixture(scope="session")
def motion_records(tmp_path_factory):
    from tests.motion import helpers  # Loads Keras, which must wait for the runtime.

    folder = tmp_path_factory.mktemp("motion")
    helpers.write_records(folder)
    return folder
