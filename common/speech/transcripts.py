"""Give each word one spelling, and report what that changed.

Bengali can be typed in several ways that look alike. Left alone, the model would have
to guess the typist's, and the WER would count a wrong guess as an error.
"""

import functools
import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import pandas as pd

from common.data import parallel
from common.speech.vocabulary import Vocabulary

__all__ = ["as_scored", "character_counts", "code_points", "language_of", "normalise"]

# Letters and digits of other scripts. The normaliser deletes them, but the audio says them.
_FOREIGN = re.compile(r"((?:[^\W_\u0980-\u09ff][\u0300-\u036f]*)+)")


class Normalised(NamedTuple):
    """The new sentences, and a table of the words that changed or could not be normalised."""

    sentences: list[str]
    changes: pd.DataFrame


def normalise(sentences: Sequence[str], language: str, workers: int = 0) -> Normalised:
    """Normalise `sentences`, handling each distinct word once.

    Bengali (`bn`) goes through bnunicodenormalizer, and any other language through NFC.
    Runs of white space become one space.
    """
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
    table = pd.DataFrame(changes, columns=["word", "normalised", "count", "outcome"])
    return Normalised(
        [" ".join(filter(None, map(spellings.get, text.split()))) for text in sentences],
        table.sort_values("count", ascending=False, kind="stable", ignore_index=True),
    )


def as_scored(sentences: Sequence[str], tokens: Vocabulary, language: str) -> list[str]:
    """Return `sentences` as training sees them: normalised, in the vocabulary's own spelling."""
    return [tokens.clean(sentence) for sentence in normalise(sentences, language).sentences]


def language_of(tokens: Vocabulary) -> str:
    """Return `bn` if a vocabulary can write Bengali, and otherwise `und`, for undetermined."""
    return "bn" if "ক" in tokens.tokens else "und"


def is_bengali(language: str) -> bool:
    """Return whether a language code, such as `bn` or `bn-BD`, means Bengali."""
    return re.split("[-_]", language.strip().lower())[0] in ("bn", "ben", "bengali", "bangla")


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
    # Splitting on a captured pattern puts the foreign runs at the odd places.
    return "".join(
        part if place % 2 or not part else _normaliser()(part)["normalized"] or ""
        for place, part in enumerate(_FOREIGN.split(word))
    )


def _outcome(word: str, new: str, bengali: bool) -> str | None:
    if not new:
        return "removed"
    if bengali and _FOREIGN.search(word):
        return "not Bengali, kept"
    return "respelled" if new != word else None
