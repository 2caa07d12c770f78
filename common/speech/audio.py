"""Turn any clip into 16 kHz mono, and to and from the bytes that records hold."""

import contextlib
import io
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import soundfile

__all__ = ["SAMPLE_RATE", "opening"]

SAMPLE_RATE = 16_000
SUFFIXES = (".mp3", ".wav", ".flac", ".ogg", ".opus")
MAX_SECONDS = 3600
MAX_VALUES = 2**29  # Samples of all channels: an hour of stereo at 48 kHz has two thirds of it.
CRASHED = "undecodable audio: it crashed the decoder"
_BLOCK_VALUES = 2**20
_FULL_SCALE = 32768


class UnusableClipError(Exception):
    """A clip that cannot be used. The message is the reason, and starts with its kind."""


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
    import librosa

    samples, rate = _read(path)
    if not np.isfinite(samples).all():
        raise UnusableClipError("non-finite samples")
    # Trim first, because resampling smears sound into the zeros around it.
    mono = _trim(librosa.to_mono(samples.T))
    if not len(mono) or mono.min() == mono.max():
        raise UnusableClipError("silent clip")
    # Scale a clip that is too loud for 16 bits: cutting its peaks would distort it.
    mono = librosa.resample(mono / max(1, np.abs(mono).max()), orig_sr=rate, target_sr=SAMPLE_RATE)
    scaled = np.round(mono * (_FULL_SCALE / max(1, np.abs(mono).max())))
    pcm = _trim(np.clip(scaled, -_FULL_SCALE, _FULL_SCALE - 1).astype(np.int16))
    if not len(pcm):
        raise UnusableClipError("silent clip")
    return pcm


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
    return (samples - samples.mean()) / np.sqrt(samples.var() + 1e-7) if len(samples) else samples


def blocks(path: Path) -> Iterator[np.ndarray]:
    """Yield a recording of any length as 16 kHz mono float32, a little at a time, untrimmed."""
    import soxr

    low, high = np.inf, -np.inf
    with _opened(path) as file:
        resampler = soxr.ResampleStream(file.samplerate, SAMPLE_RATE, 1)
        size = max(min(_BLOCK_VALUES // file.channels, 60 * file.samplerate), 1)
        while True:
            with _no_decoder_chatter():
                mono = file.read(size, dtype="float32", always_2d=True).mean(axis=1)
            if not np.isfinite(mono).all():
                raise UnusableClipError("non-finite samples")
            low, high = mono.min(initial=low), mono.max(initial=high)
            is_last = not len(mono)
            yield (
                mono if file.samplerate == SAMPLE_RATE else resampler.resample_chunk(mono, is_last)
            )
            if is_last:
                break
    if low >= high:
        raise UnusableClipError("silent clip" if low == high else "empty audio")


def opening(path: Path, seconds: float) -> np.ndarray:
    """Return the start of a recording of any length."""
    samples = np.zeros(0, np.float32)
    for block in blocks(path):
        if len(samples := np.concatenate([samples, block])) >= seconds * SAMPLE_RATE:
            break
    return samples[: round(seconds * SAMPLE_RATE)]


def stated_samples(path: Path) -> int:
    """Return the length at 16 kHz that a file's header gives. For MP3 it may be a guess."""
    with _opened(path) as file:
        return -(-file.frames * SAMPLE_RATE // file.samplerate)


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[soundfile.SoundFile]:
    try:
        if not path.stat().st_size:
            raise UnusableClipError("empty file")
        with _no_decoder_chatter():
            file = soundfile.SoundFile(path)
        with file:
            yield file
    except (soundfile.SoundFileError, OSError, ValueError) as error:
        raise UnusableClipError("undecodable audio") from error


def _read(path: Path) -> tuple[np.ndarray, int]:
    with _opened(path) as file, _no_decoder_chatter():
        if file.frames > MAX_SECONDS * file.samplerate:
            raise UnusableClipError(f"too long: over {MAX_SECONDS} s")
        if file.frames * file.channels > MAX_VALUES:
            raise UnusableClipError(f"too long: over {MAX_VALUES:,} samples in all channels")
        samples, rate = file.read(dtype="float32", always_2d=True), file.samplerate
    if not len(samples):
        raise UnusableClipError("empty audio")
    return samples, rate


def _trim(samples: np.ndarray) -> np.ndarray:
    sounding = np.flatnonzero(samples)
    return samples[sounding[0] : sounding[-1] + 1] if len(sounding) else samples[:0]


@contextlib.contextmanager
def _no_decoder_chatter() -> Iterator[None]:
    """Mute the MP3 decoder, which prints notes to the process's stderr that name no file."""
    saved, null = os.dup(2), os.open(os.devnull, os.O_WRONLY)
    os.dup2(null, 2)
    try:
        yield
    finally:
        os.dup2(saved, 2)
        os.close(saved)
        os.close(null)
