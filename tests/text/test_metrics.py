import math

import pandas as pd
import pytest

from common.text import metrics


@pytest.mark.parametrize(
    ("answers", "said", "exact", "f1"),
    [
        (["1,000 cats"], " The 1000 Cats! ", 1, 1),
        (["cat cat dog"], "cat dog dog dog", 0, 4 / 7),
        (["a theatre"], "theatre", 1, 1),
        (["1914–1918"], "1914 1918", 0, 0),  # An en dash is not ASCII punctuation.
        ([""], "the", 1, 1),
        ([""], "cat", 0, 0),
        (["cat", "."], "", 0, 0),
    ],
)
def test_squad_2_by_hand(answers, said, exact, f1):
    found = metrics.squad([answers, [""]], [said, "an answer where there is none"])
    assert found == pytest.approx({"exact_match": exact / 2, "f1": f1 / 2})


def test_squad_1_by_hand():
    found = metrics.squad([["red fox", "The big fox."], ["dog", "."]], ["a big, old fox", ""])
    assert found == {"exact_match": 0.5, "f1": pytest.approx(0.8 / 2)}


def test_bleu_by_hand_with_uneven_references():
    found = metrics.free_text([["a b c d e"], ["x", "f g h i"]], ["a b c d z", "f g h i"])
    assert found["exact_match"] == 0.5
    assert found["bleu"] == pytest.approx(math.prod([8 / 9, 6 / 7, 4 / 5, 2 / 3]) ** 0.25)


def test_classes_by_hand():
    table = pd.DataFrame({"reference": list("aaabbc"), "prediction": list("abbbba")})
    found = metrics.classes(table["reference"], table["prediction"])
    assert found == pytest.approx({"accuracy": 0.5, "macro_f1": (2 / 5 + 4 / 6 + 0) / 3})
    assert metrics.most_confused(table).to_numpy().tolist() == [
        ["a", "b", 2, 2 / 3],
        ["c", "a", 1, 1],
    ]
    assert metrics.most_confused(table.assign(prediction=table["reference"])).empty


def test_wrong_indentation_costs_code_some_chrf():
    texts = [["def f():\n    return 1"]], ["def f():\n   return 1"]
    assert metrics.code(*texts)["chrf"] < metrics.free_text(*texts)["chrf"] == 1
