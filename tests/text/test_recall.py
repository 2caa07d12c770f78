import json

import pytest

from common.errors import InputError
from common.text import corpus, recall, tasks


def model(folder, **stored):
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps({recall.KEY: recall.to_store(stored)}))
    return str(folder)


def test_a_models_own_settings_fill_in_only_those_that_are_none(tmp_path):
    fallbacks = {"TEXT_COLUMN": "text", "PAIR_COLUMN": "", "MAX_INPUT_TOKENS": 256}
    unset = dict.fromkeys(fallbacks)
    own = model(tmp_path / "a", TEXT_COLUMN="q", PAIR_COLUMN="r", MAX_INPUT_TOKENS=512)
    found = recall.inputs([own], fallbacks=fallbacks, **unset)
    assert found == {"TEXT_COLUMN": ("q", "text"), "PAIR_COLUMN": "r", "MAX_INPUT_TOKENS": 512}
    assert recall.inputs([own], fallbacks=fallbacks, **fallbacks) == fallbacks
    assert recall.inputs(["tiny"], fallbacks=fallbacks, **unset) == fallbacks

    (tmp_path / "test.csv").write_text("text,r\nfirst,second\n")
    task = tasks.classification(found["TEXT_COLUMN"], None, found["PAIR_COLUMN"])
    (row,) = corpus.read(tmp_path / "test.csv", task, "TEST_DATA").head()
    assert (row.id, row.text, row.pair) == ("0", "first", "second")


def test_the_user_comes_before_a_resumed_run_and_that_before_the_model(tmp_path, capsys):
    own = model(tmp_path / "a", PREFIX="ask: ", TASK="pairs", MAX_INPUT_TOKENS=64)
    resumed = {"PREFIX": "say: ", "TASK": "apps", "MAX_INPUT_TOKENS": None}
    given = {"PREFIX": "", "TASK": None, "MAX_INPUT_TOKENS": None}
    found = recall.inputs([own], is_training=True, resumed=resumed, **given)
    assert found == {"PREFIX": "", "TASK": "apps", "MAX_INPUT_TOKENS": 64}
    assert "WARNING: MODEL was trained with PREFIX='ask: ', and not ''." in capsys.readouterr().out


def test_inputs_that_a_model_never_saw_are_refused(tmp_path):
    alone, paired = (model(tmp_path / n, PAIR_COLUMN=own) for n, own in (("a", ""), ("b", "r")))
    with pytest.raises(InputError, match="single texts, and not pairs"):
        recall.inputs([alone], PAIR_COLUMN="r")
    with pytest.raises(InputError, match=r"PAIR_COLUMN as \['', 'r'\]"):
        recall.inputs([alone, paired], PAIR_COLUMN=None)
    with pytest.raises(InputError, match="version"):
        recall.inputs([model(tmp_path / "later", format_version=2)], PAIR_COLUMN="")
