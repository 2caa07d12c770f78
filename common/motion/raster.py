"""Draw what an agent's surroundings look like from above, as a stack of channels.

All vertices of a sample are moved in two matrix products, and what lies outside the
picture is dropped before OpenCV sees it. Nothing loops over boxes in Python.
"""

import math
from dataclasses import dataclass

import cv2
import numpy as np

from common import parameters
from common.errors import InputError
from common.motion import semantic_map
from common.motion.lyft import scenes, tracks

__all__ = ["Geometry"]

ROAD, CROSSWALK = (17, 17, 31), (255, 117, 69)
BOUNDARIES = {
    "unlit": (255, 217, 82),
    "green": (0, 255, 0),
    "yellow": (255, 255, 0),
    "red": (255, 0, 0),
}
_EGO_EXTENT = (4.87, 1.85)
_CORNERS = np.array([(-1, -1), (-1, 1), (1, 1), (1, -1)]) / 2
_SHIFT = 8  # OpenCV takes whole numbers, in 256ths of a pixel.
_MARGIN_PIXELS = 4  # Wider than anti-aliasing spreads.
_MAX_BYTES = 2**28


@dataclass(frozen=True)
class UnknownScale:
    """In place of the `Geometry` of a trained model that tells only its number of channels."""

    history_frames: int


@dataclass(frozen=True)
class Geometry:
    """The shape of a raster. The agent is a quarter of the way across, facing right.

    Attributes:
        raster_size: Its width and height in pixels.
        pixel_size: In metres.
        history_frames: How many earlier frames are drawn beside the present one.
    """

    raster_size: int = 224
    pixel_size: float = 0.5
    history_frames: int = 10

    def __post_init__(self) -> None:
        parameters.at_least(8, RASTER_SIZE=self.raster_size)
        parameters.at_least(0.01, PIXEL_SIZE=self.pixel_size)
        parameters.at_least(0, HISTORY_FRAMES=self.history_frames)
        if math.prod(self.shape) > _MAX_BYTES or self.raster_size * self.pixel_size > 2000:
            raise InputError(f"{self} is too large. Lower RASTER_SIZE or PIXEL_SIZE.")

    def __str__(self) -> str:
        return f"{' x '.join(map(str, self.shape))} at {self.pixel_size} m a pixel"

    @property
    def shape(self) -> tuple[int, int, int]:
        """Channels, rows and columns: other agents by age, the agent by age, and the map."""
        return 2 * (self.history_frames + 1) + 3, self.raster_size, self.raster_size

    @property
    def reach(self) -> float:
        """The metres from the picture's centre to its corners."""
        return self.raster_size * self.pixel_size / math.sqrt(2)

    def raster_from_agent(self) -> np.ndarray:
        """Return the 3 x 3 matrix from metres to column and row. There is no flip."""
        scale, size = 1 / self.pixel_size, self.raster_size
        return np.array([[scale, 0, size / 4], [0, scale, size / 2], [0, 0, 1]])


class Rasteriser:
    """Draws the agents of one scene."""

    def __init__(
        self, scene: scenes.Scene, roads: semantic_map.SemanticMap, geometry: Geometry
    ) -> None:
        self.scene, self._roads, self._geometry = scene, roads, geometry
        # Every box in drawing order: each frame's agents, and then its recording vehicle.
        agents, frames = scene.agents[scene.labelled], scene.frames
        rotations = frames["ego_rotation"]
        ego_yaws = np.arctan2(rotations[:, 1, 0], rotations[:, 0, 0]).astype(np.float32)
        corners = [
            _boxes(agents["centroid"], agents["extent"][:, :2], agents["yaw"]),
            _boxes(frames["ego_translation"][:, :2], np.array([_EGO_EXTENT], np.float32), ego_yaws),
        ]
        box_frames = np.concatenate([scene.frame_of[scene.labelled], np.arange(len(frames))])
        box_tracks = np.concatenate([agents["track_id"].astype(int), np.full(len(frames), -1)])
        order = np.argsort(box_frames, kind="stable")
        self._corners, self._frames = np.concatenate(corners)[order], box_frames[order]
        self._tracks = box_tracks[order]

    def __call__(self, row: int) -> np.ndarray:
        """Return the uint8 raster of an agent row."""
        geometry, frame = self._geometry, self.scene.frame_of[row]
        pose = tracks.world_from_agent(self.scene, row)
        matrix = geometry.raster_from_agent() @ np.linalg.inv(pose)
        image = np.zeros(geometry.shape, np.uint8)
        self._draw_boxes(image, matrix, frame, int(self.scene.track_ids[row]))
        centre = pose[:2, 2] + pose[:2, 0] * geometry.raster_size * geometry.pixel_size / 4
        cv2.split(self._draw_map(matrix, centre, frame), list(image[-3:]))
        return image

    def _draw_boxes(self, image: np.ndarray, matrix: np.ndarray, frame: int, track: int) -> None:
        history = self._geometry.history_frames
        recent = slice(*np.searchsorted(self._frames, [frame - history, frame + 1]))
        boxes = _to_pixels(self._corners[recent].reshape(-1, 2), matrix)
        shown = self._in_view(boxes, np.arange(0, len(boxes), 4))
        boxes = boxes.reshape(-1, 4, 2)[shown]
        channels = frame - self._frames[recent] + (history + 1) * (self._tracks[recent] == track)
        channels = channels[shown]
        for channel in set(channels.tolist()):
            # One call for a channel: where boxes overlap, that is part of the format.
            cv2.fillPoly(image[channel], boxes[channels == channel], 255, cv2.LINE_AA, _SHIFT)

    def _draw_map(self, matrix: np.ndarray, centre: np.ndarray, frame: int) -> np.ndarray:
        roads, size = self._roads, self._geometry.raster_size
        picture = np.full((size, size, 3), 255, np.uint8)
        if (patch := roads.patch(centre)) is None:
            return picture
        points = _to_pixels(patch.points, matrix)
        low, high = patch.bounds[:, 0] - roads.reach, patch.bounds[:, 1] + roads.reach
        near = ((low < centre) & (centre < high)).all(axis=1)
        shown = np.flatnonzero(near & self._in_view(points, patch.starts[:-1]))

        faces = self.scene.faces[slice(*self.scene.frames[scenes.FACES][frame])]
        lights = roads.lights(faces["face_id"][faces["traffic_light_face_status"][:, 0] > 0])
        boundaries: list[list[np.ndarray]] = [[] for _ in semantic_map.LIGHTS]
        crosswalks = []
        spans = np.stack([patch.elements, patch.starts[:-1], patch.starts[1:]], axis=1)
        for element, start, stop in spans[shown].tolist():
            outline, left = points[start:stop], roads.left_sizes[element]
            if left is None:
                crosswalks.append(outline)
            else:
                cv2.fillPoly(picture, [outline], ROAD, cv2.LINE_AA, _SHIFT)
                boundaries[lights.get(element, 0)] += outline[:left], outline[left:][::-1].copy()
        for light, lines in zip(semantic_map.LIGHTS, boundaries, strict=True):
            cv2.polylines(picture, lines, False, BOUNDARIES[light], 1, cv2.LINE_AA, _SHIFT)
        cv2.polylines(picture, crosswalks, True, CROSSWALK, 1, cv2.LINE_AA, _SHIFT)
        return picture

    def _in_view(self, points: np.ndarray, starts: np.ndarray) -> np.ndarray:
        """Return whether each run of `points` may touch the picture."""
        before = np.minimum.reduceat(points, starts) < (
            (self._geometry.raster_size + _MARGIN_PIXELS) << _SHIFT
        )
        after = np.maximum.reduceat(points, starts) > -(_MARGIN_PIXELS << _SHIFT)
        return np.logical_and.reduce(before & after, axis=1)


def _boxes(centres: np.ndarray, extents: np.ndarray, yaws: np.ndarray) -> np.ndarray:
    """Return the corners in the world, `(boxes, 4, 2)`."""
    along, across = np.moveaxis(_CORNERS * extents[:, None, :], 2, 0)
    cos, sin = np.cos(yaws)[:, None], np.sin(yaws)[:, None]
    return np.stack([along * cos - across * sin, along * sin + across * cos], 2) + centres[:, None]


def _to_pixels(points: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    """Return int32 256ths of a pixel, cut towards zero as the competition's rasters were."""
    return ((points @ matrix[:2, :2].T + matrix[:2, 2]) * 2**_SHIFT).astype(np.int32)
