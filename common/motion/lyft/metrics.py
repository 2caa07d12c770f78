"""The competition's metrics in float64, and the two baselines that a model must beat."""

import numpy as np

from common.motion.lyft.tracks import FUTURE_STEPS


def score(
    paths: np.ndarray, confidences: np.ndarray, positions: np.ndarray, availabilities: np.ndarray
) -> dict[str, np.ndarray]:
    """Return each row's `nll`, and its `ade` and `fde` for the best mode and the mean one.

    As in the competition, ADE always divides by 50, and an unknown step counts as no error.

    Args:
        paths: `(rows, modes, 50, 2)`.
        confidences: `(rows, modes)`, which may hold zeros.
        positions: The truth, `(rows, 50, 2)`, in the frame of `paths`.
        availabilities: `(rows, 50)`.
    """
    distances = np.linalg.norm(paths.astype(float) - positions[:, None], axis=-1)
    distances = np.where(availabilities[:, None] > 0, distances, 0)
    with np.errstate(divide="ignore"):
        logs = np.log(confidences.astype(float)) - 0.5 * (distances**2).sum(axis=-1)
    average, final = distances.mean(axis=-1), distances[..., -1]
    return {
        "nll": -np.logaddexp.reduce(logs, axis=1),
        "ade": average.min(axis=1),
        "fde": final.min(axis=1),
        "ade_mean": average.mean(axis=1),
        "fde_mean": final.mean(axis=1),
    }


def baselines(rows: int, history: np.ndarray | None) -> dict[str, np.ndarray]:
    """Return the one path `(rows, 1, 50, 2)` of standing still and, given history, of going on.

    Args:
        history: `(rows, steps, 2)` from the present backwards, zero where unknown.
    """
    found = {"stand_still": np.zeros((rows, 1, FUTURE_STEPS, 2))}
    if history is not None and history.shape[1] > 1:
        steps = np.arange(1, FUTURE_STEPS + 1)[:, None]
        found["constant_velocity"] = -history[:, None, 1:2].astype(float) * steps
    return found
