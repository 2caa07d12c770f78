"""A training run: where it starts, how it is scored, and what it keeps on disk."""

import contextlib
import dataclasses
import gc
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import keras
import pandas as pd
import tensorflow as tf

from common import (
    batching,
    checkpoints,
    compiled,
    kernel,
    monitoring,
    outputs,
    parameters,
    planning,
    progress,
    runtime,
)
from common.errors import InputError
from common.models import sharding
from common.models.steps import Model
from common.planning import count_steps, plan_buckets, plan_steps
from common.runtime import precisions, processes
from common.training import (
    averaging,
    checkpoint_format,
    description,
    disk,
    export_check,
    loop,
    model_history,
    model_state,
    pace,
    rates,
    report,
    resume,
    stopping,
    trainer_state,
    writer,
)
from common.training.description import Description
from common.training.resume import Action, Decision
from common.training.trainer_state import Evaluation, TrainerState

__all__ = ["Run", "count_steps", "plan_buckets", "plan_steps"]

_STEPS_A_SHAPE = 2


class Run:
    """One run of training, or one stage of it. Make it anew for each `model.fit`.

    `OUTPUT_DIR` gets `history.csv` after each validation. It gets `model/`, `metrics.json`,
    `parameters.json` and `predictions.csv` whenever the score is the best so far. The model
    before the first step is scored too, but is not kept: the user has that one already.

    Args:
        settings: The notebook's parameters.
        rows: In one pass over the training data.
        must_match: By parameter, what identifies the data and the labels.
        evaluate: Scores the model as it stands.
        export: Writes the model as it stands into an empty folder.
        load_export: A module's function that builds a model from such a folder. At the end, that
            model must give this one's outputs.
        probe: Returns the inputs of one real batch, on which to compare the two.
        baselines: Returns the scores of each cheap baseline, by its name in words.
        card: The model card's front matter, such as its `pipeline_tag`.
        notes: Sentences on how the scores came about, for the output and the model card.
        chosen: By parameter, the value that was worked out for it, for `parameters.json`.
        monitor: The score that picks the best model if `MONITOR` is empty.
        higher_is_better: Which way that score improves, if it is one of your own.
        recipe: By name, what shapes training beside the model, its optimizer and its loss, such
            as the augmentation. If any of it changes, a finished run gives way to a new one.
        also_writes: The notebook's other outputs, which move with those of the run.
        dummies: A training batch of each shape. These are compiled side by side before step 1.
        programs: Returns what validation compiles, to be compiled with them.
        warming_up: Given the metrics, says that the model has yet to start learning. Such
            validations do not use up anyone's patience.
        average: If given, this is what is validated and kept, in place of the weights.
        printed: The metrics to print. By default, all.
        in_background: Write files while training goes on. `export` then runs in another thread,
            and may only read the model's weights.

    Attributes:
        folder: `OUTPUT_DIR`, ready to be written to.
        loggers: The callbacks that `TENSORBOARD` and `PROFILE` ask for.
        steps: The step at which it ends, which is always validated.
        first_step: Where the present optimizer took over: 0, unless this is a later stage.
        every: The steps between validations.
        peak_rate: The optimizer's highest learning rate.
        patience: Set by `callbacks.EarlyStopping`.
    """

    def __init__(
        self,
        model: Model,
        settings: Mapping[str, Any],
        *,
        rows: int,
        batch_size: int,
        must_match: Mapping[str, Any],
        evaluate: Callable[[], Evaluation],
        export: Callable[[Path], None],
        load_export: export_check.Loader | None = None,
        probe: Callable[[], Any] | None = None,
        baselines: Callable[[], Mapping[str, report.Scores]] = dict,
        card: Mapping[str, Any] | None = None,
        notes: Sequence[str] = (),
        chosen: Mapping[str, Any] | None = None,
        monitor: str = "",
        higher_is_better: bool | None = None,
        recipe: Mapping[str, Any] | None = None,
        also_writes: Sequence[str] = (),
        dummies: Sequence[Any] = (),
        programs: Callable[[], Sequence[compiled.Program]] = list,
        warming_up: Callable[[dict[str, float]], bool] = lambda metrics: False,
        average: averaging.MovingAverage | None = None,
        printed: Sequence[str] = (),
        in_background: bool = True,
    ) -> None:
        kernel.check()
        writer.finish_earlier_writes()
        if not runtime.on_cpu():
            gc.collect()  # An earlier model or optimizer may be all that fills the devices.
        model_state.prepare(model)
        self.model, self._settings = model, dict(settings)
        self._rows, self._batch_size, self._must_match = rows, batch_size, must_match
        self._evaluate, self._warming_up, self._printed = evaluate, warming_up, printed
        self._dummies, self._programs, self._average = dummies, programs, average
        self._in_background, self._higher_is_better = in_background, higher_is_better
        self.monitor = settings["MONITOR"] or monitor
        self.recipe = {"the plateau schedule": None, **(recipe or {})}
        self.recipe["the monitored score"] = trainer_state.score_name(self.monitor)
        self.recipe["higher_is_better"] = bool(higher_is_better)

        sizes = {"rows": rows, "batch_size": batch_size}
        steps, every = planning.steps_and_interval(model, settings, **sizes)
        if steps:
            precisions.check_trainable(model.compute_dtype)
        self.steps, self.every, self.first_step, self.patience = steps, every, 0, 0
        parameters.at_least(1, EVALUATE_EVERY=self.every)
        self.peak_rate = rates.of(model.optimizer, steps).peak
        self._load_export, self._probe, self._baselines = load_export, probe, baselines
        used = {**self._settings, **(chosen or {}), "STEPS": steps}
        self._report = report.Report(used, card or {}, [note for note in notes if note])

        self._written = [*outputs.TRAINING_OUTPUTS, *also_writes]
        read = [settings["MODEL"]]
        self.folder = outputs.prepare(settings["OUTPUT_DIR"], self._written, read, keep=True)
        self.loggers = monitoring.tensorboard_callbacks(
            self, self.folder, tensorboard=settings["TENSORBOARD"], profile=settings["PROFILE"]
        )
        self._sizes, self._pace = disk.Sizes.of(model), pace.Pace()
        self._deadline = stopping.Deadline(settings["MAX_HOURS"], self._sizes.checkpoint)
        parts = self._deadline, self._pace
        self._writer = writer.CheckpointWriter(
            model, self.folder, export, self._report, also_writes, *parts
        )
        self._loop = loop.Loop(self, self._writer, *parts, settings["CHECKPOINT_EVERY"])
        self._checkpoints = disk.CheckpointFolder(
            self.folder, settings["CHECKPOINT_GB"], self._sizes
        )
        self.state = TrainerState()
        self._asked: Description  # With all its stages, from `begin` on.
        self._is_over = self._is_exported = self._is_compiled = False

    @property
    def step(self) -> int:
        """The steps taken."""
        return self.state.step

    @property
    def remaining(self) -> int:
        """The steps left to train."""
        return 0 if self._is_over or self.is_out_of_patience else self.steps - self.step

    @property
    def is_out_of_patience(self) -> bool:
        """Whether `patience` validations in a row have brought no improvement."""
        return 0 < self.patience <= sum(self.stale[-1:])

    @property
    def stale(self) -> list[int]:
        """For each validation, how many in a row had not improved by then."""
        return self.state.stale

    @property
    def baseline(self) -> Evaluation:
        """The validation before the first step. Ask after `begin`."""
        if self.state.baseline is None:
            raise InputError("The run has not begun. Call run.begin() first.")
        return self.state.baseline

    @property
    def best(self) -> Evaluation | None:
        """The best validation so far."""
        return self.state.best

    @property
    def best_step(self) -> int:
        """The step of the best validation."""
        return self.state.best_step

    @property
    def scores(self) -> pd.DataFrame:
        """Those before training, at the best step, at the last, and of the best cheap baseline."""
        return self._report.table(self.state)

    @property
    def history(self) -> pd.DataFrame:
        """A row for each step, with metrics on those that were validated."""
        self._loop.catch_up()
        return pd.DataFrame(self.state.rows)

    @property
    def latest(self) -> dict[str, float]:
        """The last row of the history, if there is one. During `fit`, this waits for its step."""
        self._loop.catch_up()
        return dict(self.state.rows[-1]) if self.state.rows else {}

    @property
    def finished_rows(self) -> Sequence[dict[str, float]]:
        """The rows of the history whose losses have been read. This never waits."""
        return self.state.rows

    @property
    def fit_options(self) -> dict[str, Any]:
        """The arguments with which `model.fit` hands its batches and callbacks to `train`."""
        return {"run": self}

    def begin(self) -> Evaluation:
        """Put the model where the run starts, as docs/resuming.md says, and return the baseline."""
        self._past = past = model_history.of(self.model)
        own, earlier = checkpoints.find(self.folder, self._settings)
        asked = self._describe()
        trained = past.stages_before(self.model, asked)
        if description.inherit_clipping(self.model, asked, [own, earlier], trained):
            asked = self._describe()
        limits = {"patience": self.patience, "restart": self._settings.get("RESTART", False)}
        about_own = resume.decide(own, asked, trained=trained, **limits)
        stored, decision = resume.choose(own, about_own, earlier, asked, self.patience)
        discards = past.must_discard(self.folder, about_own, own, earlier)

        self._start(decision, stored, asked)
        self._checkpoints.latest = own.path if own and not discards else None
        if self.remaining:
            processes.from_leader(lambda: self._plan_disk(discards, earlier))
            self._announce()
        is_new = decision.action is Action.NEW_RUN
        with self._pace.timing("compile"), self._compiling_ahead():
            if is_new:
                self.state.set_baseline(self._score())
            elif stored and resume.may_score_differently(stored, self._asked):
                self._score_again(stored, decision)
            self.monitor = self.state.choose_monitor(self.monitor, self._higher_is_better)
            self._report.monitor = self.monitor
            # Only now that this run is known to work is another moved out of its way.
            clear = partial(disk.discard, self.folder, self._written, about_own.reasons)
            processes.from_leader(
                clear if discards else partial(disk.discard_diverged, self.folder)
            )
            past.folder = self.folder.resolve()
            if is_new:
                self._loop.add_row(0, math.nan, math.nan)
                self._record(self.baseline)
            else:
                self._writer.history(self.state)
        is_stored = decision.action is Action.NOTHING and stored is own
        if self._is_over and not is_stored and decision.stage == len(self._asked.stages) - 1:
            self.save()
        return self.baseline

    @contextlib.contextmanager
    def feeding(self, batches: Iterable[Any]) -> Iterator[Any]:
        """Give `batches` for `model.fit` as NumPy arrays, and stop loading them afterwards."""
        if not isinstance(batches, tf.data.Dataset):
            yield batches
            return
        with contextlib.closing(batching.arrays(batches)) as stream:
            yield stream

    def train(self, batches: Iterable[Any], callbacks: Sequence[Any]) -> keras.callbacks.History:
        """Train the steps that remain, as `model.fit` does when it is given `fit_options`."""
        listed = [*callbacks, history := keras.callbacks.History()]
        epochs = math.ceil((self.steps - self.first_step) / self.every)
        for callback in listed:
            trainer_state.set_mode(callback, self.baseline, self.state.directions)
            callback.set_model(self.model)
            callback.set_params({"epochs": epochs, "steps": self.every, "verbose": 0})
        options = {"is_compiled": self._is_compiled, "in_background": self._in_background}
        try:
            with self.feeding(batches) as stream, self._loop.showing(**options):
                self._loop.train(stream, listed)
        except FloatingPointError:
            self._past.stages = []  # No stage may go on from these weights.
            raise
        finally:
            self._past.recover(self.model)
            if isinstance(self.model.optimizer.learning_rate, keras.Variable):
                self.set_rate(self.peak_rate)  # A callback may have lowered it.
        self._write_pace()
        return history

    def validate(self) -> Evaluation:
        """Score the model now, and keep it if it is the best so far."""
        self._loop.catch_up()
        with self._average.applied() if self._average else contextlib.nullcontext():
            self._record(evaluation := self._score())
        return evaluation

    def save(self) -> None:
        """Write a checkpoint of the present step."""
        self._loop.catch_up()
        state = self.state.snapshot()
        is_best_in_place = state.best_step == state.step and not self._average
        best = {} if is_best_in_place else state.best_weights
        best = {model_state.BEST + path: array for path, array in best.items()}
        run = dataclasses.replace(self._asked, step=state.step)
        stored = checkpoint_format.as_json(run, state.as_json())
        self._writer.checkpoint(
            state, lambda arrays: self._checkpoints.write(arrays | best, stored)
        )
        self._past.stages = run.stages

    def end_early(self) -> None:
        """Count the run as finished, as when one of Keras's callbacks has stopped it."""
        if self.remaining:
            print(f"A callback ended the run at step {self.step}.")
            *before, last = self._asked.stages
            last = dataclasses.replace(last, ended_by_callback=self._settings.get("PATIENCE") or 0)
            self._asked = dataclasses.replace(self._asked, stages=[*before, last])
            self._is_over = True
            self.save()

    def reason_to_stop(self) -> str:
        """Return why this session should train no more, if the user or the clock says so."""
        return self._loop.reason_to_stop()

    def restore_best(self, *, advise: bool = True) -> Evaluation:
        """Put the best weights back, check their export, say how good they are, and return that.

        Args:
            advise: Say how to continue a run that was cut short.
        """
        if self.monitor not in self.latest and self.baseline:  # This fails if it has not begun.
            self.validate()
        assert self.best is not None
        self._past.put_best(self.model)
        with progress.waiting("Scoring the baseline"):
            self._report.choose_baseline(self._baselines(), self.state)
        if self._is_exported:
            self._writer.report(self.state)
        else:
            self._export_best()
        if self._load_export and self._probe:
            export_check.check(self.model, self._load_export, self._probe(), self.folder)
        print(*self._report.verdict(self.state, is_finished=not self.remaining), sep="\n")
        if advise and self._loop.cut_short:
            print(
                f"Stopped at step {self.step} of {self.steps}: {self._loop.cut_short}. To "
                "continue, run again with the same OUTPUT_DIR. In a new Kaggle session, attach "
                f"this one's output and set RESUME_FROM to its {self.folder}."
            )
        if not (self.folder / pace.NAME).exists():
            self._write_pace()
        outputs.release()
        return self.best

    def set_rate(self, rate: float) -> None:
        """Change a learning rate that has no schedule, in the middle of `fit`."""
        self.model.optimizer.learning_rate = rate

    def _describe(self) -> Description:
        decay = self._average.decay if self._average else 0
        asked = description.of_run(
            self.model,
            self._settings,
            self._must_match,
            steps=self.steps - self.first_step,
            recipe=self.recipe,
            fixed={"BATCH_SIZE": self._batch_size, "AVERAGE_DECAY": decay},
            evaluate=self._evaluate,
        )
        return processes.from_leader(lambda: asked)  # So that all decide alike.

    def _start(self, decision: Decision, stored: Description | None, asked: Description) -> None:
        """Give the model and this run the state that a decision calls for."""
        if decision.action is Action.NEW_RUN:
            description.check_fit_for_new_run(self._must_match, decision.reasons)
        self._asked = self._past.begin(self.model, decision, stored, asked)
        self.state, self.first_step = self._past.state, self._asked.stages[decision.stage].start
        self.steps = self.first_step + asked.stages[0].steps
        self._is_over = decision.action in (Action.SCORE_AGAIN, Action.NOTHING)
        self._is_exported = False
        self._loop.set_clock(self.latest.get("seconds", 0))
        self._deadline.note("validation", self.state.validation_seconds)

    def _announce(self) -> None:
        steps = self.steps - self.first_step
        share = steps / max(math.ceil(self._rows / self._batch_size), 1)
        passes = round(share, 1) if share > 1 else float(f"{share:.2g}")
        print(
            f"{steps:,} steps make {passes:g} {'pass' if passes == 1 else 'passes'} over the "
            f"{self._rows:,} training rows, with a validation every {self.every:,}."
        )
        if (logged := self._loop.logged_every) > self.every:
            print(f"Later ones are printed every {logged:,} steps, and history.csv has them all.")

    def _plan_disk(self, is_new: bool, earlier: Description | None) -> None:
        has_room = disk.plan(self.folder, self._sizes, is_new=is_new)
        disk.place_cache(self.folder, earlier.path.parents[1] if earlier else None, has_room)

    def _compiling_ahead(self) -> contextlib.AbstractContextManager[None]:
        # A very short run may never meet some of its shapes.
        is_worthwhile = self.remaining >= _STEPS_A_SHAPE * len(self._dummies) > 0
        self._is_compiled = is_worthwhile and keras.backend.backend() == "jax"
        if not self._is_compiled:
            return contextlib.nullcontext()
        steps = (compiled.training_step(self.model, batch) for batch in self._dummies)
        return compiled.ahead(self._programs(), steps)

    def _score(self) -> Evaluation:
        with self._deadline.timing("validation"), self._pace.timing("validation"):
            evaluation = self._evaluate()
        self.state.validation_seconds = self._deadline.longest["validation"]
        return evaluation

    def _score_again(self, stored: Description, decision: Decision) -> None:
        """Score the first and the best weights as they are scored now, so that all compare."""
        changes = "; ".join(stored.changed_parameters(self._settings))
        print(f"Scoring the first and the best model again{f': {changes}' if changes else ''}.")
        state, old = self.state, self.baseline
        present = model_state.copy(model_state.changing(self.model))
        try:
            model_state.put(self.model, {path: self._past.first_weights[path] for path in present})
            state.set_baseline(self._score())
            self._past.put_best(self.model)
            state.best = state.best and self._score()
        finally:
            model_state.put(self.model, present)
        if state.best and decision.action is Action.SCORE_AGAIN:
            last = state.best if state.best_step == state.step else self._score()
            state.last_scores = last.scores
        if decision.is_corrected:
            then, now = (set(each.predictions.get("id", ())) for each in (old, self.baseline))
            state.seen_rows = min(state.seen_rows + len(now - then), len(now))

    def _record(self, evaluation: Evaluation) -> None:
        """Add a validation to the history, and keep the model if it is the best so far."""
        state, metrics = self.state, evaluation.scores
        state.rows[-1], state.last_scores = state.rows[-1] | metrics, metrics
        printed = dict.fromkeys([*(self._printed or metrics), self.monitor])
        scores = "  ".join(f"{name} {metrics[name]:.4f}" for name in printed)
        if self.step or not self.steps:
            if not all(map(math.isfinite, metrics.values())):
                self._writer.history(state, has_diverged=True)
                raise model_state.diverged(f"The scores at step {self.step} are {scores}")
            excused = self._warming_up(evaluation.metrics)
            if state.judge(evaluation, self.monitor, excused=excused):
                weights = model_state.changing_weights(self.model)
                state.best_weights = self._writer.copy(writer.BEST, weights)
                state.best, state.best_step = evaluation, self.step
                self._export_best()
                scores += "  (best)"
        self._writer.history(state)
        is_on_time = (self.step - self.first_step) % self.every == 0
        if self._loop.is_logged(self.step) or not is_on_time:
            print(f"step {self.step:>6}  validation  {scores}")

    def _export_best(self) -> None:
        self._writer.best(self.state, self._past.best_weights)
        self._is_exported = True

    def _write_pace(self) -> None:
        size = sharding.bytes_per_device([*self.model.weights, *self.model.optimizer.variables])
        outputs.write_json(self.folder / pace.NAME, self._pace.as_json(size))
