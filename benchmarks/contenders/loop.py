"""The host's share of a step: `fit` with the notebooks' callbacks, against a bare JAX loop."""

import functools
import time
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.contenders import shared
from benchmarks.contenders.shared import Round

STEP_SECONDS, STEPS, WIDTH = 0.005, 1000, 256
FEW, RESNET_50 = 8, 265  # Weights. Of ResNet-50's, 159 train and 106 are batch norm's statistics.


def prepare(data: Path, scratch: Path, weights: int) -> None:
    """Find the batch size at which a step takes about 5 ms on this machine."""
    rows = 256
    for _ in range(3):
        shared.compile_ours(model := _model(weights))
        work = shared.bare_training(model, [_batch(rows)] * 200)
        work()
        started = time.perf_counter()
        work()
        rows = max(round(rows * STEP_SECONDS * 200 / (time.perf_counter() - started) / 8), 1) * 8
    shared.save(scratch, (weights, rows))


prepare_few = functools.partial(prepare, weights=FEW)
prepare_many = functools.partial(prepare, weights=RESNET_50)


def fit(data: Path, scratch: Path) -> Round:
    """Train from arrays on the host. Each round ends with a validation and a checkpoint."""
    weights, rows = shared.load(scratch)
    batches = [_batch(rows)] * STEPS
    return shared.our_training(_model(weights), batches, STEPS, scratch, saves=True)


def bare(data: Path, scratch: Path) -> Round:
    """Call the same compiled step on a batch that is on the device already, and do nothing else."""
    weights, rows = shared.load(scratch)
    shared.compile_ours(model := _model(weights))
    return shared.bare_training(model, [_batch(rows)] * STEPS)


def _batch(rows: int) -> Any:
    inputs, targets = np.random.default_rng(0).normal(size=(2, rows, 16)).astype("float32")
    return inputs, targets, np.full(rows, 1 / rows, "float32")


def _model(weights: int) -> Any:
    shared.start()
    import keras

    from common.models import steps

    class Layers(steps.Model):
        """Four dense layers, and as many more small weights as it takes."""

        def __init__(self) -> None:
            super().__init__("layers")
            self.dense = keras.Sequential([keras.Input((16,))], name="dense")
            for units in (WIDTH, WIDTH, WIDTH, 16):
                self.dense.add(keras.layers.Dense(units, "tanh" if units == WIDTH else None))
            trained = 159 - FEW if weights == RESNET_50 else 0
            self.offsets = [
                self.add_weight((16,), "zeros", trainable=n < trained, name=f"offset_{n}")
                for n in range(weights - FEW)
            ]
            self.built = True

        def call(self, inputs: Any) -> Any:
            return self.dense(inputs) + sum(offset.value for offset in self.offsets)

        def unweighted_losses(self, inputs: Any, targets: Any, outputs: Any) -> Any:
            return keras.ops.sum((outputs - targets) ** 2, axis=1)

    return Layers()
