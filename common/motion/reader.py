"""Stream examples from our own records or straight from a zarr, parsing a batch at a time."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd
import tensorflow as tf

from common import batching, parallel, records
from common.errors import InputError
from common.motion import examples, writer
from common.motion.raster import Geometry
from common.motion.tracks import FUTURE_STEPS

MAX_HELD_OUT_SCENES = 20
_SHUFFLE_EXAMPLES = 4096  # Compressed, so about 200 MB.
Keep = Callable[[Any, Any], Any]  # Given scenes and tracks, as numbers or arrays.


def parse(serialised: Any, geometry: Geometry) -> dict[str, Any]:
    """Turn a batch of our records into tensors. Images stay uint8."""
    past = geometry.history_frames + 1
    layouts = {
        "image": (tf.uint8, geometry.shape),
        "target_positions": (tf.float32, (FUTURE_STEPS, 2)),
        "target_availabilities": (tf.float32, (FUTURE_STEPS,)),
        "history_positions": (tf.float32, (past, 2)),
        "world_from_agent": (tf.float64, (3, 3)),
    }
    features = dict.fromkeys(layouts, tf.io.FixedLenFeature((), tf.string))
    features |= dict.fromkeys(("timestamp", "track_id"), tf.io.FixedLenFeature((), tf.int64))
    batch = tf.io.parse_example(serialised, features)
    batch["image"] = tf.io.decode_compressed(batch["image"], "ZLIB")
    for name, (dtype, shape) in layouts.items():
        batch[name] = tf.reshape(tf.io.decode_raw(batch[name], dtype), (-1, *shape))
    return batch


def parsed(batches: tf.data.Dataset, parser: Callable[[Any], Any]) -> tf.data.Dataset:
    """Apply `parser` to several batches at once, in order, and ahead of the training step."""
    plain = tf.autograph.experimental.do_not_convert(parser)
    return batches.map(plain, num_parallel_calls=tf.data.AUTOTUNE, deterministic=True).prefetch(2)


@dataclass(frozen=True, eq=False)
class Records:
    """Shards written by notebook 06. Each pass takes them in a new order, through their index."""

    name: str
    geometry: Geometry
    has_targets: bool
    index: pd.DataFrame
    has_keys: bool = True

    def __str__(self) -> str:
        return f"{len(self.index):,} records"

    def dataset(self, batch_size: int, seed: int | None) -> tf.data.Dataset:
        """Return one pass in order, or with a `seed`, endless full batches."""
        places = self.index[["shard", "offset", "size", "crc32"]].to_numpy()

        def plan() -> Iterator[batching.Batch]:
            rows: Any = range(len(places))
            if seed is not None:
                passes = (np.random.default_rng([seed, epoch]) for epoch in itertools.count())
                rows = itertools.chain.from_iterable(p.permutation(len(places)) for p in passes)
            return (
                batching.Batch(1, np.array(part)) for part in parallel.chunked(rows, batch_size)
            )

        def load(batch: batching.Batch) -> np.ndarray:
            return np.array([records.fetch_bytes(*places[row]) for row in batch.rows], object)

        loaded = batching.dataset(plan, load, tf.TensorSpec((None,), tf.string))
        return parsed(loaded, lambda batch: parse(batch, self.geometry))

    def hold_out(self) -> tuple[Self, Self]:
        """Return the part to train on, and the part to validate on."""
        is_held = _held_out(self.name, self.index["scene"].unique(), self.index["track_id"])
        held = is_held(self.index["scene"], self.index["track_id"])
        return replace(self, index=self.index[~held]), replace(self, index=self.index[held])


@dataclass(frozen=True, eq=False)
class Scenes:
    """Zarrs that are rasterised as they are read.

    Attributes:
        places: Each scene to use, as its zarr's number and its own.
        keep: Chooses among the agents of those scenes.
    """

    name: str
    geometry: Geometry
    has_targets: bool
    makers: Sequence[examples.Maker]
    places: Sequence[tuple[int, int]]
    rows_a_scene: float
    workers: int
    keep: Keep | None = None
    has_keys: bool = True

    def __str__(self) -> str:
        rows = "some tracks" if self.keep else f"about {self._rows:,} examples"
        return f"{rows} in {len(self.places):,} scenes: {self.makers[0].selection}"

    @property
    def _rows(self) -> int:
        return round(self.rows_a_scene * len(self.places))

    def dataset(self, batch_size: int, seed: int | None) -> tf.data.Dataset:
        """Return one pass in order, or with a `seed`, endless full batches."""

        def serialised() -> Iterator[bytes]:
            jobs = self._in_order() if seed is None else self._shuffled(seed)
            for features in examples.stream(jobs, self.workers):
                if not self.keep or self.keep(features["scene"], features["track_id"]):
                    yield records.serialise(features)

        made = tf.data.Dataset.from_generator(
            serialised, output_signature=tf.TensorSpec((), tf.string)
        )
        if seed is not None:
            made = made.shuffle(min(_SHUFFLE_EXAMPLES, self._rows + 1), seed)
        return parsed(made.batch(batch_size), lambda batch: parse(batch, self.geometry))

    def hold_out(self) -> tuple[Self, Self]:
        """Return the part to train on, and the part to validate on."""
        zarr, first = self.places[0]
        tracks = self.makers[zarr].zarr[first].track_ids[self.makers[zarr].rows(first)]
        is_held = _held_out(self.name, range(len(self.places)), tracks)
        if len(self.places) == 1:
            return replace(self, keep=lambda *row: not is_held(*row)), replace(self, keep=is_held)
        held = is_held(np.arange(len(self.places)), None)
        train, valid = (list(itertools.compress(self.places, flags)) for flags in (~held, held))
        return replace(self, places=train), replace(self, places=valid)

    def _in_order(self) -> Iterator[examples.Job]:
        for zarr, number in self.places:
            yield from self.makers[zarr].jobs([number])

    def _shuffled(self, seed: int) -> Iterator[examples.Job]:
        """Visit every scene many times a pass: one scene's examples are nearly all alike."""
        if not any(len(self.makers[zarr].rows(number)) for zarr, number in self.places):
            raise InputError(f"{self.name} has no agent to train on. Check TRAIN_DATA and STRIDE.")
        parts = max(round(self.rows_a_scene / examples.JOB_ROWS), 1)
        for epoch in itertools.count():
            for part in range(parts):
                for at in np.random.default_rng([seed, epoch, part]).permutation(len(self.places)):
                    zarr, number = self.places[at]
                    recipe = self.makers[zarr].recipe
                    yield examples.Job(recipe, number, None, part, parts, (seed, epoch, int(at)))


def open_records(shards: Sequence[Path], parameter: str) -> Records:
    """Return our own shards as one source. They must share one geometry."""
    indexes, has_targets = [], True
    geometries: dict[Geometry, Path] = {}
    for shard in shards:
        index = records.read_index(shard, writer.KIND, parameter)
        first = records.fetch(*index[["shard", "offset", "size", "crc32"]].iloc[0])
        sizes = int(first["raster_size"]), float(first["pixel_size"]), int(first["history_frames"])
        geometries.setdefault(Geometry(*sizes), shard)
        has_targets &= bool(first["has_targets"])
        indexes.append(index.assign(folder=str(shard.parent)))
    if len(geometries) > 1:
        listed = " and ".join(f"{shard} has {shape}" for shape, shard in geometries.items())
        raise InputError(f"The rasters differ: {listed}. Keep one kind in {parameter}.")
    index = pd.concat(indexes, ignore_index=True)
    index["scene"] = index.groupby(["folder", "scene"], sort=False).ngroup()
    return Records(str(shards[0]), next(iter(geometries)), has_targets, index)


def open_scenes(recipes: Sequence[examples.Recipe], workers: int) -> Scenes:
    """Return zarrs as one source."""
    makers = [examples.open_scenes(recipe) for recipe in recipes]
    places = [(at, number) for at, maker in enumerate(makers) for number in range(len(maker.zarr))]
    rows = sum(maker.estimate().examples for maker in makers) / len(places)
    has_targets = all(maker.has_targets for maker in makers)
    first = recipes[0]
    return Scenes(str(first.path), first.geometry, has_targets, makers, places, rows, workers)


def _held_out(name: str, scenes: Sequence[int], tracks: Any) -> Keep:
    """Hold out whole scenes, or whole tracks of a lone one: neighbouring frames are near copies."""
    if len(scenes) > 1:
        count = min(-(-len(scenes) // 10), MAX_HELD_OUT_SCENES)
        print(
            f"There is no VALID_DATA, so the last {count} of {len(scenes):,} scenes are held out."
        )
        return lambda scene, track: np.isin(scene, scenes[-count:])
    if len(known := np.unique(tracks)) < 2:
        raise InputError(f"{name} has one track, so none can be held out. Set VALID_DATA.")
    print("There is no VALID_DATA and only one scene, so a fifth of its tracks are held out.")
    return lambda scene, track: np.isin(track, known[::5])
