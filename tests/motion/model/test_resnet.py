import itertools

import keras
import numpy as np
import pandas as pd
import pytest
import torch
import transformers
from torch.nn import functional

from common import callbacks, compiled, runs, weights
from common.hub import tensor_files
from common.motion import data, evaluation, loss, pretrained
from common.motion.lyft import metrics
from common.motion.model import resnet
from tests import support
from tests.motion import helpers
from tests.resumable import DEFAULTS


def timm_features(tensors, images):
    """ResNet-18 in PyTorch, straight from timm's own tensor names."""
    state = {name: torch.tensor(tensor) for name, tensor in tensors.items()}

    def unit(x, conv, norm, stride=1):
        kernel = state[f"{conv}.weight"]
        x = functional.conv2d(x, kernel, stride=stride, padding=kernel.shape[-1] // 2)
        parts = ("running_mean", "running_var", "weight", "bias")
        return functional.batch_norm(x, *(state[f"{norm}.{part}"] for part in parts))

    x = functional.max_pool2d(unit(images, "conv1", "bn1", 2).relu(), 3, 2, 1)
    for stage, block in itertools.product(range(1, 5), range(2)):
        at, stride = f"layer{stage}.{block}", 1 + (stage > 1 and block == 0)
        y = unit(unit(x, f"{at}.conv1", f"{at}.bn1", stride).relu(), f"{at}.conv2", f"{at}.bn2")
        x = unit(x, f"{at}.downsample.0", f"{at}.downsample.1", 2) if stride == 2 else x
        x = (x + y).relu()
    return x.mean((2, 3))


def build(name="tiny", **options):
    return pretrained.build_model(pretrained.open_checkpoint(str(name)), helpers.SMALL, **options)


@pytest.fixture(scope="module")
def source():
    return data.open_splits(
        [], helpers.SCENES / "validate.zarr", fallback=helpers.SMALL, stride=60
    )[1]


@pytest.mark.both_backends
@pytest.mark.parametrize(
    ("name", "size"), [("timm/resnet18.a1_in1k", 63), ("microsoft/resnet-50", 224)]
)
def test_features_match_pytorch_before_widening(name, size):
    checkpoint = pretrained.open_checkpoint(name)
    model, tensors = resnet.ResNet(checkpoint.config), checkpoint.tensors(None)
    links = model.weight_links()
    weights.load(links, tensors, source=name, left_out=checkpoint.kind.left_out)
    assert len(links) == len(model.weights)

    images = torch.rand(2, 3, size, size, generator=torch.Generator().manual_seed(0))
    with torch.no_grad():
        if name.startswith("timm"):
            expected = timm_features(tensor_files.read_folder(checkpoint.folder), images)
        else:
            expected = transformers.ResNetModel.from_pretrained(name)(images).pooler_output[
                ..., 0, 0
            ]
    found = compiled.function(model, model)(images.permute(0, 2, 3, 1).numpy())
    np.testing.assert_allclose(found, expected, rtol=0, atol=1e-3)


def test_resnet_34_has_its_published_size(tmp_path):
    (tmp_path / "config.json").write_text('{"architecture": "resnet34"}')
    model = resnet.ResNet(pretrained.open_checkpoint(str(tmp_path), pretrained=False).config)
    assert sum(np.prod(w.shape) for w in model.trainable_weights) == 21_797_672 - 513_000


def test_widening_keeps_the_response_to_a_repeated_image():
    chance = np.random.default_rng(0)
    kernel, image = (torch.tensor(chance.normal(size=(n, 3, 7, 7))) for n in (4, 2))
    wide = torch.tensor(pretrained.widen(kernel.numpy(), 25))
    repeated = image.repeat(1, 9, 1, 1)[:, -25:]
    torch.testing.assert_close(functional.conv2d(repeated, wide), functional.conv2d(image, kernel))


@pytest.mark.both_backends
def test_gradients_match_pytorch_through_batch_norm(tmp_path, source):
    config = transformers.ResNetConfig(
        embedding_size=8, hidden_sizes=[16, 16, 32, 32], depths=[1] * 4
    )
    support.random_model(transformers.ResNetForImageClassification, config).save_pretrained(
        tmp_path
    )
    model, (images, targets, sample_weight) = (
        build(tmp_path),
        data.as_training_batch(data.spread(source, 16)),
    )
    pretrained.export(model, tmp_path)
    reference = transformers.ResNetModel.from_pretrained(tmp_path).double().train()

    features = reference(torch.tensor(images).double() / 255).pooler_output[..., 0, 0]
    outputs = features @ torch.tensor(model.head.kernel.numpy()).double()
    outputs = outputs + torch.tensor(model.head.bias.numpy())
    errors = (
        outputs[:, 3:].reshape(-1, 3, 50, 2).cumsum(2) - torch.tensor(targets["positions"])[:, None]
    )
    squares = (errors.square().sum(3) * torch.tensor(targets["availabilities"])[:, None]).sum(2)
    expected = -(outputs[:, :3].log_softmax(1) - squares / 2).logsumexp(1).mean()
    expected.backward()

    found, gradients = support.loss_and_gradients(
        model, model.weight_links(), images, targets, sample_weight
    )
    assert found == pytest.approx(expected.item(), rel=1e-5)
    gradients = {name.removeprefix("resnet."): value for name, value in gradients.items()}
    support.assert_gradients_match(gradients, reference)


@pytest.mark.both_backends
@pytest.mark.parametrize("seed", range(3))
def test_the_loss_is_finite_for_a_kilometre_and_for_no_confidence(seed):
    chance = np.random.default_rng(seed)
    paths = chance.normal(0, 1000, (8, 3, 50, 2)).astype("float32")
    truth, seen = np.zeros((8, 50, 2), "float32"), (chance.random((8, 50)) < 0.7).astype("float32")
    paths[:, 0] = 0  # The only good mode, and it is given no chance.
    logits = np.tile(np.float32([-np.inf, 0, 0]), (8, 1))
    expected = metrics.score(paths, np.tile([0, 0.5, 0.5], (8, 1)), truth, seen)["nll"]
    assert np.isfinite(expected).all()
    np.testing.assert_allclose(loss.nll(paths, logits, truth, seen), expected, rtol=1e-5)


def test_8_devices_equal_one_batch_norm_included(source):
    def run():
        model = build()
        model.compile(optimizer=keras.optimizers.SGD(1e-4), jit_compile=True)
        with data.for_training(source, 16, 0) as batches:
            model.fit(batches, steps_per_epoch=3, shuffle=False, verbose=0)
        return model, evaluation.Evaluator(model, 16).evaluate(source)

    one, expected = run()
    with support.devices(8):
        eight, found = run()
    assert len(eight.weights[0].value.sharding.device_set) == 8
    assert one.resnet.stem.norm.moving_mean.numpy().any()
    for ours, theirs in zip(eight.get_weights(), one.get_weights(), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-5)
    assert found.metrics["examples"] % 8
    assert found.metrics == pytest.approx(expected.metrics, rel=1e-4)
    assert found.predictions["id"].equals(expected.predictions["id"])


@pytest.mark.both_backends
def test_the_moving_average_is_scored_and_exported_while_training_goes_on(tmp_path, source):
    def train(model, average, *fit_callbacks):
        model.compile(optimizer=keras.optimizers.SGD(1e-4), jit_compile=True)
        folder = tmp_path if average else tmp_path / "plain"
        run = runs.Run(
            model,
            DEFAULTS | {"OUTPUT_DIR": str(folder), "STEPS": 3, "EVALUATE_EVERY": 1},
            rows=8,
            batch_size=8,
            must_match={},
            evaluate=lambda: callbacks.Evaluation({"error": 1}, pd.DataFrame()),
            export=lambda folder: pretrained.export(model, folder),
            higher_is_better=False,
            average=average,
        )
        run.begin()
        batches = [data.as_training_batch(data.spread(source, 8))] * 3
        model.fit(batches, callbacks=fit_callbacks, **run.fit_options)
        run.restore_best()

    def snapshot(batch, logs=None):
        seen.append([link.variable.numpy() for link in plain.weight_links()])

    with support.bfloat16():
        plain, averaged, seen = build(modes=2), build(modes=2, average_decay=0.15), []
        train(plain, None, keras.callbacks.LambdaCallback(on_train_batch_begin=snapshot))
        snapshot(3)
        train(averaged, averaged.average)
    reopened = build(tmp_path / "model")
    assert reopened.modes == 2
    for model in (averaged, reopened):
        for link, *steps in zip(model.weight_links(), *seen, strict=True):
            expected = 0.15 * (0.15 * (0.1 * steps[0] + 0.9 * steps[1]) + 0.85 * steps[2])
            expected += 0.85 * steps[3]
            np.testing.assert_allclose(
                link.variable.numpy(), expected, atol=1e-6, err_msg=link.name
            )
