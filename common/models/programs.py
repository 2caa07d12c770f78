"""Compile a function of a model, and place its batch, on either backend."""

import contextlib
import functools
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, TypeVar

import keras
import numpy as np

from common import progress, runtime
from common.models import blocks, keras_internals, sharding
from common.models.backends import replicas
from common.runtime import compilations, processes

Item = TypeVar("Item")
Pending = Callable[[], Any]  # Waits for work that the devices were given, and returns its result.
BATCHES_AHEAD = 2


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
        return self.start(batch)()

    def start(self, batch: Any) -> Pending:
        """Give the devices a batch, and return what waits for its results."""
        shapes = tuple(np.shape(part) for part in keras.tree.flatten(batch))
        with contextlib.ExitStack() as first_call:
            if shapes not in self._shapes:
                self._shapes.add(shapes)
                first_call.enter_context(progress.waiting("Compiling a new shape"))
                if self._jitted is None:
                    first_call.enter_context(compilations.timing())
            return functools.partial(self._read, self._run(batch), batch)

    def program(self, name: str, batch: Any) -> Program:
        """Return what a call on `batch` would compile."""
        return Program(name, self._stateless, self._values(), batch, self._jitted)

    def _read(self, started: Any, batch: Any) -> Any:
        results = keras.tree.map_structure(keras.ops.convert_to_numpy, started)
        if not self._in_float32 or all(np.isfinite(r).all() for r in keras.tree.flatten(results)):
            return results
        if not self._in_float32._shapes:
            print("A batch overflowed in float16. Any that does is predicted again in float32.")
        return self._in_float32(batch)

    def _values(self) -> list[Any]:
        return state_of(self._variables)

    def _stateless(self, values: list[Any], batch: Any) -> Any:
        pairs = list(zip(self._variables, values, strict=True))
        with keras.StatelessScope(pairs), sharding.gathering(), blocks.sharing_traces():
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


def in_flight(
    start: Callable[[Item], Pending], items: Iterable[Item]
) -> Iterator[tuple[Item, Any]]:
    """Yield each item with its result. The devices work on later ones while the host uses it."""
    started: deque[tuple[Item, Pending]] = deque()
    for item in items:
        started.append((item, start(item)))
        if len(started) > BATCHES_AHEAD:
            oldest, wait = started.popleft()
            yield oldest, wait()
    yield from ((item, wait()) for item, wait in started)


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


def distribute(batch: Any) -> Any:
    """Give each of JAX's devices its rows of a global `batch`, as `fit` does."""
    if processes.count > 1:
        batch = keras.tree.map_structure(lambda rows: rows[processes.own_rows(len(rows))], batch)
    return to_devices(batch)


def to_devices(local_rows: Any) -> Any:
    """Start sending this process's rows of a batch to its devices."""
    if keras.backend.backend() != "jax":
        return keras.tree.map_structure(keras.ops.convert_to_tensor, local_rows)

    import jax

    if keras.distribution.distribution() is None:
        return jax.device_put(local_rows)

    def place(array: Any) -> Any:
        return jax.make_array_from_process_local_data(_layout(array.shape), np.asarray(array))

    return keras.tree.map_structure(place, local_rows)


def state_of(variables: Iterable[keras.Variable]) -> list[Any]:
    """Return JAX's arrays, and the shape in place of a variable that has none."""
    import jax

    stored = ((variable, keras_internals.stored_value(variable)) for variable in variables)
    return [
        jax.ShapeDtypeStruct(v.shape, v.dtype) if array is None else array for v, array in stored
    ]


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
        results = on_each_replica(inner, batch)
        return tf.nest.map_structure(lambda *parts: tf.concat(parts, 0), *results)

    return run


def on_each_replica(step: Callable[[Any], Any], batch: Any) -> Any:
    """Return what `step` gives for each of TensorFlow's replicas, on its own rows."""
    import tensorflow as tf

    strategy = tf.distribute.get_strategy()

    def own_rows(context: Any) -> Any:
        count, number = context.num_replicas_in_sync, context.replica_id_in_sync_group
        return tf.nest.map_structure(lambda part: tf.split(part, count)[number], batch)

    shards = strategy.experimental_distribute_values_from_function(own_rows)
    return strategy.experimental_local_results(strategy.run(step, (shards,)))
