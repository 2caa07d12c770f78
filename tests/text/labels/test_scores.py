"""Each score by hand."""

import math

import numpy as np
import pytest

from common.text.targets import Targets
from common.text.tasks import JOINER


def test_classes_that_are_grades():
    # The head's order is not that of the grades. It says 1, 2, 10, 1 for 1, 2, 10, 10.
    found = np.array([[0.2, 0.7, 0.1], [0.1, 0.3, 0.6], [0.5, 0.25, 0.25], [0.15, 0.8, 0.05]])
    scores = Targets.of(["10", "1", "2"]).score(["1", "2", "10", "10"], found)
    loss = -math.log(0.7 * 0.6 * 0.5 * 0.15) / 4
    by_chance = (1 * (1 + 4) + 1 * (2 + 1) + 2 * (2 * 4 + 1)) / 4
    assert scores == pytest.approx(
        {"accuracy": 0.75, "micro_f1": 0.75, "macro_f1": (2 / 3 + 1 + 2 / 3) / 3}
        | {"log_loss": loss, "validation_loss": loss, "auc": (3 / 4 + 2 / 3 + 1) / 3}
        | {"qwk": 1 - 4 / by_chance}
    )


def test_a_score_with_no_meaning_is_left_out():
    scores = Targets.of("ab").score("aa", np.array([[0.9, 0.1], [0.4, 0.6]]))
    assert not {"auc", "qwk"} & scores.keys() and scores["accuracy"] == 0.5
    assert "pearson" not in Targets("regression", ("y",)).score("11", np.array([[1.0], [2]]))


def test_several_labels():
    found = np.array([[0.9, 0.6, 0.1], [0.2, 0.4, 0.1], [0.3, 0.1, 0.1]])
    targets = Targets("multi_label", ("a", "b", "c"), ";", outputs_of={"a": 0, "b": 1, "c": 2})
    loss = -math.log(0.9 * 0.6 * 0.2 * 0.6 * 0.7 * 0.9 * 0.9**3) / 9
    assert targets.score(["a;b", "a", ""], found) == pytest.approx(
        {"accuracy": 2 / 3, "micro_f1": 4 / 5, "macro_f1": (2 / 3 + 1) / 2}
        | {"log_loss": loss, "validation_loss": loss, "auc": (1 / 2 + 1) / 2}
    )


def test_mean_average_precision():
    probabilities = np.tile([0.4, 0.3, 0.2, 0.1], (4, 1))
    scores = Targets("single_label", tuple("abcd"), top_ks={3, 5}).score("abcd", probabilities)
    assert scores["map_at_3"] == pytest.approx((1 + 1 / 2 + 1 / 3 + 0) / 4)
    assert scores["map_at_5"] == pytest.approx((1 + 1 / 2 + 1 / 3 + 1 / 4) / 4)
    places = {name: place for place, name in enumerate("abcd")}
    several = Targets("multi_label", tuple("abcd"), ";", outputs_of=places, top_ks={3})
    scores = several.score(["a;c", "b;d", "a;b;c;d", ""], probabilities)
    assert scores["map_at_3"] == pytest.approx(((1 + 2 / 3) / 2 + (1 / 2) / 2 + 1 + 0) / 4)


def test_one_soft_label():
    scores = Targets("multi_label", ("y",)).score(["0.75", "0", "0"], np.array([[0.5], [0.5], [0]]))
    assert (scores["micro_f1"], scores["log_loss"]) == pytest.approx((2 / 3, 2 * math.log(2) / 3))


def test_values_are_scored_a_target_at_a_time():
    labels = [f"{n}{JOINER}{n}" for n in (1, 2, 3)]
    found = np.array([[-1, 2], [2, 2], [5.0, 2]])  # The first rounds to the truth, within 1 and 3.
    assert Targets("regression", ("a", "b"), grades=(1, 3)).score(labels, found) == pytest.approx(
        {"rmse": (math.sqrt(8 / 3) + math.sqrt(2 / 3)) / 2, "validation_loss": 10 / 6}
        | {"pearson": 0.5, "qwk": 0.5}
    )


@pytest.mark.parametrize("problem", ["single_label", "multi_label", "regression"])
def test_an_overflow_makes_every_score_nan(problem):
    labels = ["a", "b"] if problem == "single_label" else [f"0{JOINER}1", f"1{JOINER}0"]
    scores = Targets(problem, ("a", "b")).score(labels, np.array([[np.nan, 1], [0.5, 0.5]]))
    assert "validation_loss" in scores and all(map(math.isnan, scores.values()))
