"""Store examples in TFRecord shards, and fetch any one of them without reading the rest.

Beside each shard lies an index of its records' sizes, checksums and a few summary
fields. Training plans its batches from the indexes alone, and a shard that is cut short
is caught by its size, where TensorFlow would read what is left without a word.
"""

import itertools
import os
import zlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from types import TracebackType
from typing import Any, Self

import pandas as pd

from common import outputs
from common.errors import DamagedShardError, InputError
from common.files import json_files

FORMAT_VERSION = 1
SUFFIX = ".tfrecord"
MANIFEST = "manifest.json"
PLACE = ["shard", "offset", "size", "crc32"]  # The columns of an index that `fetch` takes.
# TFRecord puts a length and its checksum before each record, and a checksum after it.
_HEADER_BYTES, _FOOTER_BYTES = 12, 4
FRAME_BYTES = _HEADER_BYTES + _FOOTER_BYTES

Features = Mapping[str, bytes | str | int]


class ShardWriter:
    """Writes records into numbered shards of about `shard_bytes`, each whole or absent.

    Args:
        shards: The entries of those that the folder has already.
    """

    def __init__(
        self, folder: Path, kind: str, shard_bytes: int, shards: Sequence[dict[str, Any]] = ()
    ) -> None:
        folder.mkdir(exist_ok=True)
        self._folder, self._kind, self._shard_bytes = folder, kind, shard_bytes
        self._file: Any = None
        self._index: list[dict[str, Any]] = []
        self._bytes = 0
        self.shards = list(shards)

    def write(self, features: Features, summary: Mapping[str, Any]) -> None:
        """Add one record, and `summary` to the index."""
        if self._file is None:
            import tensorflow as tf

            self._file = tf.io.TFRecordWriter(str(self._partial()))
        record = serialise(features)
        self._file.write(record)
        self._index.append({**summary, "size": len(record), "crc32": zlib.crc32(record)})
        self._bytes += len(record) + FRAME_BYTES
        if self._bytes >= self._shard_bytes:
            self._finish_shard()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if self._file is not None and error is None:
            self._finish_shard()

    def _partial(self) -> Path:
        return self._folder / ".shard.partial"

    def _finish_shard(self) -> None:
        self._file.close()
        shard = self._folder / f"shard-{len(self.shards):05d}{SUFFIX}"
        columns = {name: [row[name] for row in self._index] for name in self._index[0]}
        index = {"format_version": FORMAT_VERSION, "kind": self._kind, "records": columns}
        outputs.write_json(index_path(shard), index, indent=None)
        outputs.flush(self._partial())
        self._partial().replace(shard)
        self.shards.append({"file": shard.name, "examples": len(self._index), "bytes": self._bytes})
        self._file, self._index, self._bytes = None, [], 0


def serialise(features: Features) -> bytes:
    """Return a `tf.train.Example`, the same bytes for the same features."""
    import tensorflow as tf

    example = tf.train.Example()
    for name, value in features.items():
        feature = example.features.feature[name]
        if isinstance(value, int):
            feature.int64_list.value.append(value)
        else:
            feature.bytes_list.value.append(value.encode() if isinstance(value, str) else value)
    return example.SerializeToString(deterministic=True)


def parse(record: bytes) -> dict[str, Any]:
    """Return the first value of each feature of a `tf.train.Example`."""
    import tensorflow as tf

    features = tf.train.Example.FromString(record).features.feature
    return {
        name: next(iter(getattr(feature, kind).value), None)
        for name, feature in features.items()
        if (kind := feature.WhichOneof("kind"))
    }


def index_path(shard: Path) -> Path:
    """Return where the index of `shard` lies."""
    return shard.with_suffix(".index.json")


def read_index(shard: Path, kind: str, parameter: str, *, verify: bool = False) -> pd.DataFrame:
    """Return a row for each record: its summary, and what `fetch` needs.

    Args:
        verify: Check every record's checksum now, and not only when it is fetched.
    """
    path, advice = index_path(shard), f"Copy or create it again, or leave it out of {parameter}."
    try:
        stored = json_files.read_object(path, parameter)
        index = pd.DataFrame(stored["records"]).astype({"size": "int64", "crc32": "int64"})
        ends = (index["size"].abs() + FRAME_BYTES).cumsum()
        written = ends.iloc[-1]
    except (IndexError, KeyError, OverflowError, TypeError, ValueError):
        raise DamagedShardError(
            f"{path}, the index of {shard.name}, is damaged. {advice}"
        ) from None
    _check_stamp(stored, path, kind, parameter)
    if (size := shard.stat().st_size) != written:
        raise DamagedShardError(
            f"{shard} has {size:,} bytes, but {written:,} were written. {advice}"
        )
    index = index.assign(shard=str(shard), offset=ends - index["size"] - _FOOTER_BYTES)
    for place in index[PLACE].itertuples(index=False) if verify else ():
        fetch_bytes(*place)
    return index


def read_stamped(path: Path, kind: str, parameter: str) -> dict[str, Any]:
    """Return a manifest, if this release can read it."""
    _check_stamp(stored := json_files.read_object(path, parameter), path, kind, parameter)
    return stored


def _check_stamp(stored: dict[str, Any], path: Path, kind: str, parameter: str) -> None:
    json_files.check_version(stored.get("format_version", 0), FORMAT_VERSION, path)
    if stored.get("kind") != kind:
        raise InputError(f"{path} does not describe {kind} records. Check {parameter}.")


def scan(shard: Path, parameter: str) -> Iterator[tuple[dict[str, Any], dict[str, Any]]]:
    """Read a shard that has no index, yielding each record's features and its place."""
    import tensorflow as tf
    from google.protobuf.message import DecodeError

    advice = f"Copy or create it again, or leave it out of {parameter}."
    if not shard.stat().st_size:
        raise DamagedShardError(f"{shard} is empty. {advice}")
    offset, stream = _HEADER_BYTES, tf.data.TFRecordDataset(str(shard)).as_numpy_iterator()
    for number in itertools.count(1):
        try:
            record = next(stream)
            features = parse(record)
        except StopIteration:
            return
        except (tf.errors.DataLossError, DecodeError):
            raise DamagedShardError(
                f"{shard} is damaged at record {number}, or is not an uncompressed TFRecord "
                f"file. {advice}"
            ) from None
        place = {"size": len(record), "crc32": zlib.crc32(record)}
        yield features, {**place, "shard": str(shard), "offset": offset}
        offset += len(record) + FRAME_BYTES


def fetch(shard: str, offset: int, size: int, crc32: int) -> dict[str, Any]:
    """Return the features of one record, given its place from an index."""
    return parse(fetch_bytes(shard, offset, size, crc32))


def fetch_bytes(shard: str, offset: int, size: int, crc32: int) -> bytes:
    """Return one record as it is stored, if its checksum is right."""
    try:
        # Without a file object, which would hold Python's lock five times as long.
        descriptor = os.open(shard, os.O_RDONLY | getattr(os, "O_BINARY", 0))
        try:
            os.lseek(descriptor, offset, os.SEEK_SET)
            record = os.read(descriptor, size)
        finally:
            os.close(descriptor)
    except OSError as error:
        raise DamagedShardError(f"{shard} cannot be read ({error.strerror}).") from None
    if zlib.crc32(record) != crc32:
        raise DamagedShardError(f"{shard} is damaged at byte {offset:,}. Copy or create it again.")
    return record
