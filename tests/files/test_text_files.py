"""Encodings and archives."""

import gzip
import re
import zipfile

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from common.errors import InputError
from common.files import text_files

ROWS = "id,text\n1,A row that is like any other.\n2,And another one.\n3,"
FRENCH = "Après le dîner où il a goûté la crème brûlée à côté de sa sœur il est très déçu"


def text_of(path, code_page=""):
    return "".join(text_files.TextFile(path, "DATA", code_page).lines())


@pytest.mark.parametrize(
    ("encoding", "text"),
    [
        ("cp1252", "text;label\nLe café était très bon, déjà;oui\nIt’s “fine” – £5;non\n"),
        (
            "cp1252",
            "text,label\n" + "a plain row of English,1\n" * 20_000 + f"{FRENCH},0\n",
        ),
        ("cp1250", "path,sentence\n" + "3f9a0c71.wav,1\n" * 999 + "a.wav,Zażółć gęślą jaźń\n"),
        ("cp1252", "text,label\n" + "I don’t know where my card is,1\n" * 20),
        ("cp1251", "текст,метка\nПривет как дела,да\nЭто очень плохо,нет\n"),
        ("cp1254", "text,label\nIşık çok parlak,1\nBugün İzmir sıcak,0\n"),
        ("cp932", "text,label\n今日は天気がいいですね,1\n"),
        ("utf-16-le", "текст,метка\nПривет как дела,да\n"),
        ("utf-16-be", "текст,метка\nПривет как дела,да\n"),
        ("utf-32", "id,text\n1,আমি\n"),
    ],
    ids=lambda value: value[:9],
)
def test_another_encoding_is_read_and_named_once(tmp_path, capsys, encoding, text):
    (path := tmp_path / "a.csv").write_bytes(text.encode(encoding))
    file = text_files.TextFile(path, "DATA")
    assert "".join(file.lines()) == "".join(file.lines()) == text
    assert capsys.readouterr().out.count(f"read as {encoding}") == 1


@pytest.mark.parametrize(
    ("encoding", "text"),
    [
        ("cp1251", "Привет"),
        ("cp1253", "Καλημέρα"),
        ("cp1255", "שלום"),
        ("cp1250", "Łódź"),
        ("cp1252", "It costs £5"),
        ("cp1254", "ışık"),
        ("mac-roman", "Le café était très bon"),
        ("cp1252", "a plain row of English\n" * 20_000 + "très bon"),
    ],
    ids=lambda value: value[:9],
)
def test_a_few_letters_are_read_rightly_or_asked_about(tmp_path, encoding, text):
    (path := tmp_path / "a.csv").write_bytes(f"{ROWS}{text}\n".encode(encoding))
    try:
        found = text_of(path)
    except InputError as error:
        assert re.search(r'a\.csv \(DATA\) is not UTF-8.*\nENCODING = "', str(error))
        found = text_of(path, encoding)
    assert found == f"{ROWS}{text}\n"


@settings(max_examples=300)
@given(st.text(st.characters(codec="utf-8")), st.sampled_from(["", "\ufeff"]))
@example("\x1b[31m ~{ab~} +AGE- \0", "")
@example('<meta charset="cp1251">é', "")
def test_any_utf_8_opens(tmp_path_factory, text, mark):
    (path := tmp_path_factory.mktemp("text") / "a.csv").write_bytes(f"{mark}{ROWS}{text}".encode())
    assert text_of(path) == ROWS + text


def test_a_code_page_can_be_named_and_leaves_unicode_alone(tmp_path):
    for encoding in ("utf-8", "cp1252"):
        (path := tmp_path / "a.csv").write_bytes("text\nnaïve à\n".encode(encoding))
        assert text_of(path, "Windows-1252") == "text\nnaïve à\n"
    with pytest.raises(InputError, match=r"a\.csv, line 2, is not utf-8 text.*ENCODING and DATA"):
        text_of(path, "utf-8")
    with pytest.raises(InputError, match="ENCODING='ansi 7' is not a known"):
        text_of(path, "ansi 7")


def test_utf_8_with_one_damaged_line_is_not_taken_for_a_code_page(tmp_path):
    (path := tmp_path / "a.csv").write_bytes(("text\n" + "আমি ভাত খাই\n" * 9).encode() + b"\xe9\n")
    with pytest.raises(InputError, match=r"a\.csv mixes encodings: it starts as UTF-8.*ENCODING"):
        text_of(path)


def zipped(path, names):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name in names:
            archive.writestr(name, f"in {name}")
    return path


def test_a_zip_gives_its_one_table(tmp_path):
    path = zipped(tmp_path / "a.ZIP", ["README.md", "__MACOSX/d/._a.tsv", "d/", "d/a.tsv"])
    assert (text_files.TextFile(path, "DATA").suffix, text_of(path)) == (".tsv", "in d/a.tsv")
    with pytest.raises(InputError, match=r"holds 2 files.*'test.csv'.*DATA"):
        text_of(zipped(path, ["train.csv", "test.csv"]))


@pytest.mark.parametrize("name", ["a.csv.gz", "a.zip"])
def test_a_cut_archive_is_named(tmp_path, name):
    (tmp_path / name).write_bytes(gzip.compress(b"id,text\n" * 999)[:-12])
    with pytest.raises(InputError, match=f"{name} cannot be unpacked.*DATA"):
        text_of(tmp_path / name)
