"""Give each word one spelling, and report what that changed.

Bengali can be typed in several ways that look alike. Left alone, the model would have
to guess the typist's, and the WER would count a wrong guess as an error.
"""

import functools
import unicodedata
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import pandas as pd
import regex

from common import progress
from common.data import parallel
from common.speech import languages
from common.speech.normalise import spelling
from common.speech.vocabulary import Vocabulary

__all__ = ["as_scored", "character_counts", "code_points", "language_of", "normalise"]

# All that the Bengali normaliser is shown: runs of its own script, with any punctuation that starts
# or ends the word. It would delete other scripts, the separators between two runs, and a per cent.
_MARKS = rf"[^\P{{P}}{spelling.SPOKEN_MARKS}]+"
_BENGALI = regex.compile(
    rf"((?:^{_MARKS})?[\u0980-\u09f1][\u0980-\u09f1\u200c\u200d]*(?:{_MARKS}$)?)"
)
_FOREIGN = regex.compile(r"[[\p{L}\p{N}]--[\u0980-\u09ff]]", regex.V1)


class Normalised(NamedTuple):
    """The new sentences, and a table of the words that changed or could not be normalised."""

    sentences: list[str]
    changes: pd.DataFrame


@progress.waiting("Normalising the transcripts")
def normalise(sentences: Sequence[str], language: str, workers: int = 0) -> Normalised:
    """Normalise `sentences`, handling each distinct word once.

    Text takes Unicode's NFC form, and loses its noise tags and runs of white space. In Bengali
    (`bn`), the words in that script go through bnunicodenormalizer.
    """
    tags = Counter(tag for sentence in sentences for tag in spelling.NOISE_TAG.findall(sentence))
    sentences = list(map(spelling.without_tags, sentences)) if tags else sentences
    counts = Counter(word for sentence in sentences for word in sentence.split())
    bengali = is_bengali(language)
    if bengali:
        results = parallel.ordered_map(_bengali_word, counts, workers=workers, chunk_size=2000)
    else:
        results = (unicodedata.normalize("NFC", word) for word in counts)
    spellings = dict(zip(counts, results, strict=True))
    changes = [
        (word, new, counts[word], outcome)
        for word, new in spellings.items()
        if (outcome := _outcome(word, new, bengali))
    ]
    changes += [(tag, "", count, "noise tag, removed") for tag, count in tags.items()]
    table = pd.DataFrame(changes, columns=["word", "normalised", "count", "outcome"])
    return Normalised(
        [" ".join(filter(None, map(spellings.get, text.split()))) for text in sentences],
        table.sort_values("count", ascending=False, kind="stable", ignore_index=True),
    )


def as_scored(sentences: Sequence[str], tokens: Vocabulary, language: str) -> list[str]:
    """Return `sentences` as training sees them: normalised, in the vocabulary's own spelling."""
    tokens = tokens.for_language(language)
    return [tokens.clean(sentence) for sentence in normalise(sentences, language).sentences]


def language_of(tokens: Vocabulary) -> str:
    """Return the language that is stored with a model, or `und`, for undetermined.

    Without one, it is `bn` if the letters as a whole are Bengali's, and not Assamese's.
    """
    letters = Counter(piece for piece in tokens.pieces if piece.isalpha())
    is_bengali = "র" in letters and languages.is_evidently_bengali(letters)
    return "bn" if tokens.language == languages.UNDETERMINED and is_bengali else tokens.language


def is_bengali(language: str) -> bool:
    """Return whether a language code, such as `bn` or `bn-BD`, means Bengali."""
    return languages.code_of(language) == "bn"


def has_words(text: str) -> bool:
    """Return whether there is anything in `text` that could be spoken."""
    return any(character.isalnum() for character in text)


def character_counts(sentences: Sequence[str]) -> pd.DataFrame:
    """Return each character but the space, with its Unicode name, commonest first."""
    counts: Counter[str] = Counter()
    for sentence in sentences:
        counts.update(sentence.replace(" ", ""))
    return pd.DataFrame(
        [(char, unicodedata.name(char, "?"), count) for char, count in counts.most_common()],
        columns=["character", "name", "count"],
    )


def code_points(word: str) -> str:
    """Spell out `word`, to show how two words that look alike differ.

    Example:
        >>> code_points("কো")
        '0995 09CB'
    """
    return " ".join(f"{ord(character):04X}" for character in word)


@functools.cache
def _normaliser() -> Any:
    import bnunicodenormalizer

    return bnunicodenormalizer.Normalizer()


def _bengali_word(word: str) -> str:
    # Splitting on a captured pattern puts the Bengali runs at the odd places.
    return "".join(
        _normaliser()(part)["normalized"] or "" if place % 2 else unicodedata.normalize("NFC", part)
        for place, part in enumerate(_BENGALI.split(spelling.with_dandas(word)))
    )


def _outcome(word: str, new: str, bengali: bool) -> str | None:
    if not new:
        return "removed"
    if bengali and _FOREIGN.search(word):
        return "not Bengali, kept"
    return "respelled" if new != word else None
