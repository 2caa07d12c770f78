"""TensorFlow under MirroredStrategy, in a process of its own, against JAX on one device."""

import pickle

import keras
import numpy as np
import pytest

from common import compiled, runtime, tensorflow_devices
from common.errors import InputError
from tests import models, support

SAVING_MEMORY = {"accumulation_steps": 2, "rematerialise": True}
SCRIPT = """
import pickle, sys
from common import runtime
machine = runtime.setup(backend="tensorflow", cpu_devices={devices})
import keras
from common import compiled
from common.errors import InputError
from tests import test_replicas
assert machine.num_devices == compiled.replicas() == {devices}
runtime.on_cpu = lambda: {on_cpu}
found = [test_replicas.outcome(name, **options) for name, options in {cases}]
refusals = []
clipping = keras.optimizers.SGD(global_clipnorm=1)
for options in ({{"rematerialise": True}}, {{"optimizer": clipping}}):
    try:
        test_replicas.models.motion()[0].compile(**options)
    except InputError as error:
        refusals.append(str(error))
pickle.dump((found, refusals), open({path!r}, "wb"))
"""


def outcome(name, **options):
    model, batch, losses, moved = models.two_steps(name, **options)
    outputs = keras.tree.flatten(compiled.function(model, model)(batch[0]))
    real = batch[2].reshape(models.ROWS, -1).any(axis=1)
    return losses, moved, np.concatenate([each[real].ravel() for each in outputs])


@pytest.mark.parametrize(
    ("devices", "on_cpu", "cases"),
    [
        pytest.param(
            8, True, [(name, {}) for name in models.ALL], id="eight", marks=pytest.mark.slow
        ),
        pytest.param(8, True, [("motion", {})], id="batch norm"),
        pytest.param(2, True, [("speech", {})], id="ctc"),
        # As on two GPUs, where each replica's step is compiled.
        pytest.param(2, False, [("classifier", SAVING_MEMORY)], id="saving memory"),
    ],
)
def test_replicas_equal_one_device(tmp_path, devices, on_cpu, cases):
    path = tmp_path / "found"
    script = SCRIPT.format(devices=devices, on_cpu=on_cpu, cases=cases, path=str(path))
    result = support.python(script)
    assert result.returncode == 0, result.stderr[-3000:]
    found, refusals = pickle.loads(path.read_bytes())
    for (name, _), (losses, moved, outputs) in zip(cases, found, strict=True):
        expected = outcome(name)
        np.testing.assert_allclose(losses, expected[0], rtol=1e-5, err_msg=name)
        np.testing.assert_allclose(moved, expected[1], atol=1e-5, err_msg=name)
        np.testing.assert_allclose(outputs, expected[2], atol=1e-4, err_msg=name)
    assert "statistics twice" in refusals[0] and "clip each replica" in refusals[1]


def test_a_tpu_needs_tensorflows_own_runtime(monkeypatch):
    with pytest.raises(InputError, match=r"tensorflow-tpu.*BACKEND='jax'"):
        tensorflow_devices.start("tpu", 1)

    import tensorflow as tf

    calls = []
    monkeypatch.setattr(tensorflow_devices, "_has_tpu_runtime", lambda: True)
    monkeypatch.setattr(tf.distribute.cluster_resolver, "TPUClusterResolver", lambda tpu: tpu)
    monkeypatch.setattr(tf.tpu.experimental, "initialize_tpu_system", calls.append)
    monkeypatch.setattr(tf.distribute, "TPUStrategy", lambda resolver: f"strategy of {resolver}")
    monkeypatch.setattr(tf.distribute, "experimental_set_strategy", calls.append)
    assert tensorflow_devices.start("tpu", 1)[0] == "tpu"
    assert calls == ["local", "strategy of local"]


def test_several_hosts_need_jax(monkeypatch):
    monkeypatch.setenv("JAX_COORDINATOR_ADDRESS", "127.0.0.1:1")
    with pytest.raises(InputError, match=r"one host.*BACKEND='jax'"):
        tensorflow_devices.start("cpu", 1)
    with pytest.raises(InputError, match="set JAX_NUM_PROCESSES and JAX_PROCESS_ID too"):
        runtime.setup(cpu_devices=8)
