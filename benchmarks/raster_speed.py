"""Measure rasters a CPU-second on one core, on the real scene.

    python -m benchmarks.raster_speed

The time covers reading the scene, selecting agents, rasters and targets. The second map has
forty distant copies of every element, to show that a map's size costs nothing.
"""

import shutil
import tempfile
import time
from pathlib import Path

import cv2

from benchmarks import support
from common.motion import examples, raster, semantic_map
from common.motion.lyft import map_format

LYFT = support.DATA / "lyft"
COPIES, REPEATS = 40, 3


def write_large_map(folder: Path) -> None:
    """Write the test map with copies of itself, each about a kilometre further north."""
    stored = (LYFT / semantic_map.MAP).read_bytes()
    large = map_format.Fragment.FromString(stored)
    for copy in range(1, COPIES + 1):
        for entry in map_format.Fragment.FromString(stored).elements:
            if entry.element.HasField("lane"):
                entry.element.lane.frame.origin.latitude += copy * 100_000
                del entry.element.lane.controls[:]
                large.elements.append(entry)
    (folder / semantic_map.MAP).parent.mkdir()
    (folder / semantic_map.MAP).write_bytes(large.SerializeToString())
    shutil.copy(LYFT / semantic_map.META, folder)


def measure(map_dir: Path, *, packed: bool = False) -> None:
    """Print the best rate of a few passes over every selected agent."""
    rates = []
    for _ in range(REPEATS):
        path = LYFT / "scenes/single_scene.zarr"
        maker = examples.Maker(examples.Recipe(path, map_dir, raster.Geometry()))
        started, rows = time.process_time(), maker.rows(0)
        for row in rows:
            example = maker.example(0, row)
            if packed:
                examples.pack(example)
        rates.append(len(rows) / (time.process_time() - started))
    what = "drawn and compressed" if packed else "drawn"
    print(f"{len(maker.roads):>6,} map elements: {max(rates):.0f} {what} a CPU-second")


def main() -> None:
    """Print a line for each case."""
    cv2.setNumThreads(1)
    measure(LYFT)
    with tempfile.TemporaryDirectory() as folder:
        write_large_map(Path(folder))
        measure(Path(folder))
    measure(LYFT, packed=True)


if __name__ == "__main__":
    main()
