"""Group aligned words into segments that start and end in pauses, and lose the fewest words."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

_LOST_WORD = 10.0  # Costs more than any cut.
_SHORT_SECONDS, _SHORT_COST = 1.5, 2.0
_LONGEST_GAP_SECONDS = 2.0  # Music, or a voice that the model cannot hear, may fill a longer one.


def choose(words: pd.DataFrame, max_seconds: float) -> Iterator[tuple[int, int]]:
    """Yield the first and the last word of each segment.

    Args:
        words: From `pauses.mark`, with their times in seconds.
    """
    for _, passage in words.groupby("passage"):
        offset = passage.index[0]
        for first, last in _cheapest(passage, max_seconds):
            yield offset + first, offset + last


def _cheapest(words: pd.DataFrame, max_seconds: float) -> list[tuple[int, int]]:
    """Cut at every sentence's end, and otherwise only where needed, in the longest pauses."""
    starts, ends = words["cut_before"].to_numpy(), words["cut_after"].to_numpy()
    gaps = np.append(words["start"].to_numpy()[1:] - words["end"].to_numpy()[:-1], 0)
    cut_costs = np.where(words["ends_sentence"], -1, 1.5) - np.minimum(gaps, 1.4)

    # For each number of words: the least cost, and where its last segment starts, if it has one.
    costs, firsts = [0.0], [-1]
    openings: list[int] = []
    for last, end in enumerate(ends):
        if not np.isnan(starts[last]):
            openings.append(last)
        options = [(costs[last] + _LOST_WORD, -1)]
        if not np.isnan(end):
            openings = [first for first in openings if end - starts[first] <= max_seconds]
            for first in openings:
                shortness = _SHORT_COST if end - starts[first] < _SHORT_SECONDS else 0
                options.append((costs[first] + cut_costs[last] + shortness, first))
        cost, first = min(options)
        costs.append(cost)
        firsts.append(first)
        if gaps[last] > _LONGEST_GAP_SECONDS:
            openings = []

    chosen, count = [], len(ends)
    while count:
        if firsts[count] < 0:
            count -= 1
        else:
            chosen.append((firsts[count], count - 1))
            count = firsts[count]
    return chosen[::-1]
