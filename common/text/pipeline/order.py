"""Choose the order in which one pass takes the training rows."""

import random

import numpy as np

# A checkpoint stores only its step, so stored runs rely on both shuffles, and on this limit.
_MAX_LIST_ROWS = 50_000


def shuffled(rows: int, seed: int, epoch: int) -> np.ndarray:
    """Return a full shuffle of the rows' numbers."""
    if rows <= _MAX_LIST_ROWS:
        listed = list(range(rows))
        random.Random(f"order {seed} {epoch}").shuffle(listed)
        return np.array(listed[::-1])
    numbers = np.arange(rows, dtype=np.min_scalar_type(rows))
    np.random.default_rng([seed, epoch, rows]).shuffle(numbers)
    return numbers
