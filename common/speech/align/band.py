"""Bound the search by anchors: four letters that the model heard just as the text has them."""

import numpy as np

from common.speech.align import viterbi
from common.speech.ngram.ngrams import kernel

_ANCHOR_LETTERS = 4
_MOST_MATCHES = 32  # Of one anchor's places in the text, only the nearest are tried.
# Some anchors match by chance, so the band reaches past this many, and then some words more.
_SPARE_ANCHORS, _SPARE_WORDS = 24, 20
MEAN_STATES = 2048  # The most that the band has for a frame, on average.


def around_anchors(
    frames: viterbi.Frames, lattice: viterbi.Lattice
) -> tuple[np.ndarray, np.ndarray]:
    """Return each frame's first state, and the one after its last. A path always lies within."""
    num_frames, num_states = len(frames.heard), len(lattice.emits)
    spikes = np.flatnonzero(frames.starts_letter)
    letters = np.flatnonzero(lattice.emits >= 0)
    heard_at, written_at = anchors(frames.heard[spikes], lattice.emits[letters])
    times = np.concatenate([[-1], spikes[heard_at], [num_frames]])
    states = np.concatenate([[0], letters[written_at], [num_states]])

    passed = times.searchsorted(np.arange(num_frames))
    lows = states[np.maximum(passed - 1 - _SPARE_ANCHORS, 0)]
    highs = states[np.minimum(passed + _SPARE_ANCHORS, len(states) - 1)]
    # Only long stretches without anchors are too wide, and the text is not said in those.
    widest = num_states
    while np.minimum(highs - lows, widest).sum() > MEAN_STATES * num_frames:
        widest //= 2
    middle = np.interp(np.arange(num_frames), times, states)
    is_wide = highs - lows > widest
    lows = np.where(is_wide, np.maximum(lows, middle - widest / 2), lows)
    highs = np.where(is_wide, np.minimum(highs, middle + widest / 2), highs)
    lows, highs = np.maximum.accumulate(lows), np.minimum.accumulate(highs[::-1])[::-1]

    # Whole words, overlapping from frame to frame, leave a way through the `off` states.
    edges = np.concatenate([[0], lattice.offs[1:-1], [num_states]])
    first = np.maximum(edges.searchsorted(lows) - _SPARE_WORDS, 0)
    first[0] = 0
    last = np.maximum(edges.searchsorted(highs), [*first[1:], len(edges)]) + _SPARE_WORDS
    return edges[first], edges[np.minimum(last, len(edges) - 1)]


def anchors(heard: np.ndarray, written: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the places in each of the longest chain of anchors that is in order in both.

    Example:
        >>> anchors(np.array([9, 1, 2, 3, 4, 5]), np.array([1, 2, 3, 4, 5, 6]))
        (array([1, 2]), array([0, 1]))
    """
    if min(len(heard), len(written)) < _ANCHOR_LETTERS:
        return np.zeros(0, int), np.zeros(0, int)
    view = np.lib.stride_tricks.sliding_window_view
    grams = [view(letters, _ANCHOR_LETTERS) for letters in (heard, written)]
    ids = np.unique(np.concatenate(grams), axis=0, return_inverse=True)[1].ravel()
    size = len(grams[1])
    wanted = ids[:-size] * size
    index = np.sort(ids[-size:] * size + np.arange(size))  # By anchor, and then by place.

    expected = wanted + np.arange(len(wanted)) * size // len(wanted)
    nearest = index.searchsorted(expected)
    first = np.maximum(index.searchsorted(wanted), nearest - _MOST_MATCHES // 2)
    stop = np.minimum(index.searchsorted(wanted + size), nearest + _MOST_MATCHES // 2)
    counts = stop - first
    heard_at = np.repeat(np.arange(len(wanted)), counts)
    # Each anchor's places descend, so that a rising chain takes at most one of them.
    ranks = np.arange(len(heard_at)) - (np.cumsum(counts) - counts)[heard_at]
    written_at = index[stop[heard_at] - 1 - ranks] % size
    chain = _longest_rising(written_at)
    return heard_at[chain], written_at[chain]


@kernel
def _longest_rising(values: np.ndarray) -> np.ndarray:
    """Return the places of a longest increasing subsequence, by patience sorting."""
    tops, holders, parents = np.empty_like(values), np.empty_like(values), np.empty_like(values)
    length = 0
    for place in range(len(values)):
        pile = np.searchsorted(tops[:length], values[place])
        tops[pile], holders[pile] = values[place], place
        parents[place] = holders[pile - 1] if pile else -1
        length = max(length, pile + 1)
    for pile in range(length - 1, 0, -1):
        holders[pile - 1] = parents[holders[pile]]
    return holders[:length]
