"""Run a speech model over audio files of any length, and keep its logits on disk."""

import shutil
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from typing import IO, Any, NamedTuple

import numpy as np

from common import batching, compiled, kernel
from common.data import parallel
from common.errors import InputError
from common.models import programs
from common.speech import audio, batches, input_files
from common.speech.model import wav2vec2
from common.speech.tables import rejected_rows
from common.speech.windows import Cutter, Window

__all__ = ["average", "run"]

TOO_SHORT = "too short for one frame"


class Logits(NamedTuple):
    """Each clip's `(frames, tokens)`, mapped from a temporary file, and why some have none."""

    clips: list[np.ndarray]
    reasons: dict[int, str]
    frame_seconds: float


class Windowed:
    """Score one recording of any length at a time, in windows that all have one shape.

    Args:
        forward: The compiled model.
        rows: Windows at a time, across all devices.
    """

    def __init__(self, forward: programs.Function, config: Any, rows: int, normalise: bool) -> None:
        self.cutter = Cutter.of(30, 6, config)
        self._forward, self._config, self._rows, self._normalise = forward, config, rows, normalise

    def inputs(self, waveforms: Sequence[np.ndarray]) -> dict[str, np.ndarray]:
        """Return the model's inputs for some windows."""
        return batches.as_inputs(waveforms, (self._rows, self.cutter.size), self._normalise)

    def logits(self, blocks: Iterable[np.ndarray]) -> np.ndarray:
        """Return the `(frames, tokens)` of a stream of samples, mapped from a temporary file."""

        def start(batch: list[Window]) -> programs.Pending:
            return self._forward.start(self.inputs([window.samples for window in batch]))

        total, planned = 0, parallel.chunked(self.cutter.cut(blocks), self._rows)
        with tempfile.TemporaryFile() as file:
            for batch, scored in programs.in_flight(start, planned):
                for window, logits in zip(batch, scored, strict=False):
                    stop = window.stop or wav2vec2.num_frames(self._config, len(window.samples))
                    kept = logits[window.first : max(stop, 0)]
                    file.write(kept.astype(np.float32).tobytes())
                    total += len(kept)
            return _mapped(file, (total, self._config.vocab_size))


def run(
    model: wav2vec2.Wav2Vec2ForCTC,
    files: Sequence[audio.Recording | audio.Segment | None],
    cutter: Cutter,
    batch_size: int,
    *,
    num_buckets: int,
    normalise: bool,
    workers: int = 0,
    max_rejected: float = rejected_rows.NO_LIMIT,
) -> Logits:
    """Score every file, shortest first, so that a batch holds clips of about one length.

    Args:
        max_rejected: The share of the files that may be unreadable.
    """
    kernel.check()
    with input_files.measured(files, workers, max_rejected) as measured:
        logits = _score(model, measured, cutter, batch_size, num_buckets, normalise)
    input_files.check_losses(logits.reasons, files, max_rejected)
    return logits


def _score(
    model: wav2vec2.Wav2Vec2ForCTC,
    measured: input_files.Measured,
    cutter: Cutter,
    batch_size: int,
    num_buckets: int,
    normalise: bool,
) -> Logits:
    config, forward = model.config, compiled.function(model, model)
    reasons, lengths = measured.reasons, measured.lengths
    num_files = len(reasons) + len(lengths)
    _check_room(sum(lengths.values()) // cutter.stride * config.vocab_size * 4)
    shortest = wav2vec2.min_samples(config)
    windowed = np.clip([*lengths.values()] or [0], shortest, cutter.size)
    frames = max(len(windowed) * int(windowed.max()), sum(lengths.values())) // cutter.stride
    count = batching.scoring_budget(num_buckets, frames)
    # The last is compiled only if it is used. A header can understate a length.
    buckets = [*batching.choose_buckets(windowed, count, 5 * cutter.stride), cutter.size]

    spans: dict[int, tuple[int, int]] = {}
    total = 0

    def placed() -> Iterator[Window]:
        nonlocal total
        for row, window in measured.windows(cutter):
            if len(window.samples) < shortest:
                reasons[row] = TOO_SHORT
                continue
            stop = window.stop or wav2vec2.num_frames(config, len(window.samples))
            start, total = total, total + stop - window.first
            spans[row] = spans.get(row, (start,))[0], total
            yield window._replace(stop=stop)

    def start(batch: list[Window]) -> programs.Pending:
        waveforms = [window.samples for window in batch]
        length = next(size for size in buckets if size >= max(map(len, waveforms)))
        return forward.start(batches.as_inputs(waveforms, (batch_size, length), normalise))

    with tempfile.TemporaryFile() as file:
        for batch, found in programs.in_flight(start, parallel.chunked(placed(), batch_size)):
            for window, logits in zip(batch, found, strict=False):
                file.write(logits[window.first : window.stop].astype(np.float32).tobytes())
        stored = _mapped(file, (total, config.vocab_size))
    clips = [
        stored[slice(*spans[row])] if row not in reasons else stored[:0] for row in range(num_files)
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


def _check_room(size: int) -> None:
    if size > (free := shutil.disk_usage(folder := tempfile.gettempdir()).free):
        raise InputError(
            f"The logits will take {size / 1e9:.0f} GB, and {folder} has {free / 1e9:.0f} GB free. "
            "Give a part of the clips as TABLE, or set TMPDIR to a larger disk."
        )
