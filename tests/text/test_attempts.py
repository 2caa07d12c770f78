import json

import pandas as pd
import pytest

from common import submissions
from common.text import attempts, corpus, encoding, lossless, metrics, survey, t5_pretrained, tasks
from tests.text import helpers


def test_code_is_written_for_a_harness_and_parsed_but_never_run(tmp_path, capsys):
    trap = f"open({str(tmp_path / 'ran')!r}, 'w')"
    found = [[trap, "def f(:"], ["", "x = '\\d ক'"], ["(" * 500, "a\0"]]
    attempts.write(["7", "3", "9"], found, tmp_path, submissions.Submission(), is_code=True)
    assert json.loads((tmp_path / "generations.json").read_text()) == found
    assert "33.3% of the 6 attempts parse" in capsys.readouterr().out
    assert metrics.code([["a"]] * 2, found[0])["parses"] == 0.5 and not (tmp_path / "ran").exists()

    attempts.write(["7"], [["one"]], tmp_path, submissions.Submission())
    assert [path.name for path in tmp_path.glob("*.*")] == ["test_predictions.csv"]


@pytest.mark.parametrize(
    ("task", "row", "text"),
    [
        (tasks.squad(labelled=False), {"question": "Q", "context": ""}, "question: Q context: "),
        (tasks.apps(1, labelled=False), {"question": "Q", "solutions": ""}, "problem: Q"),
        (tasks.pairs("a", None, "go: "), {"a": ""}, "go: "),
    ],
)
def test_every_test_row_is_kept_with_its_own_id(tmp_path, capsys, task, row, text):
    path = helpers.write_lines(tmp_path / "test.jsonl", [row | {"pair_id": "007"}])
    assert list(corpus.read(path, task.with_ids("Pair ID"), "TEST_DATA")) == [
        tasks.Example("007", text, place=(0, 1))
    ]
    assert corpus.read(path, task, "TEST_DATA").ids() == ["0"]
    assert "For ids, set ID_COLUMN='pair_id'" in capsys.readouterr().out


@pytest.mark.parametrize("target", ["bengali", "english"])
def test_bengali_gets_a_better_model_and_a_limit_that_keeps_it(real_data, capsys, target):
    path, own = real_data / "en_bn/ntrex.csv", t5_pretrained.open_checkpoint("google-t5/t5-small")
    table = pd.read_csv(path)
    chosen = lossless.choose(own.tokenizer, table[target], inputs=table["english"])
    data = corpus.read(path, tasks.pairs("english", target), "TRAIN_DATA")
    found = survey.of(data, encoding.for_t5(chosen, own.config, 0, 0), training=True)
    assert ("google/mt5-small" in capsys.readouterr().out) == (target == "bengali")
    lengths = list(map(len, chosen.original(table[target].tolist()).input_ids))
    assert found.rows == len(table) and not any("TOKENS" in event for event in found.events)
    assert max(lengths) < survey.generation_limit(found) < 2 * max(lengths)
