"""The training loop: take a step, and then validate, save or stop if it is time to."""

import contextlib
import math
import time
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import keras

from common import compiled, progress
from common.errors import InputError
from common.models import keras_internals
from common.runtime import processes
from common.training import live_curves, model_state, pace, stopping, trainer_state
from common.training.in_flight import InFlight, Logs, Signals
from common.training.writer import CheckpointWriter

MAX_UNSAVED_SECONDS = 1800
_FIRST_LOGGED, _MOST_LOGGED = 20, 50  # Validations: all of the first, and then this many.


class Loop:
    """Trains one run. The host stays a few steps ahead of the devices.

    Args:
        run: The `runs.Run`, which validates and saves when it is told to.
        save_every: The steps between checkpoints. With 0, one follows each validation, or half
            an hour without one.

    Attributes:
        cut_short: Why this session stopped training, if the user or the clock said so.
    """

    def __init__(
        self,
        run: Any,
        writer: CheckpointWriter,
        deadline: stopping.Deadline,
        timer: pace.Pace,
        save_every: int,
    ) -> None:
        self._run, self._writer, self._deadline, self._pace = run, writer, deadline, timer
        self._save_every, self._in_flight = save_every, InFlight()
        # Between a step's start and its return, the model has no weights.
        self._interruption = stopping.Interruption(
            lambda: keras_internals.lost_variables(run.model)
        )
        self._throughput = pace.Throughput(run.model.padded, timer)
        self._forecast = pace.Forecast(timer, deadline)
        self._started = self._saved = time.monotonic()
        self.cut_short = ""

    def train(self, batches: Iterable[Any], callbacks: Sequence[keras.callbacks.Callback]) -> None:
        """Train until the run is over or cut short. To callbacks, each validation ends an epoch."""
        run, model, batches = self._run, self._run.model, iter(batches)
        step = compiled.TrainingStep.of(model)

        def notify(event: str, *arguments: Any) -> None:
            for callback in callbacks:
                getattr(callback, event)(*arguments)

        def goes_on() -> bool:
            return bool(run.remaining and not self.cut_short and not model.stop_training)

        model.stop_training, scores = False, {}
        notify("on_train_begin", {})
        while goes_on():
            epoch, taken = divmod(run.state.step - run.first_step, run.every)
            model.reset_metrics()
            notify("on_epoch_begin", epoch, {})
            for number in range(taken, run.every):
                notify("on_train_batch_begin", number, {})
                logs = self._start_step(step, self._next_batch(batches))
                self._after_step()
                notify("on_train_batch_end", number, logs)
                if not goes_on():
                    break
            if model.stop_training and not self.cut_short:
                run.end_early()
            scores = {"batch_loss": logs["batch_loss"], "loss": logs["loss"], **self._scores()}
            notify("on_epoch_end", epoch, scores)
        if model.stop_training and not self.cut_short:  # As a callback may at an epoch's end.
            run.end_early()
        notify("on_train_end", scores)

    @contextlib.contextmanager
    def showing(self, *, is_compiled: bool, in_background: bool) -> Iterator[None]:
        """Enclose `train`: show its progress, catch the stop button, and wait for its files."""
        run, self.cut_short = self._run, ""
        self._throughput = throughput = pace.Throughput(run.model.padded, self._pace)
        self._saved, self._forecast = time.monotonic(), pace.Forecast(self._pace, self._deadline)
        task = progress.Activity(
            "Training",
            run.steps,
            "steps",
            count=lambda: run.state.step - len(self._in_flight),
            note=lambda: (
                "compiling a new shape" if throughput.is_compiling and not is_compiled else ""
            ),
            picture=lambda: live_curves.as_html(run.state.rows, run.monitor, run.steps),
        )
        with (
            self._interruption.caught(),
            progress.showing(task),
            self._pace.timing("train"),
            self._writer.writing(in_background=in_background),
        ):
            try:
                yield
            finally:
                with contextlib.suppress(Exception):  # Steps are left only by another error.
                    self.catch_up()
                self._in_flight.clear()
        print(f"{throughput}\n{self._pace}")

    def set_clock(self, seconds: float) -> None:
        """Count the history's `seconds` on from those of earlier sessions."""
        self._started = time.monotonic() - seconds

    def add_row(self, step: int, loss: float, rate: float) -> dict[str, float]:
        """Add a step to the history."""
        seconds = round(time.monotonic() - self._started, 3)
        row = {"step": step, "loss": loss, "learning_rate": rate, "seconds": seconds}
        self._run.state.rows.append(row)
        return row

    def catch_up(self, spared: int = 0) -> None:
        """Put all but the last `spared` steps into the history."""
        run = self._run
        for step, loss, rate in self._in_flight.read(spared):
            seconds = self.add_row(step, loss, rate)["seconds"]
            if not math.isfinite(loss):
                self._in_flight.clear()
                run.state.step = step
                self._writer.history(run.state)
                raise model_state.diverged(f"The loss is {loss} at step {step}")
            if self.is_logged(step) or step == 1 or step % max(run.steps // 10, 1) == 0:
                print(f"step {step:>6}  loss {loss:.4f}  rate {rate:.1e}  {seconds:.0f} s")
            self._forecast.note(step, run.steps, run.every)

    @property
    def logged_every(self) -> int:
        """The steps between the validations that are printed, so that a notebook stays small."""
        steps, every = self._run.steps - self._run.first_step, self._run.every
        return every * max(math.ceil(steps / every / _MOST_LOGGED), 1)

    def is_logged(self, step: int) -> bool:
        """Return whether a validation at that step is printed."""
        run = self._run
        is_early = step - run.first_step <= _FIRST_LOGGED * run.every
        every = run.every if is_early else self.logged_every
        return (step - run.first_step) % every == 0 or step == run.steps

    def reason_to_stop(self) -> str:
        """Return why this session should train no more, if the user or the clock says so."""
        return self.cut_short or self._reason(
            Signals(*map(bool, processes.largest(*self._signals())))
        )

    def _next_batch(self, batches: Iterator[Any]) -> Any:
        run, began = self._run, time.monotonic()
        if (batch := next(batches, None)) is None:
            if run.state.step > run.first_step:
                run.save()
            raise InputError(
                f"The batches ran out after step {run.state.step} of {run.steps}, so the run is "
                "unfinished. Make them repeat, as with a dataset's .repeat(), or lower STEPS."
            )
        if self._in_flight.is_idle():  # Only then has a late batch cost any time.
            self._pace.add("input_wait", time.monotonic() - began)
        if not isinstance(batch, tuple | list) or len(batch) != 3:
            raise InputError("A run trains on batches of (inputs, targets, sample_weight).")
        return batch

    def _start_step(self, step: compiled.TrainingStep, batch: Any) -> Logs:
        began, state = time.monotonic(), self._run.state
        with self._throughput.counting(batch[0], batch[2]):
            logs = Logs(step(tuple(batch)))
        state.step += 1
        self._deadline.note("step", time.monotonic() - began)
        self._in_flight.add(state.step, logs, self._signals())
        self.catch_up(self._in_flight.depth)
        self._in_flight.took(seconds := time.monotonic() - began)
        self._deadline.note("step", seconds)
        return logs

    def _after_step(self) -> None:
        """Validate, save and stop, each if it is time."""
        run, step = self._run, self._run.state.step
        self._interruption.act_on_second_press()
        if is_due := self._is_due(step):
            run.validate()
        # A lone process need agree with no other, so it acts on what it knows now.
        signals = self._in_flight.agreed if processes.count > 1 else self._signals()
        if signals.has_failed:
            self._writer.wait()
        if run.remaining:
            self.cut_short = self._reason(signals)
        wants_saving = (
            step % self._save_every == 0 if self._save_every else is_due or signals.is_unsaved
        )
        # A run that is cut short is saved before its extra validation, which an
        # uninterrupted run would not have had.
        if wants_saving or self.cut_short or not run.remaining:
            run.save()
            self._saved = time.monotonic()
            self._in_flight.agreed = self._in_flight.agreed._replace(is_unsaved=False)

    def _scores(self) -> dict[str, float]:
        """Return the present step's validation scores, by Keras's names for them."""
        self.catch_up()
        state = self._run.state
        if self._run.monitor not in state.rows[-1]:
            self._run.validate()
        assert state.baseline is not None
        names = sorted(state.baseline.scores.keys() & state.rows[-1].keys())
        return {trainer_state.log_name(name): state.rows[-1][name] for name in names}

    def _is_due(self, step: int) -> bool:
        return (step - self._run.first_step) % self._run.every == 0 or step == self._run.steps

    def _signals(self) -> Signals:
        is_unsaved = time.monotonic() - self._saved > MAX_UNSAVED_SECONDS
        stops = self._deadline.is_near(), self._interruption.requested
        return Signals(*stops, is_unsaved, self._writer.has_failed)

    def _reason(self, signals: Signals) -> str:
        if signals.is_interrupted:
            return "it was interrupted"
        return str(self._deadline) if signals.is_late else ""
