"""Predict every row of a source once: to score it, or to write a submission."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from keras import ops

from common import (
    batching,
    callbacks,
    compiled,
    kernel,
    outputs,
    parameters,
    progress,
    scoring,
    submissions,
)
from common.errors import InputError
from common.models.programs import Pending, in_flight
from common.motion import data, mixtures, submission
from common.motion.examples import Arrays
from common.motion.lyft import metrics, tracks
from common.motion.model import resnet
from common.motion.raster import Geometry
from common.motion.sources import reader

__all__ = ["Ensemble", "Evaluator", "comparison"]

_REPORTED = ("nll", "ade", "fde")
_BASELINES = {"stand still": "stand_still_", "constant velocity": "constant_velocity_"}


class Evaluator:
    """Runs the model as it stands, in batches of one shape.

    Args:
        reduce: How over three modes become the three that are scored and submitted. `likeliest`
            drops the others, and `mixture` fits three to all.
    """

    _latest: tuple[data.Source | None, dict[str, float]] = None, {}

    def __init__(
        self, model: resnet.MotionModel, batch_size: int, reduce: str = "likeliest"
    ) -> None:
        fits = parameters.one_of("REDUCE_MODES", reduce, ["likeliest", "mixture"]) == "mixture"
        self._batch_size = batch_size
        self._modes = min(model.modes, submission.MODES) if fits else model.modes

        def forward(images: Any) -> tuple[Any, Any]:
            found = model(images)
            return found["paths"], ops.log_softmax(found["logits"])

        self._forward = compiled.function(model, forward)

    def __call__(self, batch: Arrays) -> Arrays:
        """Return `batch` with float64 `confidences`, and `paths` in the agent's frame."""
        return self.start(batch)()

    def start(self, batch: Arrays) -> Pending:
        """Give the devices a batch, and return what waits for a call's result."""
        rows = len(batch["image"])
        images = batching.fill(batch["image"], rows + -rows % self._batch_size, np.uint8)
        started = list(map(self._forward.start, np.split(images, len(images) // self._batch_size)))

        def read() -> Arrays:
            parts = zip(*(wait() for wait in started), strict=True)
            paths, logs = (np.concatenate(each)[:rows] for each in parts)
            paths, confidences = mixtures.reduce(paths, np.exp(logs.astype(float)), self._modes)
            return {**batch, "paths": paths, "confidences": confidences}

        return read

    def programs(self, geometry: Geometry) -> list[compiled.Program]:
        """Return what predicting compiles."""
        return [self._forward.program("evaluate", data.dummy_batch(geometry, self._batch_size)[0])]

    def over(self, source: data.Source) -> Iterator[Arrays]:
        """Yield the source's batches in order, with their predictions."""
        batches = data.batches(source, self._batch_size)
        total = -(-source.count() // self._batch_size)
        predicted = (found for _, found in in_flight(self.start, batches))
        return progress.track(predicted, "Predicting", "batches", total)

    def evaluate(self, source: data.Source) -> callbacks.Evaluation:
        """Score every row, beside the baselines.

        A row's `reference` is its last known position, and its `prediction` is where the
        most confident mode is at that time.
        """
        tables: list[pd.DataFrame] = []
        count = 0
        for batch in self.over(source):
            truth = batch["target_positions"], batch["target_availabilities"]
            rows = np.arange(len(batch["paths"]))
            modes = batch["paths"], batch["confidences"]
            scores = metrics.score(*submission.likeliest(*modes), *truth)
            for name, path in metrics.baselines(len(rows), batch.get("history_positions")).items():
                own = metrics.score(path, np.ones((len(rows), 1)), *truth)
                scores |= {f"{name}_{metric}": own[metric] for metric in _REPORTED}
            last = -1 - truth[1][:, ::-1].argmax(axis=1)
            likeliest = batch["paths"][rows, batch["confidences"].argmax(axis=1), last]
            ids = list(map(str, rows + count))
            if source.has_keys:
                ids = [f"{timestamp}_{track}" for timestamp, track in _keys(batch)]
            shown = {"reference": _as_text(truth[0][rows, last]), "prediction": _as_text(likeliest)}
            tables.append(pd.DataFrame({"id": ids, **shown, **scores}))
            count += len(rows)
        table = pd.concat(tables, ignore_index=True)
        means = table.iloc[:, 3:].mean(skipna=False).to_dict()
        self._latest = source, means
        return callbacks.Evaluation(
            {"examples": count, **scoring.lower(**means)}, table.iloc[:, :6]
        )

    def baselines(self, source: data.Source) -> dict[str, dict[str, float]]:
        """Return the scores of standing still and, if the rows have a history, of going on."""
        if self._latest[0] is not source:  # Otherwise no raster need be drawn again.
            self.evaluate(source)
        return _by_name(self._latest[1], _BASELINES)

    def submit(self, source: data.Source, path: Path) -> None:
        """Write and check the competition's file."""
        kernel.check()
        count = submission.write(
            path,
            (
                submission.Rows(
                    _keys(batch),
                    batch["confidences"],
                    tracks.to_world_axes(batch["paths"], batch["world_from_agent"]),
                )
                for batch in self.over(source)
            ),
        )
        print(f"Wrote and checked {path.name}: {count:,} rows, {len(submission.COLUMNS)} columns.")
        submissions.hand_in(path)


class Ensemble(Evaluator):
    """Pools the modes of several models, which count alike, and fits three to them.

    A zarr is drawn once for each geometry that the models have.
    """

    def __init__(self, models: Sequence[resnet.MotionModel], batch_size: int) -> None:
        self._batch_size, self._modes = batch_size, submission.MODES
        self._members = [
            (Evaluator(model, batch_size), Geometry(**model.config.motion["geometry"]))
            for model in models
        ]

    def start(self, batch: Arrays) -> Pending:
        """Start on one batch. All the models must take its rasters."""
        return _pooled([member.start(batch) for member, _ in self._members])

    def programs(self, geometry: Geometry) -> list[compiled.Program]:
        """Return what predicting compiles. Each model has its own geometry."""
        return [program for member, own in self._members for program in member.programs(own)]

    def over(self, source: data.Source) -> Iterator[Arrays]:
        """Yield the source's batches in order, with their predictions."""
        streams = {
            geometry: data.batches(_redrawn(source, geometry), self._batch_size)
            for geometry in dict.fromkeys(own for _, own in self._members)
        }

        def start(batches: Sequence[Arrays]) -> Pending:
            drawn = dict(zip(streams, batches, strict=True))
            return _pooled([member.start(drawn[own]) for member, own in self._members])

        total = -(-source.count() // self._batch_size)
        predicted = (found for _, found in in_flight(start, zip(*streams.values(), strict=True)))
        return progress.track(predicted, "Predicting", "batches", total)

    def write(
        self, valid: data.Source | None, test: data.Source | None, folder: Path
    ) -> pd.DataFrame:
        """Write scores, predictions and a submission as a run does. Return the `comparison`."""
        scores: dict[str, float] = {}
        if valid:
            found = self.evaluate(valid)
            outputs.write_csv(folder / "predictions.csv", found.predictions)
            outputs.write_json(folder / "metrics.json", scores := found.metrics)
        if (source := test or valid) and source.has_keys:
            self.submit(source, folder / submission.NAME)
        return comparison(scores)


def comparison(scores: dict[str, float]) -> pd.DataFrame:
    """Return the model's metrics beside those of the baselines."""
    return pd.DataFrame(_by_name(scores, _BASELINES | {"model": ""})).T


def _by_name(scores: dict[str, float], prefixes: dict[str, str]) -> dict[str, dict[str, float]]:
    return {
        name: {metric: scores[prefix + metric] for metric in _REPORTED}
        for name, prefix in prefixes.items()
        if f"{prefix}nll" in scores
    }


def _pooled(started: Sequence[Pending]) -> Pending:
    def read() -> Arrays:
        predicted = [wait() for wait in started]
        paths = np.concatenate([each["paths"] for each in predicted], axis=1)
        shares = np.concatenate([each["confidences"] for each in predicted], axis=1) / len(started)
        paths, shares = mixtures.reduce(paths, shares, submission.MODES)
        return {**predicted[0], "paths": paths, "confidences": shares}

    return read


def _redrawn(source: data.Source, geometry: Geometry) -> data.Source:
    if source.geometry == geometry:
        return source
    if not isinstance(source, reader.Scenes):
        raise InputError(
            f"{source.name} has rasters of {source.geometry}, and one of MODEL takes {geometry}. "
            "Set VALID_DATA and TEST_DATA to zarrs, which are drawn for each model."
        )
    return source.remade(geometry=geometry)


def _keys(batch: Arrays) -> np.ndarray:
    return np.stack([batch["timestamp"].astype(np.int64), batch["track_id"].astype(np.int64)], 1)


def _as_text(points: np.ndarray) -> list[str]:
    return [f"{x:.2f} {y:.2f}" for x, y in points]
