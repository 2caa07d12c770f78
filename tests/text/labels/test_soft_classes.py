"""Label columns that add up to 1."""

import hypothesis
import numpy as np
import pytest
import sklearn.metrics
from hypothesis import strategies as st

from common.errors import InputError
from common.text import baselines, corpus, problems, tasks
from common.text.targets import Targets
from tests.text import helpers
from tests.text.test_problems import chosen

SHARES = [[0.25, 0.75], [1, 0], [0.5, 0.5]]


@pytest.mark.parametrize("problem", ["auto", "single_label"])
@pytest.mark.parametrize(
    "columns",
    [
        {"b": [0.25, 1, 0.5], "a": [0.75, 0, 0.5]},
        {"b": ["0,25", "1", "0,5"], "a": ["0,75", "0", "0,5"]},
        {"b": ["25%", "100%", "50%"], "a": ["75%", "0%", "50%"]},
        {"b": [0.25, 1, 0.5, "nan"], "a": [0.75, 0, 0.5, ""]},
    ],
)
def test_shares_are_classes_however_they_are_written(tmp_path, columns, problem):
    targets, truth = chosen(tmp_path, columns, problem)
    assert (targets.problem, targets.names, targets.monitor) == (
        "single_label",
        ("b", "a"),
        "log_loss",
    )
    assert truth == SHARES


@hypothesis.settings(max_examples=25)
@hypothesis.given(st.integers(2, 8), st.integers(2, 7), st.integers(0, 99))
def test_rounded_shares_are_made_to_add_up(tmp_path_factory, classes, digits, seed):
    shares = np.random.default_rng(seed).dirichlet(np.ones(classes), 12)
    columns = {f"c{n}": [f"{x:.{digits}f}" for x in column] for n, column in enumerate(shares.T)}
    targets, truth = chosen(tmp_path_factory.mktemp("rows"), columns)
    assert targets.is_soft
    np.testing.assert_allclose(np.sum(truth, axis=1), 1)
    np.testing.assert_allclose(truth, shares, atol=classes * 10.0**-digits)


def test_a_head_keeps_its_order_and_other_problems_stay_possible(tmp_path):
    columns = {"b": [0.25, 1, 0.5], "a": [0.75, 0, 0.5]}
    for trains in (True, False):
        _, truth = chosen(tmp_path, columns, known=Targets.of(["a", "b"]), trains=trains)
        assert truth == [row[::-1] for row in SHARES]
    for problem in ("regression", "multi_label"):
        assert chosen(tmp_path, columns, problem)[0].problem == problem
    assert chosen(tmp_path, columns, known=Targets("regression", ("b", "a")))[0].values == 2
    for other in ({"a": [0.2, 0.9], "b": [0.3, 0.4]}, {"a": [1.5, -0.5], "b": [-0.5, 1.5]}):
        assert chosen(tmp_path, other)[0].problem == "regression"


@pytest.mark.parametrize("problem", ["auto", "single_label"])
def test_one_row_that_does_not_add_up_is_named(tmp_path, problem):
    columns = {"a": [0.25] * 20 + [0.75], "b": [0.75] * 21}
    with pytest.raises(InputError, match=r"row 20, has 0\.75, 0\.75.*do not add up.*multi_label"):
        chosen(tmp_path, columns, problem)


def test_the_log_loss_is_that_of_the_votes(tmp_path):
    targets, _ = chosen(tmp_path, {"a": [0.25, 1], "b": [0.75, 0]})
    labels, said = ["0.25\x1f0.75", "1\x1f0"], np.array([[0.6, 0.4], [0.9, 0.1]])
    scores, table = targets.score(labels, said), targets.table(["x", "y"], said, labels)
    votes = sklearn.metrics.log_loss([0, 1, 1, 1, 0, 0, 0, 0], said.repeat(4, axis=0))
    assert scores["log_loss"] == scores["validation_loss"] == pytest.approx(votes)
    assert scores["accuracy"] == 0.5
    assert table.iloc[0].tolist() == ["x", "b", "a", 0.6, 0.25, 0.75, 0.6, 0.4]


def test_the_baselines_learn_the_shares(tmp_path):
    rows = [{"text": text, "a": a, "b": 1 - a} for text, a in [("up", 0.75), ("down", 0.125)] * 200]
    path = helpers.write_lines(tmp_path / "rows.jsonl", rows)
    train, valid = corpus.splits(path, path, tasks.classification("text", ["a", "b"]))
    mean, linear = baselines.for_classifier(
        train, valid, problems.choose(train, valid, ["a", "b"])
    ).values()

    def entropy(share):
        return -share * np.log(share) - (1 - share) * np.log(1 - share)

    assert mean["log_loss"] == pytest.approx(entropy(0.4375))
    assert linear["log_loss"] == pytest.approx((entropy(0.75) + entropy(0.125)) / 2, abs=1e-3)
