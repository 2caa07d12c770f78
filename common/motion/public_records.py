"""Read the GZIP shards of rasters that public Kaggle datasets hold.

Each feature is one serialised tensor. Training shards have positions in the agent's frame.
Validation shards have them along world axes, beside the matrix that turns them back.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import tensorflow as tf
from google.protobuf.message import DecodeError

from common import records
from common.errors import InputError
from common.motion import reader
from common.motion.raster import Geometry
from common.motion.tracks import FUTURE_STEPS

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


@dataclass(frozen=True, eq=False)
class PublicRecords:
    """Shards that share one layout. Having no index, they are read from start to end."""

    name: str
    geometry: Geometry
    has_targets: bool
    has_keys: bool
    shards: Sequence[Path]
    layout: Layout
    parameter: str

    def __str__(self) -> str:
        frame = "along world axes" if "world_from_agent" in self.layout else "in the agent's frame"
        return f"{len(self.shards):,} public shards, with positions {frame}"

    def dataset(self, batch_size: int, seed: int | None) -> tf.data.Dataset:
        """Return one pass in order, or with a `seed`, endless full batches."""
        names = list(map(str, self.shards))
        if seed is None:
            stream = tf.data.TFRecordDataset(names, "GZIP")
        else:
            read = tf.autograph.experimental.do_not_convert(
                lambda name: tf.data.TFRecordDataset(name, "GZIP")
            )
            stream = (
                tf.data.Dataset.from_tensor_slices(names)
                .shuffle(len(names), seed)
                .interleave(read, _OPEN_SHARDS, num_parallel_calls=tf.data.AUTOTUNE)
                .shuffle(_SHUFFLE_RECORDS, seed)
                .repeat()
            )
        return reader.parsed(stream.batch(batch_size), self._parse)

    def hold_out(self) -> tuple[Self, Self]:
        """Return the part to train on, and the part to validate on."""
        if len(self.shards) < 2:
            raise InputError(f"{self.name} is one shard, so none can be held out. Set VALID_DATA.")
        print(f"There is no VALID_DATA, so {self.shards[-1]} is held out.")
        return replace(self, shards=self.shards[:-1]), replace(self, shards=self.shards[-1:])

    def find_damage(self) -> None:
        """Raise the error that names a bad shard: TensorFlow's own never does."""
        print("A record cannot be read. Looking for its shard.")
        for shard in self.shards:
            if any(layout != self.layout for layout in _layouts(shard, self.parameter)):
                raise InputError(f"{shard} mixes two layouts. Leave it out of {self.parameter}.")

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


def is_public(shard: Path) -> bool:
    """Return whether `shard` is anything but one of ours, which have an index beside them."""
    return not records.index_path(shard).is_file()


def open_shards(shards: Sequence[Path], parameter: str, pixel_size: float) -> PublicRecords:
    """Return the shards as one source, having read the first record of each.

    Args:
        pixel_size: These records do not state theirs.
    """
    layout, *others = (next(_layouts(shard, parameter)) for shard in shards)
    for shard, other in zip(shards[1:], others, strict=True):
        if other != layout:
            raise InputError(
                f"{shard} has images of {other['image'][1]} and {', '.join(other)}, but "
                f"{shards[0]} has {layout['image'][1]} and {', '.join(layout)}. Keep one kind in "
                f"{parameter}."
            )
    channels, size, _ = layout["image"][1]
    has_targets = {"target_positions", "target_availabilities"} <= layout.keys()
    has_keys = {"timestamp", "track_id", "world_from_agent"} <= layout.keys()
    geometry = Geometry(size, pixel_size, (channels - 5) // 2)
    return PublicRecords(str(shards[0]), geometry, has_targets, has_keys, shards, layout, parameter)


def _layouts(shard: Path, parameter: str) -> Iterator[Layout]:
    """Yield the layout of each record: at least one."""
    advice, number = f"Download it again, or leave it out of {parameter}.", 0
    try:
        for record in tf.data.TFRecordDataset(str(shard), "GZIP").as_numpy_iterator():
            yield _layout(records.parse(record))
            number += 1
    except (tf.errors.OpError, DecodeError):
        raise InputError(
            f"{shard} is damaged at record {number + 1}, or is neither a GZIP shard nor one of "
            f"notebook 06's with its .index.json beside it. {advice}"
        ) from None
    except (KeyError, TypeError, ValueError) as error:
        raise InputError(f"{shard} does not hold Lyft rasters ({error!r}). {advice}") from None
    if not number:
        raise InputError(f"{shard} is empty. {advice}")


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
