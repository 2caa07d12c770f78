"""Open a data parameter as records, public records or zarrs, and draw batches from it."""

import contextlib
import dataclasses
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from common import batching, paths
from common.data import record_sets, records
from common.errors import InputError
from common.motion import cutout, examples, semantic_map, writer
from common.motion.lyft import scenes, selection, tracks
from common.motion.raster import Geometry, UnknownScale
from common.motion.sources import public_records, reader
from common.runtime import processes

__all__ = [
    "as_training_batch",
    "count",
    "dummy_batch",
    "for_training",
    "open_splits",
    "rows",
    "spread",
]

Source = reader.Records | reader.Scenes | public_records.PublicRecords
_LOOKED_AT = 64
_MANY_TO_VALIDATE, _LEADERBOARD_FRAME = 200_000, 100


def open_splits(
    train_data: paths.Sources,
    valid_data: paths.Sources,
    test_data: paths.Sources = (),
    *,
    trained_on: Geometry | UnknownScale | None = None,
    fallback: Geometry | None = None,
    raster_size: int = 0,
    pixel_size: float = 0,
    history_frames: int = -1,
    map_dir: paths.PathLike = "",
    stride: int = 1,
    workers: int = 0,
    skip_bad: bool = False,
    min_past: int = selection.MIN_PAST,
    min_future: int = 1,
    valid_chop_frames: int | None = 0,
    is_training: bool = False,
) -> tuple[Source | None, Source | None, Source | None]:
    """Return the training, validation and test data, all with rasters of one geometry.

    With only `test_data`, the other two are None. What is validated on is left out of training,
    and the validation data's `notes` say what a reader of its scores must know.

    Args:
        trained_on: The geometry of the model, if it has one.
        raster_size: 0 follows the model, or else the records, or else `fallback`, which by
            default is the competition's. So do `pixel_size` 0 and `history_frames` -1.
        skip_bad: Leave out damaged shards and count them. Never those of `test_data`,
            since a submission needs every row.
        min_past: With `min_future` and `stride`, chooses the agents of a zarr that has no mask.
        valid_chop_frames: Validate a zarr on this frame of each scene alone, or with 0 on all.
            None takes all, unless that is over 200,000 rasters: then the leaderboard's frame.
        is_training: The model will learn from `train_data`, whose rasters may then have another
            size and scale than `trained_on`.
    """
    if isinstance(trained_on, UnknownScale):
        if not (raster_size and pixel_size):
            raise InputError(
                "MODEL is a checkpoint that does not say which rasters it was trained on, and on "
                "others it would misjudge every distance. Set RASTER_SIZE and PIXEL_SIZE to those "
                "of its run, or set MODEL to a checkpoint that has its run's model/ beside it."
            )
        trained_on = Geometry(raster_size, pixel_size, trained_on.history_frames)
    given = {"TRAIN_DATA": train_data, "VALID_DATA": valid_data, "TEST_DATA": test_data}
    zarrs = {parameter: _zarrs(sources, parameter) for parameter, sources in given.items()}
    pixel = pixel_size or (trained_on or Geometry()).pixel_size
    found: dict[str, Source] = {
        parameter: _open_shards(sources, parameter, pixel, skip_bad and parameter != "TEST_DATA")
        for parameter, sources in given.items()
        if paths.as_list(sources) and not zarrs[parameter]
    }
    asked: dict[str, Any] = {"raster_size": raster_size, "pixel_size": pixel_size}
    asked = {name: value for name, value in asked.items() if value}
    asked |= {"history_frames": history_frames} if history_frames >= 0 else {}
    may_differ = is_training and bool(paths.as_list(train_data))
    geometry = _geometry(found, asked, trained_on, fallback or Geometry(), may_differ)

    rule: dict[str, Any] = {"min_past": min_past, "min_future": min_future}
    if "TRAIN_DATA" in found and (min_past, min_future) != (selection.MIN_PAST, 1):
        print("TRAIN_DATA is records, so MIN_PAST and MIN_FUTURE are those that made them.")
    for parameter, folders in zarrs.items():
        rule["stride"] = 1 if parameter == "TEST_DATA" else stride
        recipes = [
            examples.Recipe(
                path, semantic_map.folder_for(path, map_dir), geometry, parameter, **rule
            )
            for path in folders
        ]
        if recipes:
            found[parameter] = reader.open_scenes(recipes, workers)
    _check_roles(found)
    train, valid, test = map(found.get, given)
    if not found:
        raise InputError("There is no data. Set TRAIN_DATA, VALID_DATA or TEST_DATA.")
    if train is not None:
        train, valid = _apart(train, valid) if valid else _apart(*train.hold_out(), is_held=True)
    return train, valid and _chopped(valid, valid_chop_frames), test


def count(source: Source | None) -> int:
    """Return the examples in one pass."""
    return source.count() if source else 0


def batches(
    source: Source, batch_size: int, seed: int | None = None, start: int = 0
) -> Generator[examples.Arrays, None, None]:
    """Yield one pass in order, or with a `seed`, endless full batches from step `start`.

    Of several processes, each gets its own rows of the endless ones.
    """
    batch = None
    if isinstance(source, reader.Scenes):
        stream = source.batches(batch_size, seed, start)
    else:
        stream = batching.arrays(source.dataset(batch_size, seed, start))
    try:
        for batch in stream:
            yield batch
    except tf.errors.OpError:
        if isinstance(source, public_records.PublicRecords):
            source.find_damage()
        raise
    finally:
        stream.close()
    if batch is None:
        raise InputError(f"{source.name} has no row to predict. Check it, and STRIDE.")


@contextlib.contextmanager
def for_training(
    source: Source | None, batch_size: int, seed: int, start: int = 0, *, cutout_chance: float = 0
) -> Iterator[Iterator[Any]]:
    """Give endless batches for `fit` from step `start`, and stop their workers afterwards.

    A batch runs on into the next pass, since filler rows would skew batch norm.

    Args:
        cutout_chance: Of each raster, that the model blanks some patches of it.
    """
    if source is None:
        raise InputError("There is nothing to train on. Set TRAIN_DATA, or STEPS=0.")

    def prepared(step: int, batch: examples.Arrays) -> Any:
        images, *rest = as_training_batch(batch, processes.count)
        if not cutout_chance:
            return images, *rest
        generator = np.random.default_rng([seed, step, 0, 1])
        patches = cutout.patches(batch_size, images.shape[-1], cutout_chance, generator)
        return {"image": images, "patches": patches[processes.own_rows(batch_size)]}, *rest

    with contextlib.closing(batches(source, batch_size, seed, start)) as stream:
        yield (prepared(step, batch) for step, batch in enumerate(stream, start))


def as_training_batch(
    batch: examples.Arrays, shared_by: int = 1
) -> tuple[np.ndarray, examples.Arrays, np.ndarray]:
    """Return the images, the targets, and weights that add up to 1 over `shared_by` processes."""
    targets = {name: batch[f"target_{name}"] for name in ("positions", "availabilities")}
    size = len(batch["image"])
    return batch["image"], targets, np.full(size, 1 / size / shared_by, "float32")


def dummy_batch(geometry: Geometry, batch_size: int, cutout_chance: float = 0) -> Any:
    """Return an empty training batch."""
    future = (batch_size, tracks.FUTURE_STEPS)
    images, *rest = as_training_batch(
        {
            "image": np.zeros((batch_size, *geometry.shape), np.uint8),
            "target_positions": np.zeros((*future, 2), np.float32),
            "target_availabilities": np.zeros(future, np.float32),
        }
    )
    patches = np.zeros((batch_size, *cutout.SHAPE), np.int32)
    return {"image": images, "patches": patches} if cutout_chance else images, *rest


def spread(source: Source, count: int) -> examples.Arrays:
    """Return a batch of `count` examples from near the start, not all of one moment."""
    with contextlib.closing(batches(source, _LOOKED_AT)) as stream:
        first = next(stream)
    places = np.linspace(0, len(first["image"]) - 1, count).astype(int)
    return {name: values[places] for name, values in first.items()}


def rows(batch: examples.Arrays) -> list[examples.Arrays]:
    """Split a batch into its examples."""
    return [dict(zip(batch, row, strict=True)) for row in zip(*batch.values(), strict=True)]


def _geometry(
    found: dict[str, Source],
    asked: dict[str, Any],
    trained_on: Geometry | None,
    fallback: Geometry,
    may_differ: bool,
) -> Geometry:
    """Return the geometry that the parameters, the model and the records agree on."""
    stated = [(name, f"{source.name} has", source.geometry) for name, source in found.items()]
    if trained_on and not may_differ:
        stated.insert(0, ("MODEL", "it was trained on", trained_on))
    geometry = dataclasses.replace(stated[0][2] if stated else trained_on or fallback, **asked)
    if trained_on and may_differ and trained_on != geometry:
        if trained_on.history_frames != geometry.history_frames:
            raise InputError(
                f"MODEL: it was trained on rasters of {trained_on}, and cannot take the channels "
                f"of {geometry}. Set HISTORY_FRAMES={trained_on.history_frames} throughout."
            )
        print(f"MODEL was trained on {trained_on}, and goes on at {geometry}.")
    for parameter, subject, own in stated:
        if own != geometry:
            origin = stated[0][0] if geometry == stated[0][2] else ", ".join(asked).upper()
            raise InputError(
                f"{parameter}: {subject} rasters of {own}, but {origin} calls for {geometry}. "
                "Use one RASTER_SIZE, PIXEL_SIZE and HISTORY_FRAMES throughout"
                + ", or train the model at the new size first" * (parameter == "MODEL")
                + "."
            )
    return geometry


def _apart(train: Source, valid: Source, *, is_held: bool = False) -> tuple[Source, Source]:
    """Leave out of training the scenes or public shards that validation has, under any name."""
    scored = set().union(*valid.ids().values())
    parts = train.ids()
    shared = [part for part, ids in parts.items() if ids & scored]
    if not shared:
        return train, valid
    if len(shared) < len(parts):
        kind = "shards" if isinstance(train, public_records.PublicRecords) else "scenes"
        note = (
            f"{len(shared):,} of the {len(parts):,} training {kind} are among the validation "
            f"{kind} too, so they are left out of training."
        )
        train = train.without(shared)
    elif is_held:
        note = "The validation rows come from scenes that are trained on, so scores are too good."
    else:
        note = (
            "VALID_DATA holds all of TRAIN_DATA, so the training data itself is what is scored. "
            "Clear VALID_DATA to have some of it held out."
        )
    print(note)
    return train, dataclasses.replace(valid, notes=(*valid.notes, note))


def _chopped(valid: Source, frames: int | None) -> Source:
    if not isinstance(valid, reader.Scenes) or any(each.selection.mask for each in valid.makers):
        if frames:
            print("The validation agents are already chosen, so VALID_CHOP_FRAMES is not used.")
        return valid
    if frames is None and valid.estimate > _MANY_TO_VALIDATE:
        frames = _LEADERBOARD_FRAME
        print(
            f"Each validation would draw about {valid.estimate:,} rasters, so it takes frame "
            f"{frames} of each scene, as the leaderboard does. VALID_CHOP_FRAMES=0 takes them all."
        )
    return valid.remade(chop_frames=frames) if frames else valid


def _zarrs(sources: paths.Sources, parameter: str) -> list[Path]:
    found = list(dict.fromkeys(paths.all_matches(sources, parameter)))
    zarrs = [path for path in found if path.suffix == ".zarr" or (path / "agents").is_dir()]
    for path in found:
        if (inside := scenes.zarrs_in(path)) and not (path / records.MANIFEST).is_file():
            raise InputError(f"{path} holds zarrs. Set {parameter} to one, such as {min(inside)}.")
    if zarrs and len(zarrs) < len(found):
        raise InputError(f"{parameter} mixes {zarrs[0]} with other paths. Give zarrs or records.")
    return zarrs


def _open_shards(
    sources: paths.Sources, parameter: str, pixel_size: float, skip_bad: bool
) -> Source:
    def open_shard(shard: Path, verify: bool) -> Any:
        if records.index_path(shard).is_file():
            return records.read_index(shard, writer.KIND, parameter, verify=verify)
        return public_records.open_shard(shard, parameter, verify=verify)

    shards = record_sets.read(
        sources, writer.KIND, writer.SPLIT, parameter, open_shard, skip_bad=skip_bad
    )
    public = [shard for shard in shards if isinstance(shard, public_records.Shard)]
    if not public:
        return reader.open_records(shards, parameter)
    if len(public) < len(shards):
        raise InputError(
            f"{parameter} mixes notebook 06's shards with public ones, such as {public[0].path}. "
            "Keep one kind."
        )
    return public_records.join(public, parameter, pixel_size)


def _check_roles(found: dict[str, Source]) -> None:
    for parameter, source in found.items():
        if parameter == "TEST_DATA" and not source.has_keys:
            raise InputError(
                f"{source.name} has no timestamps and tracks, which a submission needs. Set "
                "TEST_DATA to the test zarr, or to its records."
            )
        if parameter != "TEST_DATA" and not source.has_targets:
            raise InputError(
                f"{source.name} is a test set, whose futures are unknown. Give it as TEST_DATA "
                f"and not {parameter}, or put its gt.csv beside its mask.npz."
            )
