"""AdamW with a faster head, and the learning-rate schedules."""

from collections.abc import Iterable, Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from common.models import keras_internals
from common.models.steps import WAYS_TO_CLIP

Tensor = Any


class AdamW(keras_internals.ReduceThenClipAdamW):
    """Keras's AdamW, with a higher rate for chosen variables.

    Biases and norm scales are not decayed.

    Args:
        fast_variables: Usually a new head, which has further to go than the rest.
        fast_factor: What their learning rate is multiplied by: one number, or one for each.

    Attributes:
        rate_factors: Those numbers, by the variables' paths.
        states_clipping: Whether it was told how to clip, if only with None. If not, in a later
            stage it clips as the stage before did.
    """

    def __init__(
        self,
        learning_rate: Any,
        *,
        fast_variables: Iterable[keras.Variable] = (),
        fast_factor: float | Sequence[float] = 1.0,
        **options: Any,
    ) -> None:
        super().__init__(learning_rate, **options)
        variables = list(fast_variables)
        factors = np.broadcast_to(fast_factor, len(variables)).tolist()
        pairs = list(zip(variables, factors, strict=True))
        self._factors = {keras_internals.variable_key(self, v): factor for v, factor in pairs}
        self.rate_factors = {variable.path: factor for variable, factor in pairs if factor != 1}
        self._scales: dict[Any, np.ndarray] = {}
        self.states_clipping = not options.keys().isdisjoint(WAYS_TO_CLIP)
        self.exclude_from_weight_decay(var_names=["bias", "gamma", "beta", "magnitude"])

    @property
    def takes_rows(self) -> bool:
        """Whether a gradient may be an `adam.RowGradient`, which Keras's own code cannot read."""
        unusual = self.amsgrad, self.clipnorm, self.clipvalue, self.gradient_accumulation_steps
        return type(self) is AdamW and not any(unusual)

    def scale_steps(self, variables: Iterable[keras.Variable], scales: Sequence[float]) -> None:
        """Multiply these variables' steps by `scales`, along their last axis."""
        for variable in variables:
            key = keras_internals.variable_key(self, variable)
            self._scales[key] = np.array(scales, np.float32)

    def update_step(self, gradient: Tensor, variable: Any, learning_rate: Tensor) -> None:
        """Update one variable."""
        if (key := keras_internals.variable_key(self, variable)) in self._factors:
            learning_rate = learning_rate * self._factors[key]
        if key in self._scales:
            learning_rate = learning_rate * self._scales[key]
        super().update_step(gradient, variable, learning_rate)


def warmup_cosine(peak: float, steps: int, warmup_steps: int) -> Any:
    """Return a schedule that climbs to `peak`, then falls to zero along a cosine.

    The climb starts above zero, so that the first step is not wasted.
    """
    warmup_steps = min(warmup_steps, max(steps - 1, 0))
    return keras.optimizers.schedules.CosineDecay(
        initial_learning_rate=peak / (warmup_steps + 1),
        decay_steps=max(steps - warmup_steps, 1),
        warmup_target=peak if warmup_steps else None,
        warmup_steps=warmup_steps,
    )


class InverseSquareRoot(keras.optimizers.schedules.LearningRateSchedule):
    """Climbs to `peak` in a line, then falls as one over the square root of the step.

    It does not depend on the length of the run, so a run can be made longer later.

    Example:
        >>> [round(float(InverseSquareRoot(1.0, 4)(step)), 2) for step in (0, 3, 15)]
        [0.25, 1.0, 0.5]
    """

    def __init__(self, peak: float, warmup_steps: int) -> None:
        self.peak, self.warmup_steps = peak, max(warmup_steps, 1)

    def __call__(self, step: Tensor) -> Tensor:
        """Return the rate after `step` steps."""
        progress = (ops.cast(step, "float32") + 1) / self.warmup_steps
        return self.peak * ops.minimum(progress, ops.rsqrt(progress))

    def get_config(self) -> dict[str, Any]:
        """Return the arguments, for Keras's serialisation."""
        return {"peak": self.peak, "warmup_steps": self.warmup_steps}
