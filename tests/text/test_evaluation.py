import numpy as np
import pytest
import transformers

from common import training
from common.text import (
    batches,
    encoding,
    evaluation,
    generation,
    metrics,
    roberta_pretrained,
    survey,
)
from common.text.targets import Targets
from common.text.tokens import padding
from tests import support
from tests.text import helpers

# A batch of 24 and a last one of 19, with uneven token counts.
ROWS = [(f"row {n} " + "x" * (n % 11), "ab"[n % 2] * (1 + n % 3 * 5)) for n in range(43)]


def fit(model, data, encode, prepare=lambda dataset: dataset):
    shapes = survey.of(data, encode, training=True).shapes(1)
    dataset = prepare(batches.for_training(data, encode, shapes, 24, rows=43, seed=0))
    optimizer = training.AdamW(training.InverseSquareRoot(1e-3, 2), global_clipnorm=1, epsilon=1e-4)
    model.compile(optimizer=optimizer, jit_compile=True)
    model.fit(dataset, steps_per_epoch=3, shuffle=False, verbose=0)
    return shapes


def run_t5(data):
    model, checkpoint = helpers.load_t5("tiny")
    encode = encoding.for_t5(checkpoint.tokenizer, checkpoint.config, 64, 64)
    shapes = fit(model, data, encode, batches.teacher_forced)
    decoding = generation.Decoding("beam", 2)
    writer = evaluation.GenerationEvaluator(
        model, checkpoint.tokenizer, encode, shapes, 24, max_tokens=4, decoding=decoding
    )
    return model, writer.evaluate(data, metrics.free_text)


def run_roberta(data):
    labels = sorted({target for _, target in ROWS})
    model, checkpoint = helpers.load_roberta("tiny", labels)
    encode = encoding.for_roberta(
        checkpoint.tokenizer, checkpoint.config, Targets.of(labels), 64, paired=False
    )
    shapes = fit(model, data, encode)
    return model, evaluation.ClassificationEvaluator(model, encode, 24).evaluate(data, shapes)


@pytest.mark.parametrize("run", [run_t5, run_roberta])
def test_8_devices_equal_one_with_a_last_batch_of_19(tmp_path, run):
    data = helpers.pairs(tmp_path, ROWS)
    one, expected = run(data)
    with support.devices(8):
        eight, found = run(data)
    assert len(eight.weights[0].value.sharding.device_set) == 8
    for ours, theirs in zip(eight.get_weights(), one.get_weights(), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-5)
    assert found.metrics == pytest.approx(expected.metrics, rel=1e-5)
    assert found.predictions["id"].tolist() == [str(number) for number in range(43)]
    assert found.predictions["prediction"].equals(expected.predictions["prediction"])


def test_one_call_classifies_a_text_of_any_length_as_transformers_does(tmp_path):
    model, checkpoint = helpers.load_roberta("tiny", labels := ["a", "b", "c"])
    roberta_pretrained.export(model, checkpoint.tokenizer, tmp_path)
    theirs = transformers.pipeline("text-classification", str(tmp_path), top_k=None)
    encode = encoding.for_roberta(
        checkpoint.tokenizer, checkpoint.config, Targets.of(labels), 64, paired=False
    )
    evaluator = evaluation.ClassificationEvaluator(model, encode, 2)
    evaluator.evaluate(helpers.pairs(tmp_path, [("x", "a"), ("y", "b")]), [padding.Shape(8, 1)])
    for text in ("short", "a text that is longer than any in validation"):
        expected = {each["label"]: each["score"] for each in theirs([text])[0]}
        assert evaluator.classify(text).to_dict() == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("length", [4, 54])
@pytest.mark.parametrize(("favourite", "right"), [("a", 2), ("padding", 0)])
def test_padding_a_target_changes_neither_loss_nor_token_accuracy(
    tmp_path, monkeypatch, length, favourite, right
):
    model, checkpoint = helpers.load_t5("tiny")
    data, tokenizer = helpers.pairs(tmp_path, [("in", "aa")]), checkpoint.tokenizer
    encode = encoding.for_t5(tokenizer, checkpoint.config, 8, 54)
    start, a, again, end = encode(data.head(1))[0].targets
    assert len({0, start, a, end}) == 4 and a == again

    # Whatever it reads, the model gives its favourite a half, and each of 383 others a 766th.
    logits = np.zeros(384, "float32")
    logits[a if favourite == "a" else 0] = np.log(383)
    monkeypatch.setattr(model, "_logits", lambda hidden, *_: 0 * hidden[..., :1] + logits)
    options = {"max_tokens": 2, "decoding": generation.Decoding()}
    shapes = [padding.Shape(8, length)]
    evaluator = evaluation.GenerationEvaluator(model, tokenizer, encode, shapes, 2, **options)
    scores = evaluator.evaluate(data, metrics.free_text).metrics
    assert scores["token_accuracy"] == right / 4
    loss = (right * np.log(2) + (4 - right) * np.log(766)) / 4
    assert scores["validation_loss"] == pytest.approx(loss, rel=1e-5)
