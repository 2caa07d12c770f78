"""A block of a model, which can be rematerialised, and is traced once for all that are like it."""

import contextlib
import contextvars
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import keras

from common.models import keras_internals, sharding

Tensor = Any
_traces = contextvars.ContextVar[dict[Hashable, Any] | None]("traces", default=None)
_OWN_TO_EACH = ("name", "build", "quantize")  # Keras gives every layer its own of these.


@contextlib.contextmanager
def sharing_traces() -> Iterator[None]:
    """Enclose JAX's tracing of one program. Blocks of one form become calls of one function.

    XLA inlines those calls, so the compiled program is the same. Nothing outlives the trace, so a
    later edit to a block is seen.
    """
    token = _traces.set({})
    try:
        yield
    finally:
        _traces.reset(token)


def is_ours(code: Any) -> bool:
    """Return whether a class or function is this package's or Keras's, and so not a user's edit."""
    return (getattr(code, "__module__", None) or "").startswith(("common.", "keras."))


class RematBlock(keras.layers.Layer):
    """A layer that `Model.compile` can rematerialise. Use `run` in place of calling it.

    Args:
        saves_only_dense: On JAX, even without `rematerialise`, keep only the results of dense
            layers for the gradient. Attention's scores would take most of an accelerator's
            memory, and cost it little to work out again.
    """

    def __init__(self, name: str, *, saves_only_dense: bool = False, **options: Any) -> None:
        super().__init__(name=name, **options)
        self.saves_only_dense, self.rematerialise = saves_only_dense, False

    def run(self, *inputs: Any, **options: Any) -> Tensor:
        """Call the layer. Only `inputs` get gradients."""
        if (traces := _traces.get()) is None:
            return self._run(*inputs, **options)
        import jax

        leaves, structure = jax.tree.flatten((inputs, options))
        arrays = {at: leaf for at, leaf in enumerate(leaves) if hasattr(leaf, "shape")}
        flags = tuple(None if at in arrays else leaf for at, leaf in enumerate(leaves))
        variables = self.variables

        def pure(values: list[Tensor], arrays: dict[int, Tensor]) -> Any:
            inputs, options = structure.unflatten(arrays.get(*pair) for pair in enumerate(flags))
            with keras_internals.standing_in(variables, values):
                output = self._run(*inputs, **options)
                after = enumerate(map(keras_internals.stored_value, variables))
                return output, {at: value for at, value in after if value is not values[at]}

        shared = traces.setdefault((_form(self), structure, flags), jax.jit(pure))
        output, changed = shared(list(map(keras_internals.stored_value, variables)), arrays)
        for at, value in changed.items():
            variables[at].assign(value)
        return output

    def _run(self, *inputs: Any, **options: Any) -> Tensor:
        is_jax = keras.backend.backend() == "jax"
        # Sharded weights are gathered again for the gradient, and not kept whole until then.
        if not (self.rematerialise or (self.saves_only_dense and is_jax) or sharding.is_on()):
            return self(*inputs, **options)

        def call(first: Tensor, *rest: Tensor) -> Tensor:
            with sharding.gathering_after(first, self, rest) as hidden:
                return self(*keras.tree.pack_sequence_as(inputs, [hidden, *rest]), **options)

        if is_jax:
            return self._checkpoint_on_jax(call, keras.tree.flatten(inputs))

        import tensorflow as tf

        return tf.recompute_grad(call)(*keras.tree.flatten(inputs))

    def _checkpoint_on_jax(self, call: Callable[..., Tensor], inputs: list[Tensor]) -> Tensor:
        import jax

        # Batch norm's new statistics must leave as results: an assignment would leak a tracer.
        parts = keras_internals.all_layers(self)
        norms = [part for part in parts if isinstance(part, keras.layers.BatchNormalization)]
        statistics = [each for norm in norms for each in (norm.moving_mean, norm.moving_variance)]
        ranks = {part.lora_rank for part in parts if getattr(part, "lora_enabled", False)}

        def with_statistics(*flat: Tensor) -> tuple[Tensor, list[Tensor]]:
            return call(*flat), [variable.value for variable in statistics]

        def is_dense(step: Any, *operands: Any, **details: Any) -> bool:
            is_product = jax.checkpoint_policies.dots_with_no_batch_dims_saveable
            # LoRA's second product is as large as the layer's result, and costs next to nothing.
            return is_product(step, *operands, **details) and operands[1].shape[0] not in ranks

        policy = None if self.rematerialise else is_dense
        output, values = jax.checkpoint(with_statistics, policy=policy)(*inputs)
        for variable, value in zip(statistics, values, strict=True):
            variable.assign(value)
        return output


def _form(block: keras.layers.Layer) -> Hashable:
    """Return what is equal for two blocks only if they differ in nothing but their values."""
    parts, variables = keras_internals.all_layers(block), block.variables
    places = {id(each): place for place, each in enumerate([*parts, *variables])}

    def described(value: Any) -> Hashable:
        if isinstance(value, list | tuple):
            return tuple(map(described, value))
        if id(value) in places:
            return "part", places[id(value)]
        if isinstance(value, keras.Initializer):  # It has done its work.
            return None
        return value if isinstance(value, int | float | str | None) else ("object", id(value))

    def settings(part: keras.layers.Layer) -> tuple[Any, ...]:
        public = {name: value for name, value in vars(part).items() if not name.startswith("_")}
        listed = [(name, public[name]) for name in public if name not in _OWN_TO_EACH]
        return type(part), part.trainable, part.dtype_policy.name, described(listed)

    if not all(is_ours(type(part)) and is_ours(part.call) for part in parts):
        return id(block)  # A user's code may go by anything, such as the block's name.
    return *map(settings, parts), *((v.shape, v.dtype, v.trainable) for v in variables)
