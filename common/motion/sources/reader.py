"""Stream examples from our own records or straight from a zarr, parsing a batch at a time."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Generator, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd
import tensorflow as tf

from common import batching, progress
from common.data import parallel, records
from common.errors import InputError
from common.files import fingerprints
from common.motion import examples
from common.motion.lyft.tracks import FUTURE_STEPS
from common.motion.raster import Geometry
from common.motion.sources import transfer
from common.runtime import processes

MAX_HELD_OUT_SCENES = 20
_BLOCK_JOBS = 128  # About 4,096 examples are shuffled together: 200 MB, compressed.
_INFLATERS = 24  # Each holds a batch, and makes about 1,500 rasters a second.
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
    return batches.map(plain, num_parallel_calls=batching.THREADS, deterministic=True).prefetch(2)


@dataclass(frozen=True, eq=False)
class Records:
    """Shards written by notebook 06. Each pass takes them in a new order, through their index."""

    name: str
    geometry: Geometry
    has_targets: bool
    index: pd.DataFrame
    has_keys: bool = True
    notes: Sequence[str] = ()

    def __str__(self) -> str:
        return f"{len(self.index):,} records"

    def count(self) -> int:
        """Return the examples in one pass."""
        return len(self.index)

    def fingerprint(self) -> fingerprints.Fingerprint:
        """Return what identifies these examples."""
        return fingerprints.of_values(str(self), self.index["crc32"])

    def dataset(self, batch_size: int, seed: int | None, start: int = 0) -> tf.data.Dataset:
        """See `data.batches`."""
        places = self.index[records.PLACE].to_numpy()

        def passes() -> Iterator[np.ndarray]:
            first, seen = divmod(start * batch_size, len(places))
            for epoch in itertools.count(first):
                rows = np.random.default_rng([seed or 0, epoch]).permutation(len(places))
                yield rows[seen:] if epoch == first else rows

        def plan() -> Iterator[batching.Batch]:
            local_rows = slice(None) if seed is None else processes.own_rows(batch_size)
            parts = [np.arange(len(places))] if seed is None else passes()
            cut = _in_batches(({"rows": rows} for rows in parts), batch_size)
            return (batching.Batch(1, batch["rows"][local_rows]) for batch in cut)

        def load(batch: batching.Batch) -> np.ndarray:
            return np.array([records.fetch_bytes(*place) for place in places[batch.rows]], object)

        loaded = batching.dataset(plan, load, tf.TensorSpec((None,), tf.string))
        return parsed(loaded, lambda batch: parse(batch, self.geometry))

    def hold_out(self) -> tuple[Self, Self]:
        """Return the part to train on, and the part to validate on."""
        is_held = _held_out(self.name, self.index["scene"].unique(), self.index["track_id"])
        held = is_held(self.index["scene"], self.index["track_id"])
        return replace(self, index=self.index[~held]), replace(self, index=self.index[held])

    def ids(self) -> dict[int, set[Hashable]]:
        """Return what each scene is known by: its first record, and its id if the index has it."""
        first = self.index.drop_duplicates("scene")
        record_ids = first[["track_id", "size", "crc32"]].itertuples(index=False, name=None)
        scene_ids = first.reindex(columns=["scene_id"])["scene_id"]
        return {
            scene: {record_id, scene_id} if isinstance(scene_id, str) else {record_id}
            for scene, record_id, scene_id in zip(
                first["scene"], record_ids, scene_ids, strict=True
            )
        }

    def without(self, parts: Sequence[int]) -> Self:
        """Leave out the scenes that have these keys in `ids`."""
        return replace(self, index=self.index[~self.index["scene"].isin(parts)])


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
    notes: Sequence[str] = ()

    def __str__(self) -> str:
        rows = "some tracks" if self.keep else f"about {self.estimate:,} examples"
        return f"{rows} in {len(self.places):,} scenes: {self.makers[0].selection}"

    @property
    def estimate(self) -> int:
        """About how many examples there are, before any are counted."""
        return round(self.rows_a_scene * len(self.places))

    @functools.cached_property
    def _counts(self) -> np.ndarray:
        if self.keep:  # Only for a lone scene.
            return np.array([len(self._rows_of(*self.places[0]))])
        scenes = [(self.makers[zarr].recipe, number) for zarr, number in self.places]
        with progress.waiting(f"Counting the agents of {len(scenes):,} scenes"):
            return examples.count_rows(scenes, self.workers)

    def count(self) -> int:
        """Return the examples in one pass."""
        return int(self._counts.sum())

    def fingerprint(self) -> fingerprints.Fingerprint:
        """Return what identifies these examples."""
        values = [value for maker in self.makers for value in maker.identity()]
        return fingerprints.of_values(str(self), [*values, *self.places, bool(self.keep)])

    def batches(
        self, batch_size: int, seed: int | None, start: int
    ) -> Generator[examples.Arrays, None, None]:
        """See `data.batches`."""
        drawn = self._in_order() if seed is None else self._shuffled(batch_size, seed, start)
        size = batch_size if seed is None else batch_size // processes.count
        # A block ahead, so that the workers draw the next while this one is trained on.
        ahead = 1 if seed is None else min(_BLOCK_JOBS * examples.JOB_ROWS, self.count()) // size
        cut = parallel.prefetched(_in_batches(drawn, size), ahead)
        inflate = functools.partial(transfer.inflate, shape=self.geometry.shape)
        with contextlib.closing(drawn), contextlib.closing(cut):
            yield from parallel.threaded_map(inflate, cut, min(batching.THREADS, _INFLATERS))

    def hold_out(self) -> tuple[Self, Self]:
        """Return the part to train on, and the part to validate on."""
        zarr, first = self.places[0]
        tracks = self.makers[zarr].zarr[first].track_ids[self.makers[zarr].rows(first)]
        is_held = _held_out(self.name, range(len(self.places)), tracks)
        if len(self.places) == 1:
            return replace(self, keep=lambda *row: ~is_held(*row)), replace(self, keep=is_held)
        held = is_held(np.arange(len(self.places)), None)
        train, valid = (list(itertools.compress(self.places, flags)) for flags in (~held, held))
        return replace(self, places=train), replace(self, places=valid)

    def ids(self) -> dict[int, set[Hashable]]:
        """Return what each scene is known by."""
        return {
            at: {self.makers[zarr].zarr.scene_ids[number]}
            for at, (zarr, number) in enumerate(self.places)
        }

    def without(self, parts: Sequence[int]) -> Self:
        """Leave out the scenes that have these keys in `ids`."""
        kept = np.setdiff1d(range(len(self.places)), parts)
        return replace(self, places=[self.places[at] for at in kept])

    def remade(self, **changes: Any) -> Self:
        """Return the same scenes and tracks, with these `changes` to their `examples.Recipe`."""
        new = open_scenes([replace(maker.recipe, **changes) for maker in self.makers], self.workers)
        return replace(
            self, geometry=new.geometry, makers=new.makers, rows_a_scene=new.rows_a_scene
        )

    def _rows_of(self, zarr: int, number: int) -> np.ndarray:
        maker = self.makers[zarr]
        rows = maker.rows(number)
        return rows[self.keep(number, maker.zarr[number].track_ids[rows])] if self.keep else rows

    def _in_order(self) -> Generator[examples.Arrays, None, None]:
        groups = (
            self.makers[z].jobs(number, self._rows_of(z, number)) for z, number in self.places
        )
        return transfer.stream(itertools.chain.from_iterable(groups), self.workers)

    def _shuffled(
        self, batch_size: int, seed: int, start: int
    ) -> Generator[examples.Arrays, None, None]:
        blocks, ahead = itertools.tee(self._blocks(batch_size, seed, start))
        jobs = (job for block_jobs, _ in ahead for job in block_jobs)
        with contextlib.closing(transfer.stream(jobs, self.workers)) as made:
            for block_jobs, positions in blocks:
                if parts := list(itertools.islice(made, len(block_jobs))):
                    order = np.argsort(positions)
                    yield {name: column[order] for name, column in _joined(parts).items()}

    def _blocks(
        self, batch_size: int, seed: int, start: int
    ) -> Iterator[tuple[list[examples.Job], np.ndarray]]:
        """Yield jobs, and the place in the run of each example that they make.

        Each scene is visited many times a pass, since its examples are nearly all alike.
        The order follows from the scenes' sizes, so only the examples wanted are drawn.
        """
        kept = self._rows_of(*self.places[0]) if self.keep else None  # Only for a lone scene.
        scenes = [(self.makers[zarr].recipe, number) for zarr, number in self.places]
        counts = self._counts
        if not (total := self.count()):
            raise InputError(f"{self.name} has no agent to train on. Check TRAIN_DATA and STRIDE.")
        parts = max(round(counts.mean() / examples.JOB_ROWS), 1)
        local_rows, first = processes.own_rows(batch_size), start * batch_size
        for epoch in itertools.count(first // total):
            orders = [
                np.random.default_rng([seed, epoch, p]).permutation(len(scenes))
                for p in range(parts)
            ]
            visits = np.stack([np.concatenate(orders), np.repeat(range(parts), len(scenes))], 1)
            sizes = -((visits[:, 1] - counts[visits[:, 0]]) // parts)
            ends = epoch * total + sizes.cumsum()
            for at in range(0, len(visits), _BLOCK_JOBS):
                block, begin = slice(at, at + _BLOCK_JOBS), int(ends[at] - sizes[at])
                if ends[block][-1] <= first:
                    continue
                shuffler = np.random.default_rng([seed, begin])
                positions = begin + shuffler.permutation(sizes[block].sum())
                place = positions % batch_size
                wanted = (
                    (positions >= first) & (local_rows.start <= place) & (place < local_rows.stop)
                )
                flags = np.split(wanted, ends[block][:-1] - begin)
                jobs = [
                    examples.Job(
                        scenes[scene][0],
                        scenes[scene][1],
                        kept,
                        part + parts * np.flatnonzero(own_flags),
                        (seed, epoch, scene),
                    )
                    for (scene, part), own_flags in zip(visits[block].tolist(), flags, strict=True)
                    if own_flags.any()
                ]
                yield jobs, positions[wanted]


def open_records(shard_indexes: Sequence[pd.DataFrame], parameter: str) -> Records:
    """Return our own shards as one source. They must share one geometry."""
    indexes, has_targets = [], True
    geometries: dict[Geometry, Path] = {}
    for index in shard_indexes:
        shard = Path(index["shard"].iloc[0])
        first = records.fetch(*index[records.PLACE].iloc[0])
        sizes = int(first["raster_size"]), float(first["pixel_size"]), int(first["history_frames"])
        geometries.setdefault(Geometry(*sizes), shard)
        has_targets &= bool(first["has_targets"])
        indexes.append(index.assign(folder=str(shard.parent)))
    if len(geometries) > 1:
        listed = " and ".join(f"{shard} has {shape}" for shape, shard in geometries.items())
        raise InputError(f"The rasters differ: {listed}. Keep one kind in {parameter}.")
    index = pd.concat(indexes, ignore_index=True)
    index["scene"] = index.groupby(["folder", "scene"], sort=False).ngroup()
    return Records(index["shard"].iloc[0], next(iter(geometries)), has_targets, index)


def open_scenes(recipes: Sequence[examples.Recipe], workers: int) -> Scenes:
    """Return zarrs as one source."""
    makers = [examples.open_scenes(recipe) for recipe in recipes]
    places = [(at, number) for at, maker in enumerate(makers) for number in range(len(maker.zarr))]
    rows = sum(maker.estimate().examples for maker in makers) / len(places)
    has_targets = all(maker.has_targets for maker in makers)
    first = recipes[0]
    return Scenes(str(first.path), first.geometry, has_targets, makers, places, rows, workers)


def _joined(parts: Sequence[examples.Arrays]) -> examples.Arrays:
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


def _in_batches(parts: Iterable[examples.Arrays], size: int) -> Iterator[examples.Arrays]:
    """Cut a stream of columns into batches of `size`, and a last one of what is left."""
    left: list[examples.Arrays] = []
    for part in parts:
        columns = _joined([*left, part])
        whole, rest = divmod(len(next(iter(columns.values()))), size)
        for at in range(0, whole * size, size):
            yield {name: column[at : at + size] for name, column in columns.items()}
        left = [{name: column[-rest:] for name, column in columns.items()}] if rest else []
    yield from left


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
