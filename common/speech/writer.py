"""Turn a table of clips into speech records, accounting for every row."""

import contextlib
import functools
import itertools
import math
from collections.abc import Generator, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from common import outputs, parameters, progress
from common.data import parallel, records, set_writer
from common.errors import InputError
from common.files import fingerprints, rejections
from common.speech import audio, corpus, languages, transcripts, windows
from common.speech.tables import copies, rejected_rows, segment_files

__all__ = ["OUTPUTS", "check_room", "write"]

Converted = tuple[bytes, int] | str  # Encoded audio and its length, or why there is none.

KIND, REJECTED, REJECTED_WORKBOOK = "speech", rejections.NAME, "rejected.xlsx"
OUTPUTS = (*corpus.SPLITS, records.MANIFEST, REJECTED, REJECTED_WORKBOOK, outputs.UNFINISHED)
_RECIPE = ["path", "folders", "text", "raw_text", "language", "speaker", "split", "reason"]
_SAMPLED_CLIPS = 64
_SEGMENT_BYTES = {"flac": 1.25, "wav": 2}  # For each sample. To measure it would decode hours.


def check_room(
    clips: pd.DataFrame, folder: Path, *, audio_format: str = "flac", workers: int = 0
) -> int:
    """Estimate the records' bytes from a sample of the clips, and stop if they cannot fit.

    On Kaggle, the room is what it keeps of a run's output.
    """
    from common.training import disk  # It loads Keras, which the workers do without.

    audio_format = parameters.one_of("AUDIO_FORMAT", audio_format, ["flac", "wav"])
    kept = clips[clips["reason"] == ""]
    whole = kept[kept["span"].isna()]
    sample = whole.sample(min(len(whole), _SAMPLED_CLIPS), random_state=0)
    converted = _whole_clips(sample, audio_format, workers)
    sizes = [0 if isinstance(result, str) else len(result[0]) for result in converted]
    size = sum(sizes) * len(whole) // max(len(sizes), 1)
    lengths = [end - start for start, end in kept["span"].dropna()]
    seconds = sum(length for length in lengths if length <= audio.MAX_SECONDS)
    size += round(seconds * audio.SAMPLE_RATE * _SEGMENT_BYTES[audio_format])
    print(f"The records will take about {size / 1e6:,.0f} MB.")
    written = sum(
        path.stat().st_size for s in corpus.SPLITS for path in folder.glob(f"{s}/shard-*")
    )
    room = disk.free_bytes(folder) + written
    if size > room:
        raise InputError(
            f"The records need about {size / 1e9:.2g} GB, and {folder} has room for "
            f"{room / 1e9:.2g} GB. Multiply NUM_PARTS by {size // max(room, 1) + 1}, and write one "
            "PART a run. Or, outside Kaggle, set OUTPUT_DIR to a larger disk."
        )
    return size


def write(
    clips: pd.DataFrame,
    folder: Path,
    *,
    language: str,
    audio_format: str = "flac",
    shard_megabytes: float = 100,
    workers: int = 0,
    part: tuple[int, int] = (1, 1),
    max_rejected: float = rejected_rows.NO_LIMIT,
) -> dict[str, Any]:
    """Write the splits, `rejected.csv` and, last of all, the manifest, which is returned.

    Workers decode, resample and encode. The records keep the table's order, so the files
    are the same for any number of workers, and however often the run is restarted. A training clip
    with the samples of a validation clip is rejected, unless all of them are such copies.

    Args:
        clips: From `corpus.read`, with the normalised transcripts added as `text`.
        part: Which part of a corpus these clips are, and of how many.
        max_rejected: The share of the rows that may be lost. Writing stops as soon as more are.
    """
    audio_format = parameters.one_of("AUDIO_FORMAT", audio_format, ["flac", "wav"])
    parameters.at_least(0, WORKERS=workers, SHARD_MEGABYTES=shard_megabytes)
    clips = clips.assign(raw_text=clips.get("sentence", ""), language=languages.code_of(language))
    values = (value for column in _RECIPE for value in clips[column])
    spans = clips["span"].dropna().items()
    recipe = fingerprints.of_values(KIND, itertools.chain([audio_format], values, spans))
    writing = set_writer.SetWriter(folder, KIND, OUTPUTS, recipe, shard_megabytes)
    is_wordless = (clips["reason"] == "") & ~clips["text"].map(transcripts.has_words)
    clips.loc[is_wordless, "reason"] = rejected_rows.UNLABELLED

    splits: dict[str, Any] = dict.fromkeys(corpus.SPLITS)
    with _Conversion(clips, folder, audio_format, workers, max_rejected) as conversion:
        for split in sorted(corpus.SPLITS, key=lambda name: name != "valid"):
            own = clips[(clips["reason"] == "") & (clips["split"] == split)]
            written = writing.write(split, functools.partial(conversion.records, own))
            conversion.reject({own.index[n]: reason for n, reason in written.rejections.items()})
            samples = 0
            for shard in written.shards:
                index = records.read_index(folder / split / shard["file"], KIND, "OUTPUT_DIR")
                samples += int(index["num_samples"].sum())
                conversion.scored.update(index.get(copies.CHECKSUM, ()) if split == "valid" else ())
            sizes = {"examples": written.examples, "seconds": samples / audio.SAMPLE_RATE}
            splits[split] = sizes | {"shards": written.shards}
            others = clips[(clips["reason"] == "") & (clips["split"] != "valid")]
            if split == "valid" and 0 < len(others) <= len(own) and conversion.are_scored(others):
                print(
                    "The validation clips are the training clips, so their scores will be of those."
                )
                conversion.scored.clear()

    _count_too_long(clips[clips["reason"].str.startswith(audio.TOO_LONG)])
    rejected = rejected_rows.write(clips, folder)
    if len(rejected) == len(clips):
        raise InputError(
            f"All {len(clips)} rows were rejected, most as {rejected['reason'].mode()[0]!r}. "
            f"See {folder / REJECTED}, and check TRAIN_TABLE and AUDIO_DIR."
        )
    if part[1] == 1:
        rejected_rows.check_training_is_left(clips)
    manifest = {
        "language": language,
        "sample_rate": audio.SAMPLE_RATE,
        "audio_format": audio_format,
    }
    counts = {"part": part[0], "parts": part[1], "rows": len(clips), "rejected": len(rejected)}
    return writing.finish({**manifest, **counts, "splits": splits})


class _Conversion(contextlib.ExitStack):
    """Make the records of `clips`, and give a `reason` to each row that has none.

    Attributes:
        scored: The checksums of the validation clips, which are written first.
    """

    def __init__(
        self, clips: pd.DataFrame, folder: Path, audio_format: str, workers: int, limit: float
    ) -> None:
        super().__init__()
        self.scored: set[int] = set()
        self._clips, self._folder, self._limit = clips, folder, limit
        self._format, self._workers = audio_format, workers
        self._waiting = set(clips.index[clips["reason"] == ""])
        segments = _segments(clips[clips["reason"] == ""]).values()
        self._files = self.enter_context(
            segment_files.SegmentFiles(segments, audio_format, workers)
        )

    def records(self, clips: pd.DataFrame, done: int) -> Iterator[set_writer.Record | str]:
        """Yield the record of each clip after those that are `done`, or why it has none."""
        self._waiting -= set(clips.index[:done])
        if (clips := clips.iloc[done:]).empty:
            return
        room, reasons = 0.0 if clips["split"].iloc[0] != "unverified" else math.inf, {}
        with contextlib.closing(self._converted(clips, discard=True)) as results:
            for result, clip in zip(
                progress.track(results, "Writing records", "clips", len(clips)),
                clips.itertuples(),
                strict=True,
            ):
                self._waiting.discard(clip.Index)
                if isinstance(record := self._record(clip, result), str):
                    reasons[clip.Index] = record
                    if (room := room - 1) < 0:
                        room = self.reject(reasons)
                yield record

    def reject(self, reasons: Mapping[Any, str]) -> float:
        """Give rows their reasons, and stop if they are too many. Return how many more may go."""
        self._clips.loc[list(reasons), "reason"] = list(reasons.values())
        meant = rejected_rows.for_records(self._clips)
        # The advice allows for the rows that are still to come, so that it is sure to go on.
        margin = meant.index.isin(self._waiting).sum() / max(len(meant), 1)
        advice = f"{self._folder / REJECTED} lists those that are known so far."
        try:
            return rejected_rows.check(meant, corpus.TABLES, self._limit, margin, advice)
        except InputError:
            rejected_rows.write(self._clips, self._folder)
            raise

    def are_scored(self, clips: pd.DataFrame) -> bool:
        """Return whether `clips` are all validation's. The first that is not ends the search."""
        with contextlib.closing(self._converted(clips, discard=False)) as results:
            made = map(self._record, clips.itertuples(), results)
            return all(isinstance(record, str) for record in made)

    def _record(self, clip: Any, result: Converted) -> set_writer.Record | str:
        if isinstance(result, str):
            return result
        if (checksum := copies.checksum(result[0], is_trimmed=not clip.span)) in self.scored:
            return rejected_rows.DUPLICATE.format("valid")
        summary = {
            "id": clip.id,
            "text": clip.text,
            "raw_text": clip.raw_text,
            "language": clip.language,
            "speaker": clip.speaker,
            "num_samples": result[1],
        }
        features = {**summary, "audio": result[0], "format_version": records.FORMAT_VERSION}
        return set_writer.Record(features, summary | {copies.CHECKSUM: checksum})

    def _converted(self, clips: pd.DataFrame, *, discard: bool) -> Generator[Converted, None, None]:
        segments = _segments(clips)
        cuts = self._files.cut(list(segments.values()))
        whole = _whole_clips(clips.drop(list(segments)), self._format, self._workers)
        with contextlib.closing(cuts), contextlib.closing(whole):
            for row in clips.index:
                if row not in segments:
                    yield next(whole)
                    continue
                cut = next(cuts)
                yield cut if isinstance(cut, str) else (cut[0].read_bytes(), cut[1])
                if discard:
                    self._files.discard(segments[row])


def _segments(clips: pd.DataFrame) -> dict[Any, audio.Segment]:
    found = clips[clips["recording"].notna()].itertuples()
    return {clip.Index: audio.Segment(clip.recording, *clip.span) for clip in found}


def _count_too_long(clips: pd.DataFrame) -> None:
    whole = clips[clips["span"].isna()]
    files = filter(None, map(audio.find, whole["path"], whole["folders"]))
    lengths = [each for each in map(windows.length_or_reason, files) if isinstance(each, int)]
    lengths += [round((end - start) * audio.SAMPLE_RATE) for start, end in clips["span"].dropna()]
    if len(clips):
        print(
            f"Left out, too long: {len(clips):,} clips, {audio.duration(sum(lengths))}. Cut them "
            "into sentences with 09_forced_alignment, or give each one a row with its times."
        )


def _whole_clips(
    clips: pd.DataFrame, audio_format: str, workers: int
) -> Generator[Converted, None, None]:
    return parallel.ordered_map(
        functools.partial(_convert, audio_format=audio_format),
        zip(clips["path"], clips["folders"], clips["split"], strict=True),
        workers=workers,
        if_fatal=audio.CRASHED,
    )


def _convert(clip: tuple[str, Sequence[Path], str], audio_format: str) -> Converted:
    name, folders, split = clip
    if (path := audio.find(name, folders)) is None:
        return rejected_rows.MISSING
    try:
        pcm = _for_validation(path) if split == "valid" else audio.load(path)
    except audio.UnusableClipError as error:
        return str(error)
    return audio.encode(pcm, audio_format), len(pcm)


def _for_validation(path: Path) -> np.ndarray:
    try:
        return audio.load(path)
    except audio.UnusableClipError as error:
        if not str(error).startswith(audio.TOO_LONG):
            raise
    return audio.load_long(path)
