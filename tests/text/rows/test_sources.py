import json
import sys
import tempfile
from pathlib import Path

import datasets
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from common.errors import InputError
from common.files import delimited
from common.text import corpus, tasks
from tests.text import helpers

TASK = tasks.classification("text", "label")
WRITERS = {
    "a.csv": lambda table, path: table.to_csv(path, index=False, lineterminator="\r\n"),
    "a.jsonl": lambda table, path: table.to_json(path, orient="records", lines=True),
    "lines.json": lambda table, path: table.to_json(path, orient="records", lines=True),
    "list.json": lambda table, path: table.to_json(path, orient="records", indent=1),
    "a.csv.gz": lambda table, path: table.to_csv(path, index=False, lineterminator="\r\n"),
    "a.jsonl.zip": lambda table, path: table.to_json(path, orient="records", lines=True),
    "a.parquet": lambda table, path: table.to_parquet(path, row_group_size=2),
}
TEXTS = st.text(st.sampled_from('aক,"\t\n\\{} \u2028'), min_size=1).filter(str.strip)


def read(data, parameter="TRAIN_DATA"):
    return [(row.text, *row.targets) for row in corpus.read(data, TASK, parameter)]


@pytest.mark.parametrize("name", WRITERS)
@settings(max_examples=25)
@given(st.lists(st.tuples(TEXTS, st.sampled_from(["NA", "007", "null"])), min_size=1, max_size=5))
def test_every_format_returns_what_pandas_wrote(name, rows):
    with tempfile.TemporaryDirectory() as folder:
        WRITERS[name](pd.DataFrame(rows, columns=["Text", "label"]), Path(folder, name))
        assert read(Path(folder, name)) == rows


@pytest.mark.parametrize("name", WRITERS)
def test_a_missing_column_names_the_file_and_the_parameter(tmp_path, name):
    WRITERS[name](pd.DataFrame({"text": ["a", "b"], "labels": [1, 2]}), tmp_path / name)
    with pytest.raises(InputError, match=f"{name} has no column 'label'.*labels.*LABEL_COLUMN"):
        corpus.read(tmp_path, TASK, "TRAIN_DATA")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", '{"text": "a", "label": 1}\n' * 2 + '{"text": "cu', "line 3, is not valid"),
        ("a.jsonl", '{"text": "a", "label": 1}\n' * 2 + "[1]", "line 3, is neither an object"),
        ("a.json", '[\n{"text": "a"},\n{"text": }]', "line 3, is not valid JSON"),
        ("a.json", "[" * 100_000, "not valid JSON"),
        ("a.json", '{"data": [{"paragraphs": [{}]}]}', "item 1, is neither"),
        ("a.jsonl", "\n", "is empty"),
        ("a.parquet", "PAR1 and no more", "cannot be read as Parquet"),
    ],
    ids=lambda value: value[:20],
)
def test_a_damaged_file_is_named(tmp_path, name, content, message):
    (tmp_path / name).write_text(content)
    with pytest.raises(InputError, match=f"{name}.*{message}.*VALID_DATA"):
        read(tmp_path / name, "VALID_DATA")


def test_odd_json_cells_are_converted_or_counted(tmp_path):
    rows = [{"text": "a"}, {"text": 7, "label": 1.0}, {"text": None, "label": 1}]
    rows += [{"text": ["a"], "label": 1}, {"text": "\ud83d", "label": 1}]
    items = corpus.read(helpers.write_lines(tmp_path / "a.jsonl", rows), TASK, "X").items()
    assert list(items) == [
        ("0", "empty label", (0, 1)),
        tasks.Example("1", "7", "", ("1",), ("1",), place=(0, 2)),
        ("2", "empty text", (0, 3)),
        ("3", "a list in place of text", (0, 4)),
        ("4", "text that is not valid Unicode", (0, 5)),
    ]


@pytest.fixture
def splits():
    features = {"text": datasets.Value("string"), "label": datasets.ClassLabel(names=["no", "yes"])}
    parts = {"train": {"text": ["a", "b"], "label": [1, -1]}, "test": {"text": ["c"], "label": [0]}}
    return datasets.DatasetDict(
        {k: datasets.Dataset.from_dict(v, datasets.Features(features)) for k, v in parts.items()}
    )


def test_dataset_objects_and_saved_folders_give_label_names(splits, tmp_path):
    splits.save_to_disk(tmp_path)
    for data in (splits, splits["train"], splits["train"].to_iterable_dataset(), tmp_path):
        assert read(data) == [("a", "yes")]
    assert read(splits, "VALID_DATA") == [("c", "no")]
    with pytest.raises(InputError, match="splits test, and no train"):
        read(datasets.DatasetDict(test=splits["test"]))


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("owner/set", ("owner/set", None, None)),
        ("owner/set:test", ("owner/set", None, "test")),
        ("set:bn:test", ("set", "bn", "test")),
    ],
)
def test_a_hub_name_gives_its_config_and_split(splits, monkeypatch, name, expected):
    asked = []
    monkeypatch.setattr(
        datasets, "load_dataset", lambda *names, split: asked.append((*names, split)) or splits
    )
    assert read(name) == [("a", "yes")]
    assert asked == [expected]


def test_a_mistyped_path_is_not_taken_for_a_hub_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "datasets", None)
    Path("data").mkdir()
    for path in ("trian.csv", "data/trian"):
        with pytest.raises(InputError, match="nothing exists"):
            read(path)
    with pytest.raises(InputError, match=r"not a path here.*`datasets` extra"):
        read("owner/set")


def test_squad_is_the_same_nested_and_flat(real_data, tmp_path):
    path = real_data / "squad/dev-v2.0.json"
    flat = [
        {
            "id": question["id"],
            "question": question["question"],
            "context": paragraph["context"],
            "answers": {k: [a[k] for a in question["answers"]] for k in ("text", "answer_start")},
        }
        for article in json.loads(path.read_text())["data"]
        for paragraph in article["paragraphs"]
        for question in paragraph["qas"]
    ]
    pd.DataFrame(flat).to_parquet(tmp_path / "flat.parquet")
    nested = list(corpus.read(path, tasks.squad(), "X").items())
    from_flat = corpus.read(tmp_path, tasks.squad(), "X")
    assert [row._replace(place=()) for row in from_flat] == [r._replace(place=()) for r in nested]
    assert (len(nested), sum(row.references == ("",) for row in nested)) == (204, 108)
    assert nested[0].text == f"question: {flat[0]['question']} context: {flat[0]['context']}"
    assert all(row.text[: row.needed].endswith(row.targets[0]) for row in nested)


def test_apps_caps_solutions_and_counts_a_row_without_any(real_data, tmp_path):
    bare = {"problem_id": 9, "question": "?", "solutions": "", "starter_code": ""}
    started = {**bare, "solutions": '["pass"]', "starter_code": "def f():"}
    files = [real_data / "apps", helpers.write_lines(tmp_path / "a.jsonl", [bare, started])]
    *items, empty, last = corpus.read(files, tasks.apps(3), "X").items()
    kept = [len(item.targets) for item in items if isinstance(item, tasks.Example)]
    assert (len(kept), max(kept)) == (5, 3)
    assert sum(kept) + sum(isinstance(item, tasks.Skipped) for item in items) == 101
    assert empty == ("9", "no solutions", (1, 1))
    assert last.text == "starter code: def f():\nproblem: ?"


@pytest.mark.parametrize(("start", "found"), [(4, 4), ("4", 4), (4.0, 4), (None, 0), (99, 0)])
def test_an_answers_start_is_checked_against_its_context(tmp_path, start, found):
    answers = [{"text": "cat", "answer_start": start}]
    row = {"id": 7.0, "question": "?", "context": "cat cat", "answers": answers}
    (example,) = corpus.read(helpers.write_lines(tmp_path / "a.json", [row]), tasks.squad(), "X")
    assert (example.id, example.needed) == ("7", len("question: ? context: cat") + found)


def test_other_columns_under_the_default_task_point_to_pairs(tmp_path):
    (tmp_path / "a.csv").write_text("english,bengali\nrice,ভাত\n")
    with pytest.raises(InputError, match=r"no column 'question'.*TASK='pairs'"):
        corpus.read(tmp_path, tasks.squad(), "TRAIN_DATA")


def test_nested_columns_in_every_format(tmp_path, real_data):
    path = real_data / "reported/nested_translation/train.jsonl"
    rows = [json.loads(line) for line in path.read_text().splitlines()]
    pd.DataFrame(rows).to_parquet(tmp_path / "a.parquet")
    features = datasets.Features(translation=datasets.Translation(["en", "de"]))
    dataset = datasets.Dataset.from_list(rows, features)
    for data in (path, tmp_path / "a.parquet", dataset, dataset.to_iterable_dataset()):
        found = corpus.read(data, tasks.pairs("translation.en", "Translation.DE"), "X")
        assert [(row.text, *row.targets) for row in found] == [
            (row["translation"]["en"], row["translation"]["de"]) for row in rows
        ]
    assert len(rows) == 4


@pytest.mark.parametrize("name", [*WRITERS, "a.xlsx", "dataset"])
def test_the_cell_limit_holds_in_every_format(tmp_path, monkeypatch, name):
    table = pd.DataFrame({"text": ["a"] * 40 + ["a" * 200], "label": "x"})
    if name == "dataset":
        data = datasets.Dataset.from_pandas(table)
    else:
        WRITERS.get(name, lambda table, path: table.to_excel(path))(table, data := tmp_path / name)
    monkeypatch.setattr(delimited, "MAX_CELL_CHARACTERS", 199)
    with pytest.raises(InputError, match=r"line 4[12], has a cell of over 199 char.*TRAIN_DATA"):
        read(data)
