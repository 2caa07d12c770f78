import shutil

import numpy as np
import pytest
import soundfile
import torch

from common import hub
from common.errors import InputError
from common.speech import audio, inference, pretrained, reader, recordings, windows
from tests import support
from tests.speech import helpers

STORED = support.ROOT / "tests/stored/releases/ab351d8/runs/02_wav2vec2_ctc"
SAVED = "checkpoints/step-000000002.safetensors"


def logits_of(checkpoint, files):
    model = pretrained.build_model(checkpoint, checkpoint.vocabulary)
    cutter = windows.Cutter.of(30, 6, checkpoint.config)
    return inference.run(model, files, cutter, 2, num_buckets=1, normalise=True, workers=1)


def test_the_mean_of_two_models_frames_on_a_file_and_a_record(tmp_path, speech_records):
    theirs = [helpers.save_reference(tmp_path / form, form) for form in helpers.FORMS]
    members = pretrained.open_ensemble([tmp_path / form for form in helpers.FORMS])
    soundfile.write(tmp_path / "a.wav", tone := helpers.tone(), 16_000, "FLOAT")
    files = [tmp_path / "a.wav", None, recordings.read(speech_records / "valid")["file"][0]]
    found = inference.average([logits_of(member, files) for member in members])

    assert found.reasons == {1: "missing file"} and not len(found.clips[1])
    record = reader.waveform(reader.index(speech_records, "valid").iloc[0])
    for samples, frames in zip((tone, record), found.clips[::2], strict=True):
        inputs = torch.tensor(audio.standardise(samples)[None], dtype=torch.float32)
        expected = sum(model(inputs).logits[0] for model in theirs) / 2
        np.testing.assert_allclose(frames, expected.detach(), atol=1e-3)


def test_models_with_different_vocabularies_are_refused(tmp_path):
    for name in "ab":
        helpers.save_reference(tmp_path / name)
    helpers.save_tokenizer(tmp_path / "b", ["|", "b", "a", "c", "[UNK]", "[PAD]"])
    with pytest.raises(InputError, match="different vocabularies"):
        pretrained.open_ensemble([tmp_path / "a", tmp_path / "b"])


def test_records_are_listed_by_set_by_split_or_as_a_table(speech_records, capsys):
    clips = recordings.read(speech_records)
    assert (len(clips), clips["is_scored"].sum()) == (243, 24)
    assert "219 training records are transcribed, and are not scored" in capsys.readouterr().out
    assert len(recordings.read(speech_records / "*/*.tfrecord")) == 243
    assert len(recordings.read([], speech_records / "valid")) == 24
    with pytest.raises(InputError, match="both audio files and records"):
        recordings.read([speech_records, STORED.parents[1] / "data/clips"])


def test_a_checkpoint_gives_its_own_weights_and_not_those_of_the_export(tmp_path):
    def weights(model):
        checkpoint = pretrained.open_checkpoint(str(model))
        return pretrained.build_model(checkpoint, checkpoint.vocabulary).get_weights()

    run, exported = shutil.copytree(STORED, tmp_path / "run"), weights(STORED / "model")
    (run / "model/model.safetensors").unlink()
    for model in (run / SAVED, run / "checkpoints"):  # That run's last step was its best.
        np.testing.assert_equal(weights(model), exported)
    assert (
        hub.fingerprint(str(run / SAVED)).checksum == hub.fingerprint(str(STORED / SAVED)).checksum
    )

    vocabulary = (run / "model/vocab.json").read_text()
    (run / "model/vocab.json").write_text(vocabulary.replace("ক", "q").replace("\\u0995", "q"))
    with pytest.raises(InputError, match="another VOCABULARY"):
        weights(run / SAVED)
    (run / SAVED).write_bytes((run / SAVED).read_bytes()[:-9])
    with pytest.raises(InputError, match=r"is damaged.*MODEL"):
        weights(run / SAVED)
