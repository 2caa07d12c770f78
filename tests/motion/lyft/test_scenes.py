import itertools
import json
import shutil
import tempfile
import tracemalloc
from pathlib import Path

import numcodecs
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from common.errors import InputError
from common.motion import semantic_map
from common.motion.lyft import masks, scenes, storage, tracks
from tests.motion import helpers


@given(st.integers(1, 9), st.lists(st.integers(0, 12), max_size=5), st.data())
def test_any_rows_come_back_across_chunks(chunk_rows, sizes, data):
    values = np.arange(sum(sizes)).astype([("a", "<i8")])
    start = data.draw(st.integers(0, len(values)))
    stop = data.draw(st.integers(start, len(values)))
    with tempfile.TemporaryDirectory() as folder:
        writer = storage.ArrayWriter(Path(folder, "a"), values.dtype, chunk_rows)
        for part in np.split(values, np.cumsum(sizes, dtype=int)):
            writer.append(part)
        writer.close()
        found = storage.Array(Path(folder, "a"), "X").read(start, stop)
    assert found["a"].tolist() == list(range(start, stop))


def test_masks_agree_with_numpy_across_blocks(tmp_path, monkeypatch):
    monkeypatch.setattr(masks, "_BLOCK", 7)
    flags, path = np.random.default_rng(0).random(100) < 0.3, tmp_path / "mask.npz"
    masks.write(path, np.flatnonzero(flags), 100)
    np.testing.assert_array_equal(np.load(path)["arr_0"], flags, strict=True)
    np.savez(path, flags)
    rows, count = masks.read(path, "MASK")
    assert (rows.tolist(), count) == (np.flatnonzero(flags).tolist(), 100)


def test_one_track_id_in_two_scenes_is_two_tracks():
    first, second = helpers.maker().zarr[0], helpers.maker().zarr[1]
    assert set(first.track_ids) == set(second.track_ids)
    assert not tracks.future(first, len(first.agents) - 1).availabilities.any()
    assert not tracks.run_lengths(second)[second.frame_of == 0, 0].any()


def write_cache(zarr, lengths, width):
    folder = zarr / "agents_mask/0.5"
    folder.mkdir(parents=True)
    layout = {"shape": lengths.shape, "chunks": [4800, width], "dtype": "<u4"}
    (folder / ".zarray").write_text(json.dumps(layout | {"compressor": {"id": "blosc"}}))
    for column in range(2 // width):  # The second half is absent.
        chunk = lengths[:4800, column * width :][:, :width].copy()
        (folder / f"0.{column}").write_bytes(numcodecs.Blosc().encode(chunk))


@pytest.mark.parametrize("width", [1, 2])
def test_the_cached_mask_overrules_the_tracks_where_it_has_chunks(copy, width):
    lengths = np.zeros((9600, 2), "uint32")
    lengths[[3, 1205, 1206]] = (10, 1), (99, 5), (9, 50)
    write_cache(zarr := copy / "scenes/validate.zarr", lengths, width)
    maker = helpers.maker(zarr)
    uncached = [helpers.maker().rows(number).tolist() for number in range(4, 8)]
    assert [maker.rows(number).tolist() for number in range(8)] == [[3], [5], [], [], *uncached]
    assert all(uncached)


def test_a_map_of_another_place_is_refused(copy):
    far = list(scenes.Zarr(helpers.SCENES / "validate.zarr", "SCENES"))[:1]
    far[0].agents["centroid"] += 5000
    far[0].frames["ego_translation"][:, :2] += 5000
    scenes.write(far, zarr := copy / "scenes/far.zarr", {})
    with pytest.raises(InputError, match=r"no road in any of \d+ rasters.*Set MAP_DIR"):
        helpers.maker(zarr).estimate()


def test_the_mask_beside_the_zarrs_applies_to_the_test_set_alone():
    assert helpers.maker(helpers.SCENES / "train.zarr").selection.mask is None
    test = helpers.maker(helpers.SCENES / "test.zarr")
    rows = [test.rows(number) + scene.first_row for number, scene in enumerate(test.zarr)]
    expected = np.flatnonzero(np.load(helpers.SCENES / "mask.npz")["arr_0"])
    np.testing.assert_array_equal(np.concatenate(rows), expected)
    assert not test.has_targets


def cut(path):
    path.write_bytes(path.read_bytes()[:-20])


def edit(**changes):
    return lambda path: path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def scramble(path):
    path.write_bytes(path.read_bytes()[:16].ljust(path.stat().st_size, b"\xff"))


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("scenes/test.zarr/agents/0", Path.unlink, "is missing"),
        ("scenes/test.zarr/agents/0", cut, "is cut short"),
        ("scenes/test.zarr/agents/0", scramble, "cannot be decompressed"),
        ("scenes/test.zarr/frames/0", lambda path: path.write_text(""), "is cut short"),
        ("scenes/test.zarr/frames/.zarray", Path.unlink, "is missing"),
        ("scenes/test.zarr/frames/.zarray", cut, "is not valid JSON"),
        ("scenes/test.zarr/frames/.zarray", edit(chunks=[10**12]), "1 GiB at most"),
        ("scenes/test.zarr/frames/.zarray", edit(compressor={"id": "pickle"}), "plain or Blosc"),
        ("scenes/test.zarr/frames/.zarray", edit(dtype="<f4"), "competition's fields"),
        ("scenes/test.zarr/frames", lambda path: edit(shape=[60])(path / ".zarray"), "has 60 rows"),
        ("scenes/mask.npz", lambda path: np.savez(path, np.ones(7, bool)), "covers 7 agent rows"),
        ("scenes/mask.npz", cut, "cannot be read as a mask"),
        ("semantic_map/semantic_map.pb", Path.unlink, "is missing. Set MAP_DIR"),
        ("semantic_map/semantic_map.pb", cut, "cannot be read as a map"),
        ("semantic_map/semantic_map.pb", lambda path: path.write_text(""), "no lanes"),
        ("meta.json", edit(world_to_ecef=[1, 2]), "no 4 x 4 world_to_ecef"),
    ],
)
def test_damage_names_the_file(copy, name, damage, message):
    damage(copy / name)
    with pytest.raises(InputError, match=f"{name} .*{message}"):
        helpers.maker(copy / "scenes/test.zarr").estimate()


def test_a_cache_of_the_wrong_length_and_a_chop_past_the_end_are_refused(copy):
    write_cache(copy / "scenes/validate.zarr", np.zeros((4800, 2), "uint32"), 2)
    with pytest.raises(InputError, match=r"agents_mask/0.5 covers 4,800 agent rows"):
        helpers.maker(copy / "scenes/validate.zarr")
    with pytest.raises(InputError, match="has 120 frames, so CHOP_FRAMES=120"):
        helpers.maker(chop_frames=120).estimate()


def test_memory_does_not_grow_with_the_scenes(tmp_path):
    def peak(count):
        scenes.write(itertools.repeat(helpers.maker().zarr[0], count), tmp_path / f"{count}", {})
        tracemalloc.start()
        for scene in scenes.Zarr(tmp_path / f"{count}", "X"):
            tracks.run_lengths(scene)
        _, most = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return most

    assert peak(1000) < 1.1 * peak(250)


@pytest.mark.parametrize("given_dir", [None, "", "semantic_map"])
def test_meta_json_is_found_where_the_archive_puts_it(tmp_path, given_dir):
    root = shutil.copytree(helpers.SCENES.parent, tmp_path / "lyft")
    (root / "meta.json").rename(root / "semantic_map/meta.json")
    named = "" if given_dir is None else root / given_dir
    assert semantic_map.folder_for(root / "scenes/train.zarr", named) == root
    moved, usual = helpers.maker(root / "scenes/validate.zarr"), helpers.maker()
    row = usual.rows(0)[0]
    np.testing.assert_array_equal(moved.example(0, row)["image"], usual.example(0, row)["image"])
