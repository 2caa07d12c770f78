"""Work on each distinct word of a corpus once: a million transcripts have far fewer."""

import itertools
import re
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, TypeVar

import numpy as np
import pyarrow
import pyarrow.compute

from common.speech.normalise import spelling

Result = TypeVar("Result")

_WORTH_KEEPING = 100_000
_BETWEEN = "\0"
_NEEDS_OWN_CALL = re.compile(f"{spelling.SPANS_WORDS}|{_BETWEEN}")


class Words:
    """Texts cut at their spaces. One whose spelling rules reach across a space stays whole.

    Attributes:
        distinct: The parts, in the order of their first use.
    """

    def __init__(self, texts: list[str], can_cut: bool) -> None:
        self.source, self._results = (texts, can_cut), dict[Hashable, Any]()
        whole = pyarrow.array(texts, pyarrow.large_string())
        pattern = spelling.SPANS_WORDS if can_cut else ""
        stays = pyarrow.compute.match_substring_regex(whole, pattern)
        cut = [pyarrow.compute.split_pattern(whole, " ", max_splits=most) for most in (0, None)]
        parts = pyarrow.compute.if_else(stays, *cut)
        numbered = parts.flatten().dictionary_encode()
        self.distinct: list[str] = numbered.dictionary.to_pylist()
        self._numbers, self._starts = numbered.indices.to_numpy(), parts.offsets.to_numpy()

    def once(self, key: Hashable, work: Callable[[], Result]) -> Result:
        """Return the result of `work` on these words, which `key` identifies."""
        if key not in self._results:
            self._results[key] = work()
        return self._results[key]

    def uses(self) -> list[int]:
        """Return how often each of `distinct` is used."""
        return np.bincount(self._numbers).tolist()

    def joined(self, ids: Sequence[Sequence[int]], gap: Sequence[int]) -> pyarrow.ListArray:
        """Return each text's ids, given those of `distinct`. `gap` follows each part with any."""
        lengths = np.array(
            [len(word_ids) + len(gap) if word_ids else 0 for word_ids in ids], np.int64
        )
        flat = itertools.chain.from_iterable(
            piece for word_ids in ids if word_ids for piece in (word_ids, gap)
        )
        table = _lists(np.append(0, lengths.cumsum()), np.fromiter(flat, np.int32))
        ends = np.append(0, lengths[self._numbers].cumsum())
        return _lists(ends[self._starts], table.take(self._numbers).flatten())


_latest: Words | None = None


def of(texts: Iterable[str], *, can_cut: bool = True) -> Words:
    """Return the words of `texts`. A notebook asks four times, so the last large result is kept."""
    global _latest
    source = list(texts), can_cut
    words = _latest if _latest and _latest.source == source else Words(*source)
    if len(source[0]) >= _WORTH_KEEPING:
        _latest = words
    return words


def each(respell: Callable[[str], str], parts: Sequence[str]) -> list[str]:
    """Return `respell` of each part, from one call for all those that cannot affect another."""
    is_alone = list(map(_NEEDS_OWN_CALL.search, parts))
    others = [part for part, alone in zip(parts, is_alone, strict=True) if not alone]
    together = map(str.strip, respell(f" {_BETWEEN} ".join(others)).split(_BETWEEN))
    return [
        respell(part) if alone else next(together)
        for part, alone in zip(parts, is_alone, strict=True)
    ]


def _lists(offsets: np.ndarray, values: object) -> pyarrow.ListArray:
    return pyarrow.LargeListArray.from_arrays(offsets, values)
