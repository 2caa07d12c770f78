"""Turn a table of clips into speech records, accounting for every row."""

import contextlib
import functools
import itertools
from collections.abc import Collection, Generator, Iterator, Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from common import outputs, parameters, progress
from common.data import parallel, records, set_writer
from common.errors import InputError
from common.files import fingerprints
from common.speech import audio, corpus, languages, transcripts, windows
from common.speech.pipeline import copies

__all__ = ["OUTPUTS", "check_room", "write"]

KIND, REJECTED, REJECTED_WORKBOOK = "speech", "rejected.csv", "rejected.xlsx"
OUTPUTS = (*corpus.SPLITS, records.MANIFEST, REJECTED, REJECTED_WORKBOOK, outputs.UNFINISHED)
_RECIPE = ["path", "folders", "text", "raw_text", "language", "speaker", "split", "reason"]
_SAMPLED_CLIPS = 64


def check_room(
    clips: pd.DataFrame, folder: Path, *, audio_format: str = "flac", workers: int = 0
) -> int:
    """Estimate the records' bytes from a sample of the clips, and stop if they cannot fit.

    On Kaggle, the room is what it keeps of a run's output.
    """
    from common.training import disk  # It loads Keras, which the workers do without.

    audio_format = parameters.one_of("AUDIO_FORMAT", audio_format, ["flac", "wav"])
    kept = clips[clips["reason"] == ""]
    sample = kept.sample(min(len(kept), _SAMPLED_CLIPS), random_state=0)
    converted = _converted(sample, audio_format, workers)
    sizes = [0 if isinstance(result, str) else len(result[0]) for result in converted]
    size = sum(sizes) * len(kept) // max(len(sizes), 1)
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
) -> dict[str, Any]:
    """Write the splits, `rejected.csv` and, last of all, the manifest, which is returned.

    Workers decode, resample and encode. The records keep the table's order, so the files
    are the same for any number of workers, and however often the run is restarted. A training clip
    with the samples of a validation clip is rejected, unless all of them are such copies.

    Args:
        clips: From `corpus.read`, with the normalised transcripts added as `text`.
        part: Which part of a corpus these clips are, and of how many.
    """
    audio_format = parameters.one_of("AUDIO_FORMAT", audio_format, ["flac", "wav"])
    parameters.at_least(0, WORKERS=workers, SHARD_MEGABYTES=shard_megabytes)
    clips = clips.assign(raw_text=clips.get("sentence", ""), language=languages.code_of(language))
    reasons = clips["reason"].copy()
    reasons[(reasons == "") & ~clips["text"].map(transcripts.has_words)] = "empty transcript"
    values = (value for column in _RECIPE for value in clips[column])
    recipe = fingerprints.of_values(KIND, itertools.chain([audio_format], values))
    writing = set_writer.SetWriter(folder, KIND, OUTPUTS, recipe, shard_megabytes)

    splits: dict[str, Any] = dict.fromkeys(corpus.SPLITS)
    scored: set[int] = set()  # The checksums of the validation clips, which are written first.
    for split in sorted(corpus.SPLITS, key=lambda name: name != "valid"):
        own = clips[(reasons == "") & (clips["split"] == split)]
        make = functools.partial(_records, own, audio_format, workers, scored)
        written = writing.write(split, make)
        reasons.loc[own.index[list(written.rejections)]] = list(written.rejections.values())
        samples = 0
        for shard in written.shards:
            index = records.read_index(folder / split / shard["file"], KIND, "OUTPUT_DIR")
            samples += int(index["num_samples"].sum())
            scored.update(index.get(copies.CHECKSUM, ()) if split == "valid" else ())
        seconds = samples / audio.SAMPLE_RATE
        splits[split] = {"examples": written.examples, "seconds": seconds, "shards": written.shards}
        others = clips[(reasons == "") & (clips["split"] != "valid")]
        if split == "valid" and _are_all_copies(others, len(own), scored, audio_format, workers):
            print("The validation clips are the training clips, so their scores will be of those.")
            scored.clear()

    _count_too_long(clips[reasons.str.startswith("too long")])
    rejected = clips.assign(reason=reasons).loc[reasons != "", ["path", "reason"]]
    outputs.write_for_spreadsheet(folder / REJECTED, rejected)
    if len(rejected) == len(clips):
        raise InputError(
            f"All {len(clips)} rows were rejected, most as {rejected['reason'].mode()[0]!r}. "
            f"See {folder / REJECTED}, and check TRAIN_TABLE and AUDIO_DIR."
        )
    manifest = {
        "language": language,
        "sample_rate": audio.SAMPLE_RATE,
        "audio_format": audio_format,
    }
    counts = {"part": part[0], "parts": part[1], "rows": len(clips), "rejected": len(rejected)}
    return writing.finish({**manifest, **counts, "splits": splits})


def _are_all_copies(
    clips: pd.DataFrame, most: int, scored: Collection[int], audio_format: str, workers: int
) -> bool:
    """Return whether `clips` are all among the `scored`. The first that is not ends the search."""
    if not 0 < len(clips) <= most:
        return False
    with contextlib.closing(_converted(clips, audio_format, workers)) as results:
        return all(isinstance(each, str) or copies.checksum(each[0]) in scored for each in results)


def _count_too_long(clips: pd.DataFrame) -> None:
    files = filter(None, map(audio.find, clips["path"], clips["folders"]))
    lengths = [each for each in map(windows.length_or_reason, files) if isinstance(each, int)]
    if len(clips):
        print(
            f"Left out, too long: {len(clips):,} clips, {audio.duration(sum(lengths))}. Cut them "
            "into sentences."
        )


def _records(
    clips: pd.DataFrame, audio_format: str, workers: int, scored: Collection[int], done: int
) -> Iterator[set_writer.Record | str]:
    clips = clips.iloc[done:]
    if clips.empty:
        return
    results = _converted(clips, audio_format, workers)
    shown = progress.track(results, "Writing records", "clips", len(clips))
    for result, clip in zip(shown, clips.itertuples(), strict=True):
        if isinstance(result, str):
            yield result
            continue
        if (checksum := copies.checksum(result[0])) in scored:
            yield corpus.DUPLICATE.format("valid")
            continue
        summary = {
            "id": clip.id,
            "text": clip.text,
            "raw_text": clip.raw_text,
            "language": clip.language,
            "speaker": clip.speaker,
            "num_samples": result[1],
        }
        features = {**summary, "audio": result[0], "format_version": records.FORMAT_VERSION}
        yield set_writer.Record(features, summary | {copies.CHECKSUM: checksum})


def _converted(
    clips: pd.DataFrame, audio_format: str, workers: int
) -> Generator[tuple[bytes, int] | str, None, None]:
    return parallel.ordered_map(
        functools.partial(_convert, audio_format=audio_format),
        zip(clips["path"], clips["folders"], strict=True),
        workers=workers,
        if_fatal=audio.CRASHED,
    )


def _convert(clip: tuple[str, Sequence[Path]], audio_format: str) -> tuple[bytes, int] | str:
    """Return a clip's encoded audio and length, or the reason why there is none."""
    if (path := audio.find(*clip)) is None:
        return "missing file"
    try:
        pcm = audio.load(path)
    except audio.UnusableClipError as error:
        return str(error)
    return audio.encode(pcm, audio_format), len(pcm)
