import numpy as np
import pandas as pd
import pytest

from common.errors import InputError
from common.text import batches, corpus, encoding, problems, roberta_pretrained, survey, tasks
from common.text.targets import Targets
from tests.text import helpers

MANY = [n / 4 for n in range(12)]


def chosen(folder, columns, problem="auto", known=None, no_label=(), *, trains=True, **more):
    """Return the targets, and the truth of the rows that are used."""
    columns = columns if isinstance(columns, dict) else {"y": columns}
    rows = [
        {"text": f"row {n}", **row}
        for n, row in enumerate(pd.DataFrame(columns, dtype=object).to_dict("records"))
    ]
    path = helpers.write_lines(folder / "rows.jsonl", rows)
    task = tasks.classification("text", list(columns), problem=problem)
    train, valid = corpus.splits(path if trains else [], path, task)
    for _ in range(2):  # As when its cell is run again.
        found = problems.choose(train, valid, list(columns), problem, known, no_label, **more)
    return found, found.truth([row.targets[0] for row in valid]).tolist()


@pytest.mark.parametrize(
    ("columns", "given", "problem", "names", "truth"),
    [
        ([3, 1.0, "1", 20], "auto", "single_label", ["1", "3", "20"], [1, 0, 0, 2]),
        (["a, b", "c, d", "e"], "auto", "single_label", ["a, b", "c, d", "e"], [0, 1, 2]),
        (["very good", "good"], "auto", "single_label", ["good", "very good"], [1, 0]),
        (["1.5", "x", "z"], "auto", "single_label", ["1.5", "x", "z"], [0, 1, 2]),
        ([*MANY, "NA", None], "auto", "regression", ["y"], [[n] for n in MANY]),
        (["3,3", "-2,75", "3"], "auto", "regression", ["y"], [[3.3], [-2.75], [3]]),
        (["２．５", "২.৭৫"], "auto", "regression", ["y"], [[2.5], [2.75]]),
        ([1, 2, 2], "regression", "regression", ["y"], [[1], [2], [2]]),
        ([0.5, 1.5] * 2, "single_label", "single_label", ["0.5", "1.5"], [0, 1] * 2),
        ({"a": [1, 4], "b": [2, 2]}, "auto", "regression", ["a", "b"], [[1, 2], [4, 2]]),
        (
            {"b": [True, "0", 1, "nan"], "a": [1.0, "FALSE", "", 1]},
            *("auto", "multi_label", ["b", "a"], [[1, 1], [0, 0]]),
        ),
        ({"a": [0.2], "b": [1]}, "multi_label", "multi_label", ["a", "b"], [[0.2, 1]]),
        ({"b": [0, 1], "a": [1, 0]}, "single_label", "single_label", ["b", "a"], [1, 0]),
        ([0, 1, ""], "multi_label", "multi_label", ["y"], [[0], [1]]),
        ([["b", "a"], [], ["b"]], "auto", "multi_label", ["a", "b"], [[1, 1], [0, 0], [0, 1]]),
        (["['x y', 'z']", "['z']"], "auto", "multi_label", ["x y", "z"], [[1, 1], [0, 1]]),
        (
            ["joy; Fear", "", "fear", "N/A", "fear;joy"],
            *("multi_label", "multi_label", ["fear", "joy"], [[1, 1], [0, 0], [1, 0], [1, 1]]),
        ),
        (["0,1", "0", "1"], "multi_label", "multi_label", ["0", "1"], [[1, 1], [1, 0], [0, 1]]),
        (["yes", "no", "maybe"], "auto", "single_label", ["maybe", "no", "yes"], [2, 1, 0]),
        (["4G", "5G", "WiFi"], "auto", "single_label", ["4G", "5G", "WiFi"], [0, 1, 2]),
        (["(A)", "(B)"], "auto", "single_label", ["(A)", "(B)"], [0, 1]),
        (["$1,200.50", "-$3", "$7.25"], "auto", "regression", ["y"], [[1200.5], [-3], [7.25]]),
        (["1 200,5 €", "3 €"], "auto", "regression", ["y"], [[1200.5], [3]]),
        ([f"{n}%" for n in range(30)], "auto", "regression", ["y"], [[n] for n in range(30)]),
        ({"a": ["x", "X"], "b": ["", "x"]}, "auto", "multi_label", ["a", "b"], [[1, 0], [1, 1]]),
        ({"a": ["✓", "✓"], "b": ["✗", "✓"]}, "auto", "multi_label", ["a", "b"], [[1, 0], [1, 1]]),
        (["3 10", "3"], "multi_label", "multi_label", ["3", "10"], [[1, 1], [1, 0]]),
    ],
)
def test_what_the_columns_pose(tmp_path, capsys, columns, given, problem, names, truth):
    found, rows = chosen(tmp_path, columns, given)
    assert (found.problem, list(found.names), rows) == (problem, names, truth)
    assert f"PROBLEM is {problem}, because" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("columns", "given", "message"),
    [
        ([0, 0.5, 1] * 2, "auto", "only the values 0, 0.5, 1.*'regression' if.*'single_label' if"),
        (["a;b", "a", "b"], "auto", "'a;b'.*may be lists.*'multi_label'"),
        (["3,10", "3", "10"], "auto", "may be lists.*'multi_label'.*'regression'"),
        (["a|b", "b|c", "a|c", "a|b|c"], "auto", "may be lists"),
        ({"a": [0, 1], "b": [1, 0]}, "auto", "exactly one.*'single_label'.*'multi_label'"),
        ({"a": [0, -1], "b": [1, 1]}, "auto", "row 1, has '-1' in 'a'.*NO_LABEL"),
        ({"a": [0, 1], "b": [1, "x"]}, "auto", "row 1, has 'x' in 'b'"),
        ([*MANY, "2 stars"], "auto", "row 12, has '2 stars' in 'y', among numbers"),
        (["1,200", "850"], "regression", "thousands or decimals"),
        ([1, "inf"], "regression", "row 1, has 'inf' in 'y', which is not a usable number"),
        ([1, "1e30"], "regression", "not a usable number"),
        ({"a": [1.5], "b": [""]}, "auto", "no labelled row"),
        (["nan"], "regression", "no labelled row"),
        ({"a": [0, 2], "b": [1, 1]}, "multi_label", "not a number from 0 to 1"),
        ({"a": [1], "b": [1]}, "single_label", "row 0, has 1, 1 in its 2 columns"),
        ([0, 1, 2, -1], "auto", r"row 3, has '-1'.*NO_LABEL=\['-1'\].*KEEP_LABELS=\['-1'\]"),
        ([""], "auto", "no labelled row"),
        ({"a": [1, 1, 0, 2], "b": [0, 1, 1, 2]}, "auto", "row 3, has '2' in 'a', among 0s and 1s"),
        (["good", "bad", -1], "auto", "row 2, has '-1'"),
        (["$5.50", "€6.50", "$7.25"], "auto", "row 1, has '€6.50'"),
        ([f"~{n}" for n in range(250)] * 3, "auto", "250 different labels"),
        (["a;b", "a,b", "a", "b"], "multi_label", "also has 'a,b'"),
        (["deep sea", "deep sky", "blue sky", "blue sea"], "multi_label", "KEEP_LABELS"),
        ({"a": [1, 0, ""] * 6, "b": [1, 1, 0] * 6}, "auto", r"6 rows with empty cells.*\[''\]"),
        ([[0, 1, 0], [1, 0, 0]], "auto", "does not name labels"),
        ([[0, 1], [1, 0], [1, 1]], "auto", "does not name labels"),
    ],
)
def test_unclear_or_unusable_targets_stop_the_run(tmp_path, columns, given, message):
    with pytest.raises(InputError, match=f"rows.jsonl.*{message}"):
        chosen(tmp_path, columns, given)


LISTS = [["a"], ["b"], ["c"], ["a", "b"], ["b", "c"], ["a", "b", "c"]]
IN_BRACKETS = [
    *(lambda labels: str(tuple(labels)), lambda labels: str(set(labels))),
    *(lambda labels: str(np.array(labels)), lambda labels: repr(np.array(labels, object))),
    *(lambda labels: f"[{' '.join(labels)}]", lambda labels: "{" + ",".join(labels) + "}"),
]
JOINED = [mark.join for mark in (" ", "/", " & ", "、", "::", " - ", "\n")]


@pytest.mark.parametrize("write", [*IN_BRACKETS, *JOINED, lambda labels: str(labels)[1:-1]])
def test_a_list_is_read_or_asked_about_however_it_is_written(tmp_path, write):
    cells, problem = list(map(write, LISTS)), "auto"
    if write not in IN_BRACKETS:
        with pytest.raises(InputError, match=r"may be lists.*PROBLEM='multi_label'"):
            chosen(tmp_path, cells)
        problem = "multi_label"
    targets, truth = chosen(tmp_path, cells, problem)
    assert targets.names == ("a", "b", "c")
    assert truth == [[name in labels for name in "abc"] for labels in LISTS]


@pytest.mark.parametrize(
    ("columns", "given", "truth"),
    [
        (["1.200", "950"], {"decimal_mark": ",", "problem": "regression"}, [[1200], [950]]),
        (["1.200", "950"], {"decimal_mark": ".", "problem": "regression"}, [[1.2], [950]]),
        ({"a": [1, 0, ""], "b": [1, 1, 0]}, {"keep_labels": [""]}, [[1, 1], [0, 1], [0, 0]]),
        ({"a": [1, 0, ""], "b": [1, 1, 0]}, {"no_label": [""]}, [[1, 1], [0, 1]]),
        (["a b", "b c"], {"problem": "multi_label", "keep_labels": ["a b"]}, [[1, 0], [0, 1]]),
        (
            ["a b", "b c"],
            {"problem": "multi_label", "keep_labels": ["a", "b"]},
            [[1, 1, 0], [0, 1, 1]],
        ),
    ],
)
def test_each_answer_settles_its_question(tmp_path, columns, given, truth):
    assert chosen(tmp_path, columns, **given)[1] == truth


def test_a_row_with_some_of_its_targets_is_a_loss_and_one_with_none_is_not(tmp_path):
    (path := tmp_path / "a.csv").write_text("text,a,b\nw,1.5,2\nx,,\ny,2.5,\nz,nan,nan\n")
    task = tasks.classification("text", ["a", "b"])
    train, valid = corpus.splits(path, [], task, hold_out=False)
    for no_label, losses in (([], [False, True, False]), (["", "nan"], [False] * 3)):
        problems.choose(train, valid, ["a", "b"], no_label=no_label)
        assert [tasks.is_loss(row.reason) for row in list(train.items())[1:]] == losses


def reported(real_data, name, columns="label", problem="auto"):
    """Return the targets and the truth of a reported file, and the file as pandas reads it."""
    path = real_data / "reported" / name / "train.csv"
    task = tasks.classification("text", columns, problem=problem)
    train, valid = corpus.splits(path, [], task, hold_out=False)
    targets = problems.choose(train, valid, columns, problem)
    table = pd.read_csv(path, sep=None, engine="python", dtype=str)
    return targets, targets.truth([row.targets[0] for row in train]).tolist(), table


def test_reported_label_lists_as_classes(real_data):
    targets, truth, table = reported(real_data, "label_lists_as_classes")
    assert (targets.problem, targets.names) == ("multi_label", tuple("01234"))
    assert truth == [[name in cell for name in "01234"] for cell in table["label"]]


def test_reported_multilabel_blank_is_zero(real_data):
    with pytest.raises(InputError, match=r"20 rows with no tick.*PROBLEM='multi_label'"):
        reported(real_data, "multilabel_blank_is_zero", list("abc"))
    _, truth, table = reported(real_data, "multilabel_blank_is_zero", list("abc"), "multi_label")
    assert len(truth) == 160 and truth == table[list("abc")].notna().to_numpy().tolist()


def test_reported_multilabel_space_names(real_data):
    targets, truth, table = reported(real_data, "multilabel_space_names", problem="multi_label")
    assert "machine learning" in targets.names
    assert truth == pd.get_dummies(table["label"]).to_numpy().tolist()


def test_reported_regression_dot_thousands(real_data):
    targets, truth, _ = reported(real_data, "regression_dot_thousands", problem="regression")
    assert truth[:4] == [[950], [1200], [2500], [875.5]] and targets.names == ("label",)


def test_reported_whole_number_regression(real_data):
    with pytest.raises(InputError, match=r"different whole numbers.*PROBLEM='regression'"):
        reported(real_data, "whole_number_regression")


def test_a_trained_head_keeps_its_problem_and_its_order(tmp_path):
    known, columns = Targets("regression", ("b", "a")), {"a": [0, 1], "b": [1, 1]}
    for trains in (True, False):
        found, truth = chosen(tmp_path, columns, known=known, trains=trains)
        assert (found.problem, found.names, truth) == ("regression", ("b", "a"), [[1, 0], [1, 1]])
    with pytest.raises(InputError, match=r"MODEL predicts \['b', 'a'\]"):
        chosen(tmp_path, {"a": [0], "c": [1]}, known=known, trains=False)
    with pytest.raises(InputError, match="trained for regression"):
        chosen(tmp_path, columns, "multi_label", known, trains=False)
    with pytest.raises(InputError, match=r"row 1.*does not know \['c'\]"):
        chosen(tmp_path, ["a", "b;c"], known=Targets("multi_label", ("a", "b"), ";"), trains=False)


@pytest.mark.parametrize(
    ("corpus_name", "problem", "outputs"),
    [("emobank", "regression", 3), ("goemotions", "multi_label", 28)],
)
def test_real_targets_reach_the_batches_and_start_the_head(
    real_data, corpus_name, problem, outputs
):
    table = pd.read_csv(path := real_data / corpus_name / "validation.csv", na_filter=False)
    columns = list(table)[2:]
    train, valid = corpus.splits(path, [], tasks.classification("text", columns), hold_out=False)
    found = problems.choose(train, valid, columns)
    assert (found.problem, len(found.names)) == (problem, outputs)

    model, checkpoint = helpers.load_roberta("tiny", found)
    means = np.maximum(table[columns].mean(), 1e-4)
    np.testing.assert_allclose(found.activate(model.head.bias.numpy())[0], means, rtol=1e-5)

    encode = encoding.for_roberta(checkpoint.tokenizer, checkpoint.config, found, 32, paired=False)
    chosen_rows = np.arange(len(table)) % 3 > 0  # As for a fold.
    part = train.part(chosen_rows)
    shapes, rows = survey.of(train, encode, training=True).shapes(2), int(chosen_rows.sum())
    dataset = batches.for_training(part, encode, shapes, 64, rows=rows, seed=0)
    seen = [
        (tuple(inputs["tokens"][row, : inputs["num_tokens"][row]]), tuple(values[row]))
        for inputs, values, weights in dataset.take(-(-rows // 64)).as_numpy_iterator()
        for row in np.flatnonzero(weights)
    ]
    tokens = (tuple(row.tokens) for row in encode(list(part)))
    wanted = map(tuple, table[columns][chosen_rows].to_numpy("float32"))
    assert sorted(seen) == sorted(zip(tokens, wanted, strict=True))
    assert roberta_pretrained.head_of(model.config).problem == problem
