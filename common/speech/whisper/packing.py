"""Join clips into rows that fill Whisper's window, and load those as batches.

A row costs the same however little of it is speech. Each pass joins the clips anew, from the seed
and its own number alone, so a resumed run makes the same rows.
"""

import itertools
import math
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import tensorflow as tf

from common import batching, parameters
from common.data import parallel
from common.errors import InputError
from common.files import fingerprints
from common.runtime import processes
from common.speech import audio, batches, mixing
from common.speech.augmentation import Augmentation
from common.speech.model import whisper
from common.speech.whisper.tokenizer import Tokenizer

GAP = 2 * whisper.FRAME_SAMPLES
_UNTIMED_EVERY, _TRIAL_CLIPS = 4, 5000
_OPEN_ROWS = 8  # A clip goes into the first of the latest rows that has room for it.
_LABEL_MULTIPLE = 8
_UNCHANGED = Augmentation()


class JoinedRow(NamedTuple):
    """The numbers of the clips that a row joins, and whether its labels give their times."""

    clips: list[int]
    is_timed: bool = False


class Packing:
    """The rows of training: screened clips end to end, as far as the audio and the tokens fit.

    In three of every four filled rows, each clip's text stands between Whisper's timestamps. They
    tell the decoder where to listen, without which it learns a new language far more slowly.

    Args:
        clips: If they have a `record_set` and a `weight`, each set fills its share of a pass.
        join: The share of the rows that are filled. Each of the others is one clip, so that the
            model still learns to stop where the speech does.
        max_seconds: The longest that a joined row may be. None is the whole window.

    Attributes:
        rows: How many a pass has, on average.
        label_length: The one length to which every row's labels are padded.
        typical: Some rows' `seconds` of speech, and their `tokens`.
        padding: The share of those rows' audio that is no clip's.
    """

    def __init__(
        self,
        clips: pd.DataFrame,
        tokenizer: Tokenizer,
        join: float,
        max_seconds: float | None = None,
    ) -> None:
        parameters.chance(JOIN_CLIPS=join)
        self._clips, self._join, self._times = clips, join, tokenizer.times
        self._no_times, self._end = tokenizer.prompt[-1], tokenizer.end
        self._window = whisper.window_samples(tokenizer.config)
        self._longest = round(max_seconds * audio.SAMPLE_RATE) if max_seconds else self._window
        self._sets, self._labels = mixing.quotas(clips), clips["labels"].tolist()
        self._samples, self._tokens = clips["num_samples"].tolist(), list(map(len, self._labels))

        # Every padded place costs a row of logits, so a few dense rows do not set their length.
        self.label_length, passes = tokenizer.max_tokens, _TRIAL_CLIPS // max(len(clips), 100) + 1
        usual = np.quantile(self._trial(passes)["tokens"].tolist() or [1], 0.95)
        needed = max(int(usual), max(self._tokens, default=0) + 1)
        self.label_length = min(needed + -needed % _LABEL_MULTIPLE, self.label_length)

        self.typical = self._trial(passes)
        self.rows = math.ceil(len(self.typical) / passes)
        self.padding = 1 - self.typical["seconds"].mean() * audio.SAMPLE_RATE / self._window

    def fingerprint(self) -> fingerprints.Fingerprint:
        """Return what identifies the clips, their shares and their joining."""
        return mixing.fingerprint(self._clips, self._sets, self._join, self._longest)

    def plan(self, seed: int) -> Iterator[JoinedRow]:
        """Yield the rows of one pass after another."""
        if not self.rows:
            raise InputError("There is nothing to train on. Set TRAIN_DATA, or STEPS=0.")
        return (row for epoch in itertools.count() for row in self._pack(seed, epoch))

    def labels(self, row: JoinedRow, stretch: float = 1.0) -> np.ndarray:
        """Return a row's opening token, and then its targets.

        Args:
            stretch: By how much augmentation has multiplied its length.
        """
        if not row.is_timed:
            texts = (self._labels[clip] for clip in row.clips)
            return np.concatenate([[self._no_times], *texts, [self._end]])
        parts, start = [], 0
        for clip in row.clips:
            edges = np.array([start, start + self._samples[clip]]) * stretch / whisper.FRAME_SAMPLES
            first, last = self._times.start + edges.round().astype(int)
            parts += [[first], self._labels[clip], [last]]
            start += self._samples[clip] + GAP
        return np.concatenate([*parts, [self._end]])

    def for_training(
        self, batch_size: int, *, seed: int, start: int = 0, augment: Augmentation = _UNCHANGED
    ) -> tf.data.Dataset:
        """Return endless `(inputs, targets, weights)` batches, from step `start`.

        Every token of a batch has one weight, its row's first end token too, and they add up to 1.
        Of several processes, each gets its own rows.
        """
        own, fetch = processes.own_rows(batch_size), batches.fetcher(self._clips)

        def planned() -> Iterator[batching.Batch]:
            rows = itertools.islice(self.plan(seed), start * batch_size, None)
            for step, batch in enumerate(parallel.chunked(rows, batch_size), start):
                # tf.data takes one flat array, so each row ends with a negative mark.
                flat = [number for row in batch for number in (*row.clips, -1 - row.is_timed)]
                yield batching.Batch(self._window, np.array(flat), step)

        def load(batch: batching.Batch) -> Any:
            marked = np.split(batch.rows, np.flatnonzero(batch.rows < 0)[:-1] + 1)
            rows = [JoinedRow(numbers[:-1].tolist(), numbers[-1] < -1) for numbers in marked]
            waveforms, labels = [], []
            for place in range(batch_size)[own]:
                generator = np.random.default_rng([seed, batch.step, place])
                samples = mixing.end_to_end(list(map(fetch, rows[place].clips)), GAP)
                waveforms.append(augment(samples, generator, longest=self._window))
                labels.append(self.labels(rows[place], len(waveforms[-1]) / len(samples)))
            return self._batch(waveforms, labels, len(labels), sum(map(self._num_targets, rows)))

        shapes = self._batch([], [], batch_size // processes.count, 1)
        spec = tf.nest.map_structure(lambda part: tf.TensorSpec(part.shape, part.dtype), shapes)
        return batching.dataset(planned, load, spec)

    def dummy_batches(self, batch_size: int) -> list[Any]:
        """Return an empty batch of the one shape that `for_training` gives."""
        return [self._batch([], [], batch_size, 1)] if self.rows else []

    def _batch(
        self, waveforms: Sequence[np.ndarray], labels: Sequence[np.ndarray], rows: int, total: int
    ) -> Any:
        shape = rows, self.label_length
        targets = batching.pad([ids[1:] for ids in labels], shape, np.int32, self._end)
        shares = [np.full(len(ids) - 1, 1 / total) for ids in labels]
        inputs = batches.as_inputs(waveforms, (rows, self._window), normalise=False)
        inputs["opening"] = batching.fill([ids[0] for ids in labels], rows, np.int32)
        return inputs | {"targets": targets}, targets, batching.pad(shares, shape, np.float32)

    def _num_targets(self, row: JoinedRow) -> int:
        text = sum(self._tokens[clip] for clip in row.clips)
        return text + (2 * len(row.clips) if row.is_timed else 1)

    def _trial(self, passes: int) -> pd.DataFrame:
        sizes = [
            (sum(self._samples[clip] for clip in row.clips), self._num_targets(row))
            for epoch in range(passes)
            for row in self._pack(0, epoch)
        ]
        samples, tokens = np.reshape(sizes, (-1, 2)).T
        return pd.DataFrame({"seconds": samples / audio.SAMPLE_RATE, "tokens": tokens})

    def _pack(self, seed: int, epoch: int) -> list[JoinedRow]:
        """Return a pass's rows, in the order in which they are trained on."""
        generator = np.random.default_rng([seed, epoch, 0, 0, 1])
        order = generator.permutation(mixing.draw(self._sets, len(self._clips), seed, epoch))
        rows: list[JoinedRow] = []
        rooms: deque[_Room] = deque(maxlen=_OPEN_ROWS)
        # Chance decides where each count starts, so that a pass of few rows has the shares too.
        alone, turn = generator.random(), generator.integers(_UNTIMED_EVERY)
        for clip in order.tolist():
            if alone < (1 - self._join) * (len(rows) + 1):
                rows.append(JoinedRow([clip]))
                alone += 1
                continue
            samples, tokens = self._samples[clip] + GAP, self._tokens[clip]
            if not any(room.take(clip, samples, tokens) for room in rooms):
                turn, has_room = turn + 1, tokens + 2 <= self.label_length
                rows.append(
                    row := JoinedRow([], bool(self._times and turn % _UNTIMED_EVERY and has_room))
                )
                # A timed row's end token stands in for its first time, which is no target.
                rooms.append(
                    _Room(row, self._longest + GAP, self.label_length - (not row.is_timed))
                )
                rooms[-1].take(clip, samples, tokens)
        return [rows[number] for number in generator.permutation(len(rows))]


@dataclass
class _Room:
    """The samples and the targets that are left in a row."""

    row: JoinedRow
    samples: int
    tokens: int

    def take(self, clip: int, samples: int, tokens: int) -> bool:
        """Add a clip if it fits, or if the row is empty. Return whether it was added."""
        tokens += 2 * self.row.is_timed
        if self.row.clips and (samples > self.samples or tokens > self.tokens):
            return False
        self.row.clips.append(clip)
        self.samples, self.tokens = self.samples - samples, self.tokens - tokens
        return True
