"""Find when each word is said, from where the decoder listened as it wrote the word.

This needs no timestamp tokens, which a fine-tuned Whisper has usually forgotten.
"""

import itertools
from collections.abc import Sequence

import numpy as np
import scipy.ndimage

from common.speech import silence
from common.speech.decoding import Word
from common.speech.whisper.tokenizer import Tokenizer

_SMOOTHING = 7  # Frames.
_LONGEST_STOP = 10  # The frames of quiet that a word may hold, as before a p or a t.


def find(
    ids: Sequence[int], attention: np.ndarray, samples: np.ndarray, tokenizer: Tokenizer
) -> list[Word]:
    """Return the words of one window, in order and with a frame each, if it has so many.

    Args:
        ids: Its tokens, without the end.
        attention: From `Whisper.listening`, with a row for each token and then one for the end.
    """
    import librosa

    pieces = tokenizer.pieces(ids)
    firsts = [place for place, piece in enumerate(pieces) if not place or piece[:1].isspace()]
    if not firsts:
        return []
    is_sound = ~silence.is_quiet(silence.levels(samples))
    paid = attention[: len(ids) + 1, : len(is_sound)]
    # Dynamic time warping finds the best path that goes only forwards, through tokens and frames.
    path = librosa.sequence.dtw(C=-scipy.ndimage.median_filter(paid, (1, _SMOOTHING)))[1][::-1]
    edges = path[path[:, 0].searchsorted([*firsts, len(ids)]), 1]
    order = np.arange(len(edges))
    edges = np.minimum(np.maximum.accumulate(edges - order), max(len(is_sound) - order[-1], 0))
    spans = itertools.pairwise((edges + order).tolist())
    tokens = itertools.pairwise([*firsts, len(ids)])
    return [
        Word(text, *_sounding(is_sound, *span))
        for (first, after), span in zip(tokens, spans, strict=True)
        if (text := " ".join(tokenizer.decode(ids[first:after]).split()))
    ]


def spread(text: str, num_frames: int) -> list[Word]:
    """Return the words of `text` in equal shares of the frames, where nothing better is known.

    Example:
        >>> spread("a b", 10)
        [Word(text='a', start=0, stop=5), Word(text='b', start=5, stop=10)]
    """
    words = text.split()
    spans = itertools.pairwise(np.linspace(0, num_frames, len(words) + 1).astype(int).tolist())
    return [Word(word, a, max(b, a + 1)) for word, (a, b) in zip(words, spans, strict=True)]


def _sounding(is_sound: np.ndarray, start: int, stop: int) -> tuple[int, int]:
    """Return the longest sound among a word's frames. The path gives every pause to some word."""
    frames = start + np.flatnonzero(is_sound[start:stop])
    longest = max(np.split(frames, np.flatnonzero(np.diff(frames) > _LONGEST_STOP) + 1), key=len)
    return (int(longest[0]), int(longest[-1]) + 1) if len(longest) else (start, stop)
