"""Cut audio of any length into overlapping windows, so that each frame is kept exactly once."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from common.errors import InputError
from common.speech import audio

__all__ = ["Cutter"]

MAX_SECONDS = 120  # Attention's memory grows with the square of the length.


class Window(NamedTuple):
    """Samples, and which of their frames to keep. The others only give those their context."""

    samples: np.ndarray
    first: int
    stop: int | None


class Cutter(NamedTuple):
    """A window's `size`, and the `margin` that is dropped at each inner edge, in samples.

    Both are multiples of the model's `stride`, so all windows' frames lie on one grid.
    """

    size: int
    margin: int
    stride: int

    @classmethod
    def of(cls, seconds: float, overlap_seconds: float, config: Any) -> "Cutter":
        """Return the cutter for a model's config."""
        if not (1 <= seconds <= MAX_SECONDS and 0 <= overlap_seconds <= seconds / 2):
            raise InputError(
                f"WINDOW_SECONDS={seconds} must be from 1 to {MAX_SECONDS}, and OVERLAP_SECONDS="
                f"{overlap_seconds} at most half of it."
            )
        stride = int(np.prod(config.conv_stride))
        size = round(seconds * audio.SAMPLE_RATE / stride)
        # A frame spans more than a stride, so a window's last one is always in the next.
        margin = max(round(overlap_seconds * audio.SAMPLE_RATE / stride / 2), 1)
        return cls(size * stride, margin * stride, stride)

    def cut(self, blocks: Iterable[np.ndarray]) -> Iterator[Window]:
        """Yield the windows of a stream of samples. A clip that fits in one is left whole."""
        held, first = np.zeros(0, np.float32), 0
        for block in blocks:
            held = np.concatenate([held, block])
            while len(held) > self.size:
                yield Window(held[: self.size], first, (self.size - self.margin) // self.stride)
                held, first = held[self.size - 2 * self.margin :], self.margin // self.stride
        yield Window(held, first, None)


def length_or_reason(path: audio.Recording | None) -> int | str:
    """Return the samples that a file's header states, or why it cannot be read."""
    try:
        return "missing file" if path is None else audio.stated_samples(path)
    except audio.UnusableClipError as error:
        return str(error)


def of_file(cutter: Any, path: Any) -> Iterator[Window | str]:
    """Yield a file's windows, and last of all the reason if it turns out to be unusable."""
    try:
        yield from cutter.cut(audio.blocks(path))
    except audio.UnusableClipError as error:
        yield str(error)


def of_whole_file(cutter: Any, path: Any) -> list[Window | str]:
    """Return all that `of_file` yields, as a worker must."""
    return list(of_file(cutter, path))
