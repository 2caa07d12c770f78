"""Work out how many steps a run takes, how many buckets repay that, and how often it validates."""

import math
import time
import weakref
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import keras

from common import batching, checkpoints, compiled, kernel
from common.errors import InputError
from common.files.fingerprints import Fingerprint
from common.models.steps import Model
from common.runtime import processes
from common.training import stopping

__all__ = ["count_steps", "plan_buckets", "plan_steps"]  # `runs` offers them too.

VALIDATIONS, DEMO_VALIDATIONS = 12, 4
_CLOSEST_VALIDATIONS = 5  # In steps.
# Gradients cost two more forward passes, and rematerialising or the optimizer about one.
_FORWARD_PASSES_A_STEP = 4
_TRAINING_SHARE = 0.8  # Of the time left. Validating, saving and predicting take the rest.
# A shape takes about as long to compile as so many steps, on a CPU. A TPU's steps are far shorter,
# but its host compiles all the shapes at once. One figure keeps a run the same on any device.
_STEPS_A_COMPILATION = 10


class Plan(NamedTuple):
    """What `STEPS=None` and `EVALUATE_EVERY=0` stand for."""

    steps: int
    validations: int = VALIDATIONS


_plans: weakref.WeakKeyDictionary[keras.Model, Plan] = weakref.WeakKeyDictionary()


def count_steps(steps: int, epochs: int, *, rows: int, batch_size: int) -> int:
    """Return the steps in `epochs` passes over `rows`, or `steps` if `epochs` is 0.

    Example:
        >>> count_steps(80, 3, rows=100, batch_size=8), count_steps(80, 0, rows=100, batch_size=8)
        (39, 80)
    """
    if epochs and not rows:
        raise InputError("There is nothing to train on. Set TRAIN_DATA, or EPOCHS=0 and STEPS=0.")
    return epochs * math.ceil(rows / batch_size) or steps


def plan_buckets(
    asked: int,
    settings: Mapping[str, Any],
    *,
    rows: int,
    batch_size: int,
    data: Fingerprint | None,
    passes: float,
    at_least: int,
    demo: int = 0,
    folds: int = 1,
) -> batching.Budget:
    """Return how many buckets to train in: those `asked` for, or as many as the steps will repay.

    A resumed run keeps its own. The other arguments are those that `plan_steps` is going to get.

    Args:
        asked: `NUM_BUCKETS`.
    """
    if asked or not rows:
        return batching.Budget(asked)
    settings = kernel.peek(settings)  # Buckets that were chosen for another length still work.
    steps = count_steps(
        settings["STEPS"] or 0, settings["EPOCHS"], rows=rows, batch_size=batch_size
    )
    if settings["STEPS"] is None and not settings["EPOCHS"]:
        usual = demo or _usual_steps(rows, batch_size, passes, at_least)
        steps = checkpoints.resumed_steps(settings, data, batch_size) or usual
    kept = checkpoints.resumed_buckets(settings, data, batch_size, steps)
    return batching.Budget(kept, _STEPS_A_COMPILATION / max(steps * folds, 1))


def plan_steps(
    settings: Mapping[str, Any],
    model: Model,
    dummies: Sequence[Any],
    *,
    rows: int,
    batch_size: int,
    data: Fingerprint | None,
    passes: float,
    at_least: int,
    demo: int = 0,
    folds: int = 1,
) -> int:
    """Return the steps to train for: those that `EPOCHS` or `STEPS` ask for, or else a plan.

    A resumed run keeps its length. A new one takes `passes` over the data, and `at_least` so many
    steps, unless the session would end first. The model's `Run` follows the plan.

    Args:
        dummies: A training batch of each shape, to time the model on if the session has a limit.
        data: The fingerprint of `TRAIN_DATA`.
        demo: If not 0, the steps of a short run on the samples.
        folds: How many such runs share the session.
    """
    asked, epochs = settings["STEPS"], settings["EPOCHS"]
    settings = kernel.peek(settings)
    plan = Plan(0)
    if asked is not None or epochs:
        plan = Plan(count_steps(asked or 0, epochs, rows=rows, batch_size=batch_size))
    elif rows and (stored := checkpoints.resumed_steps(settings, data, batch_size)):
        plan = Plan(stored, DEMO_VALIDATIONS if demo else VALIDATIONS)
        print(f"STEPS is {stored:,}, as in the run that is being resumed.")
    elif demo:
        plan = Plan(demo, DEMO_VALIDATIONS)
        print(f"The samples get a short run, of {demo:,} steps.")
    elif rows:
        steps = _usual_steps(rows, batch_size, passes, at_least)
        reason = f"{passes:g} passes over the data, and at least {at_least:,} steps"
        deadline = stopping.Deadline(settings["MAX_HOURS"], 0)
        if math.isfinite(deadline.hours) and not settings["PREFLIGHT"]:
            parts = settings.get("ACCUMULATION_STEPS", 1)
            fitting = _steps_within(deadline.seconds_left / folds, model, dummies, parts)
            if 0 < fitting < steps:  # With no time left, it saves at once for the next session.
                reason = f"as many of {steps:,} as fit in {deadline.hours:g} hours (MAX_HOURS)"
                steps = fitting
        plan = Plan(steps)
        print(f"The plan is {steps:,} steps: {reason}. STEPS or EPOCHS overrules it.")
    _plans[model] = plan
    return plan.steps


def steps_and_interval(
    model: Model, settings: Mapping[str, Any], *, rows: int, batch_size: int
) -> tuple[int, int]:
    """Return a run's steps, and those between its validations. The parameters overrule a plan."""
    plan = Plan(settings["STEPS"] or 0)
    if settings["STEPS"] is None and not settings["EPOCHS"]:
        if model not in _plans:
            raise InputError("STEPS is None. Set it, or call runs.plan_steps for this model first.")
        plan = _plans[model]
    steps = count_steps(plan.steps, settings["EPOCHS"], rows=rows, batch_size=batch_size)
    every = max(math.ceil(steps / plan.validations), _CLOSEST_VALIDATIONS)
    if settings["EPOCHS"] > 1:
        every = min(every, math.ceil(rows / batch_size))
    else:
        every = min(every, max(steps // DEMO_VALIDATIONS, 1))
    return steps, settings["EVALUATE_EVERY"] or every


def _usual_steps(rows: int, batch_size: int, passes: float, at_least: int) -> int:
    return max(math.ceil(passes * math.ceil(rows / batch_size)), at_least)


def _steps_within(seconds: float, model: Model, dummies: Sequence[Any], parts: int) -> int:
    """Return how many steps fit in `seconds`, from the time of a forward pass.

    The real step cannot be timed yet: its learning rate depends on the answer.

    Args:
        dummies: A training batch of each shape, from the shortest. The middle one is timed.
        parts: How many passes a batch is taken in.
    """
    whole = dummies[len(dummies) // 2]
    parts *= model.length_passes(whole[0], parts)
    inputs, targets, _ = keras.tree.map_structure(lambda rows: rows[: len(rows) // parts], whole)

    def losses(batch: Any) -> Any:
        return model.unweighted_losses(batch[0], batch[1], model(batch[0]))

    forward = compiled.function(model, losses)
    times = []
    for _ in range(3):  # The first compiles.
        started = time.monotonic()
        forward((inputs, targets))
        times.append(time.monotonic() - started)
    step = _FORWARD_PASSES_A_STEP * parts * min(times)
    # The shapes may compile side by side, or be cached, so this takes at most half of the time.
    compiling = min(_FORWARD_PASSES_A_STEP * len(dummies) * (times[0] - min(times)), seconds / 2)
    left = _TRAINING_SHARE * (seconds - sum(times) - compiling)
    return processes.from_leader(lambda: int(left / step))
