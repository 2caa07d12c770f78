"""Follow agents through a scene: which can be predicted, and where each went."""

import math
from typing import NamedTuple

import numpy as np

from common.motion.lyft.scenes import Scene

FUTURE_STEPS = 50
MAX_DISTANCE_METRES, MAX_TURN, MAX_AREA_RATIO, MIN_AREA = 50, math.radians(30), 1.1, 0.01


class Path(NamedTuple):
    """Where an agent is at some steps, in its own present frame. Zeros where it is unseen."""

    positions: np.ndarray  # float32 (steps, 2), in metres: ahead, then to the left.
    yaws: np.ndarray  # float32 (steps, 1)
    availabilities: np.ndarray  # float32 (steps,)


def wrap(angles: np.ndarray) -> np.ndarray:
    """Return the same directions in [-pi, pi)."""
    return (angles + np.pi) % (2 * np.pi) - np.pi


def run_lengths(scene: Scene) -> np.ndarray:
    """Return for each agent row how many frames before and after it were tracked reliably.

    Returns:
        uint32 `(rows, 2)`: past, then future.
    """
    ego = scene.frames["ego_translation"][scene.frame_of, :2]
    near = np.linalg.norm(scene.agents["centroid"] - ego, axis=1) < MAX_DISTANCE_METRES
    rows = np.flatnonzero(scene.labelled & near)
    rows = rows[np.argsort(scene.track_ids[rows], kind="stable")]

    tracks, extents = scene.track_ids[rows], scene.agents["extent"][rows]
    areas = extents[:, 0] * extents[:, 1]
    smaller, larger = np.minimum(areas[1:], areas[:-1]), np.maximum(areas[1:], areas[:-1])
    linked = (tracks[1:] == tracks[:-1]) & (np.diff(scene.frame_of[rows]) == 1)
    linked &= np.abs(wrap(np.diff(scene.agents["yaw"][rows].astype(float)))) < MAX_TURN
    linked &= (smaller >= MIN_AREA) & (larger / np.maximum(smaller, MIN_AREA) < MAX_AREA_RATIO)

    starts = np.flatnonzero(np.concatenate([[True], ~linked]))
    sizes = np.diff(starts, append=len(rows))
    past = np.arange(len(rows)) - np.repeat(starts, sizes)
    lengths = np.zeros((len(scene.agents), 2), np.uint32)
    lengths[rows] = np.stack([past, np.repeat(sizes, sizes) - 1 - past], axis=1)
    return lengths


def world_from_agent(scene: Scene, row: int) -> np.ndarray:
    """Return the float64 3 x 3 matrix from an agent's frame to the world's."""
    agent = scene.agents[row]
    cos, sin, (x, y) = math.cos(agent["yaw"]), math.sin(agent["yaw"]), agent["centroid"]
    return np.array([[cos, -sin, x], [sin, cos, y], [0, 0, 1]])


def path(scene: Scene, row: int, offsets: np.ndarray) -> Path:
    """Return the agent's path at the frames that lie `offsets` from that of `row`."""
    own = np.flatnonzero(scene.track_ids == scene.track_ids[row])
    frames = scene.frame_of[row] + offsets
    rows = own[np.minimum(np.searchsorted(scene.frame_of[own], frames), len(own) - 1)]
    seen = (scene.frame_of[rows] == frames)[:, None]
    pose, agents = world_from_agent(scene, row), scene.agents
    positions = (agents["centroid"][rows] - pose[:2, 2]) @ pose[:2, :2]
    yaws = wrap(agents["yaw"][rows, None].astype(float) - float(agents["yaw"][row]))
    parts = np.where(seen, positions, 0), np.where(seen, yaws, 0), seen[:, 0]
    return Path(*(part.astype(np.float32) for part in parts))


def future(scene: Scene, row: int) -> Path:
    """Return the next five seconds."""
    return path(scene, row, np.arange(1, FUTURE_STEPS + 1))


def to_world_axes(positions: np.ndarray, poses: np.ndarray) -> np.ndarray:
    """Rotate each row's positions `(rows, ..., 2)` by its `world_from_agent`, without moving them.

    Example:
        >>> facing_north = np.array([[[0, -1, 100], [1, 0, 200], [0, 0, 1]]])
        >>> to_world_axes(np.array([[1, 0]]), facing_north).tolist()
        [[0, 1]]
    """
    return np.einsum("rij,r...j->r...i", poses[:, :2, :2], positions)
