"""Count the rows of tables of clips that give nothing, and stop a run that loses many."""

from collections.abc import Collection
from pathlib import Path

import pandas as pd

from common import outputs
from common.data import parallel
from common.errors import InputError
from common.files import rejections
from common.speech import audio
from common.speech.tables import segment_times

MISSING, EXCLUDED, UNLABELLED = "missing file", "excluded", "empty transcript"
DUPLICATE, HELD_OUT = "duplicate of a clip in {}", "its recording is held out"
NO_LIMIT = 1.0
MARGIN = 0.1  # What a stop before decoding adds to its advice, for the clips that will not decode.
_PROBED_FILES = 200


def check(
    clips: pd.DataFrame, source: str, max_rejected: float, margin: float = 0, advice: str = ""
) -> float:
    """Stop if too many of the rows have a `reason`. Return how many more surely may."""
    lost = clips[clips["reason"] != ""]
    for row in lost.head(1).itertuples():
        advice = f"The first is {row.path!r}, on line {row.line} of {row.table}. {advice}"
    losses = lost["reason"].value_counts().to_dict()
    rejections.check(source, losses, len(clips), max_rejected, advice, margin)
    return max_rejected * len(clips) - len(lost)


def for_records(clips: pd.DataFrame) -> pd.DataFrame:
    """Return the rows of `corpus.read` that were meant for training or validation."""
    is_left_out = clips["reason"].isin([EXCLUDED, UNLABELLED, HELD_OUT])
    is_labelled = clips["sentence"].str.strip() != ""
    return clips[clips["split"].isin(["train", "valid"]) & is_labelled & ~is_left_out]


def with_missing_files(clips: pd.DataFrame) -> pd.DataFrame:
    """Give their reason to the rows whose file is absent, unless a sample finds none such."""

    def absent(names: Collection[tuple[str, tuple[Path, ...]]]) -> set[object]:
        files = parallel.in_threads(lambda name: audio.find(*name), names)
        return {name for name, file in zip(names, files, strict=True) if not file}

    names = list(zip(clips["path"], clips["folders"], strict=True))
    if not absent(set(names[:: max(len(names) // _PROBED_FILES, 1)])):
        return clips
    is_absent = pd.Series(map(absent(set(names)).__contains__, names), clips.index)
    return clips.assign(reason=clips["reason"].mask(is_absent & (clips["reason"] == ""), MISSING))


def check_training_is_left(clips: pd.DataFrame) -> None:
    """Stop if there were clips to train on, and validation has taken the last of them."""
    reasons = clips.loc[clips["split"] == "train", "reason"]
    copied = clips.loc[reasons.index[reasons == DUPLICATE.format("valid")], "path"]
    if len(copied) and (reasons != "").all():
        raise InputError(
            f"No clip is left to train on: {len(copied):,} of the {len(reasons):,} training rows, "
            f"such as {copied.iloc[0]!r}, have the same audio as a validation clip. Set "
            "VALID_TABLE to other recordings, and check that AUDIO_DIR and AUDIO_COLUMN give each "
            "row a clip of its own."
        )


def write(clips: pd.DataFrame, folder: Path) -> pd.DataFrame:
    """Write and return the rows that have a `reason`, each with its place in its table."""
    listed = clips.filter(["path", "reason", "line", "table"]).join(segment_times.as_columns(clips))
    outputs.write_for_spreadsheet(folder / rejections.NAME, listed := listed[clips["reason"] != ""])
    return listed
