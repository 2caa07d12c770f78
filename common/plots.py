"""The pictures that every training notebook draws."""

from collections.abc import Sequence

import matplotlib.pyplot as plt
import pandas as pd
from matplotlib.ticker import MaxNLocator

__all__ = ["curves", "plain_tables"]


def curves(history: pd.DataFrame, metrics: Sequence[str]) -> None:
    """Draw the training loss, the learning rate and the validation `metrics` by step."""
    _, (loss, rate, scores) = plt.subplots(1, 3, figsize=(11, 3), layout="constrained")
    window = max(len(history) // 15, 1)
    loss.plot(history["step"], history["loss"], color="C0", alpha=0.3)
    smooth = history["loss"].rolling(window, min_periods=1, center=True).mean()
    loss.plot(history["step"], smooth, color="C0")
    loss.set(title="Training loss")
    rate.plot(history["step"], history["learning_rate"])
    rate.set(title="Learning rate")
    rate.ticklabel_format(axis="y", scilimits=(0, 0))
    for name in metrics:
        validated = history.dropna(subset=name)
        scores.plot(validated["step"], validated[name], "o-", label=name)
    scores.set(title="Validation")
    scores.legend()
    for axes in (loss, rate, scores):
        axes.set(xlabel="Step")
        axes.set_ylim(bottom=0)
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
    plt.show()


def plain_tables() -> None:
    """Show long text in tables, and as it is: by default, a notebook typesets it between `$`s."""
    pd.set_option("display.max_colwidth", 120, "display.html.use_mathjax", False)
