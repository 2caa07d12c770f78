"""Find the likeliest path through a CTC lattice that may leave its transcript and come back.

Each word has these states, in order:

    off  gap  letter  blank  letter  ...  letter

`gap` is the blank between two words. In `off`, the frames are speech that the text omits, and the
path may jump to any later word's `off`, which skips text that nobody says. Spaces have no state,
since models are careless about them: a frame that writes no letter counts as a blank.
"""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import scipy.special

from common.speech.ngram.ngrams import kernel

# What a state emits, if not a token. ANY is a word that has no spelling, such as a number.
BLANK, OFF, ANY = -1, -2, -3
# These are log-probabilities. A true text scores above the first with even a weak model.
OFF_LETTER, ANY_LETTER = -3.5, -3.0
FLOOR = -8.0  # No frame costs more, so a confident mishearing does not outweigh its word.
_LONGEST_STEP, _JUMP = 3, 4
_BLOCK_FRAMES = 4096


class Frames(NamedTuple):
    """A recording's logits, and what the search reads of each frame.

    Attributes:
        totals: What to take from a frame's logits to get log-probabilities.
        others: The log-probabilities of `BLANK`, `OFF` and `ANY`, shape `(frames, 3)`.
        heard: The likeliest letter, or `BLANK` if none is likelier than that.
    """

    logits: np.ndarray
    totals: np.ndarray
    others: np.ndarray
    heard: np.ndarray

    @property
    def starts_letter(self) -> np.ndarray:
        """Whether each frame is the first of a letter that is heard."""
        return (self.heard >= 0) & (np.diff(self.heard, prepend=BLANK) != 0)

    @classmethod
    def of(cls, logits: np.ndarray, is_letter: np.ndarray) -> "Frames":
        """Summarise `(frames, tokens)` logits a block at a time, since they may be on disk."""
        parts = []
        for start in range(0, len(logits), _BLOCK_FRAMES):
            block = np.asarray(logits[start : start + _BLOCK_FRAMES], np.float64)
            totals = scipy.special.logsumexp(block, axis=1)
            blank = scipy.special.logsumexp(block[:, ~is_letter], axis=1) - totals
            letters = np.where(is_letter, block, -np.inf)
            best = letters.max(axis=1) - totals
            others = np.maximum(blank[:, None], best[:, None] + [-np.inf, OFF_LETTER, ANY_LETTER])
            parts.append((totals, others, np.where(best > blank, letters.argmax(axis=1), BLANK)))
        return cls(np.asarray(logits), *map(np.concatenate, zip(*parts, strict=True)))


class Lattice(NamedTuple):
    """The states of a transcript. The path is in the first of them before the first frame.

    Attributes:
        emits: Each state's token, `BLANK`, `OFF` or `ANY`.
        steps: The score for entering it from 0 to 3 states back, shape `(states, 4)`.
        offs: The `off` state of each word, and the one after the last word.
    """

    emits: np.ndarray
    steps: np.ndarray
    offs: np.ndarray

    @classmethod
    def of(
        cls, words: Sequence[Sequence[int]], detours: Sequence[float], wait: float = 0
    ) -> "Lattice":
        """Lay out the states of `words`, each of which has at least one label.

        Args:
            detours: The score for leaving the text, or returning to it, before each word and
                after the last.
            wait: The score for each further blank inside a word.
        """
        never = -np.inf
        emits, steps, offs = [BLANK], [(never, never, never, never)], []
        for labels, detour in zip([*words, []], detours, strict=True):
            previous = emits[-1]
            offs.append(len(emits))
            emits += [OFF, BLANK]
            steps += [(0, detour, never, never), (0, never, 0, never)]
            if labels:  # Only a blank tells two equal letters from one long one.
                emits.append(labels[0])
                steps.append((0, 0, detour, never if labels[0] == previous else 0))
            for before, label in itertools.pairwise(labels):
                emits += [BLANK, label]
                steps += [(wait, 0, never, never), (0, 0, never if label == before else 0, never)]
        return cls(np.array(emits), np.array(steps, np.float32), np.array(offs))


def best_path(frames: Frames, lattice: Lattice, lows: np.ndarray, highs: np.ndarray) -> np.ndarray:
    """Return each frame's state. Frame `t` is in one from `lows[t]` to before `highs[t]`.

    The time and the memory, one byte a cell, go with the area of that band.
    """
    jumps = np.zeros(len(lattice.emits), np.int64)
    jumps[lattice.offs[1:]] = lattice.offs[:-1]
    starts = np.cumsum([0, *(highs - lows)])
    return _search(*frames[:3], lattice.emits, lattice.steps, jumps, lows, highs, starts)


@kernel
def _search(
    logits: np.ndarray,
    totals: np.ndarray,
    others: np.ndarray,
    emits: np.ndarray,
    steps: np.ndarray,
    jumps: np.ndarray,
    lows: np.ndarray,
    highs: np.ndarray,
    starts: np.ndarray,
) -> np.ndarray:
    before, now = np.zeros(len(emits)), np.zeros(len(emits))
    choices = np.zeros(starts[-1], np.int8)
    low, high = 0, 1
    for frame in range(len(lows)):
        for state in range(lows[frame], highs[frame]):
            best, choice = -np.inf, 0
            for step in range(max(state - high + 1, 0), min(state - low, _LONGEST_STEP) + 1):
                score = before[state - step] + steps[state, step]
                if score > best:
                    best, choice = score, step
            token = emits[state]
            if token >= 0:
                best += max(logits[frame, token] - totals[frame], FLOOR)
            else:
                best += max(others[frame, -1 - token], FLOOR)
            if jumps[state] >= max(lows[frame], 1) and now[jumps[state]] > best:
                best, choice = now[jumps[state]], _JUMP
            now[state], choices[starts[frame] + state - lows[frame]] = best, choice
        before, now, low, high = now, before, lows[frame], highs[frame]

    path = np.zeros(len(lows), np.int64)
    state = len(emits) - 3 + int(np.argmax(before[-3:]))  # The last letter, or a state after it.
    for frame in range(len(lows) - 1, -1, -1):
        while choices[starts[frame] + state - lows[frame]] == _JUMP:
            state = jumps[state]
        path[frame] = state
        state -= choices[starts[frame] + state - lows[frame]]
    return path
