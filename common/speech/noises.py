"""Hold the user's own noise or music on disk, decoded once, to mix into training clips."""

import tempfile
import zlib
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from common import outputs, paths, progress
from common.errors import InputError
from common.files import rejections
from common.speech import audio

__all__ = ["read"]


@dataclass(init=False)
class Noises:
    """Recordings, end to end in `samples`. A run tells two sets apart by their `checksum`."""

    checksum: int

    def __init__(self, samples: np.ndarray, spans: list[tuple[int, int]], checksum: int) -> None:
        self._samples, self._spans, self.checksum = samples, spans, checksum

    def draw(self, length: int, generator: np.random.Generator) -> np.ndarray:
        """Return a stretch of any one recording, as float32. A short one repeats."""
        recording = self._samples[slice(*self._spans[generator.integers(len(self._spans))])]
        start = generator.integers(max(len(recording) - length, 0) + 1)
        return np.resize(recording[start : start + length], length).astype(np.float32)


def read(sources: paths.Sources, max_rejected: float = rejections.MAX_REJECTED) -> Noises | None:
    """Decode the audio files that `sources` name, if they name any.

    Args:
        max_rejected: The share of the files that may be silent or unreadable.
    """
    if not paths.as_list(sources):
        return None
    files = paths.find(sources, audio.SUFFIXES, "NOISE_DATA")
    spans, reasons, checksum, total = [], {}, 0, 0
    with outputs.writing(Path(tempfile.gettempdir())), tempfile.TemporaryFile() as store:
        for file in progress.track(files, "Decoding NOISE_DATA", "files"):
            start = total
            try:
                for pcm in map(audio.as_pcm, audio.blocks(file)):
                    store.write(data := pcm.tobytes())
                    checksum, total = zlib.crc32(data, checksum), total + len(pcm)
                if total == start:
                    raise audio.UnusableClipError("empty audio")
                spans.append((start, total))
            except audio.UnusableClipError as error:
                reasons[file] = str(error)
        first = "".join(f"The first is {file} ({reasons[file]})." for file in list(reasons)[:1])
        if not spans:
            raise InputError(f"No file can be mixed in. {first} Check NOISE_DATA.")
        rejections.check("NOISE_DATA", Counter(reasons.values()), len(files), max_rejected, first)
        store.flush()
        samples = np.memmap(store, np.int16, "r")
    left_out = f" Left out: {len(reasons):,}. {first}" if reasons else ""
    print(f"NOISE_DATA has {len(spans):,} recordings, {audio.duration(total)}.{left_out}")
    return Noises(samples, spans, checksum)
