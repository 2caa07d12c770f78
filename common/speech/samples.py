"""The synthetic clips that the speech notebooks use by default."""

import contextlib
import io
from pathlib import Path

from common import paths
from common.speech import corpus, transcripts, writer

__all__ = ["ENGLISH_TABLE", "ENGLISH_TEXT", "TRAIN_TABLE", "VALID_TABLE", "write_records"]

TRAIN_TABLE = paths.samples("speech", "train.tsv")
VALID_TABLE = paths.samples("speech", "dev.tsv")
# The default model of notebook 03 has not been fine-tuned, so it needs English.
ENGLISH_TABLE = paths.samples("english", "test.csv")
ENGLISH_TEXT = paths.samples("english", "sentences.txt")


def write_records(folder: Path) -> Path:
    """Do what `01_speech_records` does by default, into a new `folder`."""
    with contextlib.redirect_stdout(io.StringIO()):
        clips = corpus.read(TRAIN_TABLE, VALID_TABLE)
    clips["text"] = transcripts.normalise(clips["sentence"].tolist(), "bn").sentences
    folder.mkdir()
    writer.write(clips, folder, language="bn")
    return folder
