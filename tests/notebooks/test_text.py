"""Notebooks 04 and 05, executed by papermill."""

import numpy as np
import pandas as pd
import papermill
import pytest
import tensorflow as tf
import transformers

from benchmarks import cells
from common import paths
from common.runtime import tpu_compiler
from tests import support
from tests.support import NotebookRun
from tests.text import helpers

SMALL = {"MODEL": "tiny", "NUM_BUCKETS": 1}


def test_t5_trains_the_same_on_both_backends_and_logs_it(tmp_path):
    shared = SMALL | {"TASK": "pairs", "PREFIX": "date: ", "STEPS": 30, "LEARNING_RATE": 1e-2}
    shared |= {"DECODING": "sample", "TENSORBOARD": True, "PROFILE": True, "QUESTION": "1 May 2001"}
    shared |= {"MAX_TARGET_TOKENS": 16, "EVALUATE_EVERY": 15}
    jax = NotebookRun("04", tmp_path / "jax", CPU_DEVICES=8, **shared)
    tensorflow = NotebookRun("04", tmp_path / "tf", BACKEND="tensorflow", CPU_DEVICES=2, **shared)

    history = jax.csv("history.csv").set_index("step")
    np.testing.assert_allclose(tensorflow.csv("history.csv")["loss"], history["loss"], rtol=1e-3)
    assert history["loss"][30] < history["loss"][1] / 2
    assert history["learning_rate"][[1, 3, 12]].tolist() == pytest.approx([1e-2 / 3, 1e-2, 5e-3])
    scores = {"examples", "exact_match", "bleu", "baseline_bleu", "last_bleu", "cut_outputs"}
    assert scores <= jax.json("metrics.json").keys() and "its tokenizer 13a" in jax.printed
    assert all("the export gives this model's outputs" in run.printed for run in (jax, tensorflow))
    assert "date: 1 May 2001\n\nAnswer: " in jax.printed
    assert jax.pictures == 5

    for run in (jax, tensorflow):
        assert list(run.output.glob("tensorboard/plugins/profile/*/*.xplane.pb"))
    (log,) = jax.output.glob("tensorboard/events.*")
    events = map(tf.compat.v1.Event.FromString, tf.data.TFRecordDataset(log).as_numpy_iterator())
    logged = [v.simple_value for event in events for v in event.summary.value if v.tag == "loss"]
    assert logged == pytest.approx(history["loss"][1:].tolist())


def test_apps_extends_the_tokenizer_and_exports_it(tmp_path, real_data):
    helpers.save_t5(model := tmp_path / "model")
    config = transformers.AutoConfig.from_pretrained(model, vocab_size=32128)
    transformers.T5ForConditionalGeneration(config).save_pretrained(model)
    transformers.AutoTokenizer.from_pretrained("google-t5/t5-small").save_pretrained(model)
    limits = {"MAX_INPUT_TOKENS": 64, "MAX_TARGET_TOKENS": 256, "NUM_BUCKETS": 1, "BATCH_SIZE": 2}
    data = str(real_data / "apps")
    run = NotebookRun(
        "04", tmp_path, TASK="apps", TRAIN_DATA=data, MODEL="model", STEPS=1, **limits
    )

    assert "1 of the 5 rows are held out" in run.printed
    assert "Extended it from 32,100" in run.printed
    tokenizer = transformers.AutoTokenizer.from_pretrained(run.output / "model")
    code = run.csv("predictions.csv")["reference"].item()
    assert tokenizer.decode(tokenizer(code).input_ids, skip_special_tokens=True) == code
    exported = support.load_strictly(transformers.AutoModelForSeq2SeqLM, run.output / "model")
    assert len(exported.shared.weight) >= len(tokenizer)


@pytest.mark.slow
def test_t5_small_answers_the_samples_as_transformers_does(tmp_path, optimised):
    run = NotebookRun("04", tmp_path, STEPS=0, NUM_BUCKETS=1, QUESTION="Who?", CONTEXT="A cat.")
    tokenizer = transformers.AutoTokenizer.from_pretrained("google-t5/t5-small")
    reference = transformers.AutoModelForSeq2SeqLM.from_pretrained("google-t5/t5-small")
    rows = tokenizer(["question: Who? context: A cat."]).input_ids
    answer = tokenizer.decode(helpers.generate(reference, rows, 32)[0], skip_special_tokens=True)
    assert f"Answer: {answer}\n" in run.printed

    predictions = run.csv("predictions.csv", na_filter=False)
    assert list(predictions) == ["id", "reference", "prediction"]
    assert run.json("metrics.json")["examples"] == predictions["id"].nunique() == 80
    assert run.json("metrics.json")["f1"] > 0.3


def test_the_classifier_learns_pairs_and_labels_every_test_row(tmp_path):
    rows = [(f"{n}", "ab"[n % 2] * 9, n % 2 + 9) for n in range(50)]
    pd.DataFrame(rows, columns=["first", "second", "y"]).to_parquet(tmp_path / "train.parquet")
    (tmp_path / "test.tsv").write_text("id\tfirst\tsecond\n007\t1\tbbbbbbbbb\nNA\t\t\n")
    columns = {"TEXT_COLUMN": "first", "PAIR_COLUMN": "second", "LABEL_COLUMN": "y"}
    data = {"TRAIN_DATA": "train.parquet", "TEST_DATA": "test.tsv"}
    run = NotebookRun(
        "05", tmp_path, STEPS=40, LEARNING_RATE=3e-3, CPU_DEVICES=8, **SMALL | columns | data
    )
    assert run.json("metrics.json")["accuracy"] == run.json("metrics.json")["macro_f1"] == 1
    labelled = run.csv("test_predictions.csv", dtype=str, na_filter=False)
    assert labelled["id"].tolist() == ["007", "NA"]
    assert "SymbolicTensor, without .numpy()" in run.printed and "Error" not in run.printed
    assert run.pictures == 3

    classify = transformers.pipeline("text-classification", str(run.output / "model"))
    verdict = classify({"text": "1", "text_pair": "b" * 9})
    assert verdict["label"] == labelled["prediction"][0] == "10"
    for column in ("confidence", "probability_10"):
        assert verdict["score"] == pytest.approx(float(labelled[column][0]), abs=1e-4)


def test_a_missing_column_stops_the_classifier_before_any_weights_are_opened(tmp_path):
    (model := tmp_path / "model").mkdir()
    (model / "config.json").write_text("{}")  # It might have named the column.
    data = str(paths.samples("text", "pairs_train.csv"))
    with pytest.raises(papermill.PapermillExecutionError, match=r"no column 'text'.*TEXT_COLUMN"):
        NotebookRun("05", tmp_path, TRAIN_DATA=data, MODEL=str(model))
    assert list(tmp_path.iterdir()) == [model]


def test_preflight_ends_the_notebook_well_and_trains_nothing(tmp_path, optimised):
    saving = {"ACCUMULATION_STEPS": 2, "REMATERIALISE": True}
    run = NotebookRun("05", tmp_path, PREFLIGHT="v5e-1", ACCELERATOR="tpu", **SMALL | saving)
    assert [path.name for path in run.output.glob("[!.]*")] == ["preflight.json"]
    fits, said = (True, "It fits") if tpu_compiler.is_installed() else (None, "is unchecked")
    assert run.json("preflight.json")["fits"] is fits and said in run.printed


def test_with_only_test_data_the_classifier_predicts_with_its_own_head(tmp_path):
    model = support.ROOT / "tests/stored/releases/ab351d8/runs/05_roberta_classifier/model"
    (tmp_path / "test.csv").write_text("id,text\na,1 May 1999\nb,no date\n")
    run = NotebookRun("05", tmp_path, MODEL=str(model), TEST_DATA="test.csv")
    assert [path.name for path in run.output.glob("[!.]*")] == ["test_predictions.csv"]
    assert "samples" not in run.printed and "Newly initialised" not in run.printed
    expected = transformers.pipeline("text-classification", str(model))(["1 May 1999", "no date"])
    found = run.csv("test_predictions.csv")
    assert found["prediction"].tolist() == [each["label"] for each in expected]
    np.testing.assert_allclose(found["confidence"], [e["score"] for e in expected], atol=1e-4)
    with pytest.raises(RuntimeError, match="no labels of its own"):
        cells.Run(
            "05", tmp_path / "b", {"MODEL": "tiny", "TEST_DATA": f"{tmp_path}/test.csv"}
        ).finish()


def test_a_run_that_was_extended_for_a_stray_space_keeps_its_tokenizer(real_data, tmp_path):
    (tmp_path / "rows.csv").write_text("input,target\ntram,lamp  desk\nriver,lamp\nlamp,desk\n")
    values = {"MODEL": str(real_data / "reported/t5_own_tokens_split/model"), "TASK": "pairs"}
    values |= dict.fromkeys(["TRAIN_DATA", "VALID_DATA"], str(tmp_path / "rows.csv"))
    values |= {"NUM_BUCKETS": 1, "EVALUATE_EVERY": 2, "BATCH_SIZE": 2}
    # As `auto` did in release 0.2.
    cells.Run("04", tmp_path / "run", values | {"STEPS": 2, "TOKENIZER": "extended"}).finish()
    printed = cells.Run("04", tmp_path / "run", values | {"STEPS": 4}).finish()
    assert "keeps its extended tokenizer" in printed and "Resuming after step 2" in printed
