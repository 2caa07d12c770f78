"""Notebook 10, and Whisper in notebook 03, through their own code."""

import json

import numpy as np
import pandas as pd
import pysubs2
import pytest
import soundfile
import transformers

from benchmarks import cells, kills
from common.speech import reader, whisper
from tests import live
from tests.speech.whisper import helpers

pytestmark = pytest.mark.usefixtures("optimised")


@pytest.fixture
def values(tmp_path, speech_records):
    """A short run of a random model whose window is 4 s, with every kind of chance on."""
    helpers.save_reference(tmp_path / "start", seconds=4)
    given = {"MODEL": str(tmp_path / "start"), "TRAIN_DATA": str(speech_records)}
    given |= {"STEPS": 4, "EVALUATE_EVERY": 2, "CHECKPOINT_EVERY": 1}
    return kills.SHARED | kills.SETTINGS["10"] | given


def checkpoint(folder, step):
    return str(folder / f"checkpoints/step-{step:09d}.safetensors")


def losses(folder):
    return pd.read_csv(folder / "history.csv")["loss"][1:].to_numpy()


def assert_pipeline_agrees(folder, records):
    transcribe = transformers.pipeline("automatic-speech-recognition", str(folder / "model"))
    clips = reader.index(records, "valid")[:6]
    theirs = [transcribe(reader.waveform(clip))["text"].strip() for _, clip in clips.iterrows()]
    assert (
        theirs
        == pd.read_csv(folder / "predictions.csv", na_filter=False)["transcript"][:6].tolist()
    )


def assert_same_weights(*models):
    first, second = (helpers.load(model, "bn")[0].weight_links() for model in models)
    for one, other in zip(first, second, strict=True):
        np.testing.assert_allclose(one.value, other.value, atol=1e-6, err_msg=one.name)


@pytest.mark.parametrize("rank", [0, 2], ids=["full", "lora"])
def test_a_run_resumes_exactly_and_pipeline_writes_its_transcripts(
    tmp_path, values, speech_records, rank
):
    first, second, values = tmp_path / "first", tmp_path / "second", values | {"LORA_RANK": rank}
    printed = cells.Run("10", first, values).finish()
    assert "tokens learned" in printed and "the export gives this model's outputs" in printed
    assert_pipeline_agrees(first, speech_records)
    assert "chunk_length_s=" in (first / "model/README.md").read_text()
    best = json.loads((first / "metrics.json").read_text())["step"]
    assert_same_weights(first / "model", checkpoint(first, best))
    assert whisper.is_whisper(checkpoint(first, 4))
    if not rank:
        cells.Run("10", second, values | {"RESUME_FROM": checkpoint(first, 3)}).finish()
        assert kills.outcome(second) == kills.outcome(first)


@pytest.mark.slow
def test_a_sharded_run_equals_a_whole_one(tmp_path, values):
    cells.Run("10", whole := tmp_path / "whole", values).finish()
    spread = {
        "SHARD_WEIGHTS": True,
        "CPU_DEVICES": 4,
        "REMATERIALISE": True,
        "ACCUMULATION_STEPS": 2,
    }
    cells.Run("10", sharded := tmp_path / "sharded", values | spread).finish()
    np.testing.assert_allclose(losses(sharded), losses(whole), atol=1e-4)
    pd.testing.assert_frame_equal(*(pd.read_csv(f / "predictions.csv") for f in (whole, sharded)))


@pytest.mark.parametrize(
    ("given", "error"),
    [
        ({"LM": "lm.arpa", "BEAM_WIDTH": 8}, "no use for LM or BEAM_WIDTH"),
        ({"MODEL": "tiny", "BEAMS": 4}, "no use for BEAMS"),
    ],
)
def test_a_setting_of_the_other_kind_of_model_is_refused_by_name(tmp_path, given, error):
    with pytest.raises(RuntimeError, match=error):
        cells.Run("03", tmp_path / "run", {"MODEL": helpers.TINY, **given}).finish()


def test_long_audio_is_transcribed_as_its_clips_are_with_subtitles_and_labels(tmp_path, real_data):
    table = pd.read_csv(source := real_data / "en_librispeech/validation.csv")[:6]
    sounds, chance = helpers.sounds(source, 6), np.random.default_rng(0)
    pauses = [chance.normal(0, 3e-4, 16_000 * seconds) for seconds in (35, 1, 3, 1, 1, 6)]
    parts = [part for pair in zip(pauses, sounds, strict=True) for part in pair]
    soundfile.write(tmp_path / "talk.wav", np.concatenate(parts), 16_000)
    # The rooms in which the clips were read are not steady, so only the model can rule them out.
    rooms = np.concatenate([sound[:3000] for sound in helpers.sounds(source, 20)])
    soundfile.write(tmp_path / "quiet.wav", rooms, 16_000)
    files = [*(source.with_name("clips") / name for name in table["path"]), "talk.wav", "quiet.wav"]
    said = [*table["sentence"], " ".join(table["sentence"]), ""]
    pd.DataFrame({"path": files, "sentence": said}).to_csv(tmp_path / "t.csv", index=False)
    values = {"MODEL": helpers.TINY, "TABLE": str(tmp_path / "t.csv"), "BATCH_SIZE": 2}
    values |= {"SUBTITLES": True, "WORD_TIMESTAMPS": True, "MIN_CONFIDENCE": 0.5, "WORKERS": 1}
    printed = cells.Run("03", run := tmp_path / "run", values).finish()
    assert "from what Whisper hears" in printed

    errors = pd.read_csv(run / "clip_errors.csv").set_index("id")
    apart, words = errors.drop("talk"), errors["reference"].str.split().str.len()
    assert errors["wer"]["talk"] <= (apart["wer"] * words).sum() / words["talk"] + 0.02 < 0.2
    assert pd.read_csv(run / "submission.csv")["sentence"].iloc[-1] == "."
    assert set(pd.read_csv(run / "pseudo_labels.csv")["id"]) == set(errors.index)

    edges = np.cumsum(list(map(len, parts))).reshape(-1, 2) / 16_000
    timed = pd.read_csv(run / "words.csv").query("id == 'talk'")[["start", "end"]].to_numpy()
    cues = [(cue.start / 1000, cue.end / 1000) for cue in pysubs2.load(run / "subtitles/talk.srt")]
    assert all(0 < end - start <= 7 for start, end in cues) and (np.diff(timed.ravel()) >= 0).all()
    inside = (timed[:, :1] >= edges[:, 0] - 0.1) & (timed[:, 1:] <= edges[:, 1] + 0.1)
    assert inside.any(axis=1).all()
    alone = pd.read_csv(run / "words.csv").groupby("id", sort=False).size()[:6]
    np.testing.assert_allclose(inside.sum(axis=0), alone, atol=1)


@pytest.mark.slow
def test_scoring_alone_and_edits_in_a_live_kernel(tmp_path, values, speech_records):
    alone = {"TRAIN_DATA": [], "VALID_DATA": str(speech_records / "valid"), "STEPS": 0}
    cells.Run("10", scored := tmp_path / "scored", values | alone).finish()
    assert_pipeline_agrees(scored, speech_records)
    with live.Kernel(tmp_path) as kernel:
        kernel.open("10", **values, PRECISION="bfloat16", OUTPUT_DIR="run")
        kernel.run()
        kernel.edit(JOIN_CLIPS=0.5)
        assert "JOIN_CLIPS has changed" in kernel.run("model.fit(", may_fail=True).error
        assert "JOIN_CLIPS=0.5" in kernel.run().text and (tmp_path / "run/previous/1").is_dir()
