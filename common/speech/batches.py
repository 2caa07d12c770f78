"""Choose the clips that can be trained on, and load them as padded batches."""

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import tensorflow as tf

from common import batching, checkpoints, progress
from common.data import records
from common.errors import InputError
from common.files import rejections
from common.runtime import processes
from common.speech import audio, reader
from common.speech.augmentation import Augmentation
from common.speech.mixing import Mix
from common.speech.model import wav2vec2
from common.speech.tables import rejected_rows
from common.speech.vocabulary import Vocabulary

__all__ = ["buckets", "dummy_batches", "for_training", "max_seconds", "screen", "usable"]

USABLE, UNSPELLED = "usable", "spoken characters outside the vocabulary"
# One row of this length takes less memory than eight of 15.4 s. LibriSpeech's longest has 35 s.
CEILING_SECONDS = 40
_MOST_UNASKED = 0.1  # The share of the audio that the ceiling may leave out.
_BUCKET_MULTIPLE = audio.SAMPLE_RATE // 10
_UNCHANGED = Augmentation()


def max_seconds(
    clips: pd.DataFrame, asked: float | None, settings: Mapping[str, Any] | None = None
) -> float:
    """Return the longest row to train on: `asked`, a resumed run's, or else enough for `clips`.

    That is from 15.4 s, so that short clips can be joined, to `CEILING_SECONDS`.

    Args:
        settings: The notebook's parameters.
    """
    if asked is not None:
        return asked
    stored = checkpoints.resumed_settings(settings).get("MAX_SECONDS") if settings else None
    if stored is not None:
        print(f"MAX_SECONDS is {stored}, as in the run that this one resumes.")
        return stored
    lengths = clips["num_samples"].to_numpy(int)
    check_ceiling(lengths, CEILING_SECONDS, can_be_raised=True)
    kept = lengths[lengths <= CEILING_SECONDS * audio.SAMPLE_RATE]
    longest = int(kept.max(initial=wav2vec2.FULL_BATCH_SAMPLES))
    return (longest + -longest % _BUCKET_MULTIPLE) / audio.SAMPLE_RATE


def check_ceiling(lengths: np.ndarray, seconds: float, *, can_be_raised: bool) -> None:
    """Stop if a limit that the user did not set would leave out much of the audio."""
    is_over = lengths > seconds * audio.SAMPLE_RATE
    if (lost := lengths[is_over].sum()) > _MOST_UNASKED * lengths.sum():
        needed = math.ceil(lengths.max() / audio.SAMPLE_RATE)
        raised = f" MAX_SECONDS={needed} trains on them, if the memory allows."
        raise InputError(
            f"{is_over.sum():,} training clips last over {seconds:g} s. They hold "
            f"{audio.duration(lost)}, which is {lost / lengths.sum():.0%} of the audio. Cut them "
            f"into sentences with 09_forced_alignment, or set MAX_SECONDS={seconds:g} to "
            f"leave them out.{raised if can_be_raised else ''}"
        )


@progress.waiting("Screening the clips")
def screen(
    clips: pd.DataFrame, tokens: Vocabulary, config: Any, max_seconds: float
) -> pd.DataFrame:
    """Add `labels`, `unspelled`, `spare_frames`, `min_samples`, and a `verdict`."""
    ids, starts, stops = tokens.all_labels(clips["text"])
    labels = [ids[start:stop] for start, stop in zip(starts.tolist(), stops.tolist(), strict=True)]
    # A blank must part equal neighbours, as in `ctc.frames_needed`.
    repeats = np.flatnonzero(ids[1:] == ids[:-1])
    doubled = repeats.searchsorted(np.maximum(stops - 1, starts)) - repeats.searchsorted(starts)
    needed = stops - starts + doubled
    num_samples = clips["num_samples"].to_numpy()
    spare = wav2vec2.num_frames(config, num_samples) - needed
    unspelled = pd.Series(tokens.unspelled(clips["text"]), clips.index, object)
    faults = {
        UNSPELLED: (unspelled != "").to_numpy(),
        "no character in the vocabulary": needed == 0,
        "too long": num_samples > round(max_seconds * audio.SAMPLE_RATE),
        "too short for its transcript": spare < 0,
    }
    screened = clips.assign(
        labels=pd.Series(labels, clips.index, object),
        spare_frames=spare,
        min_samples=wav2vec2.min_samples(config) + (needed - 1) * math.prod(config.conv_stride),
        unspelled=unspelled,
        verdict=np.select(list(faults.values()), list(faults), USABLE),
    )
    if "crc32" in clips:
        screened.attrs["origin"] = reader.origin(clips)  # Any selection of its rows keeps this.
    return screened


def usable(
    screened: pd.DataFrame,
    will_train: bool,
    max_rejected: float = rejected_rows.NO_LIMIT,
    keep: str = "",
) -> pd.DataFrame:
    """Return the clips to train on, and count the rest. If the run `will_train`, it needs some.

    Args:
        max_rejected: The share of the clips that the vocabulary may be unable to spell.
        keep: The characters that were added to the vocabulary, which advice must not lose.
    """
    unspelled = screened.loc[screened["verdict"] == UNSPELLED, "unspelled"]
    advice = _how_to_spell("".join(unspelled), keep)
    if will_train and len(unspelled) < len(screened):
        losses = {UNSPELLED: len(unspelled)}
        rejections.check("TRAIN_DATA", losses, len(screened), max_rejected, advice)
    if will_train and not (screened["verdict"] == USABLE).any():
        raise InputError(
            f"None of the {len(screened)} training clips is usable: "
            f"{screened['verdict'].value_counts().to_dict()}. Check TRAIN_DATA, MAX_SECONDS and "
            f"VOCABULARY. {advice}".strip()
        )
    kept = count_out(screened)
    if advice:
        print(advice)
    return kept


def count_out(screened: pd.DataFrame) -> pd.DataFrame:
    """Return the usable clips, and say how many each other verdict leaves out."""
    total = screened["num_samples"].sum()
    left_out = screened[screened["verdict"] != USABLE]
    for verdict, lengths in left_out.groupby("verdict")["num_samples"]:
        print(
            f"Left out, {verdict}: {len(lengths):,} clips, {audio.duration(lengths.sum())}, "
            f"{lengths.sum() / max(total, 1):.1%} of the audio."
        )
    return screened[screened["verdict"] == USABLE]


def _how_to_spell(unspelled: str, keep: str) -> str:
    """Return the advice that gives these characters tokens, the commonest first."""
    lacking = [character for character, _ in Counter(unspelled.replace("\ufffd", "")).most_common()]
    if not lacking:
        return ""
    # With spaces between them, papermill does not take digits for a number and drop its zeros.
    characters = " ".join([*keep.split(), *lacking])
    return (
        f"To give those characters tokens, set\nKEEP_CHARACTERS = {characters!r}\n"
        "Or write the sentences as they are spoken, and make the records again."
    )


def buckets(clips: pd.DataFrame, count: int | batching.Budget, config: Any) -> list[int]:
    """Return the padded lengths, in samples, that waste the least on `clips`.

    Args:
        count: A number, or what `runs.plan_buckets` gives for training.
    """
    lengths = np.maximum(clips["num_samples"].to_numpy(), wav2vec2.min_samples(config))
    return batching.choose_buckets(lengths, count, _BUCKET_MULTIPLE) if len(clips) else []


def for_training(
    clips: pd.DataFrame,
    lengths: Sequence[int],
    batch_size: int,
    *,
    normalise: bool,
    seed: int,
    start: int = 0,
    augment: Augmentation = _UNCHANGED,
    mix: Mix | None = None,
) -> tf.data.Dataset:
    """Return endless `(inputs, targets, weights)` batches of screened clips, from step `start`.

    The weights of a batch add up to 1, and are 0 for the rows that only fill it. Of several
    processes, each gets its own rows.

    Args:
        mix: How to draw and join these clips. By default a pass has each once, by itself.
    """
    if clips.empty:
        raise InputError("There is nothing to train on. Set TRAIN_DATA, or STEPS=0.")
    own, size = processes.own_rows(batch_size), batch_size // processes.count
    drawn = mix or Mix(clips)
    shapes, fetch = drawn.label_lengths(lengths), fetcher(clips)

    def load(batch: batching.Batch) -> tuple[Any, Any, np.ndarray]:
        rows, waveforms, labels = batch.rows.reshape(-1, drawn.width), [], []
        for row in rows[own]:
            numbers = row[row >= 0]
            samples, ids, shortest = drawn.joined(numbers, list(map(fetch, numbers)))
            generator = np.random.default_rng([seed, batch.step, row[0]])
            waveforms.append(augment(samples, generator, shortest, batch.length))
            labels.append(ids)
        return (
            as_inputs(waveforms, (size, batch.length), normalise),
            _as_targets(labels, (size, shapes[batch.length])),
            batching.fill([1 / len(rows)] * len(labels), size, np.float32),
        )

    targets_spec = {
        "labels": tf.TensorSpec((size, None), tf.int32),
        "num_labels": tf.TensorSpec((size,), tf.int32),
    }
    return batching.dataset(
        lambda: drawn.plan(shapes, batch_size, seed, start),
        load,
        (inputs_spec(size), targets_spec, tf.TensorSpec((size,), tf.float32)),
    )


def dummy_batches(
    clips: pd.DataFrame, lengths: Sequence[int], batch_size: int, mix: Mix | None = None
) -> list[Any]:
    """Return an empty batch of each shape that `for_training` gives."""
    return [
        (
            as_inputs([], (batch_size, length), False),
            _as_targets([], (batch_size, label_length)),
            np.zeros(batch_size, np.float32),
        )
        for length, label_length in (mix or Mix(clips)).label_lengths(lengths).items()
    ]


def fetcher(clips: pd.DataFrame) -> Callable[[int], np.ndarray]:
    """Return a function from a row's number to its samples."""
    places = {name: clips[name].to_numpy() for name in records.PLACE}
    return lambda row: reader.waveform({name: column[row] for name, column in places.items()})


def as_inputs(
    waveforms: Sequence[np.ndarray], shape: tuple[int, int], normalise: bool
) -> dict[str, np.ndarray]:
    """Return the model's inputs, padded to `(rows, samples)`."""
    if normalise:
        waveforms = [audio.standardise(waveform) for waveform in waveforms]
    return {
        "audio": batching.pad(waveforms, shape, np.float32),
        "num_samples": batching.fill([len(row) for row in waveforms], shape[0], np.int32),
    }


def inputs_spec(batch_size: int | None) -> dict[str, tf.TensorSpec]:
    """Describe what `as_inputs` returns."""
    return {
        "audio": tf.TensorSpec((batch_size, None), tf.float32),
        "num_samples": tf.TensorSpec((batch_size,), tf.int32),
    }


def _as_targets(labels: Sequence[np.ndarray], shape: tuple[int, int]) -> dict[str, np.ndarray]:
    return {
        "labels": batching.pad(labels, shape, np.int32),
        "num_labels": batching.fill([len(row) for row in labels], shape[0], np.int32),
    }
