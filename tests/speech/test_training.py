import jax
import numpy as np
import pandas as pd
import pytest
import soundfile
import transformers
from hypothesis import given
from hypothesis import strategies as st

from common import checkpoints, compiled, training
from common.errors import InputError
from common.models import steps
from common.speech import batches, evaluation, inference, pretrained, reader, vocabulary, windows
from common.speech.model import Wav2Vec2ForCTC, wav2vec2
from tests import support
from tests.speech import helpers


def test_clips_that_cannot_be_learned_are_counted(capsys):
    cases = [
        (720, "aa", "too short for its transcript"),
        (720, "ab", "usable"),
        (399, "a", "too short for its transcript"),
        (400, "a", "usable"),
        (16_000, "a", "usable"),
        (16_001, "a", "too long"),
        (720, "?", "no character in the vocabulary"),
    ]
    clips = pd.DataFrame(cases, columns=["num_samples", "text", "expected"])
    screened = batches.screen(clips, vocabulary.build(["ab"]), transformers.Wav2Vec2Config(), 1.0)
    assert screened["verdict"].tolist() == clips["expected"].tolist()
    with pytest.raises(InputError, match=r"'too long': 1.*MAX_SECONDS"):
        batches.usable(screened[5:], will_train=True)
    assert len(batches.usable(screened.assign(num_samples=16_000 * 7200), will_train=True)) == 3
    assert "too long: 1 clips, 2.0 hours, 14.3% of the audio" in capsys.readouterr().out


def test_the_longest_row_follows_the_data_unless_it_is_given_or_stored(monkeypatch):
    def limit(seconds, asked=None, settings=None):
        clips = pd.DataFrame({"num_samples": np.multiply(seconds, 16_000).astype(int)})
        return batches.max_seconds(clips, asked, settings)

    assert (limit([]), limit([1, 2]), limit([2, 19.91]), limit([2, 19.91], 4)) == (
        15.4,
        15.4,
        20,
        4,
    )
    assert limit([30] * 13 + [41]) == 30 and limit([41], 40) == 40
    with pytest.raises(InputError, match=r"10% of the audio.*MAX_SECONDS=40 .*MAX_SECONDS=41 "):
        limit([30] * 12 + [41])
    monkeypatch.setattr(checkpoints, "resumed_settings", lambda _: {"MAX_SECONDS": 15.4})
    assert (limit([41], None, {"STEPS": 1}), limit([41], 3, {"STEPS": 1})) == (15.4, 3)


@given(st.integers(1, 64), st.floats(0.01, 120))
def test_no_pass_has_more_samples_or_attention_than_a_full_batch(rows, seconds):
    taken = wav2vec2.rows_at_once(rows, int(seconds * 16_000))
    assert rows % taken == 0 and (taken == rows) == (seconds < 15.40006 or rows == 1)
    assert taken == 1 or all(taken * seconds**n < rows * 15.401**n for n in (1, 2))


def test_a_step_takes_each_devices_long_clips_in_more_passes(monkeypatch):
    monkeypatch.setattr(steps.Model, "train_step", lambda model, *_: model.accumulation_steps)
    config = transformers.Wav2Vec2Config(**Wav2Vec2ForCTC.tiny)
    model = wav2vec2.Wav2Vec2ForCTC(config, initialise=False)

    def passes(rows, seconds):
        return model.train_step(
            (), [{"audio": jax.ShapeDtypeStruct((rows, seconds * 16_000), "f")}]
        )

    with support.devices(8):
        assert [passes(128, seconds) for seconds in (15, 20, 30, 40)] == [1, 2, 4, 8]
        assert passes(8, 40) == 1
    model.accumulation_steps = 2
    assert [passes(12, seconds) for seconds in (15, 20, 25, 40)] == [2, 4, 6, 12]


@pytest.mark.slow
def test_a_batch_of_40_s_takes_no_more_memory_than_one_of_15_s():
    tokens = vocabulary.build(["ab"])
    model = pretrained.build_model(pretrained.open_checkpoint("tiny"), tokens, dropout=0)
    model.feature_encoder.trainable = False
    model.compile(training.AdamW(1e-3), jit_compile=True)

    def memory(length):
        clips = pd.DataFrame({"num_samples": [length], "text": "ab" * (length // 2000)})
        screened = batches.screen(clips, tokens, model.config, 40)
        step = compiled.training_step(model, *batches.dummy_batches(screened, [length], 8))
        lowered = jax.jit(step.function).lower(step.state, step.batch)
        return lowered.compile().memory_analysis().temp_size_in_bytes

    assert 0 < memory(640_000) < memory(246_400) and model.accumulation_steps == 1


def evaluator(model, tokens, clips, batch_size):
    return evaluation.Evaluator(model, tokens, clips, batch_size, num_buckets=2, normalise=True)


def test_19_clips_on_8_devices_come_back_once_each_in_order(tmp_path, monkeypatch):
    monkeypatch.setattr(wav2vec2, "FULL_BATCH_SAMPLES", 6400)  # So the long bucket is halved.
    reference = helpers.save_reference(tmp_path)
    generator = np.random.default_rng(0)
    lengths = [399, 400, *generator.integers(1000, 9000, 17)]
    for number, length in enumerate(lengths):
        soundfile.write(tmp_path / f"{number}.wav", generator.uniform(0.1, 0.9, length), 16_000)
    (tmp_path / "t.csv").write_text("id,sentence\n" + "".join(f"{n},A b!\n" for n in range(19)))
    helpers.write_records(tmp_path / "records", tmp_path / "t.csv")
    clips = reader.index(tmp_path / "records")

    with support.devices(8):
        model, tokens = helpers.load(tmp_path)
        result = (evaluate := evaluator(model, tokens, clips, 16))()
        shapes = [program.batch["audio"].shape for program in evaluate.programs()]
    assert [rows for rows, _ in shapes] == [16, 8] and evaluate.probe()["audio"].shape in shapes
    scores = evaluate.baselines(["c", "A!", "A!"])["the commonest transcript"]
    assert (scores["wer"], scores["cer"]) == (1 / 2, 2 / 3)  # It writes "a" for "a b".
    tokenizer = transformers.Wav2Vec2CTCTokenizer.from_pretrained(tmp_path)
    expected = [""]
    for clip in clips[1:].to_dict("records"):
        inputs = transformers.Wav2Vec2FeatureExtractor()(
            reader.waveform(clip), sampling_rate=16_000, return_tensors="pt"
        )
        text = tokenizer.decode(reference(**inputs).logits[0].argmax(-1))
        expected.append(" ".join(text.replace("[UNK]", "").split()))
    assert result.predictions["id"].tolist() == [str(number) for number in range(19)]
    assert set(result.predictions["reference"]) == {"a b"}
    assert result.predictions["prediction"].tolist() == expected
    assert len(set(expected)) > 3

    model, _ = helpers.load(tmp_path)
    model.head.bias.assign(1e3 * np.eye(len(tokens))[tokens.blank_id])
    assert evaluator(model, tokens, clips, 4)().metrics["empty_share"] == 1


def test_one_call_transcribes_a_file_that_is_longer_than_any_bucket(tmp_path, speech_records):
    reference = helpers.save_reference(tmp_path)
    samples = np.random.default_rng(0).uniform(-0.5, 0.5, 5 * 16_000)
    soundfile.write(tmp_path / "long.wav", samples, 16_000, "FLOAT")
    evaluate = evaluator(*helpers.load(tmp_path), reader.index(speech_records, "valid"), 8)
    extract = transformers.Wav2Vec2FeatureExtractor()
    logits = reference(**extract(samples, sampling_rate=16_000, return_tensors="pt")).logits[0]
    text = transformers.Wav2Vec2CTCTokenizer.from_pretrained(tmp_path).decode(logits.argmax(-1))
    assert evaluate.transcribe(tmp_path / "long.wav").split() == text.replace("[UNK]", "").split()
    for name, message in {"absent.wav": "no file at", "vocab.json": "undecodable audio"}.items():
        with pytest.raises(InputError, match=message):
            evaluate.transcribe(tmp_path / name)


@pytest.mark.parametrize("form", helpers.FORMS)
def test_three_steps_on_8_devices_equal_three_on_one(tmp_path, speech_records, form, monkeypatch):
    helpers.save_reference(tmp_path, form)
    if form == "xls-r":  # These clips then count as long, and one device takes them in passes.
        monkeypatch.setattr(wav2vec2, "FULL_BATCH_SAMPLES", 16_000)
    clips = reader.index(speech_records, "valid")[:19]  # The third batch is mostly filler.

    def train(count):
        with support.devices(count):
            model, tokens = helpers.load(tmp_path, clips["text"].tolist(), spec_augment=True)
            model.feature_encoder.trainable = form == "base"
            start = model.get_weights()
            screened = batches.screen(clips, tokens, model.config, 15)
            lengths = batches.buckets(screened, 1, model.config)
            dataset = batches.for_training(screened, lengths, 8, normalise=True, seed=0)
            # A larger epsilon, or Adam would blow up the rounding noise of zero gradients.
            model.compile(optimizer=training.AdamW(1e-2, epsilon=1e-4, global_clipnorm=1.0))
            history = model.fit(dataset, steps_per_epoch=1, epochs=3, shuffle=False, verbose=0)
            moved = [new - old for new, old in zip(model.get_weights(), start, strict=True)]
            frozen = [w is model.feature_encoder.weights[0] for w in model.weights].index(True)
            assert moved[frozen].any() == (form == "base")
            return history.history["batch_loss"], np.concatenate([m.ravel() for m in moved])

    (one_losses, one), (eight_losses, eight) = train(1), train(8)
    np.testing.assert_allclose(eight_losses, one_losses, rtol=1e-5)
    assert np.abs(one).max() > 1e-2
    np.testing.assert_allclose(eight, one, atol=1e-5)


@pytest.mark.parametrize("names", ["abc", "b"])
def test_validation_takes_a_long_recording_as_notebook_03_does(tmp_path, monkeypatch, names):
    monkeypatch.setattr(evaluation, "MAX_SECONDS", 2)
    helpers.save_reference(tmp_path / "model")
    model, tokens = helpers.load(tmp_path / "model")
    files = [tmp_path / f"{name}.wav" for name in names]
    for seed, file in enumerate(files):
        samples = 16_000 * (65 if file.stem == "b" else 1)
        soundfile.write(file, np.random.default_rng(seed).uniform(0.01, 0.5, samples), 16_000)
    (tmp_path / "t.csv").write_text("path,sentence\n" + "".join(f"{n},a b\n" for n in names))
    helpers.write_records(tmp_path / "records", [], tmp_path / "t.csv")
    clips = reader.index(tmp_path / "records", "valid")
    evaluate = evaluation.Evaluator(model, tokens, clips, 2, num_buckets=1, normalise=True)
    cutter = windows.Cutter.of(30, 6, model.config)
    expected = inference.run(model, files, cutter, 1, num_buckets=1, normalise=True, workers=1)
    scored = dict(evaluate.logits())
    for row, logits in enumerate(expected.clips):
        np.testing.assert_allclose(scored[row], logits, atol=1e-4)
    assert len(evaluate.programs()) == 1 + (len(names) > 1) and evaluate.probe()["audio"].any()
    predictions = evaluate().predictions.set_index("id")["prediction"]
    assert predictions["b"] == evaluate.transcribe(tmp_path / "b.wav") != ""
