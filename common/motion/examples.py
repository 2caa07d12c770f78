"""Make the examples of a zarr, in this process or in many.

Workers import no framework, and send back compressed rasters.
"""

import functools
import uuid
import zlib
from collections.abc import Generator, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np

from common import progress
from common.data import parallel
from common.errors import InputError
from common.files import fingerprints
from common.motion import raster, semantic_map, submission
from common.motion.lyft import scenes, tracks
from common.motion.lyft.selection import MIN_PAST, Selection

__all__ = ["Estimate", "Recipe", "open_scenes"]

Arrays = dict[str, np.ndarray]
Features = dict[str, bytes | int]

JOB_ROWS = 32  # Enough rasters to outweigh reading their scene.
_ESTIMATE_SCENES, _ESTIMATE_RASTERS = 64, 32


@dataclass(frozen=True)
class Recipe:
    """All that a worker needs to make examples. The options are those of `Selection`."""

    path: Path
    map_dir: Path
    geometry: raster.Geometry
    parameter: str = "SCENES"
    mask: Path | None = None
    chop_frames: int = 0
    min_future: int = 1
    stride: int = 1
    # Tells a process's cache that the files may have changed since an equal recipe.
    token: str = field(default_factory=lambda: uuid.uuid4().hex)
    min_past: int = MIN_PAST


class Job(NamedTuple):
    """One scene's share of the work.

    Attributes:
        rows: None means those that the recipe selects.
        picks: If given, take only these places of the rows, once `seed` has shuffled them.
    """

    recipe: Recipe
    scene: int
    rows: np.ndarray | None = None
    picks: np.ndarray | None = None
    seed: tuple[int, ...] = ()


class Estimate(NamedTuple):
    """The size of a zarr's examples, from a sample of its scenes."""

    examples: int
    bytes: int


class Maker:
    """An open zarr with its map."""

    def __init__(self, recipe: Recipe) -> None:
        self.recipe, self.zarr = recipe, scenes.Zarr(recipe.path, recipe.parameter)
        self.selection = Selection(
            self.zarr,
            recipe.parameter,
            mask=recipe.mask,
            chop_frames=recipe.chop_frames,
            min_future=recipe.min_future,
            stride=recipe.stride,
            min_past=recipe.min_past,
        )
        self.roads = semantic_map.SemanticMap(recipe.map_dir, recipe.geometry.reach)
        self._latest: tuple[int, raster.Rasteriser] | None = None
        # Masked scenes end at the present, so their future is in gt.csv or is not known.
        self._truth: dict[tuple[int, ...], tuple[np.ndarray, np.ndarray]] | None = None
        mask = self.selection.mask
        if mask and (path := mask.with_name(submission.TRUTH)).is_file():
            truth = submission.read(path, submission.TRUTH_COLUMNS, recipe.parameter)
            futures = zip(truth.offsets[:, 0], truth.weights, strict=True)
            self._truth = dict(zip(map(tuple, truth.keys.tolist()), futures, strict=True))
        self.has_targets = not mask or self._truth is not None

    def rows(self, number: int) -> np.ndarray:
        """Return the chosen rows of a scene."""
        return self.selection.rows(number, self.zarr[number])

    def example(self, number: int, row: int) -> Arrays:
        """Return the example of one row of a scene. Positions are in the agent's frame."""
        draw = self._rasteriser(number)
        scene, history = draw.scene, self.recipe.geometry.history_frames
        pose, key = tracks.world_from_agent(scene, row), scene.key(row)
        future = tracks.future(scene, row)
        if self._truth is not None:
            if key not in self._truth:
                raise InputError(
                    f"The gt.csv beside {self.selection.mask} lacks timestamp {key[0]}, track "
                    f"{key[1]}. Use the one made with it, or check {self.recipe.parameter}."
                )
            offsets, seen = self._truth[key]
            positions = (offsets @ pose[:2, :2]).astype(np.float32)
            future = tracks.Path(positions, future.yaws, seen.astype(np.float32))
        example = {"image": draw(row), "world_from_agent": pose}
        example |= {"timestamp": np.array(key[0]), "track_id": np.array(key[1])}
        past = tracks.path(scene, row, -np.arange(history + 1))
        for prefix, parts in {"target": future, "history": past}.items():
            example |= {f"{prefix}_{name}": part for name, part in parts._asdict().items()}
        return example

    def jobs(self, number: int, rows: np.ndarray) -> list[Job]:
        """Return work that covers these rows of a scene, in order."""
        starts = range(0, len(rows), JOB_ROWS)
        return [Job(self.recipe, number, rows[at : at + JOB_ROWS]) for at in starts]

    def identity(self) -> list[object]:
        """Return values that change with the examples, without reading every scene."""
        ends = [self.zarr[number].agents.tobytes() for number in (0, len(self.zarr) - 1)]
        files = [self.recipe.map_dir / semantic_map.MAP, *filter(None, [self.selection.mask])]
        settings = [self.recipe.geometry, self.selection, self.zarr.num_rows]
        return [
            *settings,
            *ends,
            *self.zarr.file_sizes(),
            fingerprints.of_files("", files).checksum,
        ]

    def draw(self, job: Job) -> Iterator[Arrays]:
        """Yield the job's examples."""
        rows = job.rows
        if rows is None:
            rows = self.selection.rows(job.scene, self._rasteriser(job.scene).scene)
        if job.picks is not None:
            rows = np.random.default_rng(job.seed).permutation(rows)[job.picks]
        return (self.example(job.scene, row) for row in rows)

    @progress.waiting("Estimating the examples")
    def estimate(self) -> Estimate:
        """Count the rows of some scenes, and draw a few. The count is exact for a small zarr."""
        total = len(self.zarr)
        numbers = np.unique(np.linspace(0, total - 1, min(total, _ESTIMATE_SCENES), dtype=int))
        found = [(number, row) for number in numbers.tolist() for row in self.rows(number)]
        if not found and len(numbers) == total:
            raise InputError(
                f"{self.zarr.path} has none of {self.selection}. Check {self.recipe.parameter}, "
                "MIN_PAST, MIN_FUTURE and STRIDE."
            )
        drawn = [self.example(*place) for place in found[:: len(found) // _ESTIMATE_RASTERS + 1]]
        if drawn and all(example["image"][-3:].min() == 255 for example in drawn):
            raise InputError(
                f"The map in {self.recipe.map_dir} has no road in any of {len(drawn)} rasters from "
                f"across {self.zarr.path}, so it is of another place. Set MAP_DIR to the map that "
                "came with these scenes."
            )
        # The 300 stands for the names of the features, and the record's framing and index.
        sizes = [300 + sum(len(v) for v in pack(e).values() if isinstance(v, bytes)) for e in drawn]
        count = round(len(found) * total / len(numbers))
        return Estimate(count, round(count * np.mean(sizes or [0])))

    def _rasteriser(self, number: int) -> raster.Rasteriser:
        latest = self._latest
        if latest is None or latest[0] != number:
            latest = number, raster.Rasteriser(self.zarr[number], self.roads, self.recipe.geometry)
            self._latest = latest
        return latest[1]


@progress.waiting("Opening the scenes and the map")
def open_scenes(recipe: Recipe) -> Maker:
    """Return the maker for `recipe`, having checked that no file of its zarr is cut or missing."""
    maker = _maker(recipe)
    maker.zarr.check()
    maker.selection.check()
    return maker


def pack(example: Arrays) -> Features:
    """Return an example as integers and raw little-endian bytes, with its image compressed."""
    features: Features = {"image": zlib.compress(example["image"].data, 1)}
    for name, value in example.items():
        if name != "image":
            features[name] = value.tobytes() if value.ndim else int(value)
    return features


def stream(jobs: Iterable[Job], workers: int = 0) -> Generator[Features, None, None]:
    """Yield the packed examples of `jobs`, in the same order for any number of `workers`."""
    for made in parallel.ordered_map(_run, jobs, workers=workers, chunk_size=1):
        yield from made


def draw(job: Job) -> Iterator[Arrays]:
    """Yield a job's examples, in any process."""
    return _maker(job.recipe).draw(job)


def count_rows(places: Iterable[tuple[Recipe, int]], workers: int = 0) -> np.ndarray:
    """Return how many rows each of these scenes has selected."""
    return np.array(list(parallel.ordered_map(_count, places, workers=workers, chunk_size=64)))


@functools.lru_cache(maxsize=8)
def _maker(recipe: Recipe) -> Maker:
    return Maker(recipe)


def _run(job: Job) -> list[Features]:
    return [{**pack(example), "scene": job.scene} for example in draw(job)]


def _count(place: tuple[Recipe, int]) -> int:
    return len(_maker(place[0]).rows(place[1]))
