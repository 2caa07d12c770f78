import dataclasses

import jax
import pytest
import transformers

from benchmarks import tpu_report
from common import runtime
from common.errors import InputError
from common.hub import tensor_files
from common.models import capacity
from common.speech import pretrained, vocabulary
from tests import support

TOKENS = vocabulary.build(["ab"])


@pytest.fixture
def billion(tmp_path, monkeypatch):
    """XLS-R 1B's checkpoint on a mock chip. Reading its weights fails the test."""
    monkeypatch.setattr(capacity, "_limit", lambda machine: 15.75 * 2**30)
    monkeypatch.setattr(tensor_files, "read_folder", pytest.fail)
    tpu_report.config("xls-r-300m", **tpu_report.XLS_R_1B).save_pretrained(tmp_path)
    return pretrained.open_checkpoint(str(tmp_path))


def test_a_state_that_cannot_fit_stops_before_anything_is_loaded(billion):
    before = sum(array.nbytes for array in jax.live_arrays())
    advice = r"take 14.3 of a device's 15.75 GiB.*SHARD_WEIGHTS=True leaves 1.8 GiB.*LORA_RANK=16"
    with pytest.raises(InputError, match=advice):
        pretrained.build_model(billion, TOKENS, will_train=True)
    assert sum(array.nbytes for array in jax.live_arrays()) < before + 10**7


def test_sharding_and_lora_make_it_fit_as_counted_by_transformers(billion, monkeypatch):
    import torch

    billion.config.vocab_size = len(TOKENS)
    with torch.device("meta"):
        count = transformers.Wav2Vec2ForCTC(billion.config).num_parameters()
    monkeypatch.setattr(runtime, "active", dataclasses.replace(runtime.active, preflight="v5e-8"))
    billion = dataclasses.replace(billion, has_weights=False)
    with support.devices(8, sharded=True):
        model = pretrained.build_model(billion, TOKENS, will_train=True)
        assert capacity.needed(model, will_train=True) == pytest.approx(16 * count / 8, rel=1e-6)

    model = pretrained.build_model(billion, TOKENS, lora_rank=16, will_train=True)
    updates = 16 * (48 * (4 * 2 * 1280 + 2 * (1280 + 5120)) + 512 + 1280)
    expected = 4 * count + 16 * updates + 12 * 1281 * len(TOKENS)
    assert capacity.needed(model, will_train=True) == expected
