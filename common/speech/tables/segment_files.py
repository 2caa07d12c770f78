"""Cut segments into temporary files, decoding each recording once and a block at a time."""

import contextlib
import functools
import tempfile
from collections import Counter, defaultdict
from collections.abc import Generator, Iterable, Sequence
from pathlib import Path

import numpy as np

from common.data import parallel
from common.errors import InputError
from common.speech import audio
from common.speech.audio import Segment
from common.speech.tables import segment_times

Cut = tuple[Path, int] | str  # A segment's file and its samples, or why it has none.

PAST_THE_END = segment_times.BAD + "past the end of the recording"
_OVERSHOOT = audio.SAMPLE_RATE // 2  # The last subtitle often outlasts the sound.


class SegmentFiles(contextlib.AbstractContextManager["SegmentFiles"]):
    """The first segment that is asked for has all those of its recording cut with it.

    Args:
        segments: All that may be asked for.
    """

    def __init__(self, segments: Iterable[Segment], audio_format: str, workers: int) -> None:
        self._uses, self._format, self._workers = Counter(segments), audio_format, workers
        self._folder = tempfile.TemporaryDirectory()
        self._cuts: dict[Segment, Cut] = {}
        self._uncut: dict[Path, list[tuple[Segment, Path]]] = defaultdict(list)
        for number, segment in enumerate(sorted(self._uses)):
            file = Path(self._folder.name, f"{number}.{audio_format}")
            self._uncut[segment.path].append((segment, file))

    def __exit__(self, *_: object) -> None:
        self._folder.cleanup()

    def cut(self, segments: Sequence[Segment]) -> Generator[Cut, None, None]:
        """Yield the cut of each segment, in their order."""
        paths = dict.fromkeys(segment.path for segment in segments)
        jobs = [self._uncut[path] for path in paths if path in self._uncut]
        work = functools.partial(_cut_recording, audio_format=self._format)
        results = parallel.ordered_map(
            work, jobs, workers=self._workers, chunk_size=1, if_fatal=audio.CRASHED
        )
        with contextlib.closing(results):
            for segment in segments:
                if job := self._uncut.get(segment.path):
                    cuts = next(results)
                    for number, (other, _) in enumerate(job):
                        self._cuts[other] = cuts if isinstance(cuts, str) else cuts[number]
                    del self._uncut[segment.path]
                yield self._cuts[segment]

    def discard(self, segment: Segment) -> None:
        """Count one use of a segment, and after the last delete its file."""
        self._uses[segment] -= 1
        if not self._uses[segment] and not isinstance(cut := self._cuts.pop(segment), str):
            cut[0].unlink()


def _cut_recording(job: Sequence[tuple[Segment, Path]], audio_format: str) -> list[Cut] | str:
    """Write the segments of one recording, which are sorted by their starts."""
    blocks, cuts = audio.blocks(job[0][0].path), list[Cut]()
    held, first_held = np.zeros(0, np.float32), 0
    try:
        for segment, file in job:
            first, stop = segment.bounds
            if stop - first > audio.MAX_SECONDS * audio.SAMPLE_RATE:
                cuts.append(f"too long: over {audio.MAX_SECONDS} s")
                continue
            parts, reached = [held], first_held + len(held)
            while reached < stop and (block := next(blocks, None)) is not None:
                if reached <= first:
                    parts, first_held = [], reached
                parts.append(block)
                reached += len(block)
            held = np.concatenate(parts) if len(parts) > 1 else parts[0]
            held, first_held = held[first - first_held :], min(first, reached)
            if first >= reached or stop > reached + _OVERSHOOT:
                cuts.append(PAST_THE_END)
            else:
                cuts.append(_write(held[: stop - first], file, audio_format))
        for _ in blocks:  # Damage shifts all later times, and shows only at the end.
            pass
    except audio.UnusableClipError as error:
        return str(error)
    return cuts


def _write(samples: np.ndarray, file: Path, audio_format: str) -> Cut:
    pcm = audio.as_pcm(samples)
    if not len(pcm) or pcm.min() == pcm.max():
        return "silent clip"
    try:
        file.write_bytes(audio.encode(pcm, audio_format))
    except OSError as error:
        raise InputError(
            f"The segments cannot be written to {file.parent} ({error.strerror}). Set TMPDIR to a "
            "larger disk, or take fewer rows at a time."
        ) from None
    return file, len(pcm)
