"""Every row of a table is used or counted, and every test row is predicted under its own id."""

import csv
import json
import tempfile
from pathlib import Path

import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from common.errors import InputError
from common.text import corpus, survey, tasks
from common.text.tokens.padding import Encoded

LABELLED, UNLABELLED = tasks.classification("text", "label"), tasks.classification("text", None)
ODD_TEXTS = ["", " ", "text", "label", "1", "NA", 'a "b"', '"', "a,b", "a\tb", "a;b", "Hi,\nall"]
TEXTS = st.sampled_from(ODD_TEXTS) | st.text("abক ", max_size=6)
SUFFIXES = st.sampled_from([".csv", ".tsv", ".jsonl", ".parquet"])


def encode(examples):
    return [Encoded([1], [1]) for _ in examples]


def write(path, header, rows):
    """Write a table, and return the line on which each row starts."""
    if path.suffix == ".parquet":
        pd.DataFrame(rows, columns=header).to_parquet(path)
    elif path.suffix == ".jsonl":
        path.write_text("".join(json.dumps(dict(zip(header, r, strict=True))) + "\n" for r in rows))
    else:
        with path.open("w", newline="") as file:
            delimiter = "," if path.suffix == ".csv" else "\t"
            quoting = csv.QUOTE_MINIMAL if path.suffix == ".csv" else csv.QUOTE_ALL
            csv.writer(file, delimiter=delimiter, quoting=quoting).writerows([header, *rows])
        heights = [1 + "".join(row).count("\n") for row in rows]
        return [2 + sum(heights[:number]) for number in range(len(rows))]
    return list(range(1, len(rows) + 1))


@settings(max_examples=60)
@given(st.lists(st.tuples(TEXTS, st.sampled_from(["", "a", "b"])), max_size=12), SUFFIXES)
def test_the_rows_add_up(cells, suffix):
    rows = [(f"r{number}", *row) for number, row in enumerate([("fine", "a"), *cells])]
    with tempfile.TemporaryDirectory() as name:
        lines = write(path := Path(name, f"a{suffix}"), ["id", "text", "label"], rows)
        data = corpus.read(path, LABELLED, "TRAIN_DATA")
        counted = survey.of(data, encode, training=True)
        skipped = [(line, row_id) for _, line, row_id, reason in counted.skipped() if reason]
    is_usable = [bool(text.strip() and label) for _, text, label in rows]
    assert data.ids() == [row[0] for row, usable in zip(rows, is_usable, strict=True) if usable]
    assert skipped == [(lines[n], f"r{n}") for n, usable in enumerate(is_usable) if not usable]
    assert counted.rows + counted.events.total() == len(rows)


@settings(max_examples=60)
@given(st.lists(TEXTS, min_size=1, max_size=12), SUFFIXES, st.booleans())
def test_every_test_row_stays_under_its_own_id(texts, suffix, has_ids):
    ids = [f"r{number}" if has_ids else str(number) for number in range(len(texts))]
    header, rows = ["id", "text"][not has_ids :], zip(ids, texts, strict=True)
    with tempfile.TemporaryDirectory() as name:
        write(path := Path(name, f"a{suffix}"), header, [row[not has_ids :] for row in rows])
        test = corpus.read(path, UNLABELLED, "TEST_DATA")
        assert [(row.id, row.text) for row in test] == list(zip(ids, texts, strict=True))


@pytest.mark.parametrize(
    ("name", "texts"),
    [
        ("test.csv", ["first", "", "third", "text", "fifth"]),
        ("test.jsonl", ["a", '["x"]', "half ?", "d"]),
    ],
)
def test_odd_test_rows_are_predicted_too(real_data, name, texts):
    test = corpus.read(real_data / "reported/test_rows_dropped" / name, UNLABELLED, "TEST_DATA")
    assert [(int(row.id), row.text) for row in test] == list(enumerate(texts))
    assert survey.of(test, encode, training=False).rows == len(texts)


def test_an_empty_line_among_test_texts_without_ids_is_asked_about(tmp_path):
    (path := tmp_path / "test.csv").write_text("text\nfirst\nsecond\n\nfourth\n")
    with pytest.raises(InputError, match=r"test\.csv, line 4, is empty.*TEST_DATA"):
        corpus.read(path, UNLABELLED, "TEST_DATA").ids()


def surveyed(folder, *, used, empty=0, unlabelled=0, **options):
    rows = [("fine", "a")] * used + [("", "a")] * empty + [("=fine", "")] * unlabelled
    write(path := folder / "a.csv", ["text", "label"], rows)
    return survey.of(corpus.read(path, LABELLED, "TRAIN_DATA"), encode, training=True, **options)


@pytest.mark.parametrize(("used", "empty", "unlabelled"), [(5, 20, 0), (270, 30, 0), (5, 0, 500)])
def test_few_losses_and_unlabelled_rows_stop_nothing(tmp_path, used, empty, unlabelled):
    assert surveyed(tmp_path, used=used, empty=empty, unlabelled=unlabelled).rows == used


@pytest.mark.parametrize(("used", "empty", "share"), [(5, 21, 0.81), (269, 30, 0.11)])
def test_many_losses_stop_with_the_line_that_goes_on(tmp_path, used, empty, share):
    message = rf"{empty} of the {used + empty} rows of .*a\.csv.*empty text.*lines {used + 2}, "
    with pytest.raises(InputError, match=rf"{message}.*\nMAX_REJECTED = {share}$"):
        surveyed(tmp_path, used=used, empty=empty, unlabelled=500)
    assert surveyed(tmp_path, used=used, empty=empty, max_rejected=share).rows == used


def test_skipped_rows_are_listed_with_their_lines(tmp_path):
    survey.write_rejected(tmp_path, surveyed(tmp_path, used=2, empty=1, unlabelled=1))
    assert pd.read_csv(tmp_path / "rejected.csv").to_numpy().tolist() == [
        [str(tmp_path / "a.csv"), 4, 2, "empty text"],
        [str(tmp_path / "a.csv"), 5, 3, "empty label"],
    ]
