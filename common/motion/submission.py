"""Write and read the competition's two CSV files, whose coordinates lie along world axes."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from common import outputs
from common.errors import InputError
from common.files import tables
from common.motion.lyft.tracks import FUTURE_STEPS

__all__ = ["NAME"]

NAME = "submission.csv"
TRUTH = "gt.csv"
MODES = 3
_KEYS = ["timestamp", "track_id"]


def _coordinates(modes: int) -> list[str]:
    steps = range(FUTURE_STEPS)
    return [f"coord_{axis}{mode}{step}" for mode in range(modes) for step in steps for axis in "xy"]


COLUMNS = [*_KEYS, *(f"conf_{mode}" for mode in range(MODES)), *_coordinates(MODES)]
TRUTH_COLUMNS = [*_KEYS, *(f"avail_{step}" for step in range(FUTURE_STEPS)), *_coordinates(1)]


class Rows(NamedTuple):
    """Some rows of either file.

    Attributes:
        keys: int64 `(rows, 2)`: timestamp and track. A float would round the timestamp.
        weights: Confidences `(rows, modes)`, or in `gt.csv` availabilities `(rows, 50)`.
        offsets: `(rows, modes, 50, 2)`, where `gt.csv` has one mode.
    """

    keys: np.ndarray
    weights: np.ndarray
    offsets: np.ndarray


def write(path: Path, parts: Iterable[Rows]) -> int:
    """Write a submission, read it back to check it, and return its number of rows.

    Fewer than three modes are filled with zeros. Of more, the three likeliest are kept.
    """
    keys = [np.zeros((0, 2), np.int64)]

    def with_three_modes() -> Iterator[Rows]:
        for part in parts:
            keys.append(part.keys)
            yield _three_modes(part)

    with outputs.replacing(path) as partial:
        _write(partial, COLUMNS, with_three_modes(), "%.8f")
        check(partial, np.concatenate(keys), shown_as=path)
    return sum(map(len, keys))


def write_truth(path: Path, parts: Iterable[Rows]) -> None:
    """Write `gt.csv`."""
    with outputs.replacing(path) as partial:
        _write(partial, TRUTH_COLUMNS, parts, "%.1f")


def read(path: Path, columns: Sequence[str] = COLUMNS, parameter: str = "TEST_DATA") -> Rows:
    """Return a submission, or with `TRUTH_COLUMNS` a `gt.csv`."""
    keys, values = [], []
    for row in tables.rows(path, {name: [name] for name in columns}, parameter=parameter):
        cells = list(row.cells.values())
        try:
            # A spreadsheet writes a timestamp as 1.57E+18, which has lost its last digits.
            keys.append(np.array([int(cell) for cell in cells[:2]], np.int64))
            values.append(np.array(cells[2:], float))
            if not np.isfinite(values[-1]).all():
                raise ValueError("a number is not finite")
        except (ValueError, OverflowError) as error:
            raise InputError(
                f"{path}, line {row.line}, cannot be used: {error}. Use the file as it was "
                f"written, or check {parameter}."
            ) from None
    numbers, first = np.reshape(values, (-1, len(columns) - 2)), columns.index("coord_x00") - 2
    modes = (numbers.shape[1] - first) // (2 * FUTURE_STEPS)
    offsets = numbers[:, first:].reshape(len(numbers), modes, FUTURE_STEPS, 2)
    return Rows(np.array(keys, np.int64).reshape(-1, 2), numbers[:, :first], offsets)


def check(path: Path, keys: np.ndarray, *, shown_as: Path | None = None) -> None:
    """Refuse a submission that the competition would refuse, given the `keys` that it wants."""
    rows = read(path)
    found = set(map(tuple, rows.keys.tolist()))
    problems = {
        "has an agent twice": len(found) < len(rows.keys),
        "does not have the test set's agents": found != set(map(tuple, keys.tolist())),
        "has confidences that are not probabilities": (rows.weights < 0).any()
        or (np.abs(rows.weights.sum(axis=1) - 1) > 1e-5).any(),
    }
    for problem, present in problems.items():
        if present:
            raise InputError(f"{shown_as or path} {problem}. Check TEST_DATA.")


def likeliest(paths: np.ndarray, confidences: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return at most three modes of each row, with confidences that add up to 1."""
    if confidences.shape[1] > MODES:
        best = np.argsort(-confidences, axis=1, kind="stable")[:, :MODES]
        confidences = np.take_along_axis(confidences, best, axis=1)
        paths = np.take_along_axis(paths, best[..., None, None], axis=1)
    return paths, confidences / confidences.sum(axis=1, keepdims=True)


def _three_modes(rows: Rows) -> Rows:
    offsets, weights = likeliest(rows.offsets, rows.weights)
    padding = [(0, 0), (0, MODES - weights.shape[1])]
    return Rows(rows.keys, np.pad(weights, padding), np.pad(offsets, [*padding, (0, 0), (0, 0)]))


def _write(path: Path, columns: Sequence[str], parts: Iterable[Rows], weight_format: str) -> None:
    formats = ["%.5f" if name.startswith("coord") else weight_format for name in columns[2:]]
    line = ",".join(["%d", "%d", *formats]) + "\n"
    with path.open("w", newline="") as file:
        file.write(",".join(columns) + "\n")
        for part in parts:
            for key, weights, offsets in zip(*part, strict=True):
                file.write(line % (*key.tolist(), *weights.tolist(), *offsets.ravel().tolist()))
