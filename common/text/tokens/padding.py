"""Choose the few shapes that text is padded to: an input length and a target length each."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from common import batching

# A short text would be a quarter padding at the multiples of 8 that a TPU's tiles have.
_TILE, _FINE, _SHORT = 8, 2, 32
_MAX_CANDIDATES = 64, 16


class Encoded(NamedTuple):
    """An example's ids, and those of its first target: tokens for T5, one class for RoBERTa.

    Attributes:
        answer_lost: Truncation took what the target depends on.
        unknown: How many of `tokens` stand for text that the tokenizer lacks.
        uncut: The lengths that the input and the target would have with no limit.
        values: What a classifier with no single class trains on: float32s, as their bits.
    """

    tokens: list[int]
    targets: list[int]
    input_cut: bool = False
    target_cut: bool = False
    answer_lost: bool = False
    unknown: int = 0
    uncut: tuple[int, int] = (0, 0)
    values: Sequence[int] = ()


class Shape(NamedTuple):
    """The lengths of a row's input and of its target, in tokens."""

    tokens: int
    targets: int


Shapes = list[Shape]  # The cheapest comes first, and the last holds every row.


def rounded(length: int) -> int:
    """Return the next length that a shape can have. A class label stays one token long.

    Example:
        >>> [rounded(length) for length in (1, 9, 32, 33)]
        [1, 10, 32, 40]
    """
    return length + -length % (_TILE if length > _SHORT else _FINE) if length > 1 else 1


def choose(rows: Counter[Shape], real: int, count: int | batching.Budget) -> Shapes:
    """Return at most `count` shapes that pad `rows` little, inputs and targets together.

    Each new shape is the one that saves most. Then each is moved while that saves more.

    Args:
        rows: How many rows round to each shape.
        real: Their tokens before rounding.
        count: As for `batching.choose_buckets`.
    """
    sizes, repeats = np.array(list(rows)), np.array(list(rows.values()))
    edges = list(map(_thinned, sizes.T, _MAX_CANDIDATES))
    grid = np.stack(np.meshgrid(*edges, indexing="ij"), axis=-1).reshape(-1, 2)
    tokens, targets = map(np.searchsorted, edges, sizes.T)
    weights = np.bincount(tokens * len(edges[1]) + targets, repeats, len(grid))
    # cost[i, j] is what a row of grid[j] is padded to if grid[i] and the largest are shapes.
    holds = (grid[:, None] >= grid[None]).all(axis=-1)
    cost = np.where(holds, grid.sum(axis=1)[:, None], grid[-1].sum())

    def total(shapes: list[int]) -> float:
        return cost[shapes].min(axis=0) @ weights

    def extended(shapes: list[int]) -> list[int]:
        return [*shapes, int((np.minimum(cost, cost[shapes].min(axis=0)) @ weights).argmin())]

    def improved(shapes: list[int]) -> list[int]:
        moves = (extended(shapes[:at] + shapes[at + 1 :]) for at in range(1, len(shapes)))
        return improved(best) if total(best := min(moves, key=total)) < total(shapes) else shapes

    chosen, budget = [len(grid) - 1], batching.Budget.of(count)
    while len(chosen) < (budget.count or batching.MAX_BUCKETS):
        more = improved(extended(chosen))
        now, then = total(chosen), total(more)
        if then == now or not budget.allows_another(real, now, then):
            break
        chosen = more
    return sorted((Shape(*grid[at].tolist()) for at in chosen), key=lambda s: (sum(s), s))


def plan(sizes: ArrayLike, shapes: Shapes, batch_size: int) -> list[tuple[Shape, np.ndarray]]:
    """Return the shape of each batch, and the places of its rows.

    Args:
        sizes: For each row, the lengths of its input and of its target.
    """
    tokens, targets = np.reshape(sizes, (-1, 2, 1)).swapaxes(0, 1)
    most_tokens, most_targets = np.transpose(shapes)
    fits = (tokens <= most_tokens) & (targets <= most_targets)
    return [(shapes[bucket], places) for bucket, places in batching.deal(fits, batch_size)]


def _thinned(lengths: np.ndarray, most: int) -> np.ndarray:
    """Return up to `most` of the lengths, the longest among them, spaced by equal ratios."""
    if len(distinct := np.unique(lengths)) <= most:
        return distinct
    wanted = np.geomspace(distinct[0], distinct[-1], most)
    return np.unique(distinct[np.searchsorted(distinct, wanted)])
