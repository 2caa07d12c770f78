"""Write the examples of a zarr as shards of records."""

import dataclasses
import math
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from common import outputs, parameters, progress, record_writing
from common.data import records, set_writer
from common.errors import InputError
from common.files import fingerprints, kaggle_mounts
from common.motion import examples
from common.runtime import hardware

__all__ = ["OUTPUTS", "describe", "write"]

KIND, SPLIT = "motion", "records"
OUTPUTS = (SPLIT, records.MANIFEST, outputs.UNFINISHED)


def describe(estimate: examples.Estimate, folder: Path) -> str:
    """Return the estimate in words. Stop if the disk or Kaggle's output cannot hold it."""
    # An unfinished run's shards are part of the estimate. A finished run's move aside, and stay.
    written = _bytes_in(folder / SPLIT) if (folder / outputs.UNFINISHED).is_file() else 0
    room, where = shutil.disk_usage(folder).free + written, f"{folder} has room for"
    if hardware.host() == "kaggle" and folder.resolve().is_relative_to(kaggle_mounts.WORKING):
        kept = max(kaggle_mounts.OUTPUT_BYTES - _bytes_in(kaggle_mounts.WORKING) + written, 0)
        room, where = min((room, where), (kept, "Kaggle will keep only another"))
    if estimate.bytes > room:
        factor = math.ceil(estimate.bytes / max(room, 1))
        raise InputError(
            f"The records need about {estimate.bytes / 1e9:,.2f} GB, and {where} "
            f"{room / 1e9:,.2f} GB. Multiply STRIDE or NUM_PARTS by {factor:,}, or make room in "
            "OUTPUT_DIR. Or give the zarr straight to notebook 07, which needs no records."
        )
    return f"About {estimate.examples:,} examples, in {estimate.bytes / 1e6:,.0f} MB."


def write(
    maker: examples.Maker,
    folder: Path,
    *,
    expected: int | None = None,
    shard_megabytes: float = 100,
    workers: int = 0,
    part: tuple[int, int] = (1, 1),
) -> dict[str, Any]:
    """Write `records/` and, last of all, the manifest, which is returned.

    Args:
        expected: The number of examples, for the progress bar.
        part: Which part of the scenes to write, and of how many.
    """
    parameters.at_least(0, WORKERS=workers, SHARD_MEGABYTES=shard_megabytes)
    recipe = maker.recipe
    shared = {"format_version": records.FORMAT_VERSION, "has_targets": int(maker.has_targets)}
    # Each record states its geometry, so that a shard that has lost its manifest still does.
    shared_features = shared | {k: str(v) for k, v in dataclasses.asdict(recipe.geometry).items()}
    numbers = record_writing.part_of(len(maker.zarr), *part)

    def jobs(done: int) -> Iterator[examples.Job]:
        for number in numbers:
            rows = maker.rows(number)
            yield from maker.jobs(number, rows[done:])
            done = max(done - len(rows), 0)

    def make(done: int) -> Iterator[set_writer.Record]:
        made, left = examples.stream(jobs(done), workers), expected and max(expected - done, 0)
        for features in progress.track(made, "Writing records", "rasters", left):
            summary: dict[str, Any] = {name: features[name] for name in ("scene", "track_id")}
            summary["scene_id"] = maker.zarr.scene_ids[int(features["scene"])]
            yield set_writer.Record({**features, **shared_features}, summary)

    identity = fingerprints.of_values(KIND, [*maker.identity(), part])
    writing = set_writer.SetWriter(folder, KIND, OUTPUTS, identity, shard_megabytes)
    if not (written := writing.write(SPLIT, make)).examples:
        raise InputError(f"{recipe.path} has none of {maker.selection}. Check SCENES and STRIDE.")
    manifest = {
        "coordinate_frame": "agent",
        "axes": "metres from the agent's centroid: x ahead, y to its left",
        **dataclasses.asdict(recipe.geometry),
        "has_targets": maker.has_targets,
        "selection": str(maker.selection),
        "part": part[0],
        "parts": part[1],
        "scenes": len(numbers),
        "examples": written.examples,
        "splits": {SPLIT: {"examples": written.examples, "shards": written.shards}},
    }
    return writing.finish(manifest)


def _bytes_in(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
