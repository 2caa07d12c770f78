"""Choose the agent rows of a zarr that become examples."""

from pathlib import Path

import numpy as np

from common import parameters
from common.errors import InputError
from common.motion.lyft import masks, scenes, storage, tracks

MIN_PAST, MIN_FUTURE_WHEN_CHOPPED = 10, 10
_CACHE = "agents_mask/0.5"


class Selection:
    """Follows one of three rules: a mask if there is one, else chopping, else reliable tracks.

    Args:
        mask: A `mask.npz`. By default, the one beside the zarr, if it belongs to it.
        chop_frames: Take the agents of this frame of each scene, counting from 1.
        min_future: Of reliable tracks, take the rows with this many frames ahead.
        min_past: And this many behind.
        stride: And those only from one frame in this many.
    """

    def __init__(
        self,
        zarr: scenes.Zarr,
        parameter: str,
        *,
        mask: Path | None = None,
        chop_frames: int = 0,
        min_future: int = 1,
        stride: int = 1,
        min_past: int = MIN_PAST,
    ) -> None:
        parameters.at_least(0, CHOP_FRAMES=chop_frames, MIN_FUTURE=min_future, MIN_PAST=min_past)
        parameters.at_least(1, STRIDE=stride)
        self._zarr, self._parameter, self._min_past = zarr, parameter, min_past
        self.chop_frames, self._min_future, self._stride = chop_frames, min_future, stride
        self.mask = mask or (None if chop_frames else self._mask_beside())
        self._cache = None
        if not (self.mask or chop_frames or min_past or min_future):
            raise InputError(
                "MIN_PAST=0 with MIN_FUTURE=0 would take every row, also of what is no road user "
                "or has no future. Set MIN_FUTURE to 1 or more. The competition has 10."
            )
        if self.mask and chop_frames:
            raise InputError(f"{mask} is for scenes that are chopped already. Set CHOP_FRAMES=0.")
        if self.mask:
            self._masked, count = masks.read(self.mask, "MASK" if mask else parameter)
            self._check_length(self.mask, count, "Use the mask that came with it")
        elif (zarr.path / _CACHE / ".zarray").is_file():
            self._cache = storage.Array(zarr.path / _CACHE, parameter)
            count = len(self._cache) if self._cache.shape[1:] == (2,) else 0
            self._check_length(self._cache.folder, count, "Delete that cache from a copy")

    def __str__(self) -> str:
        if self.mask:
            return f"the agents flagged in {self.mask.name}"
        if self.chop_frames:
            rule = f"agents of frame {self.chop_frames} with {MIN_FUTURE_WHEN_CHOPPED} more to come"
        else:
            rule = f"agents tracked for {self._min_past} frames back and {self._min_future} ahead"
            rule += f", in one frame of {self._stride}" if self._stride > 1 else ""
        return rule + (f", by {_CACHE}" if self._cache else "")

    def check(self) -> None:
        """Refuse a cache with a cut chunk. What it lacks is worked out from the scenes."""
        if self._cache:
            self._cache.check(allow_absent=True)

    def rows(self, number: int, scene: scenes.Scene) -> np.ndarray:
        """Return the chosen rows of scene `number`, counted from its own first."""
        start, stop = scene.first_row, scene.first_row + len(scene.agents)
        if self.mask:
            return self._masked[slice(*np.searchsorted(self._masked, [start, stop]))] - start
        if self._cache and self._cache.has(start, stop):
            past, future = self._cache.read(start, stop).T
        else:
            past, future = tracks.run_lengths(scene).T
        if not self.chop_frames:
            # The offset keeps a stride from always landing on the same moment of a scene.
            due = (scene.frame_of + number) % self._stride == 0
            return np.flatnonzero((past >= self._min_past) & (future >= self._min_future) & due)
        if len(scene.frames) <= self.chop_frames:
            name = "CHOP_FRAMES" if self._parameter == "SCENES" else "VALID_CHOP_FRAMES"
            raise InputError(
                f"Scene {number} of {self._zarr.path} has {len(scene.frames)} frames, so "
                f"{name}={self.chop_frames} leaves nothing to predict. Lower it."
            )
        last = scene.frame_of == self.chop_frames - 1
        return np.flatnonzero(last & (future >= MIN_FUTURE_WHEN_CHOPPED))

    def _mask_beside(self) -> Path | None:
        path = self._zarr.path.absolute()
        if not (mask := path.with_name(masks.NAME)).is_file():
            return None
        # The competition keeps its test set's mask in the folder of all its zarrs.
        alone = len(list(path.parent.glob("*.zarr"))) <= 1 and "train" not in path.name
        if alone or path.name.startswith("test") or self._parameter == "TEST_DATA":
            return mask
        return mask if masks.read(mask, self._parameter)[1] == self._zarr.num_rows else None

    def _check_length(self, path: Path, count: int, remedy: str) -> None:
        if count != self._zarr.num_rows:
            raise InputError(
                f"{path} covers {count:,} agent rows, but {self._zarr.path} has "
                f"{self._zarr.num_rows:,}. {remedy}, or check {self._parameter}."
            )
