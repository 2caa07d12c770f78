"""Cut each scene short and keep its future as the truth, as the competition's test set was made."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from common import outputs, progress
from common.motion import submission
from common.motion.lyft import masks, scenes, tracks
from common.motion.lyft.selection import Selection

__all__ = ["OUTPUTS", "write"]

ZARR = "chopped.zarr"
OUTPUTS = (submission.TRUTH, masks.NAME, ZARR)


def write(zarr: scenes.Zarr, chosen: Selection, folder: Path, *, with_scenes: bool = False) -> int:
    """Write `gt.csv` and `mask.npz`, and return how many agents they hold.

    Args:
        with_scenes: Also write the chopped zarr, which the mask's rows are those of.
    """
    flagged, kept_rows = [np.zeros(0, int)], 0

    def truths() -> Iterator[submission.Rows]:
        nonlocal kept_rows
        for number in progress.track(range(len(zarr)), "Chopping", "scenes"):
            scene = zarr[number]
            rows = chosen.rows(number, scene)
            flagged.append(rows + kept_rows)
            kept_rows += len(scene.first_frames(chosen.chop_frames).agents)
            for row in rows:
                future, pose = tracks.future(scene, row), tracks.world_from_agent(scene, row)
                offsets = tracks.to_world_axes(future.positions[None, None], pose[None])
                keys = np.array([scene.key(row)])
                yield submission.Rows(keys, future.availabilities[None], offsets)

    submission.write_truth(folder / submission.TRUTH, truths())
    masks.write(folder / masks.NAME, np.concatenate(flagged), kept_rows)
    if with_scenes:
        with outputs.replacing(folder / ZARR) as partial:
            cut = (zarr[number].first_frames(chosen.chop_frames) for number in range(len(zarr)))
            scenes.write(cut, partial, zarr.attributes())
    return sum(map(len, flagged))
