"""Compile a model's training step or any function of it, on either backend, and ahead of use."""

import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator
from concurrent import futures
from typing import Any

import joblib
import keras

from common import progress, runtime
from common.models import keras_internals, programs, sharding
from common.models.backends import is_one_jax_device, replicas
from common.models.programs import Program, distribute, function

__all__ = ["distribute", "function", "replicas"]

TRAIN = "train"


class TrainingStep:
    """A model's `train_step`, compiled. Its variables hold the new state as soon as it returns.

    Attributes:
        jitted: On JAX, unless the model is to run eagerly, the function of `(state, batch)`.
    """

    def __init__(self, model: keras.Model) -> None:
        self._groups, self.jitted = _state_groups(model), None
        self._step: Callable[..., Any]
        self._variables = list(itertools.chain(*self._groups))
        if keras.backend.backend() == "tensorflow":
            self._step = _training_on_tensorflow(model)
            return
        import jax

        def step(state: Any, batch: Any) -> Any:
            with keras.StatelessScope(list(zip(self._groups[2], state[2], strict=True))):
                rate = keras.ops.convert_to_tensor(model.optimizer.learning_rate)
            logs, state = model.train_step(state, batch)
            return {**logs, "learning_rate": rate}, state

        options = sharding.jit_options()
        if keras.distribution.distribution() is not None:
            layouts = tuple(
                [variable.value.sharding for variable in group] for group in self._groups
            )
            options["out_shardings"] = None, layouts
        if model.jit_compile:
            self.jitted = jax.jit(step, donate_argnums=0, **options)
        self._step = self.jitted or step

    def __call__(self, batch: Any) -> dict[str, Any]:
        """Start a step on this process's rows. Reading its losses or its rate waits for it."""
        if keras.backend.backend() == "tensorflow":
            return self._step(batch)
        if not (self.jitted and is_one_jax_device()):  # To one, the call sends it much sooner.
            batch = programs.to_devices(batch)
        logs, state = self._step(tuple(map(keras_internals.arrays_of, self._groups)), batch)
        keras_internals.replace_arrays(self._variables, itertools.chain(*state))
        return logs

    def adopt(self, executable: Any) -> None:
        """Run what was compiled from the `jitted` of an equal model, for one shape of batch."""
        self._step = executable

    @classmethod
    def of(cls, model: keras.Model) -> "TrainingStep":
        """Return the model's step. It is made once, so that later runs compile nothing again."""
        present = model.compiled_step
        if not (present and _ids(present._groups) == _ids(_state_groups(model))):
            model.compiled_step = cls(model)
        return model.compiled_step


def training_step(model: keras.Model, batch: Any) -> Program:
    """Return what training compiles for `batch`, with the new state first among its results."""
    is_plan = runtime.active and runtime.active.preflight
    if not model.optimizer.built:
        with keras_internals.unallocated() if is_plan else contextlib.nullcontext():
            model.optimizer.build(model.trainable_variables)
    state = tuple(map(programs.state_of, _state_groups(model)))
    jitted = None if is_plan else TrainingStep.of(model).jitted
    return Program(TRAIN, lambda *both: model.train_step(*both)[::-1], state, batch, jitted)


@contextlib.contextmanager
def ahead(first: Iterable[Program], later: Iterable[Program]) -> Iterator[None]:
    """Compile programs side by side, so that their calls compile nothing.

    The `first` are ready on entering, and the `later` on leaving. All are traced in this thread,
    where Keras keeps its settings. XLA then needs no Python.
    """
    pool = futures.ThreadPoolExecutor(joblib.cpu_count())

    def start(group: Iterable[Program]) -> list[futures.Future[Any]]:
        lowered = (p.jitted.lower(p.state, distribute(p.batch)) for p in group if p.jitted)
        return [pool.submit(program.compile) for program in lowered]

    def wait(started: list[futures.Future[Any]]) -> None:
        for future in progress.track(started, "Compiling", "programs"):
            future.result()

    try:
        with progress.waiting("Tracing every shape"):
            needed, others = start(first), start(later)
        del first, later  # They hold the model's arrays.
        wait(needed)
        yield
        wait(others)
    finally:
        pool.shutdown(wait=False, cancel_futures=True)  # The stop button must not wait for XLA.


def _state_groups(model: keras.Model) -> tuple[list[keras.Variable], ...]:
    """Return the variables that `train_step` takes on JAX, in its order."""
    trainable, others = model.trainable_variables, model.non_trainable_variables
    return trainable, others, model.optimizer.variables, model.metrics_variables


def _ids(groups: Iterable[Iterable[keras.Variable]]) -> list[list[int]]:
    return [list(map(id, group)) for group in groups]


def _training_on_tensorflow(model: keras.Model) -> Callable[[Any], Any]:
    import tensorflow as tf

    def run(batch: Any) -> Any:
        rate = keras.ops.convert_to_tensor(model.optimizer.learning_rate)
        return {**programs.on_each_replica(model.train_step, batch)[0], "learning_rate": rate}

    if model.run_eagerly:
        return run
    return tf.function(run, jit_compile=model.jit_compile, autograph=False)
