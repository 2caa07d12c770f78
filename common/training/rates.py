"""Sample an optimizer's learning rate over a run, in one call to the devices."""

import functools
from typing import Any, NamedTuple

import keras
import numpy as np

from common.models import keras_internals

_FOR_THE_PEAK, _KEPT = 2048, 32


class Rates(NamedTuple):
    """What a schedule does.

    Attributes:
        peak: The highest rate, to within a hundredth for a long run.
        samples: At evenly spaced steps, and at others that are closer together early on.
    """

    is_constant: bool
    peak: float
    samples: list[float]


def of(optimizer: keras.Optimizer, steps: int) -> Rates:
    """Return the rates of a run of `steps`."""
    source, last = keras_internals.rate_or_schedule(optimizer), max(steps, 1)
    early = np.geomspace(1, last, _FOR_THE_PEAK)
    points = np.concatenate([early, np.linspace(1, last, _KEPT)]).round().astype(np.int32) - 1
    is_constant = not isinstance(source, keras.optimizers.schedules.LearningRateSchedule)
    if is_constant:
        rates = np.full(len(points), float(keras.ops.convert_to_numpy(optimizer.learning_rate)))
    elif keras.backend.backend() == "jax":
        rates = np.asarray(_for_many_steps(source)(points))
    else:
        distinct, places = np.unique(points, return_inverse=True)
        rates = np.array([float(source(step)) for step in distinct.tolist()])[places]
    samples = [*rates[: _FOR_THE_PEAK : _FOR_THE_PEAK // _KEPT], *rates[_FOR_THE_PEAK:]]
    return Rates(is_constant, float(rates.max()), list(map(float, samples)))


@functools.lru_cache(1)  # The folds of a cross-validation share their schedule.
def _for_many_steps(schedule: Any) -> Any:
    """Called for one step, a schedule would compile a program for that step."""
    import jax

    return jax.jit(jax.vmap(schedule))
