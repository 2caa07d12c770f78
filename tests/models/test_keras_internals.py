"""Each private member that we rely on. `make test` runs this on the oldest Keras as well."""

import inspect
import itertools
import os
import tomllib

import keras
import numpy as np
import pytest
from packaging.requirements import Requirement
from packaging.version import Version

from common import compiled, training
from common.models import keras_internals, randomness, steps
from tests import support

BATCH = {"x": np.ones((4, 1), "float32")}, np.zeros(4, "float32"), np.full(4, 0.25, "float32")


class Slope(steps.Model):
    """The loss is the one weight, so each step of SGD lowers it by the learning rate."""

    def __init__(self):
        super().__init__("slope")
        self.weight = self.add_weight((), "ones", name="weight")
        self.keys = randomness.KeySource(0)
        self.built = True

    def call(self, inputs):
        return inputs["x"][:, 0] * self.weight

    def unweighted_losses(self, inputs, targets, outputs):
        return outputs


def test_this_keras_is_at_one_end_of_the_allowed_versions():
    project = tomllib.loads((support.ROOT / "pyproject.toml").read_text())["project"]
    (stated,) = (r for r in map(Requirement, project["dependencies"]) if r.name == "keras")
    bounds = {each.operator: Version(each.version) for each in stated.specifier}
    found = Version(keras.__version__)
    if os.environ.get("TPU_NOTEBOOKS_OLDEST_KERAS"):
        assert found == bounds[">="]
    else:
        assert (found.major, found.minor + 1) == bounds["<"].release


@pytest.mark.both_backends
@pytest.mark.parametrize("passes", [1, 2])
def test_a_step_logs_both_losses_and_gives_its_weights_back(passes):
    (model := Slope()).compile(keras.optimizers.SGD(0.25), accumulation_steps=passes)
    model.optimizer.build(model.trainable_variables)
    step, seen = compiled.TrainingStep.of(model), []
    for _ in range(2):
        logs = step(BATCH)
        values = logs["batch_loss"], logs["loss"], logs["learning_rate"], model.weight.numpy()
        seen.append(list(map(float, values)))
    assert seen == [[1, 1, 0.25, 0.75], [0.75, 0.875, 0.25, 0.5]]


def test_two_replicas_lose_no_batch_and_clip_the_sum_of_their_gradients():
    result = support.python(
        "from common import runtime; runtime.setup(backend='tensorflow', cpu_devices=2)\n"
        "from tests.models import test_keras_internals as test; print(*test.on_replicas())"
    )
    assert result.returncode == 0, result.stderr[-3000:]
    # The gradient 1 + 2 is clipped to 1.5. With beta_2 at 0, Adam steps by 1.5 / (1.5 + epsilon).
    assert list(map(float, result.stdout.split()[-4:])) == pytest.approx([3, 1 - 0.5] * 2)


def on_replicas():
    """Yield the loss and the weight after one step: in a run's loop, and then in Keras's."""
    for in_a_run in (True, False):
        model, (_, targets, sample_weight) = Slope(), BATCH
        options = {"beta_2": 0.0, "epsilon": 1.5, "weight_decay": 0, "global_clipnorm": 1.5}
        model.compile(training.AdamW(1.0, **options))
        model.optimizer.build(model.trainable_variables)
        inputs = ({"x": np.float32([[2], [2], [4], [4]]) * step} for step in itertools.count(1))
        batches = ((each, targets, sample_weight) for each in inputs)
        if in_a_run:
            yield float(compiled.TrainingStep.of(model)(next(batches))["loss"])
        else:
            yield model.fit(batches, steps_per_epoch=1, shuffle=False, verbose=0).history["loss"][0]
        yield model.weight.numpy()


def test_every_method_that_we_override_is_one_that_keras_calls():
    from keras.src.backend.jax import trainer as jax_trainer
    from keras.src.backend.tensorflow import optimizer, trainer
    from keras.src.optimizers import base_optimizer

    source = "".join(map(inspect.getsource, (optimizer, trainer, jax_trainer, base_optimizer)))
    kinds = keras_internals.BuiltModel, keras_internals.ReduceThenClipAdamW
    names = [n for kind in kinds for n, m in vars(kind).items() if inspect.isfunction(m)]
    assert len(names) == 6 and "self._jax_state = {" in source
    assert all(f"def {name}(" in source and f"self.{name}(" in source for name in names)


@pytest.mark.both_backends
@pytest.mark.parametrize("method", ["fit", "evaluate", "predict"])
@pytest.mark.parametrize("good_batches", [0, 3])
def test_no_error_leaves_a_model_without_weights(method, good_batches):
    def batches():
        yield from [BATCH] * good_batches
        yield from itertools.repeat(({"y": BATCH[0]["x"]}, *BATCH[1:]))

    (model := Slope()).compile(keras.optimizers.SGD(0.0))
    with pytest.raises(Exception, match=r"'x'|structure|calling Slope"):
        getattr(model, method)(
            batches(), verbose=0, **{"shuffle": False} if method == "fit" else {}
        )
    assert model.get_weights() == [1]
    assert model.train_on_batch(*BATCH, return_dict=True)["batch_loss"] == 1


def test_a_model_that_left_the_devices_trains_on():
    with support.devices(2):
        (model := Slope()).compile(keras.optimizers.SGD(0.25, momentum=0.5))
        for _ in range(2):
            model.fit((each for each in [BATCH]), steps_per_epoch=1, shuffle=False, verbose=0)
            keras_internals.move_to_host(model)
            assert all(type(each.value) is np.ndarray for each in model.optimizer.variables)
    assert model.get_weights() == [1 - 0.25 - (0.25 + 0.125)]


@pytest.mark.both_backends
def test_a_reset_optimizer_takes_its_first_step_again():
    model = Slope()
    model.compile(training.AdamW(0.1, fast_variables=[model.weight], fast_factor=3, weight_decay=0))
    for expected in (0.7, 0.4):  # Adam's first step is its rate.
        model.train_on_batch(*BATCH)
        assert model.optimizer.iterations.numpy() == 1
        assert model.weight.numpy() == pytest.approx(expected, rel=1e-4)
        assert not keras_internals.is_optimizer_outdated(model)
        model.trainable = False
        assert keras_internals.is_optimizer_outdated(model)
        model.trainable = True
        keras_internals.rebuild_optimizer(model)


def test_an_optimizer_is_described_whatever_its_schedule():
    class Mine(keras.optimizers.schedules.LearningRateSchedule):
        def __call__(self, step):
            return 0.1

    kernel, bias = keras.Variable(0.0, name="kernel"), keras.Variable(0.0, name="bias")
    (optimizer := training.AdamW(Mine(), beta_1=0.5)).build([kernel, bias])
    config = keras_internals.optimizer_config(optimizer)
    assert config["beta_1"] == 0.5 and "learning_rate" not in config
    assert [each.name for each in keras_internals.decayed_variables(optimizer)] == ["kernel"]


def test_layers_are_found_at_any_depth():
    inner = keras.layers.Dense(1)
    assert inner in keras_internals.all_layers(keras.Sequential([keras.Sequential([inner])]))


@pytest.mark.both_backends
def test_the_schedule_is_found_behind_the_rate():
    schedule = training.InverseSquareRoot(1.0, 4)
    assert keras_internals.rate_or_schedule(training.AdamW(schedule)) is schedule
    assert keras_internals.rate_or_schedule(training.AdamW(0.5)).numpy() == 0.5


@pytest.mark.both_backends
def test_a_fast_variable_is_recognised_inside_a_step():
    slow, fast = keras.Variable(0.0, name="slow"), keras.Variable(0.0, name="fast")
    optimizer = training.AdamW(0.1, fast_variables=[fast], fast_factor=3)
    optimizer.apply([keras.ops.ones(())] * 2, [slow, fast])
    # Adam's first step is its rate, whatever the gradient.
    assert [slow.numpy(), fast.numpy()] == pytest.approx([-0.1, -0.3], rel=1e-4)
