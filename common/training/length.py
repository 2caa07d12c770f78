"""Work out how many steps a run takes, and how often it validates."""

import math
import time
import weakref
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import keras

from common import compiled
from common.errors import InputError
from common.models.steps import Model
from common.runtime import processes

VALIDATIONS, DEMO_VALIDATIONS = 12, 4
_CLOSEST_VALIDATIONS = 5  # In steps.
# Gradients cost two more forward passes, and rematerialising or the optimizer about one.
_FORWARD_PASSES_A_STEP = 4
_TRAINING_SHARE = 0.8  # Of the time left. Compiling, validating and predicting take the rest.


class Plan(NamedTuple):
    """What `STEPS=None` and `EVALUATE_EVERY=0` stand for."""

    steps: int
    validations: int = VALIDATIONS


plans: weakref.WeakKeyDictionary[keras.Model, Plan] = weakref.WeakKeyDictionary()


def count_steps(steps: int, epochs: int, *, rows: int, batch_size: int) -> int:
    """Return the steps in `epochs` passes over `rows`, or `steps` if `epochs` is 0.

    Example:
        >>> count_steps(80, 3, rows=100, batch_size=8), count_steps(80, 0, rows=100, batch_size=8)
        (39, 80)
    """
    if epochs and not rows:
        raise InputError("There is nothing to train on. Set TRAIN_DATA, or EPOCHS=0 and STEPS=0.")
    return epochs * math.ceil(rows / batch_size) or steps


def steps_and_interval(
    model: Model, settings: Mapping[str, Any], *, rows: int, batch_size: int
) -> tuple[int, int]:
    """Return a run's steps, and those between its validations. The parameters overrule a plan."""
    plan = Plan(settings["STEPS"] or 0)
    if settings["STEPS"] is None and not settings["EPOCHS"]:
        if model not in plans:
            raise InputError("STEPS is None. Set it, or call runs.plan_steps for this model first.")
        plan = plans[model]
    steps = count_steps(plan.steps, settings["EPOCHS"], rows=rows, batch_size=batch_size)
    closest = min(max(steps // DEMO_VALIDATIONS, 1), _CLOSEST_VALIDATIONS)
    every = max(math.ceil(steps / plan.validations), closest)
    if settings["EPOCHS"] > 1:
        every = min(every, math.ceil(rows / batch_size))
    return steps, settings["EVALUATE_EVERY"] or every


def steps_within(seconds: float, model: Model, dummies: Sequence[Any], parts: int) -> int:
    """Return how many steps fit in `seconds`, from the time of a forward pass.

    The real step cannot be timed yet: its learning rate depends on the answer.

    Args:
        dummies: A training batch of each shape, from the shortest. The middle one is timed.
        parts: How many passes a batch is taken in.
    """
    inputs, targets, _ = keras.tree.map_structure(
        lambda rows: rows[: len(rows) // parts], dummies[len(dummies) // 2]
    )
    forward = compiled.function(model, lambda both: model.unweighted_losses(*both, model(both[0])))
    times = []
    for _ in range(3):  # The first compiles.
        started = time.monotonic()
        forward((inputs, targets))
        times.append(time.monotonic() - started)
    step = _FORWARD_PASSES_A_STEP * parts * min(times)
    return processes.from_leader(lambda: int(_TRAINING_SHARE * (seconds - sum(times)) / step))
