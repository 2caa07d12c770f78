"""Turn any clip into 16 kHz mono, and to and from the bytes that records hold."""

import contextlib
import io
import itertools
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import soundfile
import soxr

from common.data import records
from common.files import audio_files
from common.files.audio_files import UnusableClipError

__all__ = ["SAMPLE_RATE", "Segment", "duration", "opening"]

SAMPLE_RATE = 16_000
# These find clips and make their ids. What a file holds is told from its content.
SUFFIXES = (
    *(".mp3", ".wav", ".flac", ".ogg", ".opus", ".m4a", ".webm", ".aac", ".mp4", ".oga", ".weba"),
    *(".3gp", ".amr", ".aif", ".aiff", ".au", ".caf", ".mka", ".mov", ".sph", ".wma"),
    *(".mkv", ".m4v"),
)
MAX_SECONDS = 3600
MAX_LONG_SECONDS = 6 * 3600  # For validation. One record must stay well under 2 GiB.
MAX_VALUES = 2**29  # Samples of all channels: an hour of stereo at 48 kHz has two thirds of it.
TOO_LONG = "too long"
CRASHED = "undecodable audio: it crashed the decoder"
_FULL_SCALE = 32768


class StoredClip(NamedTuple):
    """A clip that is in a record, and not a file. `place` is what `records.fetch` takes."""

    place: tuple[str, int, int, int]
    num_samples: int


class Segment(NamedTuple):
    """A part of a recording, in seconds."""

    path: Path
    start: float
    end: float

    @property
    def bounds(self) -> tuple[int, int]:
        """Its first sample at 16 kHz, and the one after its last."""
        return round(self.start * SAMPLE_RATE), round(self.end * SAMPLE_RATE)


Recording = Path | StoredClip


def clip_id(name: str) -> str:
    """Return a clip's file name without its extension.

    Example:
        >>> clip_id("clips/a.1.MP3"), clip_id("a.1")
        ('a.1', 'a.1')
    """
    return without_suffix(name).replace("\\", "/").rpartition("/")[2]


def without_suffix(name: str) -> str:
    """Return `name` without its audio extension, if it has one."""
    stem, dot, suffix = name.rpartition(".")
    return stem if f"{dot}{suffix.lower()}" in SUFFIXES else name


def has_suffix(name: str) -> bool:
    """Return whether `name` ends as an audio file's does."""
    return name.lower().endswith(SUFFIXES)


def find(name: str, folders: Sequence[Path]) -> Path | None:
    """Return the clip that a table calls `name`, even if it has since been converted."""
    name = name.replace("\\", "/")
    stem = without_suffix(name)
    names = [name, *(stem + suffix for suffix in SUFFIXES), *(stem + s.upper() for s in SUFFIXES)]
    for candidate in names:
        for folder in folders:
            with contextlib.suppress(OSError, ValueError):  # A name no file could have.
                if (folder / candidate).is_file():
                    return folder / candidate
    return None


def load(path: Path) -> np.ndarray:
    """Return a clip as 16 kHz mono int16, without leading or trailing zeros."""
    # Trim first, because resampling smears sound into the zeros around it.
    parts = [(own, rate) for samples, rate in _read(path) if len(own := trim(samples))]
    if all(samples.min() == samples.max() for samples, _ in parts):
        raise UnusableClipError("silent clip")
    # Scale a clip that is too loud for 16 bits: cutting its peaks would distort it.
    peak = max(1, *(np.abs(samples).max() for samples, _ in parts))
    mono = np.concatenate([_resampled(samples / peak, rate) for samples, rate in parts])
    pcm = trim(as_pcm(mono))
    if not len(pcm):
        raise UnusableClipError("silent clip")
    return pcm


def load_long(path: Path) -> np.ndarray:
    """Return a recording that is too long for `load`. It is resampled as it is decoded."""
    parts, total = [], 0
    for block in blocks(path):
        parts.append(as_pcm(block))
        if (total := total + len(block)) > MAX_LONG_SECONDS * SAMPLE_RATE:
            raise UnusableClipError(f"{TOO_LONG}: over {MAX_LONG_SECONDS} s")
    return trim(np.concatenate(parts))


def as_pcm(samples: np.ndarray) -> np.ndarray:
    """Return float samples as int16, scaled down if they are too loud for that."""
    scaled = np.round(samples * (_FULL_SCALE / max(1, np.abs(samples).max(initial=0))))
    return np.clip(scaled, -_FULL_SCALE, _FULL_SCALE - 1).astype(np.int16)


def trim(samples: np.ndarray) -> np.ndarray:
    """Return `samples` without the zeros at their ends."""
    sounding = np.flatnonzero(samples)
    return samples[sounding[0] : sounding[-1] + 1] if len(sounding) else samples[:0]


def duration(num_samples: float) -> str:
    """Return a length of audio in hours, and if it is short, in a smaller unit too.

    Example:
        >>> duration(16_000 * 9000), duration(16_000 * 90), duration(16_000 * 9)
        ('2.5 hours', '0.025 hours (1.5 minutes)', '0.0025 hours (9.0 s)')
    """
    seconds = num_samples / SAMPLE_RATE
    if seconds >= 3600:
        return f"{seconds / 3600:,.1f} hours"
    smaller = f"{seconds / 60:.1f} minutes" if seconds >= 60 else f"{seconds:.1f} s"
    return f"{np.format_float_positional(seconds / 3600, 2, False, False, '-')} hours ({smaller})"


def encode(pcm: np.ndarray, audio_format: str) -> bytes:
    """Return int16 samples as a `flac` or `wav` file."""
    file = io.BytesIO()
    soundfile.write(file, pcm, SAMPLE_RATE, format=audio_format, subtype="PCM_16")
    return file.getvalue()


def decode(encoded: bytes) -> np.ndarray:
    """Return a record's audio as float32 in [-1, 1)."""
    return soundfile.read(io.BytesIO(encoded), dtype="float32")[0]


def standardise(samples: np.ndarray) -> np.ndarray:
    """Give one clip zero mean and unit variance, as wav2vec2's feature extractor does."""
    if not len(samples):
        return samples
    centred = samples - samples.mean()
    centred /= np.sqrt(np.square(centred).mean() + 1e-7)  # `var` would centre them again.
    return centred


def blocks(path: Recording) -> Iterator[np.ndarray]:
    """Yield a recording of any length as 16 kHz mono float32, a little at a time, untrimmed."""
    if isinstance(path, StoredClip):
        yield decode(records.fetch(*path.place)["audio"])
        return
    low, high = np.inf, -np.inf
    for rate, alike in itertools.groupby(audio_files.blocks(path), lambda block: block.rate):
        resampler = soxr.ResampleStream(rate, SAMPLE_RATE, 1)
        for block in alike:
            low, high = block.samples.min(initial=low), block.samples.max(initial=high)
            # A minute at a time, since a low rate multiplies the samples.
            for part in np.split(block.samples, range(60 * rate, len(block.samples), 60 * rate)):
                yield part if rate == SAMPLE_RATE else resampler.resample_chunk(part)
        if rate != SAMPLE_RATE:
            yield resampler.resample_chunk(np.zeros(0, np.float32), last=True)
    if low >= high:
        raise UnusableClipError("silent clip" if low == high else "empty audio")


def opening(path: Recording | Segment, seconds: float) -> np.ndarray:
    """Return the start of a recording of any length."""
    samples, skipped, wanted = np.zeros(0, np.float32), 0, round(seconds * SAMPLE_RATE)
    if isinstance(path, Segment):
        skipped, stop = path.bounds
        path, wanted = path.path, min(wanted, stop - skipped)
    for block in blocks(path):
        samples, skipped = np.concatenate([samples, block[skipped:]]), max(skipped - len(block), 0)
        if len(samples) >= wanted:
            break
    return samples[:wanted]


def stated_samples(path: Recording) -> int:
    """Return the length at 16 kHz that a file's header gives or guesses, or else its true one."""
    if isinstance(path, StoredClip):
        return path.num_samples
    seconds = audio_files.stated_seconds(path)
    return sum(map(len, blocks(path))) if seconds is None else math.ceil(seconds * SAMPLE_RATE)


def _read(path: Path) -> list[tuple[np.ndarray, int]]:
    """Return the samples and the rate of each stretch of a clip that has one rate."""
    held, seconds, values = [], 0.0, 0
    for block in audio_files.blocks(path):
        held.append(block)
        if (seconds := seconds + len(block.samples) / block.rate) > MAX_SECONDS:
            raise UnusableClipError(f"{TOO_LONG}: over {MAX_SECONDS} s")
        if (values := values + len(block.samples) * block.channels) > MAX_VALUES:
            raise UnusableClipError(f"{TOO_LONG}: over {MAX_VALUES:,} samples in all channels")
    if not held:
        raise UnusableClipError("empty audio")
    stretches = itertools.groupby(held, lambda block: block.rate)
    return [(np.concatenate([block.samples for block in own]), rate) for rate, own in stretches]


def _resampled(samples: np.ndarray, rate: int) -> np.ndarray:
    return samples if rate == SAMPLE_RATE else soxr.resample(samples, rate, SAMPLE_RATE)
