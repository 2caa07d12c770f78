"""Put a run on disk: its history, its checkpoints, and its best model with that model's scores.

Training stalls only while the variables are copied to the host. A thread checks and writes them.
"""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent import futures
from pathlib import Path

import keras
import pandas as pd

from common import outputs, progress
from common.files import json_files
from common.models import keras_internals, sharding
from common.runtime import processes
from common.training import divergence, model_state
from common.training.model_state import Arrays
from common.training.pace import Pace
from common.training.report import Report
from common.training.stopping import Deadline
from common.training.trainer_state import TrainerState

BEST, CHECKPOINT, _HISTORY = "best", "checkpoint", "history"
# One for the process, so that a run's files never race with those of an interrupted run.
_thread = futures.ThreadPoolExecutor(1, "writer")


def finish_earlier_writes() -> None:
    """Wait for whatever any run has left to write."""
    _thread.submit(lambda: None).result()


class CheckpointWriter:
    """Writes one run's files on the leader, in order. Once one has failed, the rest are dropped.

    Args:
        export: Writes the model as it stands into an empty folder.
        derived: The files that the notebook makes with the exported model, such as a submission.
        deadline: Is told how long writing takes.
    """

    def __init__(
        self,
        model: keras.Model,
        folder: Path,
        export: Callable[[Path], None],
        report: Report,
        derived: Sequence[str],
        deadline: Deadline,
        pace: Pace,
    ) -> None:
        self._model, self._folder, self._export, self._derived = model, folder, export, derived
        self._deadline, self._pace, self._in_background = deadline, pace, False
        self._report = report
        self._latest: dict[str, futures.Future[None]] = {}
        self._failure: Exception | None = None

    @property
    def has_failed(self) -> bool:
        """Whether `wait` has an error to raise. Only the leader knows."""
        return self._failure is not None

    @contextlib.contextmanager
    def writing(self, *, in_background: bool) -> Iterator[None]:
        """Enclose training. By its end, however that comes, every file is on disk."""
        self._in_background = in_background
        try:
            yield
        finally:
            self._in_background = False
            self.wait()

    def wait(self) -> None:
        """Return once all is on disk, or raise the first failure in every process."""

        def finish() -> None:
            for kind in list(self._latest):
                self._wait_for(kind)
            failure, self._failure = self._failure, None
            if failure:
                raise failure

        with self._pace.timing("save"), progress.waiting("Writing the last files"):
            processes.from_leader(finish)

    def copy(self, kind: str, named: Mapping[str, keras.Variable]) -> Arrays:
        """Return the values for a `BEST` or a `CHECKPOINT`. The host holds one copy of each."""
        with self._pace.timing("save"):
            self._wait_for(kind)
            return model_state.copy(named, lasting=kind == BEST)

    def history(self, state: TrainerState, *, has_diverged: bool = False) -> None:
        """Write `history.csv`.

        Args:
            has_diverged: Leave word for the next run that scores or weights have overflowed,
                though no loss has.
        """
        state = state.snapshot()
        self._submit(_HISTORY, state, lambda: self._write_history(state, has_diverged))

    def best(self, state: TrainerState, weights: Arrays) -> None:
        """Replace `model/`, `predictions.csv` and the report. The model has `weights` now."""
        state = state.snapshot()
        pairs = [(weight, weights[weight.path]) for weight in self._model.weights]
        # The devices may be training, or hold slices that only all the processes could join.
        from_copy = self._in_background or sharding.is_on()

        def write() -> None:
            assert state.best is not None
            model_state.check(state.best_weights, state.best_step)
            with outputs.replacing_together(self._folder) as staged:
                (staged / "model").mkdir()
                with keras_internals.reading_as(pairs) if from_copy else contextlib.nullcontext():
                    self._export(staged / "model")
                outputs.write_csv(staged / "predictions.csv", state.best.predictions)
                self._report.write(state, staged)
                if self._exported_step() != state.best_step:
                    outputs.mark_outdated(self._folder, self._derived)

        with progress.waiting("Exporting the model"):
            self._submit(BEST, state, write)

    def report(self, state: TrainerState) -> None:
        """Bring the report on the exported model up to date."""

        def write() -> None:
            with outputs.replacing_together(self._folder) as staged:
                (staged / "model").mkdir()
                self._report.write(state, staged)

        self._submit(BEST, state, write)

    def checkpoint(self, state: TrainerState, store: Callable[[Arrays], None]) -> None:
        """Have `store` write the variables as they are now."""
        with self._deadline.timing("save"), progress.waiting("Saving a checkpoint"):
            arrays = self.copy(CHECKPOINT, model_state.variables(self._model))

            def write() -> None:
                model_state.check(arrays, state.step)
                store(arrays)

            self._submit(CHECKPOINT, state, write)

    def _submit(self, kind: str, state: TrainerState, write: Callable[[], None]) -> None:
        def job() -> None:
            try:
                write()
            except FloatingPointError:
                self._write_history(state, has_diverged=True)
                raise

        def in_background() -> None:
            try:
                if self._failure is None:
                    with self._deadline.timing(f"background {kind}"):
                        job()
            except Exception as failure:  # The training thread raises it.
                self._failure = failure

        with self._pace.timing("save"):
            if not self._in_background:
                processes.from_leader(job)
            elif not processes.index:
                self._wait_for(kind)
                self._latest[kind] = _thread.submit(in_background)

    def _wait_for(self, kind: str) -> None:
        if kind in self._latest:
            self._latest.pop(kind).result()

    def _exported_step(self) -> int | None:
        with contextlib.suppress(OSError, ValueError):
            return json_files.parse((self._folder / "metrics.json").read_bytes()).get("step")
        return None

    def _write_history(self, state: TrainerState, has_diverged: bool) -> None:
        marks = {divergence.MARK: 1} if has_diverged else {}
        table = pd.DataFrame(state.rows).assign(**marks)
        outputs.write_csv(self._folder / divergence.HISTORY, table)
