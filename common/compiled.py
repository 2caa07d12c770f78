"""Compile a function of a model, and place its batch, on either backend."""

import contextlib
from collections.abc import Callable
from typing import Any, NamedTuple

import keras
import numpy as np

from common import progress, runtime
from common.models import keras_internals
from common.models.backends import replicas
from common.runtime import processes

__all__ = ["distribute", "function", "replicas"]


class Program(NamedTuple):
    """A JAX `function(state, batch)` with one shape of batch, for `common.preflight`."""

    name: str
    function: Callable[[Any, Any], Any]
    state: Any
    batch: Any


class Function:
    """A compiled step: see `function`."""

    def __init__(self, model: keras.Model, step: Callable[[Any], Any]) -> None:
        self._variables, self._step = model.variables, step
        self._shapes: set[tuple[Any, ...]] = set()
        if keras.backend.backend() == "tensorflow":
            self._run = _for_tensorflow(step)
            return

        import jax

        # Every process needs every row of the result.
        options = {"out_shardings": _layout(())} if processes.count > 1 else {}
        jitted = jax.jit(self._stateless, **options)
        self._run = lambda batch: jitted(self._values(), distribute(batch))

    def __call__(self, batch: Any) -> Any:
        """Return the step's results as NumPy arrays."""
        shapes = tuple(np.shape(part) for part in keras.tree.flatten(batch))
        is_known = shapes in self._shapes
        self._shapes.add(shapes)
        with contextlib.nullcontext() if is_known else progress.waiting("Compiling a new shape"):
            return keras.tree.map_structure(keras.ops.convert_to_numpy, self._run(batch))

    def program(self, name: str, batch: Any) -> Program:
        """Return what a call on `batch` would compile."""
        return Program(name, self._stateless, self._values(), batch)

    def _values(self) -> list[Any]:
        return [variable.value for variable in self._variables]

    def _stateless(self, values: list[Any], batch: Any) -> Any:
        with keras.StatelessScope(list(zip(self._variables, values, strict=True))):
            return self._step(batch)


def function(model: keras.Model, step: Callable[[Any], Any]) -> Function:
    """Compile `step(batch)`, which may call `model`, to run over all devices.

    Unlike `model.predict`, this takes batches of several lengths, can reduce its result
    on the device, and works across processes. Each new shape compiles once. The weights are
    read afresh on every call.

    Returns:
        A function from a nest of arrays to a nest of NumPy arrays, all rows first.
    """
    return Function(model, step)


def distribute(batch: Any) -> Any:
    """Give each of JAX's devices its rows of a global `batch`, as `fit` does."""
    if keras.distribution.distribution() is None:
        return keras.tree.map_structure(keras.ops.convert_to_tensor, batch)

    import jax

    def place(array: Any) -> Any:
        own = np.asarray(array)[processes.own_rows(len(array))]
        return jax.make_array_from_process_local_data(_layout(array.shape), own)

    return keras.tree.map_structure(place, batch)


def _layout(shape: tuple[int, ...]) -> Any:
    """Return JAX's sharding by rows, or for a shape of no axes, a copy on every device."""
    import jax

    mesh = keras_internals.jax_mesh()
    return jax.NamedSharding(mesh, jax.sharding.PartitionSpec(*mesh.axis_names[: len(shape)]))


def _for_tensorflow(step: Callable[[Any], Any]) -> Callable[[Any], Any]:
    import tensorflow as tf

    if (count := replicas()) == 1:
        return tf.function(step, jit_compile=True, autograph=False)
    strategy = tf.distribute.get_strategy()

    def inner(shard: Any) -> Any:
        if runtime.on_cpu():  # XLA compiles once for each device, which only real ones repay.
            return step(shard)
        return tf.function(step, jit_compile=True, autograph=False)(shard)

    @tf.function(autograph=False)
    def run(batch: Any) -> Any:
        def own_rows(context: Any) -> Any:
            number = context.replica_id_in_sync_group
            return tf.nest.map_structure(lambda part: tf.split(part, count)[number], batch)

        shards = strategy.experimental_distribute_values_from_function(own_rows)
        results = strategy.experimental_local_results(strategy.run(inner, (shards,)))
        return tf.nest.map_structure(lambda *parts: tf.concat(parts, 0), *results)

    return run
