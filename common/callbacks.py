"""Stop a `runs.Run` early, or lower its rate, when its validation score stalls.

Unlike Keras's callbacks of these names, they keep no state of their own, so they resume exactly.
"""

import math
from typing import Any

import keras

from common.training.trainer_state import Evaluation

__all__ = ["EarlyStopping", "Evaluation", "ReduceOnPlateau"]


class EarlyStopping(keras.callbacks.Callback):
    """Ends training after `patience` validations in a row without improvement. 0 never does.

    Args:
        tracker: The `runs.Run`, which tracks the scores.
    """

    def __init__(self, tracker: Any, patience: int) -> None:
        super().__init__()
        self._run = tracker
        tracker.patience = patience  # So that a resumed run stays stopped.

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        """Say so if patience has run out."""
        run = self._run
        if run.is_out_of_patience and run.step < run.steps:
            print(f"Stopping early: {run.monitor} was best at step {run.best_step}.")


class ReduceOnPlateau(keras.callbacks.Callback):
    """Warms up to `peak`, then scales it by `factor` after every `patience` stale validations.

    Give the optimizer a plain number as its rate.
    """

    def __init__(
        self,
        tracker: Any,
        peak: float,
        *,
        warmup_steps: int = 0,
        factor: float = 0.5,
        patience: int = 1,
    ) -> None:
        super().__init__()
        self._run, self._peak, self._warmup_steps = tracker, peak, warmup_steps
        self._factor, self._patience = factor, patience
        self._rate = math.nan
        tracker.recipe["the plateau schedule"] = [peak, warmup_steps, factor, patience]

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        """Set the rate for the coming step."""
        plateaus = sum(1 for stale in self._run.stale if stale and stale % self._patience == 0)
        taken = self._run.step - self._run.first_step
        warmth = min(1, (taken + 1) / (self._warmup_steps + 1))
        if (rate := self._peak * warmth * self._factor**plateaus) != self._rate or not batch:
            self._run.set_rate(rate)
            self._rate = rate
