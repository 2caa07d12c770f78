"""Vary a training clip's speed, loudness, room and noise, differently at each step."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy.signal
import soxr

from common import parameters
from common.errors import InputError
from common.speech import audio, noises
from common.speech.noises import Noises

__all__ = ["Augmentation"]

_MAX_REVERB_SECONDS = 3
_DIRECT_DB = 0, 15  # How much louder a voice is than its echoes.
_BACKGROUND_CHANCE, _BACKGROUND_DB = 0.5, (5, 20)  # How much louder it is than the background.


@dataclass(frozen=True)
class Augmentation:
    """How far each change may go. Every clip draws its own amounts, and 0 turns one off.

    Attributes:
        speed: 0.1 plays a clip at 0.9 to 1.1 times its speed and pitch.
        gain_db: Loudness drifts between two levels, each within this many decibels. A
            constant gain would do nothing, since the model's input is normalised.
        noise: The most noise to add, as a share of the clip's own amplitude. 0.1 is 20 dB down.
        reverb: The longest that a room's echoes take to fall by 60 dB, in seconds.
        background: Noise or music, which half of the clips get, 5 to 20 dB below the speech.
    """

    speed: float = 0.0
    gain_db: float = 0.0
    noise: float = 0.0
    reverb: float = 0.0
    background: Noises | None = None

    def __post_init__(self) -> None:
        parameters.fraction(AUGMENT_SPEED=self.speed)
        parameters.at_least(0, AUGMENT_GAIN_DB=self.gain_db, AUGMENT_NOISE=self.noise)
        if not 0 <= self.reverb <= _MAX_REVERB_SECONDS:
            raise InputError(
                f"AUGMENT_REVERB={self.reverb} must be from 0 to {_MAX_REVERB_SECONDS}. It is the "
                "seconds that an echo lasts: 0.5 is a living room."
            )

    @classmethod
    def from_parameters(cls, settings: Mapping[str, Any]) -> "Augmentation":
        """Return the one that a notebook's `AUGMENT_` parameters and `NOISE_DATA` describe."""
        amounts = (settings[f"AUGMENT_{name}"] for name in ("SPEED", "GAIN_DB", "NOISE", "REVERB"))
        speed, gain_db, noise, reverb = amounts
        background = noises.read(settings["NOISE_DATA"], settings["MAX_REJECTED"])
        return cls(speed, gain_db, noise, reverb, background)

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
        if self.reverb:
            heard = scipy.signal.oaconvolve(samples, _room(self.reverb, generator))[: len(samples)]
            samples = _as_loud(heard, samples.std())
        if self.background and generator.random() < _BACKGROUND_CHANCE:
            level = samples.std() * 10 ** (-generator.uniform(*_BACKGROUND_DB) / 20)
            samples = samples + _as_loud(self.background.draw(len(samples), generator), level)
        return samples


def _room(longest_seconds: float, generator: np.random.Generator) -> np.ndarray:
    """Return what a room makes of a click: the click itself, then noise that dies away."""
    length = round(generator.uniform(0.2, 1) * longest_seconds * audio.SAMPLE_RATE) + 1
    echoes = generator.standard_normal(length, np.float32) * np.geomspace(1, 1e-3, length)
    echoes *= 10 ** (-generator.uniform(*_DIRECT_DB) / 20) / np.linalg.norm(echoes)
    return np.append(1, echoes).astype(np.float32)


def _as_loud(samples: np.ndarray, deviation: float) -> np.ndarray:
    spread = samples.std()
    return samples * np.float32(deviation / spread if spread else 0)


def _noise(length: int, generator: np.random.Generator) -> np.ndarray:
    """Return noise of unit variance, anywhere from a hiss to a rumble."""
    size = 1 << length.bit_length()  # An FFT of an arbitrary length can be slow.
    hertz = np.maximum(np.fft.rfftfreq(size, 1 / audio.SAMPLE_RATE), 50).astype(np.float32)
    white = generator.standard_normal(2 * len(hertz), np.float32).view(np.complex64)
    noise = np.fft.irfft(white * hertz ** np.float32(-generator.uniform(0, 1)))[:length]
    return (noise / max(noise.std(), 1e-12)).astype(np.float32)
