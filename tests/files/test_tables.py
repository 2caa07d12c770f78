import csv
import io

import openpyxl
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from common import outputs
from common.errors import InputError
from common.files import tables

COLUMNS = {"id": ["id"], "text": ["sentence"]}
ROWS = [["007", "NA"], ["2", 'আমি, "তুমি"; সে'], ["3", "null"]]


def read(path):
    return [list(row.cells.values()) for row in tables.rows(path, COLUMNS, parameter="TABLE")]


def as_text(rows, header=("id", "sentence"), **options):
    text = io.StringIO()
    csv.writer(text, **options).writerows([header, *rows])
    return text.getvalue()


@pytest.mark.parametrize("delimiter", ",;\t")
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le"])
@pytest.mark.parametrize("title", ["", "Clips, exported; today\r\n\r\n"])
def test_every_way_of_saving_reads_the_same(tmp_path, delimiter, encoding, title):
    path = tmp_path / "আমার table.csv"
    text = as_text([ROWS[0], ["", ""], *ROWS[1:]], (" ID", "Sentence "), delimiter=delimiter)
    path.write_bytes((title + text).encode(encoding))
    assert read(path) == ROWS


def test_a_workbook_reads_the_same(tmp_path):
    workbook = openpyxl.Workbook()
    workbook.active.append(["Notes"])
    sheet = workbook.create_sheet("clips")
    for row in [["A title"], [], ["id", "sentence"], ROWS[0], [2, ROWS[1][1]], ROWS[2]]:
        sheet.append(row)
    workbook.save(tmp_path / "table.xlsx")
    assert read(tmp_path / "table.xlsx") == ROWS


@pytest.mark.parametrize(
    "sentences",
    [
        ['"Never closed', "second", "third"],
        ['"Opens here', "second", 'and closes here."'],
        ['"Wholly quoted."', "plain"],
        ['"Memoirs" differs', 'He said ""no""'],
    ],
)
def test_raw_quotes_in_a_tsv_are_text(tmp_path, sentences):
    path = tmp_path / "table.tsv"
    path.write_text("id\tsentence\n" + "".join(f"{n}\t{s}\n" for n, s in enumerate(sentences)))
    assert [text for _, text in read(path)] == sentences


@given(st.lists(st.text('aক ,;"\n\t', min_size=1), min_size=1), st.sampled_from(",;\t"))
def test_what_a_csv_writer_wrote_comes_back(tmp_path_factory, sentences, delimiter):
    rows = [[str(number), sentence] for number, sentence in enumerate(sentences)]
    path = tmp_path_factory.mktemp("table") / "table.csv"
    path.write_bytes(as_text(rows, delimiter=delimiter).encode())
    assert read(path) == rows


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (b"id,sentense\n1,a\n", "no column 'sentence'. Did you mean sentense"),
        (b"id,sentence,Sentence\n1,a,b\n", "two columns"),
        (b"id,sentence\n1,a\n2,one, two\n", "line 3, has 3 cells"),
        (b'id,sentence\n1,"open\n2,b\n', "line 2: a quoted cell is not closed"),
    ],
)
def test_errors_name_the_file_the_cause_and_the_parameter(tmp_path, content, message):
    (path := tmp_path / "table.csv").write_bytes(content)
    with pytest.raises(InputError, match=rf"table\.csv.*{message}.*TABLE"):
        read(path)


@pytest.mark.parametrize(("name", "last"), [("silent.csv", 51), ("warned.csv", 53)])
def test_stray_quotes_that_swallow_rows_stop_at_their_line(real_data, name, last):
    path = real_data / "reported/stray_quotes" / name
    message = rf"{name}, line 2, opens a quote that closes on line {last}.*TABLE"
    with pytest.raises(InputError, match=message):
        list(tables.rows(path, {"text": ["text"], "label": ["label"]}, parameter="TABLE"))


def test_stray_quotes_around_one_row_stop_too(tmp_path):
    (path := tmp_path / "table.csv").write_text('id,sentence\n0,a\n1,"x\n2,b\n3,c"\n4,d\n')
    with pytest.raises(InputError, match="line 3, opens a quote that closes on line 5"):
        read(path)


def test_a_quote_across_the_lines_of_a_one_column_tsv_is_asked_about(tmp_path):
    (path := tmp_path / "table.tsv").write_text('sentence\nfirst\n"second\nthird"\n')
    with pytest.raises(InputError, match="line 3, opens a quote that closes on line 4"):
        list(tables.rows(path, {"text": ["sentence"]}, parameter="TABLE"))


@pytest.mark.parametrize(
    "text",
    [
        "Hi,\n\nAll well.\nAl",
        "Roses are red, they say,\nviolets are blue, I hear",
        "\n".join(["def f(a,b):", *["    a,b = b,a"] * 30]),
    ],
)
def test_a_cell_of_many_lines_is_not_taken_for_rows(tmp_path, text):
    rows = [["0", "a"], ["1", text], ["4", "d"]]
    (path := tmp_path / "table.csv").write_bytes(as_text(rows).encode())
    assert read(path) == rows


@pytest.mark.parametrize("name", ["table.xlsx", "table.csv"])
def test_excels_escaped_carriage_return_is_undone(tmp_path, name):
    table = pd.DataFrame({"id": ["a_x0041_"], "sentence": ["one_x000D_\ntwo"]})
    if name.endswith("csv"):
        table.to_csv(tmp_path / name, index=False)
    else:
        table.to_excel(tmp_path / name, index=False, engine="openpyxl")
    assert read(tmp_path / name) == [["a_x0041_", "one\r\ntwo"]]


def test_a_report_has_a_workbook_in_which_text_stays_text(tmp_path):
    texts = ["আমি", "=1+1", "{=1+1}", "007", "http://example.invalid", "a\x07b"]
    outputs.write_for_spreadsheet(tmp_path / "a.csv", pd.DataFrame({"id": 0.5, "sentence": texts}))
    assert not (tmp_path / "a.csv").read_bytes().startswith(b"\xef\xbb\xbf")
    assert read(tmp_path / "a.xlsx") == [["0.5", text] for text in texts]
    rows = list(openpyxl.load_workbook(tmp_path / "a.xlsx").active.rows)[1:]
    assert {(rate.data_type, text.data_type, text.hyperlink) for rate, text in rows} == {
        ("n", "s", None)
    }
