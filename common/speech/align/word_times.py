"""Give each word of a transcript its frames, or the reason why it has none."""

import unicodedata

import numpy as np
import pandas as pd
import regex

from common.speech import transcripts
from common.speech.align import band, viterbi
from common.speech.normalise import spelling
from common.speech.vocabulary import Vocabulary

NOT_HEARD = "not heard in the recording"
OTHER_RECORDING = "the transcript does not match the recording"

# Scripts that have no spaces are parted at their full-width punctuation.
_WORD = regex.compile(
    rf"(?:(?i:{spelling.NOISE_TAG.pattern})|[^\s。！？，、；])+[。！？，、；]*|\S+"
)
_SENTENCE_END = regex.compile(r"[\p{Sentence_Terminal}…]\p{P}*$")
# The score for leaving the text or returning to it. Most flaws are whole sentences.
_DETOUR, _DETOUR_AT_SENTENCE = -12.0, -6.0
_WAIT = -0.2  # For a blank frame inside a word, or its letters could be strewn over a pause.
_STRAY_LETTERS = 4  # So many between two words are omitted speech, however faintly heard.
_FEWEST_LETTERS = 16  # Between two flaws, fewer may match by chance.
_LEAST_MATCHED = 0.3  # Of the text's letters, or else of the recording's.
_LETTERS_PER_CHARACTER = 12  # The most that a number takes to say.


def split(transcript: str, tokens: Vocabulary) -> pd.DataFrame:
    """Return each word's `first` and `stop` in the text, its `labels`, and if it `ends_sentence`.

    What is not spoken, such as a dash or a noise tag, belongs to the word beside it.
    """
    matches = list(_WORD.finditer(transcript))
    written = list({match[0]: None for match in matches})
    spoken = transcripts.normalise(written, tokens.language, workers=1).sentences
    is_letter = letters_of(tokens)
    labels = {
        word: [viterbi.ANY]
        if lacking or any(map(str.isdigit, said))  # Digits are said as words, whatever the tokens.
        else [token for token in tokens.encode(said) if is_letter[token]]
        for word, said, lacking in zip(written, spoken, tokens.unspelled(spoken), strict=True)
    }
    rows: list[list] = []
    first = None
    for match in matches:
        after_word = transcript[rows[-1][1] : match.start()] if rows and first is None else "\n"
        opens = "\n" in after_word or unicodedata.category(match[0][0]) == "Pi"
        if not (labels[match[0]] or opens):
            rows[-1][1] = match.end()
            continue
        first = match.start() if first is None else first
        if rows and labels[match[0]] == rows[-1][2] == [viterbi.ANY]:  # Nothing tells them apart.
            first = rows.pop()[0]
        if labels[match[0]]:
            rows.append([first, match.end(), labels[match[0]]])
            first = None
    if rows:
        rows[-1][1] = matches[-1].end()
    words = pd.DataFrame(rows, columns=["first", "stop", "labels"])
    following = [*words["first"][1:], len(transcript)]
    words["ends_sentence"] = [
        bool(_SENTENCE_END.search(transcript[first:stop])) or "\n" in transcript[stop:after]
        for first, stop, after in zip(words["first"], words["stop"], following, strict=False)
    ]
    return words


def letters_of(tokens: Vocabulary) -> np.ndarray:
    """Return which tokens are sounds, and not the blank, the space or punctuation."""
    return np.array([bool(spelling.SPOKEN.search(piece)) for piece in tokens.pieces])


def find(words: pd.DataFrame, frames: viterbi.Frames) -> pd.DataFrame:
    """Add each word's `reason` to those of `split`, and if that is empty, where it is said.

    It then has a `start` and an `end` in frames, and the `log_probability` of the `spikes` that
    write its letters. The words of one `passage` have no flaw between them.
    """
    at_sentence = np.array([True, *words["ends_sentence"][:-1], True])
    detours = np.where(at_sentence, _DETOUR_AT_SENTENCE, _DETOUR).tolist()
    lattice = viterbi.Lattice.of(words["labels"].tolist(), detours, _WAIT)
    path = viterbi.best_path(frames, lattice, *band.around_anchors(frames, lattice))

    emitted = lattice.emits[path]
    is_new_letter = frames.starts_letter
    times = np.flatnonzero((emitted >= 0) | ((emitted == viterbi.ANY) & (frames.heard >= 0)))
    tokens = np.where(emitted >= 0, emitted, frames.heard)[times]
    spikes = pd.DataFrame(
        {
            "word": lattice.offs.searchsorted(path[times]) - 1,
            "frame": times,
            "score": frames.logits[times, tokens] - frames.totals[times],
            "is_new": is_new_letter[times],
            "detours": np.cumsum(emitted == viterbi.OFF)[times],
        }
    )
    said = spikes.groupby("word").agg(
        start=("frame", "min"),
        end=("frame", "max"),
        log_probability=("score", "sum"),
        spikes=("frame", "size"),
        heard=("is_new", "sum"),
        detours=("detours", "first"),
    )
    said["end"] += 1
    # A number stands for any speech, so it would hide an omitted sentence beside it.
    is_number = words["labels"].str[0] == viterbi.ANY
    most = (_LETTERS_PER_CHARACTER * (words["stop"] - words["first"])).where(is_number, np.inf)
    said = said[said["heard"] <= most[said.index]]
    counts = np.cumsum([0, *is_new_letter])
    strays = counts[said["start"]] - counts[said["end"].shift(fill_value=0)]
    follows = (said["detours"].diff() == 0) & (said.index.to_series().diff() == 1)
    follows &= strays < _STRAY_LETTERS
    said["passage"] = (~follows).cumsum()

    letters = words["labels"].str.len().mask(is_number, 0)
    if not (len(said) == len(words) and said["passage"].max() == 1):
        sizes = letters[said.index].groupby(said["passage"]).transform("sum")
        said = said[sizes >= _FEWEST_LETTERS]
    matched, reason = letters[said.index].sum(), NOT_HEARD
    if matched <= _LEAST_MATCHED * min(letters.sum(), is_new_letter.sum()):
        said, reason = said[:0], OTHER_RECORDING
    words = words.drop(columns="labels").join(said.drop(columns=["heard", "detours"]))
    return words.assign(reason=np.where(words["passage"].isna(), reason, ""))


def omitted(words: pd.DataFrame, frames: viterbi.Frames) -> np.ndarray:
    """Return the start and end of each stretch of speech outside the passages of `find`."""
    passages = words.groupby("passage").agg(start=("start", "min"), end=("end", "max"))
    heard = np.flatnonzero(frames.heard >= 0)
    outside = np.split(heard, heard.searchsorted(passages.to_numpy().ravel()))[::2]
    is_new = frames.starts_letter
    spans = [(part[0], part[-1] + 1) for part in outside if is_new[part].sum() >= _STRAY_LETTERS]
    return np.array(spans, int).reshape(-1, 2)
