"""Run a speech model over audio files of any length, and keep its logits on disk."""

import functools
import itertools
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from typing import IO, NamedTuple

import numpy as np

from common import batching, compiled, kernel, progress
from common.data import parallel
from common.errors import InputError
from common.speech import audio, batches, windows
from common.speech.model import wav2vec2
from common.speech.windows import Cutter, Window

__all__ = ["average", "run"]

TOO_SHORT = "too short for one frame"


class Logits(NamedTuple):
    """Each clip's `(frames, tokens)`, mapped from a temporary file, and why some have none."""

    clips: list[np.ndarray]
    reasons: dict[int, str]
    frame_seconds: float


def run(
    model: wav2vec2.Wav2Vec2ForCTC,
    files: Sequence[audio.Recording | None],
    cutter: Cutter,
    batch_size: int,
    *,
    num_buckets: int,
    normalise: bool,
    workers: int = 0,
) -> Logits:
    """Score every file, shortest first, so that a batch holds clips of about one length."""
    kernel.check()
    config, forward = model.config, compiled.function(model, model)
    measured = parallel.ordered_map(
        windows.length_or_reason, files, workers=workers, chunk_size=512, if_fatal=audio.CRASHED
    )
    stated = list(progress.track(measured, "Measuring", "files", len(files)))
    reasons = {row: length for row, length in enumerate(stated) if isinstance(length, str)}
    lengths = {row: length for row, length in enumerate(stated) if isinstance(length, int)}
    _check_room(sum(lengths.values()) // cutter.stride * config.vocab_size * 4)
    shortest = wav2vec2.min_samples(config)
    windowed = np.clip([*lengths.values()] or [0], shortest, cutter.size)
    frames = max(len(windowed) * int(windowed.max()), sum(lengths.values())) // cutter.stride
    count = batching.scoring_count(num_buckets, frames)
    # The last is compiled only if it is used. A header can understate a length.
    buckets = [*batching.choose_buckets(windowed, count, 5 * cutter.stride), cutter.size]

    spans: dict[int, tuple[int, int]] = {}
    total = 0

    def placed() -> Iterator[Window]:
        nonlocal total
        for row, window in _windows(files, lengths, cutter, workers):
            if isinstance(window, str) or len(window.samples) < shortest:
                reasons[row] = window if isinstance(window, str) else TOO_SHORT
                continue
            stop = window.stop or wav2vec2.num_frames(config, len(window.samples))
            start, total = total, total + stop - window.first
            spans[row] = spans.get(row, (start,))[0], total
            yield window._replace(stop=stop)

    with tempfile.TemporaryFile() as file:
        for batch in parallel.chunked(placed(), batch_size):
            waveforms = [window.samples for window in batch]
            length = next(size for size in buckets if size >= max(map(len, waveforms)))
            found = forward(batches.as_inputs(waveforms, (batch_size, length), normalise))
            for window, logits in zip(batch, found, strict=False):
                file.write(logits[window.first : window.stop].astype(np.float32).tobytes())
        stored = _mapped(file, (total, config.vocab_size))
    clips = [
        stored[slice(*spans[row])] if row not in reasons else stored[:0]
        for row in range(len(files))
    ]
    return Logits(clips, dict(sorted(reasons.items())), cutter.stride / audio.SAMPLE_RATE)


def average(each: Sequence[Logits]) -> Logits:
    """Return the mean of several models' logits for the same files, frame by frame.

    After a softmax, that is the normalised geometric mean of their probabilities.
    """
    first = each[0]
    if len(each) == 1:
        return first
    _check_room(sum(clip.nbytes for clip in first.clips))
    ends = np.cumsum(list(map(len, first.clips)))
    with tempfile.TemporaryFile() as file:
        for alike in zip(*(own.clips for own in each), strict=True):
            file.write(np.mean(alike, axis=0, dtype=np.float32).tobytes())
        stored = _mapped(file, (int(ends[-1]), first.clips[0].shape[1]))
    return first._replace(clips=np.split(stored, ends[:-1]))


def _mapped(file: IO[bytes], shape: tuple[int, int]) -> np.ndarray:
    file.flush()
    return np.memmap(file, np.float32, "r", shape=shape) if shape[0] else np.zeros(shape)


def _windows(
    files: Sequence[audio.Recording | None], lengths: dict[int, int], cutter: Cutter, workers: int
) -> Iterator[tuple[int, Window | str]]:
    """Yield each file's windows, and then any reason why it is unusable after all."""
    order = sorted(lengths, key=lengths.__getitem__)
    short = [row for row in order if lengths[row] <= cutter.size]
    decoded = parallel.ordered_map(
        functools.partial(windows.of_whole_file, cutter),
        (files[row] for row in short),
        workers=workers,
        chunk_size=64,
        if_fatal=[audio.CRASHED],
    )
    # Long files are streamed here, a window at a time.
    streamed = (windows.of_file(cutter, files[row]) for row in order[len(short) :])
    rows = progress.track(order, "Transcribing", "files")
    for row, own in zip(rows, itertools.chain(decoded, streamed), strict=True):
        yield from ((row, window) for window in own)


def _check_room(size: int) -> None:
    if size > (free := shutil.disk_usage(folder := tempfile.gettempdir()).free):
        raise InputError(
            f"The logits will take {size / 1e9:.0f} GB, and {folder} has {free / 1e9:.0f} GB free. "
            "Give a part of the clips as TABLE, or set TMPDIR to a larger disk."
        )
