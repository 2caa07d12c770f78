"""Pictures of a text corpus and of a classifier's mistakes."""

import json
from collections.abc import Sequence

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd

from common import plots
from common.text import metrics, survey
from common.text.targets import MULTI, SINGLE, Targets
from common.text.tokens import padding

__all__ = ["lengths", "mistakes", "teacher_forcing"]


def lengths(found: survey.Survey, shapes: padding.Shapes) -> None:
    """Draw the rows' lengths, and the shapes that they are padded to."""
    _, axes = plt.subplots(figsize=(8, 3), layout="constrained")
    longest, longest_target = shapes[-1]
    if longest_target > 1:
        sizes, rows = np.array(list(found.sizes)), np.array(list(found.sizes.values()))
        axes.scatter(
            sizes[:, 0], sizes[:, 1], s=4 + 120 * rows / rows.max(), alpha=0.6, linewidths=0
        )
        for tokens, targets in shapes:
            axes.plot([0, tokens, tokens], [targets, targets, 0], color="red")
        title = "Larger dots are more rows. Each is padded to the smallest red box that holds it"
        axes.set(ylabel="Target tokens", title=title, xlim=(0, None), ylim=(0, None))
    else:
        width = -(-longest // 64)
        edges = [edge + 0.5 for edge in range(0, longest + width, width)]
        axes.hist(list(found.lengths), edges, weights=list(found.lengths.values()))
        for tokens, _ in shapes:
            axes.axvline(tokens + 0.5, color="red")
        axes.set(ylabel="Rows", title="Buckets in red")
    axes.set(xlabel="Input tokens")
    plots.show_compact()


def teacher_forcing(pieces: Sequence[str]) -> None:
    """Draw what the decoder is shown, and what it must predict, for one target's tokens."""
    names = [piece if piece.isascii() and piece.isprintable() else "…" for piece in pieces[:10]]
    _, axes = plt.subplots(figsize=(7, 1.2 + 0.32 * len(names)), layout="constrained")
    axes.pcolormesh(np.tri(len(names)), cmap="Blues", vmin=0, vmax=1.6, edgecolors="white")
    centres = np.arange(len(names)) + 0.5
    axes.set_xticks(centres, ["start", *names[:-1]], parse_math=False)
    axes.set_yticks(centres, names, parse_math=False)
    axes.invert_yaxis()
    axes.set(xlabel="The true tokens that the decoder is shown", ylabel="What it must predict")
    plt.show()


def mistakes(predictions: pd.DataFrame, targets: Targets, most: int = 12) -> None:
    """Draw where the `predictions` go wrong, in the way that suits the problem."""
    if targets.problem == SINGLE:
        _confusion(predictions, most)
    elif targets.problem == MULTI:
        _hits_and_misses(predictions, targets, most)
    else:
        _against_truth(predictions, targets.names[:3], has_several=len(targets.names) > 1)


def _confusion(predictions: pd.DataFrame, max_classes: int) -> None:
    """Draw the confusion matrix: of every class if there are few, or else of the most confused."""
    worst = metrics.most_confused(predictions, max_classes)[["reference", "prediction"]]
    ranked = dict.fromkeys([*worst.to_numpy().ravel(), *predictions["reference"]])
    shown = sorted(list(ranked)[:max_classes])
    counts = pd.crosstab(predictions["reference"], predictions["prediction"])
    counts = counts.reindex(index=shown, columns=shown, fill_value=0).to_numpy()

    _, axes = plt.subplots(figsize=(6, 5), layout="constrained")
    axes.imshow(counts, cmap="Blues")
    for row, column in zip(*counts.nonzero(), strict=True):
        colour = "white" if counts[row, column] > counts.max() / 2 else "black"
        axes.text(column, row, counts[row, column], ha="center", va="center", color=colour)
    names = _drawable(shown)
    axes.set_xticks(range(len(shown)), names, rotation=40, ha="right", parse_math=False)
    axes.set_yticks(range(len(shown)), names, parse_math=False)
    axes.set(xlabel="Predicted", ylabel="True")
    plt.show()


def _hits_and_misses(predictions: pd.DataFrame, targets: Targets, most: int) -> None:
    true, said = (
        np.array([[name in own for name in targets.names] for own in map(json.loads, column)])
        for column in (predictions["reference"], predictions["prediction"])
    )
    counts = {"Right": true & said, "Missed": true & ~said, "Wrongly claimed": said & ~true}
    table = pd.DataFrame({kind: own.sum(axis=0) for kind, own in counts.items()})
    table = table.loc[table.sum(axis=1).nlargest(most).index[::-1]]
    _, axes = plt.subplots(figsize=(7, 1.5 + 0.25 * len(table)), layout="constrained")
    table.plot.barh(stacked=True, ax=axes, xlabel="Rows")
    names = _drawable([targets.names[at] for at in table.index])
    axes.set_yticks(range(len(table)), names, parse_math=False)
    plt.show()


def _against_truth(predictions: pd.DataFrame, names: Sequence[str], *, has_several: bool) -> None:
    size = 3.6 * len(names) + 0.4, 3.6
    _, panels = plt.subplots(1, len(names), figsize=size, layout="constrained", squeeze=False)
    for axes, name, title in zip(panels[0], names, _drawable(names), strict=True):
        end = f"_{name}" * has_several
        true, said = predictions[f"reference{end}"], predictions[f"prediction{end}"]
        axes.scatter(true, said, s=8, alpha=0.4, linewidths=0)
        axes.plot(*[[true.min(), true.max()]] * 2, color="red")
        axes.set(xlabel="True", ylabel="Predicted")
        axes.set_title(title, parse_math=False)
    plots.show_compact()


def _drawable(names: Sequence[str]) -> list[str]:
    """The default font has only some scripts, so other labels go by number, and are printed."""
    for number, name in enumerate(names):
        if not name.isascii():
            print(f"label {number}: {name[:100]}")
    return [name[:30] if name.isascii() else f"label {n}" for n, name in enumerate(names)]
