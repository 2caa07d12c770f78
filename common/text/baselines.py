"""Score what a few seconds of arithmetic achieve, so that a model has something to beat."""

import itertools
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Sequence

import numpy as np
import regex
from sklearn import linear_model
from sklearn.feature_extraction.text import TfidfVectorizer

from common.text import metrics
from common.text.corpus import Corpus
from common.text.targets import REGRESSION, SINGLE, Targets
from common.text.tasks import Example

__all__ = ["for_classifier", "for_generation"]

Baselines = dict[str, dict[str, float]]
# These bound a fit's time and memory. The last two are divided among the outputs.
_MOST_ROWS, _MOST_CHARACTERS, _MOST_WEIGHTS, _MOST_CELLS = 20_000, 5000, 10**6, 2 * 10**6
_C = 10  # scikit-learn's default of 1 underfits TF-IDF's small values.
_WORD = regex.compile(rf"{metrics.UNSPACED.pattern}|(?:(?!{metrics.UNSPACED.pattern})\w)+")


def for_classifier(train: Corpus, valid: Corpus, targets: Targets) -> Baselines:
    """Return the scores on `valid` of the mean training target, and of a linear model of words."""
    rows = _spread(train, min(_MOST_ROWS, _MOST_CELLS // len(targets.names)))
    if not rows:
        return {}
    truth, labels = targets.truth([row.targets[0] for row in rows]), [r.targets[0] for r in valid]
    if targets.problem == SINGLE and not targets.is_soft:
        counts = np.bincount(truth, minlength=len(targets.names))
        name, mean = "the commonest class", counts / len(rows)
    else:
        name, mean = "the mean", truth.mean(axis=0)
    found = {name: np.tile(mean, (len(labels), 1))}
    if any(map(_words, rows)):
        most = _MOST_WEIGHTS // len(targets.names)
        vectorizer = TfidfVectorizer(analyzer=_words, max_features=most, sublinear_tf=True)
        features = vectorizer.fit_transform(rows), vectorizer.transform(valid)
        with warnings.catch_warnings(action="ignore"):  # A baseline need not converge.
            found["TF-IDF and a linear model"] = _linear(*features, truth, targets, found[name])
    return {name: targets.score(labels, outputs) for name, outputs in found.items()}


def for_generation(
    train: Corpus,
    valid: Corpus,
    score: Callable[[metrics.References, Sequence[str]], dict[str, float]],
    prefix: str = "",
) -> Baselines:
    """Return the scores on `valid` of copying the input, and of the commonest training target."""
    references = [row.references for row in valid]
    copies = [row.text.removeprefix(prefix)[:_MOST_CHARACTERS] for row in valid]
    found = {"copying the input": score(references, copies)}
    for target, _ in Counter(row.targets[0] for row in _spread(train, _MOST_ROWS)).most_common(1):
        found["the commonest target"] = score(references, [target] * len(references))
    return found


def _linear(
    train: np.ndarray, valid: np.ndarray, truth: np.ndarray, targets: Targets, means: np.ndarray
) -> np.ndarray:
    """Return `(rows, outputs)`. An output that never varies in training keeps its `means`."""
    if targets.problem == REGRESSION:
        return linear_model.Ridge().fit(train, truth).predict(valid).reshape(means.shape)
    found = means.copy()
    if targets.problem == SINGLE:
        weights = None
        if targets.is_soft:  # A row counts for each of its classes, by that one's share.
            rows, classes = truth.nonzero()
            train, weights, truth = train[rows], truth[rows, classes], classes
        if np.ptp(truth):
            model = linear_model.LogisticRegression(C=_C).fit(train, truth, weights)
            found[:, model.classes_] = model.predict_proba(valid)
        return found
    for label, is_present in enumerate(truth.T >= 0.5):
        if is_present.any() and not is_present.all():
            model = linear_model.LogisticRegression(C=_C, solver="liblinear", random_state=0)
            found[:, label] = model.fit(train, is_present).predict_proba(valid)[:, 1]
    return found


def _words(row: Example) -> list[str]:
    """Return the words of any script. Those of each later text are told from the first's."""
    return [
        f"{number}:{word}" if number > 1 else word
        for number, text in enumerate(row.texts, 1)
        for word in _WORD.findall(text[:_MOST_CHARACTERS].casefold())
    ]


def _spread(rows: Iterable[Example], most: int) -> list[Example]:
    """Return up to `most` rows, drawn from all over a file that may be sorted."""
    total = sum(1 for _ in rows)
    is_drawn = np.random.default_rng(0).permutation(total) < most
    return [
        row.with_texts([text[:_MOST_CHARACTERS] for text in row.texts])
        for row in itertools.compress(rows, is_drawn)
    ]
