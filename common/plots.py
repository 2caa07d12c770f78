"""The pictures that every training notebook draws."""

import io
from collections.abc import Sequence

import matplotlib.pyplot as plt
import pandas as pd
from IPython import display, get_ipython
from matplotlib.ticker import MaxNLocator
from PIL import Image

__all__ = ["curves", "plain_tables", "show_compact"]


def curves(history: pd.DataFrame, metrics: Sequence[str]) -> None:
    """Draw the training loss, the learning rate and the validation `metrics` of each fold."""
    _, (loss, rate, scores) = plt.subplots(1, 3, figsize=(11, 3), layout="constrained")
    for _, run in history.groupby("fold") if "fold" in history else [(0, history)]:
        window = max(len(run) // 15, 1)
        loss.plot(run["step"], run["loss"], color="C0", alpha=0.3)
        smooth = run["loss"].rolling(window, min_periods=1, center=True).mean()
        loss.plot(run["step"], smooth, color="C0")
        rate.plot(run["step"], run["learning_rate"], color="C0")
        for number, name in enumerate(metrics):
            validated = run.dropna(subset=name)
            scores.plot(validated["step"], validated[name], "o-", color=f"C{number}")
    loss.set(title="Training loss")
    rate.set(title="Learning rate")
    rate.ticklabel_format(axis="y", scilimits=(0, 0))
    scores.set(title="Validation")
    scores.legend(metrics)
    for axes in (loss, rate, scores):
        axes.set(xlabel="Step")
        axes.set_ylim(bottom=0 if axes.dataLim.ymin >= 0 else None)  # A correlation may be below.
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
    show_compact()


def show_compact(max_bytes: int = 90_000) -> None:
    """Show a figure whose detail grows with the data. Kaggle takes no notebook over 1 MB."""
    if not get_ipython():
        plt.show()
        return
    plt.savefig(drawn := io.BytesIO(), format="png", bbox_inches="tight")
    plt.close()
    display.display(display.Image(compact_png(drawn.getvalue(), max_bytes)))


def compact_png(png: bytes, max_bytes: int) -> bytes:
    """Return a picture in 256 colours, and with fewer pixels if it is still too large."""
    image = Image.open(io.BytesIO(png)).convert("RGB")
    while True:
        few = image.quantize(256, Image.Quantize.FASTOCTREE)
        few.save(small := io.BytesIO(), "PNG", optimize=True)
        if small.tell() <= max_bytes:
            return small.getvalue()
        image.thumbnail((0.85 * image.width, image.height))


def plain_tables() -> None:
    """Show long text in tables, and as it is: by default, a notebook typesets it between `$`s."""
    pd.set_option("display.max_colwidth", 120, "display.html.use_mathjax", False)
