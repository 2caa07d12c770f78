"""Find the rows that must stay on one side of a split, and assign them to a hold-out or folds."""

import hashlib
import re
import unicodedata
from array import array
from collections.abc import Iterable

import numpy as np
from scipy import sparse
from scipy.sparse import csgraph

from common.text.labels import spellings
from common.text.tasks import JOINER, Example

HELD_OUT_SHARE, MAX_HELD_OUT = 0.1, 1000
_BANDS = 10  # A regression's strata.
_MOST_FOR_CLASSES = 0.25  # The share that may be held out, so that every class has a row.
_NO_CLASS = re.compile(rf"\[|.*{JOINER}|[+-]?\d*[.,]\d*[1-9]")  # A list, columns or a fraction.
_SHARE = re.compile(r"[.,]\d*[1-9]|%")
_IGNORED = re.compile("[\\s\u200b\ufeff]+|(?<=i)\u0307")  # The last is what is left of İ's dot.


def input_key(example: Example) -> int:
    """Return what copies share: the whole input, in any letter case or spacing.

    Example:
        >>> input_key(Example("1", "Where  is it?")) == input_key(Example("2", "where is IT ?"))
        True
    """
    return _hash(" ".join(map(_plain, example.texts)))


def clusters(examples: Iterable[Example]) -> tuple[np.ndarray, np.ndarray]:
    """Return each row's cluster, numbered as they first occur, and a hash of each cluster.

    Rows are in one cluster if they are copies or share a group, directly or through other rows.
    The hashes do not depend on the order of the rows.
    """
    keys, ranks = array("Q"), array("Q")
    for example in examples:
        keys.append(input_key(example))
        texts = "\0".join(example.texts) if example.pair or example.more_texts else example.text
        ranks.append(_hash(example.group or texts))
    links = np.concatenate([_equal_pairs(np.asarray(column)) for column in (keys, ranks)], axis=1)
    graph = sparse.coo_array((np.ones(links.shape[1], bool), links), (len(keys),) * 2)
    count, cluster_of = csgraph.connected_components(graph, directed=False)
    lowest = np.full(count, np.iinfo(np.uint64).max, np.uint64)
    np.minimum.at(lowest, cluster_of, np.asarray(ranks))
    return cluster_of, lowest


def classes_of(examples: Iterable[Example], problem: str) -> np.ndarray:
    """Return each row's class as a number, or nothing if the labels are not all classes."""
    numbers: dict[str, int] = {}
    label_of = array("i")
    for example in examples:
        label = example.targets[0]
        if problem != "single_label" and (problem != "auto" or _NO_CLASS.match(label)):
            return np.zeros(0, int)
        if JOINER in label and _SHARE.search(label):
            return np.zeros(0, int)
        label_of.append(numbers.setdefault(label, len(numbers)))
    classes = np.unique(list(map(spellings.same, numbers)), return_inverse=True)[1]
    return classes.astype(np.int32)[label_of]  # By name, whatever the rows' order.


def hold_out(cluster_of: np.ndarray, hashes: np.ndarray, classes: np.ndarray) -> np.ndarray:
    """Return a boolean for each row: whether it validates. There must be two clusters.

    Clusters are taken in the order of their hashes, so the seed has no part in it. With `classes`,
    each class gives its share, gives at least one cluster, and keeps at least one.
    """
    sizes, total = np.bincount(cluster_of), len(cluster_of)
    order, firsts = np.argsort(hashes, kind="stable")[:-1], 0
    if len(classes) and len((by_class := _by_class(cluster_of, hashes, classes))[0]):
        order, firsts = by_class
    held = sizes[order].cumsum()
    count = int(np.searchsorted(held, min(total * HELD_OUT_SHARE, MAX_HELD_OUT))) + 1
    affordable = int(np.searchsorted(held, total * _MOST_FOR_CLASSES, "right"))
    count = max(count, min(firsts, affordable))
    return np.isin(cluster_of, order[:count])


def strata(values: np.ndarray, *, are_labels: bool) -> np.ndarray:
    """Return each row's stratum in `(rows, outputs)`: its rarest label, or its mean's decile."""
    if are_labels:
        present = values >= 0.5
        rarity = np.where(present, present.sum(axis=0), len(values) + 1)
        return np.where(present.any(axis=1), rarity.argmin(axis=1), values.shape[1])
    means = values.mean(axis=1)
    return np.searchsorted(np.quantile(means, np.arange(1, _BANDS) / _BANDS), means)


def assign_folds(kinds: np.ndarray, groups: np.ndarray, count: int, seed: int) -> np.ndarray:
    """Return each row's fold, from 0. Unlike scikit-learn's, it is the same in every version.

    The largest groups go first, each to the fold that has least of its strata, or else fewest rows.

    Args:
        kinds: Each row's stratum, numbered from 0, as are the `groups`.

    Example:
        >>> found = assign_folds(np.array([0, 0, 1, 1]), np.arange(4), 2, seed=0)
        >>> sorted(found[:2].tolist()), sorted(found[2:].tolist())
        ([0, 1], [0, 1])
    """
    sizes = np.bincount(groups)
    by_group, ends = kinds[np.argsort(groups, kind="stable")].tolist(), sizes.cumsum().tolist()
    starts = [0, *ends]
    chance = np.random.default_rng([seed, count]).random(len(sizes))
    order = np.lexsort((chance, np.array(by_group)[starts[:-1]], -sizes))
    # A rare stratum's row counts for more.
    worth = (1 / np.maximum(np.bincount(kinds), 1)).tolist()
    loads, totals = [[0] * len(worth) for _ in range(count)], [0] * count
    folds = np.zeros(len(sizes), np.int32)
    for group in order.tolist():
        group_strata = by_group[starts[group] : ends[group]]
        costs = [sum(load[kind] * worth[kind] for kind in group_strata) for load in loads]
        folds[group] = fold = min(zip(costs, totals, range(count), strict=True))[2]
        totals[fold] += len(group_strata)
        for kind in group_strata:
            loads[fold][kind] += 1
    return folds[groups]


def _by_class(
    cluster_of: np.ndarray, hashes: np.ndarray, classes: np.ndarray
) -> tuple[np.ndarray, int]:
    """Order the clusters that may be held out so that any first few are in proportion.

    Returns:
        That order, and how many at its start are the first of their class.
    """
    rarity = np.bincount(classes).argsort(kind="stable").argsort().astype(np.int32)
    strata = np.full(len(hashes), len(rarity), np.int32)  # A cluster counts as its rarest class.
    np.minimum.at(strata, cluster_of, rarity[classes])
    sizes, spare, places = np.bincount(cluster_of), [], []
    for members in np.split(np.lexsort((hashes, strata)), np.bincount(strata).cumsum()[:-1]):
        candidates = members[:-1][:MAX_HELD_OUT]
        middles = (sizes[candidates].cumsum() - sizes[candidates] / 2) / sizes[members].sum()
        spare.append(candidates)
        places.append(np.where(np.arange(len(candidates)), middles, 0))
    order, place = np.concatenate(spare), np.concatenate(places)
    return order[np.lexsort((hashes[order], place))], int((place == 0).sum())


def _equal_pairs(values: np.ndarray) -> np.ndarray:
    """Return `(2, pairs)`: places of equal values, enough to link all that are equal."""
    order = np.argsort(values)
    (repeats,) = np.nonzero(np.diff(values[order]) == 0)
    return order[np.stack([repeats, repeats + 1])]


def _plain(text: str) -> str:
    return _IGNORED.sub("", unicodedata.normalize("NFD", text.upper().casefold()))


def _hash(text: str) -> int:
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest())
