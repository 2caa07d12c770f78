"""ResNet 18, 34 and 50, and the model that predicts an agent's paths from its raster."""

from typing import Any

import keras
from keras import ops

from common import compiled, layers, runtime, steps, training
from common.averaging import MovingAverage
from common.motion import loss
from common.motion.tracks import FUTURE_STEPS

Tensor = Any


class Convolution(keras.layers.Layer):
    """A convolution and its batch norm, padded as PyTorch does: equally on both sides."""

    def __init__(self, inputs: int, outputs: int, size: int, stride: int, name: str) -> None:
        super().__init__(name=name)
        self.stride, self.margin = stride, size // 2
        self.kernel = self.add_weight((size, size, inputs, outputs), "zeros", name="kernel")
        with keras.name_scope(name):
            # Its statistics are those of the global batch. Only TensorFlow has to be told so.
            self.norm = keras.layers.BatchNormalization(
                momentum=0.9, epsilon=1e-5, synchronized=compiled.replicas() > 1, name="norm"
            )
            self.norm.build((None, None, None, outputs))
        self.built = True

    def call(self, images: Tensor, training: bool = False) -> Tensor:
        """Map `(batch, rows, columns, inputs)` to `outputs` channels."""
        padded, size, side = _pad(images, self.margin), self.kernel.shape[0], images.shape[1]
        if runtime.on_cpu() and side and -(-side // self.stride) < size:
            # When the output is smaller than the kernel, XLA's CPU `conv` is 50 times slower.
            rows, columns = images.shape[1:3]
            windows = [
                padded[:, row : row + rows : self.stride, column : column + columns : self.stride]
                for row in range(size)
                for column in range(size)
            ]
            matrix = ops.reshape(self.kernel, (-1, self.kernel.shape[-1]))
            convolved = ops.matmul(ops.concatenate(windows, axis=-1), matrix)
        else:
            convolved = ops.conv(padded, self.kernel, self.stride, "valid")
        return self.norm(convolved, training=training)


class Block(steps.Block):
    """Two convolutions, or three with a narrow middle, added to their own input."""

    is_transformer = False

    def __init__(self, config: Any, inputs: int, outputs: int, stride: int, name: str) -> None:
        super().__init__(name=name)
        shapes = [(inputs, outputs, 3, stride), (outputs, outputs, 3, 1)]
        if config.layer_type == "bottleneck":
            first, second = (stride, 1) if config.downsample_in_bottleneck else (1, stride)
            narrow = outputs // 4
            shapes = [(inputs, narrow, 1, first), (narrow, narrow, 3, second)]
            shapes.append((narrow, outputs, 1, 1))
        with keras.name_scope(name):
            self.steps = [Convolution(*shape, f"step_{n}") for n, shape in enumerate(shapes)]
            self.shortcut = None
            if inputs != outputs or stride != 1:
                self.shortcut = Convolution(inputs, outputs, 1, stride, "shortcut")
        self.built = True

    def call(self, images: Tensor, training: bool = False) -> Tensor:
        """Return the block's output."""
        hidden = self.steps[0](images, training=training)
        for step in self.steps[1:]:
            hidden = step(ops.relu(hidden), training=training)
        if self.shortcut is not None:
            images = self.shortcut(images, training=training)
        return ops.relu(hidden + images)


class ResNet(keras.Model):
    """Maps images `(batch, rows, columns, channels)` to features `(batch, width)`.

    Args:
        config: A `transformers.ResNetConfig`.
    """

    def __init__(self, config: Any) -> None:
        super().__init__(name="resnet")
        width = config.embedding_size
        self.stem = Convolution(config.num_channels, width, 7, 2, "stem")
        self.stages: list[list[Block]] = []
        for stage, (depth, size) in enumerate(zip(config.depths, config.hidden_sizes, strict=True)):
            stride = 2 if stage or config.downsample_in_first_stage else 1
            blocks = [Block(config, width, size, stride, f"block_{stage}_0")]
            blocks += [Block(config, size, size, 1, f"block_{stage}_{n}") for n in range(1, depth)]
            self.stages.append(blocks)
            width = size
        self.built = True

    def call(self, images: Tensor, training: bool = False) -> Tensor:
        """Return float32 features, averaged over the image."""
        hidden = ops.relu(self.stem(images, training=training))
        hidden = ops.max_pool(_pad(hidden, 1), 3, 2, "valid")  # No zero beats a ReLU's output.
        for blocks in self.stages:
            for block in blocks:
                hidden = block.run(hidden, training=training)
        return ops.mean(ops.cast(hidden, "float32"), axis=(1, 2))


class MotionModel(steps.Model):
    """Predicts several paths, or modes, and how likely each is.

    The input is uint8 `(batch, channels, rows, columns)`. The output is a dict of float32
    `paths` `(batch, modes, 50, 2)`, in metres in the agent's frame, and `logits` `(batch,
    modes)`. Targets are a dict of `positions` `(batch, 50, 2)` and `availabilities` `(batch, 50)`.

    Attributes:
        average: A moving average of the weights, if `average_decay` is not 0.
    """

    def __init__(self, config: Any, modes: int, average_decay: float = 0.0) -> None:
        super().__init__(name="motion")
        self.config, self.modes = config, modes
        self.resnet = ResNet(config)
        size = modes * (2 * FUTURE_STEPS + 1)
        self.head = layers.dense(config.hidden_sizes[-1], size, "head", dtype="float32")
        self.average = MovingAverage(self.weights, average_decay) if average_decay else None
        self.batch_loss = training.BatchLoss()
        self.built = True

    def call(self, images: Tensor, training: bool = False) -> dict[str, Tensor]:
        """Return the paths and their logits."""
        if self.average is not None:
            images = self.average(images, training=training)
        # Bytes cross to the device at a quarter of the size of floats.
        scaled = ops.cast(ops.transpose(images, (0, 2, 3, 1)), self.compute_dtype) / 255
        outputs = self.head(self.resnet(scaled, training=training))
        # The head gives each step's own movement, which is about a metre however far ahead
        # it lies. Positions reach fifty times that, and would be far slower to learn.
        moves = ops.reshape(outputs[:, self.modes :], (-1, self.modes, FUTURE_STEPS, 2))
        return {"paths": ops.cumsum(moves, axis=2), "logits": outputs[:, : self.modes]}

    def compute_loss(
        self,
        x: Any = None,
        y: Any = None,
        y_pred: Any = None,
        sample_weight: Tensor = None,
        training: bool = True,
    ) -> Tensor:
        """Return the NLL, summed with weights that add up to 1 over the batch."""
        losses = loss.nll(y_pred["paths"], y_pred["logits"], y["positions"], y["availabilities"])
        return self.batch_loss.record(ops.sum(losses * sample_weight))


def _pad(images: Tensor, margin: int) -> Tensor:
    return (
        ops.pad(images, [(0, 0), (margin, margin), (margin, margin), (0, 0)]) if margin else images
    )
