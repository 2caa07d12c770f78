"""Score a classifier's probabilities or values. A score is left out where it has no meaning."""

import warnings
from collections.abc import Sequence

import numpy as np
import scipy.stats
from sklearn import metrics

from common.scoring import higher, lower
from common.text.labels import spellings

MAX_GRADES = 100  # Kappa is for a short scale, such as essays' marks.


def single_label(
    truth: np.ndarray, probabilities: np.ndarray, names: Sequence[str]
) -> dict[str, float]:
    """Score probabilities `(rows, classes)` against the classes' numbers `(rows,)`."""
    said, classes = probabilities.argmax(axis=1), np.arange(len(names))
    with warnings.catch_warnings(action="ignore"):  # Of many classes, it asks if they are numbers.
        scores = _agreement(truth, said)
        scores |= lower(log_loss=metrics.log_loss(truth, probabilities, labels=classes))
    scores |= _auc(truth[:, None] == classes, probabilities)
    grades = [spellings.number(name) for name in names]
    if None not in grades and len(names) <= MAX_GRADES:
        scores |= higher(qwk=_kappa(truth, said, np.argsort(np.array(grades))))
    of_truth = np.maximum(probabilities[np.arange(len(truth)), truth], np.finfo(float).tiny)
    return scores | lower(validation_loss=-np.log(of_truth).mean())


def soft_classes(
    shares: np.ndarray, probabilities: np.ndarray, names: Sequence[str]
) -> dict[str, float]:
    """Score against each class's share. All but the losses go by a row's first largest share."""
    logs = np.log(np.maximum(probabilities, np.finfo(float).eps))
    loss = -(shares * logs).sum(axis=1).mean()
    scores = single_label(shares.argmax(axis=1), probabilities, names)
    return scores | lower(log_loss=loss, validation_loss=loss)


def multi_label(truth: np.ndarray, probabilities: np.ndarray) -> dict[str, float]:
    """Score probabilities `(rows, labels)`. On both sides, a label is present from a half up."""
    present, said = truth >= 0.5, probabilities >= 0.5
    if truth.shape[1] > 1:
        scores = _agreement(present, said)
    else:  # scikit-learn would take one column for two classes.
        f1 = metrics.f1_score(present, said, zero_division=0)
        scores = higher(accuracy=np.mean(present == said), macro_f1=f1, micro_f1=f1)
    # Each cell is a yes and a no, weighed by its truth, which may lie between them.
    shares = np.concatenate([truth.ravel(), 1 - truth.ravel()])
    answers, twice = np.repeat([1, 0], truth.size), np.tile(probabilities.ravel(), 2)
    loss = metrics.log_loss(answers, twice, sample_weight=shares)
    return (
        scores | lower(log_loss=loss) | _auc(present, probabilities) | lower(validation_loss=loss)
    )


def regression(truth: np.ndarray, values: np.ndarray, grades: Sequence[int]) -> dict[str, float]:
    """Score values `(rows, targets)`: each score is the mean of the targets' own.

    Args:
        grades: The lowest and the highest, if the training targets were a scale of whole numbers.
    """
    pairs = list(zip(truth.T, values.T, strict=True))
    scores = lower(rmse=metrics.root_mean_squared_error(truth, values))
    if varied := [(wanted, said) for wanted, said in pairs if np.ptp(wanted)]:
        with warnings.catch_warnings(action="ignore"):  # A constant prediction scores 0.
            correlations = [scipy.stats.pearsonr(wanted, said).statistic for wanted, said in varied]
        scores |= higher(pearson=np.nan_to_num(correlations).mean())
    if grades:
        scale = np.arange(grades[0], grades[1] + 1)
        kappas = [_kappa(rounded(a, grades), rounded(b, grades), scale) for a, b in pairs]
        scores |= higher(qwk=float(np.mean(kappas)))
    return scores | lower(validation_loss=metrics.mean_squared_error(truth, values))


def map_at(k: int, truth: np.ndarray, probabilities: np.ndarray) -> dict[str, float]:
    """Return the mean average precision of each row's `k` likeliest labels, as Kaggle has it."""
    present = truth >= 0.5 if truth.ndim > 1 else truth[:, None] == range(probabilities.shape[1])
    hits = np.take_along_axis(present, ranked(probabilities, k), axis=1)
    precisions = hits * hits.cumsum(axis=1) / np.arange(1, hits.shape[1] + 1)
    averages = precisions.sum(axis=1) / np.clip(present.sum(axis=1), 1, k)
    return higher(**{f"map_at_{k}": averages.mean()})


def ranked(probabilities: np.ndarray, k: int) -> np.ndarray:
    """Return the places of each row's `k` likeliest labels, likeliest first."""
    return np.argsort(-probabilities, axis=1, kind="stable")[:, :k]


def rounded(values: np.ndarray, grades: Sequence[int]) -> np.ndarray:
    """Return the nearest whole numbers, within the lowest and highest of any `grades`."""
    return np.rint(np.clip(values, grades[0], grades[1]) if grades else values).astype(np.int64)


def _agreement(truth: np.ndarray, said: np.ndarray) -> dict[str, float]:
    """Macro F1 averages over the labels that occur on either side."""
    occurring = np.flatnonzero((truth | said).any(axis=0)).tolist() if truth.ndim > 1 else None
    options = {"labels": occurring or None, "zero_division": 0}
    return higher(
        accuracy=metrics.accuracy_score(truth, said),
        macro_f1=metrics.f1_score(truth, said, average="macro", **options),
        micro_f1=metrics.f1_score(truth, said, average="micro", **options),
    )


def _auc(present: np.ndarray, probabilities: np.ndarray) -> dict[str, float]:
    """Average each label's AUC against the rest, over those that some rows have and some lack."""
    mixed = np.flatnonzero(present.any(axis=0) & ~present.all(axis=0))
    areas = [metrics.roc_auc_score(present[:, label], probabilities[:, label]) for label in mixed]
    return higher(auc=np.mean(areas)) if areas else {}


def _kappa(truth: np.ndarray, said: np.ndarray, scale: np.ndarray) -> float:
    with warnings.catch_warnings(action="ignore"):  # It is undefined if all are one grade.
        kappa = metrics.cohen_kappa_score(truth, said, labels=scale, weights="quadratic")
    return np.nan_to_num(kappa)
