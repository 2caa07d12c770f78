import json

import numpy as np
import pytest
import torch
import transformers

from common import batching, compiled
from common.cli import catalogue
from common.errors import InputError
from common.models import capacity, keras_internals
from common.models.decoding import Decoding
from common.models.generation import Generator
from common.speech import batches, pretrained, whisper
from common.speech.model import Whisper, log_mel
from tests import support
from tests.speech.whisper import helpers


def compare(model, reference, waveforms, labels):
    """Check the logits, the loss and every gradient, on labels that are padded with the end id."""
    config, shape = reference.config, (len(labels), max(map(len, labels)))
    targets = batching.pad(labels, shape, "int32", config.eos_token_id)
    is_real = batching.pad(labels, shape, "int32", -1) >= 0
    size = len(labels), config.max_source_positions * 320
    inputs = batches.as_inputs(waveforms, size, False) | {"targets": targets}
    # transformers puts the start token before its labels, which hold the rest of the prompt.
    whole = torch.tensor(np.c_[np.tile(model.prompt[1:], (shape[0], 1)), targets]).long()
    # In float32, transformers' own gradients are up to 5e-3 of their size from these.
    features = helpers.features(waveforms, config).double()
    logits = reference.double()(features, labels=whole).logits[:, -shape[1] :]
    wanted = torch.nn.functional.cross_entropy(logits[is_real], whole[:, -shape[1] :][is_real])
    wanted.backward()
    np.testing.assert_allclose(compiled.function(model, model)(inputs), logits.detach(), atol=1e-3)
    weights = (is_real / is_real.sum()).astype("float32")
    loss, ours = support.loss_and_gradients(model, model.weight_links(), inputs, targets, weights)
    assert loss == pytest.approx(wanted.item(), abs=1e-4)
    reference.model.encoder.embed_positions.weight.grad = None  # They are fixed sinusoids.
    support.assert_gradients_match(ours, reference)


def generated(model, tokenizer, waveforms, beams):
    limits = {"suppressed": tokenizer.suppressed, "suppressed_first": tokenizer.suppressed_first}
    decoding = Decoding("beam" if beams > 1 else "greedy", beams)
    generate = Generator(model, tokenizer.max_tokens, decoding, is_scored=True, **limits)
    size = len(waveforms), model.config.max_source_positions * 320
    return generate(batches.as_inputs(waveforms, size, False)), generate.log_probabilities


@pytest.mark.both_backends
@pytest.mark.parametrize("bins", [80, 128])
def test_the_spectrogram_is_that_of_transformers(real_data, bins):
    waveforms = helpers.sounds(real_data / "en_librispeech/validation.csv", 3)
    waveforms += [*helpers.noise(480_000, 100), np.zeros(1, "float32")]
    ours = log_mel(batches.as_inputs(waveforms, (6, 480_000), False)["audio"], bins)
    theirs = helpers.features(waveforms, transformers.WhisperConfig(num_mel_bins=bins))
    np.testing.assert_allclose(ours, theirs.transpose(1, 2), rtol=0, atol=1e-4)


@pytest.mark.both_backends
def test_a_random_model_with_128_bins_goes_both_ways(tmp_path):
    reference = helpers.save_reference(tmp_path / "in", num_mel_bins=128, decoder_layers=1)
    model, checkpoint, tokenizer = helpers.load(tmp_path / "in", "bn")
    (out := tmp_path / "out").mkdir()
    whisper.export(model, checkpoint, tokenizer, out)
    exported = support.load_strictly(type(reference), out).state_dict()
    assert all(torch.equal(exported[n], tensor) for n, tensor in reference.state_dict().items())
    assert transformers.AutoProcessor.from_pretrained(out).feature_extractor.feature_size == 128
    compare(model, reference, helpers.noise(16_000, 5000), [[5, 6, 7, 8, 1000], [9, 1000]])


def test_the_published_model_has_transformers_logits_and_gradients(real_data):
    model, _, tokenizer = helpers.load(helpers.TINY)
    reference = transformers.WhisperForConditionalGeneration.from_pretrained(helpers.TINY)
    (ids,) = tokenizer.encode(["But I am hugely pleased that you have seen my lady."])
    waveforms = helpers.sounds(real_data / "en_librispeech/validation.csv", 1)
    compare(model, reference, waveforms, [[*ids, tokenizer.end]])


@pytest.mark.parametrize(
    ("name", "beams"),
    [
        (helpers.TINY, 1),
        (helpers.TINY, 3),
        pytest.param("openai/whisper-large-v3-turbo", 1, marks=pytest.mark.slow),
    ],
)
def test_a_published_model_writes_the_tokens_of_transformers(real_data, name, beams):
    model, _, tokenizer = helpers.load(name)
    waveforms = helpers.sounds(real_data / "en_fsdd/validation.csv", 1)
    waveforms += helpers.sounds(real_data / "en_librispeech/validation.csv", int(beams == 1))
    ours, _ = generated(model, tokenizer, waveforms, beams)
    del model
    reference = transformers.WhisperForConditionalGeneration.from_pretrained(name, dtype="float32")
    features = helpers.features(waveforms, reference.config)
    theirs = reference.generate(features, language="en", task="transcribe", num_beams=beams)
    assert [row[:-1] for row in ours] == [row[row != tokenizer.end].tolist() for row in theirs]


@pytest.mark.both_backends
@pytest.mark.parametrize("beams", [1, 3])
def test_searches_keep_to_the_suppressed_tokens_and_the_limit_as_transformers_does(tmp_path, beams):
    reference = helpers.save_reference(tmp_path)
    settings = helpers.published("en", model=str(tmp_path)).generation_settings()
    settings |= {"suppress_tokens": [*range(500), *range(1001, 1112)]}
    settings |= {"begin_suppress_tokens": list(range(500, 900)), "max_length": 20}
    transformers.GenerationConfig(**settings).save_pretrained(tmp_path)
    model, _, tokenizer = helpers.load(tmp_path)
    ours, means = generated(model, tokenizer, waveforms := helpers.noise(16_000, 900, 7000), beams)
    assert tokenizer.max_tokens == 24 - 4 == max(map(len, ours))

    options = {"num_beams": beams, "return_dict_in_generate": True, "output_scores": True}
    features = helpers.features(waveforms, reference.config)
    theirs = type(reference).from_pretrained(tmp_path).generate(features, **options)
    assert ours == [row[4:][: len(own)].tolist() for row, own in zip(theirs[0], ours, strict=True)]
    if beams == 1:
        scores = reference.compute_transition_scores(
            theirs[0], theirs.scores, normalize_logits=True
        )
        wanted = [row[: len(own)].mean() for row, own in zip(scores, ours, strict=True)]
        np.testing.assert_allclose(means, wanted, atol=1e-4)


def test_the_decoder_reads_one_start_token_and_a_timed_row_its_own_opening():
    config = transformers.WhisperConfig(**Whisper.tiny)
    model, inputs = Whisper(config, prompt=[1, 2, 3, 4]), {"targets": np.int32([[7, 8, 9]])}
    assert np.asarray(model.decoder_input(inputs)).tolist() == [[1, 2, 3, 4, 7, 8]]
    timed = model.decoder_input(inputs | {"opening": np.int32([50])})
    assert np.asarray(timed).tolist() == [[1, 2, 3, 50, 7, 8]]
    fixed = transformers.WhisperModel(config).encoder.embed_positions.weight.detach()
    np.testing.assert_allclose(model.encoder.positions.numpy(), fixed, atol=1e-3)


def test_a_cpu_takes_two_rows_at_a_time_and_an_accelerator_all():
    config, inputs = transformers.WhisperConfig(**Whisper.tiny), {"audio": np.zeros((8, 480_000))}
    cpu, chip = (Whisper(config, prompt=[1, 2], for_cpu=for_cpu) for for_cpu in (True, False))
    assert [cpu.length_passes(inputs, asked) for asked in (1, 2, 8)] == [4, 2, 1]
    assert chip.length_passes(inputs, 1) == 1


def test_mediums_full_run_shards_its_state_and_no_gradient_keeps_the_attention_scores():
    import jax

    sizes = {"d_model": 1024, "encoder_ffn_dim": 4096, "decoder_ffn_dim": 4096}
    sizes |= {"encoder_attention_heads": 16, "decoder_attention_heads": 16}
    config = transformers.WhisperConfig(**sizes, encoder_layers=24, decoder_layers=24)
    with keras_internals.unallocated():
        medium = Whisper(config, prompt=[1, 2], initialise=False)
    whole, shared = (capacity.needed(medium, will_train=True, devices=n) / 2**30 for n in (1, 8))
    assert whole == pytest.approx(11.4, abs=0.1) and shared < 1.5
    assert catalogue.read_values("whisper-medium")["SHARD_WEIGHTS"] == "true"

    for for_cpu in (True, False):
        model = Whisper(transformers.WhisperConfig(**Whisper.tiny), prompt=[1, 2], for_cpu=for_cpu)
        frames = np.zeros((1, 1500, 32), "float32")
        kept = jax.eval_shape(lambda x, run=model.encoder.run: jax.vjp(run, x)[1], frames)
        assert 1500 * 32 <= max(part.size for part in jax.tree.leaves(kept)) < 1500 * 1500


def test_a_bare_model_loads_and_other_spectrograms_and_notebooks_are_refused(tmp_path):
    reference = helpers.save_reference(tmp_path, model_class="WhisperModel")
    table = helpers.load(tmp_path)[0].embedding.table.numpy()
    np.testing.assert_array_equal(table, reference.decoder.embed_tokens.weight.detach())
    with pytest.raises(InputError, match=r"a whisper model.*open 10_whisper"):
        pretrained.open_checkpoint(str(tmp_path))
    (tmp_path / "preprocessor_config.json").write_text(json.dumps({"hop_length": 320}))
    with pytest.raises(InputError, match="hop_length=320"):
        whisper.open_checkpoint(str(tmp_path))
