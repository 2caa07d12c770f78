"""Score as one word those that the speech model writes alike, such as `The` and `the`.

A word's probability is the sum over its variants. Each earlier word may have been any of its own
variants too, and those readings count by their probabilities, as in the forward algorithm.
"""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from common.speech.ngram import ngrams
from common.speech.ngram.ngrams import kernel

EXTRA_CONTEXT = 2  # Words before an n-gram's reach still tell which variant it starts with.
_MAX_READINGS = 16


class Variants(NamedTuple):
    """The sorted hashes of words that have any. Word n's are `members[starts[n] : stops[n]]`."""

    words: np.ndarray
    starts: np.ndarray
    stops: np.ndarray
    members: np.ndarray


def group(spellings: Iterable[str], hashes: Iterable[int]) -> Variants:
    """Return the groups of a language model's words that have one spelling."""
    alike = defaultdict(list)
    for spelling, word in zip(spellings, hashes, strict=True):
        alike[spelling].append(word)
    groups = [words for words in alike.values() if len(words) > 1]
    members = np.array([word for words in groups for word in words], np.uint64)
    sizes = np.array(list(map(len, groups)), np.int64)
    order = members.argsort()
    stops = sizes.cumsum().repeat(sizes)
    return Variants(members[order], (stops - sizes.repeat(sizes))[order], stops[order], members)


@kernel
def of(variants: Variants, word: Any) -> np.ndarray:
    """Return the hashes of all that are spelled as `word` is, its own among them."""
    at = np.searchsorted(variants.words, word)
    if at < len(variants.words) and variants.words[at] == word:
        return variants.members[variants.starts[at] : variants.stops[at]]
    return np.full(1, word, np.uint64)


@kernel
def score(table: ngrams.Table, variants: Variants, recent: np.ndarray, word: Any) -> float:
    """Return what `ngrams.score` does, for all the variants of `word` and `recent` together."""
    if not len(variants.words):
        return ngrams.score(table, recent, word)
    readings, shares, total = np.zeros((1, len(recent)), np.uint64), np.ones(1), 1.0
    for place in range(np.count_nonzero(recent) - 1, -2, -1):  # The oldest first, and `word` last.
        choices = of(variants, recent[place] if place >= 0 else word)
        joint = np.empty(len(shares) * len(choices))
        for number in range(len(joint)):
            reading, choice = divmod(number, len(choices))
            log10 = ngrams.score(table, readings[reading], choices[choice])
            joint[number] = shares[reading] * 10.0 ** max(log10, -300.0)
        total = joint.sum()
        if place < 0:
            break
        kept = np.argsort(joint)[-_MAX_READINGS:]
        longer = np.empty((len(kept), len(recent)), np.uint64)
        for row, number in enumerate(kept):
            longer[row, 0] = choices[number % len(choices)]
            longer[row, 1:] = readings[number // len(choices), :-1]
        readings, shares = longer, joint[kept] / joint[kept].sum()
    return float(np.log10(total))
