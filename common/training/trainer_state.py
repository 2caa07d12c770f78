"""Remember a run's losses and scores, and which model was the best."""

import math
from dataclasses import dataclass, field, replace
from typing import Any, Self

import keras
import pandas as pd

from common import parameters, scoring
from common.errors import InputError
from common.training import model_state

_COUNTS = ("examples", "cut_outputs")
_STORED_AS_THEY_ARE = ("stale", "best_step", "higher_is_better", "seen_rows", "validation_seconds")


@dataclass(frozen=True)
class Evaluation:
    """One pass over the validation data.

    Attributes:
        metrics: Flat numbers, `examples` among them. See `scoring` for their directions.
        predictions: A row for each example.
    """

    metrics: dict[str, float]
    predictions: pd.DataFrame

    def __post_init__(self) -> None:
        # NumPy's and the backends' scalars are no JSON.
        plain = {n: v.item() if hasattr(v, "item") else v for n, v in self.metrics.items()}
        object.__setattr__(self, "metrics", plain)

    @property
    def scores(self) -> dict[str, float]:
        """The metrics, without the counts of rows."""
        return {name: value for name, value in self.metrics.items() if name not in _COUNTS}


@dataclass
class TrainerState:
    """All that a checkpoint holds of a run's progress.

    Attributes:
        rows: The history. The first is the baseline's.
        stale: For each validation, how many in a row had brought no improvement by then.
        best_weights: Without those that are fixed.
        last_scores: Those of the latest validation. The history keeps them as first scored.
        higher_is_better: For each score whose direction is known.
        seen_rows: How many of the validation rows the run trained on, under an earlier release.
        validation_seconds: The longest that a validation has taken.
    """

    step: int = 0
    rows: list[dict[str, float]] = field(default_factory=list)
    stale: list[int] = field(default_factory=list)
    baseline: Evaluation | None = None
    best: Evaluation | None = None
    best_step: int = 0
    best_weights: model_state.Arrays = field(default_factory=dict)
    last_scores: dict[str, float] = field(default_factory=dict)
    higher_is_better: dict[str, bool] = field(default_factory=dict)
    seen_rows: int = 0
    validation_seconds: float = 0
    _given: dict[str, bool] = field(default_factory=dict)

    @property
    def directions(self) -> dict[str, bool]:
        """`higher_is_better`, and what this run was told of its monitored score."""
        return self._given | self.higher_is_better

    def set_baseline(self, evaluation: Evaluation) -> None:
        """Keep the scores of the model as it was built, and learn their directions."""
        self.baseline = evaluation
        self.higher_is_better = scoring.directions(evaluation.metrics)

    def choose_monitor(self, typed: str, higher_is_better: bool | None) -> str:
        """Return the score that picks the best model, or say why `typed` names none that can."""
        assert self.baseline is not None
        names = {name.lower(): name for name in self.baseline.scores}
        if not (monitor := names.get(typed.strip().lower()) or names.get(score_name(typed))):
            raise InputError(
                f"MONITOR={typed!r} is not a score of this run.{parameters.suggest(typed, names)} "
                f"Set it to one of {', '.join(names.values())}."
            )
        stated = self.higher_is_better.get(monitor)
        if stated is None and higher_is_better is None:
            raise InputError(
                f"The score {monitor!r} does not say whether higher or lower is better. Give "
                "runs.Run higher_is_better=True, or higher_is_better=False."
            )
        if None not in (stated, higher_is_better) and stated != higher_is_better:
            raise InputError(
                f"higher_is_better={higher_is_better} would keep the worst model by {monitor!r}. "
                "Set MONITOR to the score that you meant, or leave out higher_is_better."
            )
        self._given = {} if higher_is_better is None else {monitor: higher_is_better}
        return monitor

    def sign(self, score: str) -> int:
        """Return 1 if a lower `score` is better, and -1 if a higher one is."""
        return -1 if self.directions[score] else 1

    def judge(self, evaluation: Evaluation, monitor: str, *, excused: bool) -> bool:
        """Count a validation, and return whether it is the best so far.

        Args:
            excused: It uses up no patience, whatever its score.
        """
        sign = self.sign(monitor)
        score = sign * evaluation.metrics[monitor]
        best = sign * self.best.metrics[monitor] if self.best else math.inf
        self.stale.append(0 if score < best or excused else sum(self.stale[-1:]) + 1)
        return score <= best  # Of two equal models, the one that has trained for longer.

    def snapshot(self) -> Self:
        """Return a copy that later steps leave alone. They replace a row, and never change one."""
        return replace(self, rows=list(self.rows), stale=list(self.stale))

    def as_json(self) -> dict[str, Any]:
        """Return all but the step and the weights."""
        stored = {key: getattr(self, key) for key in _STORED_AS_THEY_ARE} | {"history": self.rows}
        stored["last_scores"] = self.last_scores
        return stored | {"best": _as_json(self.best), "baseline": _as_json(self.baseline)}

    @classmethod
    def from_json(cls, step: int, stored: dict[str, Any], best_weights: model_state.Arrays) -> Self:
        """Undo `as_json`."""
        plain = {key: stored[key] for key in _STORED_AS_THEY_ARE}
        plain |= {key: _from_json(stored[key]) for key in ("baseline", "best")}
        plain["last_scores"] = stored.get("last_scores", {})
        return cls(step, stored["history"], best_weights=best_weights, **plain)


def score_name(typed: str) -> str:
    """Return our name for a score, which Keras's logs give a prefix.

    Example:
        >>> score_name("val_CER"), score_name("val_loss")
        ('cer', 'validation_loss')
    """
    name = typed.strip().lower().removeprefix("val_")
    return "validation_loss" if name == "loss" else name


def log_name(score: str) -> str:
    """Return the name under which Keras's callbacks look for a validation score."""
    return f"val_{score.removeprefix('validation_')}"


def set_mode(callback: Any, baseline: Evaluation, higher_is_better: dict[str, bool]) -> None:
    """Tell one of Keras's callbacks which way its score improves, or refuse a score we lack."""
    watched, kind = str(getattr(callback, "monitor", "")), type(callback).__name__
    is_saver = isinstance(callback, keras.callbacks.ModelCheckpoint)
    if not watched.startswith("val_") or (is_saver and not callback.save_best_only):
        return
    scores = {log_name(name): name for name in baseline.scores}
    if watched not in scores:
        raise InputError(
            f"{kind} monitors {watched!r}, which this run does not score. Give it one of "
            f"{', '.join(scores)}."
        )
    if getattr(callback, "mode", "") == "auto":
        if scores[watched] not in higher_is_better:
            raise InputError(f"{watched!r} has no direction. Give {kind} mode='max' or mode='min'.")
        callback.mode = "max" if higher_is_better[scores[watched]] else "min"


def _as_json(evaluation: Evaluation | None) -> dict[str, Any] | None:
    if evaluation is None:
        return None
    return {"metrics": evaluation.metrics, "predictions": evaluation.predictions.to_dict("list")}


def _from_json(stored: dict[str, Any] | None) -> Evaluation | None:
    return Evaluation(stored["metrics"], pd.DataFrame(stored["predictions"])) if stored else None
