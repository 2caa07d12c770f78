"""The decoder against transformers: SmolLM2 with real weights, Qwen and Llama 3 with random."""

import json
import tracemalloc

import keras
import numpy as np
import pytest
import torch
import transformers

from common import compiled, training
from common.errors import InputError
from common.models import capacity, sharding
from common.text import encoding, roberta_pretrained
from common.text.model import llama
from common.text.targets import Targets
from common.text.tasks import Example
from tests import support
from tests.text import helpers

LABELS = ["a", "b", "c"]
LLAMA_3 = {"rope_type": "llama3", "factor": 8.0, "original_max_position_embeddings": 64}
LLAMA_3 |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "rope_theta": 500.0}
HEAD = {"head": "ForSequenceClassification", "num_labels": 3, "pad_token_id": 0}


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        pytest.param("Qwen2", {}, marks=pytest.mark.both_backends),
        ("Qwen3", {"head_dim": 10, "num_key_value_heads": 3}),
        ("Llama", {"rope_parameters": LLAMA_3, "attention_bias": True, "mlp_bias": True}),
    ],
)
def test_logits_loss_and_gradients_match_and_go_back(tmp_path, family, settings):
    reference, rows = (
        helpers.save_decoder(tmp_path, family, **HEAD, **settings),
        helpers.random_ids(37, 5),
    )
    expected = reference(**helpers.as_torch(rows), labels=torch.tensor([2, 1]))
    expected.loss.backward()

    model, checkpoint = helpers.load_roberta(tmp_path)
    forward = compiled.function(model, model)
    for length in (37, 48):  # Any bucket gives the same.
        logits = forward(batch := helpers.as_batch(rows, length, 3))
        np.testing.assert_allclose(logits[:2], expected.logits.detach(), atol=1e-4)
    assert np.ptp(logits[:2], axis=0).max() > 0.1 and np.isfinite(logits).all()

    (out := tmp_path / "out").mkdir()
    roberta_pretrained.export(model, checkpoint.tokenizer, out)
    back = support.load_strictly(transformers.AutoModelForSequenceClassification, out)
    torch.testing.assert_close(back.state_dict(), reference.state_dict())
    assert back.config.rope_parameters == reference.config.rope_parameters
    stored = json.loads((out / "config.json").read_text())
    assert stored["rope_theta"] == reference.config.rope_parameters["rope_theta"]

    links, labels = (
        model.weight_links(),
        (np.int32([[2], [1], [0]]), np.float32([[0.5], [0.5], [0]])),
    )
    loss, gradients = support.loss_and_gradients(model, links, batch, *labels)
    assert loss == pytest.approx(expected.loss.item(), rel=1e-4)
    assert len(links) == len(model.weights)
    support.assert_gradients_match(gradients, reference)


def test_smollm2_matches_transformers_gradients_included(tmp_path):
    texts = ["My card never came, and I have waited since May.", "Why?"]
    helpers.assert_real_weights_match("HuggingFaceTB/SmolLM2-135M-Instruct", texts, 16, tmp_path)


def test_llama_3s_frequencies_at_the_published_size():
    rope = LLAMA_3 | {"factor": 32.0, "original_max_position_embeddings": 8192, "rope_theta": 5e5}
    config = transformers.LlamaConfig(rope_parameters=rope, max_position_embeddings=2**17)
    theirs = transformers.models.llama.modeling_llama.LlamaRotaryEmbedding(config).inv_freq
    np.testing.assert_allclose(llama.frequencies(config), theirs, rtol=1e-5)


def predict_here_and_in_transformers(source, out, rows, labels=LABELS):
    """Return our ids and logits, having checked those of the export, padded on either side."""
    model, checkpoint = helpers.load_roberta(source, labels)
    encode = encoding.for_roberta(
        checkpoint.tokenizer, checkpoint.config, Targets.of(LABELS), 0, paired=len(rows[0]) > 1
    )
    ids = [row.tokens for row in encode([Example("", "").with_texts(row) for row in rows])]
    logits = np.asarray(model(helpers.as_batch(ids, 40)))
    out.mkdir()
    roberta_pretrained.export(model, checkpoint.tokenizer, out)
    back = support.load_strictly(transformers.AutoModelForSequenceClassification, out)
    for side in ("right", "left"):
        tokenizer = transformers.AutoTokenizer.from_pretrained(out, padding_side=side)
        batch = tokenizer(*map(list, zip(*rows, strict=True)), padding=True, return_tensors="pt")
        np.testing.assert_allclose(back(**batch).logits.detach(), logits, atol=1e-4)
    return ids, logits


@pytest.mark.parametrize("ends_text", [False, True])
def test_an_end_token_that_was_the_pad_is_pooled_here_and_in_the_export(tmp_path, ends_text):
    helpers.save_decoder(tmp_path, ends_text=ends_text, pad_token_id=0)
    rows = [("Is it so?<|end|>",), ("Is it so?",), ("No",)]
    ids, logits = predict_here_and_in_transformers(tmp_path, tmp_path / "out", rows)
    assert ids[0][-1] == 0 and np.abs(logits[0] - logits[1]).max() > 0.01


def test_a_head_that_was_trained_to_pass_over_the_end_token_still_does(tmp_path):
    reference = helpers.save_decoder(tmp_path, **HEAD)
    rows = [("Is it", " so?<|end|>"), ("Is it", " so?")]
    ids, logits = predict_here_and_in_transformers(tmp_path, tmp_path / "out", rows, None)
    assert ids[0].count(0) == 1
    np.testing.assert_allclose(
        logits, reference(**helpers.as_torch(ids)).logits.detach(), atol=1e-4
    )


def test_a_pair_has_a_separator_that_the_export_keeps(tmp_path):
    helpers.save_decoder(tmp_path)
    rows = [("ab", "c"), ("a", "bc")]
    ids, _ = predict_here_and_in_transformers(tmp_path, tmp_path / "out", rows)
    assert [row.index(0) for row in ids] == [2, 1]
    assert predict_here_and_in_transformers(tmp_path / "out", tmp_path / "again", rows)[0] == ids


@pytest.mark.both_backends
def test_under_lora_the_frozen_matrices_take_two_bytes_and_never_train(tmp_path):
    reference, rows = helpers.save_decoder(tmp_path, **HEAD), helpers.random_ids(9, 5)
    batch = helpers.as_batch(rows, 10), np.int32([[0], [1]]), np.float32([[0.5], [0.5]])
    with support.bfloat16():
        model, checkpoint = helpers.load_roberta(tmp_path, lora_rank=2)
        assert {w.dtype for w in helpers.load_roberta(tmp_path)[0].weights} == {"float32"}
    assert {w.dtype for w in helpers.load_roberta(tmp_path, lora_rank=2)[0].weights} == {"float32"}
    matrices = [weight for weight in model.non_trainable_weights if weight.ndim == 2]
    assert {weight.dtype for weight in matrices} == {"bfloat16"} and len(matrices) == 15
    assert {weight.dtype for weight in model.trainable_weights} == {"float32"}
    saved = 2 * sum(np.prod(weight.shape) for weight in matrices)
    assert capacity.needed(model, will_train=False) == 4 * model.count_params() - saved
    expected = reference(**helpers.as_torch(rows)).logits.detach()
    np.testing.assert_allclose(compiled.function(model, model)(batch[0]), expected, atol=0.15)

    model.compile(training.AdamW(0.01), jit_compile=True)
    losses = [model.train_on_batch(*batch, return_dict=True)["batch_loss"] for _ in range(8)]
    assert losses[-1] < losses[0] / 4
    (out := tmp_path / "out").mkdir()
    roberta_pretrained.export(model, checkpoint.tokenizer, out)
    back = support.load_strictly(transformers.AutoModelForSequenceClassification, out)
    expected = back(**helpers.as_torch(rows)).logits.detach()
    np.testing.assert_allclose(compiled.function(model, model)(batch[0]), expected, atol=0.15)
    with support.bfloat16():
        assert (
            sharding.bytes_per_device(roberta_pretrained.load_export(out).words.weights)
            == 2 * 263 * 36
        )

    matrices[-1].trainable = True
    model.compile(keras.optimizers.SGD(), jit_compile=True)
    with pytest.raises(InputError, match="LORA_RANK=0"):
        model.train_on_batch(*batch)


@pytest.mark.parametrize("name", ["model.safetensors", "pytorch_model.bin"])
def test_loading_holds_a_tensor_at_a_time(tmp_path, name):
    sizes = {"hidden_size": 384, "intermediate_size": 1024, "num_hidden_layers": 12}
    reference = helpers.save_decoder(tmp_path, **sizes)
    if name.endswith(".bin"):
        (tmp_path / "model.safetensors").unlink()
        torch.save(reference.bfloat16().state_dict(), tmp_path / name)
    model, checkpoint = helpers.load_roberta(tmp_path, LABELS)
    roberta_pretrained.export(model, checkpoint.tokenizer, out := tmp_path / "out")
    tracemalloc.start()
    roberta_pretrained.load_weights(model, str(out))
    tensors = checkpoint.tensors(None)
    assert all(np.isfinite(tensors[name]).all() for name in tensors)
    kept, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    # On a CPU, what is kept may be the model's own arrays.
    assert peak - kept < 4 * model.count_params() / 8
    assert sum(callable(entry) for entry in tensors._entries.values()) == len(tensors)


def test_a_head_with_no_bias_refuses_values_far_from_zero(tmp_path):
    helpers.save_decoder(tmp_path)
    near = Targets("regression", ("price",), means=(3e5,), scales=(1e5,))
    assert helpers.load_roberta(tmp_path, near)[0].head.scales == (1e5,)
    with pytest.raises(InputError, match=r"'year'.*Subtract 1990"):
        helpers.load_roberta(tmp_path, Targets("regression", ("year",), means=(1990,), scales=(9,)))
