"""Make the synthetic motion samples: traffic at a crossroads, in the Lyft dataset's format.

Run `python data_samples/make_motion.py`. A car's way through the junction is drawn by lot,
so until it starts to turn, its future really has three modes.
"""

import itertools
import math
import shutil
from pathlib import Path
from typing import Any

import numpy as np

from common import outputs
from common.motion import chopping, semantic_map, submission
from common.motion.lyft import map_format, masks, scenes
from common.motion.lyft.selection import Selection

FOLDER = Path(__file__).parent / "motion"
PLACE = (23.8, 90.4)  # The latitude and longitude of the world's origin.
CENTRE, BEARING = np.array([120.0, -80.0]), 0.4  # Of the junction, so that no axis is special.
HALF_WIDTH, LANE, ARM = 8.0, 3.5, 90.0  # Metres. Traffic keeps to the right.
TURNS = (-1, 0, 1)  # Right, straight on, left.
FRAMES, CARS, CAR_LABEL = 120, 10, 3
SCENES = {"train": 60, "validate": 8, "test": 4}


def to_world(points: np.ndarray, arm: int) -> np.ndarray:
    """Place points that are given for the arm whose traffic arrives along +x."""
    angle = BEARING + arm * math.pi / 2
    cos, sin = math.cos(angle), math.sin(angle)
    return points @ np.array([[cos, sin], [-sin, cos]]) + CENTRE


def route(turn: int, distances: np.ndarray, aside: float = 0.0) -> np.ndarray:
    """Return the points at `distances` past the stop line, `aside` to the left of the lane."""
    if not turn:
        return np.stack([distances - HALF_WIDTH, np.full_like(distances, aside - LANE / 2)], 1)
    radius = HALF_WIDTH + turn * LANE / 2
    angles = np.clip(distances / radius, 0, math.pi / 2)
    arm = radius - turn * aside
    x = np.minimum(distances, 0) + arm * np.sin(angles) - HALF_WIDTH
    y = turn * (HALF_WIDTH - arm * np.cos(angles) + np.maximum(distances - crossing(turn), 0))
    return np.stack([x, y], 1)


def crossing(turn: int) -> float:
    """Return the length of a way through the junction."""
    return (HALF_WIDTH + turn * LANE / 2) * math.pi / 2 if turn else 2 * HALF_WIDTH


def write_map() -> None:
    """Write the lanes, the crosswalks and a red and a green face for each arm."""
    fragment = map_format.Fragment()

    def add(name: str, kind: str) -> Any:
        entry = fragment.elements.add()
        entry.id.id = name.encode()
        element = getattr(entry.element, kind)
        origin = element.frame.origin
        origin.latitude, origin.longitude = (round(degrees * 1e7) for degrees in PLACE)
        return element

    def store(line: Any, points: np.ndarray) -> None:
        steps = np.diff(np.round(points * 100).astype(int), axis=0, prepend=0)
        for axis, values in zip("xyz", [*steps.T.tolist(), [0] * len(steps)], strict=True):
            getattr(line, axis).extend(values)

    for arm in range(4):
        spans = [(0, np.array([-ARM, 0])), (0, crossing(0) + np.array([0, ARM]))]
        spans += [(turn, np.linspace(0, crossing(turn), 10)) for turn in TURNS]
        for number, (turn, distances) in enumerate(spans):
            lane = add(f"lane{arm}{number}", "lane")
            store(lane.left, to_world(route(turn, distances, LANE / 2), arm))
            store(lane.right, to_world(route(turn, distances, -LANE / 2), arm))
            for colour in ("red", "green") if number == 0 else ():
                lane.controls.add(id=f"{colour}{arm}".encode())
                kind = map_format.FACE_KINDS[colour][0]
                setattr(add(f"{colour}{arm}", "control"), f"kind_{kind}", b"")
        crosswalk = add(f"crosswalk{arm}", "control")
        store(crosswalk, to_world(np.array([(-8, -4), (-8, 4), (-5.5, 4), (-5.5, -4)]), arm))
        setattr(crosswalk, f"kind_{map_format.CROSSWALK}", b"")
    (FOLDER / semantic_map.MAP).parent.mkdir(parents=True)
    (FOLDER / semantic_map.MAP).write_bytes(fragment.SerializeToString())
    matrix = semantic_map.ecef_from_local(*PLACE).tolist()
    outputs.write_json(FOLDER / semantic_map.META, {"world_to_ecef": matrix}, indent=None)


def drive(chance: np.random.Generator, arm: int, *, stop_at: float | None) -> np.ndarray:
    """Return a car's agent row in each frame. It eases off for the junction, or stops before it."""
    turn, cruise = int(chance.choice(TURNS)), chance.uniform(5, 10)
    distance, speed = -chance.uniform(28, 45 if stop_at else 75), cruise
    distances = np.zeros(FRAMES)
    for frame in range(FRAMES):
        distances[frame] = distance
        if stop_at:
            speed = min(speed, math.sqrt(2 * 2.5 * max(stop_at - distance, 0)))
        else:
            wanted = 5 if -15 < distance < crossing(turn) else cruise
            speed += np.clip(wanted - speed, -0.25, 0.15)
        distance += speed / 10
    points = to_world(route(turn, distances), arm)
    ahead = to_world(route(turn, distances + 0.01), arm) - points
    rows = np.zeros(FRAMES, scenes.DTYPES["agents"])
    # Rounded, so that the files compress well.
    rows["centroid"] = np.round(points * 128) / 128
    rows["yaw"] = np.round(np.arctan2(ahead[:, 1], ahead[:, 0]) * 256) / 256
    rows["extent"] = round(chance.uniform(3.8, 5), 1), 1.8, 1.5
    rows["label_probabilities"][:, CAR_LABEL] = 1
    return rows


def make_scene(chance: np.random.Generator, number: int) -> scenes.Scene:
    """Return twelve seconds in which one road has the green light, seen from the roadside."""
    green = int(chance.integers(2))
    cars = [drive(chance, (green + 2 * n) % 4, stop_at=None) for n in range(CARS - 2)]
    cars += [drive(chance, (green + side) % 4, stop_at=-3) for side in (1, 3)]
    agents = np.stack(cars, axis=1)
    agents["track_id"] = np.arange(1, CARS + 1)

    faces = np.zeros((FRAMES, 8), scenes.DTYPES["traffic_light_faces"])
    for place, (arm, colour) in enumerate(itertools.product(range(4), ("red", "green"))):
        active = (colour == "green") == (arm % 2 == green)
        faces[:, place] = f"{colour}{arm}", f"light{arm}", (active, not active, 0)

    frames, steps = np.zeros(FRAMES, scenes.DTYPES["frames"]), np.arange(FRAMES)
    frames["timestamp"] = 1_600_000_000_000_000_001 + (number * 1000 + steps) * 10**8
    for name, size in ((scenes.AGENTS, CARS), (scenes.FACES, 8)):
        frames[name] = np.stack([steps, steps + 1], axis=1) * size
    frames["ego_translation"][:, :2] = to_world(np.array([11.0, 11.0]), int(chance.integers(4)))
    frames["ego_rotation"] = np.eye(3)
    times = frames["timestamp"][[0, -1]].tolist()
    header = np.array([((0, FRAMES), "synthetic", *times)], scenes.DTYPES["scenes"])
    return scenes.Scene(header, frames, agents.ravel(), faces.ravel())


def main() -> None:
    """Write the map and three zarrs. The test scenes are chopped, and have a mask."""
    outputs.remove(FOLDER)
    write_map()
    chance, numbers, folder = np.random.default_rng(0), itertools.count(), FOLDER / "scenes"
    for name, count in SCENES.items():
        made = (make_scene(chance, next(numbers)) for _ in range(count))
        scenes.write(made, folder / f"{name}.zarr", {"format_version": 2})
    whole = scenes.Zarr(folder / "test.zarr", "SCENES")
    chopping.write(whole, Selection(whole, "SCENES", chop_frames=50), folder, with_scenes=True)
    shutil.rmtree(whole.path)
    (folder / chopping.ZARR).rename(whole.path)
    (folder / submission.TRUTH).unlink()
    print(f"{len(masks.read(folder / masks.NAME, 'MASK')[0])} agents are in the test set.")


if __name__ == "__main__":
    main()
