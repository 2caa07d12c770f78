"""With no arguments, transformers treats an export as the notebooks treat the model."""

import re

import numpy as np
import pytest
import torch
import transformers

from common import compiled, training
from common.errors import InputError
from common.models.generation import Generator
from common.text import (
    corpus,
    encoding,
    generation,
    problems,
    roberta_pretrained,
    survey,
    t5_pretrained,
    tasks,
)
from common.text.model import classifier
from common.training import export_check
from tests.text import helpers

BATCH = helpers.as_batch(helpers.random_ids(5, 9, 7, 3), 12)


@pytest.mark.parametrize("method", ["greedy", "beam"])
def test_generate_writes_as_long_and_in_the_same_way(tmp_path, method):
    """As in the report `t5_export_stops_at_20`, the text is longer than transformers' default."""
    helpers.save_t5(tmp_path)
    model, checkpoint = helpers.load_t5(tmp_path)
    decoding, folder = generation.Decoding(method, beams=3), tmp_path / "export"
    t5_pretrained.export(model, checkpoint.tokenizer, folder, max_tokens=33, decoding=decoding)

    (row,) = helpers.random_ids(6)
    (ours,) = Generator(model, 33, decoding)(helpers.as_batch([row], 8))
    loaded = transformers.AutoModelForSeq2SeqLM.from_pretrained(folder)
    assert loaded.generate(torch.tensor([row]))[0, 1:].tolist() == ours and len(ours) == 33
    assert t5_pretrained.generation_limit(t5_pretrained.open_checkpoint(str(folder))) == 33


@pytest.mark.parametrize(("typed", "limit"), [(16, 16), (0, 512)])
def test_a_classifiers_tokenizer_cuts_where_training_did(tmp_path, typed, limit):
    model, checkpoint = helpers.load_roberta("tiny", ["a", "b"])
    roberta_pretrained.export(model, checkpoint.tokenizer, tmp_path, {"MAX_INPUT_TOKENS": typed})
    targets = roberta_pretrained.head_of(model.config)
    encode = encoding.for_roberta(checkpoint.tokenizer, model.config, targets, typed, paired=False)
    (ours,) = encode([tasks.Example("", text := "x" * 600)])
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path)(text, truncation=True).input_ids
    assert theirs == ours.tokens and len(theirs) == limit


def test_no_target_is_cut_by_default_and_none_is_half_learned(real_data):
    task = tasks.pairs("english", "bengali")
    data = corpus.read(real_data / "en_bn/ntrex.csv", task, "TRAIN_DATA")
    checkpoint = t5_pretrained.open_checkpoint("tiny")
    sizes = np.array([len(row.targets[0].encode()) + 2 for row in data])  # A space, the end.
    for typed, limit in ((0, 1024), (300, 300)):
        encode = encoding.for_t5(checkpoint.tokenizer, checkpoint.config, 0, typed)
        found = survey.of(data, encode, training=True, max_rejected=1)
        assert found.rows == (sizes <= limit).sum()
        assert found.events["skipped: target over MAX_TARGET_TOKENS"] == (sizes > limit).sum()
        assert survey.generation_limit(found) >= sizes[sizes <= limit].max()
    encode = encoding.for_t5(checkpoint.tokenizer, checkpoint.config, 0, 2)
    with pytest.raises(InputError, match=rf"longest has {sizes.max():,} tokens.*MAX_TARGET_TOKENS"):
        survey.of(data, encode, training=True)


def regressor(folder, values):
    rows = [{"text": f"row {n}", "label": value} for n, value in enumerate(values)]
    path = helpers.write_lines(folder / "rows.jsonl", rows)
    train, valid = corpus.splits(path, path, tasks.classification("text", "label"))
    targets = problems.choose(train, valid, "label", "regression")
    return helpers.load_roberta("tiny", targets, dropout=0)


@pytest.mark.both_backends
def test_targets_of_any_size_are_learned_alike_and_exported_in_their_units(tmp_path):
    standard, results = np.array([-1.0, 1, 1, -1]), []
    for scale, mean in ((1, 0), (2e5, 3e5), (1e-4, 0)):
        values = standard * scale + mean
        model, checkpoint = regressor(tmp_path, values.tolist())
        model.compile(training.AdamW(3e-3, global_clipnorm=1), jit_compile=True)
        model.optimizer.build(model.trainable_variables)
        batch = BATCH, np.float32(values[:, None]), np.full((4, 1), 0.25, "float32")
        losses = [float(compiled.TrainingStep.of(model)(batch)["batch_loss"]) for _ in range(40)]
        roberta_pretrained.export(model, checkpoint.tokenizer, folder := tmp_path / str(scale))
        loaded = transformers.AutoModelForSequenceClassification.from_pretrained(folder)
        said = loaded(**helpers.as_torch(helpers.random_ids(5, 9, 7, 3), 1)).logits.detach()
        results.append([*losses, *(said.numpy().ravel() - mean) / scale])
    assert results[0][39] < results[0][0] / 4
    np.testing.assert_allclose(results[1:], [results[0]] * 2, atol=0.01)


def mean_pooling(self, hidden, real):
    return hidden.mean(axis=1)


@pytest.mark.parametrize("edited", [None, "the model", "its class"])
def test_an_export_that_is_another_model_is_refused(tmp_path, monkeypatch, edited):
    model, checkpoint = helpers.load_roberta("tiny", ["a", "b"], lora_rank=2)
    for weight in model.trainable_weights:  # So that LoRA has something to merge.
        weight.assign(np.random.default_rng(0).normal(0, 0.1, weight.shape).astype("float32"))
    if edited == "the model":
        model.pool = mean_pooling.__get__(model)
    elif edited:
        monkeypatch.setattr(classifier.Classifier, "pool", mean_pooling)
    roberta_pretrained.export(model, checkpoint.tokenizer, tmp_path / "model")

    def load(folder):
        assert not any(hasattr(weight.value, "devices") for weight in model.weights)
        return roberta_pretrained.load_export(folder)

    if edited:
        loader = load if edited == "the model" else roberta_pretrained.load_export
        with pytest.raises(InputError, match=r"export gives other outputs.*pooling.*checkpoints"):
            export_check.check(model, loader, BATCH, tmp_path)
    else:
        export_check.check(model, load, BATCH, tmp_path)
    assert (tmp_path / "model").exists() != (tmp_path / "outdated/model").exists() == bool(edited)
    assert all(hasattr(weight.value, "devices") for weight in model.weights)


def with_generation(folder, file="generation_config.json", **settings):
    helpers.save_t5(folder)
    if file == "config.json":
        (folder / "generation_config.json").unlink()
    helpers.edit(folder / file, **settings)
    return str(folder)


def test_a_models_own_way_of_decoding_is_used_and_exported(tmp_path):
    settings = {"num_beams": 3, "length_penalty": 2.0, "early_stopping": True, "max_length": 13}
    folder = with_generation(tmp_path / "in", decoder_start_token_id=7, **settings)
    reference = transformers.AutoModelForSeq2SeqLM.from_pretrained(folder)
    with torch.no_grad():  # So that beams end at different lengths.
        reference.shared.weight[1] = 0.9 * reference.shared.weight[265]
    reference.save_pretrained(folder)
    (model, checkpoint), decoding = helpers.load_t5(folder), t5_pretrained.choose_decoding(folder)
    limit, rows = t5_pretrained.generation_limit(checkpoint), helpers.random_ids(5, 9, 7, 3)
    ours = Generator(model, limit, decoding)(BATCH)
    t5_pretrained.export(model, checkpoint.tokenizer, tmp_path, max_tokens=limit, decoding=decoding)
    exported = transformers.AutoModelForSeq2SeqLM.from_pretrained(tmp_path)
    for theirs in (reference, exported):
        assert [theirs.generate(torch.tensor([row]))[0, 1:].tolist() for row in rows] == ours
    assert helpers.generate(reference, rows, limit, early_stopping=False) != ours
    assert t5_pretrained.choose_decoding(str(tmp_path)) == decoding
    assert t5_pretrained.choose_decoding(folder, beams=2).beams == 2
    assert t5_pretrained.choose_decoding(folder, resumed={"DECODING": "greedy"}).method == "greedy"


@pytest.mark.parametrize(
    ("file", "settings"),
    [
        ("generation_config.json", {"repetition_penalty": 2.5}),
        ("generation_config.json", {"forced_bos_token_id": 0}),
        ("generation_config.json", {"suppress_tokens": [5]}),
        ("generation_config.json", {"eos_token_id": [1, 5]}),
        ("generation_config.json", {"typical_p": 0.5, "do_sample": True}),
        ("config.json", {"no_repeat_ngram_size": 2, "num_beams": 4}),
    ],
)
def test_a_way_of_decoding_that_is_not_built_is_named(tmp_path, file, settings):
    folder = with_generation(tmp_path, file, **settings)
    with pytest.raises(InputError, match=f"/{file} has {next(iter(settings))}=") as refusal:
        t5_pretrained.choose_decoding(folder)
    method = re.search(r"DECODING='(\w+)'", str(refusal.value))[1]
    assert t5_pretrained.choose_decoding(folder, method).method == method


def test_defaults_and_the_settings_of_pipelines_change_no_decoding(tmp_path):
    defaults = {"min_length": 0, "repetition_penalty": 1.0, "bad_words_ids": None, "max_length": 20}
    folder = with_generation(tmp_path, "config.json", num_beams=1, top_p=1.0, **defaults)
    for model in (folder, "google-t5/t5-small", "tiny"):
        assert t5_pretrained.choose_decoding(model) == generation.Decoding(top_p=0.95)
    assert t5_pretrained.generation_limit(t5_pretrained.open_checkpoint(folder)) == 512
