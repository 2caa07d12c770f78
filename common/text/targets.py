"""What a classifier predicts, and how its outputs become scores, tables and a submission."""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd
import scipy.special

from common.submissions import AvailableColumns
from common.text.labels import cells, scores, submission_columns
from common.text.tasks import JOINER

__all__ = ["Targets"]

SINGLE, MULTI, REGRESSION = PROBLEMS = "single_label", "multi_label", "regression"
_RAREST = 1e-4  # The first probability of a label that no row has.


@dataclass(frozen=True)
class Targets:
    """The meaning of each of a head's outputs. `problems.choose` finds it in the data.

    Attributes:
        problem: `single_label`, `multi_label` or `regression`.
        names: The class, label or quantity of each output.
        separator: What stands between the labels of a row, if one column lists them.
        grades: The lowest and highest target of a regression on a short scale of whole numbers.
        outputs_of: For a label as it is spelled in a list, or for a label column's place, its
            output.
        means: Of each output's training targets. Classes have none.
        scales: The unit in which each of a regression's targets is learned, unless all are 1.
        is_soft: A row has a share of each class, and not just one of them.
        is_from_checkpoint: Its names are as a run, perhaps an earlier release's, read them.
            Training on from it reads them again.
        is_from_run: This notebook trained its head, so data with fewer labels is a later stage.
        top_ks: The k of each MAP@k to score. Planning a submission of ranked labels adds its own.
    """

    problem: str
    names: tuple[str, ...]
    separator: str = ""
    grades: tuple[int, ...] = ()
    outputs_of: Mapping[Any, int] = field(default_factory=dict)
    means: tuple[float, ...] = ()
    scales: tuple[float, ...] = ()
    is_soft: bool = False
    is_from_checkpoint: bool = field(default=False, compare=False)
    is_from_run: bool = field(default=False, compare=False, repr=False)
    top_ks: set[int] = field(default_factory=set, compare=False, repr=False)

    @classmethod
    def of(cls, labels: "Sequence[str] | Targets") -> "Targets":
        """Return `labels` as they are, or if they are only names, as the classes of that name."""
        return labels if isinstance(labels, Targets) else cls(SINGLE, tuple(labels))

    @property
    def values(self) -> int:
        """How many numbers a row trains on: 0 if it has one class instead."""
        return 0 if self.problem == SINGLE and not self.is_soft else len(self.names)

    @property
    def monitor(self) -> str:
        """The score that picks the best model by default."""
        if self.is_soft:
            return "log_loss"
        return {SINGLE: "macro_f1", MULTI: "micro_f1", REGRESSION: "rmse"}[self.problem]

    @property
    def first_bias(self) -> np.ndarray:
        """The bias with which a new head predicts the training targets' means."""
        if self.problem == MULTI and self.means:
            return scipy.special.logit(np.clip(self.means, _RAREST, 1 - _RAREST))
        return np.array(self.means or [0.0] * len(self.names))

    def is_warming_up(self, metrics: Mapping[str, float]) -> bool:
        """Return whether a multi-label model still predicts none of the right labels."""
        return self.problem == MULTI and not metrics["micro_f1"]

    def numbers(self, label: str) -> list[float]:
        """Return the `values` of one row, from the text of its label columns."""
        found = [0.0] * len(self.names)
        if self.separator:
            for part in cells.labels(label, self.separator):
                if part in self.outputs_of:
                    found[self.outputs_of[part]] = 1.0
        else:
            for place, cell in enumerate(label.split(JOINER)):
                found[self.outputs_of.get(place, place)] = cells.value(cell) or 0.0
        return found

    def truth(self, labels: Sequence[str]) -> np.ndarray:
        """Return each row's class `(rows,)`, or else its `numbers` `(rows, outputs)`."""
        if not self.values:
            classes = {name: number for number, name in enumerate(self.names)}
            return np.array([classes[label] for label in labels])
        return np.array([self.numbers(label) for label in labels])

    def activate(self, logits: np.ndarray) -> np.ndarray:
        """Return the probabilities, or for regression the values, of `(rows, outputs)`."""
        logits = np.asarray(logits, float).reshape(-1, len(self.names))
        if self.problem == SINGLE:
            return scipy.special.softmax(logits, axis=1)
        return scipy.special.expit(logits) if self.problem == MULTI else logits

    def score(self, labels: Sequence[str], found: np.ndarray) -> dict[str, float]:
        """Return the scores that apply to what `activate` gave. After an overflow, all are NaN."""
        is_sound, truth = np.isfinite(found).all(), self.truth(labels)
        found = found if is_sound else self.activate(np.zeros_like(found))
        if self.is_soft:
            own = scores.soft_classes(truth, found, self.names)
        elif self.problem == SINGLE:
            own = scores.single_label(truth, found, self.names)
        elif self.problem == MULTI:
            own = scores.multi_label(truth, found)
        else:
            own = scores.regression(truth, found, self.grades)
        for k in sorted(self.top_ks):
            own |= scores.map_at(k, truth.argmax(axis=1) if self.is_soft else truth, found)
        return own if is_sound else {name: type(value)(math.nan) for name, value in own.items()}

    def table(
        self,
        ids: Sequence[str],
        found: np.ndarray,
        labels: Sequence[str] | None = None,
        *,
        probabilities: bool = False,
    ) -> pd.DataFrame:
        """Return each row's `id`, its `reference` if there are `labels`, and its `prediction`.

        Args:
            probabilities: Add that of every class. Several labels and soft ones always have it.
        """
        sides = {} if labels is None else {"reference": self.truth(labels)}
        table: dict[str, Any] = {"id": ids}
        for side, rows in (sides | {"prediction": found}).items():
            table[side] = self._as_cells(rows)
        if self.problem == SINGLE:
            table["confidence"] = found.max(axis=1).round(6)
        if self.problem == REGRESSION:
            each = sides | {"prediction": found} if len(self.names) > 1 else {}
        elif self.is_soft:
            each = sides | {"probability": found}
        else:
            each = {"probability": found} if probabilities or self.problem == MULTI else {}
        for side, own in each.items():
            table |= {f"{side}_{name}": own[:, at] for at, name in enumerate(self.names)}
        return pd.DataFrame(table)

    @property
    def offer(self) -> AvailableColumns:
        """What a submission's columns can hold, from what `activate` gives."""
        if self.problem == REGRESSION:
            return submission_columns.Values(self.names, self.grades)
        return submission_columns.Labels(
            self.names, self.problem == SINGLE, self.separator, self.top_ks
        )

    def _present(self, rows: np.ndarray) -> list[list[str]]:
        return [[self.names[at] for at in np.flatnonzero(row >= 0.5)] for row in rows]

    def _as_cells(self, rows: np.ndarray) -> Any:
        names = np.array(self.names, object)
        if self.problem == SINGLE:
            return names[rows.argmax(axis=1) if rows.ndim > 1 else rows]
        if self.problem == MULTI:
            return [json.dumps(own, ensure_ascii=False) for own in self._present(rows)]
        if len(names) == 1:
            return rows[:, 0]
        return [json.dumps(row) for row in rows.tolist()]
