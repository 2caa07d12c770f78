"""Choose the clips that can be trained on, and load them as padded batches."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import tensorflow as tf

from common import batching
from common.errors import InputError
from common.speech import audio, ctc, reader, wav2vec2
from common.speech.vocabulary import Vocabulary

USABLE = "usable"
_BUCKET_MULTIPLE = audio.SAMPLE_RATE // 10
_LABEL_MULTIPLE = 8


def screen(
    clips: pd.DataFrame, tokens: Vocabulary, config: Any, max_seconds: float
) -> pd.DataFrame:
    """Add each clip's `labels`, `spare_frames` and `verdict`: `usable`, or why it is not."""
    labels = [np.array(tokens.encode(text), np.int32) for text in clips["text"]]
    needed = np.array([ctc.frames_needed(row.tolist()) for row in labels], int)
    num_samples = clips["num_samples"].to_numpy()
    spare = wav2vec2.num_frames(config, num_samples) - needed
    verdict = np.select(
        [needed == 0, num_samples > round(max_seconds * audio.SAMPLE_RATE), spare < 0],
        ["no character in the vocabulary", "too long", "too short for its transcript"],
        USABLE,
    )
    return clips.assign(
        labels=pd.Series(labels, clips.index, object), spare_frames=spare, verdict=verdict
    )


def usable(screened: pd.DataFrame, steps: int) -> pd.DataFrame:
    """Return the clips to train on. If `steps` is not 0, there must be some."""
    kept = screened[screened["verdict"] == USABLE]
    if steps and kept.empty:
        raise InputError(
            f"None of the {len(screened)} training clips is usable: "
            f"{screened['verdict'].value_counts().to_dict()}. Check TRAIN_DATA, MAX_SECONDS and "
            "VOCABULARY."
        )
    return kept


def buckets(clips: pd.DataFrame, count: int, config: Any) -> list[int]:
    """Return the padded lengths, in samples, that waste the least on `clips`."""
    lengths = np.maximum(clips["num_samples"].to_numpy(), wav2vec2.min_samples(config))
    return batching.choose_buckets(lengths, count, _BUCKET_MULTIPLE) if len(clips) else []


def for_training(
    clips: pd.DataFrame, lengths: Sequence[int], batch_size: int, *, normalise: bool, seed: int
) -> tf.data.Dataset:
    """Return endless `(inputs, targets, weights)` batches of screened clips.

    The weights of a batch add up to 1, and are 0 for the rows that only fill it.
    """
    num_samples, labels = clips["num_samples"].to_numpy(), clips["labels"].tolist()
    num_labels = np.array([len(row) for row in labels], int)
    # One label length for each bucket, so that labels add no shapes of their own.
    label_lengths = {
        length: -(-num_labels[num_samples <= length].max(initial=1) // _LABEL_MULTIPLE)
        * _LABEL_MULTIPLE
        for length in lengths
    }

    def load(batch: batching.Batch) -> tuple[Any, Any, np.ndarray]:
        shape = (batch_size, label_lengths[batch.length])
        targets = {
            "labels": batching.pad([labels[row] for row in batch.rows], shape, np.int32),
            "num_labels": batching.fill(num_labels[batch.rows], batch_size, np.int32),
        }
        shares = np.full(len(batch.rows), 1 / len(batch.rows))
        inputs = load_inputs(clips, batch, batch_size, normalise)
        return inputs, targets, batching.fill(shares, batch_size, np.float32)

    targets_spec = {
        "labels": tf.TensorSpec((batch_size, None), tf.int32),
        "num_labels": tf.TensorSpec((batch_size,), tf.int32),
    }
    return batching.dataset(
        lambda: batching.shuffled_passes(num_samples, lengths, batch_size, seed),
        load,
        (inputs_spec(batch_size), targets_spec, tf.TensorSpec((batch_size,), tf.float32)),
    )


def load_inputs(
    clips: pd.DataFrame, batch: batching.Batch, batch_size: int, normalise: bool
) -> dict[str, np.ndarray]:
    """Return the model's inputs for one planned batch."""
    waveforms = [reader.waveform(clip) for clip in clips.iloc[batch.rows].to_dict("records")]
    if normalise:
        waveforms = [audio.standardise(waveform) for waveform in waveforms]
    return {
        "audio": batching.pad(waveforms, (batch_size, batch.length), np.float32),
        "num_samples": batching.fill([len(row) for row in waveforms], batch_size, np.int32),
    }


def inputs_spec(batch_size: int) -> dict[str, tf.TensorSpec]:
    """Describe what `load_inputs` returns."""
    return {
        "audio": tf.TensorSpec((batch_size, None), tf.float32),
        "num_samples": tf.TensorSpec((batch_size,), tf.int32),
    }
