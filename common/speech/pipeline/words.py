"""Work on each distinct word of a corpus once: a million transcripts have far fewer."""

import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Sequence

import numpy as np
import pyarrow
import pyarrow.compute

from common.speech.raw import spelling


class Words:
    """Texts cut at their spaces. One whose spelling rules reach across a space stays whole.

    Attributes:
        distinct: The parts, in the order of their first use.
    """

    def __init__(self, texts: Iterable[str], *, can_cut: bool = True) -> None:
        whole = pyarrow.array(list(texts), pyarrow.large_string())
        pattern = spelling.SPANS_WORDS if can_cut else ""
        stays = pyarrow.compute.match_substring_regex(whole, pattern)
        parts = pyarrow.compute.if_else(
            stays,
            pyarrow.compute.split_pattern(whole, " ", max_splits=0),
            pyarrow.compute.split_pattern(whole, " "),
        )
        numbered = parts.flatten().dictionary_encode()
        self.distinct: list[str] = numbered.dictionary.to_pylist()
        self._numbers, self._starts = numbered.indices.to_numpy(), parts.offsets.to_numpy()

    def count(self, found_in: Callable[[str], Iterable[str]]) -> Counter[str]:
        """Count what is `found_in` each part, over all of that part's uses."""
        counts: Counter[str] = Counter()
        for part, uses in zip(self.distinct, np.bincount(self._numbers).tolist(), strict=True):
            for each in found_in(part):
                counts[each] += uses
        return counts

    def joined(self, ids: Sequence[Sequence[int]], gap: Sequence[int]) -> pyarrow.ListArray:
        """Return each text's ids, given those of `distinct`. `gap` follows each part with any."""
        lengths = np.array([len(own) + len(gap) if own else 0 for own in ids], np.int64)
        flat = itertools.chain.from_iterable(each for own in ids if own for each in (own, gap))
        table = _lists(np.append(0, lengths.cumsum()), np.fromiter(flat, np.int32))
        ends = np.append(0, lengths[self._numbers].cumsum())
        return _lists(ends[self._starts], table.take(self._numbers).flatten())


def _lists(offsets: np.ndarray, values: object) -> pyarrow.ListArray:
    return pyarrow.LargeListArray.from_arrays(offsets, values)
