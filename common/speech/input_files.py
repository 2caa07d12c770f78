"""Read the files that are to be transcribed, a window at a time, and count the unusable ones."""

import contextlib
import functools
import itertools
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from common import progress
from common.data import parallel
from common.files import rejections
from common.speech import audio, windows
from common.speech.tables import rejected_rows, segment_files, segment_times

__all__ = ["measured"]


class Measured:
    """Files whose headers have been read.

    Attributes:
        lengths: By row, the samples that each usable one states.
        reasons: By row, why one is unusable. Reading its windows can add to these.
    """

    def __init__(self, files: Sequence[Any], stated: Sequence[int | str], workers: int) -> None:
        self._files, self._workers = files, workers
        self.lengths = {row: value for row, value in enumerate(stated) if isinstance(value, int)}
        self.reasons = {row: value for row, value in enumerate(stated) if isinstance(value, str)}

    def windows(self, cutter: Any) -> Iterator[tuple[int, Any]]:
        """Yield each row's windows, shortest file first, so that a batch holds like lengths.

        Args:
            cutter: A `windows.Cutter` or a `silence.PauseCutter`.
        """
        order = sorted(self.lengths, key=self.lengths.__getitem__)
        short = [row for row in order if self.lengths[row] <= cutter.size]
        decoded = parallel.ordered_map(
            functools.partial(windows.of_whole_file, cutter),
            (self._files[row] for row in short),
            workers=self._workers,
            chunk_size=64,
            if_fatal=[audio.CRASHED],
        )
        # Long files are streamed here, a window at a time.
        streamed = (windows.of_file(cutter, self._files[row]) for row in order[len(short) :])
        rows = progress.track(order, "Transcribing", "files")
        for row, own in zip(rows, itertools.chain(decoded, streamed), strict=True):
            for window in own:
                if isinstance(window, str):
                    self.reasons[row] = window
                else:
                    yield row, window


@contextlib.contextmanager
def measured(
    files: Sequence[Any], workers: int = 0, max_rejected: float = rejected_rows.NO_LIMIT
) -> Iterator[Measured]:
    """Give each segment a file of its own, measure every clip, and stop if many are unusable."""
    clips, rows = list(files), range(len(files))
    whole = [row for row in rows if not isinstance(files[row], audio.Segment)]
    lengths = parallel.ordered_map(
        windows.length_or_reason,
        (files[row] for row in whole),
        workers=workers,
        chunk_size=512,
        if_fatal=audio.CRASHED,
    )
    stated = dict(
        zip(whole, progress.track(lengths, "Measuring", "files", len(whole)), strict=True)
    )
    stated |= {row: segment_times.fault(files[row][1:]) for row in rows if row not in stated}
    segments = {row: files[row] for row in rows if stated[row] == ""}
    with segment_files.SegmentFiles(segments.values(), "flac", workers) as cutting:
        cuts = progress.track(
            cutting.cut([*segments.values()]), "Cutting", "segments", len(segments)
        )
        for row, cut in zip(segments, cuts, strict=True):
            clips[row], stated[row] = (None, cut) if isinstance(cut, str) else cut
        inputs = Measured(clips, [stated[row] for row in rows], workers)
        check_losses(inputs.reasons, files, max_rejected, rejected_rows.MARGIN)
        yield inputs


def check_losses(
    reasons: Mapping[int, str], files: Sequence[object], max_rejected: float, margin: float = 0
) -> None:
    """Stop if over `max_rejected` of the files have a reason why they give no text."""
    first = "".join(f"The first is input {row + 1:,}, {files[row]}." for row in list(reasons)[:1])
    losses = Counter(reasons.values())
    rejections.check("AUDIO_DIR or TABLE", losses, len(files), max_rejected, first, margin)
