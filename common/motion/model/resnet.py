"""ResNet 18, 34 and 50, and the model that predicts an agent's paths from its raster."""

import math
import re
from collections.abc import Collection
from typing import Any, ClassVar

import keras
import numpy as np
from keras import ops

from common import weights
from common.errors import InputError
from common.models import architecture, backends, blocks, layers
from common.motion import cutout, loss
from common.motion.lyft.tracks import FUTURE_STEPS
from common.training.averaging import MovingAverage
from common.weights import Link

Tensor = Any
_AXES = (2, 3, 1, 0)  # (outputs, inputs, rows, columns) to (rows, columns, inputs, outputs)
_HEAD_STD = 1e-3
_FAN_METRES_A_STEP, _FAN_RADIANS = 0.5, 1.2
STEM = "resnet.embedder.embedder.convolution.weight"
_BASIC = {"layer_type": "basic", "hidden_sizes": [64, 128, 256, 512]}
_TIMM_MODELS: dict[str, dict[str, Any]] = {  # As transformers would describe them.
    "resnet18": {**_BASIC, "depths": [2, 2, 2, 2]},
    "resnet34": {**_BASIC, "depths": [3, 4, 6, 3]},
    "resnet50": {},
}
_PARTS = {"conv": "convolution", "bn": "normalization", "0": "convolution", "1": "normalization"}
_TIMM_NAME = re.compile(r"(?:layer(\d)\.(\d+)\.)?(?:(conv|bn)(\d)|downsample\.([01]))\.(\w+)")


class ConvBatchNorm(keras.layers.Layer):
    """A convolution and its batch norm, padded as PyTorch does: equally on both sides."""

    def __init__(
        self, inputs: int, outputs: int, size: int, stride: int, name: str, for_cpu: bool
    ) -> None:
        super().__init__(name=name)
        self.stride, self.margin, self.for_cpu = stride, size // 2, for_cpu
        self.kernel = self.add_weight((size, size, inputs, outputs), "zeros", name="kernel")
        with keras.name_scope(name):
            # Its statistics are those of the global batch. Only TensorFlow has to be told so.
            self.norm = keras.layers.BatchNormalization(
                momentum=0.9, epsilon=1e-5, synchronized=backends.replicas() > 1, name="norm"
            )
            self.norm.build((None, None, None, outputs))
        self.built = True

    def call(self, images: Tensor, training: bool = False) -> Tensor:
        """Map `(batch, rows, columns, inputs)` to `outputs` channels."""
        padded, size, side = _pad(images, self.margin), self.kernel.shape[0], images.shape[1]
        if self.for_cpu and side and -(-side // self.stride) < size:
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

    def weight_links(self, name: str) -> list[Link]:
        """Return its links, given its `name` in a checkpoint."""
        he_std = math.sqrt(2 / math.prod(self.kernel.shape[:3]))
        return [
            Link(f"{name}.convolution.weight", self.kernel, _AXES, he_std),
            *weights.norm(f"{name}.normalization", self.norm),
            Link(f"{name}.normalization.running_mean", self.norm.moving_mean),
            Link(f"{name}.normalization.running_var", self.norm.moving_variance),
        ]


class ResidualBlock(blocks.RematBlock):
    """Two convolutions, or three with a narrow middle, added to their own input."""

    def __init__(
        self, config: Any, inputs: int, outputs: int, stride: int, name: str, for_cpu: bool
    ) -> None:
        super().__init__(name=name)
        shapes = [(inputs, outputs, 3, stride), (outputs, outputs, 3, 1)]
        if config.layer_type == "bottleneck":
            first, second = (stride, 1) if config.downsample_in_bottleneck else (1, stride)
            narrow = outputs // 4
            shapes = [(inputs, narrow, 1, first), (narrow, narrow, 3, second)]
            shapes.append((narrow, outputs, 1, 1))
        with keras.name_scope(name):
            self.steps = [
                ConvBatchNorm(*shape, f"step_{n}", for_cpu) for n, shape in enumerate(shapes)
            ]
            self.shortcut = None
            if inputs != outputs or stride != 1:
                self.shortcut = ConvBatchNorm(inputs, outputs, 1, stride, "shortcut", for_cpu)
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

    def __init__(self, config: Any, for_cpu: bool = False) -> None:
        super().__init__(name="resnet")
        width = config.embedding_size
        self.stem = ConvBatchNorm(config.num_channels, width, 7, 2, "stem", for_cpu)
        self.stages: list[list[ResidualBlock]] = []
        for stage, (depth, size) in enumerate(zip(config.depths, config.hidden_sizes, strict=True)):
            stride = 2 if stage or config.downsample_in_first_stage else 1
            own = [ResidualBlock(config, width, size, stride, f"block_{stage}_0", for_cpu)]
            own += [
                ResidualBlock(config, size, size, 1, f"block_{stage}_{n}", for_cpu)
                for n in range(1, depth)
            ]
            self.stages.append(own)
            width = size
        self.built = True

    def call(self, images: Tensor, training: bool = False) -> Tensor:
        """Return float32 features, averaged over the image."""
        hidden = ops.relu(self.stem(images, training=training))
        hidden = ops.max_pool(_pad(hidden, 1), 3, 2, "valid")  # No zero beats a ReLU's output.
        for stage in self.stages:
            for block in stage:
                hidden = block.run(hidden, training=training)
        return ops.mean(ops.cast(hidden, "float32"), axis=(1, 2))

    def weight_links(self) -> list[Link]:
        """Return a link for every weight, batch norm's statistics included."""
        links = self.stem.weight_links("resnet.embedder.embedder")
        for stage, own in enumerate(self.stages):
            for number, block in enumerate(own):
                name = f"resnet.encoder.stages.{stage}.layers.{number}"
                for step, layer in enumerate(block.steps):
                    links += layer.weight_links(f"{name}.layer.{step}")
                if block.shortcut is not None:
                    links += block.shortcut.weight_links(f"{name}.shortcut")
        return links


class MotionModel(architecture.Architecture):
    """Predicts several paths, or modes, and how likely each is.

    The input is uint8 `(batch, channels, rows, columns)`. The output is a dict of float32
    `paths` `(batch, modes, 50, 2)`, in metres in the agent's frame, and `logits` `(batch,
    modes)`. Targets are a dict of `positions` `(batch, 50, 2)` and `availabilities` `(batch, 50)`.
    For cutout, the input is a dict of that `image` and its `patches`.

    Args:
        config: A `transformers.ResNetConfig`, with the rasters' channels as `num_channels`.
        seed: Seeds the first weights.
        initialise: False leaves the weights at zero or one, for `weights.load` to fill.
        for_cpu: Compute the same function in the form that is fast on a CPU.

    Attributes:
        average: A moving average of the weights, if `average_decay` is not 0.

    Example:
        Three paths for each of two rasters.

        >>> import transformers
        >>> config = transformers.ResNetConfig(num_channels=5, hidden_sizes=[16], depths=[1])
        >>> outputs = MotionModel(config, modes=3)(np.zeros((2, 5, 32, 32), "uint8"))
        >>> tuple(outputs["paths"].shape), tuple(outputs["logits"].shape)
        ((2, 3, 50, 2), (2, 3))
    """

    model_types: ClassVar = {"resnet": "ResNetModel"}
    supported: ClassVar = {"hidden_act": ["relu"], "model_args": [{}]}
    tiny: ClassVar = {
        "layer_type": "basic",
        "embedding_size": 8,
        "hidden_sizes": [8, 16],
        "depths": [1, 1],
    }
    left_out: ClassVar = {
        "classifier.*": "ImageNet's classes",
        "*.num_batches_tracked": "PyTorch's own step counters",
    }

    def __init__(
        self,
        config: Any,
        modes: int,
        average_decay: float = 0.0,
        *,
        seed: int = 0,
        initialise: bool = True,
        for_cpu: bool = False,
    ) -> None:
        super().__init__("motion", for_cpu=for_cpu)
        self.config, self.modes = config, modes
        self.resnet = ResNet(config, for_cpu)
        size = modes * (2 * FUTURE_STEPS + 1)
        self.head = layers.dense(
            config.hidden_sizes[-1], size, "head", for_cpu=for_cpu, dtype="float32"
        )
        self.head.bias.assign(np.concatenate([np.zeros(modes), _fan(modes).ravel()]))
        self.average = MovingAverage(self.weights, average_decay) if average_decay else None
        self.built = True
        if initialise:
            weights.initialise(self.weight_links(), seed)

    def call(self, images: Tensor, training: bool = False) -> dict[str, Tensor]:
        """Return the paths and their logits."""
        if isinstance(images, dict):
            images = cutout.blank(images["image"], images["patches"])
        if self.average is not None:
            images = self.average(images, training=training)
        # Bytes cross to the device at a quarter of the size of floats.
        scaled = ops.cast(ops.transpose(images, (0, 2, 3, 1)), self.compute_dtype) / 255
        outputs = self.head(self.resnet(scaled, training=training))
        # The head gives each step's own movement, which is about a metre however far ahead
        # it lies. Positions reach fifty times that, and would be far slower to learn.
        moves = ops.reshape(outputs[:, self.modes :], (-1, self.modes, FUTURE_STEPS, 2))
        return {"paths": ops.cumsum(moves, axis=2), "logits": outputs[:, : self.modes]}

    def unweighted_losses(self, inputs: Tensor, targets: Any, outputs: Any) -> Tensor:
        """Return each row's negative log-likelihood."""
        truth = targets["positions"], targets["availabilities"]
        return loss.nll(outputs["paths"], outputs["logits"], *truth)

    @classmethod
    def standard_settings(cls, settings: dict[str, Any]) -> dict[str, Any]:
        """Describe a ResNet of timm's as transformers would."""
        if "model_type" in settings or "architecture" not in settings:
            return settings
        if (name := str(settings["architecture"])) not in _TIMM_MODELS:
            raise InputError(
                f"MODEL's config.json has no model_type, and describes timm's {name}. Of timm's "
                f"models only {', '.join(_TIMM_MODELS)} are built. Choose another MODEL."
            )
        changes = {"model_args": settings["model_args"]} if "model_args" in settings else {}
        return {"model_type": "resnet", **_TIMM_MODELS[name], **changes}

    @classmethod
    def standard_name(cls, name: str, names: Collection[str]) -> str:
        """Name a tensor of timm or of a headless model as a transformers classifier does."""
        if name.startswith(("embedder.", "encoder.")):
            return f"resnet.{name}"
        if name.startswith("fc."):
            return name.replace("fc", "classifier.1")
        if not (match := _TIMM_NAME.fullmatch(name)):
            return name
        stage, block, kind, step, shortcut, tensor = match.groups()
        place = "embedder.embedder"
        if stage:
            part = f"layer.{int(step) - 1}" if kind else "shortcut"
            place = f"encoder.stages.{int(stage) - 1}.layers.{block}.{part}"
        return f"resnet.{place}.{_PARTS[kind or shortcut]}.{tensor}"

    def weight_links(self) -> list[Link]:
        """Return a link for every weight."""
        return self.resnet.weight_links() + weights.dense("head", self.head, _HEAD_STD)


def _pad(images: Tensor, margin: int) -> Tensor:
    return (
        ops.pad(images, [(0, 0), (margin, margin), (margin, margin), (0, 0)]) if margin else images
    )


def _fan(modes: int) -> np.ndarray:
    """Return moves `(modes, 50, 2)` that curve apart. Modes that start alike never all learn."""
    turns = np.linspace(-_FAN_RADIANS, _FAN_RADIANS, modes) if modes > 1 else np.zeros(1)
    headings = turns[:, None] * np.arange(FUTURE_STEPS) / FUTURE_STEPS
    return _FAN_METRES_A_STEP * np.stack([np.cos(headings), np.sin(headings)], axis=-1)
