"""Watch a `fit` that is counted in steps: validate, keep the best, slow down and stop.

`Tracker` holds all the state. The other callbacks only read it, so list it first.
"""

import contextlib
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import keras
import pandas as pd

from common import averaging, outputs, parameters


@dataclass(frozen=True)
class Evaluation:
    """One pass over the validation data.

    Attributes:
        metrics: Flat numbers, `examples` among them.
        predictions: A row for each example.
    """

    metrics: dict[str, float]
    predictions: pd.DataFrame


class Tracker(keras.callbacks.Callback):
    """Logs every step, validates now and then, and keeps the best model's results on disk.

    The folder gets `history.csv` after each validation. It gets `model/`, `metrics.json`
    and `predictions.csv` whenever the score is the best so far, so the three always agree.
    A validation before the first step is a baseline: the user has that model already.

    Args:
        evaluate: Scores the model as it stands.
        export: Writes the model as it stands into an empty folder.
        monitor: The metric that decides which model is best.
        steps: The length of the run, whose last step is always validated.
        every: The steps between validations.
        warming_up: Given the metrics, says that the model has yet to start learning.
            Such validations do not use up anyone's patience.
        average: If given, this is what is validated and kept, in place of the weights.
        printed: The metrics to print. By default, all.
    """

    def __init__(
        self,
        model: keras.Model,
        folder: Path,
        *,
        evaluate: Callable[[], Evaluation],
        export: Callable[[Path], None],
        monitor: str,
        higher_is_better: bool = False,
        steps: int,
        every: int,
        warming_up: Callable[[dict[str, float]], bool] = lambda metrics: False,
        average: averaging.MovingAverage | None = None,
        printed: Sequence[str] = (),
    ) -> None:
        super().__init__()
        parameters.at_least(1, EVALUATE_EVERY=every)
        self.set_model(model)
        self.monitor, self.steps, self.every = monitor, steps, every
        self._folder, self._evaluate, self._export = folder, evaluate, export
        self._sign = -1 if higher_is_better else 1
        self._warming_up, self._printed = warming_up, printed
        self._scored_weights = average.applied if average else contextlib.nullcontext
        self._started = time.monotonic()
        self._best_weights: list[Any] | None = None
        self._rows: list[dict[str, float]] = []
        self._rate: Callable[[int], float] = lambda step: math.nan
        self.step = 0
        self.best_step = 0
        self.best: Evaluation | None = None
        # For each validation, how many in a row had brought no improvement by then.
        self.stale: list[int] = []

    @property
    def history(self) -> pd.DataFrame:
        """A row for each step, with metrics on those that were validated."""
        return pd.DataFrame(self._rows)

    @property
    def latest(self) -> dict[str, float]:
        """The last row of the history, if there is one."""
        return dict(self._rows[-1]) if self._rows else {}

    def validate(self) -> Evaluation:
        """Score the model now, and keep it if it is the best so far."""
        self._sync()
        with self._scored_weights():
            return self._validate()

    def _validate(self) -> Evaluation:
        evaluation = self._evaluate()
        metrics = {name: value for name, value in evaluation.metrics.items() if name != "examples"}
        if not self._rows:
            self._add_row(math.nan, math.nan)
        self._rows[-1] |= metrics

        scores = "  ".join(f"{name} {metrics[name]:.4f}" for name in self._printed or metrics)
        if self.step or not self.steps:
            score = self._sign * metrics[self.monitor]
            best = self._sign * self.best.metrics[self.monitor] if self.best else math.inf
            patient = score < best or self._warming_up(evaluation.metrics)
            self.stale.append(0 if patient else self.stale[-1] + 1)
            if score <= best:  # Of two equal models, the one that has trained for longer.
                self._keep(evaluation)
                scores += "  (best)"
        outputs.write_csv(self._folder / "history.csv", self.history)
        print(f"step {self.step:>6}  validation  {scores}")
        return evaluation

    def restore_best(self) -> Evaluation:
        """Put the best weights back in the model, and return their evaluation."""
        if not self._rows or self.monitor not in self._rows[-1]:
            self.validate()
        assert self.best is not None and self._best_weights is not None
        self.model.set_weights(self._best_weights)
        print(f"Kept the model of step {self.best_step}.")
        baseline = self._rows[0].get(self.monitor, math.nan)
        if self._sign * baseline < self._sign * self.best.metrics[self.monitor]:
            print(f"Its {self.monitor} is worse than it was before training ({baseline:.4f}).")
        return self.best

    def set_rate(self, rate: float) -> None:
        """Change a learning rate that has no schedule, in the middle of `fit`."""
        self._sync()
        self.model.optimizer.learning_rate = rate
        self._rate = lambda step: rate

    def on_train_begin(self, logs: Any = None) -> None:
        """Read the learning rate now: on JAX, the optimizer is out of reach during `fit`."""
        schedule = self.model.optimizer._learning_rate
        if isinstance(schedule, keras.optimizers.schedules.LearningRateSchedule):
            self._rate = lambda step: float(schedule(step))
        else:
            rate = float(schedule.numpy())
            self._rate = lambda step: rate

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        """Record the step, and validate if it is time."""
        loss, rate = float(logs["batch_loss"]), self._rate(self.step)
        self.step += 1
        self._add_row(loss, rate)
        if not math.isfinite(loss):
            outputs.write_csv(self._folder / "history.csv", self.history)
            raise FloatingPointError(
                f"The loss is {loss} at step {self.step}, so this model is not saved. Lower "
                "LEARNING_RATE, or set PRECISION='float32'."
            )
        due = self.step % self.every == 0 or self.step == self.steps
        if due or self.step == 1 or self.step % max(self.steps // 10, 1) == 0:
            seconds = self._rows[-1]["seconds"]
            print(f"step {self.step:>6}  loss {loss:.4f}  rate {rate:.1e}  {seconds:.0f} s")
        if due:
            self.validate()

    def _add_row(self, loss: float, rate: float) -> None:
        seconds = round(time.monotonic() - self._started, 3)
        self._rows.append(
            {"step": self.step, "loss": loss, "learning_rate": rate, "seconds": seconds}
        )

    def _keep(self, evaluation: Evaluation) -> None:
        self.best, self.best_step = evaluation, self.step
        self._best_weights = self.model.get_weights()
        with outputs.replacing(self._folder / "model") as folder:
            folder.mkdir()
            self._export(folder)
        outputs.write_csv(self._folder / "predictions.csv", evaluation.predictions)
        outputs.write_json(self._folder / "metrics.json", {**evaluation.metrics, "step": self.step})

    def _sync(self) -> None:
        """Give the model its variables back: on JAX, `fit` holds them between steps."""
        if keras.backend.backend() == "jax":
            self.model.jax_state_sync()


class EarlyStopping(keras.callbacks.Callback):
    """Ends training after `patience` validations in a row without improvement. 0 never does."""

    def __init__(self, tracker: Tracker, patience: int) -> None:
        super().__init__()
        self._tracker, self._patience = tracker, patience

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        """Stop if patience has run out."""
        tracker = self._tracker
        if self._patience and tracker.stale and tracker.stale[-1] >= self._patience:
            print(f"Stopping early: {tracker.monitor} was best at step {tracker.best_step}.")
            self.model.stop_training = True


class ReduceOnPlateau(keras.callbacks.Callback):
    """Warms up to `peak`, then scales it by `factor` after every `patience` stale validations.

    Give the optimizer a plain number as its rate.
    """

    def __init__(
        self,
        tracker: Tracker,
        peak: float,
        *,
        warmup_steps: int = 0,
        factor: float = 0.5,
        patience: int = 1,
    ) -> None:
        super().__init__()
        self._tracker, self._peak, self._warmup_steps = tracker, peak, warmup_steps
        self._factor, self._patience = factor, patience
        self._rate = math.nan

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        """Set the rate for the coming step."""
        plateaus = sum(1 for stale in self._tracker.stale if stale and stale % self._patience == 0)
        warmth = min(1, (self._tracker.step + 1) / (self._warmup_steps + 1))
        if (rate := self._peak * warmth * self._factor**plateaus) != self._rate:
            self._tracker.set_rate(rate)
            self._rate = rate
