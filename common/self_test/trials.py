"""Train one of the self-test's models for a few steps, in the loop that the notebooks use."""

import contextlib
import dataclasses
import gc
import io
import itertools
import math
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import keras
import numpy as np
import pandas as pd

from common import callbacks, compiled, outputs, runs, scoring
from common.runtime import compilation_cache
from common.self_test import arithmetic
from common.self_test.families import Case

COMPARED_STEPS, _WARM_UP, _BATCHES = 4, 2, 3
_SETTINGS = {
    **{"MODEL": "tiny", "PRETRAINED": False, "MONITOR": "age", "EPOCHS": 0, "MAX_HOURS": 0},
    **{"TENSORBOARD": False, "PROFILE": False, "CHECKPOINT_EVERY": 0, "CHECKPOINT_GB": 0},
}


class Lowered(NamedTuple):
    """A training step that is ready for the compiler, its FLOPs, and the time that tracing took."""

    program: Any
    flops: float
    seconds: float


class _SavedOnce(runs.Run):
    """Writes a checkpoint at its first validation alone. A full one takes gigabytes."""

    def save(self) -> None:
        if self.step == self.every < self.steps:
            super().save()


def lower(case: Case, devices: int) -> Lowered:
    """Trace a step in the accelerator's form, and leave the devices' memory free again."""
    gc.collect()
    batch = compiled.distribute(case.full_batch(devices))
    step = compiled.training_step(case.model(initialise=False), batch)
    started = time.perf_counter()
    program = (traced := step.jitted.trace(step.state, batch)).lower()
    seconds = time.perf_counter() - started
    return Lowered(program, arithmetic.count(traced.jaxpr), seconds)


def losses(case: Case, devices: int, executable: Any) -> tuple[list[float], list[float]]:
    """Return the losses of a few steps on one batch: on the devices, and in float32 on the CPU."""

    def of(model: Any, executable: Any = None) -> list[float]:
        with _scratch() as folder:
            run = _train(model, executable, [case.full_batch(devices)], folder, COMPARED_STEPS, 0)
        return run.history["loss"].tolist()[1:]

    found = of(case.model(), executable)
    with _on_the_cpu():
        plain = dataclasses.replace(case, passes=1, rematerialise=False)
        return found, of(plain.model(for_cpu=True))


def pace_and_resuming(case: Case, devices: int, executable: Any, timed: int) -> dict[str, float]:
    """Time some steps, save, and take a few more: both straight on, and from the checkpoint.

    Returns:
        A step's seconds, the share of those in which the devices wait, and how far apart the two
        runs' weights end, as a share of how far they moved after the checkpoint.
    """
    batches = [case.full_batch(devices, seed) for seed in range(_BATCHES)]
    every, times = _WARM_UP + timed + 1, list[float]()

    def note_time(number: int, logs: Any) -> None:
        if len(times) < 2 and number + 1 in (_WARM_UP, _WARM_UP + timed):
            logs["batch_loss"]  # Reading it waits for the step.
            times.append(time.perf_counter())

    def ending(model: Any, folder: Path, **options: Any) -> tuple[Any, dict[str, np.ndarray]]:
        run = _train(model, executable, batches, folder, every + 2, every, **options)
        return run.state.best_weights, {v.path: v.numpy() for v in model.trainable_variables}

    with _scratch() as folder:
        gc.collect()
        clock = keras.callbacks.LambdaCallback(on_train_batch_end=note_time)
        saved, unbroken = ending(case.model(), folder / "unbroken", listeners=[clock])
        gc.collect()
        model = case.model(initialise=bool(case.lora_rank))  # The checkpoint has all other weights.
        _, resumed = ending(model, folder / "resumed", resume_from=folder / "unbroken")

    def distance(other: dict[str, np.ndarray]) -> float:
        return math.hypot(*(np.linalg.norm(own - other[path]) for path, own in unbroken.items()))

    step, bare = (times[1] - times[0]) / timed, _bare_step(model, executable, batches[0], timed)
    found = {"step_seconds": step, "waiting_share": max(1 - bare / step, 0)}
    return found | {"resume_gap": distance(resumed) / distance(saved)}


def _bare_step(model: Any, executable: Any, batch: Any, steps: int) -> float:
    """Return a step's seconds when its batch is in place, and the host does nothing else."""
    state, batch = compiled.training_step(model, batch).state, compiled.distribute(batch)
    for count in (_WARM_UP, steps):
        started = time.perf_counter()
        for _ in range(count):
            logs, state = executable(state, batch)
        jax.block_until_ready(logs)
    return (time.perf_counter() - started) / steps


def _train(
    model: Any,
    executable: Any,
    batches: Sequence[Any],
    folder: Path,
    steps: int,
    every: int,
    *,
    listeners: Sequence[Any] = (),
    resume_from: Path | str = "",
) -> runs.Run:
    """Train as a notebook does. The first validation is the best, and nothing is exported."""
    settings = _SETTINGS | {"STEPS": steps, "EVALUATE_EVERY": every or steps}
    run: runs.Run = _SavedOnce(
        model,
        settings | {"OUTPUT_DIR": str(folder), "RESUME_FROM": str(resume_from)},
        rows=1,
        batch_size=1,
        must_match={},
        evaluate=lambda: callbacks.Evaluation(scoring.lower(age=run.step), pd.DataFrame()),
        export=lambda target: None,
    )
    run.begin()
    if executable:
        compiled.TrainingStep.of(model).adopt(executable)
    stream = itertools.islice(itertools.cycle(batches), run.step, None)
    model.fit(stream, callbacks=[run, *listeners], **run.fit_options)
    return run


@contextlib.contextmanager
def _scratch() -> Iterator[Path]:
    """Give runs a folder that does not last, and keep their logs out of the notebook."""
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        try:
            yield Path(folder)
        finally:
            outputs.release()
            compilation_cache.use_local()  # On a TPU, a run keeps its programs in its folder.


@contextlib.contextmanager
def _on_the_cpu() -> Iterator[None]:
    """Have the models that are built here train on one CPU device, in float32."""
    layout, policy = keras.distribution.distribution(), keras.config.dtype_policy()
    keras.distribution.set_distribution(None)
    keras.config.set_dtype_policy("float32")
    try:
        with jax.default_device(jax.local_devices(backend="cpu")[0]):
            yield
    finally:
        keras.distribution.set_distribution(layout)
        keras.config.set_dtype_policy(policy)
