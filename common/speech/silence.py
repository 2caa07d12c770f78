"""Tell sound from silence, and cut audio of any length in its pauses."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
import scipy.ndimage
import scipy.signal

from common.speech import audio

__all__ = ["Stretch", "is_silent"]

FRAME = audio.SAMPLE_RATE // 50
# In frames.
_SECOND, _SMOOTHING = 50, 5
_LONG_PAUSE, _MARGIN = 100, 20  # Of a long pause, each side keeps only a margin.
# In decibels.
_NOTHING, _LOUD = -100, -30  # Of full scale. Speech may hide in a steady noise above the second.
_ABOVE_NOISE, _RANGE = 5, 50
_VOICE_BAND = scipy.signal.butter(2, [200, 4000], "bandpass", fs=audio.SAMPLE_RATE, output="sos")


class Stretch(NamedTuple):
    """Some of a recording's samples, and how many came before them."""

    samples: np.ndarray
    start: int = 0
    is_pause: bool = False

    def split(self, at: int) -> tuple["Stretch", "Stretch"]:
        """Return the part before a sample, and the rest."""
        return Stretch(self.samples[:at], self.start), Stretch(self.samples[at:], self.start + at)

    def halves(self) -> tuple["Stretch", "Stretch"]:
        """Split it at the best pause in its middle half."""
        decibels = levels(self.samples)
        return self.split(FRAME * _best_cut(decibels, len(decibels) // 4, 3 * len(decibels) // 4))


class PauseCutter(NamedTuple):
    """Cuts audio into stretches of at most `size` samples, which do not overlap."""

    size: int

    def cut(self, blocks: Iterable[np.ndarray]) -> Iterator[Stretch]:
        """Yield all of a stream of samples. A clip that fits in one stretch is left whole."""
        held = Stretch(np.zeros(0, np.float32))
        for block in blocks:
            held = held._replace(samples=np.concatenate([held.samples, block]))
            while len(held.samples) > self.size:
                first, held = self._next(held)
                yield first
        if not held.start:
            yield held._replace(is_pause=is_silent(held.samples))
        while held.start and len(held.samples):
            first, held = self._next(held)
            yield first

    def _next(self, held: Stretch) -> tuple[Stretch, Stretch]:
        decibels, is_last = levels(held.samples[: self.size]), len(held.samples) <= self.size
        if (quiet := is_quiet(decibels)).all():
            # The margin belongs to any word that starts just after it.
            frames = len(decibels) - (0 if is_last else min(_MARGIN, len(decibels) // 2))
            pause, rest = held.split(frames * FRAME)
            return pause._replace(is_pause=True), rest
        for start, stop in _runs(quiet):
            if not start and stop >= _LONG_PAUSE - _MARGIN:
                pause, rest = held.split((stop - _MARGIN) * FRAME)
                return pause._replace(is_pause=True), rest
            if stop - start >= _LONG_PAUSE and not (is_last and stop == len(decibels)):
                return held.split((start + _MARGIN) * FRAME)
        at = (
            len(decibels) if is_last else _best_cut(decibels, len(decibels) // 2, len(decibels) - 1)
        )
        return held.split(at * FRAME)


def is_silent(samples: np.ndarray) -> bool:
    """Return whether a clip holds nothing, or nothing but a quiet and steady noise.

    Example:
        >>> hiss = np.random.default_rng(0).normal(0, 0.001, 32_000)
        >>> is_silent(hiss), is_silent(hiss * np.repeat([1, 9, 1, 1], 8000))
        (True, False)
    """
    return bool(is_quiet(levels(samples)).all())


def levels(samples: np.ndarray) -> np.ndarray:
    """Return the loudness of each 20 ms, at the pitches of a voice, in decibels of full scale."""
    padded = np.pad(samples, (0, -len(samples) % FRAME or FRAME * (not len(samples))))
    voiced = scipy.signal.sosfilt(_VOICE_BAND, padded - padded[0])
    power = np.square(voiced).reshape(-1, FRAME).mean(axis=1)
    smooth = scipy.ndimage.uniform_filter1d(power, _SMOOTHING)
    return 10 * np.log10(np.maximum(smooth, 10 ** (_NOTHING / 10)))


def is_quiet(decibels: np.ndarray) -> np.ndarray:
    """Return which `levels` lie near the recording's own noise, and far below its speech."""
    heard = np.sort(decibels[decibels > _NOTHING])
    if len(heard) < _SECOND:  # A short word may be as steady as a noise.
        return decibels <= _NOTHING
    speech = heard[-_SECOND]  # A slammed door does not last a second.
    noise = max(np.quantile(heard, 0.1), speech - _RANGE)
    return decibels < min(noise + max(_ABOVE_NOISE, (speech - noise) / 4), _LOUD)


def _best_cut(decibels: np.ndarray, first: int, last: int) -> int:
    """Return the middle of the longest pause between two frames, or else the quietest frame."""
    if pauses := _runs(is_quiet(decibels)[first:last]):
        return first + sum(max(pauses, key=lambda pause: (pause[1] - pause[0], pause))) // 2
    return first + int(decibels[first:last].argmin())


def _runs(flags: np.ndarray) -> list[list[int]]:
    """Return where each run of true values starts and stops."""
    return np.flatnonzero(np.diff(flags, prepend=False, append=False)).reshape(-1, 2).tolist()
