"""No scored row is a training row: in the hold-out, in folds, and against VALID_DATA."""

import shutil
from collections import Counter

import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from common.errors import InputError
from common.text import corpus, cross_validation, problems, tasks
from common.text.rows import splitting
from common.text.tasks import Example
from tests.text import helpers

TASK = tasks.classification("text", "label")
FORMS = [str, str.upper, str.title, lambda text: f" {text.replace(' ', '  ')}\n"]
ROWS = st.lists(  # A text's number, how it is typed, its group and its class.
    st.tuples(st.integers(0, 30), st.sampled_from(FORMS), st.integers(0, 60), st.integers(0, 3)),
    min_size=2,
    max_size=60,
)


def held_out(examples):
    cluster_of, hashes = splitting.clusters(examples)
    if len(hashes) < 2:
        return None
    assert list(dict.fromkeys(cluster_of)) == list(range(len(hashes)))  # Stored folds rely on it.
    classes = splitting.classes_of(examples, "auto")
    return splitting.hold_out(cluster_of, hashes, classes).tolist()


@settings(max_examples=150)
@given(ROWS, st.booleans())
def test_copies_and_groups_stay_on_one_side_in_any_order(rows, is_grouped):
    examples = [
        Example("", form(f"text no {n}"), targets=(str(label),), group=f"g{group}" * is_grouped)
        for n, form, group, label in rows
    ]
    if (is_held := held_out(examples)) is None:
        assert is_grouped or len({row[0] for row in rows}) == 1
        return
    assert any(is_held) and not all(is_held)
    for place in (0, 2) if is_grouped else (0,):
        sides = {(row[place], side) for row, side in zip(rows, is_held, strict=True)}
        assert len(sides) == len({row[place] for row in rows})
    assert held_out(examples[::-1]) == is_held[::-1]


@settings(max_examples=60)
@given(st.lists(st.integers(1, 200), min_size=1, max_size=8))
def test_each_class_gives_its_share_and_keeps_a_row(sizes):
    labels = [label for label, size in enumerate([60, *sizes]) for _ in range(size)]
    examples = [Example("", f"row {n}", targets=(str(label),)) for n, label in enumerate(labels)]
    held = Counter(label for label, side in zip(labels, held_out(examples), strict=True) if side)
    for label, size in Counter(labels).items():
        assert (size > 1) <= held[label] < size
        assert held[label] <= size / 10 + 1.5
    assert held.total() >= len(labels) / 10


@pytest.mark.parametrize(
    ("first", "second", "are_copies"),
    [
        (("Straße İzmir", ""), ("STRASSE\u00a0izmir", ""), True),
        (("caf\u00e9", "b"), ("CAFE\u0301", " B"), True),
        (("a", "b"), ("a", "c"), False),
        (("a", "b"), ("ab", ""), False),
        (("কাল", ""), ("কুল", ""), False),
    ],
)
def test_a_copy_is_the_same_whole_input(first, second, are_copies):
    keys = {splitting.input_key(Example("", *texts)) for texts in (first, second)}
    assert (len(keys) == 1) == are_copies


def test_every_class_of_banking77_validates(real_data):
    train, valid = corpus.splits(real_data / "banking77/train.csv", [], TASK)
    assert len({row.label for row in valid}) == len({row.label for row in train}) == 77


@pytest.mark.parametrize("name", ["copies_across_folds", "fold_duplicates"])
def test_no_fold_scores_a_text_that_another_has(real_data, name):
    path = real_data / "reported" / name / "train.csv"
    train, valid = corpus.splits(path, [], TASK, hold_out=False)
    table = pd.read_csv(path)
    targets = problems.choose(train, valid, "label")
    table["fold"] = cross_validation.Folds(train, valid, targets, 3, rows=0, seed=0).of_row
    assert table["text"].duplicated().any() and table["fold"].nunique() == 3
    assert (table.groupby(table["text"].str.lower())["fold"].nunique() == 1).all()


def write(path, texts):
    return helpers.write_lines(path, [{"text": text, "label": "x"} for text in texts])


def test_training_rows_that_also_validate_are_left_out_and_counted(tmp_path, capsys):
    files = write(tmp_path / "a.jsonl", ["a b", "c", "A  B"]), write(tmp_path / "b.jsonl", ["A b"])
    train, valid = corpus.splits(*files, TASK)
    skipped = [tasks.Skipped(str(row), "also in VALID_DATA", (0, row + 1)) for row in (0, 2)]
    assert [item for item in train.items() if item not in skipped] == list(train)
    assert [row.text for row in [*train, *valid]] == ["c", "A b"] and not valid.note
    assert len(list(train.items())) == 3 and "2 of the 3 training rows" in capsys.readouterr().out

    with pytest.raises(InputError, match=r"Every row of .*b.jsonl has a copy.*Clear VALID_DATA"):
        corpus.splits(*files[::-1], TASK)


def test_the_training_data_itself_is_scored_as_such(tmp_path):
    path = write(tmp_path / "a.jsonl", ["a", "b"])
    for same in (path, shutil.copy(path, tmp_path / "copy.jsonl")):
        train, valid = corpus.splits(path, same, TASK)
        assert len(list(train)) == 2 and "training data itself" in valid.note
