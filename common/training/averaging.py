"""A moving average of a model's weights, which is usually a little better than the last ones."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import keras
from keras import ops

from common import parameters

Tensor = Any


class MovingAverage(keras.layers.Layer):
    """Follows some variables. Unlike Keras's `use_ema`, it takes in batch norm's statistics.

    The decay starts at 0 and grows towards `decay`, so a short run is not dominated by
    the weights that it began with.
    """

    def __init__(self, variables: Sequence[keras.Variable], decay: float) -> None:
        super().__init__(name="average", dtype="float32")
        parameters.fraction(AVERAGE_DECAY=decay)
        self.decay = decay
        self._followed = lambda: variables  # Keras would adopt a list as this layer's own.
        self.count = self.add_weight((), "zeros", trainable=False, name="count")
        self.means = [
            self.add_weight(variable.shape, "zeros", trainable=False, name=f"mean_{number}")
            for number, variable in enumerate(variables)
        ]
        self.built = True

    def call(self, inputs: Tensor, training: bool = False) -> Tensor:
        """In training, take in the values that the last step left. Make it a model's first layer.

        Being a float32 layer, it reads them unrounded even in a bfloat16 model.
        """
        if training:
            for mean, value in zip(self.means, self._with_present(), strict=True):
                mean.assign(ops.stop_gradient(value))
            self.count.assign_add(1)
        return inputs

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        """Put the averages in the variables' place for a while."""
        own = [variable.numpy() for variable in self._followed()]
        try:
            for variable, value in zip(self._followed(), self._with_present(), strict=True):
                variable.assign(value)
            yield
        finally:
            for variable, value in zip(self._followed(), own, strict=True):
                variable.assign(value)

    def _with_present(self) -> list[Tensor]:
        decay = ops.minimum(self.decay, self.count / (self.count + 9))
        pairs = zip(self.means, self._followed(), strict=True)
        return [decay * mean + (1 - decay) * variable for mean, variable in pairs]
