import shutil

import numpy as np
import pytest

from common.errors import InputError
from common.motion import data
from tests.motion import helpers
from tests.motion.helpers import everything, keys


@pytest.mark.parametrize("validation", [False, True])
def test_public_records_come_back_in_the_agents_frame(tmp_path, expected, validation):
    helpers.write_public(tmp_path / "part/shard0.tfrecord", expected, validation=validation)
    train, valid, _ = data.open_splits(tmp_path, tmp_path / "part/shard*.tfrecord")
    found = everything(valid)
    assert (valid.has_keys, valid.geometry.shape) == (validation, helpers.SMALL.shape)
    for name in ("image", "target_positions", "target_availabilities"):
        np.testing.assert_allclose(found[name], expected[name], atol=1e-5, strict=True)
    assert not validation or keys(found) == keys(expected)
    with data.for_training(train, 200, 0) as batches:
        assert next(batches)[0].shape == (200, *helpers.SMALL.shape)


def test_a_public_shard_that_is_scored_is_not_trained_on(tmp_path, expected):
    for number in range(3):
        rows = {name: values[number : number + 1] for name, values in expected.items()}
        helpers.write_public(tmp_path / f"train/shard{number}.tfrecord", rows, validation=True)
    copy = shutil.copy(tmp_path / "train/shard1.tfrecord", tmp_path / "shard9.tfrecord")
    train, valid, _ = data.open_splits(tmp_path / "train", copy)
    assert keys(everything(train)) == [keys(expected)[0], keys(expected)[2]]
    assert "1 of the 3 training shards" in valid.notes[0]


def test_a_cut_or_empty_public_shard_is_named(tmp_path, expected):
    for number in range(2):
        helpers.write_public(
            path := tmp_path / f"shard{number}.tfrecord", expected, validation=False
        )
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    with pytest.raises(InputError, match=r"shard1.tfrecord is damaged at record"):
        everything(data.open_splits([], tmp_path)[1])
    path.write_bytes(b"")
    with pytest.raises(InputError, match=r"shard1.tfrecord is empty"):
        data.open_splits([], tmp_path)


def test_a_changed_byte_in_our_records_is_named(tmp_path, motion_records):
    shard = shutil.copytree(motion_records, tmp_path / "a") / "records/shard-00001.tfrecord"
    content = bytearray(shard.read_bytes())
    content[-50] ^= 1
    shard.write_bytes(content)
    with pytest.raises(InputError, match=r"shard-00001.tfrecord is damaged at byte"):
        everything(data.open_splits([], tmp_path / "a")[1])
