"""Skip the work on an embedding table that a batch does not need, on JAX. Results stay the same."""

import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from keras import ops

Tensor = Any
# It pays in a table of this many weights, if a batch has ids for at most this share of its rows.
LARGE_TABLE, _FEW_IDS = 2**20, 1 / 8


class Lookup(NamedTuple):
    """An embedding's lookup, whose gradient is taken at its result and not at the whole table.

    Attributes:
        layer: A `layers.Embedding`.
        zeros: Of the result's shape.
    """

    layer: Any
    zeros: Tensor

    @classmethod
    def of(cls, layer: Any, shape: tuple[int, ...]) -> "Lookup | None":
        """Return a layer's lookup of ids of that shape, if they are few for so large a table."""
        rows, width = layer.table.shape
        pays = rows * width >= LARGE_TABLE and np.prod(shape) <= _FEW_IDS * rows
        return cls(layer, ops.zeros((*shape, width))) if pays and layer.table.trainable else None

    @contextlib.contextmanager
    def probed(self, probe: Tensor) -> Iterator[list[Tensor]]:
        """Add `probe` to the layer's first result of its shape, and yield a list for those ids."""
        found: list[Tensor] = []

        def look_up(ids: Tensor) -> Tensor:
            table = self.layer.table.value
            if found or ids.shape != probe.shape[:-1]:
                return ops.take(table, ids, axis=0)
            found.append(ids)
            return ops.take(ops.stop_gradient(table), ids, axis=0) + probe

        self.layer.stand_in = look_up
        try:
            yield found
        finally:
            self.layer.stand_in = None


def wanted_scores(hidden: Tensor, table: Tensor, wanted: Tensor) -> Tensor:
    """Score a quarter, a half or all of the positions: the fewest that hold the wanted ones."""
    import jax

    flat, order = hidden.reshape(wanted.size, -1), (~wanted).ravel().argsort()
    sizes = [-(-wanted.size // parts) for parts in (4, 2, 1)]
    choice = (wanted.sum() > np.array(sizes[:-1])).sum()

    def forward(size: int, flat: Tensor, table: Tensor, order: Tensor) -> Tensor:
        logits = flat[order[:size]] @ table.T
        return ops.zeros((len(flat), len(table))).at[order[:size]].set(logits, unique_indices=True)

    def backward(size: int, slope: Tensor, flat: Tensor, table: Tensor, order: Tensor) -> Any:
        return jax.vjp(partial(forward, size, order=order), flat, table)[1](slope)

    def chosen(function: Callable[..., Any], choice: Tensor, *operands: Tensor) -> Any:
        return jax.lax.switch(choice, [partial(function, size) for size in sizes], *operands)

    # Differentiated by JAX, every branch would also fill in what the others keep for the gradient.
    scores = jax.custom_vjp(lambda *given: chosen(forward, *given))
    scores.defvjp(
        lambda *given: (chosen(forward, *given), given),
        lambda given, slope: (None, *chosen(backward, given[0], slope, *given[1:]), None),
    )
    return scores(choice, flat, table, order).reshape(*wanted.shape, -1)
