"""Folds under a user's edits, and after an accident."""

import json

import nbformat
import pandas as pd
import pytest

from benchmarks import cells
from common.cli import catalogue
from common.errors import InputError
from common.hub import fold_runs

VALUES = {"MODEL": "tiny", "FOLDS": 2, "STEPS": 6, "EVALUATE_EVERY": 2, "NUM_BUCKETS": 1}
VALUES |= {"LEARNING_RATE": 3e-3, "MONITOR": "Surprise"}
SCORED = """
def with_surprise(rows):
    scored = evaluator.evaluate(rows, valid_shapes)
    metrics = scored.metrics | {"Surprise": 2 * scored.metrics["log_loss"]}
    return callbacks.Evaluation(metrics, scored.predictions)
"""


def edited(path, *changes):
    content = nbformat.read(catalogue.Notebook("05").path, 4)
    for old, new in changes:
        (cell,) = (c for c in content.cells if c.cell_type == "code" and old in c.source)
        cell.source = cell.source.replace(old, new)
    nbformat.write(content, path)
    return path


def test_a_score_of_ones_own_a_damaged_fold_and_an_edited_schedule(tmp_path):
    own_score = [
        ("must_match = {", SCORED + "must_match = {"),
        (
            "partial(evaluator.evaluate, fold.valid, valid_shapes)",
            "partial(with_surprise, fold.valid), higher_is_better=True",
        ),
    ]
    notebook, folder = edited(tmp_path / "05.ipynb", *own_score), tmp_path / "run"
    cells.Run(notebook, folder, VALUES | {"MAX_INPUT_TOKENS": 8}).finish()
    scores = json.loads((folder / "metrics.json").read_text())
    highest = pd.read_csv(folder / "history.csv").query("step > 0").groupby("fold")["Surprise"]
    assert [scores["fold_1_Surprise"], scores["fold_2_Surprise"]] == highest.max().tolist()
    assert scores["Surprise"] == pytest.approx(highest.max().mean())
    assert (highest.max() > highest.min()).all()

    weights, submission = folder / "folds/2/model/model.safetensors", folder / "submission.csv"
    whole, submitted = weights.read_bytes(), submission.read_bytes()
    weights.write_bytes(whole[:-1] + bytes([whole[-1] ^ 1]))
    with pytest.raises(InputError, match="finished 1 of its 2 folds"):
        fold_runs.members(str(folder))
    printed = cells.Run(
        notebook, folder, VALUES
    ).finish()  # The limit that is left out is the run's.
    assert "folds/2 are damaged" in printed and "Fold 1 of 2 is finished" in printed
    assert (weights.read_bytes(), submission.read_bytes()) == (whole, submitted)

    warm_up = "round(WARMUP_FRACTION * steps)", "3"
    printed = cells.Run(edited(notebook, *own_score, warm_up), folder, VALUES).finish()
    assert "This is a new run" in printed and "the schedule differs" in printed
    assert weights.read_bytes() != whole
    assert (folder / "previous/1/folds/2/model/model.safetensors").read_bytes() == whole
