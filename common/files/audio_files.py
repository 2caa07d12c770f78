"""Decode a user's audio with PyAV, going by its content and never by its name or stated length."""

import contextlib
import itertools
import os
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

# FFmpeg's names. Playlists are left out, because they would make it open other files.
_FORMATS = (
    "aac,ac3,aiff,amr,ape,asf,au,caf,flac,ircam,matroska,mov,mp3,nistsphere,ogg,voc,w64,wav,wv"
)
_OPTIONS = {"format_whitelist": _FORMATS, "protocol_whitelist": "none"}
_STATES_ITS_LENGTH = ("flac", "mov")
_TAGS = (b"ID3", b"TAG", b"APETAGEX")  # What lies at the seam of joined MP3 files.
_MOST_LOST = 0.02
_BLOCK_VALUES = 2**20
_OPPOSED = -0.5  # A correlation below which two channels would mostly cancel.


class UnusableClipError(Exception):
    """A clip that cannot be used. The message is the reason, and starts with its kind."""


class Block(NamedTuple):
    """Mono float32 samples, their rate, and how many channels they were mixed from."""

    samples: np.ndarray
    rate: int
    channels: int


def blocks(path: Path) -> Iterator[Block]:
    """Yield a file's first audio stream, a little at a time. Joined files may change their rate."""
    import av

    with _opened(path) as file:
        frames = itertools.chain.from_iterable(_frames(file, start) for start in _starts(file))
        forms = itertools.groupby(frames, lambda f: (f.sample_rate, f.layout.name, f.format.name))
        for (rate, _, _), alike in forms:
            as_floats, held, size = av.AudioResampler(format="flt"), [], 0
            for frame in itertools.chain.from_iterable(map(as_floats.resample, alike)):
                held.append(frame.to_ndarray().reshape(frame.samples, -1))
                if (size := size + held[-1].size) >= _BLOCK_VALUES:
                    yield _mixed(np.concatenate(held), rate)
                    held, size = [], 0
            if held:
                yield _mixed(np.concatenate(held), rate)


def stated_seconds(path: Path) -> float | None:
    """Return the length that a file's header gives, if it does. For MP3 it may be a guess."""
    with _opened(path) as file, _container(file, 0) as container:
        # A bare AAC stream has no header, and FFmpeg's guess can be far out.
        is_stated = container.duration and container.format.name != "aac"
        return container.duration / 1e6 if is_stated else None


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[IO[bytes]]:
    import av

    try:
        if not path.stat().st_size:
            raise UnusableClipError("empty file")
        # A file that is opened by its descriptor has no name for FFmpeg to go by.
        with os.fdopen(os.open(path, os.O_RDONLY | getattr(os, "O_BINARY", 0)), "rb") as file:
            yield file
    except (av.FFmpegError, OSError, ValueError) as error:
        raise UnusableClipError("undecodable audio") from error


@contextlib.contextmanager
def _container(file: IO[bytes], start: int) -> Iterator[Any]:
    import av

    file.seek(0)
    options = _OPTIONS | {"skip_initial_bytes": str(start)}
    # Before version 19, a title in another code page is an error unless we say otherwise.
    lenient = {"metadata_errors": "ignore"} if int(av.__version__.partition(".")[0]) < 19 else {}
    with av.open(file, "r", container_options=options, **lenient) as container:
        if not container.streams.audio or container.streams.audio[0].codec_context is None:
            raise UnusableClipError("undecodable audio")
        yield container


def _starts(file: IO[bytes]) -> list[int]:
    """Return where each of the WAV files that were joined into this one starts. Or else [0]."""
    starts, place = [], 0
    while (header := file.read(12))[:4] + header[8:] == b"RIFFWAVE":
        starts.append(place)
        file.seek(place := place + 8 + int.from_bytes(header[4:8], "little"))
    return starts or [0]


def _frames(file: IO[bytes], start: int) -> Iterator[Any]:
    """Yield what decodes, and refuse a file of which much does not."""
    import av

    with _container(file, start) as container:
        stream = container.streams.audio[0]
        packets, bad, seconds = 0, 0, 0.0
        for packet in container.demux(stream):
            packets += 1
            try:
                frames = packet.decode()
            except av.InvalidDataError:
                bad += not bytes(packet).startswith(_TAGS)
                continue
            seconds += sum(frame.samples / frame.sample_rate for frame in frames)
            yield from frames
        if bad and not seconds:
            raise UnusableClipError("undecodable audio")
        if bad > 1 + _MOST_LOST * packets:
            raise UnusableClipError("damaged audio: parts of it do not decode")
        if stream.duration and container.format.name.startswith(_STATES_ITS_LENGTH):
            stated = float(stream.duration * stream.time_base)
            if stated - seconds > max(_MOST_LOST * stated, 0.2):
                raise UnusableClipError("damaged audio: it is cut short")


def _mixed(samples: np.ndarray, rate: int) -> Block:
    """Average `(samples, channels)`, first inverting any channel that would cancel the loudest."""
    if not np.isfinite(samples).all():
        raise UnusableClipError("non-finite samples")
    if (channels := samples.shape[1]) == 1:
        return Block(samples[:, 0], rate, 1)
    centred = samples - samples.mean(axis=0, dtype=np.float64)
    products = centred.T @ centred
    energies = products.diagonal()
    loudest = energies.argmax()
    signs = np.where(products[loudest] < _OPPOSED * np.sqrt(energies * energies[loudest]), -1, 1)
    # The first channel keeps its sign, so that neighbouring blocks agree.
    return Block((samples * (signs * signs[0]).astype(np.float32)).mean(axis=1), rate, channels)
