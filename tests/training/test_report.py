import json

import huggingface_hub
import pytest

from tests import resumable

# The errors of steps 0, 2, 4, … are 9, 5, 4, 4, 4, 3, 6.
BASELINES = {"guessing": {"error": 8.0}, "the mean": {"error": 3.5}}


@pytest.mark.parametrize(
    ("steps", "best", "last", "outcome", "is_improving"),
    [(12, 3, 6, "beats", False), (10, 3, 3, "beats", True), (8, 4, 4, "loses to", False)],
)
def test_a_run_ends_beside_its_last_step_and_the_best_baseline(
    tmp_path, capsys, steps, best, last, outcome, is_improving
):
    resumable.run(tmp_path, steps, options={"baselines": lambda: BASELINES})
    expected = {"error": best, "last_error": last, "last_step": steps, "baseline_error": 3.5}
    assert json.loads((tmp_path / "metrics.json").read_text()).items() >= expected.items()
    printed = capsys.readouterr().out
    assert f"The model {outcome} the baseline (the mean): its error is {best}.0000" in printed
    assert ("still improving" in printed) == is_improving


def test_the_card_is_the_hubs_and_holds_nothing_private(tmp_path):
    secret = "https://me:hunter2@example.com/private.csv"
    options = {"card": {"pipeline_tag": "text-classification"}, "notes": ["A note."]}
    options["chosen"] = {"MAX_INPUT_TOKENS": 48}
    resumable.run(tmp_path, 4, options=options, TRAIN_DATA=[secret], PREFIX="my words")

    card = huggingface_hub.ModelCard.load(path := tmp_path / "model/README.md")
    assert (card.data.pipeline_tag, card.data.base_model) == ("text-classification", None)
    assert "| error | 9.0000 | 4.0000 | 4.0000 |" in card.text and "A note." in card.text
    assert not any(each in card.content for each in ("private", "my words", str(tmp_path)))
    stored = (tmp_path / "parameters.json").read_text()
    assert "hunter2" not in stored
    assert json.loads(stored).items() >= {"STEPS": 4, "MAX_INPUT_TOKENS": 48}.items()

    assert not list(tmp_path.glob("model/*.bak"))
    path.write_text(edited := path.read_text().replace("A note.", "Mine."))
    resumable.run(tmp_path, 12, options=options, TRAIN_DATA=[secret], PREFIX="my words")
    assert [each.read_text() for each in tmp_path.glob("model/*.bak")] == [edited]
