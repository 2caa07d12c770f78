"""Tell which checkpoints of a run that diverged are from before the damage.

Weights are wrecked long before they overflow, so a checkpoint can be finite and useless.
"""

from pathlib import Path

import numpy as np
import pandas as pd

HISTORY = "history.csv"
MARK = "diverged"  # A column of the history that only such a run has.
_WINDOW, _MOST_RISE, _EXPLOSION = 10, 2, 10


def sound(checkpoints: list[Path]) -> list[Path]:
    """Return those of one run's checkpoints, in order, that are fit to go on from."""
    losses = losses_if_diverged(checkpoints[0].parent.parent) if checkpoints else None
    if losses is None:
        return checkpoints
    good = [path for path in checkpoints if was_sound(losses, int(path.stem.removeprefix("step-")))]
    return [path for path in checkpoints if good and path <= good[-1]]


def losses_if_diverged(folder: Path) -> pd.Series | None:
    """Return each step's loss, if the run in `folder` ended in numbers that were not finite."""
    try:
        history = pd.read_csv(folder / HISTORY, index_col="step")
        losses = history["loss"].astype(float).drop(0, errors="ignore").fillna(np.inf)
    except (OSError, KeyError, ValueError):
        return None
    return losses if MARK in history or not np.isfinite(losses).all() else None


def was_sound(losses: pd.Series, step: int) -> bool:
    """Return whether training went on well from the weights that `step` left.

    The next ten losses must typically be no higher than the first, and at most twice the best.
    None of the ten that lead up to them may have exploded: wrecked weights get some batches right.

    Example:
        >>> losses = pd.Series([4, 3, 2, 2, 2, 2, 90, np.inf], index=range(1, 9))
        >>> was_sound(losses, 2), was_sound(losses, 5)
        (True, False)
        >>> was_sound(pd.Series([0.7, 3e5, 0, 0, np.inf], index=range(1, 6)), 2)
        False
    """
    after = losses.loc[step + 1 : step + _WINDOW]
    if losses.loc[step + 2 - _WINDOW : step + 1].max() > _EXPLOSION * losses.iloc[0]:
        return False
    best = losses.rolling(_WINDOW, min_periods=1).median().min()
    return bool(len(after) and after.median() <= min(losses.iloc[0], _MOST_RISE * best) < np.inf)
