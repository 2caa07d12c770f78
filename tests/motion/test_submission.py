import numpy as np
import pandas as pd
import pytest

from common.errors import InputError
from common.motion import submission
from common.motion.lyft import tracks

TIMESTAMP = 1571846891402547047  # Odd, and past what a float64 can hold.


def rows(confidences, tracks=(1, 2)):
    modes = len(confidences)
    offsets = np.broadcast_to(np.arange(1.0, modes + 1)[:, None, None], (2, modes, 50, 2))
    keys = np.array([(TIMESTAMP, track) for track in tracks])
    return submission.Rows(keys, np.array([confidences] * 2), offsets)


def test_ahead_of_an_agent_facing_north_is_north(tmp_path):
    pose = np.array([[[0, -1, 100], [1, 0, 200], [0, 0, 1]]] * 2)
    ahead = tracks.to_world_axes(np.tile([1.0, 0], (2, 1, 50, 1)), pose)
    submission.write(tmp_path / "s.csv", [rows([1.0])._replace(offsets=ahead)])
    table = pd.read_csv(tmp_path / "s.csv")
    assert table.shape == (2, 305) and table.columns[-1] == "coord_y249"
    assert table["timestamp"].tolist() == [TIMESTAMP] * 2
    assert table.iloc[0, 2:7].tolist() == [1, 0, 0, 0, 1]
    assert not table.loc[:, "coord_x10":].any(axis=None)


def test_the_likeliest_three_of_four_modes_are_kept(tmp_path):
    submission.write(tmp_path / "s.csv", [rows([0.1, 0.5, 0.15, 0.25])])
    found = submission.read(tmp_path / "s.csv")
    np.testing.assert_allclose(found.weights[0], np.array([0.5, 0.25, 0.15]) / 0.9)
    assert found.offsets[0, :, 0, 0].tolist() == [2, 4, 3]


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        (rows([1.0], tracks=(1, 1)), "has an agent twice"),
        (rows([1.0, np.nan]), "not finite"),
        (rows([2.0, -1.0]), "not probabilities"),
    ],
)
def test_a_bad_submission_never_takes_its_name(tmp_path, bad, message):
    with pytest.raises(InputError, match=message):
        submission.write(tmp_path / "s.csv", [bad])
    assert not list(tmp_path.iterdir())
