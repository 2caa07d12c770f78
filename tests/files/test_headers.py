"""Where a table starts, and what a column's number means."""

import csv

import pandas as pd
import pytest

from common.errors import InputError
from common.files import tables, text_files

TEXTS = ["the tram is late", "a fine day out", "no ticket here", "the lamp is on"]


def read(path, *names, has_header=None):
    wanted = {f"COLUMN_{number}": [name] for number, name in enumerate(names)}
    file = text_files.TextFile(path, "DATA")
    table = tables.UserTable(file, list(wanted.values()), has_header=has_header)
    return [list(row.cells.values()) for row in table.rows(table.find(wanted))]


def write(path, rows):
    if path.suffix == ".xlsx":
        pd.DataFrame(map(dict, map(enumerate, rows))).to_excel(path, header=False, index=False)
    else:
        with path.open("w", newline="") as file:
            csv.writer(file, delimiter="," if path.suffix == ".csv" else "\t").writerows(rows)
    return path


def test_a_number_is_a_place_and_the_first_row_stays(real_data):
    path = real_data / "reported/column_number_no_header/train.csv"
    expected = pd.read_csv(path, header=None, dtype=str)[[2, 0]].to_numpy().tolist()
    assert read(path, "3", "1") == expected
    assert len(expected) == 60


@pytest.mark.parametrize("name", ["a.csv", "a.tsv", "a.xlsx"])
@pytest.mark.parametrize(
    "top",
    [[], [["All reviews", ""]], [["stars", "review"]], [["Reviews"], [], ["stars", "review"]]],
)
def test_numbered_columns_read_alike_with_a_header_or_without(tmp_path, name, top):
    rows = [[str(stars), text] for stars, text in zip((2, 1, 2, 1), TEXTS, strict=True)]
    assert read(write(tmp_path / name, top + rows), "1", "2") == rows


def test_a_tsv_of_quoted_cells_needs_no_header_to_lose_its_quotes(tmp_path):
    (path := tmp_path / "a.tsv").write_text("".join(f'"1"\t"{text}"\n' for text in TEXTS))
    assert read(path, "2") == [[text] for text in TEXTS]


def test_a_comma_in_one_sentence_makes_no_title_of_those_above_it(tmp_path):
    (path := tmp_path / "a.tsv").write_text("a fine day\nthe lamp is on\nlate, as ever\n")
    assert len(read(path, "1", has_header=False)) == 3


def test_an_empty_text_can_be_the_first_row(tmp_path):
    rows = [[""], ["tea"], [""]]
    assert read(write(tmp_path / "a.csv", rows), "1", has_header=False) == rows


def test_a_number_is_a_place_even_if_another_column_is_called_so(tmp_path):
    path = write(tmp_path / "a.csv", [["2", "1"], ["left", "right"]])
    assert read(path, "1", has_header=True) == [["left"]]


@pytest.mark.parametrize(
    "rows",
    [
        [["english", "german"], ["tea", "Tee"], ["boat", "Boot"]],
        [["0", "1"], *([text, "1"] for text in TEXTS)],  # As pandas names its columns.
        [[text] for text in TEXTS],
        [["a walk in the rain", "NaN"], *([text, "1"] for text in TEXTS)],
    ],
)
def test_an_unclear_first_line_is_asked_about_and_the_answer_is_taken(tmp_path, rows):
    path, firsts = write(tmp_path / "a.csv", rows), [row[:1] for row in rows]
    with pytest.raises(InputError, match=r"(?s)a\.csv \(DATA\).*\nHAS_HEADER = True\n.*= False"):
        read(path, "1")
    assert read(path, "1", has_header=False) == firsts
    assert read(path, "1", has_header=True) == firsts[1:]


def test_rows_above_a_line_that_looks_like_a_header_are_not_a_title(tmp_path):
    rows = [[text, "1"] for text in TEXTS]
    path = write(tmp_path / "a.csv", [*rows, ["text", "label"], *rows])
    with pytest.raises(InputError, match=r"a\.csv, line 5, looks like a header.*DATA"):
        read(path, "text", "label")


def test_a_name_in_a_table_without_a_header_points_to_the_numbers(tmp_path):
    path = write(tmp_path / "a.csv", [[text, "1"] for text in TEXTS])
    with pytest.raises(InputError, match=r"no column 'text'\. It has no header.*'1', '2'"):
        read(path, "text")
