"""Pictures and players of clips, and pictures of CTC alignments.

Matplotlib may lack a font for the language, so characters appear by their Unicode names.
"""

import io
import unicodedata
from collections.abc import Mapping, Sequence
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import soundfile
from IPython.display import Audio, display

from common import plots
from common.speech import audio, metrics, reader
from common.speech.vocabulary import Vocabulary

__all__ = ["alignment", "play", "play_worst", "spectrogram", "timeline", "tuning", "waveform"]

_MAX_TOKENS, _MAX_CHARACTERS = 25, 1000
_MAX_FRAMES = 1500
_WORST_SECONDS = 60  # For all of those clips together.


def waveform(samples: np.ndarray) -> None:
    """Draw one clip."""
    _, axes = plt.subplots(figsize=(8, 1.8), layout="constrained")
    axes.plot(np.arange(len(samples)) / audio.SAMPLE_RATE, samples, linewidth=0.4)
    axes.set(xlabel="Seconds", ylabel="Amplitude")
    plots.show_compact()


def spectrogram(samples: np.ndarray, spans: Mapping[str, pd.DataFrame] | None = None) -> None:
    """Draw how loud each pitch is over time.

    Args:
        spans: By name, tables whose `start` and `end`, in seconds, are drawn as bars below it.
    """
    import librosa

    mels = librosa.feature.melspectrogram(
        y=samples, sr=audio.SAMPLE_RATE, n_fft=512, hop_length=320, n_mels=64
    )
    seconds, spans = len(samples) / audio.SAMPLE_RATE, spans or {}
    _, axes = plt.subplots(figsize=(9, 2 + 0.3 * len(spans)), layout="constrained")
    decibels = librosa.power_to_db(mels, ref=np.max, top_db=60)
    axes.imshow(decibels, "Greys", aspect="auto", origin="lower", extent=(0, seconds, 0, 6))
    for row, table in enumerate(spans.values(), 1):
        bars = list(zip(table["start"], table["end"] - table["start"], strict=True))
        axes.broken_barh(bars, (-row, 0.7), facecolor=f"C{row - 1}", edgecolor="white")
    axes.set_yticks([5.5, 0.5, *(0.35 - np.arange(1, len(spans) + 1))], ["high", "low", *spans])
    axes.set(xlabel="Seconds", xlim=(0, seconds), ylim=(-len(spans) - 0.2, 6))
    plots.show_compact()


def play(samples: np.ndarray, seconds: float = 30) -> None:
    """Give a player for the start of a clip. It adds 4 kB a second to the notebook.

    Kaggle takes no notebook over 1 MB. MP3 is a tenth the size of WAV, and every browser plays it.
    """
    played = np.nan_to_num(samples[: round(seconds * audio.SAMPLE_RATE)])
    if len(played) < len(samples):
        print(f"The first {seconds:.0f} s, of {len(samples) / audio.SAMPLE_RATE:,.0f}:")
    soundfile.write(
        encoded := io.BytesIO(),
        played / np.abs(played).max(initial=1),
        audio.SAMPLE_RATE,
        format="MP3",
        bitrate_mode="CONSTANT",
        compression_level=0.9,  # 24 kbit/s.
    )
    player = Audio(encoded.getvalue())
    player.mimetype = "audio/mpeg"
    display(player)


def play_worst(predictions: pd.DataFrame, clips: pd.DataFrame, count: int = 3) -> None:
    """Give a player for each of the validation `clips` with the highest error rates.

    Args:
        predictions: From an evaluation of those clips.
    """
    for row in metrics.worst(predictions.reset_index(drop=True), count).itertuples():
        said, heard = row.reference[:_MAX_CHARACTERS], row.prediction[:_MAX_CHARACTERS]
        print(f"{row.id}, CER {row.cer:.2f}\n  said:  {said}\n  heard: {heard}")
        play(reader.waveform(clips.iloc[row.Index]), _WORST_SECONDS / count)


def alignment(logits: np.ndarray, tokens: Vocabulary) -> None:
    """Draw the probability, frame by frame, of the tokens that win in `(frames, tokens)` logits."""
    if not len(logits):
        print("This clip is shorter than one frame.")
        return
    logits = logits[:_MAX_FRAMES]  # Of a long recording, the spikes would be too thin to see.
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
    plots.show_compact()


def tuning(grid: pd.DataFrame) -> None:
    """Draw the WER of each language-model weight and word bonus, with the best one ringed."""
    rates = grid.pivot(index="bonus", columns="weight", values="wer")
    _, axes = plt.subplots(figsize=(7, 3.6), layout="constrained")
    image = axes.imshow(rates, cmap="Blues", aspect="auto", origin="lower")
    for (row, column), rate in np.ndenumerate(rates.to_numpy()):
        colour = "white" if rate > np.interp(0.6, (0, 1), image.get_clim()) else "black"
        axes.text(column, row, f"{rate:.2f}", ha="center", va="center", color=colour)
    best = rates.columns.get_loc(grid["weight"][0]), rates.index.get_loc(grid["bonus"][0])
    axes.scatter(*best, s=1100, facecolors="none", edgecolors="red", linewidths=2)
    axes.set_xticks(range(rates.shape[1]), rates.columns)
    axes.set_yticks(range(rates.shape[0]), rates.index)
    axes.set(xlabel="LM_WEIGHT", ylabel="WORD_BONUS", title="WER on the tuning clips")
    plt.show()


def timeline(samples: np.ndarray, words: Sequence[Any], frame_seconds: float) -> None:
    """Draw a clip with its words over it. Those that the font may lack are given by number."""
    _, axes = plt.subplots(figsize=(9, 2), layout="constrained")
    axes.plot(np.arange(len(samples)) / audio.SAMPLE_RATE, samples, linewidth=0.4)
    shown = [
        word for word in words if word.stop * frame_seconds * audio.SAMPLE_RATE <= len(samples)
    ]
    for number, word in enumerate(shown, 1):
        start, end = word.start * frame_seconds, word.stop * frame_seconds
        axes.axvspan(start, end, color="C1", alpha=0.2)
        label = word.text if word.text.isascii() else str(number)
        place: dict[str, Any] = {
            "transform": axes.get_xaxis_transform(),
            "ha": "center",
            "fontsize": 8,
        }
        axes.text((start + end) / 2, 1.03, label, parse_math=False, **place)
    axes.set(xlabel="Seconds", yticks=[])
    plots.show_compact()
    if not all(word.text.isascii() for word in shown):
        print(*(f"{number}: {word.text}" for number, word in enumerate(shown, 1)), sep="  ")


def _name(number: int, tokens: Vocabulary) -> str:
    token = tokens.tokens[number]
    if number == tokens.blank_id:
        return "blank"
    if token == tokens.delimiter:
        return "space"
    if token.isascii():
        return token
    return unicodedata.name(token[0], "?").partition(" ")[2].removeprefix("LETTER ").lower()
