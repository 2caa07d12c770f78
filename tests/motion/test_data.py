import itertools
import shutil
from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest

from common.errors import InputError
from common.files import kaggle_mounts
from common.motion import data, examples, raster, writer
from common.motion.lyft import scenes
from common.runtime import hardware
from tests import support
from tests.motion import helpers
from tests.motion.helpers import everything, keys

ZARR = helpers.SCENES / "validate.zarr"
FROM_ZARR = {"fallback": helpers.SMALL, "stride": 60, "workers": 1}


def test_any_number_of_workers_writes_the_same_bytes(tmp_path, motion_records, expected):
    manifest = helpers.write_records(tmp_path, workers=2)
    shards = manifest["splits"]["records"]["shards"]
    assert len(shards) > 1 and manifest["coordinate_frame"] == "agent"
    for path in tmp_path.rglob("*.*"):
        assert path.read_bytes() == (motion_records / path.relative_to(tmp_path)).read_bytes()
    estimate = helpers.maker(stride=60).estimate()
    assert estimate.examples == manifest["examples"] == len(expected["image"])
    assert estimate.bytes == pytest.approx(sum(shard["bytes"] for shard in shards), rel=0.15)


def test_records_that_would_not_be_kept_are_refused(tmp_path, monkeypatch):
    def describe(gigabytes):
        return writer.describe(examples.Estimate(1, int(gigabytes * 1e9)), tmp_path / "run")

    (tmp_path / "run/records").mkdir(parents=True)
    monkeypatch.setattr(shutil, "disk_usage", lambda folder: SimpleNamespace(free=60 * 10**9))
    monkeypatch.setattr(kaggle_mounts, "WORKING", tmp_path)
    assert describe(50) == "About 1 examples, in 50,000 MB."
    with pytest.raises(InputError, match=r"room for 60.00 GB. Multiply STRIDE or NUM_PARTS by 2,"):
        describe(61)

    monkeypatch.setattr(hardware, "host", lambda: "kaggle")
    with (tmp_path / "run/records/shard-00000.tfrecord").open("wb") as file:
        file.truncate(5 * 10**9)  # An earlier run's, which will move aside. It takes no disk.
    describe(14.9)
    with pytest.raises(InputError, match=r"keep only another 15.00 GB.*NUM_PARTS by 4,"):
        describe(50)
    (tmp_path / "run/unfinished.json").touch()
    describe(19.9)
    shutil.rmtree(tmp_path / "run")


def test_records_and_zarrs_give_the_same_examples(motion_records, expected):
    for source in data.open_splits(motion_records, ZARR, **FROM_ZARR)[:2]:
        for name, found in everything(source).items():
            np.testing.assert_array_equal(found, expected[name], strict=True)


@pytest.mark.parametrize("seed", [0, 1])
def test_training_batches_are_full_and_pass_over_every_row(motion_records, expected, seed):
    records, zarr, _ = data.open_splits(motion_records, ZARR, **FROM_ZARR)
    wanted = keys(expected)
    drawn = helpers.joined(itertools.islice(data.batches(records, 3, seed), len(wanted)))
    assert Counter(keys(drawn)) == dict.fromkeys(wanted, 3)
    assert keys(drawn)[: len(wanted)] != wanted

    first, again = (keys(next(data.batches(zarr, 2 * len(wanted), seed))) for _ in range(2))
    assert first == again and Counter(first) == dict.fromkeys(wanted, 2)


def test_rasters_of_another_size_are_refused(tmp_path, motion_records):
    helpers.write_records(tmp_path, geometry=raster.Geometry(48, 2.0, 2))
    for arguments, options in [
        ((motion_records, tmp_path), {}),
        (([], [motion_records, tmp_path]), {}),
        (([], tmp_path), {"raster_size": 32}),
        (([], tmp_path), {"trained_on": helpers.SMALL}),
    ]:
        with pytest.raises(InputError, match=rf"{tmp_path}/records/shard-00000.*9 x 48 x 48"):
            data.open_splits(*arguments, **options)


def test_the_datasets_own_folder_points_to_its_zarrs():
    with pytest.raises(InputError, match=r"Set TRAIN_DATA to one, such as .*scenes/test.zarr"):
        data.open_splits(helpers.SCENES.parent, [])


def test_a_test_set_is_not_scored():
    with pytest.raises(InputError, match=r"test.zarr is a test set"):
        data.open_splits([], helpers.SCENES / "test.zarr")


def test_whole_scenes_are_held_out(motion_records, expected):
    for given in (motion_records, ZARR):
        train, valid = (everything(each) for each in data.open_splits(given, [], **FROM_ZARR)[:2])
        assert keys(train) + keys(valid) == keys(expected)
        assert valid["timestamp"].min() - train["timestamp"].max() > 60e9


def test_whole_tracks_of_a_lone_scene_are_held_out(lyft):
    zarr = lyft / "scenes/single_scene.zarr"
    parts = data.open_splits(zarr, [], fallback=helpers.SMALL, workers=1)[:2]
    train, valid = (everything(part)["track_id"] for part in parts)
    assert len(train) + len(valid) == 1127
    assert (len(set(train)), len(set(valid)), set(train) & set(valid)) == (28, 7, set())


def test_a_model_goes_on_at_another_size_only_if_it_trains(motion_records, capsys):
    zarr, small = helpers.SCENES / "validate.zarr", raster.Geometry(16, 4.0, 2)
    options = {"trained_on": small, "stride": 60, "valid_chop_frames": 100}
    assert data.open_splits(zarr, zarr, is_training=True, **options)[0].geometry == small
    for source, asked in ((zarr, {"raster_size": 32, "pixel_size": 2.0}), (motion_records, {})):
        found = data.open_splits(source, source, is_training=True, **options, **asked)
        assert found[0].geometry == found[1].geometry == helpers.SMALL
        for train, is_training in ((source, False), ([], True)):
            with pytest.raises(InputError, match=r"MODEL.*RASTER_SIZE"):
                data.open_splits(train, source, is_training=is_training, **options, **asked)
    assert "already chosen, so VALID_CHOP_FRAMES is not used" in capsys.readouterr().out
    with pytest.raises(InputError, match="Set HISTORY_FRAMES=2"):
        data.open_splits(zarr, zarr, is_training=True, history_frames=3, **options)


def test_no_scene_is_both_trained_on_and_scored(tmp_path, copy, motion_records, expected):
    whole = scenes.Zarr(ZARR, "SCENES")
    scenes.write([whole[2], whole[5]], two := copy / "scenes/two.zarr", {})
    helpers.write_records(chopped := tmp_path / "chopped", zarr=two, chop_frames=100)
    scored = np.concatenate([whole[2].frames["timestamp"], whole[5].frames["timestamp"]])
    others = [key for key in keys(expected) if key[0] not in scored]
    for given in itertools.product([ZARR, motion_records], [two, chopped]):
        train, valid, _ = data.open_splits(*given, **FROM_ZARR)
        assert keys(everything(train)) == others
        assert "2 of the 8 training scenes are among" in valid.notes[0]

    # A copy in TRAIN_DATA of the scene that is held out.
    train, valid, _ = data.open_splits([ZARR, two], [], **FROM_ZARR)
    assert (train.places, valid.places) == (
        [*((0, number) for number in (0, 1, 2, 3, 4, 6, 7)), (1, 0)],
        [(1, 1)],
    )
    train, valid, _ = data.open_splits(motion_records, ZARR, **FROM_ZARR)
    assert train.count() == len(expected["image"]) and "training data itself" in valid.notes[0]
    assert not data.open_splits(helpers.SCENES / "train.zarr", ZARR, **FROM_ZARR)[1].notes


def test_records_with_no_scene_ids_are_known_by_their_content(tmp_path):
    stored = support.ROOT / "tests/stored/releases/ab351d8/runs/06_lyft_records"
    _, valid, _ = data.open_splits(stored, shutil.copytree(stored, tmp_path / "copy"))
    assert "training data itself" in valid.notes[0]


def test_a_huge_validation_is_chopped_unless_the_user_says_otherwise(monkeypatch):
    def frames(given):
        valid = data.open_splits([], ZARR, **FROM_ZARR, valid_chop_frames=given)[1]
        return valid.makers[0].selection.chop_frames

    assert frames(None) == 0
    monkeypatch.setattr(data, "_MANY_TO_VALIDATE", 10)
    assert (frames(None), frames(0)) == (100, 0)
