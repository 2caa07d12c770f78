"""A loss that is given to `compile`, against the model's own and against PyTorch."""

import keras
import numpy as np
import pytest
import torch
from keras import ops

from common import compiled
from common.errors import InputError
from common.models import losses
from common.motion import loss as motion_loss
from common.speech.model import ctc_loss
from tests import tiny_models


def per_label_ctc(targets, logits):
    parts = (targets[name] for name in ("num_frames", "labels", "num_labels"))
    count = ops.cast(ops.maximum(targets["num_labels"], 1), "float32")
    return ctc_loss(logits, *parts, blank_id=0) / count


OWN = {
    "speech": per_label_ctc,
    "text_to_text": lambda targets, logits: losses.cross_entropy(logits, targets),
    "classifier": lambda targets, logits: losses.cross_entropy(logits, targets[:, 0]),
    "motion": lambda targets, outputs: motion_loss.nll(**outputs, **targets),
}


def one_step(name, loss=None, **options):
    model, batch = tiny_models.ALL[name]()
    start = model.get_weights()
    model.compile(keras.optimizers.SGD(1e-3), loss, **options)
    model.optimizer.build(model.trainable_variables)
    value = float(compiled.TrainingStep.of(model)(batch)["batch_loss"])
    moves = zip(model.weights, start, strict=True)
    return value, np.concatenate([(w.numpy() - old).ravel() for w, old in moves if w.trainable])


@pytest.mark.both_backends
@pytest.mark.parametrize("name", OWN)
def test_three_times_the_models_own_loss_takes_three_times_its_step(name):
    value, moved = one_step(name)
    passes = 1 if name == "motion" else 2
    tripled = one_step(name, lambda *both: 3 * OWN[name](*both), accumulation_steps=passes)
    assert tripled[0] == pytest.approx(3 * value, rel=1e-5)
    np.testing.assert_allclose(tripled[1], 3 * moved, rtol=1e-3, atol=1e-6)
    assert np.abs(moved).max() > 1e-5


@pytest.mark.both_backends
@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("length", [0, 3])
def test_a_keras_loss_on_ids_equals_pytorchs_whatever_the_padding_holds(seed, length):
    chance = np.random.default_rng(seed)
    rows, classes = chance.integers(2, 6, 2)
    ids = chance.integers(classes, size=(rows, length or 1)).astype("int32")
    logits = chance.normal(size=(*ids.shape, classes)).astype("float32")
    real = chance.random(ids.shape) < 0.7
    real[0, 0] = True
    logits[~real] = np.nan
    weights = np.float32(real / real.sum())
    pair = torch.tensor(logits[real]), torch.tensor(ids[real]).long()
    for loss, smoothing in [
        (keras.losses.SparseCategoricalCrossentropy(from_logits=True), 0),
        (keras.losses.CategoricalCrossentropy(from_logits=True, label_smoothing=0.2), 0.2),
    ]:
        outputs = logits if length else logits[:, 0]
        values = losses.apply_custom(loss, *map(ops.convert_to_tensor, (ids, outputs, weights)))
        expected = torch.nn.functional.cross_entropy(*pair, label_smoothing=smoothing)
        assert float(ops.sum(values * weights)) == pytest.approx(expected.item(), rel=1e-5)


def test_a_loss_alone_keeps_the_optimizer():
    model = tiny_models.classifier()[0]
    model.compile(optimizer := keras.optimizers.SGD(0.5))
    model.compile(loss=OWN["classifier"])
    assert model.optimizer is optimizer and model.custom_loss is OWN["classifier"]


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("classifier", {"loss": "sparse_categorical_crossentropy"}, "from_logits=True"),
        ("classifier", {"loss": keras.losses.BinaryCrossentropy()}, "from_logits=True"),
        ("classifier", {"loss": keras.losses.Huber(reduction="sum")}, "always averaged"),
        ("classifier", {"loss": ["mse"]}, "not one function"),
        ("classifier", {"loss": lambda y, z: ops.mean(z)}, r"shape \(\).*take no mean"),
        ("classifier", {"loss": lambda y, z: z[:, 0] * y}, r"shape \(16, 16\).*\[16, 1\]"),
        ("speech", {"loss": keras.losses.CTC()}, "dict of labels"),
        ("classifier", {"metrics": ["accuracy"]}, "would ignore metrics.*evaluate"),
        ("classifier", {"loss_weights": [2]}, "would ignore loss_weights"),
        ("classifier", {"steps_per_execution": 4}, "would ignore steps_per_execution"),
    ],
)
def test_what_would_be_ignored_or_misread_is_refused(name, options, message):
    with pytest.raises(InputError, match=message):
        one_step(name, **options)
