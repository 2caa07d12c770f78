"""The encoders against transformers. ELECTRA and DeBERTa have only random weights here."""

import json
import re

import keras
import numpy as np
import pytest
import safetensors.numpy
import sentencepiece
import torch
import transformers
from transformers.models.deberta_v2 import modeling_deberta_v2

from common import compiled
from common.errors import InputError
from common.text import encoding, lossless, roberta_pretrained
from common.text.model import CLASSIFIERS, BertClassifier, classifier, deberta
from common.text.targets import Targets
from common.text.tasks import Example
from tests import support
from tests.text import helpers

ODD = {"vocab_size": 387, "hidden_size": 21, "num_attention_heads": 3, "intermediate_size": 13}
ODD |= {"num_hidden_layers": 2, "max_position_embeddings": 40}
V3 = {  # As published, but for the sizes.
    **{"relative_attention": True, "position_buckets": 8, "max_relative_positions": -1},
    **{"norm_rel_ebd": "layer_norm", "share_att_key": True, "pos_att_type": "p2c|c2p"},
    **{"position_biased_input": False, "type_vocab_size": 0, "layer_norm_eps": 1e-7},
}
V2 = V3 | {"conv_kernel_size": 3, "conv_act": "gelu", "attention_head_size": 7}
MODERN = {"hidden_size": 18, "num_hidden_layers": 4, "local_attention": 6, "pad_token_id": 1}
MODERN |= dict.fromkeys(("bos_token_id", "eos_token_id", "cls_token_id", "sep_token_id"), 2)
BIASES = dict.fromkeys(("norm_bias", "attention_bias", "mlp_bias", "classifier_bias"), True)
TEXTS = [
    "My card never came, and I have waited since the first of May. The branch told me to phone, "
    "the phone line sent me to the app, and the app asks for a number that is printed on the very "
    "card that I lack. Meanwhile two payments have bounced, and my landlord is losing patience. "
    "Could somebody please send another one by courier?",
    "Where is the nearest cash machine?",
]
VALUES = np.float32([[0.5, 1, 0], [1, 0, 0.25], [0, 0, 0]])


def save(folder, family, head="ForSequenceClassification", **settings):
    config = getattr(transformers, f"{family}Config")(**ODD | settings)
    model = support.random_model(getattr(transformers, family + head), config, scale=0.3)
    model.save_pretrained(folder)
    lossless.for_tiny_roberta().save(folder)
    return model


@pytest.mark.parametrize(
    ("family", "settings", "problem"),
    [
        ("Bert", {}, "regression"),
        ("Electra", {"embedding_size": 10}, "multi_label"),
        pytest.param("DebertaV2", V2, "single_label", marks=pytest.mark.both_backends),
        ("DebertaV2", V3 | {"max_position_embeddings": 12}, "regression"),  # Longer than that.
        ("DistilBert", {"hidden_dim": 13}, "multi_label"),
        pytest.param(
            *("ModernBert", MODERN | {"classifier_pooling": "mean"}, "single_label"),
            marks=pytest.mark.both_backends,
        ),
        ("ModernBert", MODERN | BIASES | {"global_attn_every_n_layers": 2}, "regression"),
    ],
)
def test_logits_loss_and_gradients_match_and_go_back(tmp_path, family, settings, problem):
    problem_type = classifier.PROBLEM_TYPES[problem]
    reference = save(tmp_path, family, num_labels=3, problem_type=problem_type, **settings)
    rows = helpers.random_ids(37, 5)
    theirs, ours = helpers.as_torch(rows), helpers.as_batch(rows, 42, 3)
    if family == "DebertaV2":
        reference.deberta.embeddings.position_ids = torch.arange(64)[None]
    elif family in ("Bert", "Electra"):
        theirs["token_type_ids"] = (torch.arange(37) >= 3).long().expand(2, 37)
        ours["tokens"][:, 3:] += classifier.SECOND_TEXT
    targets = np.int32([[2], [1], [0]]) if problem == "single_label" else VALUES
    labels = torch.tensor(targets[:2])
    expected = reference(**theirs, labels=labels.long() if problem == "single_label" else labels)
    expected.loss.backward()

    checkpoint = roberta_pretrained.open_checkpoint(str(tmp_path))
    model = roberta_pretrained.build_model(checkpoint, checkpoint.targets, dropout=0)
    logits = compiled.function(model, model)(ours)
    np.testing.assert_allclose(logits[:2], expected.logits.detach(), atol=1e-4)
    assert np.ptp(logits[:2], axis=0).max() > 0.01 and np.isfinite(logits).all()

    (tmp_path / "out").mkdir()
    roberta_pretrained.export(model, checkpoint.tokenizer, tmp_path / "out")
    back = support.load_strictly(transformers.AutoModelForSequenceClassification, tmp_path / "out")
    assert back.config.problem_type == problem_type
    torch.testing.assert_close(back.state_dict(), reference.state_dict())

    links, weights = model.weight_links(), np.float32([[0.5], [0.5], [0]])
    loss, gradients = support.loss_and_gradients(model, links, ours, targets, weights)
    assert loss == pytest.approx(expected.loss.item(), rel=1e-4)
    assert len(links) == len(model.weights)
    support.assert_gradients_match(gradients, reference)


@pytest.mark.parametrize(
    ("family", "settings"),
    [("Electra", {}), ("DebertaV2", V2), ("ModernBert", MODERN | {"num_hidden_layers": 2})],
)
def test_bfloat16_stays_near_float32(tmp_path, family, settings):
    reference, rows = save(tmp_path, family, **settings), helpers.random_ids(9, 5)
    with support.bfloat16():
        model, _ = helpers.load_roberta(tmp_path)
        logits = compiled.function(model, model)(helpers.as_batch(rows, 10))
    assert logits.dtype == np.float32
    np.testing.assert_allclose(
        logits, reference(**helpers.as_torch(rows)).logits.detach(), atol=0.1
    )


@pytest.mark.parametrize("buckets", [256, -1])
def test_debertas_distances_at_the_published_size(buckets):
    rows = deberta.distance_rows(transformers.DebertaV2Config(**V3 | {"position_buckets": buckets}))
    apart, span = torch.arange(-3000, 3001), buckets if buckets > 0 else 512
    theirs = (
        modeling_deberta_v2.make_log_bucket_position(apart, span, 512) if buckets > 0 else apart
    )
    ours = rows.take(apart.numpy() + len(rows) // 2, mode="clip")
    assert ours.tolist() == (theirs.long() + span).clamp(0, 2 * span - 1).tolist()


def test_a_real_bert_matches_transformers_on_pairs_gradients_included(tmp_path):
    name, labels = "sentence-transformers/all-MiniLM-L6-v2", ["same", "other"]
    model, checkpoint = helpers.load_roberta(name, labels, dropout=0)
    model.head.kernel.assign(model.head.kernel * 50)  # A new head's logits are too small to test.
    pairs = [("A cat [SEP] sat.", "It slept on the mat all day, and then it ate."), ("Hi", "Rain?")]
    encode = encoding.for_roberta(
        checkpoint.tokenizer, checkpoint.config, Targets.of(labels), 16, paired=True
    )
    inputs = helpers.as_batch([row.tokens for row in encode([Example("", *p) for p in pairs])], 16)
    logits = compiled.function(model, model)(inputs)

    roberta_pretrained.export(model, checkpoint.tokenizer, tmp_path)
    reference = support.load_strictly(transformers.AutoModelForSequenceClassification, tmp_path)
    reference.bert = transformers.BertModel.from_pretrained(name).eval()
    options = {"padding": True, "truncation": True, "max_length": 16, "return_tensors": "pt"}
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path)(pairs, **options)
    assert theirs["token_type_ids"].any()
    expected = reference(**theirs, labels=torch.tensor([0, 1]))
    np.testing.assert_allclose(logits, expected.logits.detach(), rtol=0, atol=1e-3)
    expected.loss.backward()
    batch = inputs, np.int32([[0], [1]]), np.float32([[0.5], [0.5]])
    _, gradients = support.loss_and_gradients(model, model.weight_links(), *batch)
    support.assert_gradients_match(gradients, reference)


@pytest.mark.parametrize(
    ("family", "head", "settings", "extra"),
    [
        ("Bert", "ForPreTraining", {}, ["bert.embeddings.position_ids"]),
        ("Bert", "ForMaskedLM", {}, []),
        ("Bert", "ForTokenClassification", {"num_labels": 2}, []),
        ("Electra", "ForPreTraining", {"embedding_size": 21}, ["electra.embeddings_project.bias"]),
        ("DistilBert", "ForMaskedLM", {"hidden_dim": 13}, []),
        ("ModernBert", "ForMaskedLM", MODERN, []),
        ("ModernBert", "Model", MODERN, []),
        ("DebertaV2", "Model", V3, ["embeddings.position_embeddings.weight"]),
        (
            *("DebertaV2", "ForMaskedLM", V3),
            ["mask_predictions.dense.bias", "deberta.embeddings.word_embeddings._weight"],
        ),
    ],
)
def test_published_layouts_load_and_name_what_is_left_out(
    tmp_path, capsys, family, head, settings, extra
):
    reference = save(tmp_path, family, head, **settings).base_model
    stored = safetensors.numpy.load_file(path := tmp_path / "model.safetensors")
    if family == "Bert":  # The first BERTs' names.
        stored = {n.replace("LayerNorm.weight", "LayerNorm.gamma"): t for n, t in stored.items()}
    safetensors.numpy.save_file(stored | dict.fromkeys(extra, np.zeros(3)), path)
    model, _ = helpers.load_roberta(tmp_path, ["no", "yes"])
    printed = capsys.readouterr().out
    assert all(name in printed for name in extra) and "Newly initialised" in printed
    found = {link.name: link.to_torch(link.variable.numpy()) for link in model.weight_links()}
    for name, tensor in reference.state_dict().items():
        np.testing.assert_array_equal(found[f"{model.prefix}.{name}"], tensor)
    assert not found[f"{model.head_name}.bias"].any()


@pytest.mark.parametrize(
    "name", ["answerdotai/ModernBERT-base", "distilbert/distilbert-base-uncased"]
)
def test_real_weights_match_with_more_padding_than_a_window_holds(tmp_path, name):
    helpers.assert_real_weights_match(name, TEXTS, 104, tmp_path)


def mean(hidden, real):
    counted = keras.ops.cast(real, hidden.dtype)[..., None]
    return keras.ops.sum(hidden * counted, axis=1) / keras.ops.sum(counted, axis=1)


@pytest.mark.parametrize("way", ["instance", "class", "subclass"])
def test_a_users_pooling_gets_every_position(tmp_path, monkeypatch, way):
    reference, rows = save(tmp_path, "Bert"), helpers.random_ids(9, 5)
    theirs = helpers.as_torch(rows)
    vectors, mask = reference.bert(**theirs).last_hidden_state, theirs["attention_mask"][..., None]
    pooled = ((vectors * mask).sum(1) / mask.sum(1))[:, None]
    expected = reference.classifier(reference.bert.pooler(pooled)).detach()

    class MeanBert(BertClassifier):
        def pool(self, hidden, real):
            return mean(hidden, real)

    if way == "subclass":
        monkeypatch.setattr(roberta_pretrained, "CLASSIFIERS", [BertClassifier, MeanBert])
    model, _ = helpers.load_roberta(tmp_path)
    if way == "instance":
        model.pool = mean
    elif way == "class":
        monkeypatch.setattr(classifier.Classifier, "pool", MeanBert.pool)
    np.testing.assert_allclose(model(helpers.as_batch(rows, 12)), expected, atol=1e-4)
    hidden = np.ones((1, 7, 21), np.float32)
    assert model.blocks[-1].run(hidden, np.zeros(7, np.float32)).shape == hidden.shape


def test_the_contributors_example_is_a_whole_model(tmp_path):
    page = (support.ROOT / "CONTRIBUTING.md").read_text()
    (code,) = re.findall(r"```python\n(.*?)```", page, re.S)
    reference, rows = save(tmp_path, "Albert", embedding_size=10), helpers.random_ids(9, 5)
    listed = list(CLASSIFIERS)
    try:
        exec(code, {})
        model, checkpoint = helpers.load_roberta(tmp_path, lora_rank=2)
    finally:
        CLASSIFIERS[:] = listed
    expected = reference(**helpers.as_torch(rows)).logits.detach()
    np.testing.assert_allclose(model(helpers.as_batch(rows, 12)), expected, atol=1e-4)
    (tmp_path / "out").mkdir()
    roberta_pretrained.export(model, checkpoint.tokenizer, tmp_path / "out")
    back = support.load_strictly(transformers.AlbertForSequenceClassification, tmp_path / "out")
    torch.testing.assert_close(back.state_dict(), reference.state_dict())


def test_a_folder_with_only_a_list_of_words_is_read_as_transformers_reads_it(tmp_path):
    transformers.ElectraConfig(**ODD).save_pretrained(tmp_path)
    (tmp_path / "vocab.txt").write_text("[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\nভাল\n##ো")
    (tmp_path / "tokenizer_config.json").write_text('{"do_lower_case": false}')
    own = roberta_pretrained.open_checkpoint(str(tmp_path), pretrained=False).tokenizer
    assert own.encode(["ভালো x"]) == [[5, 6, 1]] and own.frame() == ([2], [], [3])


def test_a_deberta_with_only_spm_model_gets_the_ids_of_transformers(tmp_path):
    texts = ["the boat sails at noon", "a cat sat on the boat"]
    pieces = {
        "pad_piece": "[PAD]",
        "bos_piece": "[CLS]",
        "eos_piece": "[SEP]",
        "unk_piece": "[UNK]",
    }
    ids = {"pad_id": 0, "bos_id": 1, "eos_id": 2, "unk_id": 3, "vocab_size": 20, "minloglevel": 2}
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(texts), model_prefix=tmp_path / "spm", **pieces, **ids
    )
    transformers.DebertaV2Config(**ODD | V3).save_pretrained(tmp_path)
    own = roberta_pretrained.open_checkpoint(str(tmp_path), pretrained=False)
    encode = encoding.for_roberta(own.tokenizer, own.config, Targets.of([]), 600, paired=True)
    first, second = sentencepiece.SentencePieceProcessor(str(tmp_path / "spm.model")).encode(texts)
    assert encode([Example("", *texts)])[0].tokens == [1, *first, 2, *second, 2]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (
            {"model_type": "bert", "position_embedding_type": "relative_key"},
            "position_embedding_type",
        ),
        ({"model_type": "deberta-v2", **V3, "share_att_key": False}, "share_att_key=False"),
        ({"model_type": "deberta"}, "describes a deberta model"),
    ],
)
def test_a_form_that_would_compute_something_else_is_refused(tmp_path, settings, message):
    (tmp_path / "config.json").write_text(json.dumps(settings))
    with pytest.raises(InputError, match=message):
        roberta_pretrained.open_checkpoint(str(tmp_path))
