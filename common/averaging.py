"""A moving average of a model's weights, which is usually a little better than the last ones."""

import contextlib
from collections.abc import Iterator, Sequence

import keras
from keras import ops

from common import parameters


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

    def update(self) -> None:
        """Take in the present values. Call it in each training step, which it lags by one.

        Call it outside any mixed-precision layer, where variables read as bfloat16.
        """
        decay = ops.minimum(self.decay, self.count / (self.count + 9))
        for mean, variable in zip(self.means, self._followed(), strict=True):
            mean.assign(decay * mean + (1 - decay) * ops.stop_gradient(variable))
        self.count.assign_add(1)

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        """Put the averages in the variables' place for a while, once there are any."""
        variables = self._followed() if self.count.numpy() else []
        own = [variable.numpy() for variable in variables]
        try:
            for variable, mean in zip(variables, self.means, strict=False):
                variable.assign(mean.numpy())
            yield
        finally:
            for variable, value in zip(variables, own, strict=True):
                variable.assign(value)
