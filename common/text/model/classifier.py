"""What the models of notebook 05 share: their inputs, their pooling, a head and its losses."""

import re
from collections.abc import Collection, Mapping
from typing import Any, ClassVar

import keras
import numpy as np
from keras import ops

from common import training, weights
from common.models import (
    architecture,
    attention,
    layers,
    losses,
    randomness,
    sharding,
    shortcuts,
)

Tensor = Any
# Added to the ids of a pair's second text, for a model that has an embedding for each segment.
SECOND_TEXT = 2**24
_OLD_NAMES = {"gamma": "weight", "beta": "bias"}
PROBLEM_TYPES = {  # Ours, and transformers' name for each.
    "single_label": "single_label_classification",
    "multi_label": "multi_label_classification",
    "regression": "regression",
}


class Head(layers.Dense):
    """The last layer. It learns targets of any size as if their standard deviation were 1.

    Its weights stay in the targets' own units, so checkpoints and exports need no conversion.
    Instead the loss is divided by `scales`, and its gradients and steps are multiplied by them.

    Attributes:
        scales: One for each output, or none.
    """

    scales: tuple[float, ...] = ()

    def __init__(self, width: int, outputs: int, *, use_bias: bool = True) -> None:
        super().__init__(
            outputs, use_bias=use_bias, kernel_initializer="zeros", name="head", dtype="float32"
        )
        self.build((None, width))

    def call(self, inputs: Tensor) -> Tensor:
        """Return `x W + b`."""
        if not self.scales:
            return super().call(inputs)

        def amplified(variable: Any) -> Tensor:
            value = ops.convert_to_tensor(variable)
            fixed = ops.stop_gradient(value)
            return fixed + (value - fixed) * np.array(self.scales, np.float32)

        outputs = ops.matmul(inputs, amplified(self.kernel))
        return outputs + amplified(self.bias) if self.use_bias else outputs


def first_position(self: Any, hidden: Tensor, real: Tensor) -> Tensor:
    """Pool `(batch, positions, width)` into `(batch, width)`, given which positions are `real`."""
    return hidden[:, 0]


class Classifier(architecture.Architecture):
    """Encodes a text's tokens, pools their vectors into one, and gives that to a head.

    Inputs are a dict of int32 `tokens` `(batch, length)` and `num_tokens` `(batch,)`. The output
    is float32 `(batch, outputs)`. Targets are int32 classes `(batch, 1)`. The classes' shares, and
    the targets of any other `config.problem_type`, are float32 `(batch, outputs)`. Their weights
    are `(batch, 1)`.

    Args:
        config: The architecture's transformers config.
        seed: Seeds the first weights and dropout.
        initialise: False leaves the weights at zero or one, for `weights.load` to fill.
        for_cpu: Compute the same function in the form that is fast on a CPU.
        frozen: Only the head and LoRA's updates will train, so a large model may hold the rest in
            the precision that it computes in.

    Attributes:
        prefix: What the encoder's tensors start with, and the name of this Keras model.
        head_name: The last layer's name in a checkpoint.
        may_be_new: Patterns of the tensors that a checkpoint may lack, if it has no head.
        is_large: Whether its layers take the dtype in `storage` for their matrices.
    """

    padded = "tokens", "num_tokens"
    prefix: ClassVar[str]
    head_name: ClassVar[str] = "classifier"
    may_be_new: ClassVar[tuple[str, ...]] = ("classifier.*",)
    left_out: ClassVar[Mapping[str, str]] = {
        "*.embeddings.*_ids": "constants",
        "qa_outputs.*": "the head of another task",
    }
    is_large: ClassVar[bool] = False
    pool = first_position

    def __init__(
        self,
        config: Any,
        seed: int = 0,
        *,
        initialise: bool = True,
        for_cpu: bool = False,
        frozen: bool = False,
    ) -> None:
        super().__init__(self.prefix, for_cpu=for_cpu)
        self.check(config)
        self.config = config
        self.storage = self.compute_dtype if frozen and self.is_large else "float32"
        self.is_frozen = self.storage != "float32"
        self.add_encoder()
        self.add_head()
        self.keys = randomness.KeySource(seed)
        self.built = True
        if initialise:
            weights.initialise(self.weight_links(), seed)

    @classmethod
    def standard_name(cls, name: str, names: Collection[str]) -> str:
        """Add the prefix that a bare encoder lacks, and rename the first BERTs' layer norms."""
        name = re.sub(r"(?<=LayerNorm\.)(gamma|beta)$", lambda old: _OLD_NAMES[old[0]], name)
        has_prefix = any(other.startswith(f"{cls.prefix}.") for other in names)
        return name if has_prefix else f"{cls.prefix}.{name}"

    @classmethod
    def max_tokens(cls, config: Any) -> int | None:
        """Return the longest input that the model has positions for, if there is a limit."""
        return config.max_position_embeddings

    @classmethod
    def has_segments(cls, config: Any) -> bool:
        """Return whether the model reads `SECOND_TEXT`."""
        return False

    @classmethod
    def prepare_tokenizer(cls, config: Any, tokenizer: Any, *, has_head: bool) -> Any:
        """Return the checkpoint's tokenizer as a classifier needs it. This may change `config`."""
        return tokenizer

    def add_encoder(self) -> None:
        """Make the layers that `encode` uses, with its `words` and its `blocks` among them."""
        raise NotImplementedError

    def add_head(self) -> None:
        """Make the layers that `classify` uses: the `head`, and a dense `pooler` before it."""
        width = self.config.hidden_size
        self.pooler = layers.dense(width, width, "pooler", for_cpu=self.for_cpu)
        self.head = Head(width, self.config.num_labels)

    @sharding.gathering()
    def call(self, inputs: dict[str, Tensor], training: bool = False) -> Tensor:
        """Return the logits."""
        key, real = self.keys.draw(training, inputs), self.real_positions(inputs)
        # Any other pooling, such as a user's, may read every position.
        first_only = getattr(self.pool, "__func__", None) is first_position
        hidden = self.encode(inputs["tokens"], real, key, first_only)
        return self.classify(self.pool(hidden, real), key)

    def sparse_lookup(self, inputs: Any) -> shortcuts.Lookup | None:
        """Return the lookup of its words."""
        is_plain = type(words := getattr(self, "words", None)) is layers.Embedding
        return shortcuts.Lookup.of(words, inputs["tokens"].shape) if is_plain else None

    def real_positions(self, inputs: dict[str, Tensor]) -> Tensor:
        """Return booleans `(batch, positions)`, which are false for padding."""
        return layers.length_mask(inputs["num_tokens"], ops.shape(inputs["tokens"])[1])

    def encode(self, tokens: Tensor, real: Tensor, key: Any, first_only: bool = False) -> Tensor:
        """Return each token's vector: `(batch, positions, width)`.

        Args:
            real: From `real_positions`.
            key: The dropout key, None outside training.
            first_only: No other position will be read, so the others may be left out.
        """
        raise NotImplementedError

    def classify(self, pooled: Tensor, key: Any) -> Tensor:
        """Return the logits of `(batch, width)`."""
        raise NotImplementedError

    def places(self, tokens: Tensor) -> Tensor:
        """Return `(1, length)`: each token's row in a table of position embeddings."""
        # Padding to a multiple of 8 may reach past the last position.
        places = ops.arange(ops.shape(tokens)[1], dtype="int32")[None]
        return ops.minimum(places, self.config.max_position_embeddings - 1)

    def run_blocks(
        self, hidden: Tensor, real: Tensor, key: Any, first_only: bool = False
    ) -> Tensor:
        """Take embeddings through `EncoderBlock`s. They use the dropout keys from 3 on."""
        bias = attention.bias_of(real[:, None, None, :])
        for index, block in enumerate(self.blocks):
            is_cut = first_only and index == len(self.blocks) - 1
            hidden = block.run(
                hidden, bias, key=randomness.fold_in(key, 3 + index), first_only=is_cut
            )
        return hidden

    def unfrozen_weights(self) -> list[keras.Variable]:
        """Return those of the head, and of the dense layer before it."""
        return [*self.pooler.weights, *self.head.weights]

    def check_optimizer(self) -> None:
        """Also have the head take its steps in the units of its targets."""
        super().check_optimizer()
        scales = getattr(self.head, "scales", ())
        if scales and isinstance(self.optimizer, training.AdamW):
            self.optimizer.scale_steps(self.head.weights, scales)

    def unweighted_losses(self, inputs: Any, targets: Tensor, outputs: Tensor) -> Tensor:
        """Return each row's cross-entropy, or the mean of its binary ones, or its squared error."""
        if self.config.problem_type == PROBLEM_TYPES["regression"]:
            scales = np.array(getattr(self.head, "scales", ()) or 1, np.float32)
            errors = (outputs - targets) / scales
            return ops.mean(ops.square(errors), axis=1, keepdims=True)
        if self.config.problem_type == PROBLEM_TYPES["multi_label"]:
            return ops.mean(ops.softplus(outputs) - outputs * targets, axis=1, keepdims=True)
        if "float" in str(targets.dtype) and targets.shape[-1] != 1:
            return -ops.sum(targets * ops.log_softmax(outputs), axis=1, keepdims=True)
        return losses.cross_entropy(outputs[:, None], targets)
