"""Write a run's history, and its best model together with that model's scores."""

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path

import pandas as pd

from common import outputs
from common.files import divergence
from common.runtime import processes
from common.training.scoreboard import Scoreboard


def write_best(folder: Path, board: Scoreboard, export: Callable[[Path], None]) -> None:
    """Replace `model/`, `metrics.json` and `predictions.csv` as one, so that they agree."""

    def write() -> None:
        assert board.best is not None
        with outputs.replacing_together(folder) as staged:
            (staged / "model").mkdir()
            export(staged / "model")
            outputs.write_csv(staged / "predictions.csv", board.best.predictions)
            scores = {**board.best.metrics, "step": board.best_step}
            outputs.write_json(staged / "metrics.json", scores)

    processes.from_leader(write)


def write_history(folder: Path, board: Scoreboard, **marks: int) -> None:
    """Write `history.csv`, with a column for each of `marks`."""
    outputs.write_csv(folder / divergence.HISTORY, pd.DataFrame(board.rows).assign(**marks))


@contextlib.contextmanager
def marking_divergence(folder: Path, board: Scoreboard) -> Iterator[None]:
    """Leave word for the next run if scores or weights overflow, though no loss has."""
    try:
        yield
    except FloatingPointError:
        write_history(folder, board, **{divergence.MARK: 1})
        raise
