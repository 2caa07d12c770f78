import pytest

from common.errors import InputError
from common.text import corpus, problems, tasks
from common.text.targets import Targets
from tests.text import helpers

TASK = tasks.classification("text", "label")


def labelled(path, names):
    rows = [{"text": f"{path.name} {number}", "label": name} for number, name in enumerate(names)]
    return helpers.write_lines(path, rows)


def classes_of(train, valid, known=(), no_label=()):
    head = Targets.of(known) if known else None
    return list(problems.choose(train, valid, "label", "single_label", head, no_label).names)


def chosen(folder, names, *more):
    """Return the classes, and what each row then is."""
    path = labelled(folder / "a.jsonl", names)
    train, valid = corpus.splits(path, path, TASK)
    classes = classes_of(train, valid, *more)
    assert classes_of(train, valid, *more) == classes  # As when its cell is run again.
    rows = [item.targets[0] if isinstance(item, tasks.Example) else None for item in train.items()]
    assert list(valid) == list(train)
    return classes, rows


@pytest.mark.parametrize(
    ("names", "known", "expected"),
    [
        ([10, 9, -1], (), ["-1", "9", "10"]),
        (["b", "10", "9"], (), ["10", "9", "b"]),
        (["a", "b"], ("c", "b", "a"), ["c", "b", "a"]),
        (["a", "d"], ("c", "b", "a"), ["a", "d"]),
        (["1.0", "0.0"], ("1", "0"), ["1", "0"]),
        (["positive"], ("NEGATIVE", "POSITIVE"), ["NEGATIVE", "POSITIVE"]),
        (["us", "US"], ("us", "US"), ["us", "US"]),
    ],
)
def test_label_order(tmp_path, names, known, expected):
    assert chosen(tmp_path, names, known)[0] == expected


def test_the_reported_files_have_two_classes(real_data):
    train, valid = corpus.splits(real_data / "reported/labels_as_floats", [], TASK)
    assert classes_of(train, valid) == ["0", "1"]
    assert sorted(row.targets[0] for row in [*train, *valid]) == ["0"] * 12 + ["1"] * 12


@pytest.mark.parametrize(
    ("names", "rows"),
    [
        (["1.0", "1.0", "1", "0,0", "0"], ["1", "1", "1", "0", "0"]),
        (["1", "1.000e+00", "１", "#DIV/0!", "0"], ["1", "1", "1", None, "0"]),
        (["Spam", "spam", "spam ", "ham"], ["spam", "spam", "spam", "ham"]),
        (["caf\u00e9", "caf\u00e9", "cafe\u0301", "tea"], ["café", "café", "café", "tea"]),
        (["TRUE", True, True, False], ["True", "True", "True", "False"]),
        (["a", "NaN", "N/A", "null", "?", "#N/A", "b"], ["a", *[None] * 5, "b"]),
        (["1", "NA", "None", "0"], ["1", None, None, "0"]),
        (["+", "-"], ["+", "-"]),
    ],
)
def test_what_is_surely_the_same_is_merged_and_the_unlabelled_skipped(
    tmp_path, capsys, names, rows
):
    assert chosen(tmp_path, names) == (sorted(set(rows) - {None}), rows)
    assert "WARNING" not in capsys.readouterr().out


@pytest.mark.parametrize(
    ("names", "shown"),
    [
        (["a", "A"], "'A' and 'a'"),
        (["01", "1"], "'01' and '1'"),
        (["1.1", "1.10"], "'1.1' and '1.10'"),
        (["not spam", "not_spam"], "'not spam' and 'not_spam'"),
        (["cafe", "café"], "'cafe' and 'café'"),
        (["1", "True"], "'1' and 'True'"),
        (["0", "1", "about 1"], "['about 1'] count as classes"),
        (["NA", "EU"], "['NA'] count as classes"),
        (["-1", "0", "1"], "['-1'] count as classes"),
    ],
)
def test_what_is_unclear_stays_apart_with_a_warning(tmp_path, capsys, names, shown):
    assert chosen(tmp_path, names)[1] == names
    assert shown in capsys.readouterr().out.partition("WARNING")[2]


@pytest.mark.parametrize("names", [["not spam", "not_spam"], ["0", "1", "about 1"]])
def test_a_likely_slip_stops_the_run_until_the_problem_is_named(tmp_path, names):
    path = labelled(tmp_path / "a.jsonl", names)
    with pytest.raises(InputError, match=rf"a.jsonl.*{names[-1]}.*PROBLEM='single_label'"):
        problems.choose(*corpus.splits(path, path, TASK), "label")


def test_the_markers_can_be_named(tmp_path):
    assert chosen(tmp_path, ["nan", "eng", "-1.0"], (), ["-1"])[1] == ["nan", "eng", None]


def test_an_unseen_validation_label_is_named(tmp_path):
    train = labelled(tmp_path / "train.jsonl", ["refund", "late"])
    valid = labelled(tmp_path / "valid.jsonl", ["Late", "refnud"])
    with pytest.raises(InputError, match=r"valid.jsonl, row 1.*'refnud'.*Did you mean refund"):
        classes_of(*corpus.splits(train, valid, TASK))
