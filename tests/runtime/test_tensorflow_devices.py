"""TensorFlow under MirroredStrategy, in a process of its own, against JAX on one device."""

import pickle
from unittest import mock

import keras
import numpy as np
import pytest

from common import compiled, runtime
from common.errors import InputError
from common.runtime import hardware, tensorflow_devices
from tests import support, tiny_models

SAVING_MEMORY = {"accumulation_steps": 2, "rematerialise": True}
SCRIPT = """
import pickle, sys
from common import runtime
machine = runtime.setup(backend="tensorflow", cpu_devices={devices})
import keras
from common import compiled
from common.errors import InputError
from tests.runtime import test_tensorflow_devices as test
assert machine.num_devices == compiled.replicas() == {devices}
runtime.on_cpu = lambda: {on_cpu}
found = [test.outcome(name, for_cpu={on_cpu}, **options) for name, options in {cases}]
refusals = []
clipping = keras.optimizers.SGD(global_clipnorm=1)
for options in ({{"rematerialise": True}}, {{"optimizer": clipping}}):
    try:
        test.tiny_models.motion()[0].compile(**options)
    except InputError as error:
        refusals.append(str(error))
pickle.dump((found, refusals), open({path!r}, "wb"))
"""


def outcome(name, **options):
    model, batch, losses, moved = tiny_models.two_steps(name, **options)
    outputs = keras.tree.flatten(compiled.function(model, model)(batch[0]))
    real = batch[2].reshape(tiny_models.ROWS, -1).any(axis=1)
    return losses, moved, np.concatenate([each[real].ravel() for each in outputs])


@pytest.mark.parametrize(
    ("devices", "on_cpu", "cases"),
    [
        pytest.param(
            8, True, [(name, {}) for name in tiny_models.ALL], id="eight", marks=pytest.mark.slow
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


def test_a_tpu_needs_tensorflows_own_runtime():
    with pytest.raises(InputError, match=r"tensorflow-tpu.*BACKEND='jax'"):
        tensorflow_devices.start("tpu", 1)


@pytest.mark.parametrize("accelerator", ["tpu", "auto"])
def test_a_mock_tpu_is_started_once_and_its_chips_are_counted(tmp_path, monkeypatch, accelerator):
    import tensorflow as tf

    (info := tmp_path / "tensorflow_tpu-2.20.0.dist-info").mkdir()
    (info / "METADATA").write_text("Name: tensorflow-tpu\nVersion: 2.20.0\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(hardware, "tpu_devices", lambda: ["/dev/accel0"] * (accelerator == "auto"))

    def stand_in(owner, name, **behaviour):  # It takes only the real one's arguments.
        monkeypatch.setattr(
            owner, name, fake := mock.create_autospec(getattr(owner, name), **behaviour)
        )
        return fake

    def make_strategy(found):
        initialise.assert_called_once_with(found)
        return mock.Mock(num_replicas_in_sync=8)

    strategies = [tf.distribute.get_strategy()]
    resolver = stand_in(tf.distribute.cluster_resolver, "TPUClusterResolver")
    initialise = stand_in(tf.tpu.experimental, "initialize_tpu_system")
    stand_in(tf.distribute, "TPUStrategy", side_effect=make_strategy)
    monkeypatch.setattr(tf.distribute, "experimental_set_strategy", strategies.append)
    monkeypatch.setattr(tf.distribute, "has_strategy", lambda: len(strategies) > 1)
    monkeypatch.setattr(tf.distribute, "get_strategy", lambda: strategies[-1])
    for _ in range(2):  # Initialising again would wipe the chips' memory.
        assert tensorflow_devices.start(accelerator, 1) == ("tpu", "TPU", 8)
    resolver.assert_called_once_with(tpu="local")  # Any other name is looked up in the cloud.
    initialise.assert_called_once_with(resolver.return_value)


def test_several_hosts_need_jax(monkeypatch):
    monkeypatch.setenv("JAX_COORDINATOR_ADDRESS", "127.0.0.1:1")
    with pytest.raises(InputError, match=r"one host.*BACKEND='jax'"):
        tensorflow_devices.start("cpu", 1)
    with pytest.raises(InputError, match="set JAX_NUM_PROCESSES and JAX_PROCESS_ID too"):
        runtime.setup(cpu_devices=8)
