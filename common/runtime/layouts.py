"""Say which slice of a variable each device stores, when the weights are sharded."""

from collections.abc import Sequence
from typing import Any

import keras


class ShardedDataParallel(keras.distribution.DataParallel):
    """Data parallelism in which each device stores a slice of every weight and moment."""

    def get_variable_layout(self, variable: keras.Variable) -> Any:
        """Return the layout that `axis` gives."""
        return layout(variable.shape, axis(variable, self.device_mesh.devices.size))


def axis(variable: Any, count: int) -> int | None:
    """Return the longest axis that `count` devices can share equally. With none, each has a copy.

    Example:
        RoBERTa's 50,265 tokens do not divide by eight, but its width does.

        >>> import jax
        >>> table = jax.ShapeDtypeStruct((50_265, 768), "float32")
        >>> axis(table, 8), axis(table, 5), axis(table, 7)
        (1, 0, None)
    """
    shape, is_float = variable.shape, "float" in str(variable.dtype)
    fitting = [at for at, size in enumerate(shape) if size % count == 0 and is_float and count > 1]
    return max(fitting, key=shape.__getitem__, default=None)


def layout(shape: Sequence[int], divided: int | None) -> keras.distribution.TensorLayout:
    """Return the layout that splits the `divided` axis, or with None, copies the whole."""
    mesh = keras.distribution.distribution().device_mesh
    names = [mesh.axis_names[0] if at == divided else None for at in range(len(shape))]
    return keras.distribution.TensorLayout(names, mesh)
