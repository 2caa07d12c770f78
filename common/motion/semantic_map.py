"""Load the lanes and crosswalks in world coordinates, and find those near a point quickly."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from google.protobuf.message import DecodeError

from common import paths
from common.errors import InputError
from common.files import json_files
from common.motion.lyft import map_format

__all__ = ["folder_for"]

META, MAP = "meta.json", "semantic_map/semantic_map.pb"
LIGHTS = ("unlit", *map_format.FACE_KINDS)  # A later one overrules an earlier one.
_CELL_METRES = 32
_EARTH_RADIUS, _FLATTENING = 6378137, 1 / 298.257223563  # WGS84


class Patch(NamedTuple):
    """The elements that may be seen from one cell of the grid, in the file's order.

    Attributes:
        elements: Their numbers in the map.
        points: All their outlines end to end, `(points, 2)`.
        starts: Where each outline starts in `points`, and where the last one ends.
        bounds: `(elements, 2, 2)`, the lowest and the highest corner of each.
    """

    elements: np.ndarray
    points: np.ndarray
    starts: np.ndarray
    bounds: np.ndarray


class SemanticMap:
    """A map with a grid over it, so that a sample's cost does not depend on the map's size.

    Args:
        folder: Holds `semantic_map/`, with `meta.json` beside it or inside it.
        reach: How far from a point, in metres, elements are wanted.

    Attributes:
        left_sizes: For each element, the points of its left boundary, after which its
            outline returns along the right one. None for a crosswalk.
    """

    def __init__(self, folder: Path, reach: float) -> None:
        self.reach = reach
        self.left_sizes: list[int | None] = []
        self._outlines: list[np.ndarray] = []
        self._lanes_of: dict[bytes, list[int]] = defaultdict(list)
        self._light_of: dict[bytes, int] = {}
        self._grid: dict[tuple[int, int], list[int]] = defaultdict(list)
        self._patches: dict[tuple[int, int], Patch] = {}
        meta = _meta_in(folder) or folder / META
        for path in (meta, folder / MAP):
            if not path.is_file():
                raise InputError(
                    f"{path} is missing. Set MAP_DIR to the folder that holds semantic_map/, with "
                    f"{META} beside it or inside it."
                )
        self._ecef_to_world = _read_transform(meta)
        try:
            for entry in map_format.Fragment.FromString((folder / MAP).read_bytes()).elements:
                self._add(entry)
            if not self._outlines:
                raise ValueError("it has no lanes")
        except (DecodeError, ValueError) as error:
            raise InputError(
                f"{folder / MAP} cannot be read as a map ({error}). Download it again, or check "
                "MAP_DIR."
            ) from None

    def __len__(self) -> int:
        return len(self._outlines)

    def patch(self, point: np.ndarray) -> Patch | None:
        """Return at least the elements within reach of a world `point`, if there are any."""
        cell = math.floor(point[0] / _CELL_METRES), math.floor(point[1] / _CELL_METRES)
        if cell not in self._patches and cell in self._grid:
            outlines = [self._outlines[element] for element in self._grid[cell]]
            self._patches[cell] = Patch(
                np.array(self._grid[cell]),
                np.concatenate(outlines),
                np.cumsum([0, *map(len, outlines)]),
                np.array([(outline.min(axis=0), outline.max(axis=0)) for outline in outlines]),
            )
        return self._patches.get(cell)

    def lights(self, active_faces: Iterable[str]) -> dict[int, int]:
        """Return the lanes that these faces control, each with its place in `LIGHTS`."""
        lit: dict[int, int] = {}
        for face in map(str.encode, active_faces):
            for lane in self._lanes_of.get(face, ()):
                lit[lane] = max(lit.get(lane, 0), self._light_of.get(face, 0))
        return lit

    def _add(self, entry: Any) -> None:
        lane, control = entry.element.lane, entry.element.control
        if entry.element.HasField("lane"):
            left, right = (self._to_world(line, lane.frame) for line in (lane.left, lane.right))
            if len(left) and len(right):
                for face in lane.controls:
                    self._lanes_of[face.id].append(len(self))
                self._add_outline(np.concatenate([left, right[::-1]]), len(left))
        elif control.HasField(f"kind_{map_format.CROSSWALK}") and control.x:
            self._add_outline(self._to_world(control, control.frame), None)
        for colour, kinds in map_format.FACE_KINDS.items():
            if any(control.HasField(f"kind_{kind}") for kind in kinds):
                self._light_of[entry.id.id] = LIGHTS.index(colour)

    def _add_outline(self, outline: np.ndarray, left_size: int | None) -> None:
        low = (outline.min(axis=0) - self.reach) // _CELL_METRES
        high = (outline.max(axis=0) + self.reach) // _CELL_METRES
        if (high - low).prod() > 1e6:
            raise ValueError("an element is tens of kilometres wide")
        columns, rows = (range(int(a), int(b) + 1) for a, b in zip(low, high, strict=True))
        for cell in itertools.product(columns, rows):
            self._grid[cell].append(len(self))
        self._outlines.append(outline)
        self.left_sizes.append(left_size)

    def _to_world(self, line: Any, frame: Any) -> np.ndarray:
        """Turn steps in centimetres east, north and up into `(points, 2)`."""
        local = np.cumsum([list(line.x), list(line.y), list(line.z)], axis=1) / 100
        origin = frame.origin
        matrix = self._ecef_to_world @ ecef_from_local(
            origin.latitude / 1e7, origin.longitude / 1e7
        )
        return local.T @ matrix[:2, :3].T + matrix[:2, 3]


def ecef_from_local(latitude: float, longitude: float) -> np.ndarray:
    """Return the 4 x 4 matrix from metres east, north and up of a place to the Earth's frame."""
    sin, cos = math.sin(math.radians(latitude)), math.cos(math.radians(latitude))
    east = np.array([-math.sin(math.radians(longitude)), math.cos(math.radians(longitude)), 0])
    outwards, pole = np.array([east[1], -east[0], 0]), np.array([0, 0, 1])
    eccentricity = _FLATTENING * (2 - _FLATTENING)
    radius = _EARTH_RADIUS / math.sqrt(1 - eccentricity * sin**2)
    origin = radius * (cos * outwards + (1 - eccentricity) * sin * pole)
    axes = [east, cos * pole - sin * outwards, cos * outwards + sin * pole, origin]
    return np.vstack([np.stack(axes, axis=1), [0, 0, 0, 1]])


def folder_for(zarr: Path, given: str | Path = "") -> Path:
    """Return the map's folder: the one given, or else the dataset's that `zarr` lies in."""
    if str(given):
        folder = paths.local(given, "MAP_DIR")
        is_inner = (folder / Path(MAP).name).is_file() and folder.name == Path(MAP).parent.name
        return folder.parent if is_inner else folder
    above = zarr.absolute().parents[:3]
    return next((folder for folder in above if _meta_in(folder)), above[:2][-1])


def _meta_in(folder: Path) -> Path | None:
    return next(filter(Path.is_file, [folder / META, (folder / MAP).with_name(META)]), None)


def _read_transform(path: Path) -> np.ndarray:
    stored = json_files.read_object(path, "MAP_DIR").get("world_to_ecef")
    try:
        # The stored matrix is rounded, so its transpose is not quite its inverse.
        return np.linalg.inv(np.asarray_chkfinite(np.array(stored, float)).reshape(4, 4))
    except (TypeError, ValueError):
        raise InputError(f"{path} has no 4 x 4 world_to_ecef. Check MAP_DIR.") from None
