import re
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from common import submissions
from common.errors import InputError
from common.files import columns
from common.text import attempts, corpus, problems, roberta_pretrained, tasks
from common.text.targets import Targets

BINARY, THREE = Targets.of(["0", "1"]), Targets.of(["-1", "1", "big cat"])
LABELS = Targets("multi_label", ("joy", "fear"), ";")
MARK = Targets("regression", ("score",), grades=(1, 6))
TWO = Targets("regression", ("V", "A"))
HATE, SPAM = Targets.of(["hate", "not_hate"]), Targets.of(["ham", "spam"])
LETTERS, REVERSED = Targets.of("ABC"), Targets.of(["yes", "no"])
FOUND = {  # For the ids a and b.
    **{
        own.names: [[0.25, 0.75], [0.6, 0.4]] for own in (BINARY, LABELS, TWO, HATE, SPAM, REVERSED)
    },
    LETTERS.names: [[0.1, 0.2, 0.7], [0.5, 0.2, 0.3]],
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
        (BINARY, "target", "0.0", (), ["0.4", "0.75"]),
        (BINARY, "target", "False", (), ["False", "True"]),
        (BINARY, "class_1,class_0", "0,0", (), ["0.4,0.6", "0.75,0.25"]),
        (BINARY, "label,prob", "0,0", (), ["0,0.4", "1,0.75"]),
        (REVERSED, "answer", "0.5", (), ["0.6", "0.25"]),
        (HATE, "target", "0.5", (), ["0.6", "0.25"]),
        (HATE, "isHate", "0", ["probability"], ["0.6", "0.25"]),
        (HATE, "PROB_HATE", "0", (), ["0.6", "0.25"]),
        (HATE, "is_not_hate", "0", (), ["0.4", "0.75"]),
        (SPAM, "spam", "1", (), ["0.4", "0.75"]),
        (SPAM, "spam", "Ham", (), ["Ham", "Spam"]),
        (SPAM, "spam", "no", (), ["no", "yes"]),
        (SPAM, "y", "0.5", "spam", ["0.4", "0.75"]),
        (LETTERS, "y", "A B C", (), ["A C B", "C B A"]),
        (LETTERS, "y", "A|A", (), ["A|C", "C|B"]),
        (LETTERS, "y", "\"['A', 'B']\"", (), ["\"['A', 'C']\"", "\"['C', 'B']\""]),
        (LETTERS, "y", "A", ["top2"], ["A C", "C B"]),
        (LETTERS, "y", "A", ["top25"], ["A C B", "C B A"]),
        (LETTERS, "y", "A B C", ["label"], ["A", "C"]),
        (LABELS, "tags", "['joy']", (), ["['joy']", "['fear']"]),
        (LABELS, "fear,joy", "FALSE,FALSE", (), ["FALSE,TRUE", "TRUE,FALSE"]),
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
        ("y,key\n0,b\n0,a\n", "", "key", ["y,key", "0,b", "1,a"]),
        ("y,essay\n0.1,b\n0.9,a\n", "", "essay", ["y,essay", "0.4,b", "0.75,a"]),
        ("y,textID\n0,b\n1,a\n", "", "textID", ["y,textID", "0,b", "1,a"]),
        ("id,y\nb,0\na,0\n", "2", "2", ["id,y", "b,0", "a,1"]),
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


@pytest.mark.parametrize(
    ("targets", "header", "cells", "choices"),
    [
        (SPAM, "target", ["0.5", "0.5"], {"ham", "spam"}),
        (HATE, "is_clean", ["0.5", "0.5"], {"hate", "not_hate"}),
        (SPAM, "target", ["no", "no"], {"ham label", "spam label"}),
        (SPAM, "target", ["0", "1"], {"label", "ham", "spam", "ham label", "spam label"}),
        (BINARY, "target", ["ham", "ham"], {"label", "0", "1", "0 label", "1 label"}),
        (BINARY, "target", ["0.0", "1.0"], {"label", "0", "1", "0 label", "1 label"}),
        (LETTERS, "y", ["X Y", "X Y"], {"label", "top2"}),
        (LETTERS, "y", ["first", "second"], {"label"}),
        (LETTERS, "y", ["0.1", "0.7"], {"label"}),
        (MARK, "score", ["high", "high"], {"score"}),
    ],
)
def test_an_unclear_column_asks_and_each_answer_works(tmp_path, targets, header, cells, choices):
    text = f"id,{header}\na,{cells[0]}\nb,{cells[1]}\n"
    with pytest.raises(InputError, match=f"sample.csv, the column '{header}'") as stopped:
        filled(tmp_path, text, targets)
    assert set(re.findall("SUBMIT='(.*?)'", str(stopped.value))) == choices
    for choice in choices:
        assert len(filled(tmp_path, text, targets, overruled=[choice])) == 3


def test_a_list_of_labels_is_joined_as_in_the_sample(tmp_path):
    (tmp_path / "sample.csv").write_text("id,tags\na,joy fear\n")
    plan = submissions.read_sample(tmp_path / "sample.csv").plan("a", LABELS.offer)
    plan.write(np.array([[0.6, 0.7]]), tmp_path)
    assert (tmp_path / submissions.NAME).read_text() == "id,tags\na,joy fear\n"


@pytest.mark.parametrize(("cell", "instead"), [("A B", "label"), ("A", "B")])
def test_the_finished_table_is_checked_against_the_sample(tmp_path, cell, instead):
    (tmp_path / "sample.csv").write_text(f"id,y\na,{cell}\nb,{cell}\n")
    plan = submissions.read_sample(tmp_path / "sample.csv").plan("ab", offer := LETTERS.offer)
    results = np.array(FOUND[LETTERS.names])
    with pytest.raises(InputError, match=f"column 'y' holds '{cell}', and would get"):
        replace(plan, sources=[None, offer.sources[instead]]).write(results, tmp_path)
    with pytest.raises(InputError, match="4 predictions for the 2 ids"):
        plan.write(np.tile(results, (2, 1)), tmp_path)
    assert not (tmp_path / submissions.NAME).exists()


def test_a_parquet_samples_float_zeros_ask_for_probabilities_too(tmp_path):
    pd.DataFrame({"id": ["a"], "y": 0.0}).to_parquet(tmp_path / "sample.parquet")
    plan = submissions.read_sample(tmp_path / "sample.parquet").plan("a", BINARY.offer)
    plan.write(np.array([[0.25, 0.75]]), tmp_path)
    assert (tmp_path / submissions.NAME).read_text() == "id,y\na,0.75\n"


def test_matching_many_columns_takes_a_few_comparisons_for_each(tmp_path, monkeypatch):
    names, compared, plain = [f"tag {n}" for n in range(3000)], [], columns.plain
    header = ["id", *(name.upper() for name in names[::-1])]
    pd.DataFrame([["a", *[0] * 3000]], columns=header).to_csv(tmp_path / "sample.csv", index=False)
    monkeypatch.setattr(columns, "plain", lambda name: compared.append(name) or plain(name))
    plan = submissions.read_sample(tmp_path / "sample.csv").plan("a", Targets.of(names).offer)
    plan.write(np.arange(3000.0)[None], tmp_path)
    assert len(compared) < 20 * 3000
    assert pd.read_csv(tmp_path / submissions.NAME).iloc[0, 1:].tolist() == [*range(3000)][::-1]


def test_a_test_file_with_no_header_keeps_its_ids_and_its_empty_texts(tmp_path):
    (tmp_path / "sample.csv").write_text("id,y\nb,0.5\na,0.5\n")
    (tmp_path / "test.csv").write_text(",a\ntext,b\n")
    sample = submissions.read_sample(tmp_path / "sample.csv", "2")
    task = tasks.classification("1", None).with_ids(sample.id_column, required=True)
    test = corpus.read(tmp_path / "test.csv", task, "TEST_DATA", has_header=False)
    assert [(row.id, row.text) for row in test] == [("a", ""), ("b", "text")]
    sample.plan(test.ids(), BINARY.offer).write(np.array(FOUND[BINARY.names]), tmp_path)
    assert (tmp_path / submissions.NAME).read_text() == "id,y\nb,0.4\na,0.75\n"


@pytest.mark.parametrize(
    ("name", "probabilities", "header", "row"),
    [
        ("wider_head_kept", {"0": 0.25, "1": 0.75}, "id,target", "0,0.75"),
        ("submission_inverted", {"hate": 0.25, "not_hate": 0.75}, "id,is_hate", "1,0.25"),
        ("submission_column_named_as_class", {"ham": 0.25, "spam": 0.75}, "id,spam", "1,spam"),
        ("submission_float_zeros", {"0": 0.25, "1": 0.75}, "id,probability_toxic", "1,0.75"),
        ("submission_id_second", {"0": 0.25, "1": 0.75}, "label,id", "1,1"),
        (
            "ranked_submission",
            {"A": 0.1, "B": 0.2, "C": 0.05, "D": 0.5, "E": 0.15},
            *("id,prediction", "100,D B E"),
        ),
    ],
)
def test_reported_competitions(tmp_path, real_data, name, probabilities, header, row):
    folder = real_data / "reported" / name
    sample = submissions.read_sample(next(folder.glob("sample*.csv")))
    model = folder / "model"
    head = roberta_pretrained.targets_of(str(model)) if model.exists() else None
    data = corpus.splits(folder / "train.csv", [], tasks.classification("text", "label"))
    targets = problems.choose(*data, "label", known=head)
    assert targets.names == tuple(probabilities)
    task = tasks.classification("text", None).with_ids(sample.id_column, required=True)
    ids = corpus.read(folder / "test.csv", task, "TEST_DATA").ids()
    results = np.tile(list(probabilities.values()), (len(ids), 1))
    sample.plan(ids, targets.offer).write(results, tmp_path)
    assert (tmp_path / submissions.NAME).read_text().split("\n")[:2] == [header, row]
    scores = targets.score([targets.names[1]] * len(ids), results)
    assert scores.get("map_at_3") == (0.5 if name == "ranked_submission" else None)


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
