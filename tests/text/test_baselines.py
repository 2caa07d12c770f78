import pytest

from common.text import baselines, corpus, metrics, problems, tasks
from tests.text import helpers

LINEAR = "TF-IDF and a linear model"


def scored(train, valid, column="label", **options):
    train, valid = corpus.splits(train, valid, tasks.classification("text", column, **options))
    return baselines.for_classifier(train, valid, problems.choose(train, valid, column, **options))


def test_tf_idf_gets_its_usual_accuracy_on_banking77(real_data):
    found = scored(real_data / "banking77/train.csv", real_data / "banking77/validation.csv")
    assert found[LINEAR]["accuracy"] > 0.78 > 0.03 > found["the commonest class"]["accuracy"]


@pytest.mark.parametrize(
    ("labels", "problem", "score", "plain", "linear"),
    [
        (["a", "b"], "single_label", "accuracy", 0.5, 1),
        ([["a"], ["a", "b"]], "multi_label", "accuracy", 0.5, 1),
        ([1.5, 5.5], "regression", "rmse", 2, 0),
    ],
)
def test_a_word_of_any_script_gives_the_label_away(tmp_path, labels, problem, score, plain, linear):
    words = "কাল", "কুল"  # They differ in a vowel sign, which Python's \w does not match.
    rows = [{"text": words[n % 2] + "!" * n, "label": labels[n % 2]} for n in range(104)]
    train = helpers.write_lines(tmp_path / "a.jsonl", rows[4:])
    found = scored(train, helpers.write_lines(tmp_path / "b.jsonl", rows[:4]), problem=problem)
    assert found.pop(LINEAR)[score] == pytest.approx(linear, abs=0.05)
    assert [scores[score] for scores in found.values()] == [pytest.approx(plain)]


def test_generation_is_set_beside_copying_and_the_commonest_target(tmp_path):
    rows = [("a", "yes"), ("b", "yes"), ("c", "no"), ("d", "d"), ("e", "yes"), ("f", "yes")]
    files = [
        helpers.write_lines(tmp_path / name, [{"input": a, "target": b} for a, b in part])
        for name, part in (("a.jsonl", rows[:3]), ("b.jsonl", rows[3:]))
    ]
    train, valid = corpus.splits(*files, tasks.pairs("input", "target", "say: "))
    found = baselines.for_generation(train, valid, metrics.free_text, "say: ")
    exact = {name: scores["exact_match"] for name, scores in found.items()}
    assert exact == {"copying the input": 1 / 3, "the commonest target": 2 / 3}
