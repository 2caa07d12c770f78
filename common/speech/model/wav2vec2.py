"""wav2vec2 with a CTC head, in both its forms.

The base form has a group norm after its first convolution and norms after each
sub-layer. The XLS-R form has a layer norm after every convolution and norms before.
In both, padding never changes a clip's logits.
"""

import math
from collections.abc import Collection
from typing import Any, ClassVar

import keras
from keras import ops

from common import weights
from common.models import (
    attention,
    keras_internals,
    layers,
    randomness,
    sharding,
)
from common.models.encoder_block import EncoderBlock
from common.speech.model import ctc, passes, spec_augment
from common.weights import Link

Tensor = Any
# PyTorch's default, which transformers uses in the feature encoder whatever the config says.
_CONVOLUTION_EPSILON = 1e-5
FULL_BATCH_SAMPLES = 246_400  # 15.4 s. A device takes longer clips fewer at a time.
POSITIONS = "wav2vec2.encoder.pos_conv_embed.conv"
_CONVOLUTION_AXES = (2, 1, 0)  # (outputs, inputs, width) to (width, inputs, outputs)
_OLD_NAMES = {
    f"{POSITIONS}.weight_g": f"{POSITIONS}.parametrizations.weight.original0",
    f"{POSITIONS}.weight_v": f"{POSITIONS}.parametrizations.weight.original1",
}
_BODY = ("feature_extractor.", "feature_projection.", "encoder.", "masked_spec_embed")
_BLOCK_PARTS = (
    *(f"attention.{name}_proj" for name in ("q", "k", "v", "out")),
    "layer_norm",
    "feed_forward.intermediate_dense",
    "feed_forward.output_dense",
    "final_layer_norm",
)


def num_frames(config: Any, num_samples: Tensor) -> Tensor:
    """Return how many frames the model makes of `num_samples`: numbers, arrays or tensors."""
    # One division for all the convolutions: a chain of seven takes TensorFlow minutes to compile.
    frames = (num_samples - min_samples(config)) // math.prod(config.conv_stride) + 1
    return (frames + abs(frames)) // 2  # max(…, 0), for every kind of argument.


def min_samples(config: Any) -> int:
    """Return the samples that one frame spans: 400 in the published models."""
    span = 1
    for kernel, stride in zip(config.conv_kernel[::-1], config.conv_stride[::-1], strict=True):
        span = (span - 1) * stride + kernel
    return span


def rows_at_once(rows: int, num_samples: int) -> int:
    """Return how many of a device's `rows` to compute at once, if they have this length.

    Attention's memory grows with the square of the length, so the rows fall by that. The result
    divides `rows`.

    Example:
        >>> [rows_at_once(16, 16_000 * seconds) for seconds in (15, 20, 30, 40, 120)]
        [16, 8, 4, 2, 1]
    """
    return passes.largest_divisor(rows, rows * FULL_BATCH_SAMPLES**2 // max(num_samples, 1) ** 2)


def adapter_width(config: Any) -> int:
    """Return the width of MMS's adapter layers, or 0. Only the XLS-R form can have any."""
    return (config.adapter_attn_dim or 0) * config.do_stable_layer_norm


class MaskedInstanceNorm(keras.layers.Layer):
    """A group norm with one channel a group, whose statistics ignore padding."""

    def __init__(self, channels: int) -> None:
        super().__init__(name="norm")
        self.gamma = self.add_weight((channels,), "ones", name="gamma", autocast=False)
        self.beta = self.add_weight((channels,), "zeros", name="beta", autocast=False)
        self.built = True

    def call(self, hidden: Tensor, lengths: Tensor) -> Tensor:
        """Normalise `(batch, time, channels)` over each row's first `lengths` steps."""
        real = ops.cast(layers.length_mask(lengths, ops.shape(hidden)[1]), "float32")[..., None]
        count = ops.maximum(ops.sum(real, axis=1, keepdims=True), 1.0)
        values = ops.cast(hidden, "float32")
        centred = (values - ops.sum(values * real, axis=1, keepdims=True) / count) * real
        variance = ops.sum(ops.square(centred), axis=1, keepdims=True) / count
        scale = ops.rsqrt(variance + _CONVOLUTION_EPSILON) * self.gamma
        return ops.cast(centred * scale + self.beta, hidden.dtype)


class FeatureEncoder(keras.layers.Layer):
    """Strided convolutions that turn samples into one vector every 20 ms."""

    def __init__(self, config: Any) -> None:
        super().__init__(name="feature_encoder")
        self.activation = layers.activation(config.feat_extract_activation)
        self.convolutions: list[keras.layers.Conv1D] = []
        self.norms: list[keras.layers.Layer] = []
        shapes = zip(config.conv_dim, config.conv_kernel, config.conv_stride, strict=True)
        for index, (channels, kernel, stride) in enumerate(shapes):
            with keras.name_scope(f"features_{index}"):
                convolution = keras.layers.Conv1D(
                    channels,
                    kernel,
                    strides=stride,
                    use_bias=config.conv_bias,
                    kernel_initializer="zeros",
                    name="convolution",
                )
                convolution.build((None, None, config.conv_dim[index - 1] if index else 1))
                self.convolutions.append(convolution)
                if config.feat_extract_norm == "layer":
                    self.norms.append(layers.layer_norm(channels, _CONVOLUTION_EPSILON, "norm"))
                elif index == 0:
                    self.norms.append(MaskedInstanceNorm(channels))
        self.built = True

    def call(self, audio: Tensor, num_samples: Tensor) -> Tensor:
        """Map `(batch, samples)` to `(batch, frames, channels)`."""
        hidden = audio[..., None]
        for index, convolution in enumerate(self.convolutions):
            hidden = convolution(hidden)
            norm = self.norms[index] if index < len(self.norms) else None
            if isinstance(norm, MaskedInstanceNorm):
                kernel, stride = convolution.kernel_size[0], convolution.strides[0]
                hidden = norm(hidden, (num_samples - kernel) // stride + 1)
            elif norm is not None:
                hidden = norm(hidden)
            hidden = self.activation(hidden)
        return hidden


class PositionalConvolution(keras.layers.Layer):
    """A wide grouped convolution that tells each frame about its neighbours."""

    def __init__(self, config: Any, for_cpu: bool) -> None:
        super().__init__(name="positions")
        self.for_cpu = for_cpu
        width, self.size = config.hidden_size, config.num_conv_pos_embeddings
        self.groups = config.num_conv_pos_embedding_groups
        self.activation = layers.activation(config.feat_extract_activation)
        # Weight norm: the kernel is trained as a direction and a magnitude.
        shape = (self.size, width // self.groups, width)
        self.direction = self.add_weight(shape, "ones", name="direction", autocast=False)
        self.magnitude = self.add_weight(
            (self.size, 1, 1), "ones", name="magnitude", autocast=False
        )
        self.bias = self.add_weight((width,), "zeros", name="bias")
        self.built = True

    def call(self, hidden: Tensor) -> Tensor:
        """Map `(batch, frames, width)` to the same shape."""
        scale = ops.rsqrt(ops.sum(ops.square(self.direction), axis=(1, 2), keepdims=True))
        kernel = ops.cast(self.direction * (scale * self.magnitude), hidden.dtype)
        if self.for_cpu:
            mixed = self._as_matmul(hidden, kernel)
        else:
            # Left to XLA, the kernel's gradient gathers the whole batch: openxla/xla#47945.
            padded = _pad_time(hidden, self.size // 2, (self.size - 1) // 2)
            mixed = keras_internals.on_own_rows(ops.conv, padded, kernel)
        return self.activation(mixed + self.bias)

    def _as_matmul(self, hidden: Tensor, kernel: Tensor) -> Tensor:
        """Convolve through a matrix product: XLA's CPU gradient of `conv` takes seconds.

        The kernel is cut into pieces of `taps` frames. Every piece meets every window of
        that many frames, and the pieces' results are shifted into place and added.
        """
        batch, frames, width = ops.shape(hidden)
        taps, channels = math.gcd(self.size, 16), width // self.groups
        padded = ops.reshape(
            _pad_time(hidden, taps - 1, taps - 1), (batch, -1, self.groups, channels)
        )
        windows = ops.stack([padded[:, at : at + frames + taps - 1] for at in range(taps)], axis=3)
        pieces = ops.reshape(kernel, (-1, taps, channels, self.groups, channels))
        products = ops.einsum("bfgti,ptigo->pbfgo", windows, pieces)
        total = 0
        for piece, product in enumerate(ops.unstack(products)):
            flat = _pad_time(ops.reshape(product, (batch, -1, width)), self.size // 2, self.size)
            start = (piece + 1) * taps - 1
            total = total + flat[:, start : start + frames]
        return total


def _pad_time(hidden: Tensor, before: int, after: int) -> Tensor:
    return ops.pad(hidden, [(0, 0), (before, after), (0, 0)])


class Wav2Vec2ForCTC(passes.SpeechModel):
    """Scores every token of the vocabulary, every 20 ms.

    Inputs are a dict of `audio`, float32 `(batch, samples)`, and `num_samples`, int32
    `(batch,)`. The output is float32 logits `(batch, frames, tokens)`. Targets are a dict
    of `labels`, int32 `(batch, length)`, and `num_labels`, int32 `(batch,)`.

    Args:
        config: A `transformers.Wav2Vec2Config`. Its `pad_token_id` is the CTC blank.
        seed: Seeds the first weights, dropout and SpecAugment.
        initialise: False leaves the weights at zero or one, for `weights.load` to fill.
        for_cpu: Compute the same function in the form that is fast on a CPU.
        language: In an MMS model, the one whose adapter layers and head are to train.

    Example:
        One second of audio gives 49 frames, each with a score for every token.

        >>> import numpy as np, transformers
        >>> config = transformers.Wav2Vec2Config(
        ...     vocab_size=5, hidden_size=48, num_hidden_layers=1, conv_dim=[8] * 7
        ... )
        >>> audio = np.random.default_rng(0).normal(size=(1, 16_000)).astype("float32")
        >>> model = Wav2Vec2ForCTC(config)
        >>> tuple(model({"audio": audio, "num_samples": np.array([16_000], "int32")}).shape)
        (1, 49, 5)
    """

    model_types: ClassVar = {"wav2vec2": "Wav2Vec2ForCTC"}
    supported: ClassVar = {
        **dict.fromkeys(("hidden_act", "feat_extract_activation"), (*layers.ACTIVATIONS,)),
        "feat_extract_norm": ["group", "layer"],
        "add_adapter": [False],  # Convolutions after the encoder. MMS's adapters are another thing.
        "is_causal": [False],
    }
    other_tasks = r"Wav2Vec2For(XVector|\w+Classification)"
    dropouts = tuple(
        f"{name}_dropout" for name in ("hidden", "attention", "activation", "feat_proj", "final")
    )
    tiny: ClassVar = {
        "hidden_size": 32,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "intermediate_size": 64,
        "conv_dim": [16] * 7,
        "num_conv_pos_embeddings": 16,
        "num_conv_pos_embedding_groups": 2,
    }
    left_out: ClassVar = {
        **dict.fromkeys(
            ("quantizer.*", "project_q.*", "project_hid.*"), "used only in pretraining"
        ),
        "wav2vec2.masked_spec_embed": "the config has no SpecAugment",
    }

    def __init__(
        self,
        config: Any,
        seed: int = 0,
        *,
        initialise: bool = True,
        for_cpu: bool = False,
        language: str = "",
    ) -> None:
        super().__init__("wav2vec2", for_cpu=for_cpu)
        self.language, self.is_frozen = language, bool(language)
        self.config = config
        width, epsilon = config.hidden_size, config.layer_norm_eps
        self.feature_encoder = FeatureEncoder(config)
        self.feature_norm = layers.layer_norm(config.conv_dim[-1], epsilon, "feature_norm")
        self.projection = layers.dense(config.conv_dim[-1], width, "projection", for_cpu=for_cpu)
        self.mask_embedding = None
        if config.mask_time_prob > 0 or config.mask_feature_prob > 0:
            self.mask_embedding = self.add_weight(
                (width,),
                "zeros",
                name="mask_embedding",
                trainable=bool(config.apply_spec_augment and config.mask_time_prob > 0),
            )
        self.positions = PositionalConvolution(config, for_cpu)
        self.encoder_norm = layers.layer_norm(width, epsilon, "encoder_norm")
        self.blocks = [
            EncoderBlock(
                width=width,
                heads=config.num_attention_heads,
                inner_width=config.intermediate_size,
                activation_name=config.hidden_act,
                epsilon=epsilon,
                pre_norm=config.do_stable_layer_norm,
                hidden_dropout=config.hidden_dropout,
                attention_dropout=config.attention_dropout,
                activation_dropout=config.activation_dropout,
                name=f"block_{index}",
                for_cpu=for_cpu,
                adapter_width=adapter_width(config),
            )
            for index in range(config.num_hidden_layers)
        ]
        self.head = layers.dense(width, config.vocab_size, "head", for_cpu=for_cpu, dtype="float32")
        self.keys = randomness.KeySource(seed)
        self.built = True
        if initialise:
            weights.initialise(self.weight_links(), seed)

    @sharding.gathering()
    def call(self, inputs: dict[str, Tensor], training: bool = False) -> Tensor:
        """Return the logits."""
        config, key = self.config, self.keys.draw(training, inputs)
        features = self.feature_encoder(inputs["audio"], inputs["num_samples"])
        frames = num_frames(config, inputs["num_samples"])
        real = layers.length_mask(frames, ops.shape(features)[1])

        hidden = self.projection(self.feature_norm(features))
        hidden = randomness.dropout(hidden, config.feat_proj_dropout, randomness.fold_in(key, 0))
        if training and config.apply_spec_augment:
            hidden = spec_augment.apply(
                hidden, frames, self.mask_embedding, config, randomness.fold_in(key, 1)
            )
        # Zeros are what the positional convolution would see past the end of a lone clip.
        hidden = ops.where(real[..., None], hidden, ops.zeros_like(hidden))
        hidden = hidden + self.positions(hidden)
        if not config.do_stable_layer_norm:
            hidden = self.encoder_norm(hidden)
        hidden = randomness.dropout(hidden, config.hidden_dropout, randomness.fold_in(key, 2))

        bias = attention.bias_of(real[:, None, None, :])
        hidden = self._through_blocks(hidden, bias, key)
        if config.do_stable_layer_norm:
            hidden = self.encoder_norm(hidden)
        return self.head(
            randomness.dropout(hidden, config.final_dropout, randomness.fold_in(key, 3))
        )

    def rows_in_a_pass(self, rows: int, num_samples: int) -> int:
        """Take fewer rows of long clips, which bounds the memory."""
        return rows_at_once(rows, num_samples)

    def unweighted_losses(self, inputs: Any, targets: Any, outputs: Tensor) -> Tensor:
        """Return each clip's CTC loss per label."""
        losses = ctc.loss(
            outputs,
            num_frames(self.config, inputs["num_samples"]),
            targets["labels"],
            targets["num_labels"],
            blank_id=self.config.pad_token_id,
        )
        return losses / ops.cast(ops.maximum(targets["num_labels"], 1), "float32")

    def custom_loss_targets(self, inputs: Any, targets: Any) -> Any:
        """Add `num_frames` to `labels` and `num_labels`, since any CTC loss needs it."""
        return {**targets, "num_frames": num_frames(self.config, inputs["num_samples"])}

    @property
    def identity(self) -> dict[str, Any]:
        """The language whose adapter trains."""
        return {"ADAPTER": self.language.lower()}

    def _through_blocks(self, hidden: Tensor, bias: Tensor, key: randomness.Key | None) -> Tensor:
        # A scan compiles sooner, but its step is slower: see `benchmarks.compile_time`.
        for index, block in enumerate(self.blocks):
            hidden = block.run(hidden, bias, key=randomness.fold_in(key, 4 + index))
        return hidden

    @classmethod
    def standard_name(cls, name: str, names: Collection[str]) -> str:
        """Return what transformers' `Wav2Vec2ForCTC` calls a tensor today."""
        name = f"wav2vec2.{name}" if name.startswith(_BODY) else name
        return _OLD_NAMES.get(name, name)

    def unfrozen_weights(self) -> list[keras.Variable]:
        """Return those of the head, and of any adapter layers."""
        return [link.variable for link in self.language_links()]

    def weight_links(self) -> list[Link]:
        """Return a link for every weight."""
        std = self.config.initializer_range
        links = []
        for index, convolution in enumerate(self.feature_encoder.convolutions):
            name = f"wav2vec2.feature_extractor.conv_layers.{index}"
            he_std = math.sqrt(2 / math.prod(convolution.kernel.shape[:2]))
            links.append(Link(f"{name}.conv.weight", convolution.kernel, _CONVOLUTION_AXES, he_std))
            if convolution.use_bias:
                links.append(Link(f"{name}.conv.bias", convolution.bias))
            if index < len(self.feature_encoder.norms):
                links += weights.norm(f"{name}.layer_norm", self.feature_encoder.norms[index])

        links += weights.norm("wav2vec2.feature_projection.layer_norm", self.feature_norm)
        projection_std = self.config.conv_dim[-1] ** -0.5
        links += weights.dense(
            "wav2vec2.feature_projection.projection", self.projection, projection_std
        )
        if self.mask_embedding is not None:
            links.append(Link("wav2vec2.masked_spec_embed", self.mask_embedding, std=std))
        name = f"{POSITIONS}.parametrizations.weight"
        links += [
            Link(f"{name}.original0", self.positions.magnitude, _CONVOLUTION_AXES),
            Link(f"{name}.original1", self.positions.direction, _CONVOLUTION_AXES, std),
            Link(f"{POSITIONS}.bias", self.positions.bias),
            *weights.norm("wav2vec2.encoder.layer_norm", self.encoder_norm),
        ]
        for index, block in enumerate(self.blocks):
            links += block.weight_links(f"wav2vec2.encoder.layers.{index}", _BLOCK_PARTS, std)
        return links + self.language_links()

    def language_links(self) -> list[Link]:
        """Link what is particular to a language: the head, and any adapter layers."""
        std, links = self.config.initializer_range, []
        for index, block in enumerate(self.blocks):
            if adapter := block.adapter:
                name = f"wav2vec2.encoder.layers.{index}.adapter_layer"
                links += weights.norm(f"{name}.norm", adapter.norm)
                links += weights.dense(f"{name}.linear_1", adapter.narrow, std)
                # At zero, a fresh adapter leaves its block as it was pretrained.
                links += weights.dense(f"{name}.linear_2", adapter.widen, None)
        return links + weights.dense("lm_head", self.head, std)
