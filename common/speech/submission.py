"""Write what notebook 03 hands over: the submission, scores, errors and pseudo-labels."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

import jiwer
import numpy as np
import pandas as pd

from common import kernel, outputs, submissions
from common.errors import InputError
from common.speech import (
    audio,
    corpus,
    decoding,
    language_model,
    metrics,
    subtitles,
    transcripts,
    writer,
)
from common.speech.normalise.spelling import DANDA
from common.speech.tables import rejected_rows, segment_times
from common.speech.vocabulary import Vocabulary

__all__ = [
    "OUTPUTS",
    "check_columns",
    "plan",
    "score",
    "sentences",
    "write",
    "write_errors",
    "write_pseudo_labels",
    "write_words",
]

NAME, METRICS, ERRORS, WORDS = "submission.csv", "metrics.json", "clip_errors.csv", "words.csv"
PSEUDO_LABELS = "pseudo_labels.csv"
OUTPUTS = (  # The files that notebook 03 writes.
    *(NAME, METRICS, ERRORS, WORDS, writer.REJECTED, language_model.NAME),
    *("clip_errors.xlsx", writer.REJECTED_WORKBOOK, PSEUDO_LABELS, subtitles.FOLDER),
)


def check_columns(id_column: str, sentence_column: str) -> None:
    """Refuse names that would not make a header of two columns."""
    if not (id_column and sentence_column) or id_column == sentence_column:
        raise InputError("ID_COLUMN and SENTENCE_COLUMN must be two different names.")


def plan(sample: submissions.Sample, clips: pd.DataFrame) -> submissions.Submission:
    """Check that the clips are the sample's. It may name one by its id, its file or its path."""
    listed, alike = {own.strip() for own in sample.ids}, defaultdict(list)
    for name in sorted(listed, key=len, reverse=True):
        alike[audio.clip_id(name)].append(name)
    files = [
        str(file if isinstance(file, Path) else path)
        for path, file in clips[["path", "file"]].to_numpy()
    ]
    uses = Counter(map(audio.clip_id, files))

    def name_of(own: str, file: str) -> str:
        names = alike[stem := audio.clip_id(file)]
        if uses[stem] > 1 or len(names) > 1:  # Then its folders must agree too.
            names = [name for name in names if _tail(file).endswith(_tail(name))]
        return own if own in listed or not names else names[0]

    offer = submissions.AvailableColumns(
        {"sentence": submissions.ColumnSource("the transcript", list)}, "sentence"
    )
    return sample.plan(map(name_of, clips["id"], files), offer, source="AUDIO_DIR or TABLE")


def sentences(
    paths: Sequence[decoding.Reading],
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
    planned: submissions.Submission,
) -> pd.DataFrame:
    """Write the submission, list beside it the clips that gave no text, and return its texts.

    Args:
        planned: If it is of a sample, the file has that form, and not these `columns`.
    """
    kernel.check()
    table = pd.DataFrame(dict(zip(columns, (clips["id"].tolist(), texts), strict=True)))
    if planned.header:
        planned.write(texts, folder)
    else:
        outputs.write_csv(folder / NAME, submissions.without_nulls(table, columns[0]))
        submissions.hand_in(folder / NAME)
    stated = pd.Series(reasons, dtype=object).reindex(clips.index, fill_value="")
    rejected = rejected_rows.write(clips.assign(reason=stated), folder)
    print(f"{NAME} has {len(table):,} rows, and {writer.REJECTED} lists {len(rejected):,}.")
    return table


def write_words(
    clips: pd.DataFrame,
    paths: Sequence[decoding.Reading],
    tokens: Vocabulary,
    language: str,
    frame_seconds: float,
    folder: Path,
) -> pd.DataFrame:
    """Write and return each word's `id`, `word`, `start` and `end`, in seconds."""
    timed = decoding.timed_words(paths, tokens, language, frame_seconds)
    rows = [
        (clip_id, word.text, round(word.start, 3), round(word.end, 3))
        for clip_id, words in zip(clips["id"], timed, strict=True)
        for word in words
    ]
    table = pd.DataFrame(rows, columns=["id", "word", "start", "end"])
    outputs.write_csv(folder / WORDS, table := table[table["word"] != ""])
    return table


def score(
    references: pd.Series,
    decoded: Mapping[str, Sequence[str]],
    tokens: Vocabulary,
    tuned_on: pd.Index,
    notes: Mapping[str, float],
    folder: Path,
    originals: pd.Series,
    is_seen: pd.Series | None = None,
) -> pd.DataFrame:
    """Write `metrics.json`, and return a row of scores for each way of decoding.

    Only the clips that have a reference and were not `tuned_on` count.

    Args:
        decoded: Every clip's text, by method. The last method is the one submitted.
        originals: The references as they were given, for `raw_wer` and `raw_cer`.
        is_seen: Whether the language model has each clip's sentence. Such scores are labelled.
    """
    rows = references.index[references != ""].difference(tuned_on)
    wanted, table = references[rows].tolist(), {}
    for method, texts in decoded.items():
        said = [tokens.clean(texts[row]) for row in rows]
        scores = metrics.score(wanted, said)
        distance = float(np.mean(list(map(metrics.distance, wanted, said))))
        table[method] = {"wer": scores["wer"], "cer": scores["cer"], "levenshtein": distance}
        table[method] |= metrics.raw(originals[rows].tolist(), [texts[row] for row in rows])
    flat = {f"{method}_{name}": v for method, own in table.items() for name, v in own.items()}
    counts = {"examples": len(rows), "tuning_examples": len(tuned_on)}
    counts["examples_in_lm"] = seen = 0 if is_seen is None else int(is_seen[rows].sum())
    outputs.write_json(folder / METRICS, {**counts, **table[list(table)[-1]], **flat, **notes})
    print(f"Scored on {len(rows):,} clips, leaving out the {len(tuned_on):,} that were tuned on.")
    if not seen:
        return pd.DataFrame(table).T
    print(
        f"The language model has the sentences of {seen:,} of them. Its scores hold for known "
        "sentences, such as digits or commands, and not for new ones."
    )
    return pd.DataFrame(table).T.rename(index={"beam": "beam, on known sentences"})


def write_errors(
    clips: pd.DataFrame,
    references: pd.Series,
    texts: Sequence[str],
    tokens: Vocabulary,
    folder: Path,
    confidences: Sequence[float],
) -> pd.DataFrame:
    """Write and return each clip's error rates, worst first, for `EXCLUDE`."""
    table = clips[["id", "path"]].assign(
        reference=references,
        prediction=list(map(tokens.clean, texts)),
        confidence=np.round(confidences, 4),
    )
    table = table.join([clips.filter(["record"]), segment_times.as_columns(clips)])[
        references != ""
    ]
    pairs = table["reference"], table["prediction"]
    table.insert(2, "cer", np.round(list(map(jiwer.cer, *pairs)), 4))
    table.insert(3, "wer", np.round(list(map(jiwer.wer, *pairs)), 4))
    table = table.sort_values("cer", ascending=False, kind="stable")
    outputs.write_for_spreadsheet(folder / ERRORS, table)
    return table


def write_pseudo_labels(
    clips: pd.DataFrame,
    texts: Sequence[str],
    confidences: Sequence[float],
    least: float,
    folder: Path,
) -> pd.DataFrame:
    """Write and return the transcripts above a confidence, surest first, for `TRAIN_TABLE`."""
    files = [file.path if isinstance(file, audio.Segment) else file for file in clips["file"]]
    table = clips[["id"]].assign(
        path=[str(file.absolute()) if isinstance(file, Path) else "" for file in files],
        sentence=list(texts),
        confidence=np.round(confidences, 4),
        split=corpus.PSEUDO,
    )
    if not (times := segment_times.as_columns(clips)).empty:  # No id finds a recording that moved.
        table = table.join(times).assign(file_name=[Path(path).name for path in table["path"]])
    is_sure = (table["confidence"] > least) & table["sentence"].map(transcripts.has_words)
    table = table[is_sure & (table["path"] != "")]
    table = table.sort_values("confidence", ascending=False, kind="stable")
    outputs.write_csv(folder / PSEUDO_LABELS, table)
    if "record" in clips:
        print(f"{PSEUDO_LABELS} is empty, since it lists files and these clips are records.")
    else:
        print(
            f"{PSEUDO_LABELS} has the {len(table):,} of {len(clips):,} clips that are above "
            f"MIN_CONFIDENCE={least}. The median confidence is {np.median(confidences):.3f}."
        )
    return table


def _tail(name: str) -> str:
    return "/" + audio.without_suffix(name).replace("\\", "/").removeprefix("./").lstrip("/")
