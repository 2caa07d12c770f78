"""Train once for each fold, and predict every training row with the model that never saw it."""

import json
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import keras
import numpy as np
import pandas as pd

from common import callbacks, checkpoints, hub, outputs, paths, planning, progress, runs
from common.errors import InputError
from common.files import fingerprints, rejections
from common.runtime import processes
from common.text import ensembles, evaluation
from common.text.corpus import Corpus
from common.text.rows import fold_column, splitting
from common.text.targets import MULTI, SINGLE, Targets
from common.text.tokens import padding
from common.training import (
    description,
    disk,
    fold_state,
    model_history,
    model_state,
    pace,
    report,
)

__all__ = ["Folds", "Training"]

SCORES, HELD_OUT = "fold_scores.csv", "valid_predictions.csv"
# All that notebook 05 may write beside a training run's own outputs.
OUTPUTS = (*evaluation.TEST_OUTPUTS, paths.FOLDS, SCORES, HELD_OUT, rejections.NAME)
_JOINT = ("metrics.json", "predictions.csv", "history.csv", pace.NAME, outputs.PARAMETERS, *OUTPUTS)
# A single run may go on with other values of these, but all folds must have the same.
_SHARED = ("EPOCHS", "PATIENCE", "EVALUATE_EVERY")


class Folds:
    """Each training row's fold. With a `count` under 2, there is one run, which `valid` scores.

    Copies stay together, as do the rows of a group. Each fold gets its share of every class.
    If `train` has a `FOLD_COLUMN`, that decides instead, and no fold trains on a copy of its rows.

    Args:
        rows: From the survey of `train`.

    Attributes:
        rows: What a fold trains on, on average. All folds take the same number of steps.
        of_row: The fold that validates on each row, from 1.
        names: Those of the folds in tables: their numbers, or their values in `FOLD_COLUMN`.
    """

    def __init__(
        self, train: Corpus, valid: Corpus, targets: Targets, count: int, *, rows: int, seed: int
    ) -> None:
        self.train, self.valid, self.count = train, valid, max(count, 1) if train else 1
        self.of_row, self._inputs = np.zeros(0, np.int32), np.zeros(0, np.uint64)
        self.names = [str(number) for number in range(1, self.count + 1)]
        if train and "FOLD_COLUMN" in train.task.required:
            self._read_column(count)
        elif self.count > 1:
            self.of_row = self._assign(targets, seed)
        self.rows = rows - rows // self.count if self.count > 1 else rows

    def trains_on(self, number: int) -> np.ndarray:
        """Return a boolean for each row: whether that fold's model trains on it."""
        is_held = self.of_row == number
        return ~np.isin(self._inputs, self._inputs[is_held]) if len(self._inputs) else ~is_held

    @progress.waiting("Reading the folds")
    def _read_column(self, count: int) -> None:
        self.of_row, self.names = fold_column.read(self.train, count)
        self.count = len(self.names)
        self._inputs = np.fromiter(map(splitting.input_key, self.train), np.uint64)
        for number, name in enumerate(self.names, 1):
            held, trained = int((self.of_row == number).sum()), int(self.trains_on(number).sum())
            if not trained:
                raise InputError(
                    f"Every row of {self.train} has a copy in the fold {name!r}, so that one has "
                    "nothing to train on. Clear FOLD_COLUMN, and set FOLDS."
                )
            copies = len(self.of_row) - held - trained
            left_out = f" It does not train on their {copies:,} copies elsewhere." if copies else ""
            print(f"Fold {number} is the {held:,} rows with {name!r} in FOLD_COLUMN.{left_out}")

    @progress.waiting("Assigning the rows to folds")
    def _assign(self, targets: Targets, seed: int) -> np.ndarray:
        labels = [example.targets[0] for example in self.train]
        groups, hashes = splitting.clusters(self.train)
        if len(hashes) < self.count:
            raise InputError(
                f"FOLDS={self.count}, and {self.train} has only {len(hashes)} groups or different "
                "rows. Lower FOLDS, or check GROUP_COLUMN."
            )
        kinds = targets.truth(labels)
        if targets.is_soft:
            kinds = kinds.argmax(axis=1)
        elif targets.problem != SINGLE:
            kinds = splitting.strata(kinds, are_labels=targets.problem == MULTI)
        found = splitting.assign_folds(kinds, groups, self.count, seed) + 1
        sizes = ", ".join(f"{size:,}" for size in np.bincount(found)[1:])
        together = f", in {len(hashes):,} groups" if len(hashes) < len(labels) else ""
        print(f"The folds hold {sizes} rows{together}.")
        return found


class Fold(NamedTuple):
    """One run's data, and the arguments that make `runs.Run` keep it apart from the others."""

    train: Corpus
    valid: Corpus
    rows: int
    settings: Mapping[str, Any]
    must_match: Mapping[str, Any]


class Result(NamedTuple):
    """What training gave.

    Attributes:
        scores: Those of each fold and of all together, or a single run's `scores`.
        predictions: The content of `predictions.csv`, as `history` is that of `history.csv`.
        ensemble: Predicts with the best model, or with the mean of the folds' best.
    """

    metrics: dict[str, float]
    scores: pd.DataFrame
    predictions: pd.DataFrame
    history: pd.DataFrame
    ensemble: ensembles.Ensemble
    folder: Path


class Training:
    """Hands out the folds that are left to train, each with a folder under `OUTPUT_DIR/folds`.

    One model and one optimizer serve them all, so nothing is compiled twice. A single run
    writes into `OUTPUT_DIR` itself.

    Args:
        model: Compiled.
        settings: The notebook's parameters.
        must_match: As for `runs.Run`.

    Attributes:
        also_writes: For `runs.Run`.
    """

    def __init__(
        self,
        folds: Folds,
        model: keras.Model,
        settings: Mapping[str, Any],
        must_match: Mapping[str, Any],
        *,
        batch_size: int,
    ) -> None:
        self._folds, self._settings, self._must_match = folds, dict(settings), dict(must_match)
        self._model, self._batch_size = model, batch_size
        self.also_writes = OUTPUTS if folds.count == 1 else ()
        self._run: runs.Run | None = None
        if folds.count > 1:
            checksum = fingerprints.of_values(f"{folds.count} folds", [folds.of_row.tobytes()])
            # VALID_DATA has no part in training the folds, so it may change.
            self._must_match |= {"VALID_DATA": "", "FOLDS": checksum}
            self._place = outputs.place(settings["OUTPUT_DIR"])

    def unfinished(self) -> Iterator[Fold]:
        """Yield each fold that is left. Give its run to `add` before asking for the next."""
        folds = self._folds
        if folds.count == 1:
            yield Fold(folds.train, folds.valid, folds.rows, self._settings, self._must_match)
            return
        self._begin()
        for number in range(1, folds.count + 1):
            if number in self._fold_state.finished:
                print(f"Fold {number} of {folds.count} is finished.")
                continue
            if self._run and (reason := self._run.reason_to_stop()):
                self._stop(f"before fold {number}", reason)
            print(f"\nFold {number} of {folds.count}")
            self._number, held, trained = number, folds.of_row == number, folds.trains_on(number)
            own = {"OUTPUT_DIR": str(self._place / paths.FOLDS / str(number)), "RESTART": False}
            own["RESUME_FROM"] = processes.from_leader(
                partial(self._fold_state.resume_from, number)
            )
            parts = folds.train.part(trained), folds.train.part(held), int(trained.sum())
            yield Fold(*parts, self._settings | own, self._must_match | {"FOLD": number})

    def add(self, run: runs.Run) -> None:
        """Keep a run's best model, which the model now has, and note that its fold is finished."""
        run.restore_best(advise=self._folds.count == 1)
        self._run = run
        if self._folds.count > 1:
            processes.from_leader(lambda: outputs.lock(self._place))
            if run.remaining:
                self._stop(f"at step {run.step} in fold {self._number}", run.reason_to_stop())
            processes.from_leader(lambda: self._fold_state.finish(self._number))

    def finish(
        self, evaluator: evaluation.ClassificationEvaluator, shapes: padding.Shapes
    ) -> Result:
        """Return the result. For several folds, first write their joint scores and predictions.

        Args:
            shapes: Those that the folds were validated in.
        """
        if self._folds.count == 1:
            run = self._run
            assert run and run.best
            alone = ensembles.Ensemble({}, evaluator, self._settings)
            return Result(
                run.best.metrics, run.scores, run.best.predictions, run.history, alone, run.folder
            )

        train, valid, names = self._folds.train, self._folds.valid, self._folds.names
        numbers = range(1, self._folds.count + 1)
        folders = [self._place / paths.FOLDS / str(number) for number in numbers]
        shares = {str(folder / "model"): 1 / len(folders) for folder in folders}
        # A later run must not start from a fold's weights.
        model_history.of(evaluator.model).is_used = True
        ensemble = ensembles.Ensemble(shares, evaluator, self._settings)
        found, rows = np.zeros((len(self._folds.of_row), len(evaluator.targets.names))), {}
        for number, (_, own) in zip(numbers, ensemble.each(), strict=True):
            part = train.part(held := self._folds.of_row == number)
            found[held] = own.predict(part, shapes)
            judged = own.judge(part, found[held])
            stored = processes.from_leader(partial(_stored_scores, folders[number - 1], judged))
            rows[names[number - 1]] = stored | judged.metrics
        overall = evaluator.judge(train, found, probabilities=True)
        overall.predictions.insert(3, "fold", np.take(names, self._folds.of_row - 1))
        means = pd.DataFrame(rows).dropna().mean(axis=1)
        beside = means[means.index.str.startswith((report.BASELINE, report.LAST))].to_dict()
        rows = {n: {k: v for k, v in own.items() if k not in beside} for n, own in rows.items()}
        for name in sorted(set(means.index) - beside.keys() - overall.metrics.keys()):
            print(f"Only the runs know the score {name}, so overall it is the mean of the folds'.")
            overall.metrics[name] = float(means[name])
        scores = pd.DataFrame(rows | {"overall": overall.metrics}).T.rename_axis("fold")
        metrics = overall.metrics | beside | {"folds": len(folders)}
        metrics |= {f"fold_{n}_{name}": v for n, own in rows.items() for name, v in own.items()}
        held_out = ensemble.evaluate(valid) if valid else None
        if held_out:
            scores.loc["VALID_DATA"] = pd.Series(held_out.metrics)
            metrics |= {f"valid_{name}": value for name, value in held_out.metrics.items()}
        scores = scores.astype({"examples": int})
        history, paces = processes.from_leader(lambda: _gathered(folders, names))
        self._write(scores, metrics, overall, held_out, history, paces)
        return Result(overall.metrics, scores, overall.predictions, history, ensemble, self._folder)

    def _write(
        self,
        scores: pd.DataFrame,
        metrics: dict[str, float],
        overall: callbacks.Evaluation,
        held_out: callbacks.Evaluation | None,
        history: pd.DataFrame,
        paces: dict[str, float],
    ) -> None:
        tables = {SCORES: scores.reset_index(), "predictions.csv": overall.predictions}
        tables |= {"history.csv": history} | ({HELD_OUT: held_out.predictions} if held_out else {})
        outputs.move_aside(self._folder, [] if held_out else [HELD_OUT])
        with outputs.replacing_together(self._folder) as staged:
            for name, table in tables.items():
                outputs.write_csv(staged / name, table)
            outputs.write_json(staged / "metrics.json", metrics)
            outputs.write_json(staged / pace.NAME, paces)
            report.write_parameters(self._settings | {"STEPS": self._steps}, staged)
        outputs.release()

    def _begin(self) -> None:
        """Go on with the folds in `OUTPUT_DIR` and `RESUME_FROM`, or make way for new ones."""
        model, settings, count = self._model, self._settings, self._folds.count
        model_state.prepare(model)
        model_history.of(model).stages = []  # A second stage would be of one fold alone.
        start, names = settings["MODEL"], [*outputs.TRAINING_OUTPUTS, *OUTPUTS]
        start = start if start == "tiny" else hub.locate(start, with_weights=False)
        read = [start, settings["SAMPLE_SUBMISSION"]]
        self._folder = outputs.prepare(self._place, names, read, keep=True)
        sizes = {"rows": self._folds.rows, "batch_size": self._batch_size}
        self._steps, _ = planning.steps_and_interval(model, settings, **sizes)
        shared = {name: settings[name] for name in _SHARED}
        shared |= {} if settings["EPOCHS"] else {"STEPS": self._steps}
        asked = description.of_run(
            model,
            settings,
            self._must_match,
            steps=self._steps,
            recipe={"MONITOR": settings["MONITOR"]},
            fixed={"BATCH_SIZE": self._batch_size, **shared},
        )

        def begin() -> fold_state.FoldState:
            earlier = checkpoints.earlier_folds(settings["RESUME_FROM"])
            state = fold_state.FoldState(self._place, count, asked, earlier)
            state.begin(names, restart=bool(settings.get("RESTART")))
            if not state.finished and not any(self._place.glob(f"*/*/{outputs.CHECKPOINTS}")):
                disk.plan(self._place, disk.Sizes.of(model), is_new=False, exports=count)
            if len(state.finished) < count:
                outputs.mark_outdated(self._place, _JOINT)
            else:
                print("No fold is left to train. To train them again, set RESTART=True.")
            return state

        self._fold_state = processes.from_leader(begin)

    def _stop(self, where: str, reason: str) -> None:
        outputs.end_notebook(
            f"Stopped {where} of {self._folds.count}: {reason}. To continue, run again with "
            "the same OUTPUT_DIR. In a new Kaggle session, attach this one's output and set "
            f"RESUME_FROM to its {self._place}."
        )


def _stored_scores(folder: Path, judged: callbacks.Evaluation) -> dict[str, float]:
    """Return the scores that a fold's own run gave it, and say if it was of other rows."""
    ids = pd.read_csv(folder / "predictions.csv", dtype=str, keep_default_na=False).get("id")
    if ids is not None and (seen := len(set(map(str, judged.predictions["id"])) - set(ids))):
        print(
            f"The scores of fold {folder.name} are too good: under an earlier release it trained "
            f"on {seen:,} of the rows that now validate it. For true scores, set RESTART=True."
        )
    scores = json.loads((folder / "metrics.json").read_bytes())
    return {name: value for name, value in scores.items() if name not in ("step", "last_step")}


def _gathered(
    folders: Sequence[Path], names: Sequence[str]
) -> tuple[pd.DataFrame, dict[str, float]]:
    """Return the folds' histories as one, and the sum of their `pace.json`."""
    histories = [pd.read_csv(own / "history.csv", float_precision="round_trip") for own in folders]
    history = pd.concat(own.assign(fold=n) for n, own in zip(names, histories, strict=True))
    paces = [json.loads((own / pace.NAME).read_bytes()) for own in folders]
    total: Counter[str] = Counter()
    for own in paces:
        total.update({n: v for n, v in own.items() if n.endswith(("seconds", "compilations"))})
    return history.reset_index(drop=True), paces[0] | {n: round(v, 3) for n, v in total.items()}
