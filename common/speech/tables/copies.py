"""Tell which clips are the same audio, whatever they are called."""

import hashlib
import io
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import soundfile

from common import progress
from common.data import parallel, records
from common.speech import audio

CHECKSUM = "audio_checksum"  # A column of an index. It is 0 where a shard's index does not have it.
_FLAC = b"fLaC"
_FLAC_MD5 = slice(26, 42)  # A FLAC file's header holds the MD5 of its samples.
_RECORD_HEAD = 128  # Bytes. Features are stored by name, so `audio` comes first.
_BLOCK = 4096


def checksum(encoded: bytes, *, is_trimmed: bool = True) -> int:
    """Return a checksum of a record's samples, which is the same for its FLAC and its WAV."""
    if is_trimmed and (stated := _flac_checksum(encoded)):
        return stated
    pcm = soundfile.read(io.BytesIO(encoded), dtype="int16")[0]
    samples = audio.trim(pcm).astype("<i2", copy=False).tobytes()  # Public records keep the zeros.
    return _as_number(hashlib.md5(samples, usedforsecurity=False).digest())


def checksums(clips: pd.DataFrame, wanted: pd.Series) -> np.ndarray:
    """Return the checksums of an index's clips. Of those that it lacks, the `wanted` are read."""
    known = clips[CHECKSUM].to_numpy(np.int64, copy=True)
    if len(rows := np.flatnonzero((known == 0) & wanted.to_numpy(bool))):
        places = clips[records.PLACE].iloc[rows].itertuples(index=False)
        read = parallel.in_threads(_read_checksum, places)
        known[rows] = list(progress.track(read, "Looking for copies", "clips", len(rows)))
    return known


def same_files(clips: Iterable[tuple[str, Sequence[Path]]]) -> list[list[int]]:
    """Return the positions of each set of files with the same bytes, given names and folders.

    A file is opened only if another has its size, and read whole only if their middles agree too.
    """
    files = list(parallel.in_threads(lambda clip: audio.find(*clip), clips))

    def split(groups: list[list[int]], key: Callable[[Any], Hashable]) -> list[list[int]]:
        places = [(number, place) for number, group in enumerate(groups) for place in group]
        keys = parallel.in_threads(key, (files[place] for _, place in places))
        alike = defaultdict(list)
        for (number, place), value in zip(places, keys, strict=True):
            alike[number, value].append(place)
        return [group for (_, value), group in alike.items() if value and len(group) > 1]

    groups = [[place for place, file in enumerate(files) if file]]
    for key in (lambda file: file.stat().st_size, _middle, _whole):
        groups = split(groups, key)
    return groups


def _middle(path: Path) -> int | None:
    try:
        with path.open("rb") as file:
            file.seek(path.stat().st_size // 2)
            return hash(file.read(_BLOCK))
    except OSError:  # The writer rejects it, with the reason.
        return None


def _whole(path: Path) -> bytes:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()


def _read_checksum(place: Any) -> int:
    with Path(place.shard).open("rb") as file:
        file.seek(place.offset)
        head = file.read(_RECORD_HEAD)
    stated = _flac_checksum(head[max(head.find(_FLAC), 0) :])
    return stated or checksum(records.fetch(*place)["audio"])


def _flac_checksum(start: bytes) -> int:
    """Return the checksum that a FLAC file states, or 0."""
    is_flac = start.startswith(_FLAC) and len(start) >= _FLAC_MD5.stop
    return _as_number(start[_FLAC_MD5]) if is_flac else 0


def _as_number(md5: bytes) -> int:
    return int.from_bytes(md5[:8]) >> 1
