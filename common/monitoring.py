"""Optional records of a run for TensorBoard: its curves, and a profiler trace."""

import math
import time
from pathlib import Path
from typing import Any

import keras
import tensorflow as tf

from common import outputs

__all__ = ["tensorboard_callbacks"]

FOLDER = "tensorboard"
_PROFILE_FROM_STEP, _PROFILED_STEPS = 10, 3
_FLUSH_SECONDS = 5


def tensorboard_callbacks(
    tracker: Any, folder: Path, *, tensorboard: bool, profile: bool
) -> list[keras.callbacks.Callback]:
    """Return the callbacks asked for, which follow a `runs.Run` and write under `folder`."""
    wanted = {_ScalarWriter: tensorboard, _Profiler: profile}
    return [kind(tracker, folder / FOLDER) for kind, asked in wanted.items() if asked]


class _ScalarWriter(keras.callbacks.Callback):
    """Writes the history as events. `tf.summary` would need TensorBoard to be installed."""

    def __init__(self, run: Any, folder: Path) -> None:
        super().__init__()
        self._run, self._folder, self._flushed = run, folder, -math.inf

    def on_train_begin(self, logs: Any = None) -> None:
        self._folder.mkdir(exist_ok=True)
        path = self._folder / f"events.out.tfevents.{time.time_ns()}"
        self._writer = tf.io.TFRecordWriter(str(path))
        self._write(tf.compat.v1.Event(file_version="brain.Event:2"))
        self._written = max(len(self._run.finished_rows) - 1, 0)  # From the last scores on.
        self.on_train_batch_end(0)

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        for row in self._run.finished_rows[self._written :]:
            event = tf.compat.v1.Event(step=int(row["step"]))
            for name, value in row.items():
                if name != "step" and math.isfinite(value):
                    event.summary.value.add(tag=name, simple_value=value)
            self._write(event)
            self._written += 1

    def on_train_end(self, logs: Any = None) -> None:
        self.on_train_batch_end(0)
        self._flush()
        self._writer.close()

    def _flush(self) -> None:
        with outputs.writing(self._folder):
            self._writer.flush()
        self._flushed = time.monotonic()

    def _write(self, event: Any) -> None:
        event.wall_time = time.time()
        with outputs.writing(self._folder):
            self._writer.write(event.SerializeToString())
        if time.monotonic() > self._flushed + _FLUSH_SECONDS:
            self._flush()


class _Profiler(keras.callbacks.Callback):
    """Traces a few steps, late enough that most shapes have been compiled."""

    def __init__(self, run: Any, folder: Path) -> None:
        super().__init__()
        self._run, self._folder, self._tracing = run, folder, False
        if keras.backend.backend() == "jax":
            import jax

            self._start, self._stop = jax.profiler.start_trace, jax.profiler.stop_trace
        else:
            self._start, self._stop = tf.profiler.experimental.start, tf.profiler.experimental.stop

    def on_train_begin(self, logs: Any = None) -> None:
        self._first = self._run.step + min(_PROFILE_FROM_STEP, self._run.remaining // 2)

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        if self._run.step == self._first:
            self._start(str(self._folder))
            self._tracing = True

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        # Asking for the latest row waits for the traced steps.
        if self._run.step == self._first + _PROFILED_STEPS and self._run.latest:
            self.on_train_end()

    def on_train_end(self, logs: Any = None) -> None:
        if self._tracing:
            self._stop()
            self._tracing = False
            print(f"Wrote a profiler trace under {self._folder}.")
