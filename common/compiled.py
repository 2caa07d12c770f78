"""The few things that JAX and TensorFlow do differently: compiling, and placing a batch."""

import contextlib
from collections.abc import Callable
from typing import Any

import keras


def function(model: keras.Model, step: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """Compile `step(batch)`, which may call `model`, to run over all devices.

    Unlike `model.predict`, this takes batches of several lengths, can reduce its result
    on the device, and cannot leave the model without weights when it fails. Each new
    shape compiles once. The weights are read afresh on every call.

    Returns:
        A function from a nest of arrays, rows first, to a nest of NumPy arrays.
    """
    if keras.backend.backend() == "tensorflow":
        import tensorflow as tf

        traced = tf.function(step, jit_compile=True, autograph=False)
        return lambda batch: _to_numpy(traced(batch))

    import jax

    variables = model.variables

    @jax.jit
    def stateless(values: list[Any], batch: Any) -> Any:
        with keras.StatelessScope(list(zip(variables, values, strict=True))):
            return step(batch)

    return lambda batch: _to_numpy(stateless([v.value for v in variables], distribute(batch)))


def distribute(batch: Any) -> Any:
    """Give each device its rows of `batch`, as `fit` does."""
    distribution = keras.distribution.distribution()
    if distribution is None:
        return keras.tree.map_structure(keras.ops.convert_to_tensor, batch)

    import jax

    def place(array: Any) -> Any:
        return jax.device_put(array, distribution.get_data_layout(array.shape).backend_layout)

    return keras.tree.map_structure(place, batch)


def on_cpu() -> bool:
    """Return whether models are being compiled for a CPU."""
    if keras.backend.backend() == "tensorflow":
        import tensorflow as tf

        return not tf.config.get_visible_devices("GPU")

    import jax

    return jax.default_backend() == "cpu"


def exact_products() -> contextlib.AbstractContextManager[Any]:
    """Stop a TPU from rounding float32 operands to bfloat16 in the enclosed products."""
    if keras.backend.backend() == "tensorflow":
        return contextlib.nullcontext()

    import jax

    return jax.default_matmul_precision("highest")


def _to_numpy(outputs: Any) -> Any:
    return keras.tree.map_structure(keras.ops.convert_to_numpy, outputs)
