"""Whisper in every size: a log-mel spectrogram, an encoder that hears it, and a decoder."""

from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any, ClassVar, NamedTuple

import keras
import numpy as np
from keras import ops

from common import weights
from common.models import (
    attention,
    backends,
    blocks,
    keras_internals,
    layers,
    losses,
    randomness,
    sharding,
)
from common.models.attention import KeysAndValues
from common.speech import audio
from common.speech.model import passes, spec_augment
from common.weights import Link

Tensor = Any
EMBEDDINGS, HEAD = "model.decoder.embed_tokens.weight", "proj_out.weight"
HOP, SPAN = 160, 400  # A column of the spectrogram every 10 ms, each from 25 ms of audio.
FRAME_SAMPLES = 2 * HOP  # The encoder halves the columns.
_DECADES = 8  # Whatever is 80 dB below a row's loudest counts as silence.


def window_samples(config: Any) -> int:
    """Return the length to which every row is padded: 30 s, in all published models."""
    return config.max_source_positions * FRAME_SAMPLES


def log_mel(samples: Tensor, bins: int = 80) -> Tensor:
    """Turn `(batch, samples)` into Whisper's float32 input, `(batch, samples / 160, bins)`."""
    import librosa

    def power_of(samples: Tensor, taper: Tensor) -> Tensor:
        columns = samples.shape[1] // HOP
        padded = ops.pad(samples, [(0, 0), (SPAN // 2, 2 * HOP - SPAN // 2)], mode="reflect")
        hops = ops.reshape(padded, (-1, columns + 2, HOP))
        # Shifted copies, since a TPU is slow at gathering overlapping spans.
        spans = ops.concatenate([hops[:, at : at + columns] for at in range(3)], axis=-1)
        real, imaginary = ops.rfft(spans[..., :SPAN] * taper)
        return real * real + imaginary * imaginary

    taper = librosa.filters.get_window("hann", SPAN).astype(np.float32)
    filters = librosa.filters.mel(sr=audio.SAMPLE_RATE, n_fft=SPAN, n_mels=bins)
    # Left to itself, XLA has every device transform all rows.
    power = keras_internals.on_own_rows(power_of, samples, taper)
    with backends.highest_precision():
        logs = ops.log10(ops.maximum(ops.matmul(power, filters.T), 1e-10))
    return (ops.maximum(logs, ops.max(logs, axis=(1, 2), keepdims=True) - _DECADES) + 4) / 4


def sinusoids(shape: Sequence[int], dtype: Any = None) -> np.ndarray:
    """Return the encoder's fixed positions, `(frames, width)`."""
    angles = np.outer(np.arange(shape[0]), np.geomspace(1, 1e-4, shape[1] // 2))
    return np.hstack([np.sin(angles), np.cos(angles)]).astype(np.float32)


class AudioMemory(NamedTuple):
    """What the decoder reads at every step.

    Attributes:
        sources: The encoder's result, as each block's keys and values.
    """

    sources: list[KeysAndValues]

    def of_rows(self, take: Callable[[Tensor], Tensor]) -> "AudioMemory":
        """Return the memory of the rows that `take` picks out of a tensor."""
        return keras.tree.map_structure(take, self)


class WhisperBlock(blocks.RematBlock):
    """Self-attention, then in the decoder attention to the audio, then a feed-forward network."""

    def __init__(self, config: Any, name: str, stack: str, *, for_cpu: bool) -> None:
        super().__init__(name, saves_only_dense=not for_cpu, autocast=False)
        heads = getattr(config, f"{stack}_attention_heads")
        shared = {"width": config.d_model, "output_dropout": config.dropout, "for_cpu": for_cpu}
        attending: Callable[[str], Any] = partial(
            attention.Attention,
            norm=_norm,
            heads=heads,
            head_size=config.d_model // heads,
            biased=("query", "values", "output"),
            dropout=config.attention_dropout,
            **shared,
        )
        with keras.name_scope(name):
            self.self_attention = attending("self_attention")
            self.cross_attention: Any = attending("cross_attention") if stack == "decoder" else None
            self.feed_forward = layers.FeedForward(
                _norm,
                inner_width=getattr(config, f"{stack}_ffn_dim"),
                activation_name=config.activation_function,
                gating="none",
                inner_dropout=config.activation_dropout,
                **shared,
            )
        self.built = True

    def call(
        self,
        hidden: Tensor,
        bias: Tensor | None = None,
        encoded: Tensor | None = None,
        key: randomness.Key | None = None,
    ) -> Tensor:
        """Map `(batch, positions, width)` to the same shape."""
        hidden += self.self_attention(hidden, bias, key=randomness.fold_in(key, 0))
        source = self.cross_attention and self.cross_attention.project(encoded)
        return self.after_self_attention(hidden, source, key)

    def after_self_attention(self, hidden: Tensor, source: Any, key: Any = None) -> Tensor:
        """Do the rest of the block, given the audio's keys and values."""
        if listen := self.cross_attention:
            hidden += listen.mix(listen.norm(hidden), source, None, key=randomness.fold_in(key, 1))
        return hidden + self.feed_forward(hidden, key=randomness.fold_in(key, 2))

    def weight_links(self, name: str, std: float) -> list[Link]:
        """Link it to the checkpoint's layer called `name`."""
        links = weights.norm(f"{name}.final_layer_norm", self.feed_forward.norm)
        links += weights.dense(f"{name}.fc1", self.feed_forward.expand, std)
        links += weights.dense(f"{name}.fc2", self.feed_forward.contract, std)
        kinds = {"self_attn": self.self_attention, "encoder_attn": self.cross_attention}
        for kind, layer in kinds.items():
            if layer:
                links += weights.norm(f"{name}.{kind}_layer_norm", layer.norm)
                parts = layer.to_query, layer.to_keys, layer.to_values, layer.to_output
                for part, dense in zip(("q", "k", "v", "out"), parts, strict=True):
                    links += weights.dense(f"{name}.{kind}.{part}_proj", dense, std)
        return links


class Convolutions(keras.layers.Layer):
    """Two convolutions, which turn each 20 ms of the spectrogram into one frame."""

    def __init__(self, config: Any) -> None:
        super().__init__(name="feature_encoder")
        convolution = partial(keras.layers.Conv1D, config.d_model, 3, kernel_initializer="zeros")
        self.parts = [convolution(strides=stride, name=f"conv{stride}") for stride in (1, 2)]
        with keras.name_scope(self.name):
            for part, inputs in zip(self.parts, (config.num_mel_bins, config.d_model), strict=True):
                part.build((None, None, inputs))
        self.built = True

    def call(self, hidden: Tensor) -> Tensor:
        """Map `(batch, columns, bins)` to `(batch, columns / 2, width)`."""
        for part in self.parts:
            # With a stride of 2, Keras's "same" would pad only the end.
            hidden = layers.activation("gelu")(part(ops.pad(hidden, [(0, 0), (1, 1), (0, 0)])))
        return hidden


class Stack(keras.layers.Layer):
    """The encoder or the decoder: positions, blocks and a last norm."""

    def __init__(self, config: Any, name: str, *, for_cpu: bool) -> None:
        super().__init__(name=name, autocast=False)
        is_decoder, self.dropout = name == "decoder", config.dropout
        length = config.max_target_positions if is_decoder else config.max_source_positions
        self.positions = self.add_weight(
            (length, config.d_model),
            "zeros" if is_decoder else sinusoids,
            trainable=is_decoder,
            name="positions",
            autocast=False,
        )
        with keras.name_scope(name):
            self.blocks = [
                WhisperBlock(config, f"block_{index}", name, for_cpu=for_cpu)
                for index in range(getattr(config, f"{name}_layers"))
            ]
            self.norm = _norm(config.d_model, "norm")
        self.built = True

    def placed(self, hidden: Tensor) -> Tensor:
        """Add to `(batch, positions, width)` what tells each position from the others."""
        positions = ops.convert_to_tensor(self.positions)[: ops.shape(hidden)[1]]
        return ops.cast(ops.cast(hidden, "float32") + positions, self.compute_dtype)

    def run(self, hidden: Tensor, *context: Tensor, key: randomness.Key | None = None) -> Tensor:
        """Map `(batch, positions, width)` to the same shape. The blocks get the `context`."""
        hidden = randomness.dropout(self.placed(hidden), self.dropout, randomness.fold_in(key, 0))
        for index, block in enumerate(self.blocks, 1):
            hidden = block.run(hidden, *context, key=randomness.fold_in(key, index))
        return self.norm(hidden)


class Whisper(passes.SpeechModel):
    """Scores every token at each place of a transcript, given the audio and the tokens before it.

    Inputs are a dict of float32 `audio` `(batch, 480000)`, padded with zeros, and int32
    `num_samples` `(batch,)` and `targets` `(batch, length)`. The output is float32
    `(batch, length, tokens)`. An optional `opening` `(batch,)` takes the place of the prompt's last
    token: a row with timestamps has its first time there, and not `<|notimestamps|>`.

    Args:
        config: A `transformers.WhisperConfig`.
        prompt: The tokens that it puts before every transcript, in training and in generation.
        seed: Seeds the first weights and dropout.
        initialise: False leaves the weights at zero or one, for `weights.load` to fill.
        for_cpu: Compute the same function in the form that is fast on a CPU.
        new_tokens: Those whose embeddings get an update of their own, which can learn faster.

    Example:
        >>> import numpy as np, transformers
        >>> model = Whisper(transformers.WhisperConfig(**Whisper.tiny), prompt=[1001, 1002])
        >>> np.asarray(model.decoder_input({"targets": np.int32([[5, 9, 1000]])})).tolist()
        [[1001, 1002, 5, 9]]
    """

    model_types: ClassVar = {"whisper": "WhisperForConditionalGeneration"}
    supported: ClassVar = {
        "activation_function": [*layers.ACTIVATIONS],
        "is_encoder_decoder": [True],
        "tie_word_embeddings": [True],
        "is_causal": [],
    }
    other_tasks = r"WhisperFor(AudioClassification|CausalLM)"
    dropouts = ("dropout", "attention_dropout", "activation_dropout")
    tiny: ClassVar = {
        "vocab_size": 1112,
        "d_model": 32,
        **dict.fromkeys(("encoder_layers", "decoder_attention_heads", "decoder_layers"), 2),
        "encoder_attention_heads": 1,
        **dict.fromkeys(("encoder_ffn_dim", "decoder_ffn_dim"), 64),
        **dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"), 1000),
        "decoder_start_token_id": 1001,
    }

    def __init__(
        self,
        config: Any,
        *,
        prompt: Sequence[int],
        seed: int = 0,
        initialise: bool = True,
        for_cpu: bool = False,
        new_tokens: range = range(0),
    ) -> None:
        super().__init__("whisper", for_cpu=for_cpu)
        self.config, self.prompt = config, np.array(prompt, np.int32)
        self.feature_encoder = Convolutions(config)
        self.encoder = Stack(config, "encoder", for_cpu=for_cpu)
        self.decoder = Stack(config, "decoder", for_cpu=for_cpu)
        shape = config.vocab_size, config.d_model
        self.embedding = layers.Embedding(*shape, "embedding", new_tokens)
        self.keys = randomness.KeySource(seed)
        self.autocast = False  # Audio in 16 bits would be noise to the spectrogram.
        self.built = True
        if initialise:
            weights.initialise(self.weight_links(), seed)

    @property
    def identity(self) -> dict[str, Any]:
        """The prompt, which has the language."""
        return {"the prompt": self.prompt.tolist()}

    @sharding.gathering()
    def call(self, inputs: dict[str, Tensor], training: bool = False) -> Tensor:
        """Return the logits."""
        key, tokens = self.keys.draw(training, inputs), self.decoder_input(inputs)
        context = _causal(ops.shape(tokens)[1]), self.encode(inputs, randomness.fold_in(key, 0))
        hidden = self.decoder.run(self.embedding(tokens), *context, key=randomness.fold_in(key, 1))
        return self._logits(hidden[:, len(self.prompt) - 1 :])

    def decoder_input(self, inputs: dict[str, Tensor]) -> Tensor:
        """Return what the decoder reads: the prompt, and every target but the last."""
        targets = inputs["targets"]
        prompt = ops.zeros_like(targets[:, :1]) + self.prompt
        last = inputs["opening"][:, None] if "opening" in inputs else prompt[:, -1:]
        return ops.concatenate([prompt[:, :-1], last, targets[:, :-1]], axis=1)

    def encode(self, inputs: dict[str, Tensor], key: randomness.Key | None = None) -> Tensor:
        """Return `(batch, 1500, width)`. Whisper was trained to hear its padding, as silence."""
        samples = ops.reshape(inputs["audio"], (-1, window_samples(self.config)))
        features = log_mel(samples, self.config.num_mel_bins)
        if key is not None and self.config.apply_spec_augment:
            columns, masking = inputs["num_samples"] // HOP, randomness.fold_in(key, 0)
            features = spec_augment.apply(features, columns, ops.zeros(()), self.config, masking)
        return self.encoder.run(self.feature_encoder(features), key=randomness.fold_in(key, 1))

    def after_start(self, inputs: dict[str, Tensor]) -> Tensor:
        """Return `(batch, tokens)`: the chance of each language, and of the token for no speech."""
        start = ops.zeros_like(inputs["num_samples"])[:, None] + self.prompt[:1]
        hidden = self.decoder.run(self.embedding(start), _causal(1), self.encode(inputs))
        return ops.softmax(self._logits(hidden)[:, 0])

    def start_decoding(
        self, inputs: dict[str, Tensor], beams: int, length: int
    ) -> tuple[int, AudioMemory, list[KeysAndValues]]:
        """Hear the audio and read the prompt but for its last token, as `generation` asks."""
        encoded, sources, cache = self.encode(inputs), [], []
        tokens = ops.zeros_like(inputs["num_samples"])[:, None] + self.prompt[:-1]
        hidden, bias = self.decoder.placed(self.embedding(tokens)), _causal(tokens.shape[1])

        def with_room(part: Tensor) -> Tensor:
            return ops.pad(ops.repeat(part, beams, axis=0), [(0, 0), (0, 0), (0, length), (0, 0)])

        for block in self.decoder.blocks:
            with sharding.gathering_after(hidden, block) as hidden:
                sources.append(block.cross_attention.project(encoded))
                normed = block.self_attention.norm(hidden)
                keys, values = block.self_attention.project(normed)
                cache.append((with_room(keys), with_room(values)))
                hidden += block.self_attention.mix(normed, (keys, values), bias)
                hidden = block.after_self_attention(hidden, sources[-1])
        return int(self.prompt[-1]), AudioMemory(sources), cache

    def decode_step(
        self, tokens: Tensor, position: Tensor, memory: AudioMemory, cache: list[KeysAndValues]
    ) -> tuple[Tensor, list[KeysAndValues]]:
        """Return the logits that follow `tokens` `(batch, beams)`, and the new cache."""
        position += len(self.prompt) - 1
        hidden = self.embedding(tokens) + ops.take(self.decoder.positions, position, axis=0)
        hidden = ops.cast(hidden, self.compute_dtype)
        bias = attention.bias_of(ops.arange(cache[0][0].shape[2], dtype="int32") <= position)
        updated = []
        for block, source, old in zip(self.decoder.blocks, memory.sources, cache, strict=True):
            with sharding.gathering_after(hidden, block) as hidden:
                attended, new = block.self_attention.step(hidden, bias, old, position)
                # A row's beams act as its positions here, so they share one copy of the audio.
                hidden = block.after_self_attention(hidden + attended, source)
            updated.append(new)
        return self._logits(self.decoder.norm(hidden)), updated

    def listening(self, inputs: dict[str, Tensor], heads: Sequence[Sequence[int]]) -> Tensor:
        """Return `(batch, length, frames)`: where the decoder listens as it writes each target.

        Each head's attention is standardised over the targets, and the heads are averaged.

        Args:
            inputs: With each row's `num_targets` too.
            heads: The block and the number of each head that follows the speech.
        """
        encoded, tokens = self.encode(inputs), self.decoder_input(inputs)
        hidden, bias = self.decoder.placed(self.embedding(tokens)), _causal(tokens.shape[1])
        heard = layers.length_mask(-(-inputs["num_samples"] // FRAME_SAMPLES), encoded.shape[1])
        real = layers.length_mask(inputs["num_targets"], inputs["targets"].shape[1])[..., None]
        shares = ops.cast(real, "float32")
        shares /= ops.maximum(ops.sum(shares, axis=1, keepdims=True), 1)
        total = 0
        for index, block in enumerate(self.decoder.blocks):
            hidden += block.self_attention(hidden, bias)
            source = (listen := block.cross_attention).project(encoded)
            query = attention.split_heads(listen.to_query(listen.norm(hidden)), listen.heads)
            query = query[:, :, len(self.prompt) - 1 :] * listen.scale
            for head in (head for number, head in heads if number == index):
                scores = ops.einsum("bqd,bkd->bqk", query[:, head], source[0][:, head])
                paid = ops.softmax(ops.cast(scores, "float32") + attention.bias_of(heard)[:, None])
                paid -= ops.sum(paid * shares, axis=1, keepdims=True)
                total += paid * ops.rsqrt(ops.sum(paid**2 * shares, axis=1, keepdims=True) + 1e-20)
            hidden = block.after_self_attention(hidden, source)
        return total / len(heads)

    def rows_in_a_pass(self, rows: int, num_samples: int) -> int:
        """On a CPU, take a minute of audio at a time. Four minutes would run half as fast."""
        most = 60 * audio.SAMPLE_RATE // num_samples if self.for_cpu else rows
        return passes.largest_divisor(rows, most)

    def unweighted_losses(self, inputs: Any, targets: Tensor, outputs: Tensor) -> Tensor:
        """Return each target token's cross-entropy."""
        return losses.cross_entropy(outputs, targets)

    @classmethod
    def standard_name(cls, name: str, names: Collection[str]) -> str:
        """Give a bare `WhisperModel`'s names their prefix."""
        return f"model.{name}" if name.startswith(("encoder.", "decoder.")) else name

    def weight_links(self) -> list[Link]:
        """Return a link for every weight."""
        std = self.config.init_std
        links = [Link(EMBEDDINGS, self.embedding.table, std=std, layer=self.embedding)]
        for part in self.feature_encoder.parts:
            links.append(Link(f"model.encoder.{part.name}.weight", part.kernel, (2, 1, 0), std))
            links.append(Link(f"model.encoder.{part.name}.bias", part.bias))
        for stack, spread in ((self.encoder, None), (self.decoder, std)):
            name = f"model.{stack.name}"
            links.append(Link(f"{name}.embed_positions.weight", stack.positions, std=spread))
            for index, block in enumerate(stack.blocks):
                links += block.weight_links(f"{name}.layers.{index}", std)
            links += weights.norm(f"{name}.layer_norm", stack.norm)
        return links

    def unfrozen_weights(self) -> list[keras.Variable]:
        """Return the embeddings of any new tokens."""
        return [] if self.embedding.update is None else [self.embedding.update]

    def _logits(self, hidden: Tensor) -> Tensor:
        # In float32: bfloat16 logits are so coarse that the best tokens would often tie.
        return self.embedding.scores(ops.cast(hidden, "float32"))


def _norm(width: int, name: str) -> keras.layers.Layer:
    return layers.layer_norm(width, 1e-5, name)


def _causal(length: Tensor | int) -> Tensor:
    return attention.bias_of(attention.offsets(length) <= 0)
