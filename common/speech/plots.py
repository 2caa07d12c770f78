"""Pictures of clips and of CTC alignments.

Matplotlib may lack a font for the language, so characters appear by their Unicode names.
"""

import unicodedata

import matplotlib.pyplot as plt
import numpy as np

from common.speech import audio
from common.speech.vocabulary import Vocabulary

_MAX_TOKENS = 25


def waveform(samples: np.ndarray) -> None:
    """Draw one clip."""
    _, axes = plt.subplots(figsize=(8, 1.8), layout="constrained")
    axes.plot(np.arange(len(samples)) / audio.SAMPLE_RATE, samples, linewidth=0.4)
    axes.set(xlabel="Seconds", ylabel="Amplitude")
    plt.show()


def alignment(logits: np.ndarray, tokens: Vocabulary) -> None:
    """Draw the probability, frame by frame, of the tokens that win in `(frames, tokens)` logits."""
    if not len(logits):
        print("This clip is shorter than one frame.")
        return
    shares = np.exp(logits - logits.max(axis=-1, keepdims=True))
    shares /= shares.sum(axis=-1, keepdims=True)
    shown = list(dict.fromkeys([tokens.blank_id, *logits.argmax(axis=-1).tolist()]))[:_MAX_TOKENS]
    _, axes = plt.subplots(figsize=(9, 1.2 + 0.22 * len(shown)), layout="constrained")
    image = axes.imshow(shares[:, shown].T, aspect="auto", cmap="Blues", vmin=0, vmax=1)
    axes.set_yticks(
        range(len(shown)), [_name(number, tokens) for number in shown], parse_math=False
    )
    axes.set(xlabel="Frame (20 ms each)")
    plt.colorbar(image, label="Probability")
    plt.show()


def _name(number: int, tokens: Vocabulary) -> str:
    token = tokens.tokens[number]
    if number == tokens.blank_id:
        return "blank"
    if token == tokens.delimiter:
        return "space"
    if token.isascii():
        return token
    return unicodedata.name(token[0], "?").partition(" ")[2].removeprefix("LETTER ").lower()
