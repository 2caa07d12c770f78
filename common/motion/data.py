"""Open a data parameter as records, public records or zarrs, and draw batches from it."""

import contextlib
import dataclasses
import itertools
import re
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from common import paths, record_sets, records
from common.errors import InputError
from common.motion import examples, public_records, reader, semantic_map, writer
from common.motion.raster import Geometry

Source = reader.Records | reader.Scenes | public_records.PublicRecords
_LOOKED_AT = 64


def open_splits(
    train_data: paths.Sources,
    valid_data: paths.Sources,
    test_data: paths.Sources = (),
    *,
    trained_on: Geometry | None = None,
    fallback: Geometry | None = None,
    raster_size: int = 0,
    pixel_size: float = 0,
    history_frames: int = -1,
    map_dir: paths.PathLike = "",
    stride: int = 1,
    workers: int = 0,
) -> tuple[Source | None, Source, Source | None]:
    """Return the training, validation and test data, all with rasters of one geometry.

    Args:
        trained_on: The geometry of the model, if it has one.
        raster_size: 0 follows the model, or else the records, or else `fallback`, which by
            default is the competition's. So do `pixel_size` 0 and `history_frames` -1.
    """
    given = {"TRAIN_DATA": train_data, "VALID_DATA": valid_data, "TEST_DATA": test_data}
    zarrs = {parameter: _zarrs(sources, parameter) for parameter, sources in given.items()}
    pixel = pixel_size or (trained_on or Geometry()).pixel_size
    found: dict[str, Source] = {
        parameter: _open_shards(sources, parameter, pixel)
        for parameter, sources in given.items()
        if paths.as_list(sources) and not zarrs[parameter]
    }
    stated = [("MODEL", "it was trained on", trained_on)] if trained_on else []
    stated += [(name, f"{source.name} has", source.geometry) for name, source in found.items()]
    asked: dict[str, Any] = {"raster_size": raster_size, "pixel_size": pixel_size}
    asked = {name: value for name, value in asked.items() if value}
    asked |= {"history_frames": history_frames} if history_frames >= 0 else {}
    geometry = dataclasses.replace(stated[0][2] if stated else fallback or Geometry(), **asked)
    for parameter, subject, own in stated:
        if own != geometry:
            origin = stated[0][0] if geometry == stated[0][2] else ", ".join(asked).upper()
            raise InputError(
                f"{parameter}: {subject} rasters of {own}, but {origin} calls for {geometry}. "
                "Use one RASTER_SIZE, PIXEL_SIZE and HISTORY_FRAMES throughout."
            )

    for parameter, folders in zarrs.items():
        step = 1 if parameter == "TEST_DATA" else stride
        recipes = [
            examples.Recipe(
                path, semantic_map.folder_for(path, map_dir), geometry, parameter, stride=step
            )
            for path in folders
        ]
        if recipes:
            found[parameter] = reader.open_scenes(recipes, workers)
    _check_roles(found)
    train, valid, test = map(found.get, given)
    if valid is None:
        if train is None:
            raise InputError("There is nothing to validate on. Set TRAIN_DATA or VALID_DATA.")
        train, valid = train.hold_out()
    return train, valid, test


def batches(
    source: Source, batch_size: int, seed: int | None = None
) -> Generator[examples.Arrays, None, None]:
    """Yield one pass in order, or with a `seed`, endless full batches."""
    try:
        yield from source.dataset(batch_size, seed).as_numpy_iterator()
    except tf.errors.OpError as error:
        # TensorFlow buries an error of ours in its own, under a page of stack frames.
        if ours := re.search(r"InputError: (.+)", error.message):
            raise InputError(ours[1]) from None
        if isinstance(source, public_records.PublicRecords):
            source.find_damage()
        raise


@contextlib.contextmanager
def for_training(source: Source | None, batch_size: int, seed: int) -> Iterator[Iterator[Any]]:
    """Give endless batches for `fit`, and stop their workers afterwards.

    A batch runs on into the next pass, since filler rows would skew batch norm.
    """
    if source is None:
        raise InputError("There is nothing to train on. Set TRAIN_DATA, or STEPS=0.")
    with contextlib.closing(batches(source, batch_size, seed)) as stream:
        yield (as_training_batch(batch) for batch in stream)


def as_training_batch(batch: examples.Arrays) -> tuple[np.ndarray, examples.Arrays, np.ndarray]:
    """Return the images, the targets, and weights that add up to 1."""
    targets = {name: batch[f"target_{name}"] for name in ("positions", "availabilities")}
    return batch["image"], targets, np.full(len(batch["image"]), 1 / len(batch["image"]), "float32")


def spread(source: Source, count: int) -> examples.Arrays:
    """Return a batch of `count` examples from near the start, not all of one moment."""
    with contextlib.closing(batches(source, _LOOKED_AT)) as stream:
        first = next(stream, None)
    if first is None:
        raise InputError(f"{source.name} has no row to validate on. Check VALID_DATA and STRIDE.")
    places = np.linspace(0, len(first["image"]) - 1, count).astype(int)
    return {name: values[places] for name, values in first.items()}


def rows(batch: examples.Arrays) -> list[examples.Arrays]:
    """Split a batch into its examples."""
    return [dict(zip(batch, row, strict=True)) for row in zip(*batch.values(), strict=True)]


def _zarrs(sources: paths.Sources, parameter: str) -> list[Path]:
    matches = [paths.matches(source, parameter) for source in paths.as_list(sources)]
    found = list(dict.fromkeys(itertools.chain(*matches)))
    zarrs = [path for path in found if path.suffix == ".zarr" or (path / "agents").is_dir()]
    for path in found:
        inside = [*path.glob("*.zarr"), *path.glob("scenes/*.zarr")] if path.is_dir() else []
        if inside and not (path / records.MANIFEST).is_file():
            raise InputError(f"{path} holds zarrs. Set {parameter} to one, such as {min(inside)}.")
    if zarrs and len(zarrs) < len(found):
        raise InputError(f"{parameter} mixes {zarrs[0]} with other paths. Give zarrs or records.")
    return zarrs


def _open_shards(sources: paths.Sources, parameter: str, pixel_size: float) -> Source:
    shards = record_sets.find(sources, writer.KIND, writer.SPLIT, parameter)
    public = [shard for shard in shards if public_records.is_public(shard)]
    if not public:
        return reader.open_records(shards, parameter)
    if len(public) < len(shards):
        raise InputError(
            f"{public[0]} has no .index.json, as the other shards in {parameter} do. Copy its "
            "index too, or leave it out."
        )
    return public_records.open_shards(shards, parameter, pixel_size)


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
