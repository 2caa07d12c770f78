"""Account for a run's time, and say what would save most of it."""

import contextlib
import math
import time
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np

from common import progress
from common.runtime import compilations, processes
from common.training.stopping import Deadline

NAME = "pace.json"
GOAL = 0.95  # The share of a run in which the devices should be training.
_FORECAST_STEPS, _FORECAST_SECONDS = 5, 20.0  # A run says when it will end once it has had both.
_PARTS = {
    "train": ("training", ""),
    "compile": (
        "compiling",
        "Each shape compiles once, so a longer run loses a smaller share to it.",
    ),
    "input_wait": (
        "waiting for input",
        "Put the data on a local disk, and use every core. Records are faster than a zarr.",
    ),
    "validation": ("validating", "Raise EVALUATE_EVERY, or give a smaller VALID_DATA."),
    "save": ("saving", "Raise CHECKPOINT_EVERY, or set OUTPUT_DIR to a faster disk."),
}


class Pace:
    """Gives each second of a run to one part: the innermost that was being timed."""

    def __init__(self) -> None:
        self._seconds = dict.fromkeys(_PARTS, 0.0)
        self._compilations = self._depth = 0

    def __str__(self) -> str:
        total = sum(self._seconds.values()) or 1
        shares = [f"{_PARTS[part][0]} {own / total:.0%}" for part, own in self._seconds.items()]
        label, advice = _PARTS[max(list(_PARTS)[1:], key=self._seconds.__getitem__)]
        verdict = f"Most is lost to {label}. {advice}"
        if self._seconds["train"] >= GOAL * total:
            verdict = "The devices were kept busy."
        return f"Time: {progress.duration(total)}, of which {', '.join(shares)}.\nPace: {verdict}"

    def seconds(self, *parts: str) -> float:
        """Return the time of these parts together."""
        return sum(self._seconds[part] for part in parts)

    def stepping_clock(self) -> float:
        """Return a time that stands still while a run compiles, validates or saves."""
        return time.monotonic() - self._counted() + self._seconds["input_wait"]

    @contextlib.contextmanager
    def timing(self, part: str) -> Iterator[None]:
        """Give `part` the enclosed time, less any compiling and any part inside it."""
        began, counted = time.monotonic(), self._counted()
        count, compiling = compilations.count, compilations.seconds
        self._depth += 1
        try:
            yield
        finally:
            self._depth -= 1
            self.add(part, max(time.monotonic() - began - (self._counted() - counted), 0))
            if not self._depth:
                self._compilations += compilations.count - count
                self.add("compile", compilations.seconds - compiling)

    def add(self, part: str, seconds: float) -> None:
        """Give `part` some time that was measured elsewhere."""
        self._seconds[part] += seconds

    def as_json(self, state_bytes: int) -> dict[str, float]:
        """Return the content of `pace.json`."""
        seconds = {f"{part}_seconds": round(own, 3) for part, own in self._seconds.items()}
        counts = {"format_version": 1, "compilations": self._compilations}
        return {**counts, **seconds, "state_bytes_per_device": state_bytes}

    def _counted(self) -> float:
        return sum(self._seconds.values()) + compilations.seconds


class Throughput:
    """Counts the rows and the padding of the batches in one `fit`.

    Args:
        padded: The names of the padded input and of its true lengths, if there is one.

    Attributes:
        is_compiling: Whether the step in hand is the first of its shape.
    """

    def __init__(self, padded: tuple[str, str] | None, pace: Pace) -> None:
        self._padded, self._pace, self._shapes = padded, pace, set[tuple[int, ...]]()
        self._rows = self._real = self._places = 0
        self._before = pace.seconds("train", "input_wait")
        self.is_compiling = False

    def __str__(self) -> str:
        padding = f"Padding was {1 - self._real / max(self._places, 1):.0%} of the batches."
        seconds = self._pace.seconds("train", "input_wait") - self._before
        if not (self._rows and seconds):
            return f"{padding} Every step compiled, so there is no throughput to give."
        return f"Trained on {self._rows * processes.count / seconds:,.1f} rows a second. {padding}"

    @contextlib.contextmanager
    def counting(self, inputs: Any, weights: np.ndarray) -> Iterator[None]:
        """Enclose the step on one batch."""
        rows = int(np.count_nonzero(weights.reshape(len(weights), -1).sum(axis=1)))
        shape, real, places = weights.shape, rows, len(weights)
        if self._padded:
            values, lengths = (inputs[name] for name in self._padded)
            shape, real, places = shape + values.shape, int(lengths.sum()), values.size
            if weights.size > len(weights):  # A weight for each token of a padded target.
                real, places = real + int(np.count_nonzero(weights)), places + weights.size
        self.is_compiling, began = shape not in self._shapes, time.time()
        yield
        if self.is_compiling and keras.backend.backend() == "tensorflow":
            compilations.note(began, time.time())  # It does not tell compiling from the step.
        else:
            self._rows += rows
        self._real, self._places = self._real + real, self._places + places
        self._shapes.add(shape)
        self.is_compiling = False


class Forecast:
    """Says once when a run will end, going by its own first steps in this session."""

    def __init__(self, pace: Pace, deadline: Deadline) -> None:
        self._pace, self._deadline, self._is_given = pace, deadline, False
        self._first: tuple[int, float] | None = None

    def note(self, step: int, last: int, every: int) -> None:
        """Be told that `step` has ended, in a run that validates `every` so many up to `last`."""
        if self._is_given:
            return
        now = self._pace.stepping_clock()
        first, then = self._first = self._first or (step, now)
        if step - first < _FORECAST_STEPS or now - then < _FORECAST_SECONDS or step == last:
            return
        self._is_given, each, longest = True, (now - then) / (step - first), self._deadline.longest
        pause = longest.get("validation", 0) + longest.get("save", 0)
        left = (last - step) * each + math.ceil((last - step) / every) * pause
        line = f"At {each:.3g} s a step, the run will end in about {progress.duration(left)}."
        if left > self._deadline.seconds_left:
            line += " That is past this session's limit, so it will save and stop, to be resumed."
        print(line)
