"""Write the examples of a zarr as shards of records."""

import dataclasses
import shutil
from pathlib import Path
from typing import Any

from common import outputs, parallel, parameters, records
from common.errors import InputError
from common.motion import examples

KIND, SPLIT = "motion", "records"
OUTPUTS = (SPLIT, records.MANIFEST)
KAGGLE_BYTES = 20 * 10**9


def describe(estimate: examples.Estimate, folder: Path) -> str:
    """Return the estimate in words, with a warning if it will not fit."""
    text = f"About {estimate.examples:,} examples, in {estimate.bytes / 1e6:,.0f} MB."
    limits = {
        "that Kaggle keeps": KAGGLE_BYTES,
        "free on this disk": shutil.disk_usage(folder).free,
    }
    for name, limit in limits.items():
        if estimate.bytes > limit:
            text += (
                f"\nWARNING: that is more than the {limit / 1e9:.0f} GB {name}. Multiply STRIDE by "
                f"{estimate.bytes // max(limit, 1) + 1}, or train straight from the zarr."
            )
    return text


def write(
    maker: examples.Maker,
    folder: Path,
    *,
    expected: int | None = None,
    shard_megabytes: float = 100,
    workers: int = 0,
) -> dict[str, Any]:
    """Write `records/` and, last of all, the manifest, which is returned.

    Args:
        expected: The number of examples, for the progress bar.
    """
    parameters.at_least(0, WORKERS=workers, SHARD_MEGABYTES=shard_megabytes)
    recipe = maker.recipe
    shared = {"format_version": records.FORMAT_VERSION, "has_targets": int(maker.has_targets)}
    # Each record states its geometry, so that a shard that has lost its manifest still does.
    shared_features = shared | {k: str(v) for k, v in dataclasses.asdict(recipe.geometry).items()}
    made = examples.stream(maker.jobs(range(len(maker.zarr))), workers)
    with records.ShardWriter(folder / SPLIT, KIND, int(shard_megabytes * 1e6)) as shards:
        for features in parallel.progress(made, expected, "rasters"):
            summary = {name: features[name] for name in ("scene", "track_id")}
            shards.write({**features, **shared_features}, summary)
    if not (count := sum(shard["examples"] for shard in shards.shards)):
        raise InputError(f"{recipe.path} has none of {maker.selection}. Check SCENES and STRIDE.")
    manifest = {
        "format_version": records.FORMAT_VERSION,
        "kind": KIND,
        "coordinate_frame": "agent",
        "axes": "metres from the agent's centroid: x ahead, y to its left",
        **dataclasses.asdict(recipe.geometry),
        "has_targets": maker.has_targets,
        "selection": str(maker.selection),
        "scenes": len(maker.zarr),
        "examples": count,
        "splits": {SPLIT: {"examples": count, "shards": shards.shards}},
    }
    outputs.write_json(folder / records.MANIFEST, manifest)
    return manifest
