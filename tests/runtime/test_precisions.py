"""Which precision each chip gets, and what the three of them compute."""

import re
import types

import jax
import keras
import numpy as np
import pytest

from common import compiled, runtime
from common.errors import InputError
from common.runtime import jax_devices, precisions
from tests import tiny_models


@pytest.fixture(autouse=True)
def restored(monkeypatch):
    monkeypatch.setattr(runtime, "active", runtime.active)
    yield
    precisions.use("auto", "cpu", keras.backend.backend())


def set_up(monkeypatch, found, capability, **options):
    chip, real = types.SimpleNamespace(compute_capability=capability), jax.devices
    with monkeypatch.context() as patched:
        patched.setattr(jax_devices, "start", lambda *_: (found, "Mock chip", 1))
        patched.setattr(jax, "devices", lambda **asked: real(**asked) if asked else [chip])
        return runtime.setup(**options)


@pytest.mark.parametrize(
    ("found", "capability", "expected"),
    [
        ("tpu", None, "bfloat16"),
        ("gpu", "8.9", "bfloat16"),
        ("gpu", "10.0", "bfloat16"),
        ("gpu", "7.5", "float32"),
        ("gpu", "gfx906", "float32"),
    ],
)
def test_auto_is_bfloat16_where_the_chip_has_it(monkeypatch, capsys, found, capability, expected):
    assert set_up(monkeypatch, found, capability).precision == expected
    policy = keras.config.dtype_policy()
    assert (policy.compute_dtype, policy.variable_dtype) == (expected, "float32")
    assert ("PRECISION='float16'" in capsys.readouterr().out) == (expected == "float32")


@pytest.mark.parametrize(("asked", "is_exact"), [("float32", True), ("auto", False)])
def test_float32_by_name_is_lowered_for_a_tpu_as_float32(monkeypatch, asked, is_exact):
    set_up(monkeypatch, "tpu", None, precision="float32")
    set_up(monkeypatch, "tpu", None, precision=asked)
    model, batch = tiny_models.speech(for_cpu=False)
    program = compiled.function(model, model).program("evaluate", batch[0])
    traced = jax.jit(program.function).trace(program.state, program.batch)
    text = traced.lower(lowering_platforms=("tpu",)).as_text()
    products = re.findall(r"stablehlo\.(dot_general|convolution)(.*)", text)
    assert {kind for kind, _ in products} == {"dot_general", "convolution"}
    assert {"HIGHEST" in options for _, options in products} == {is_exact}
    assert ("bf16" in text) != is_exact


def predicted(build, precision, change=lambda model: None):
    precisions.use(precision, "cpu", keras.backend.backend())
    model, batch = build()
    change(model)
    forward = compiled.function(model, model)
    results = [keras.tree.flatten(forward(batch[0]))[0] for _ in range(2)]
    assert model.compute_dtype == precision
    return results[-1]


@pytest.mark.parametrize("name", ["speech", "classifier", "motion"])
def test_float16_predicts_nearly_as_float32_does(capsys, name):
    exact, half = (predicted(getattr(tiny_models, name), each) for each in ("float32", "float16"))
    assert 0 < np.abs(half - exact).max() < 0.02 * exact.std()
    assert "overflowed" not in capsys.readouterr().out


@pytest.mark.both_backends
def test_a_batch_that_overflows_is_predicted_again_in_float32(capsys):
    def enlarge(model):
        model.blocks[0].contract.bias.assign(1e5 * np.arange(8))  # float16 ends at 65,504.

    exact, half = (predicted(tiny_models.classifier, p, enlarge) for p in ("float32", "float16"))
    np.testing.assert_allclose(half, exact, rtol=1e-6, equal_nan=False)
    assert capsys.readouterr().out.count("predicted again in float32") == 1


def test_float16_is_refused_for_training_for_t5_and_on_a_tpu(monkeypatch):
    settings = {"PRECISION": "float16", "TRAIN_DATA": ["a.csv"], "STEPS": None, "EPOCHS": 0}
    with pytest.raises(InputError, match=r"only for predicting.*PRECISION='auto'"):
        runtime.from_parameters(settings)
    with pytest.raises(InputError, match="TPU has no float16"):
        set_up(monkeypatch, "tpu", None, precision="float16")

    assert set_up(monkeypatch, "gpu", "7.5", precision="mixed_float16").precision == "float16"
    with pytest.raises(InputError, match=r"T5's activations overflow.*PRECISION"):
        tiny_models.text_to_text()
    model, batch = tiny_models.classifier()
    model.compile("sgd")
    with pytest.raises(InputError, match=r"only predict in float16.*PRECISION"):
        model.train_on_batch(*batch)
