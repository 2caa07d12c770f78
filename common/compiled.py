"""Compile a function of a model, and place its batch, on either backend."""

import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator
from concurrent import futures
from typing import Any, NamedTuple

import joblib
import keras
import numpy as np

from common import progress, runtime
from common.models import keras_internals, sharding
from common.models.backends import replicas
from common.runtime import compilations, processes

__all__ = ["distribute", "function", "replicas"]

TRAIN = "train"


class Program(NamedTuple):
    """A JAX `function(state, batch)` with one shape of batch, to compile before it is used.

    Attributes:
        jitted: What will be called, and so what `ahead` must compile.
    """

    name: str
    function: Callable[[Any, Any], Any]
    state: Any
    batch: Any
    jitted: Any = None


class Function:
    """A compiled step: see `function`."""

    def __init__(
        self, model: keras.Model, step: Callable[[Any], Any], *, may_overflow: bool = False
    ) -> None:
        self._variables, self._step = model.variables, step
        self._in_float32: Function | None = None
        if may_overflow:
            self._in_float32 = Function(model, _in_float32(model, step))
        self._shapes: set[tuple[Any, ...]] = set()
        self._jitted: Any = None
        if keras.backend.backend() == "tensorflow":
            self._run = _for_tensorflow(step)
            return

        import jax

        # Every process needs every row of the result.
        options = {"out_shardings": _layout(())} if processes.count > 1 else {}
        self._jitted = jax.jit(self._stateless, **options, **sharding.jit_options())
        self._run = lambda batch: self._jitted(self._values(), distribute(batch))

    def __call__(self, batch: Any) -> Any:
        """Return the step's results as NumPy arrays."""
        shapes = tuple(np.shape(part) for part in keras.tree.flatten(batch))
        with contextlib.ExitStack() as first_call:
            if shapes not in self._shapes:
                self._shapes.add(shapes)
                first_call.enter_context(progress.waiting("Compiling a new shape"))
                if self._jitted is None:
                    first_call.enter_context(compilations.timing())
            results = keras.tree.map_structure(keras.ops.convert_to_numpy, self._run(batch))
        if not self._in_float32 or all(np.isfinite(r).all() for r in keras.tree.flatten(results)):
            return results
        if not self._in_float32._shapes:
            print("A batch overflowed in float16. Any that does is predicted again in float32.")
        return self._in_float32(batch)

    def program(self, name: str, batch: Any) -> Program:
        """Return what a call on `batch` would compile."""
        return Program(name, self._stateless, self._values(), batch, self._jitted)

    def _values(self) -> list[Any]:
        return _state(self._variables)

    def _stateless(self, values: list[Any], batch: Any) -> Any:
        pairs = list(zip(self._variables, values, strict=True))
        with keras.StatelessScope(pairs), sharding.gathering():
            return self._step(batch)


def function(model: keras.Model, step: Callable[[Any], Any]) -> Function:
    """Compile `step(batch)`, which may call `model`, to run over all devices.

    Unlike `model.predict`, this takes batches of several lengths, can reduce its result
    on the device, and works across processes. Each new shape compiles once. The weights are
    read afresh on every call. A batch that overflows in float16 is run again in float32.

    Returns:
        A function from a nest of arrays to a nest of NumPy arrays, all rows first.
    """
    return Function(model, step, may_overflow=model.compute_dtype == "float16")


def _in_float32(model: keras.Model, step: Callable[[Any], Any]) -> Callable[[Any], Any]:
    def traced(batch: Any) -> Any:
        policies = [(layer, layer.dtype_policy) for layer in keras_internals.all_layers(model)]
        try:
            for layer, _ in policies:
                layer.dtype_policy = "float32"
            return step(batch)
        finally:
            for layer, policy in policies:
                layer.dtype_policy = policy

    return traced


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
            layouts = tuple([each.value.sharding for each in group] for group in self._groups)
            options["out_shardings"] = None, layouts
        if model.jit_compile:
            self.jitted = jax.jit(step, donate_argnums=0, **options)
        self._step = self.jitted or step

    def __call__(self, batch: Any) -> dict[str, Any]:
        """Start a step on this process's rows. Reading its losses or its rate waits for it."""
        if keras.backend.backend() == "tensorflow":
            return self._step(batch)
        state = tuple(map(keras_internals.arrays_of, self._groups))
        logs, state = self._step(state, _place(batch))
        keras_internals.replace_arrays(self._variables, itertools.chain(*state))
        return logs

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
    state = tuple(map(_state, _state_groups(model)))
    jitted = None if is_plan else TrainingStep.of(model).jitted
    return Program(TRAIN, lambda *both: model.train_step(*both)[::-1], state, batch, jitted)


@contextlib.contextmanager
def ahead(first: Iterable[Program], later: Iterable[Program]) -> Iterator[None]:
    """Compile programs side by side, so that their calls compile nothing.

    The `first` are ready on entering, and the `later` on leaving. All are traced in this thread,
    where Keras keeps its settings. XLA then needs no Python.
    """
    pool = futures.ThreadPoolExecutor(joblib.cpu_count())

    def start(programs: Iterable[Program]) -> list[futures.Future[Any]]:
        lowered = (p.jitted.lower(p.state, distribute(p.batch)) for p in programs if p.jitted)
        return [pool.submit(each.compile) for each in lowered]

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


def distribute(batch: Any) -> Any:
    """Give each of JAX's devices its rows of a global `batch`, as `fit` does."""
    if processes.count > 1:
        batch = keras.tree.map_structure(lambda rows: rows[processes.own_rows(len(rows))], batch)
    return _place(batch)


def _place(local_rows: Any) -> Any:
    """Start sending this process's rows of a batch to its devices."""
    if keras.backend.backend() != "jax":
        return keras.tree.map_structure(keras.ops.convert_to_tensor, local_rows)

    import jax

    if keras.distribution.distribution() is None:
        return jax.device_put(local_rows)

    def place(array: Any) -> Any:
        return jax.make_array_from_process_local_data(_layout(array.shape), np.asarray(array))

    return keras.tree.map_structure(place, local_rows)


def _state_groups(model: keras.Model) -> tuple[list[keras.Variable], ...]:
    """Return the variables that `train_step` takes on JAX, in its order."""
    trainable, others = model.trainable_variables, model.non_trainable_variables
    return trainable, others, model.optimizer.variables, model.metrics_variables


def _ids(groups: Iterable[Iterable[keras.Variable]]) -> list[list[int]]:
    return [list(map(id, group)) for group in groups]


def _state(variables: Iterable[keras.Variable]) -> list[Any]:
    """Return JAX's arrays, and the shape in place of a variable that has none."""
    import jax

    stored = ((variable, keras_internals.stored_value(variable)) for variable in variables)
    return [jax.ShapeDtypeStruct(v.shape, v.dtype) if own is None else own for v, own in stored]


def _layout(shape: tuple[int, ...]) -> Any:
    """Return JAX's sharding by rows, or for a shape of no axes, a copy on every device."""
    import jax

    mesh = keras_internals.jax_mesh()
    return jax.NamedSharding(mesh, jax.sharding.PartitionSpec(*mesh.axis_names[: len(shape)]))


def _for_tensorflow(step: Callable[[Any], Any]) -> Callable[[Any], Any]:
    import tensorflow as tf

    if replicas() == 1:
        return tf.function(step, jit_compile=True, autograph=False)

    def inner(shard: Any) -> Any:
        if runtime.on_cpu():  # XLA compiles once for each device, which only real ones repay.
            return step(shard)
        return tf.function(step, jit_compile=True, autograph=False)(shard)

    @tf.function(autograph=False)
    def run(batch: Any) -> Any:
        results = _on_each_replica(inner, batch)
        return tf.nest.map_structure(lambda *parts: tf.concat(parts, 0), *results)

    return run


def _training_on_tensorflow(model: keras.Model) -> Callable[[Any], Any]:
    import tensorflow as tf

    def run(batch: Any) -> Any:
        rate = keras.ops.convert_to_tensor(model.optimizer.learning_rate)
        return {**_on_each_replica(model.train_step, batch)[0], "learning_rate": rate}

    if model.run_eagerly:
        return run
    return tf.function(run, jit_compile=model.jit_compile, autograph=False)


def _on_each_replica(step: Callable[[Any], Any], batch: Any) -> Any:
    """Return what `step` gives for each of TensorFlow's replicas, on its own rows."""
    import tensorflow as tf

    strategy = tf.distribute.get_strategy()

    def own_rows(context: Any) -> Any:
        count, number = context.num_replicas_in_sync, context.replica_id_in_sync_group
        return tf.nest.map_structure(lambda part: tf.split(part, count)[number], batch)

    shards = strategy.experimental_distribute_values_from_function(own_rows)
    return strategy.experimental_local_results(strategy.run(step, (shards,)))
