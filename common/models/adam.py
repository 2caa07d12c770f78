"""Adam's arithmetic on JAX, as Keras has it. It is traced once for each shape of weight.

It also takes the gradient of an embedding as the few rows that a batch looked up.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

Tensor = Any


class RowGradient(NamedTuple):
    """A table's gradient: `dense`, with `rows` added at `ids`.

    Attributes:
        dense: From any other use of the table. With none it is zeros, which XLA never stores.
        ids: No two name one row. Those past the table's end stand for nothing.
    """

    dense: Tensor
    ids: Tensor
    rows: Tensor

    @classmethod
    def of(cls, dense: Tensor, ids: Tensor, looked_up: Tensor) -> "RowGradient":
        """Add up the gradients of the `looked_up` rows that have the same id."""
        import jax.numpy as jnp

        distinct, places = jnp.unique(
            ids.ravel(), return_inverse=True, size=ids.size, fill_value=len(dense)
        )
        rows = looked_up.reshape(ids.size, -1)
        return cls(dense, distinct, jnp.zeros_like(rows).at[places].add(rows))

    def added_squares(self) -> Tensor:
        """Return by how much `rows` raise the squares of `dense`."""
        return self.rows * (self.rows + 2 * self.dense.at[self.ids].get(mode="clip"))


def _jitted(function: Callable[..., Any]) -> Callable[..., Any]:
    """Do what `jax.jit` does, but import JAX only at the first call."""

    @functools.cache
    def jitted() -> Any:
        import jax

        return jax.jit(function)

    return functools.wraps(function)(lambda *arguments: jitted()(*arguments))


def clip(gradients: Sequence[Any], limit: float) -> list[Any]:
    """Scale gradients down to a global norm of `limit`. One that is not finite spoils them all."""
    import jax.numpy as jnp

    norm = jnp.sqrt(jnp.stack(list(map(_squared_norm, gradients))).sum())
    scale = limit * jnp.minimum(1 / norm, 1 / limit) + (norm - norm)
    return [
        each._replace(dense=each.dense * scale, rows=each.rows * scale)
        if isinstance(each, RowGradient)
        else each * scale
        for each in gradients
    ]


@_jitted
def _squared_norm(gradient: Any) -> Tensor:
    if isinstance(gradient, RowGradient):
        return _squared_norm(gradient.dense) + gradient.added_squares().sum()
    return (gradient * gradient).sum()


@_jitted
def decay(weight: Tensor, share: float, rate: Tensor) -> Tensor:
    """Return a weight after its decay."""
    return (weight - weight * share * rate).astype(weight.dtype)


@_jitted
def update(
    state: Sequence[Tensor], gradient: Any, rate: Tensor, step: Tensor, constants: Any
) -> Any:
    """Return the new weight, momentum and velocity, which are the `state`.

    Args:
        step: Counted from 0.
        constants: `beta_1`, `beta_2`, one minus each of those, and `epsilon`.
    """
    import jax.numpy as jnp

    (weight, momentum, velocity), (beta_1, beta_2, new_1, new_2, epsilon) = state, constants
    dense = (gradient.dense if isinstance(gradient, RowGradient) else gradient).astype(weight.dtype)
    momentum += (dense - momentum) * new_1
    velocity += (dense * dense - velocity) * new_2
    if isinstance(gradient, RowGradient):
        momentum = momentum.at[gradient.ids].add(gradient.rows * new_1, mode="drop")
        velocity = velocity.at[gradient.ids].add(gradient.added_squares() * new_2, mode="drop")
        velocity = velocity.at[gradient.ids].max(0, mode="drop")  # The parts may nearly cancel.
    taken = (step + 1).astype(weight.dtype)
    rate = rate * jnp.sqrt(1 - jnp.power(beta_2, taken)) / (1 - jnp.power(beta_1, taken))
    return weight - momentum * rate / (jnp.sqrt(velocity) + epsilon), momentum, velocity
