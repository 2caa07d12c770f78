"""Pictures of rasters, true paths and predicted modes."""

from collections.abc import Sequence
from typing import Any

import matplotlib.pyplot as plt
import numpy as np

from common import plots
from common.motion.examples import Arrays
from common.motion.raster import Geometry

__all__ = ["channels", "paths"]

_OTHERS, _AGENT = np.array([0, 170, 200]), np.array([255, 0, 255])
_MODE_COLOURS = ("red", "blue", "darkorange", "darkgreen", "purple", "saddlebrown")
_MAP_STRENGTH = 0.35  # Pale, so that paths stand out from lane edges.


def channels(image: np.ndarray) -> None:
    """Draw every channel of a raster."""
    frames = (len(image) - 3) // 2
    ages = ["now", *(f"{age / 10:.1f} s ago" for age in range(1, frames))]
    titles = [f"{who}, {age}" for who in ("others", "agent") for age in ages]
    titles += [f"map, {colour}" for colour in ("red", "green", "blue")]
    rows = -(-len(image) // 7)
    _, grid = plt.subplots(rows, 7, figsize=(11, 1.75 * rows), layout="constrained")
    for axes in grid.flat:
        axes.set_axis_off()
    for number, (axes, channel, title) in enumerate(zip(grid.flat, image, titles, strict=False)):
        axes.imshow(channel, cmap="gray", vmin=0, vmax=255)
        axes.set_title(f"{number}: {title}", fontsize=8)
    plots.show_compact(300_000)


def compose(image: np.ndarray) -> np.ndarray:
    """Return one RGB picture: the map, other agents in blue and the agent in pink, fading back."""
    picture = 255 - _MAP_STRENGTH * (255 - image[-3:].transpose(1, 2, 0))
    frames = (len(image) - 3) // 2
    for first, colour in ((0, _OTHERS), (frames, _AGENT)):
        for age in reversed(range(frames)):
            cover = image[first + age, ..., None] / 255 * (0.15 if age else 1)
            picture += cover * (colour - picture)
    return picture.round().astype(np.uint8)


def paths(shown: Sequence[Arrays], geometry: Geometry) -> None:
    """Draw each example with its true path and, if it has them, its `paths` and `confidences`."""
    columns, matrix = min(len(shown), 3), geometry.raster_from_agent()
    rows, side = -(-len(shown) // columns), 5 if len(shown) == 1 else 3.6
    _, grid = plt.subplots(
        rows, columns, figsize=(side * columns, side * rows), layout="constrained", squeeze=False
    )

    def draw(axes: Any, metres: np.ndarray, **style: Any) -> None:
        axes.plot(*(metres @ matrix[:2, :2].T + matrix[:2, 2]).T, **style)

    for axes in grid.flat:
        axes.set_axis_off()
    for axes, example in zip(grid.flat, shown, strict=False):
        axes.imshow(compose(example["image"]))
        axes.set_autoscale_on(False)
        seen = example["target_availabilities"] > 0
        draw(
            axes,
            example["target_positions"][seen],
            color="black",
            ls=":",
            lw=3,
            label="truth",
            zorder=3,
        )
        for mode, path in enumerate(example.get("paths", ())):
            confidence, colour = example["confidences"][mode], _MODE_COLOURS[mode % 6]
            draw(axes, path, color=colour, lw=1 + 3 * confidence, label=f"{confidence:.0%}")
        axes.legend(loc="lower left", fontsize=8)
    plots.show_compact(75_000 * rows)
