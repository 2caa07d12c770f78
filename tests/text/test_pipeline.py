import numpy as np
import pytest

from common import training
from common.text import batches, encoding, evaluation, generation, metrics, padding, survey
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
    writer = evaluation.Writer(
        model, checkpoint.tokenizer, encode, shapes, 24, max_tokens=4, decoding=decoding
    )
    return model, writer.evaluate(data, metrics.free_text)


def run_roberta(data):
    labels = sorted({target for _, target in ROWS})
    model, checkpoint = helpers.load_roberta("tiny", labels)
    encode = encoding.for_roberta(checkpoint.tokenizer, checkpoint.config, labels, 64, paired=False)
    shapes = fit(model, data, encode)
    return model, evaluation.Labeller(model, encode, 24).evaluate(data, shapes)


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


def test_padding_a_target_changes_neither_loss_nor_token_accuracy(tmp_path):
    data = helpers.pairs(tmp_path, [("in", "aa")])
    model, checkpoint = helpers.load_t5("tiny")
    encode = encoding.for_t5(checkpoint.tokenizer, checkpoint.config, 8, 54)
    options = {"max_tokens": 2, "decoding": generation.Decoding()}
    short, long = (
        evaluation.Writer(
            model, checkpoint.tokenizer, encode, [padding.Shape(8, length)], 2, **options
        )
        .evaluate(data, metrics.free_text)
        .metrics
        for length in (4, 54)
    )
    assert long == pytest.approx(short)
    assert short["token_accuracy"] * 4 in (0, 1, 2, 3)
