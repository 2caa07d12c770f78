"""Read and write a Lyft zarr one scene at a time."""

import hashlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from common import outputs
from common.errors import InputError
from common.files import json_files
from common.motion.lyft import storage

FRAMES, AGENTS = "frame_index_interval", "agent_index_interval"
FACES = "traffic_light_faces_index_interval"
DTYPES = {
    "scenes": np.dtype(
        [(FRAMES, "<i8", 2), ("host", "<U16"), ("start_time", "<i8"), ("end_time", "<i8")]
    ),
    "frames": np.dtype(
        [
            ("timestamp", "<i8"),
            (AGENTS, "<i8", 2),
            (FACES, "<i8", 2),
            ("ego_translation", "<f8", 3),
            ("ego_rotation", "<f8", (3, 3)),
        ]
    ),
    "agents": np.dtype(
        [
            ("centroid", "<f8", 2),
            ("extent", "<f4", 3),
            ("yaw", "<f4"),
            ("velocity", "<f4", 2),
            ("track_id", "<u8"),
            ("label_probabilities", "<f4", 17),
        ]
    ),
    "traffic_light_faces": np.dtype(
        [
            ("face_id", "<U16"),
            ("traffic_light_id", "<U16"),
            ("traffic_light_face_status", "<f4", 3),
        ]
    ),
}
_ROAD_USERS = slice(3, 16)  # The labels from car to animal.


@dataclass(frozen=True)
class Scene:
    """About 25 seconds of driving. The intervals of `frames` index this scene's own arrays.

    Attributes:
        header: Its row of `scenes`, as an array of one.
        first_row: Where its agents start among those of the whole zarr.
    """

    header: np.ndarray
    frames: np.ndarray
    agents: np.ndarray
    faces: np.ndarray
    first_row: int = 0

    @cached_property
    def frame_of(self) -> np.ndarray:
        """The frame of each agent row."""
        return np.repeat(np.arange(len(self.frames)), np.diff(self.frames[AGENTS])[:, 0])

    @cached_property
    def labelled(self) -> np.ndarray:
        """Whether each agent row is probably a road user."""
        return self.agents["label_probabilities"][:, _ROAD_USERS].sum(axis=1) > 0.5

    @cached_property
    def track_ids(self) -> np.ndarray:
        """The track of each agent row, laid out for fast searching."""
        return np.ascontiguousarray(self.agents["track_id"])

    def key(self, row: int) -> tuple[int, int]:
        """Return the timestamp and track that name an agent row in a submission."""
        return int(self.frames["timestamp"][self.frame_of[row]]), int(self.track_ids[row])

    def first_frames(self, count: int) -> "Scene":
        """Return the scene cut short."""
        frames = self.frames[:count]
        agents, faces = self.agents[: frames[AGENTS].max()], self.faces[: frames[FACES].max()]
        return Scene(self.header, frames, agents, faces, self.first_row)


class Zarr:
    """The scenes of a zarr folder, read on demand."""

    def __init__(self, path: Path, parameter: str) -> None:
        self.path = path
        if not any((path / name).is_dir() for name in DTYPES):
            raise InputError(
                f"{path} is not a zarr of scenes. Set {parameter} to a folder such as "
                f"{min(zarrs_in(path), default='scenes/train.zarr')}."
            )
        self._arrays = {name: storage.Array(path / name, parameter) for name in DTYPES}
        for name, array in self._arrays.items():
            if array.dtype != DTYPES[name] or len(array.shape) != 1:
                raise array.damaged(array.folder / ".zarray", "lacks the competition's fields")
        self.num_rows = len(self._arrays["agents"])

    def __len__(self) -> int:
        return len(self._arrays["scenes"])

    def __getitem__(self, number: int) -> Scene:
        if not 0 <= number < len(self):
            raise IndexError(number)
        header = self._arrays["scenes"].read(number, number + 1)
        array = self._arrays["frames"]
        frames = array.read(*header[FRAMES][0])
        starts, stops = frames[AGENTS].T
        if not len(frames) or (stops < starts).any() or (starts[1:] != stops[:-1]).any():
            raise array.damaged(array.folder, f"has broken intervals in scene {number}")
        first_row = int(starts[0])
        agents = self._arrays["agents"].read(first_row, stops[-1])
        frames[AGENTS] -= first_row

        lit = frames[FACES][np.diff(frames[FACES])[:, 0] > 0]
        first, last = (lit.min(), lit.max()) if len(lit) else (0, 0)
        faces = self._arrays["traffic_light_faces"].read(first, last)
        frames[FACES] = np.clip(frames[FACES] - first, 0, len(faces))
        return Scene(header, frames, agents, faces, first_row)

    @cached_property
    def scene_ids(self) -> list[str]:
        """A hash of when and where each scene starts. A copy or a chopped scene has the same."""
        starts = self._arrays["scenes"].read(0, len(self))[FRAMES][:, 0]
        frames = (self._arrays["frames"].read(start, start + 1) for start in starts.tolist())
        keys = (each["timestamp"].tobytes() + each["ego_translation"].tobytes() for each in frames)
        return [hashlib.blake2b(key, digest_size=8).hexdigest() for key in keys]

    def check(self) -> None:
        """Refuse a zarr with a missing or cut file. This reads only the start of each."""
        for array in self._arrays.values():
            array.check()

    def file_sizes(self) -> list[int]:
        """Return the size of every chunk. Being compressed, they change with their content."""
        chunks = (path for name in DTYPES for path in sorted((self.path / name).glob("[0-9]*")))
        return [path.stat().st_size for path in chunks]

    def attributes(self) -> dict[str, Any]:
        """Return the zarr's format version and label names."""
        return json_files.read_object(path) if (path := self.path / ".zattrs").is_file() else {}


def zarrs_in(folder: Path) -> list[Path]:
    """Return the zarrs in a folder, or in a dataset's `scenes`."""
    return [*folder.glob("*.zarr"), *folder.glob("scenes/*.zarr")] if folder.is_dir() else []


def write(scenes: Iterable[Scene], path: Path, attributes: Mapping[str, Any]) -> None:
    """Write `scenes` as a new zarr, in the competition's layout."""
    _, frames, agents, faces = writers = [
        storage.ArrayWriter(path / name, dtype, 20_000 if name == "agents" else 10_000)
        for name, dtype in DTYPES.items()
    ]
    for scene in scenes:
        header, own = scene.header.copy(), scene.frames.copy()
        header[FRAMES] = frames.rows, frames.rows + len(own)
        own[AGENTS] += agents.rows
        own[FACES] += faces.rows
        for writer, rows in zip(writers, (header, own, scene.agents, scene.faces), strict=True):
            writer.append(rows)
    for writer in writers:
        writer.close()
    outputs.write_json(path / ".zattrs", attributes)
    outputs.write_json(path / ".zgroup", {"zarr_format": 2})
