"""Hand batches to `fit`, and measure the pace: rows a second, padding, and waiting for input."""

import contextlib
import itertools
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from common import batching
from common.runtime import compilations, processes, tensorflow_devices
from common.training.pace import Pace


class _Tally(NamedTuple):
    shape: tuple[int, ...]
    rows: int
    real: int  # Places of the padded input that hold data.
    places: int


class ThroughputMeter:
    """Adds up one `fit`.

    Args:
        padded: The names of the padded input and of its true lengths, if there is one.
        is_idle: Says that the devices have no step left. Only then does a late batch cost time.
    """

    def __init__(
        self, padded: tuple[str, str] | None, pace: Pace, is_idle: Callable[[], bool]
    ) -> None:
        self._padded, self._pace, self._is_idle = padded, pace, is_idle
        self._handed: deque[_Tally] = deque()  # Keras takes a batch or two ahead of its step.
        self._shapes: set[tuple[int, ...]] = set()
        self._rows = self._real = self._places = 0
        self._before = pace.seconds("train", "input_wait")

    def __str__(self) -> str:
        padding = f"Padding was {1 - self._real / max(self._places, 1):.0%} of the batches."
        seconds = self._pace.seconds("train", "input_wait") - self._before
        if not (self._rows and seconds):
            return f"{padding} Every step compiled, so there is no throughput to give."
        return f"Trained on {self._rows * processes.count / seconds:,.1f} rows a second. {padding}"

    @property
    def is_compiling(self) -> bool:
        """Whether the step in hand is the first of its shape. Any thread may ask."""
        return any(tally.shape not in self._shapes for tally in list(self._handed)[:1])

    @contextlib.contextmanager
    def measuring(self, batches: Iterable[Any]) -> Iterator[Any]:
        """Give `batches` in the form that this backend's `fit` takes."""
        with contextlib.closing(self._measured(batches)) as stream, batching.plain_errors():
            if keras.backend.backend() != "tensorflow":
                yield stream
                return
            first = next(stream)
            # Keras would take the first batches' shape for all. Only a dataset knows better.
            spec = tf.nest.map_structure(tf.type_spec_from_value, first)
            spec = getattr(batches, "element_spec", spec)
            unread = [itertools.chain([first], stream)]

            def once() -> Iterator[Any]:
                if not unread:
                    raise RuntimeError("Keras began the batches again, so some would be lost.")
                return unread.pop()

            yield tensorflow_devices.without_autotune(
                tf.data.Dataset.from_generator(once, output_signature=spec)
            )

    def step_took(self, seconds: float) -> None:
        """Count the oldest batch in hand as trained on."""
        if not self._handed:
            return
        tally = self._handed.popleft()
        self._real += tally.real
        self._places += tally.places
        if tally.shape in self._shapes or keras.backend.backend() == "jax":
            self._rows += tally.rows
        else:  # TensorFlow does not tell compiling from the step that follows it.
            compilations.note(time.time() - seconds, time.time())
        self._shapes.add(tally.shape)

    def _measured(self, batches: Iterable[Any]) -> Generator[Any, None, None]:
        started = time.monotonic()
        for batch in batching.arrays(batches) if isinstance(batches, tf.data.Dataset) else batches:
            if self._is_idle():
                self._pace.add("input_wait", time.monotonic() - started)
            self._handed.append(self._tally(*batch))
            yield batch
            started = time.monotonic()

    def _tally(self, inputs: Any, targets: Any, weights: np.ndarray) -> _Tally:
        rows = int(np.count_nonzero(weights.reshape(len(weights), -1).sum(axis=1)))
        if self._padded is None:
            return _Tally(weights.shape, rows, rows, len(weights))
        values, lengths = (inputs[name] for name in self._padded)
        real, places = int(lengths.sum()), values.size
        if weights.size > len(weights):  # A weight for each token of a padded target.
            real, places = real + int(np.count_nonzero(weights)), places + weights.size
        return _Tally(values.shape + weights.shape, rows, real, places)
