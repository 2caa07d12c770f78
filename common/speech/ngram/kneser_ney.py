"""Estimate an interpolated modified Kneser-Ney model from sentences, and write it as ARPA.

The method is Chen and Goodman's, with the conventions of KenLM's `lmplz`.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable
from pathlib import Path

from common import outputs
from common.speech.ngram.ngrams import END, START, UNKNOWN

Ngram = tuple[str, ...]
_FALLBACK = (0.0, 0.5, 1.0, 1.5)


def write(sentences: Iterable[str], order: int, path: Path) -> list[int]:
    """Write the model, and return how many n-grams it has of each order."""
    levels = _adjusted_counts(sentences, order)
    levels[0][(UNKNOWN,)] += 0
    probabilities: list[dict[Ngram, float]] = []
    backoffs: dict[Ngram, float] = {}
    for counts in levels:
        taken = discounts(counts.values())
        totals: dict[Ngram, float] = defaultdict(float)
        freed: dict[Ngram, float] = defaultdict(float)
        for ngram, count in counts.items():
            totals[ngram[:-1]] += count
            freed[ngram[:-1]] += taken[min(count, 3)]
        # What the discounts take from a context is shared out by the next shorter one.
        backoffs |= {context: freed[context] / total for context, total in totals.items()}
        shorter: dict[Ngram, float] = probabilities[-1] if probabilities else {(): 1 / len(counts)}
        probabilities.append(
            {
                ngram: (count - taken[min(count, 3)]) / totals[ngram[:-1]]
                + backoffs[ngram[:-1]] * shorter[ngram[1:]]
                for ngram, count in counts.items()
            }
        )
    probabilities[0][(START,)] = 1e-99  # It is only ever a context.

    with (
        outputs.replacing(path) as partial,
        partial.open("w", encoding="utf-8", newline="") as file,
    ):
        file.write("\\data\\\n")
        file.writelines(f"ngram {n}={len(level)}\n" for n, level in enumerate(probabilities, 1))
        for n, level in enumerate(probabilities, 1):
            file.write(f"\n\\{n}-grams:\n")
            for ngram, probability in level.items():
                backoff = f"\t{math.log10(backoffs[ngram]):.7f}" if ngram in backoffs else ""
                file.write(f"{math.log10(probability):.7f}\t{' '.join(ngram)}{backoff}\n")
        file.write("\n\\end\\\n")
    return [len(level) for level in probabilities]


def discounts(counts: Iterable[int]) -> tuple[float, ...]:
    """Return what to take from a count of 0, 1, 2, and 3 or more.

    They are estimated from how many n-grams occur once to four times. A tiny or repetitive
    corpus gives none, or impossible ones, and gets fixed ones in their place.

    Example:
        >>> discounts([1, 1, 1, 1, 2, 2, 3, 4]), discounts([1, 1])
        ((0.0, 0.5, 1.25, 1.0), (0.0, 0.5, 1.0, 1.5))
    """
    times = Counter(counts)
    if not (times[1] and times[2] and times[3]):
        return _FALLBACK
    ratio = times[1] / (times[1] + 2 * times[2])
    found = [count - (count + 1) * ratio * times[count + 1] / times[count] for count in (1, 2, 3)]
    return (
        (0.0, *found)
        if all(0 < each <= count for count, each in enumerate(found, 1))
        else _FALLBACK
    )


def _adjusted_counts(sentences: Iterable[str], order: int) -> list[Counter[Ngram]]:
    """Count the longest n-grams, and for shorter ones, the different words seen before them."""
    levels: list[Counter[Ngram]] = [Counter() for _ in range(order)]
    for sentence in sentences:
        own = (UNKNOWN if word in (START, END) else word for word in sentence.split())
        words = (START, *own, END)
        for stop in range(2, len(words) + 1):
            # One that is shorter than the order begins a sentence, and has no word before it.
            ngram = words[max(stop - order, 0) : stop]
            levels[len(ngram) - 1][ngram] += 1
    for size in reversed(range(1, order)):
        levels[size - 1].update(ngram[1:] for ngram in levels[size])
    return [level for level in levels if level]
