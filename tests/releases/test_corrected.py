"""An earlier release's run whose files now read differently: it goes on, or is offered as MODEL."""

import json
import re
import shutil

import numpy as np
import pandas as pd
import pytest
import safetensors.numpy

from benchmarks import cells
from common import hub
from common.errors import InputError
from common.speech import pretrained
from common.speech.model import conventions
from common.speech.vocabulary import Vocabulary
from common.training import checkpoint_format, description
from tests import support
from tests.releases import pin
from tests.resumable import DEFAULTS

STORED = support.ROOT / "tests/stored/first_rules"
RUNS = json.loads((STORED / "runs.json").read_text())
SAVED = "checkpoints/step-000000002.safetensors"


def test_a_run_whose_head_fits_goes_on_from_its_weights_optimizer_and_history(
    tmp_path, monkeypatch
):
    monkeypatch.chdir(work := shutil.copytree(STORED, tmp_path / "work"))
    run, folder = RUNS["02_samples"], work / "resumed"  # The samples' bytes have changed.
    more = {"STEPS": 4, "RESUME_FROM": "02_samples"}
    printed = cells.Run("02", folder, run["parameters"] | more).finish()
    assert "Resuming after step 2" in printed and "read the same files differently" in printed
    assert "too good" not in printed and not (folder / "previous").exists()
    np.testing.assert_allclose(pin.losses(folder), run["resumed_losses"], rtol=1e-3)


@pytest.mark.parametrize(
    "name", ["05_labels", *(pytest.param(n, marks=pytest.mark.slow) for n in list(RUNS)[:3:2])]
)
def test_one_whose_head_does_not_stops_and_its_advice_works(tmp_path, monkeypatch, name):
    monkeypatch.chdir(work := shutil.copytree(STORED, tmp_path / "work"))
    notebook, parameters = name[:2], RUNS[name]["parameters"] | {"STEPS": 4}
    with pytest.raises(RuntimeError, match="head no longer fits") as stopped:
        cells.Run(notebook, work / "next", parameters | {"RESUME_FROM": name}).finish()
    assert (work / name / SAVED).read_bytes() == (STORED / name / SAVED).read_bytes()
    model = re.search(r"set MODEL='([^']+)'", str(stopped.value).splitlines()[-1])[1]
    printed = cells.Run(notebook, work / "next", parameters | {"MODEL": model}).finish()
    assert f"tensors from {model}" in printed and "although PRETRAINED is False" in printed
    assert "All weights are random" not in printed and len(pin.losses(work / "next")) == 4
    if notebook == "05":
        config = json.loads((work / "next/model/config.json").read_text())
        assert list(config["id2label"].values()) == ["0", "1"]


def hold_out_others():
    """Stand in for a later release, which holds out other rows."""
    from common.text.rows import splitting

    own = splitting._hash
    splitting._hash = lambda text: own(text[::-1])


def test_it_says_if_its_scores_now_include_rows_that_it_trained_on(tmp_path, monkeypatch):
    monkeypatch.chdir(work := shutil.copytree(pin.STORED / pin.CURRENT, tmp_path / "work"))
    values = {"MODEL": "tiny", "TRAIN_DATA": "data/train.csv", "STEPS": 2, "NUM_BUCKETS": 1}
    cells.Run("05", folder := work / "run", values | {"BATCH_SIZE": 4}).finish()
    before = pd.read_csv(folder / "predictions.csv")["id"]
    arrays = safetensors.numpy.load_file(folder / SAVED)
    state = json.loads(arrays.pop("state").tobytes()) | {"release": "0.2.9"}
    checkpoint_format.write(folder / SAVED, arrays, state)

    values |= {"BATCH_SIZE": 4, "STEPS": 4}
    printed = cells.Run("05", folder, values, before=hold_out_others).finish()
    seen = len({*pd.read_csv(folder / "predictions.csv")["id"]} - {*before})
    assert seen and f"it trained on {seen} of the rows that now validate it" in printed
    assert "Resuming after step 2" in printed and not (folder / "previous").exists()


@pytest.mark.parametrize("rules", [{}, {"rules": 1}])
def test_a_speech_run_of_the_first_release_keeps_its_blank_and_its_ending(
    tmp_path, monkeypatch, rules
):
    tokens = Vocabulary(("<s>", "<pad>", "</s>", "<unk>", "|", "A"), blank_id=1)
    (source := tmp_path / "fairseq").mkdir()
    model = pretrained.build_model(pretrained.open_checkpoint("tiny"), tokens)
    pretrained.export(model, tokens, True, source)
    config = json.loads((source / "config.json").read_text())
    del config["speech"]
    (source / "config.json").write_text(json.dumps(config))
    detected = conventions.from_paths([[0, 5, 0, 4, 0]], tokens)
    monkeypatch.setattr(conventions, "detect", lambda *_: detected)

    # The stored run, as if it had begun from that model.
    arrays = safetensors.numpy.load_file(STORED / "02_samples" / SAVED)
    state = json.loads(arrays.pop("state").tobytes()) | rules | {"settings": {}}
    state["identity"]["VOCABULARY"]["compared"] = "".join(tokens.tokens)
    state["identity"]["MODEL"]["compared"] = hub.fingerprint(str(source)).checksum
    (folder := tmp_path / "run").mkdir()
    with monkeypatch.context() as patch:
        patch.setattr(checkpoint_format, "FORMAT_VERSION", 1)
        checkpoint_format.write(folder / SAVED, arrays, state)

    def choose(**values):
        settings = DEFAULTS | {"MODEL": str(source), "OUTPUT_DIR": str(folder)} | values
        opened = pretrained.open_checkpoint(str(source))
        return pretrained.choose_vocabulary(opened, ["a a"], settings=settings)

    kept, fresh = choose(), choose(RESTART=True)
    assert (kept.blank_id, kept.labels("a"), kept.is_inherited) == (1, [5], True)
    assert (fresh.blank_id, fresh.labels("a"), fresh.is_inherited) == (0, [5, 4], False)
    stored = checkpoint_format.describe(folder / SAVED).identity
    assert {name: stored[name]["compared"] for name in kept.conventions} == kept.conventions
    assert fresh.conventions != kept.conventions
    with pytest.raises(InputError, match="RESTART=True"):
        description.check_fit_for_new_run({"TRAIN_DATA": kept}, ["SEED differs"])


def test_a_token_that_a_release_stored_is_never_read_back(tmp_path, monkeypatch):
    arrays = safetensors.numpy.load_file(STORED / "05_labels" / SAVED)
    state = json.loads(arrays.pop("state").tobytes())
    state["settings"] |= {"INSTALL_FROM": "https://s3cret@example.com", "A": "https://s3cret@b.c"}
    with monkeypatch.context() as patch:
        patch.setattr(checkpoint_format, "FORMAT_VERSION", 1)
        checkpoint_format.write(path := tmp_path / "old", arrays, state)
    assert "s3cret" not in repr(checkpoint_format.describe(path))
