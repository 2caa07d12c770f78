"""Notebooks 00 to 03, executed by papermill."""

import json

import jiwer
import numpy as np
import pandas as pd
import papermill
import pytest
import soundfile
import transformers

from benchmarks import cells
from common.speech import corpus, reader, recordings, samples
from tests import support
from tests.speech import helpers
from tests.support import NotebookRun

LIBRISPEECH_WER = 0.0678  # What transformers gets on the 20 clips, one at a time.


@pytest.mark.parametrize(("backend", "devices"), [("jax", 8), ("tensorflow", 1)])
def test_setup(tmp_path, backend, devices):
    run = NotebookRun("00", tmp_path, BACKEND=backend, SELF_TEST=backend == "jax")
    found = run.json("runtime.json")
    assert (found["backend"], found["num_devices"]) == (backend, devices)
    assert "Keras:   0.1641\nBy hand: 0.1641" in run.printed
    assert "20 compilations" in run.printed
    assert "]: 3 compilations" in run.printed
    if backend == "jax":
        report = run.json("self_test.json")
        assert report["passed"] and len(report["families"]) == 6, run.printed
        for name, own in report["families"].items():
            assert own["loss_gap"] < 1e-5 and own["losses"][-1] < own["losses"][0]
            assert own["resume_gap"] == 0 and 0 <= own["waiting_share"] < 1
            assert min(own[key] for key in ("peak_share", "compile_seconds", "peak_bytes")) > 0
            assert f"| {name} " in run.printed


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"EPOCS": 1}, "no parameter EPOCS"),
        ({"STEPS": "many"}, "STEPS must be a whole number"),
        ({"SCHEDULE": "plateu", "TRAIN_DATA": "absent"}, "Did you mean plateau"),
        ({"ACCELERATOR": "tpu", "TRAIN_DATA": "absent"}, "this machine has no TPU"),
    ],
)
def test_mistakes_stop_the_run_at_once(tmp_path, parameters, message):
    with pytest.raises(papermill.PapermillExecutionError, match=message):
        NotebookRun("02", tmp_path, **parameters)
    assert not list(tmp_path.iterdir())


def test_records_from_the_samples(tmp_path):
    run = NotebookRun("01", tmp_path)
    manifest = run.json("manifest.json")
    counts = {name: split["examples"] for name, split in manifest["splits"].items()}
    assert manifest["format_version"] == 1
    assert counts == {"train": 205, "unverified": 14, "valid": 24}
    assert run.csv("rejected.csv")["reason"].nunique() == 5
    assert "248 rows in = 243 records + 5 rejections" in run.printed
    assert run.pictures == 3


def test_records_of_the_samples_get_the_short_run_of_the_samples(tmp_path, speech_records):
    values = {"TRAIN_DATA": str(speech_records), "MODEL": "tiny", "NUM_BUCKETS": 1}
    printed = cells.Run("02", tmp_path / "run", values | {"MAX_HOURS": 1e-6}).finish()
    assert "The samples get a short run, of 80 steps." in printed


def test_only_the_samples_own_clips_count_as_samples(speech_records):
    clips = reader.index([speech_records / "train", speech_records / "unverified"])
    assert samples.include(clips) and samples.include(clips[:10])
    assert not samples.include(clips[:0])
    for change in ({"id": "mine"}, {"raw_text": "আমার"}):
        assert not samples.include(pd.concat([clips, clips[:1].assign(**change)]))


def test_common_voice_keeps_its_quotes(tmp_path, real_data):
    table = real_data / "common_voice/en/validated.tsv"
    run = NotebookRun("01", tmp_path, TRAIN_TABLE=str(table), LANGUAGE="en")
    texts = reader.index([run.output / name for name in ("train", "unverified", "valid")])["text"]
    assert len(texts) == 40
    assert 'These feasts were of two kinds, "public" and "private".' in set(texts)


def test_training_without_pytorch_is_the_same_on_both_backends(tmp_path):
    helpers.save_reference(model := tmp_path / "a=b")
    shared = {"MODEL": str(model), "STEPS": 6, "LEARNING_RATE": "5e-4", "SPEC_AUGMENT": "true"}
    shared |= {"NUM_BUCKETS": 2, "EVALUATE_EVERY": 3}
    jax = NotebookRun("02", tmp_path / "jax", CPU_DEVICES=8, **shared)
    tensorflow = NotebookRun("02", tmp_path / "tf", BACKEND="tensorflow", **shared)

    history = jax.csv("history.csv")
    assert history["step"].tolist() == list(range(7))
    assert history["learning_rate"].max() == pytest.approx(5e-4)
    np.testing.assert_allclose(tensorflow.csv("history.csv")["loss"], history["loss"], rtol=1e-4)
    scores, predictions = jax.json("metrics.json"), jax.csv("predictions.csv", na_filter=False)
    assert list(predictions) == ["id", "reference", "prediction"]
    assert scores["examples"] == predictions["id"].nunique() == 24
    pairs = predictions["reference"].tolist(), predictions["prediction"].tolist()
    assert (scores["wer"], scores["cer"]) == (jiwer.wer(*pairs), jiwer.cer(*pairs))
    given = pd.read_csv(samples.VALID_TABLE, sep="\t")["sentence"].tolist(), pairs[1]
    assert (scores["raw_wer"], scores["raw_cer"]) == (jiwer.wer(*given), jiwer.cer(*given))
    assert "'too short for its transcript': 1" in jax.printed
    assert jax.pictures == 4
    support.load_strictly(transformers.Wav2Vec2ForCTC, jax.output / "model")
    assert jax.json("parameters.json")["MAX_SECONDS"] == 15.4 and 0.5 < scores["baseline_cer"] <= 1
    assert "the export gives this model's outputs" in jax.printed
    assert "automatic-speech-recognition" in (jax.output / "model/README.md").read_text()


def test_a_random_model_learns_in_bfloat16_on_the_plateau_schedule(tmp_path, speech_records):
    run = NotebookRun(
        "02",
        tmp_path,
        TRAIN_DATA=[str(speech_records / "train/*.tfrecord"), str(speech_records / "unverified")],
        MODEL="tiny",
        PRETRAINED="false",
        PRECISION="bfloat16",
        SCHEDULE="plateau",
        FREEZE_FEATURE_ENCODER=False,
        LEARNING_RATE=2e-3,
        STEPS=20,
        NUM_BUCKETS=1,
    )
    loss = run.csv("history.csv")["loss"].dropna()
    assert loss.iloc[-1] < loss.iloc[0] / 2
    assert "Training: 219 clips" in run.printed
    assert "empty_share 1.0000" in run.printed


@pytest.mark.slow
def test_librispeech_wer_in_padded_batches_on_8_devices(tmp_path, real_data, optimised):
    helpers.write_records(tmp_path / "records", (), real_data / "en_librispeech/validation.csv")
    run = NotebookRun("02", tmp_path, VALID_DATA="records/valid", STEPS=0, CPU_DEVICES=8)
    assert run.json("metrics.json")["wer"] == pytest.approx(LIBRISPEECH_WER, abs=0.003)
    assert run.json("metrics.json")["examples"] == 20

    transcribe = transformers.pipeline("automatic-speech-recognition", str(run.output / "model"))
    first = reader.index(tmp_path / "records", "valid").iloc[0]
    expected = run.csv("predictions.csv").set_index("id")["prediction"][first["id"]]
    assert transcribe(reader.waveform(first))["text"] == expected


@pytest.mark.slow
def test_librispeech_scores_alike_when_joined_into_one_file(tmp_path, real_data, optimised):
    clips = recordings.read([], real_data / "en_librispeech/validation.csv")
    joined = np.concatenate([soundfile.read(file)[0] for file in clips["file"]])
    assert len(joined) > 150 * 16_000
    soundfile.write(tmp_path / "joined.flac", joined, 16_000)
    small = {"BATCH_SIZE": 1, "WORKERS": 1}
    run = NotebookRun("03", tmp_path, AUDIO_DIR="joined.flac", WORD_TIMESTAMPS=True, **small)

    (together,) = run.csv("submission.csv")["sentence"]
    print("Joined WER", wer := jiwer.wer(" ".join(clips["sentence"]), together))
    assert wer == pytest.approx(LIBRISPEECH_WER, abs=0.03)
    words = run.csv("words.csv", na_filter=False)
    assert " ".join(words["word"]) == together and words["start"].is_monotonic_increasing
    assert words["end"].max() == pytest.approx(len(joined) / 16_000, abs=1)


def test_a_submission_with_a_language_model_and_its_errors_for_cleaning(tmp_path):
    text = str(samples.ENGLISH_TEXT)
    shape = {"ID_COLUMN": "clip", "SENTENCE_COLUMN": "text", "FALLBACK_TEXT": "?", "NUM_BUCKETS": 1}
    run = NotebookRun("03", tmp_path, MODEL="tiny", LM_TEXT=text, BEAM_WIDTH=4, WORKERS=1, **shape)
    table, scores = pd.read_csv(samples.ENGLISH_TABLE), run.json("metrics.json")
    said = run.csv("submission.csv", na_filter=False)
    assert list(said) == ["clip", "text"] and said["clip"].tolist() == table["id"].tolist()
    assert said["text"].iloc[-1] == "?"
    assert run.csv("rejected.csv").to_numpy().tolist() == [
        ["synthetic_en_broken", "undecodable audio", len(table) + 1, str(samples.ENGLISH_TABLE)]
    ]
    assert (scores["examples"], scores["tuning_examples"], scores["examples_in_lm"]) == (12, 11, 0)
    assert scores["wer"] == scores["beam_wer"] and scores["greedy_levenshtein"] > 0
    assert run.pictures == 4 and len(list(run.output.glob("*.xlsx"))) == 2

    errors = run.csv("clip_errors.csv")
    limit, exclude = errors["cer"].median(), [str(run.output / "clip_errors.csv")]
    cleaned = corpus.read(samples.ENGLISH_TABLE, exclude=exclude, max_cer=limit, valid_fraction=0)
    assert (
        set(cleaned["id"][cleaned["reason"] == "excluded"])
        == set(errors["id"][errors["cer"] > limit])
        != set()
    )


def test_assamese_stays_assamese_from_the_table_to_the_submission(tmp_path, real_data):
    table = str(real_data / "common_voice/as/validated.tsv")
    printed = cells.Run("01", tmp_path / "records", {"TRAIN_TABLE": table, "WORKERS": 1}).finish()
    assert "Language: as (Assamese), from the table's locale" in printed
    small = {"MODEL": "tiny", "STEPS": 0, "NUM_BUCKETS": 1}
    cells.Run("02", tmp_path / "run", small | {"TRAIN_DATA": str(tmp_path / "records")}).finish()
    small = {"MODEL": str(tmp_path / "run/model"), "NUM_BUCKETS": 1, "TUNE_FRACTION": 0}
    printed = cells.Run("03", tmp_path / "out", small | {"TABLE": table, "WORKERS": 1}).finish()
    assert "Language: as (Assamese), from the model" in printed and "WARNING" not in printed

    given = corpus.read(table)["sentence"].tolist()
    scored = "".join(pd.read_csv(tmp_path / "out/clip_errors.csv")["reference"])
    assert 0 < scored.count("ৰ") == "".join(given).count("ৰ")
    said = pd.read_csv(tmp_path / "out/submission.csv", na_filter=False)["sentence"].tolist()
    scores = json.loads((tmp_path / "out/metrics.json").read_text())
    assert (scores["raw_wer"], scores["raw_cer"]) == (
        jiwer.wer(given, said),
        jiwer.cer(given, said),
    )


def test_the_notebooks_are_tested_without_pytorch():
    assert "No module named 'torch'" in support.python("import torch").stderr
