import shutil

import numpy as np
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
def expected():
    from tests.motion import helpers  # Loads Keras, which must wait for the runtime.

    maker = helpers.maker(stride=60)
    made = [maker.example(number, row) for number in range(8) for row in maker.rows(number)]
    return {name: np.stack([example[name] for example in made]) for name in made[0]}
