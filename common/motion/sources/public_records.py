"""Read the GZIP shards of rasters that public Kaggle datasets hold.

Each feature is one serialised tensor. Training shards have positions in the agent's frame.
Validation shards have them along world axes, beside the matrix that turns them back.
"""

import itertools
import math
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import tensorflow as tf
from google.protobuf.message import DecodeError

from common import batching
from common.data import records
from common.errors import DamagedShardError, InputError
from common.files import fingerprints
from common.motion.lyft.tracks import FUTURE_STEPS
from common.motion.raster import Geometry
from common.motion.sources import reader
from common.runtime import processes

Layout = dict[str, tuple[tf.DType, tuple[int, ...]]]

_SHAPES = {
    "target_positions": (FUTURE_STEPS, 2),
    "target_availabilities": (FUTURE_STEPS,),
    "world_from_agent": (3, 3),
    "timestamp": (),
    "track_id": (),
}
_MAX_HEADER_BYTES = 64
_SHUFFLE_RECORDS, _OPEN_SHARDS = 512, 16  # A record takes 1.25 MB once it is unzipped.
_MAX_COMPRESSION = 1032  # Deflate's best.


class Shard(NamedTuple):
    """One file. `trailer` is GZIP's own checksum and size of its content."""

    path: Path
    layout: Layout
    examples: int
    trailer: bytes


@dataclass(frozen=True, eq=False)
class PublicRecords:
    """Shards that share one layout. Having no index, they are read from start to end."""

    name: str
    geometry: Geometry
    has_targets: bool
    has_keys: bool
    shards: Sequence[Shard]
    layout: Layout
    parameter: str
    notes: Sequence[str] = ()

    def __str__(self) -> str:
        frame = "along world axes" if "world_from_agent" in self.layout else "in the agent's frame"
        return f"{len(self.shards):,} public shards, with positions {frame}"

    def count(self) -> int:
        """Return the examples in one pass."""
        return sum(shard.examples for shard in self.shards)

    def fingerprint(self) -> fingerprints.Fingerprint:
        """Return what identifies these examples."""
        return fingerprints.of_values(str(self), (shard.trailer for shard in self.shards))

    def dataset(self, batch_size: int, seed: int | None, start: int = 0) -> tf.data.Dataset:
        """See `data.batches`."""
        if seed is None:
            stream = tf.data.TFRecordDataset([str(shard.path) for shard in self.shards], "GZIP")
            return reader.parsed(stream.batch(batch_size), self._parse)

        plain, local_rows = tf.autograph.experimental.do_not_convert, processes.own_rows(batch_size)
        unzip = plain(lambda name: tf.data.TFRecordDataset(name, "GZIP"))

        def mix(names: Any, count: Any, group_seed: Any, seen: Any) -> tf.data.Dataset:
            def shuffle(number: Any, block: Any) -> Any:
                return tf.random.experimental.stateless_shuffle(block, [group_seed, number])

            return (
                tf.data.Dataset.from_tensor_slices(names)
                .interleave(
                    unzip, _OPEN_SHARDS, num_parallel_calls=min(batching.THREADS, _OPEN_SHARDS)
                )
                .apply(tf.data.experimental.assert_cardinality(count))
                .batch(_SHUFFLE_RECORDS)
                .enumerate()
                .map(plain(shuffle))
                .prefetch(1)
                .unbatch()
                .skip(seen)
            )

        spec = (tf.TensorSpec((None,), tf.string), *[tf.TensorSpec((), tf.int64)] * 3)
        groups = tf.data.Dataset.from_generator(
            lambda: self._groups(seed, start * batch_size), output_signature=spec
        )
        stream = groups.flat_map(plain(mix)).batch(batch_size)
        return reader.parsed(stream, lambda batch: self._parse(batch[local_rows]))

    def _groups(self, seed: int, seen: int) -> Iterator[tuple[list[str], int, int, int]]:
        """Yield shards to read together, their count, a seed, and how many to pass over."""
        first, seen = divmod(seen, self.count())
        for epoch in itertools.count(first):
            generator = np.random.default_rng([seed, epoch])
            order = generator.permutation(len(self.shards))
            for group in np.array_split(order, -(-len(order) // _OPEN_SHARDS)):
                shards = [self.shards[at] for at in group]
                count, group_seed = sum(s.examples for s in shards), generator.integers(1, 2**30)
                if seen < count:
                    yield [str(shard.path) for shard in shards], count, int(group_seed), seen
                seen = max(seen - count, 0)

    def hold_out(self) -> tuple[Self, Self]:
        """Return the part to train on, and the part to validate on."""
        if len(self.shards) < 2:
            raise InputError(f"{self.name} is one shard, so none can be held out. Set VALID_DATA.")
        print(f"There is no VALID_DATA, so {self.shards[-1].path} is held out.")
        note = (
            "The last shard was held out. Public shards name no scenes, so it may have near copies "
            "of training rasters. For a sure score, set VALID_DATA to the validation shards."
        )
        held = replace(self, shards=self.shards[-1:], notes=[note])
        return replace(self, shards=self.shards[:-1]), held

    def ids(self) -> dict[int, set[Hashable]]:
        """Return what each shard is known by. Its records do not say which scene they are of."""
        return {at: {shard.trailer} for at, shard in enumerate(self.shards)}

    def without(self, parts: Sequence[int]) -> Self:
        """Leave out the shards that have these keys in `ids`."""
        kept = np.setdiff1d(range(len(self.shards)), parts)
        return replace(self, shards=[self.shards[at] for at in kept])

    def find_damage(self) -> None:
        """Raise the error that names a bad shard: TensorFlow's own never does."""
        print("A record cannot be read. Looking for its shard.")
        for shard in self.shards:
            if open_shard(shard.path, self.parameter, verify=True).examples != shard.examples:
                raise InputError(f"{shard.path} misstates its size. Set SKIP_BAD_SHARDS=True.")

    def _parse(self, serialised: Any) -> dict[str, Any]:
        features = dict.fromkeys(self.layout, tf.io.FixedLenFeature((), tf.string))
        batch = tf.io.parse_example(serialised, features)
        for name, (dtype, shape) in self.layout.items():
            # A serialised tensor ends with its raw values, so a batch needs no loop over rows.
            size, lengths = math.prod(shape) * dtype.size, tf.strings.length(batch[name])
            same_size = tf.debugging.assert_less(lengths, size + _MAX_HEADER_BYTES)
            with tf.control_dependencies([same_size]):
                raw = tf.strings.substr(batch[name], -size, size)
            batch[name] = tf.reshape(tf.io.decode_raw(raw, dtype), (-1, *shape))
        if self.has_targets:
            positions = tf.cast(batch["target_positions"], tf.float64)
            if "world_from_agent" in batch:
                positions @= tf.cast(batch["world_from_agent"][:, :2, :2], tf.float64)
            batch["target_positions"] = tf.cast(positions, tf.float32)
            seen = tf.cast(batch["target_availabilities"], tf.float32) != 0
            batch["target_availabilities"] = tf.cast(seen, tf.float32)
        return batch


def open_shard(path: Path, parameter: str, *, verify: bool) -> Shard:
    """Read a shard's first record, and all the others only if `verify` or its size is odd."""
    layouts = _layouts(path, parameter)
    layout, size = next(layouts)
    with path.open("rb") as file:
        file.seek(-8, 2)
        trailer = file.read()
    # GZIP ends with its content's size, less any multiple of 4 GiB. Records are equal in size.
    sizes = range(
        int.from_bytes(trailer[4:], "little"), path.stat().st_size * _MAX_COMPRESSION, 2**32
    )
    count = next((total // size for total in sizes if total % size == 0), 0)
    if verify or not count:
        count = 1
        for count, (other, _) in enumerate(layouts, 2):  # noqa: B007
            if other != layout:
                raise InputError(f"{path} mixes two layouts. Leave it out of {parameter}.")
    return Shard(path, layout, count, trailer)


def join(shards: Sequence[Shard], parameter: str, pixel_size: float) -> PublicRecords:
    """Return the shards as one source.

    Args:
        pixel_size: These records do not state theirs.
    """
    first, layout = shards[0].path, shards[0].layout
    for path, other, *_ in shards:
        if other != layout:
            raise InputError(
                f"{path} has images of {other['image'][1]} and {', '.join(other)}, but {first} has "
                f"{layout['image'][1]} and {', '.join(layout)}. Keep one kind in {parameter}."
            )
    channels, size, _ = layout["image"][1]
    has_targets = {"target_positions", "target_availabilities"} <= layout.keys()
    has_keys = {"timestamp", "track_id", "world_from_agent"} <= layout.keys()
    geometry = Geometry(size, pixel_size, (channels - 5) // 2)
    return PublicRecords(str(first), geometry, has_targets, has_keys, shards, layout, parameter)


def _layouts(shard: Path, parameter: str) -> Iterator[tuple[Layout, int]]:
    """Yield the layout and the size of each record: at least one."""
    advice, number = f"Download it again, or leave it out of {parameter}.", 0
    try:
        for record in tf.data.TFRecordDataset(str(shard), "GZIP").as_numpy_iterator():
            yield _layout(records.parse(record)), len(record) + records.FRAME_BYTES
            number += 1
    except (tf.errors.OpError, DecodeError):
        raise DamagedShardError(
            f"{shard} is damaged at record {number + 1}, or is neither a GZIP shard nor one of "
            f"notebook 06's with its .index.json beside it. {advice}"
        ) from None
    except (KeyError, TypeError, ValueError) as error:
        raise InputError(f"{shard} does not hold Lyft rasters ({error!r}). {advice}") from None
    if not number:
        raise DamagedShardError(f"{shard} is empty. {advice}")


def _layout(features: dict[str, Any]) -> Layout:
    layout = {}
    for name in ["image", *(name for name in _SHAPES if name in features)]:
        tensor = type(tf.make_tensor_proto(0)).FromString(features[name])
        dtype = tf.as_dtype(tensor.dtype)
        shape = tuple(axis.size for axis in tensor.tensor_shape.dim if axis.size != 1)
        fits = shape == _SHAPES.get(name)
        if name == "image":
            fits = dtype == tf.uint8 and len(shape) == 3 and shape[1] == shape[2]
            fits = fits and shape[0] % 2 == 1 and shape[0] >= 5
        if not (fits and tensor.tensor_content and features[name].endswith(tensor.tensor_content)):
            raise ValueError(f"{name} is {dtype.name} of shape {shape}")
        layout[name] = dtype, shape
    return layout
