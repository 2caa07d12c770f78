"""Vary a training clip's speed, loudness and noise, differently at each step."""

from dataclasses import dataclass

import numpy as np
import soxr

from common import parameters
from common.speech import audio

__all__ = ["Augmentation"]


@dataclass(frozen=True)
class Augmentation:
    """How far each change may go. Every clip draws its own amounts, and 0 turns one off.

    Attributes:
        speed: 0.1 plays a clip at 0.9 to 1.1 times its speed and pitch.
        gain_db: Loudness drifts between two levels, each within this many decibels. A
            constant gain would do nothing, since the model's input is normalised.
        noise: The most noise to add, as a share of the clip's own amplitude. 0.1 is 20 dB down.
    """

    speed: float = 0.0
    gain_db: float = 0.0
    noise: float = 0.0

    def __post_init__(self) -> None:
        parameters.fraction(AUGMENT_SPEED=self.speed)
        parameters.at_least(0, AUGMENT_GAIN_DB=self.gain_db, AUGMENT_NOISE=self.noise)

    def __call__(
        self,
        samples: np.ndarray,
        generator: np.random.Generator,
        shortest: int = 1,
        longest: int | None = None,
    ) -> np.ndarray:
        """Return the changed clip, as float32.

        Args:
            shortest: The samples that its transcript needs.
            longest: The length of its bucket, so that no new shape is compiled.
        """
        if self.speed:
            wanted = round(len(samples) / generator.uniform(1 - self.speed, 1 + self.speed))
            length = min(max(wanted, shortest), longest or wanted + shortest)
            resampled = soxr.resample(samples, len(samples), length, "MQ")[:length]
            samples = np.pad(resampled, (0, length - len(resampled)))
        if self.gain_db:
            first, last = 10 ** (generator.uniform(-self.gain_db, self.gain_db, 2) / 20)
            samples = samples * np.linspace(first, last, len(samples), dtype=np.float32)
        if self.noise:
            noise = _noise(len(samples), generator)
            samples = samples + noise * np.float32(generator.uniform(0, self.noise) * samples.std())
        return samples


def _noise(length: int, generator: np.random.Generator) -> np.ndarray:
    """Return noise of unit variance, anywhere from a hiss to a rumble."""
    size = 1 << length.bit_length()  # An FFT of an arbitrary length can be slow.
    hertz = np.maximum(np.fft.rfftfreq(size, 1 / audio.SAMPLE_RATE), 50).astype(np.float32)
    white = generator.standard_normal(2 * len(hertz), np.float32).view(np.complex64)
    noise = np.fft.irfft(white * hertz ** np.float32(-generator.uniform(0, 1)))[:length]
    return (noise / max(noise.std(), 1e-12)).astype(np.float32)
