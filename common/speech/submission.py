"""Write what notebook 03 hands over: the submission, the scores, and each clip's errors."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import jiwer
import numpy as np
import pandas as pd

from common import outputs
from common.errors import InputError
from common.speech import decoding, language_model, metrics, transcripts, writer
from common.speech.raw.spelling import DANDA
from common.speech.vocabulary import Vocabulary

__all__ = ["OUTPUTS", "check_columns", "score", "sentences", "write", "write_errors", "write_words"]

NAME, METRICS, ERRORS, WORDS = "submission.csv", "metrics.json", "clip_errors.csv", "words.csv"
OUTPUTS = (
    *(NAME, METRICS, ERRORS, WORDS, writer.REJECTED, language_model.NAME),
    *("clip_errors.xlsx", writer.REJECTED_WORKBOOK),
)


def check_columns(id_column: str, sentence_column: str) -> None:
    """Refuse names that would not make a header of two columns."""
    if not (id_column and sentence_column) or id_column == sentence_column:
        raise InputError("ID_COLUMN and SENTENCE_COLUMN must be two different names.")


def sentences(
    paths: Sequence[np.ndarray],
    tokens: Vocabulary,
    language: str,
    *,
    closing_danda: bool = False,
    fallback: str = "",
) -> list[str]:
    """Return the normalised text of each path.

    Args:
        closing_danda: End each sentence with one, unless it ends with a stop of its own.
        fallback: For a clip with no text, since an empty cell fails a competition's scorer.
            By default, a danda for Bengali and otherwise a full stop.
    """
    texts = transcripts.normalise(
        [decoding.text(path, tokens) for path in paths], language
    ).sentences
    fallback = fallback or (DANDA if transcripts.is_bengali(language) else ".")
    if closing_danda:
        texts = [text + DANDA if text and text[-1] not in f"{DANDA}?!." else text for text in texts]
    return [text or fallback for text in texts]


def write(
    clips: pd.DataFrame,
    texts: Sequence[str],
    reasons: Mapping[int, str],
    columns: Sequence[str],
    folder: Path,
) -> pd.DataFrame:
    """Write and return the submission, and list beside it the clips that gave no text."""
    table = pd.DataFrame(dict(zip(columns, (clips["id"].tolist(), texts), strict=True)))
    outputs.write_csv(folder / NAME, table)
    rejected = pd.DataFrame(
        {"path": clips["path"][list(reasons)], "reason": list(reasons.values())}
    )
    outputs.write_for_spreadsheet(folder / writer.REJECTED, rejected)
    print(f"{NAME} has {len(table):,} rows, and {writer.REJECTED} lists {len(rejected):,}.")
    return table


def write_words(
    clips: pd.DataFrame,
    paths: Sequence[np.ndarray],
    tokens: Vocabulary,
    language: str,
    frame_seconds: float,
    folder: Path,
) -> pd.DataFrame:
    """Write and return each word's `id`, `word`, `start` and `end`, in seconds."""
    rows = [
        (own, word.text, round(word.start * frame_seconds, 3), round(word.stop * frame_seconds, 3))
        for own, path in zip(clips["id"], paths, strict=True)
        for word in decoding.words(path, tokens)
    ]
    table = pd.DataFrame(rows, columns=["id", "word", "start", "end"])
    table["word"] = transcripts.normalise(table["word"].tolist(), language).sentences
    outputs.write_csv(folder / WORDS, table := table[table["word"] != ""])
    return table


def score(
    references: pd.Series,
    decoded: Mapping[str, Sequence[str]],
    tokens: Vocabulary,
    tuned_on: pd.Index,
    notes: Mapping[str, float],
    folder: Path,
    originals: pd.Series | None = None,
) -> pd.DataFrame:
    """Write `metrics.json`, and return a row of scores for each way of decoding.

    Only the clips that have a reference and were not `tuned_on` count.

    Args:
        decoded: Every clip's text, by method. The last method is the one submitted.
        originals: The references as they were given, for `raw_wer` and `raw_cer`.
    """
    rows = references.index[references != ""].difference(tuned_on)
    wanted, table = references[rows].tolist(), {}
    for method, texts in decoded.items():
        said = [tokens.clean(texts[row]) for row in rows]
        scores = metrics.score(wanted, said)
        distance = float(np.mean(list(map(metrics.distance, wanted, said))))
        table[method] = {"wer": scores["wer"], "cer": scores["cer"], "levenshtein": distance}
        if originals is not None:
            table[method] |= metrics.raw(originals[rows].tolist(), [texts[row] for row in rows])
    flat = {f"{method}_{name}": v for method, own in table.items() for name, v in own.items()}
    counts = {"examples": len(rows), "tuning_examples": len(tuned_on)}
    outputs.write_json(folder / METRICS, {**counts, **table[list(table)[-1]], **flat, **notes})
    print(f"Scored on {len(rows):,} clips, leaving out the {len(tuned_on):,} that were tuned on.")
    return pd.DataFrame(table).T


def write_errors(
    clips: pd.DataFrame,
    references: pd.Series,
    texts: Sequence[str],
    tokens: Vocabulary,
    folder: Path,
) -> pd.DataFrame:
    """Write and return each clip's error rates, worst first, for notebook 01's `EXCLUDE`."""
    table = clips[["id", "path"]].assign(
        reference=references, prediction=list(map(tokens.clean, texts))
    )
    table = table[references != ""]
    pairs = table["reference"], table["prediction"]
    table.insert(2, "cer", np.round(list(map(jiwer.cer, *pairs)), 4))
    table.insert(3, "wer", np.round(list(map(jiwer.wer, *pairs)), 4))
    table = table.sort_values("cer", ascending=False, kind="stable")
    outputs.write_for_spreadsheet(folder / ERRORS, table)
    return table
