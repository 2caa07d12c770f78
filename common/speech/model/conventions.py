"""Find out how a CTC model was trained, which its files do not reliably say, by listening to it.

fairseq's blank is `<s>`, and some conversions call `<pad>` the blank all the same. fairseq also
ends every transcript with the word delimiter. Training against either convention wrecks a model
before it has adapted.
"""

import dataclasses
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
from keras import ops

from common import paths
from common.speech import audio
from common.speech.vocabulary import Vocabulary

_CLIPS, _PAUSE_SAMPLES = 3, audio.SAMPLE_RATE // 5
_LEAST_BLANK = 0.25  # The share of the frames.


def detect(model: Any, tokens: Vocabulary, normalises: bool) -> Vocabulary:
    """Return `tokens` with the blank and the ending that `model` gives a few sample clips."""
    files = sorted(paths.samples("english", "clips").glob("*[0-9].mp3"))[:_CLIPS]
    clips = [np.pad(audio.load(file) / 2**15, (0, _PAUSE_SAMPLES)) for file in files]
    longest = max(map(len, clips))
    clips = [np.pad(clip, (longest - len(clip), 0)) for clip in clips]
    inputs = {
        "audio": np.array([audio.standardise(c) if normalises else c for c in clips], np.float32),
        "num_samples": np.full(len(clips), longest, np.int32),
    }
    # Run once, an uncompiled model is done sooner than a compiled one.
    return from_paths(ops.convert_to_numpy(model(inputs)).argmax(axis=-1).tolist(), tokens)


def from_paths(frames: Sequence[Sequence[int]], tokens: Vocabulary) -> Vocabulary:
    """Return `tokens` with the conventions shown by the likeliest token of each clip's frames."""
    counts = Counter(token for clip in frames for token in clip)
    silent = [n for n, piece in enumerate(tokens.pieces) if not piece]
    blank = max(silent, key=lambda token: (counts[token], token == tokens.blank_id))
    if counts[blank] < _LEAST_BLANK * counts.total():  # This model has yet to learn CTC.
        return dataclasses.replace(tokens, ends_with_delimiter=False)
    written = ["".join(tokens.pieces[token] for token in clip) for clip in frames]
    closed = sum(bool(text.strip()) and text.endswith(" ") for text in written)
    tokens = dataclasses.replace(tokens, blank_id=blank, is_blank_detected=blank != tokens.blank_id)
    return dataclasses.replace(tokens, ends_with_delimiter=closed > len(frames) / 2)
