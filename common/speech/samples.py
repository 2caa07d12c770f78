"""The synthetic clips that the speech notebooks use by default."""

import atexit
import contextlib
import io
import shutil
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

from common import paths
from common.speech import audio, corpus, transcripts, writer

__all__ = [
    "ENGLISH_TABLE",
    "ENGLISH_TEXT",
    "TRAIN_TABLE",
    "VALID_TABLE",
    "include",
    "records",
    "write_records",
    "write_talk",
]

TRAIN_TABLE = paths.samples("speech", "train.tsv")
VALID_TABLE = paths.samples("speech", "dev.tsv")
# The default model of notebook 03 has not been fine-tuned, so it needs English.
ENGLISH_TABLE = paths.samples("english", "test.csv")
ENGLISH_TEXT = paths.samples("english", "sentences.txt")


def records() -> Path:
    """Return records of the Bengali samples, in a folder that lasts as long as this process."""
    print("No records were given, so this run makes some from the synthetic samples.")
    folder = Path(tempfile.mkdtemp())
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return write_records(folder / "records")


def include(clips: pd.DataFrame) -> bool:
    """Return whether there are `clips`, and all are Bengali samples, whoever made their records.

    Args:
        clips: As `reader.index` lists them.
    """
    own = set(_clips()[["id", "sentence"]].itertuples(index=False))
    return not clips.empty and own.issuperset(zip(clips["id"], clips["raw_text"], strict=True))


def write_records(folder: Path) -> Path:
    """Do what `01_speech_records` does by default, into a new `folder`."""
    clips = _clips()
    clips["text"] = transcripts.normalise(clips["sentence"].tolist(), "bn").sentences
    folder.mkdir()
    writer.write(clips, folder, language="bn")
    return folder


def write_talk(folder: Path) -> Path:
    """Join eight English clips into `talk.flac`, with a flawed `talk.txt`, and return `folder`.

    The text omits the third sentence, and after the sixth has one that nobody says.
    """
    table = pd.read_csv(ENGLISH_TABLE)[:8]
    pause = np.zeros(audio.SAMPLE_RATE // 2, np.int16)
    files = [audio.find(name, [ENGLISH_TABLE.with_name("clips")]) for name in table["id"]]
    parts = [part for file in filter(None, files) for part in (pause, audio.load(file))]
    (folder / "talk.flac").write_bytes(audio.encode(np.concatenate([*parts, pause]), "flac"))
    said = table["sentence"].tolist()
    written = [*said[:2], *said[3:6], "Nobody says this line, which was added later.", *said[6:]]
    (folder / "talk.txt").write_text(" ".join(written), "utf-8")
    return folder


def _clips() -> pd.DataFrame:
    with contextlib.redirect_stdout(io.StringIO()):
        return corpus.read(TRAIN_TABLE, VALID_TABLE)
