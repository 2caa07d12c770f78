import numpy as np
import pandas as pd
import pytest

from common.errors import InputError
from common.text import corpus, cross_validation, problems, tasks


def folds_of(folder, cells, count=1, texts=None, groups=None, valid=()):
    table = pd.DataFrame({"text": texts or [f"row {n}" for n in range(len(cells))], "kfold": cells})
    table.assign(label=np.resize(["x", "y"], len(cells)), author=groups).to_csv(folder / "rows.csv")
    options = {"fold_column": "kfold", "group_column": "author" if groups else ""}
    task = tasks.classification("text", "label", **options)
    train, valid = corpus.splits(folder / "rows.csv", list(valid), task)
    targets = problems.choose(train, valid, "label")
    return cross_validation.Folds(train, valid, targets, count, rows=len(cells), seed=0)


@pytest.mark.parametrize(
    ("cells", "names"),
    [
        ([10, 0, 2, 0], ["0", "2", "10"]),
        (["10.0", " 0", "2", "0.0"], ["0", "2", "10"]),
        (["west", "East", "north", "east"], ["East", "north", "west"]),
    ],
)
def test_each_value_is_a_fold_and_no_row_is_held_out_beforehand(tmp_path, cells, names):
    folds = folds_of(tmp_path, cells)
    assert (folds.of_row.tolist(), folds.names, folds.count) == ([3, 1, 2, 1], names, 3)
    assert folds.trains_on(1).tolist() == [True, False, True, False] and not folds.valid


def test_no_fold_trains_on_a_copy_of_its_rows(tmp_path):
    folds = folds_of(tmp_path, [0, 1, 1, 2, 0], texts=["Same text", "same  TEXT", "b", "c", "d"])
    assert folds.of_row.tolist() == [1, 2, 2, 3, 1]
    trained = [np.flatnonzero(folds.trains_on(number)).tolist() for number in (1, 2, 3)]
    assert trained == [[2, 3], [3, 4], [0, 1, 2, 4]]


def test_validation_data_needs_no_folds(tmp_path):
    (tmp_path / "valid.csv").write_text("text,label\nnew,x\n")
    assert folds_of(tmp_path, [0, 1], valid=[tmp_path / "valid.csv"]).valid.ids() == ["0"]


@pytest.mark.parametrize(
    ("cells", "options", "message"),
    [
        ([0, 1, ""], {}, "line 4, has '' in FOLD_COLUMN"),
        ([0, 1, "nan"], {}, "line 4, has 'nan'"),
        ([0, -1, 1], {}, "line 3, has '-1'"),
        ([3, 3], {}, "needs two"),
        ([0, 1, 2], {"count": 5}, "set FOLDS=3"),
        (list(range(30)), {}, "30 different values.*set FOLDS=30"),
        ([0, 1, 1], {"groups": ["p", "q", "p"]}, "line 4, puts the group 'p' in a second fold"),
        ([0, 1], {"texts": ["a", "A"]}, "nothing to train on"),
    ],
)
def test_a_column_that_is_not_plainly_folds_stops_the_run(tmp_path, cells, options, message):
    with pytest.raises(InputError, match=message):
        folds_of(tmp_path, cells, **options)
