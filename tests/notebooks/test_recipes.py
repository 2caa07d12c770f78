"""The manual's recipes, added to their cells as it says, in a live kernel."""

import json
import re
import sys
from unittest import mock

import huggingface_hub
import numpy as np
import pandas as pd
import pytest
import safetensors.numpy
from sklearn.metrics import matthews_corrcoef

from common import paths
from tests import live, resumable, support

TINY = {"MODEL": "tiny", "STEPS": 4, "EVALUATE_EVERY": 2, "NUM_BUCKETS": 1, "OUTPUT_DIR": "run"}
TINY |= {"LEARNING_RATE": 3e-3, "DROPOUT": 0}
PAGE = (support.ROOT / "docs/recipes.md").read_text()
LOSS, SCORE, BY_LAYER, LION, POOLING, TEXT_FILTER, CLIP_FILTER = re.findall(
    r"the\s+cell with `([^`]+)`:\n\n```python\n(.*?)```", PAGE, re.S
)
RESULTS = "plots.curves"


def add(kernel, recipe):
    """Put back the cells as they are in the notebook, add a recipe to one, and run from there."""
    kernel.type()
    marker, code = recipe
    marker = marker + "(" if marker == "model.compile" else marker
    kernel.cells[kernel.cells.index(kernel.cell(marker))] += "\n" + code
    return kernel.run(marker, RESULTS).text


def last_checkpoint(folder):
    return safetensors.numpy.load_file(max(folder.glob("checkpoints/*")))


def test_each_edit_of_the_classifier_is_a_new_run_that_does_what_the_manual_says(tmp_path):
    folder = tmp_path / "run"
    with live.Kernel(tmp_path) as kernel:
        kernel.open("05", **TINY | {"STEPS": 1, "WEIGHT_DECAY": 0})
        kernel.run(end=RESULTS)

        # Biases start at 0, and both runs take one step on the same gradient.
        before = last_checkpoint(folder)
        assert "the rate of some weights differs" in add(kernel, BY_LAYER)
        for layer, factor in {
            "blocks[0].contract": 0.8,
            "blocks[1].contract": 1,
            "head": 1,
        }.items():
            name = "model/" + kernel.value(f"model.{layer}.bias.path")
            np.testing.assert_allclose(last_checkpoint(folder)[name], factor * before[name], 1e-4)
            assert before[name].any()

        assert "the loss differs" in add(kernel, LOSS)
        assert kernel.value("'refund' in targets.names")
        kernel.execute("made = batches.for_training(train, encode, shapes, 32, **options)")
        labels = np.array(
            kernel.value("[targets.names[n] for n in next(made.as_numpy_iterator())[1].ravel()]")
        )
        plain, weighted = (
            pd.read_csv(each / "history.csv")["loss"][1] for each in (folder / "previous/1", folder)
        )
        # A new head gives every class about the same chance, and so every row the same loss.
        assert weighted == pytest.approx(plain * np.where(labels == "refund", 3, 1).mean(), 0.02)

        printed = add(kernel, LION)
        assert "This is a new run" in printed and "Stage 2" not in printed
        assert not any("velocity" in name for name in last_checkpoint(folder))
        assert (folder / "previous/3/model/model.safetensors").exists()

        texts = pd.read_csv(paths.samples("text", "tickets_train.csv")).dropna()["text"]
        kept = (texts.str.split().str.len() >= 8).sum()
        assert f"TRAIN_DATA was {len(texts):,} rows" in add(kernel, TEXT_FILTER)
        assert 0 < kernel.value("train_survey.rows") == kept < len(texts)

        kernel.type()
        kernel.cells = [re.sub(r".*load_export=.*\n", "", cell) for cell in kernel.cells]
        kernel.cells[kernel.cells.index(kernel.cell("model.compile("))] += "\n" + POOLING[1]
        assert "the pooling differs" in kernel.run("model.compile(", RESULTS).text

        kernel.edit(**TINY | {"MONITOR": "mcc", "FOLDS": 2, "STEPS": 240, "EVALUATE_EVERY": 40})
        kernel.run("corpus.splits", "model.compile(")
        add(kernel, SCORE)
    scores, table = (
        json.loads((folder / "metrics.json").read_text()),
        pd.read_csv(folder / "predictions.csv"),
    )
    assert scores["mcc"] == pytest.approx(
        matthews_corrcoef(table["reference"], table["prediction"])
    )
    for fold, history in pd.read_csv(folder / "history.csv").query("step > 0").groupby("fold"):
        assert scores[f"fold_{fold}_mcc"] == pytest.approx(history["mcc"].max())
        assert history["mcc"].max() > history["mcc"].min()


def test_in_speech_a_filter_a_language_and_the_augmentation_each_make_a_new_run(
    tmp_path, speech_records
):
    with live.Kernel(tmp_path) as kernel:
        values = TINY | {"STEPS": 2, "TRAIN_DATA": [str(speech_records)], "MAX_SECONDS": 1.5}
        kernel.open("02", **values)
        kernel.run(end=RESULTS)
        whole = kernel.value("len(usable)")
        assert f"TRAIN_DATA was {whole} clips" in add(kernel, CLIP_FILTER)
        assert 0 < kernel.value("len(usable)") < whole

        # The same records and vocabulary, in a text whose label ids depend on the language.
        turkish = "train = train.assign(text='Iı ii')\nvalid = valid.assign(text='Iı ii')"
        kernel.edit(LANGUAGE="en")
        add(kernel, (CLIP_FILTER[0], turkish))
        kernel.edit(LANGUAGE="tr")
        printed = kernel.run("languages.choose", RESULTS).text
        assert "the checksum of the label ids was" in printed and "VOCABULARY was" not in printed

        kernel.execute("augment = Augmentation(noise=0.2)")
        assert "the augmentation differs" in kernel.run("model.fit(", RESULTS).text
        assert "This run ended at step 2" in kernel.run("model.fit(", RESULTS).text
    assert len(list((tmp_path / "run/previous").iterdir())) == 4


def test_runs_are_tabled_and_a_model_is_uploaded_in_private(tmp_path, monkeypatch):
    table, to_hub, to_kaggle = re.findall(r"```python\n(.*?)```", PAGE, re.S)[-3:]
    for steps in (2, 4):
        resumable.run(tmp_path / f"outputs/run {steps}", steps)
    monkeypatch.chdir(tmp_path)
    *lines, last = table.splitlines()
    exec("\n".join(lines), names := {})
    shown = eval(last, names)
    assert shown[["STEPS", "error"]].T.to_dict("list") == {"run 2": [2, 5], "run 4": [4, 4]}
    assert "SEED" not in shown

    for name in ("create_repo", "upload_folder"):
        method = getattr(huggingface_hub, name)
        monkeypatch.setattr(huggingface_hub, name, mock.create_autospec(method))
    monkeypatch.setitem(sys.modules, "kagglehub", kagglehub := mock.Mock())
    exec(to_hub + to_kaggle, {})
    assert huggingface_hub.create_repo.call_args.kwargs["private"]
    folder = huggingface_hub.upload_folder.call_args.kwargs["folder_path"]
    assert folder == kagglehub.model_upload.call_args.args[1]
