import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from common import submissions
from common.errors import InputError
from common.text import attempts
from common.text.targets import Targets

BINARY, THREE = Targets.of(["0", "1"]), Targets.of(["-1", "1", "big cat"])
LABELS = Targets("multi_label", ("joy", "fear"), ";")
MARK = Targets("regression", ("score",), grades=(1, 6))
TWO = Targets("regression", ("V", "A"))
FOUND = {  # For the ids a and b.
    **{own.names: [[0.25, 0.75], [0.6, 0.4]] for own in (BINARY, LABELS, TWO)},
    **{THREE.names: [[0.1, 0.2, 0.7], [0.5, 0.3, 0.2]], MARK.names: [[2.4], [7.5]]},
}


def filled(folder, text, targets, *, ids="ab", id_column="", overruled=()):
    (folder / "sample.csv").write_text(text)
    sample = submissions.read_sample(folder / "sample.csv", id_column)
    sample.plan(ids, targets.offer, overruled).write(np.array(FOUND[targets.names]), folder)
    return (folder / submissions.NAME).read_text().split("\n")[:-1]


@pytest.mark.parametrize(
    ("targets", "header", "cells", "overruled", "expected"),
    [
        (BINARY, "target", "0", (), ["0", "1"]),
        (BINARY, "label", "0.5", (), ["0.4", "0.75"]),
        (BINARY, "Probability", "0", (), ["0.4", "0.75"]),
        (BINARY, "target", "0.5", ["label"], ["0", "1"]),
        (BINARY, "target", "0", ["0"], ["0.6", "0.25"]),
        (BINARY, "1.0,0.0", "0,0", (), ["0.4,0.6", "0.75,0.25"]),
        (THREE, "y", "0.5", (), ["-1", "big cat"]),
        (THREE, "Big_Cat,1,-1", "0,0,0", (), ["0.2,0.3,0.5", "0.7,0.2,0.1"]),
        (THREE, "p,q", "0,0", ["label", "big cat"], ["-1,0.2", "big cat,0.7"]),
        (LABELS, "fear,joy", "0,0", (), ["0.4,0.6", "0.75,0.25"]),
        (LABELS, "fear,joy", "0,0", ["label"], ["0,1", "1,0"]),
        (LABELS, "tags", "joy", (), ["joy", "fear"]),
        (MARK, "score", "3", (), ["7.5", "2.4"]),
        (MARK, "y", "3", ["rounded"], ["6", "2"]),
        (TWO, "a,v", "0,0", (), ["0.4,0.6", "0.75,0.25"]),
    ],
)
def test_what_fills_each_column(tmp_path, targets, header, cells, overruled, expected):
    text = f"key,{header}\nb,{cells}\na,{cells}\n"
    found = filled(tmp_path, text, targets, overruled=overruled)
    assert found == [f"key,{header}", f"b,{expected[0]}", f"a,{expected[1]}"]


@pytest.mark.parametrize(
    ("text", "id_column", "in_data", "expected"),
    [
        ("My sample\n\nKey;y;\nb;0,5;\n;;\na;0,5;\n", "", "Key", ["Key,y", "b,0.4", "a,0.75"]),
        ("y\tkey\n0\tb\n0\ta\n", "KEY", "key", ["y,key", "0,b", "1,a"]),
        ("Id,y\nb,0\na,0\n", "essay", "essay", ["Id,y", "b,0", "a,1"]),
        (",y\nb,0\na,0\n", "", "", [",y", "b,0", "a,1"]),
    ],
)
def test_samples_as_people_save_them(tmp_path, text, id_column, in_data, expected):
    assert filled(tmp_path, text, BINARY, id_column=id_column) == expected
    assert submissions.read_sample(tmp_path / "sample.csv", id_column).id_column == in_data


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("id,V\na,0\nb,0\nc,0\n", {}, r"sample.csv has 1 ids that TEST_DATA lacks: 'c'"),
        ("id,V\na,0\n", {}, r"TEST_DATA has 1 ids that .*sample.csv lacks: 'b'"),
        ("id,V\na,0\na,0\n", {}, r"sample.csv repeats 1 ids: 'a'"),
        ("id,V\na,0\n", {"ids": "aa"}, r"TEST_DATA repeats 1 ids"),
        ("id,V\na,0\n,0\n", {}, r"sample.csv has no id in its row 2"),
        ("id,V\na,0\n", {"ids": ["a", ""]}, r"TEST_DATA has no id in its row 2"),
        ("id,V\na,0\n", {"ids": []}, r"Set TEST_DATA"),
        ("id,V\n", {}, r"sample.csv has no rows"),
        ("id\na\nb\n", {}, r"needs a column of ids and one to fill"),
        ("id,V,D\na,0,0\nb,0,0\n", {}, r"cannot be filled: 'D'.*SUBMIT"),
        ("id,y\na,0\nb,0\n", {}, r"cannot be filled: 'y'"),
        ("id,y\na,0\nb,0\n", {"overruled": ["V", "A"]}, r"SUBMIT has 2 entries"),
        ("id,y\na,0\nb,0\n", {"overruled": ["D"]}, r"SUBMIT has 'D'"),
    ],
)
def test_what_cannot_be_filled_is_refused(tmp_path, text, options, message):
    with pytest.raises(InputError, match=message):
        filled(tmp_path, text, TWO, **options)
    assert not (tmp_path / submissions.NAME).exists()


def test_without_a_sample_an_earlier_models_submission_is_moved_aside(tmp_path):
    (tmp_path / submissions.NAME).write_text("old")
    submissions.read_sample("").plan("ab", TWO.offer).write(None, tmp_path)
    assert [path.parent.name for path in tmp_path.rglob(submissions.NAME)] == ["1"]


@pytest.mark.parametrize("placeholder", ["", "None"])
def test_no_text_is_read_back_as_null_unless_the_sample_has_that_word(tmp_path, placeholder):
    texts = [*sorted(pd._libs.parsers.STR_NA_VALUES), "Nan", "a b", "0"]
    ids = ["NA", *map(str, range(1, len(texts)))]
    pd.DataFrame({"id": ids, "answer": placeholder}).to_csv(tmp_path / "sample.csv", index=False)
    plan = submissions.read_sample(tmp_path / "sample.csv").plan(ids, attempts.offer(1))
    plan.write([[text] for text in texts], tmp_path)
    is_null = pd.read_csv(tmp_path / submissions.NAME)["answer"].isna()
    exact = pd.read_csv(tmp_path / submissions.NAME, dtype=str, na_filter=False)
    assert exact["answer"][is_null].tolist() == ["None"] * bool(placeholder)
    assert exact["answer"].str.strip().tolist() == texts and exact["id"].tolist() == ids
    assert exact["answer"].tolist()[-3:] == texts[-3:]


def test_a_class_keeps_its_name_even_if_pandas_would_read_it_as_null(tmp_path):
    (tmp_path / "sample.csv").write_text("id,label\n1,mild\n")
    offer = Targets.of(["mild", "None"]).offer
    plan = submissions.read_sample(tmp_path / "sample.csv").plan(["1"], offer)
    plan.write(np.array([[0.1, 0.9]]), tmp_path)
    assert (tmp_path / submissions.NAME).read_text().split("\n")[1] == "1,None"


CELLS = st.text(st.sampled_from('07aMক=-,."; \n'), min_size=1, max_size=5).filter(str.strip)


@settings(max_examples=50, derandomize=True, deadline=None)
@given(st.dictionaries(CELLS.map(str.strip), CELLS, min_size=1, max_size=6), st.randoms())
def test_any_ids_and_texts_come_back_exactly_in_the_samples_order(tmp_path_factory, texts, chance):
    folder, order = tmp_path_factory.mktemp("any"), chance.sample(list(texts), len(texts))
    pd.DataFrame({"the id": order, "answer": ""}).to_csv(folder / "sample.csv", index=False)
    plan = submissions.read_sample(folder / "sample.csv").plan(texts, attempts.offer(1))
    plan.write([[text] for text in texts.values()], folder)
    found = pd.read_csv(folder / submissions.NAME, dtype=str, na_filter=False)
    assert found.to_numpy().tolist() == [[own, texts[own]] for own in order]
