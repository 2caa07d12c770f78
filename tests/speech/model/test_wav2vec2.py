import numpy as np
import pytest
import soundfile
import torch
import transformers

from common import batching, compiled, runtime
from common.speech import audio, pretrained
from common.speech.model import wav2vec2
from tests import support
from tests.speech import helpers


def as_batch(clips, length, rows=None):
    rows = rows or len(clips)
    return {
        "audio": batching.pad(clips, (rows, length), np.float32),
        "num_samples": batching.fill([len(clip) for clip in clips], rows, np.int32),
    }


def noise(*lengths):
    generator = np.random.default_rng(0)
    return [generator.normal(size=length).astype("float32") for length in lengths]


def assert_logits_match(model, reference, clips, length, tolerance):
    """Compare our padded batch with transformers on each clip alone."""
    logits = compiled.function(model, model)(as_batch(clips, length))
    for row, clip in zip(logits, clips, strict=True):
        with torch.no_grad():
            expected = reference(torch.tensor(clip, dtype=reference.dtype)[None]).logits[0]
        assert wav2vec2.num_frames(model.config, len(clip)) == len(expected)
        np.testing.assert_allclose(row[: len(expected)], expected, rtol=0, atol=tolerance)


@pytest.mark.both_backends
def test_the_real_checkpoint_matches_transformers(real_data):
    name, folder = "facebook/wav2vec2-base-960h", real_data / "en_librispeech/clips"
    speech = [soundfile.read(folder / f"3080-5032-000{n}.flac", dtype="float32")[0] for n in (0, 1)]
    clips = [audio.standardise(clip) for clip in (speech[0], speech[1][:40_000])]
    extractor = transformers.Wav2Vec2FeatureExtractor.from_pretrained(name)
    expected = extractor(speech[0], sampling_rate=16_000).input_values[0]
    np.testing.assert_allclose(clips[0], expected, atol=1e-5)
    # In float32, transformers' own logits for this model are up to 3e-3 from the exact ones.
    reference = transformers.Wav2Vec2ForCTC.from_pretrained(name).double().eval()
    assert_logits_match(helpers.load(name)[0], reference, clips, 80_000, 1e-3)


@pytest.mark.parametrize("form", helpers.FORMS)
@pytest.mark.both_backends
def test_padding_to_15_seconds_changes_no_logit(tmp_path, form):
    reference = helpers.save_reference(tmp_path, form)
    model, _ = helpers.load(tmp_path)
    frames = wav2vec2.num_frames(model.config, np.array([0, 399, 400, 720, 16_000]))
    assert frames.tolist() == [0, 0, 1, 2, 49]
    assert_logits_match(model, reference, noise(16_000, 400), 240_000, 1e-4)


@pytest.mark.parametrize("form", helpers.FORMS)
@pytest.mark.both_backends
def test_loss_and_gradients_match_transformers_despite_padding_and_filler(tmp_path, form):
    reference = helpers.save_reference(tmp_path, form)
    clips, labels = noise(4000, 2500), [[1, 1, 0, 2], [3, 1]]
    expected = sum(
        reference(torch.tensor(clip)[None], labels=torch.tensor([row])).loss / 2
        for clip, row in zip(clips, labels, strict=True)
    )
    expected.backward()

    model, _ = helpers.load(tmp_path, dropout=0)
    targets = {
        "labels": batching.pad(labels, (3, 8), np.int32),
        "num_labels": np.array([4, 2, 0], "int32"),
    }
    loss, gradients = support.loss_and_gradients(
        model, model.weight_links(), as_batch(clips, 4800, 3), targets, np.float32([0.5, 0.5, 0])
    )
    assert loss == pytest.approx(expected.item(), rel=1e-5)
    support.assert_gradients_match(gradients, reference)


@pytest.mark.both_backends
def test_the_grouped_convolution_of_accelerators_equals_the_split_one(tmp_path, monkeypatch):
    reference = helpers.save_reference(tmp_path)
    monkeypatch.setattr(runtime, "on_cpu", lambda: False)
    model, _ = helpers.load(tmp_path)
    assert not model.positions.for_cpu
    assert_logits_match(model, reference, noise(8000), 9600, 1e-4)


@pytest.mark.parametrize(("dropout", "spec_augment"), [(0.2, False), (0, True), (0, False)])
def test_dropout_and_spec_augment_act_in_training_alone(tmp_path, dropout, spec_augment):
    helpers.save_reference(tmp_path)
    model, _ = helpers.load(tmp_path, dropout=dropout, spec_augment=spec_augment)
    model.config.mask_time_prob = 0.5
    run = compiled.function(model, lambda x: [model(x, training=on) for on in (0, 0, 1, 1)])
    first, second, third, fourth = run(as_batch(noise(32_000), 32_000))
    assert np.array_equal(first, second)
    assert np.allclose(first, third) == np.allclose(third, fourth) == (not dropout + spec_augment)


@pytest.mark.parametrize("form", helpers.FORMS)
@pytest.mark.both_backends
def test_bfloat16_stays_near_float32_and_exports_float32(tmp_path, form):
    reference = helpers.save_reference(tmp_path, form)
    with support.bfloat16():
        model, tokens = helpers.load(tmp_path)
    assert_logits_match(model, reference, noise(8000), 9600, 0.15)
    (folder := tmp_path / "export").mkdir()
    pretrained.export(model, tokens, True, folder)
    exported = support.load_strictly(transformers.Wav2Vec2ForCTC, folder).state_dict()
    torch.testing.assert_close(exported, reference.state_dict(), rtol=0, atol=0)
