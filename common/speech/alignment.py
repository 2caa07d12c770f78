"""Cut long recordings into segments to train on, by aligning each with its whole transcript."""

import hashlib
import itertools
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from common import compiled, hub, kernel, outputs, parameters, paths, progress
from common.errors import InputError
from common.files import fingerprints, json_files, rejections
from common.speech import audio, inference, pretrained, windows, writer
from common.speech.align import pauses, segments, viterbi, word_times
from common.speech.model import wav2vec2
from common.speech.tables import rejected_rows
from common.speech.vocabulary import Vocabulary

__all__ = ["OUTPUTS", "Aligner", "check_limits", "run", "write"]

SEGMENTS, WORDS, SAVED = "segments.csv", "words.csv", "alignments"
OUTPUTS = (SEGMENTS, WORDS, writer.REJECTED, writer.REJECTED_WORKBOOK)
FORMAT_VERSION = 1
OMITTED = "speech that the transcript omits"
NO_PAUSE = "no pauses around it within MAX_SECONDS"
UNSURE = "confidence under MIN_CONFIDENCE"
_TIMES = ["start", "end", "cut_before", "cut_after", "quiet_until"]


class Alignment(NamedTuple):
    """A recording's words, and the start and end of the speech that they omit, in seconds."""

    words: pd.DataFrame
    omitted: list[list[float]]
    reason: str = ""

    @classmethod
    def rejected(cls, reason: str) -> "Alignment":
        """Return that of a recording which cannot be used."""
        return cls(pd.DataFrame(), [], reason)


class Results(NamedTuple):
    """What `segments.csv`, `rejected.csv` and `words.csv` hold."""

    segments: pd.DataFrame
    rejected: pd.DataFrame
    words: pd.DataFrame


def check_limits(max_seconds: float, min_confidence: float) -> None:
    """Refuse limits that no segment could meet."""
    parameters.at_least(1, MAX_SECONDS=max_seconds)
    parameters.chance(MIN_CONFIDENCE=min_confidence)


class Aligner:
    """Call it with a recording and its transcript.

    Args:
        tokens: The checkpoint's, for the language of the transcripts.
        batch_size: Windows at a time, across all devices.
    """

    def __init__(
        self,
        model: wav2vec2.Wav2Vec2ForCTC,
        checkpoint: pretrained.PretrainedWav2Vec2,
        tokens: Vocabulary,
        batch_size: int,
    ) -> None:
        self._tokens = tokens
        self._windowed = inference.Windowed(
            compiled.function(model, model), model.config, batch_size, checkpoint.normalises
        )
        self._identity = [hub.fingerprint(checkpoint.name).checksum, checkpoint.adapter.name]

    def __call__(self, file: Path, transcript: str) -> Alignment:
        """Run the model over the recording, and align."""
        try:
            logits = self._windowed.logits(audio.blocks(file))
            if not len(logits):
                raise audio.UnusableClipError(inference.TOO_SHORT)
            return align(logits, file, transcript, self._tokens, self._windowed.cutter)
        except audio.UnusableClipError as error:
            return Alignment.rejected(str(error))

    def key(self, file: Path, transcript: str) -> str:
        """Return a name that changes with anything that the alignment depends on."""
        content = fingerprints.of_files("", [file]).checksum
        inputs = [*self._identity, self._tokens.tokens, self._tokens.language, content, transcript]
        return hashlib.sha256(json.dumps(inputs).encode()).hexdigest()[:32]


def align(
    logits: np.ndarray, file: Path, transcript: str, tokens: Vocabulary, cutter: windows.Cutter
) -> Alignment:
    """Align a transcript with the `(frames, tokens)` logits of its recording."""
    if (words := word_times.split(transcript, tokens)).empty:
        return Alignment.rejected(rejected_rows.UNLABELLED)
    frames = viterbi.Frames.of(logits, word_times.letters_of(tokens))
    words = word_times.find(words, frames)
    if (words["reason"] == word_times.OTHER_RECORDING).all():
        return Alignment.rejected(word_times.OTHER_RECORDING)
    omitted, frame_seconds = word_times.omitted(words, frames), cutter.stride / audio.SAMPLE_RATE
    words = pauses.mark(words, omitted, pauses.loudness(file, cutter), frame_seconds)
    words[_TIMES] = (words[_TIMES] * frame_seconds).round(3)
    return Alignment(words, (omitted * frame_seconds).round(3).tolist())


def run(
    aligner: Aligner, recordings: pd.DataFrame, folder: Path, resume_from: str = ""
) -> list[Alignment]:
    """Align each recording, and save it in `folder` at once. What is saved is not aligned again.

    Args:
        resume_from: An earlier run's folder, whose alignments are taken too.
    """
    saved = outputs.prepare(folder, [SAVED], keep=True) / SAVED
    saved.mkdir(exist_ok=True)
    places = [saved, *_saved_in(resume_from)]
    alignments, reused = [], 0
    rows = progress.track(recordings.itertuples(), "Aligning", "recordings", len(recordings))
    for row in rows:
        if row.reason:
            alignments.append(Alignment.rejected(row.reason))
            continue
        name = f"{aligner.key(row.file, row.sentence)}.json"
        earlier = next(filter(Path.is_file, (place / name for place in places)), None)
        alignments.append(_load(earlier) if earlier else aligner(row.file, row.sentence))
        reused += bool(earlier)
        if earlier != saved / name:
            _save(alignments[-1], saved / name)
    if reused:
        print(f"{reused:,} of the {len(recordings):,} recordings were aligned already.")
    return alignments


def write(
    recordings: pd.DataFrame,
    alignments: list[Alignment],
    folder: Path,
    max_seconds: float,
    min_confidence: float,
    max_rejected: float = rejected_rows.NO_LIMIT,
) -> Results:
    """Write `segments.csv`, every other word to `rejected.csv`, and their times to `words.csv`.

    Args:
        max_rejected: The share of the recordings that may be rejected whole.
    """
    kernel.check()
    check_limits(max_seconds, min_confidence)
    kept, rejected, timed = [], [], []
    for row, alignment in zip(recordings.itertuples(), alignments, strict=True):
        source = {"path": str(row.file or row.path), "table": row.table, "line": row.line}
        carried = {"speaker": row.speaker, "locale": row.locale, "split": row.split}
        for piece in _pieces(row.sentence, alignment, max_seconds, min_confidence):
            if piece["reason"]:
                rejected.append(source | piece)
            else:
                kept.append(source | piece | carried | {"file_name": row.file.name})
        for word in alignment.words.itertuples():
            if not word.reason:
                text = _text(row.sentence, word.first, word.stop)
                timed.append((source["path"], text, word.start, word.end))

    columns = ["path", "start", "end", "sentence", "confidence"]
    stated = [name for name in ("speaker", "locale", "split") if recordings[name].any()]
    results = Results(
        pd.DataFrame(kept, columns=[*columns, *stated, "file_name"]),
        pd.DataFrame(rejected, columns=[*columns, "reason", "line", "table"]),
        pd.DataFrame(timed, columns=["path", "word", "start", "end"]),
    )
    listed = results.rejected.astype(object).where(results.rejected.notna(), "")
    outputs.write_for_spreadsheet(folder / rejections.NAME, listed)
    outputs.write_csv(folder / WORDS, results.words)
    outputs.write_csv(folder / SEGMENTS, results.segments)
    if not kept:
        raise InputError(
            f"No segment is left, mostly for this reason: {results.rejected['reason'].mode()[0]}. "
            f"See {folder / rejections.NAME}. Check that each transcript is its recording's, that "
            "MODEL knows the language, and MAX_SECONDS and MIN_CONFIDENCE."
        )
    _report(results)
    outcomes = recordings.assign(reason=[alignment.reason for alignment in alignments])
    labelled = outcomes[outcomes["reason"] != rejected_rows.UNLABELLED]
    rejected_rows.check(labelled, "TABLE or AUDIO_DIR", max_rejected)
    return results


def _saved_in(resume_from: str) -> list[Path]:
    folders = paths.all_matches(resume_from, "RESUME_FROM")
    saved = [place for folder in folders for place in paths.nearest(folder, SAVED)]
    if folders and not saved:
        raise InputError(
            f"{resume_from} has no {SAVED} folder. Set RESUME_FROM to the OUTPUT_DIR of an earlier "
            "run of this notebook, or clear it."
        )
    return saved


def _save(alignment: Alignment, path: Path) -> None:
    words = alignment.words.astype(object).where(alignment.words.notna(), None).to_dict("list")
    content = alignment._asdict() | {"words": words, "format_version": FORMAT_VERSION}
    outputs.write_json(path, content, indent=None)


def _load(path: Path) -> Alignment:
    content = json_files.read_object(path, "RESUME_FROM and OUTPUT_DIR")
    json_files.check_version(content.pop("format_version", None), FORMAT_VERSION, path)
    words = pd.DataFrame(content.pop("words"))
    return Alignment(words.astype(dict.fromkeys(words.filter(_TIMES), float)), **content)


def _pieces(
    transcript: str, alignment: Alignment, max_seconds: float, min_confidence: float
) -> Iterator[dict[str, Any]]:
    """Yield the segments and the rejected stretches in the text's order, and then what it omits."""
    if alignment.reason:
        yield {"sentence": _text(transcript, 0, len(transcript)), "reason": alignment.reason}
        return
    words = alignment.words.assign(segment=-1)
    for first, last in segments.choose(words, max_seconds):
        words.loc[first:last, "segment"] = first
    stretches = itertools.groupby(words.itertuples(), lambda word: (word.segment, word.reason))
    for (segment, reason), members in stretches:
        own = list(members)
        piece = {"sentence": _text(transcript, own[0].first, own[-1].stop), "reason": reason}
        if segment >= 0:
            mean = sum(word.log_probability for word in own) / sum(word.spikes for word in own)
            piece["confidence"] = confidence = round(float(np.exp(mean)), 4)
            piece["reason"] = UNSURE if confidence < min_confidence else ""
            start = own[0].cut_before
            latest = max(round(start + max_seconds - 0.01, 2), own[-1].cut_after)  # Rounded down.
            piece |= {"start": start, "end": min(own[-1].quiet_until, latest)}
        elif not reason:
            piece |= {"start": own[0].start, "end": own[-1].end, "reason": NO_PAUSE}
        yield piece
    for start, end in alignment.omitted:
        yield {"start": start, "end": end, "sentence": "", "reason": OMITTED}


def _text(transcript: str, first: int, stop: int) -> str:
    return " ".join(transcript[first:stop].split())


def _report(results: Results) -> None:
    kept = results.segments["sentence"].str.split().str.len().sum()
    counts = results.rejected["sentence"].map(lambda text: len(text.split()))
    seconds = (results.segments["end"] - results.segments["start"]).sum()
    print(
        f"{SEGMENTS} has {len(results.segments):,} segments, with {kept:,} of the "
        f"{kept + counts.sum():,} words, in {audio.duration(seconds * audio.SAMPLE_RATE)}."
    )
    for reason, sizes in counts.groupby(results.rejected["reason"]):
        print(f"Rejected, {reason}: {len(sizes):,} rows, {sizes.sum():,} words.")
