import json

import pytest
import tensorflow as tf

from common import outputs
from common.data import record_sets, records
from common.errors import InputError


@pytest.fixture
def root(tmp_path):
    """Two splits of ten records, in several shards each."""
    splits = {}
    for split in ("train", "valid"):
        with records.ShardWriter(tmp_path / split, "test", shard_bytes=150) as writer:
            for number in range(10):
                writer.write({"n": number, "text": "ক" * number}, {"n": number})
        splits[split] = {"shards": writer.shards}
    manifest = {"format_version": 1, "kind": "test", "splits": splits}
    outputs.write_json(tmp_path / "manifest.json", manifest)
    return tmp_path


def find(sources):
    return record_sets.read(sources, "test", "train", "DATA", lambda shard, verify: shard)


def test_fetching_by_index_equals_tensorflows_own_reading(root):
    shards = find(root)
    spec = {"n": tf.io.FixedLenFeature([], tf.int64), "text": tf.io.FixedLenFeature([], tf.string)}
    dataset = tf.data.TFRecordDataset(list(map(str, shards)))
    expected = list(dataset.map(lambda r: tf.io.parse_single_example(r, spec)).as_numpy_iterator())
    fetched = [
        records.fetch(row["shard"], row["offset"], row["size"], row["crc32"])
        for shard in shards
        for row in records.read_index(shard, "test", "DATA").to_dict("records")
    ]
    assert len(shards) > 2
    assert fetched == expected == [{"n": n, "text": "ক".encode() * n} for n in range(10)]


def test_every_way_of_naming_a_split_finds_its_shards_once(root):
    expected = sorted((root / "train").glob("*.tfrecord"))
    for sources in (root, root / "train", root / "train/*", [root / "tr*/*0.tfrecord", root]):
        assert find(sources) == expected
    assert record_sets.beside(root / "train/*", "valid", "DATA") == [str(root / "valid")]


def test_a_shard_cut_at_a_record_boundary_is_noticed(root):
    shard = find(root)[0]
    last = records.read_index(shard, "test", "DATA")["offset"].iloc[-1]
    shard.write_bytes(shard.read_bytes()[: last - 12])
    with pytest.raises(InputError, match=shard.name):
        records.read_index(shard, "test", "DATA")
    with pytest.raises(InputError, match=shard.name):
        find(root)


def test_a_flipped_byte_names_its_shard(root):
    shard = find(root)[0]
    row = records.read_index(shard, "test", "DATA").iloc[0]
    content = bytearray(shard.read_bytes())
    content[row["offset"] + 2] ^= 1
    shard.write_bytes(content)
    with pytest.raises(InputError, match=f"{shard.name} is damaged"):
        records.fetch(row["shard"], row["offset"], row["size"], row["crc32"])
    with pytest.raises(InputError, match=f"{shard.name} is damaged at record 1"):
        list(records.scan(shard, "DATA"))


def test_missing_shards_and_unfinished_folders_are_refused(root):
    find(root)[1].unlink()
    with pytest.raises(InputError, match=r"shard-00001\.tfrecord is missing"):
        find(root / "train")
    (root / "manifest.json").unlink()
    with pytest.raises(InputError, match="may be unfinished"):
        find(root / "train")
    with pytest.raises(InputError, match=r"DATA: nothing exists.*Did you mean train"):
        find(root / "trian")


def test_a_later_format_is_refused(root):
    (root / "manifest.json").write_text(json.dumps({"format_version": 2}))
    with pytest.raises(InputError, match=r"format version 2.*Upgrade"):
        find(root)
