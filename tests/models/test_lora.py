import keras
import numpy as np
import pytest
import transformers

from common import training, weights
from common.models import keras_internals, layers, lora
from common.text import lossless, t5_pretrained
from common.training import model_state
from tests import support, tiny_models

RANK, RATE = 2, 0.05
REFERENCES = {
    "classifier": (transformers.RobertaForSequenceClassification, "classifier"),
    "decoder": (transformers.Qwen3ForSequenceClassification, "score"),
    "modern": (transformers.ModernBertForSequenceClassification, "classifier"),
    "text_to_text": (transformers.T5ForConditionalGeneration, None),
    "speech": (transformers.Wav2Vec2ForCTC, "lm_head"),
}


def without_dropout(name):
    model, batch = tiny_models.ALL[name]()
    config = model.config
    config.update({key: 0.0 for key in config.to_dict() if "dropout" in key})
    config.apply_spec_augment, config.layerdrop = False, 0.0
    form = {"own_head": False, "scaled": True} if name == "text_to_text" else {}
    return type(model)(config, **form, for_cpu=True), batch


def reference_loss(name, reference, inputs, targets, sample_weight):
    import torch
    from torch.nn import functional

    total = 0
    for row in np.flatnonzero(sample_weight.reshape(len(sample_weight), -1).any(axis=1)):
        own = {key: torch.tensor(value[row : row + 1]) for key, value in inputs.items()}
        if name == "speech":
            labels = torch.tensor(targets["labels"][row : row + 1, : targets["num_labels"][row]])
            loss = reference(own["audio"][:, : own["num_samples"]], labels=labels).loss
            loss = loss / labels.numel()
        elif name == "decoder":
            logits = reference(own["tokens"][:, : own["num_tokens"]].long()).logits
            loss = functional.cross_entropy(logits, torch.tensor(targets[row : row + 1]))
        else:
            tokens = own["tokens"][:, : own["num_tokens"]].long()
            wanted = torch.tensor(targets[row]).long()
            logits = reference(input_ids=tokens, labels=wanted[None]).logits
            loss = functional.cross_entropy(logits.flatten(0, -2), wanted, reduction="none")
        total = total + (loss * torch.tensor(sample_weight[row])).sum()
    return total


@pytest.mark.both_backends
@pytest.mark.parametrize("name", REFERENCES)
def test_one_step_and_the_merged_weights_equal_pefts(name):
    import peft
    import torch

    (kind, head), (model, batch) = REFERENCES[name], without_dropout(name)
    links = model.weight_links()
    kept = [link.variable for link in links if head and link.name.startswith(head)]
    reference = kind(model.config).eval()
    start = {link.name: link.value for link in links}
    reference.load_state_dict({key: torch.tensor(own) for key, own in start.items()}, strict=False)

    lora.train_only(model, kept, rank=RANK)
    adapted = {
        link.name.removesuffix(".weight"): link.layer
        for link in links
        if link.layer and link.layer.update is not None
    }
    options = {"target_modules": list(adapted), "modules_to_save": [head] if head else None}
    reference = peft.get_peft_model(
        reference, peft.LoraConfig(r=RANK, lora_alpha=2 * RANK, **options)
    ).eval()
    chance = np.random.default_rng(0)
    for key, layer in adapted.items():  # With B at zero, A would have no gradient to compare.
        layer.lora_kernel_b.assign(chance.normal(0, 0.1, layer.lora_kernel_b.shape))
        theirs = reference.base_model.model.get_submodule(key)
        theirs.lora_A["default"].weight.data = torch.tensor(layer.lora_kernel_a.numpy().T)
        theirs.lora_B["default"].weight.data = torch.tensor(layer.lora_kernel_b.numpy().T)
    trained = [each for each in reference.parameters() if each.requires_grad]
    assert sum(map(torch.numel, trained)) == model_state.size(model.trainable_weights) // 4
    before = {link.name: link.value for link in links}

    model.compile(keras.optimizers.SGD(RATE), jit_compile=True)
    loss = model.train_on_batch(*batch, return_dict=True)["batch_loss"]
    (expected := reference_loss(name, reference, *batch)).backward()
    torch.optim.SGD(trained, RATE).step()

    assert loss == pytest.approx(expected.item(), rel=1e-5)
    merged = reference.merge_and_unload().state_dict()
    for link in links:
        np.testing.assert_allclose(link.value, merged[link.name], atol=1e-5, err_msg=link.name)
        if not link.variable.trainable:
            assert (link.to_torch(link.variable.numpy()) == start[link.name]).all()
    assert max(np.abs(link.value - before[link.name]).max() for link in links) > 1e-3


def test_frozen_weights_keep_every_bit_in_bfloat16_and_have_no_state():
    with support.bfloat16():
        model, batch = tiny_models.classifier(for_cpu=False)
        lora.train_only(model, model.head.weights, rank=RANK)
    frozen = {weight.path: weight.numpy() for weight in model.non_trainable_weights}
    model.compile(training.AdamW(0.1, weight_decay=0.1), jit_compile=True)
    model.train_on_batch(*batch)
    assert all((each.numpy() == frozen[each.path]).all() for each in model.non_trainable_weights)
    stored = model_state.variables(model)
    assert len(stored) == 3 * len(model.trainable_weights) + 2  # The seed, and the step.

    # An update far below bfloat16's precision still reaches the export.
    (link,) = (each for each in model.weight_links() if each.layer is model.pooler)
    first = model.pooler.lora_kernel_a.numpy()
    model.pooler.update.assign(second := np.full((RANK, 8), 1e-5, np.float32))
    added = link.value.T - keras_internals.own_kernel(model.pooler).numpy()
    np.testing.assert_allclose(added, 2 * first @ second, atol=1e-7)

    weights.load([link], {link.name: (merged := link.value)}, source="another model")
    assert (link.value == merged).all()  # The update is not added a second time.


@pytest.mark.both_backends
def test_new_tokens_learn_in_a_frozen_table():
    table = layers.Embedding(6, 2, "table", range(3, 5))
    table.table.assign(whole := np.arange(12, dtype=np.float32).reshape(6, 2))
    table.update.assign(np.float32([[10, 20], [30, 40]]))
    expected = whole + np.float32([[0, 0]] * 3 + [[10, 20], [30, 40], [0, 0]])
    hidden = np.float32([[[1, -2]]])
    np.testing.assert_array_equal(table(np.arange(6)), expected)
    np.testing.assert_array_equal(table.scores(hidden), hidden @ expected.T)
    np.testing.assert_array_equal(table.merged(whole), expected)


def test_t5_with_new_tokens_exports_what_it_computes(tmp_path):
    import torch

    checkpoint = t5_pretrained.open_checkpoint("google-t5/t5-small")
    chosen = lossless.choose(checkpoint.tokenizer, ["{ক}"], "extended")
    model = t5_pretrained.build_model(checkpoint, chosen, lora_rank=RANK)
    assert model.embedding.update.shape == (len(chosen) - len(checkpoint.tokenizer), 512)
    others = [each.path for each in model.trainable_weights if "lora" not in each.path]
    assert others == ["embedding/new_rows"]
    for weight in model.trainable_weights:
        weight.assign(np.random.default_rng(0).normal(0, 0.02, weight.shape))
    t5_pretrained.export(model, chosen, tmp_path)

    ids = np.int32(chosen.encode(["{ক}"]))
    assert ids.max() >= len(checkpoint.tokenizer)
    ours = model({"tokens": ids, "num_tokens": np.int32([ids.size]), "targets": ids})
    theirs = support.load_strictly(transformers.T5ForConditionalGeneration, tmp_path)
    ids = torch.tensor(ids).long()
    np.testing.assert_allclose(ours, theirs(ids, labels=ids).logits.detach(), atol=1e-3)
