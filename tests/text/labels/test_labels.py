import pytest

from common.errors import InputError
from common.text import corpus, problems, roberta_pretrained, tasks
from common.text.targets import Targets
from tests.text import helpers

TASK = tasks.classification("text", "label")


def labelled(path, names):
    rows = [{"text": f"{path.name} {number}", "label": name} for number, name in enumerate(names)]
    return helpers.write_lines(path, rows)


def classes_of(train, valid, known=(), no_label=(), keep=()):
    head = Targets.of(known) if known else None
    return list(problems.choose(train, valid, "label", "single_label", head, no_label, keep).names)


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
        (["a", "b", "c"], ("c", "b", "a"), ["c", "b", "a"]),
        (["a", "b"], ("C", "B", "A"), ["a", "b"]),
        (["no", "yes"], ("YES", "MAYBE", "NO"), ["no", "yes"]),
        (["a", "b"], Targets("single_label", ("c", "b", "a"), is_from_run=True), ["c", "b", "a"]),
        ([0, 1], Targets("single_label", ("0", "1", "2"), is_from_run=True), ["0", "1"]),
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
    "names",
    [
        ["a", "A"],
        ["CO", "Co", "Fe"],
        ["01", "1"],
        ["not spam", "not_spam"],
        ["cafe", "café"],
        ["1", "True"],
        ["0", "1", "about 1"],
        ["spam", "ham", "NA"],
    ],
)
def test_what_is_unclear_stops_the_run_and_stays_apart_once_the_problem_is_named(tmp_path, names):
    path = labelled(tmp_path / "a.jsonl", names)
    with pytest.raises(InputError, match=r"a.jsonl.*PROBLEM='single_label'"):
        problems.choose(*corpus.splits(path, path, TASK), "label")
    assert chosen(tmp_path, names)[1] == names


def test_labels_can_be_kept_apart_kept_from_being_markers_or_kept_in_a_head(tmp_path):
    names = ["Polish", "polish", "polish", "nan", "wax"]
    assert chosen(tmp_path, names)[1] == [*["polish"] * 3, None, "wax"]
    assert chosen(tmp_path, names, (), (), ["Polish", "polish", "nan"])[1] == names
    assert chosen(tmp_path, [0, 1], ("0", "1", "2"), (), ["2"])[0] == ["0", "1", "2"]


def test_minus_one_below_numbered_classes_asks_even_if_the_problem_is_named(tmp_path):
    with pytest.raises(InputError, match=r"row 3, has '-1'.*NO_LABEL=\['-1'\].*KEEP_LABELS"):
        chosen(tmp_path, [0, 1, 2, -1])
    assert chosen(tmp_path, [0, 1, 2, -1], (), (), ["-1"])[0] == ["-1", "0", "1", "2"]
    assert chosen(tmp_path, [0, 1, -1])[0] == ["-1", "0", "1"]


def test_numbers_for_a_models_named_labels_list_those_labels(real_data):
    folder = real_data / "reported/nli_number_labels"
    task = tasks.classification("premise", "label", "hypothesis")
    head = roberta_pretrained.targets_of(str(folder / "model"))
    with pytest.raises(InputError, match="'CONTRADICTION', 'NEUTRAL', 'ENTAILMENT'") as stopped:
        problems.choose(*corpus.splits([], folder / "valid.csv", task), "label", known=head)
    assert "TRAIN_DATA" not in str(stopped.value)


def test_the_markers_can_be_named(tmp_path):
    assert chosen(tmp_path, ["nan", "eng", "-1.0"], (), ["-1"])[1] == ["nan", "eng", None]


def test_an_unseen_validation_label_is_named(tmp_path):
    train = labelled(tmp_path / "train.jsonl", ["refund", "late"])
    valid = labelled(tmp_path / "valid.jsonl", ["Late", "refnud"])
    with pytest.raises(InputError, match=r"valid.jsonl, row 1.*'refnud'.*Did you mean refund"):
        classes_of(*corpus.splits(train, valid, TASK))
