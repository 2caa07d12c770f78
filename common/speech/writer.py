"""Turn a table of clips into speech records, accounting for every row."""

import functools
import itertools
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from common import outputs, parameters, progress
from common.data import parallel, records, set_writer
from common.errors import InputError
from common.files import fingerprints, kaggle_mounts
from common.speech import audio, corpus, languages, transcripts

__all__ = ["OUTPUTS", "check_room", "write"]

KIND, REJECTED, REJECTED_WORKBOOK = "speech", "rejected.csv", "rejected.xlsx"
OUTPUTS = (*corpus.SPLITS, records.MANIFEST, REJECTED, REJECTED_WORKBOOK, outputs.UNFINISHED)
_RECIPE = ["path", "folders", "text", "raw_text", "language", "speaker", "split", "reason"]
_SAMPLED_CLIPS = 64


def check_room(
    clips: pd.DataFrame, folder: Path, *, audio_format: str = "flac", workers: int = 0
) -> int:
    """Estimate the records' bytes from a sample of the clips, and stop if they cannot fit."""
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
    room = shutil.disk_usage(folder).free + written
    advice = "Multiply NUM_PARTS by {}, and write one PART a run."
    if size > room:
        raise InputError(
            f"The records need about {size / 1e9:.2g} GB, and {folder} has room for "
            f"{room / 1e9:.2g} GB. {advice.format(size // max(room, 1) + 1)} Or set OUTPUT_DIR to "
            "a larger disk."
        )
    if size > (most := kaggle_mounts.OUTPUT_BYTES):
        print(f"WARNING: Kaggle keeps only {most / 1e9:.0f} GB. {advice.format(size // most + 1)}")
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
    are the same for any number of workers, and however often the run is restarted.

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

    splits: dict[str, Any] = {}
    for split in corpus.SPLITS:
        own = clips[(reasons == "") & (clips["split"] == split)]
        written = writing.write(split, functools.partial(_records, own, audio_format, workers))
        reasons.loc[own.index[list(written.rejections)]] = list(written.rejections.values())
        shards = (folder / split / shard["file"] for shard in written.shards)
        samples = sum(
            records.read_index(path, KIND, "OUTPUT_DIR")["num_samples"].sum() for path in shards
        )
        seconds = int(samples) / audio.SAMPLE_RATE
        splits[split] = {"examples": written.examples, "seconds": seconds, "shards": written.shards}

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


def _records(
    clips: pd.DataFrame, audio_format: str, workers: int, done: int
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
        summary = {
            "id": clip.id,
            "text": clip.text,
            "raw_text": clip.raw_text,
            "language": clip.language,
            "speaker": clip.speaker,
            "num_samples": result[1],
        }
        features = {**summary, "audio": result[0], "format_version": records.FORMAT_VERSION}
        yield set_writer.Record(features, summary)


def _converted(
    clips: pd.DataFrame, audio_format: str, workers: int
) -> Iterator[tuple[bytes, int] | str]:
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
