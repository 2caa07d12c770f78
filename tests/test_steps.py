import functools

import numpy as np
import pytest

from common import runtime
from common.errors import InputError
from tests import models, support

TRANSFORMERS = ["speech", "text_to_text", "classifier"]


@functools.cache
def plain(name):
    return models.two_steps(name)[2:]


def assert_equals_the_plain_step(name, **options):
    losses, moved = models.two_steps(name, **options)[2:]
    assert np.abs(moved).max() > 1e-3
    np.testing.assert_allclose(losses, plain(name)[0], rtol=1e-5)
    np.testing.assert_allclose(moved, plain(name)[1], atol=2e-6)


@pytest.mark.parametrize("name", models.ALL)
def test_saving_memory_changes_no_result(name, monkeypatch):
    plain(name)
    assert_equals_the_plain_step(name, rematerialise=True)
    if name in TRANSFORMERS:
        # As on a TPU: eight devices, each block keeping only what its dense layers made.
        monkeypatch.setattr(runtime, "on_cpu", lambda: False)
        with support.devices(8):
            assert_equals_the_plain_step(name, accumulation_steps=2)


def test_batch_norm_refuses_accumulation():
    with pytest.raises(InputError, match=r"Batch norm would see only a part.*REMATERIALISE"):
        models.compiled_model("motion", accumulation_steps=2)
