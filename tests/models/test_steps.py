import dataclasses
import functools

import jax
import numpy as np
import pytest

from common import compiled, runtime
from common.errors import InputError
from tests import support, tiny_models

TRANSFORMERS = ["speech", "text_to_text", "classifier", "regressor"]


@functools.cache
def plain(name):
    return tiny_models.two_steps(name)[2:]


def assert_equals_the_plain_step(name, **options):
    losses, moved = tiny_models.two_steps(name, **options)[2:]
    assert np.abs(moved).max() > 1e-3
    np.testing.assert_allclose(losses, plain(name)[0], rtol=1e-5)
    np.testing.assert_allclose(moved, plain(name)[1], atol=2e-6)


@pytest.mark.parametrize("name", tiny_models.ALL)
def test_saving_memory_changes_no_result(name):
    plain(name)
    assert_equals_the_plain_step(name, rematerialise=True)
    if name in [*TRANSFORMERS, "whisper"]:
        # As on a TPU: eight devices, each block keeping only what its dense layers made.
        with support.devices(8):
            assert_equals_the_plain_step(name, accumulation_steps=2, for_cpu=False)


def test_batch_norm_refuses_accumulation():
    with pytest.raises(InputError, match=r"Batch norm would see only a part.*REMATERIALISE"):
        tiny_models.compiled_model("motion", accumulation_steps=2)


@pytest.mark.parametrize("name", tiny_models.ALL)
def test_a_model_keeps_the_form_that_it_was_built_in(name, monkeypatch):
    def program(for_cpu):
        model, batch = tiny_models.ALL[name](for_cpu)
        # ResNet's forms differ only where an image is smaller than a kernel.
        inputs = batch[0][..., :8, :8] if name == "motion" else batch[0]
        _, function, *arguments, _ = compiled.function(model, model).program("evaluate", inputs)
        return jax.jit(function).lower(*arguments).as_text()

    expected = program(True)
    monkeypatch.setattr(runtime, "active", dataclasses.replace(runtime.active, accelerator="tpu"))
    assert program(True) == expected != program(False)


def test_a_batch_without_sample_weight_is_refused():
    model, (inputs, targets, _) = tiny_models.compiled_model("classifier")
    with pytest.raises(InputError, match="has no sample_weight"):
        model.compute_loss(inputs, targets, np.zeros((tiny_models.ROWS, 2)))


@pytest.mark.parametrize("name", tiny_models.ALL)
def test_a_data_parallel_step_gathers_nothing(name):
    with support.devices(8):
        model, batch = tiny_models.compiled_model(name, for_cpu=False)
        step = compiled.training_step(model, batch)
        program = step.jitted.lower(step.state, compiled.distribute(batch)).compile().as_text()
    assert "all-reduce" in program and "all-gather" not in program and "all-to-all" not in program


def test_t5_looks_up_no_position_bucket():
    model, _ = tiny_models.text_to_text()
    assert "gather" not in jax.jit(lambda: model.encoder.bias(8)).lower().as_text()
