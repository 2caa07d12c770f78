"""What the encoders of notebook 05 share: their inputs, their blocks and the three losses."""

from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np
from keras import ops

from common import training, weights
from common.models import configs, layers, losses, randomness, steps
from common.weights import Link

Tensor = Any
# Added to the ids of a pair's second text, for a model that has an embedding for each segment.
SECOND_TEXT = 2**24
PROBLEM_TYPES = {  # Ours, and transformers' name for each.
    "single_label": "single_label_classification",
    "multi_label": "multi_label_classification",
    "regression": "regression",
}
BLOCK_PARTS = (
    *(f"attention.self.{name}" for name in ("query", "key", "value")),
    "attention.output.dense",
    "attention.output.LayerNorm",
    "intermediate.dense",
    "output.dense",
    "output.LayerNorm",
)


class Head(layers.Dense):
    """The last layer. It learns targets of any size as if their standard deviation were 1.

    Its weights stay in the targets' own units, so checkpoints and exports need no conversion.
    Instead the loss is divided by `scales`, and its gradients and steps are multiplied by them.

    Attributes:
        scales: One for each output, or none.
    """

    scales: tuple[float, ...] = ()

    def call(self, inputs: Tensor) -> Tensor:
        """Return `x W + b`."""
        if not self.scales:
            return super().call(inputs)

        def amplified(variable: Any) -> Tensor:
            value = ops.convert_to_tensor(variable)
            fixed = ops.stop_gradient(value)
            return fixed + (value - fixed) * np.array(self.scales, np.float32)

        return ops.matmul(inputs, amplified(self.kernel)) + amplified(self.bias)


class Classifier(steps.Model):
    """An encoder, with a head that reads the vector of a text's first token.

    Inputs are a dict of int32 `tokens` `(batch, length)` and `num_tokens` `(batch,)`. The output
    is float32 `(batch, outputs)`. Targets are int32 classes `(batch, 1)`, or for the other two
    kinds of `config.problem_type`, float32 `(batch, outputs)`. Their weights are `(batch, 1)`.

    Args:
        config: The architecture's transformers config.
        seed: Seeds the first weights and dropout.
        initialise: False leaves the weights at zero or one, for `weights.load` to fill.
        for_cpu: Compute the same function in the form that is fast on a CPU.

    Attributes:
        prefix: What the encoder's tensors start with, and the name of this Keras model.
        head_name: The last layer's name in a checkpoint.
        may_be_new: Patterns of the tensors that a checkpoint may lack, if it has no head.
        left_out: Patterns of the published tensors that a classifier has no use for.
    """

    padded = "tokens", "num_tokens"
    prefix: ClassVar[str]
    head_name: ClassVar[str]
    may_be_new: ClassVar[tuple[str, ...]] = ("classifier.*",)
    left_out: ClassVar[Mapping[str, str]]

    def __init__(
        self, config: Any, seed: int = 0, *, initialise: bool = True, for_cpu: bool = False
    ) -> None:
        super().__init__(self.prefix, for_cpu=for_cpu)
        self.check(config)
        self.config, width = config, config.hidden_size
        self.add_encoder()
        self.pooler = layers.dense(width, width, "pooler", for_cpu=for_cpu)
        self.head = Head(
            config.num_labels, kernel_initializer="zeros", name="head", dtype="float32"
        )
        self.head.build((None, width))
        self.keys = randomness.KeySource(seed)
        self.built = True
        if initialise:
            weights.initialise(self.weight_links(), seed)

    @classmethod
    def check(cls, config: Any) -> None:
        """Refuse the settings with which transformers would compute another function."""
        configs.check(config)

    @classmethod
    def max_tokens(cls, config: Any) -> int | None:
        """Return the longest input that the model has positions for, if there is a limit."""
        return config.max_position_embeddings

    @classmethod
    def has_segments(cls, config: Any) -> bool:
        """Return whether the model reads `SECOND_TEXT`."""
        return config.type_vocab_size > 1

    def add_encoder(self) -> None:
        """Make the layers below the pooler."""
        raise NotImplementedError

    def weight_links(self) -> list[Link]:
        """Return a link for every weight."""
        raise NotImplementedError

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
        return losses.cross_entropy(outputs[:, None], targets)

    def block_options(self) -> dict[str, Any]:
        """Return the arguments that all the blocks have."""
        config = self.config
        return {
            "width": config.hidden_size,
            "heads": config.num_attention_heads,
            "inner_width": config.intermediate_size,
            "activation_name": config.hidden_act,
            "epsilon": config.layer_norm_eps,
            "pre_norm": False,
            "hidden_dropout": config.hidden_dropout_prob,
            "attention_dropout": config.attention_probs_dropout_prob,
            "activation_dropout": 0.0,
            "for_cpu": self.for_cpu,
        }

    def add_bert_layers(self, embedding_size: int) -> None:
        """Make the embeddings and blocks that BERT, RoBERTa and ELECTRA have alike."""
        config, width, count = self.config, embedding_size, self.config.num_hidden_layers
        self.words = layers.Embedding(config.vocab_size, width, "words")
        self.positions = layers.Embedding(config.max_position_embeddings, width, "positions")
        self.segments = layers.Embedding(config.type_vocab_size, width, "segments")
        self.embedding_norm = layers.layer_norm(width, config.layer_norm_eps, "embedding_norm")
        self.blocks = [
            layers.EncoderBlock(
                **self.block_options(), name=f"block_{index}", first_only=index == count - 1
            )
            for index in range(count)
        ]

    def bert_links(self) -> list[Link]:
        """Link the layers of `add_bert_layers`."""
        std, name = self.config.initializer_range, f"{self.prefix}.embeddings"
        found = [
            Link(f"{name}.word_embeddings.weight", self.words.table, std=std),
            Link(f"{name}.position_embeddings.weight", self.positions.table, std=std),
            Link(f"{name}.token_type_embeddings.weight", self.segments.table, std=std),
            *weights.norm(f"{name}.LayerNorm", self.embedding_norm),
        ]
        for index, block in enumerate(self.blocks):
            found += weights.block(f"{self.prefix}.encoder.layer.{index}", block, BLOCK_PARTS, std)
        return found

    def run_blocks(self, hidden: Tensor, real: Tensor, key: randomness.Key | None) -> Tensor:
        """Return the first token's vector after the blocks, which see only the `real` places."""
        bias = layers.attention_bias(real[:, None, None, :])
        for index, block in enumerate(self.blocks):
            hidden = block.run(hidden, bias, key=randomness.fold_in(key, 3 + index))
        return hidden[:, 0]

    def head_dropout(self, values: Tensor, key: randomness.Key | None, use: int) -> Tensor:
        """Drop out at the head's rate, which is the hidden layers' unless it has its own."""
        rate = self.config.classifier_dropout
        rate = self.config.hidden_dropout_prob if rate is None else rate
        return randomness.dropout(values, rate, randomness.fold_in(key, use))
