"""Store examples in TFRecord shards, and fetch any one of them without reading the rest.

Beside each shard lies an index of its records' sizes, checksums and a few summary
fields. Training plans its batches from the indexes alone, and a shard that is cut short
is caught by its size, where TensorFlow would read what is left without a word.
"""

import itertools
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import TracebackType
from typing import Any, Self

import pandas as pd

from common import hub, outputs
from common.errors import InputError

FORMAT_VERSION = 1
SUFFIX = ".tfrecord"
MANIFEST = "manifest.json"
# TFRecord puts a length and its checksum before each record, and a checksum after it.
_HEADER_BYTES, _FOOTER_BYTES = 12, 4

Features = Mapping[str, bytes | str | int]


class ShardWriter:
    """Writes records into numbered shards of about `shard_bytes`, each whole or absent."""

    def __init__(self, folder: Path, kind: str, shard_bytes: int) -> None:
        folder.mkdir()
        self._folder, self._kind, self._shard_bytes = folder, kind, shard_bytes
        self._file: Any = None
        self._index: list[dict[str, Any]] = []
        self._bytes = 0
        self.shards: list[dict[str, Any]] = []

    def write(self, features: Features, summary: Mapping[str, Any]) -> None:
        """Add one record, and `summary` to the index."""
        if self._file is None:
            import tensorflow as tf

            self._file = tf.io.TFRecordWriter(str(self._partial()))
        record = serialise(features)
        self._file.write(record)
        self._index.append({**summary, "size": len(record), "crc32": zlib.crc32(record)})
        self._bytes += _HEADER_BYTES + len(record) + _FOOTER_BYTES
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


def read_index(shard: Path, kind: str, parameter: str) -> pd.DataFrame:
    """Return a row for each record: its summary, and what `fetch` needs."""
    stored = read_stamped(index_path(shard), kind, parameter)
    index = pd.DataFrame(stored["records"])
    ends = (index["size"] + _HEADER_BYTES + _FOOTER_BYTES).cumsum()
    if (size := shard.stat().st_size) != ends.iloc[-1]:
        raise InputError(
            f"{shard} has {size:,} bytes, but {ends.iloc[-1]:,} were written. Copy or create it "
            f"again, or leave it out of {parameter}."
        )
    return index.assign(shard=str(shard), offset=ends - index["size"] - _FOOTER_BYTES)


def read_stamped(path: Path, kind: str, parameter: str) -> dict[str, Any]:
    """Return a manifest or an index, if this release can read it."""
    stored = hub.read_json(path, parameter)
    check_version(stored.get("format_version", 0), path)
    if stored.get("kind") != kind:
        raise InputError(f"{path} does not describe {kind} records. Check {parameter}.")
    return stored


def check_version(version: int, path: Path) -> None:
    """Refuse what a later release wrote."""
    if version > FORMAT_VERSION:
        raise InputError(
            f"{path} has format version {version}, and this release reads up to "
            f"{FORMAT_VERSION}. Upgrade tpu-notebooks."
        )


def scan(shard: Path, parameter: str) -> Iterator[tuple[dict[str, Any], dict[str, Any]]]:
    """Read a shard that has no index, yielding each record's features and its place."""
    import tensorflow as tf
    from google.protobuf.message import DecodeError

    advice = f"Copy or create it again, or leave it out of {parameter}."
    if not shard.stat().st_size:
        raise InputError(f"{shard} is empty. {advice}")
    offset, stream = _HEADER_BYTES, tf.data.TFRecordDataset(str(shard)).as_numpy_iterator()
    for number in itertools.count(1):
        try:
            record = next(stream)
            features = parse(record)
        except StopIteration:
            return
        except (tf.errors.DataLossError, DecodeError):
            raise InputError(
                f"{shard} is damaged at record {number}, or is not an uncompressed TFRecord "
                f"file. {advice}"
            ) from None
        place = {"size": len(record), "crc32": zlib.crc32(record)}
        yield features, {**place, "shard": str(shard), "offset": offset}
        offset += len(record) + _FOOTER_BYTES + _HEADER_BYTES


def fetch(shard: str, offset: int, size: int, crc32: int) -> dict[str, Any]:
    """Return the features of one record, given its place from an index."""
    return parse(fetch_bytes(shard, offset, size, crc32))


def fetch_bytes(shard: str, offset: int, size: int, crc32: int) -> bytes:
    """Return one record as it is stored, if its checksum is right."""
    with Path(shard).open("rb") as file:
        file.seek(offset)
        record = file.read(size)
    if zlib.crc32(record) != crc32:
        raise InputError(f"{shard} is damaged at byte {offset:,}. Copy or create it again.")
    return record
