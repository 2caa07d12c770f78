"""Turn a table of clips into speech records, accounting for every row."""

import contextlib
import functools
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from common import outputs, parallel, parameters, records
from common.errors import InputError
from common.speech import audio, corpus, transcripts

KIND = "speech"
OUTPUTS = (*corpus.SPLITS, records.MANIFEST, "rejected.csv")


def write(
    clips: pd.DataFrame,
    folder: Path,
    *,
    language: str,
    audio_format: str = "flac",
    shard_megabytes: float = 100,
    workers: int = 0,
) -> dict[str, Any]:
    """Write the splits, `rejected.csv` and, last of all, the manifest, which is returned.

    Workers decode, resample and encode. The records keep the table's order, so the files
    are the same for any number of workers.

    Args:
        clips: From `corpus.read`, with the normalised transcripts added as `text`.
    """
    audio_format = parameters.one_of("AUDIO_FORMAT", audio_format, ["flac", "wav"])
    parameters.at_least(0, WORKERS=workers, SHARD_MEGABYTES=shard_megabytes)
    reasons = clips["reason"].copy()
    reasons[(reasons == "") & ~clips["text"].map(transcripts.has_words)] = "empty transcript"
    usable = clips[reasons == ""]
    results = parallel.ordered_map(
        functools.partial(_convert, audio_format=audio_format),
        zip(usable["path"], usable["folders"], strict=True),
        workers=workers,
    )

    samples: Counter[str] = Counter()
    failures = {}
    with contextlib.ExitStack() as stack:
        writers = {
            split: stack.enter_context(
                records.ShardWriter(folder / split, KIND, int(shard_megabytes * 1e6))
            )
            for split in corpus.SPLITS
        }
        shown = parallel.progress(results, len(usable), "clips")
        for result, clip in zip(shown, usable.itertuples(), strict=True):
            if isinstance(result, str):
                failures[clip.Index] = result
                continue
            encoded, num_samples = result
            summary = {
                "id": clip.id,
                "text": clip.text,
                "speaker": clip.speaker,
                "num_samples": num_samples,
            }
            features = {**summary, "audio": encoded, "format_version": records.FORMAT_VERSION}
            writers[clip.split].write(features, summary)
            samples[clip.split] += num_samples

    reasons.update(pd.Series(failures, dtype=reasons.dtype))
    rejected = clips.assign(reason=reasons).loc[reasons != "", ["path", "reason"]]
    outputs.write_csv(folder / "rejected.csv", rejected)
    if not samples:
        raise InputError(
            f"All {len(clips)} rows were rejected, most as {rejected['reason'].mode()[0]!r}. "
            f"See {folder / 'rejected.csv'}, and check TRAIN_TABLE and AUDIO_DIR."
        )
    manifest = {
        "format_version": records.FORMAT_VERSION,
        "kind": KIND,
        "language": language,
        "sample_rate": audio.SAMPLE_RATE,
        "audio_format": audio_format,
        "rows": len(clips),
        "rejected": len(rejected),
        "splits": {
            split: {
                "examples": sum(shard["examples"] for shard in writer.shards),
                "seconds": samples[split] / audio.SAMPLE_RATE,
                "shards": writer.shards,
            }
            for split, writer in writers.items()
        },
    }
    outputs.write_json(folder / records.MANIFEST, manifest)
    return manifest


def _convert(clip: tuple[str, Sequence[Path]], audio_format: str) -> tuple[bytes, int] | str:
    """Return a clip's encoded audio and length, or the reason why there is none."""
    if (path := audio.find(*clip)) is None:
        return "missing file"
    try:
        pcm = audio.load(path)
    except audio.UnusableClipError as error:
        return str(error)
    return audio.encode(pcm, audio_format), len(pcm)
