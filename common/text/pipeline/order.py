"""Choose the order in which one pass takes the training rows."""

import itertools
import math
import random

import numpy as np

from common.runtime import rules

# Release 0.1 dealt the rows to a few sweeps of the file, and shuffled each in blocks.
SWEEP_ROWS, MAX_SWEEPS = 50_000, 16


def shuffled(rows: int, seed: int, epoch: int) -> np.ndarray:
    """Return a full shuffle of the rows' numbers, or for a run of release 0.1, that one's order."""
    if rows <= SWEEP_ROWS or rules.are_first():  # One sweep is a full shuffle too.
        return _in_sweeps(rows, seed, epoch)
    numbers = np.arange(rows, dtype=np.min_scalar_type(rows))
    np.random.default_rng([seed, epoch, rows]).shuffle(numbers)
    return numbers


def _in_sweeps(rows: int, seed: int, epoch: int) -> np.ndarray:
    sweeps = min(math.ceil(rows / SWEEP_ROWS), MAX_SWEEPS)
    shuffler, dealer = (random.Random(f"{name} {seed} {epoch}") for name in ("order", "sweeps"))
    dealt = np.fromiter(itertools.islice(iter(dealer.random, None), rows), float) * sweeps // 1
    blocks, size = [], SWEEP_ROWS * 11 // 10
    for sweep in range(sweeps):
        own = np.flatnonzero(dealt == sweep)
        for at in range(0, len(own), size):
            shuffler.shuffle(block := own[at : at + size].tolist())
            blocks.append(np.array(block[::-1]))
    return np.concatenate(blocks)
