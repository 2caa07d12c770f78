import numpy as np
import pytest
import torch
import transformers

from common import compiled
from common.text import roberta_pretrained
from tests import support
from tests.text import helpers

TEXTS = ["My card has not arrived.", "Why was <pad> I charged twice for one transfer?", "Hi"]


@pytest.mark.both_backends
def test_the_real_checkpoint_matches_transformers_and_its_pipeline(tmp_path):
    name, labels = "distilbert/distilroberta-base", ["card", "fee", "অন্য"]
    model, checkpoint = helpers.load_roberta(name, labels)
    model.head.kernel.assign(model.head.kernel * 50)  # A new head's logits are too small to test.
    rows = checkpoint.tokenizer.original(TEXTS).input_ids
    logits = compiled.function(model, model)(helpers.as_batch(rows, 32, 4))[:3]

    roberta_pretrained.export(model, checkpoint.tokenizer, tmp_path)
    reference = support.load_strictly(transformers.RobertaForSequenceClassification, tmp_path)
    reference.roberta = transformers.RobertaModel.from_pretrained(name).eval()
    with torch.no_grad():
        expected = reference(**helpers.as_torch(rows, fill=1)).logits
    np.testing.assert_allclose(logits, expected, rtol=0, atol=1e-3)
    verdicts = transformers.pipeline("text-classification", str(tmp_path))(TEXTS)
    assert [each["label"] for each in verdicts] == [labels[at] for at in logits.argmax(1)]
    scores = [each["score"] for each in verdicts]
    np.testing.assert_allclose(scores, expected.softmax(1).amax(1), atol=1e-4)


@pytest.mark.both_backends
def test_loss_and_gradients_match_transformers_despite_padding_and_filler(tmp_path):
    reference = helpers.save_roberta(tmp_path, "XLMRoberta", num_labels=3, layer_norm_eps=1e-4)
    rows = helpers.random_ids(512, 4)
    expected = reference(**helpers.as_torch(rows, fill=1), labels=torch.tensor([2, 1])).loss
    expected.backward()

    model, checkpoint = helpers.load_roberta(tmp_path, dropout=0)
    links = model.weight_links()
    targets, weights = np.array([[2], [1], [0]], "int32"), np.array([[0.5], [0.5], [0]], "float32")
    inputs = helpers.as_batch(rows, 512, 3)
    loss, gradients = support.loss_and_gradients(model, links, inputs, targets, weights)
    assert checkpoint.labels == ("0", "1", "2")
    assert loss == pytest.approx(expected.item(), rel=1e-5)
    assert len(links) == len(model.weights)
    support.assert_gradients_match(gradients, reference)
    roberta_pretrained.export(model, checkpoint.tokenizer, tmp_path)
    support.load_strictly(transformers.XLMRobertaForSequenceClassification, tmp_path)


@pytest.mark.parametrize(
    ("head", "message"),
    [
        ("ForMaskedLM", "Left out (used only in pretraining): lm_head"),
        ("Model", "Left out (the classifier has its own): roberta.pooler"),
        ("ForSequenceClassification", "Newly initialised (new labels): classifier.out_proj.bias"),
    ],
)
def test_what_is_new_or_left_out_is_printed(tmp_path, capsys, head, message):
    helpers.save_roberta(tmp_path, head=head)
    helpers.load_roberta(tmp_path, ["no", "yes"])
    assert message in capsys.readouterr().out
