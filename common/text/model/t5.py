"""T5 in both its forms: the original (ReLU, tied head) and v1.1 or Flan (gated, own head)."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar, NamedTuple

import keras
import numpy as np
from keras import ops

from common import weights
from common.errors import InputError
from common.models import (
    architecture,
    attention,
    backends,
    blocks,
    layers,
    losses,
    randomness,
    sharding,
)
from common.models.attention import KeysAndValues
from common.weights import Link

Tensor = Any
EMBEDDINGS, HEAD = "shared.weight", "lm_head.weight"


class Unprojected(NamedTuple):
    """The encoder's result and one block's kernels, laid out as every decoding step reads them."""

    hidden: Tensor  # `(batch, 1, positions, width)`
    to_keys: Tensor  # `(heads, head_size, width)`
    to_values: Tensor  # `(heads, width, head_size)`


Source = KeysAndValues | Unprojected


class EncoderMemory(NamedTuple):
    """The encoder's result, as each of the decoder's blocks uses it.

    Attributes:
        bias: Hides the input's padding.
        decoder_bias: In generation, that of the decoder's own positions.
    """

    sources: list[Source]
    bias: Tensor
    decoder_bias: Tensor = None

    def of_rows(self, take: Callable[[Tensor], Tensor]) -> "EncoderMemory":
        """Return the memory of the rows that `take` picks out of a tensor."""
        if isinstance(first := self.sources[0], Unprojected):
            hidden = take(first.hidden)  # Every block reads the same.
            sources: list[Source] = [Unprojected(hidden, *source[1:]) for source in self.sources]
        else:
            sources = keras.tree.map_structure(take, self.sources)
        return self._replace(sources=sources, bias=take(self.bias))


def position_buckets(num_buckets: int, max_distance: int, *, causal: bool) -> np.ndarray:
    """Return the bucket of each key-minus-query offset, from -`max_distance` to +`max_distance`.

    Near offsets have a bucket each, and far ones share buckets that grow logarithmically.
    """
    offsets = np.arange(-max_distance, max_distance + 1)
    size = num_buckets if causal else num_buckets // 2
    distance, exact = np.maximum(-offsets, 0) if causal else np.abs(offsets), size // 2
    # In float32, as the checkpoints were trained: some distances lie on a bucket's edge.
    growth = np.log(np.maximum(distance, 1).astype(np.float32) / exact)
    far = exact + (growth / math.log(max_distance / exact) * (size - exact)).astype(int)
    buckets = np.where(distance < exact, distance, np.minimum(far, size - 1))
    return (buckets + (0 if causal else size * (offsets > 0))).astype(np.int32)


def bucket_ranges(num_buckets: int, max_distance: int, *, causal: bool) -> np.ndarray:
    """Return the first offset of each bucket, and the last. Those of an unused one cross."""
    far = 2**30
    offsets = np.array([-far, *range(1 - max_distance, max_distance), far])
    holds = position_buckets(num_buckets, max_distance, causal=causal) == np.c_[:num_buckets]
    ends = np.where(holds, offsets, far).min(axis=1), np.where(holds, offsets, -far).max(axis=1)
    return np.array(ends, np.int32)


def projecting_pays(config: Any, length: int | None, queries: int | None) -> bool:
    """Return whether to turn a row's `length` encoded tokens into keys and values.

    That is a seventh of the encoder's work, and a short answer can do without it. None is a
    size that TensorFlow does not know yet.
    """
    if length is None or queries is None:
        return True
    width, inner = config.d_model, config.num_heads * config.d_kv
    projected = length * inner * (width + queries)
    unprojected = queries * width * (inner + config.num_heads * length)
    # The margin pays for a TPU's working out attention again for the gradient.
    return projected < 1.5 * unprojected


class ReassociatingAttention(attention.Attention):
    """Attention to the input that can do without the input's keys and values."""

    def reassociate(self, hidden: Tensor) -> Unprojected:
        """Return what `gather` needs to do without keys and values."""
        to_keys, to_values = (
            ops.reshape(ops.cast(layer.kernel, hidden.dtype), (hidden.shape[-1], self.heads, -1))
            for layer in (self.to_keys, self.to_values)
        )
        kernels = ops.transpose(to_keys, (1, 2, 0)), ops.transpose(to_values, (1, 0, 2))
        return Unprojected(hidden[:, None], *kernels)

    def gather(self, query: Tensor, source: Source, bias: Tensor, key: Any) -> Tensor:
        """Have the kernels of an `Unprojected` multiply the few queries, and not the long input."""
        if not isinstance(source, Unprojected):
            return super().gather(query, source, bias, key)
        wide = _by_head(query, source.to_keys)
        batch, _, _, width = shape = ops.shape(wide)
        wide = ops.reshape(wide, (batch, 1, -1, width))
        mixed = attention.attend(wide, source.hidden, source.hidden, bias, self.dropout, key)
        return _by_head(ops.reshape(mixed, shape), source.to_values)


def _by_head(vectors: Tensor, kernels: Tensor) -> Tensor:
    """Multiply `(batch, heads, positions, size)` by each head's own matrix."""
    batch, heads, positions, size = ops.shape(vectors)
    rows = ops.reshape(ops.swapaxes(vectors, 0, 1), (heads, batch * positions, size))
    return ops.swapaxes(ops.reshape(ops.matmul(rows, kernels), (heads, batch, positions, -1)), 0, 1)


class TransformerBlock(blocks.RematBlock):
    """Self-attention, then in the decoder attention to the input, then a feed-forward network."""

    def __init__(self, config: Any, name: str, *, decoder: bool, for_cpu: bool) -> None:
        super().__init__(name, saves_only_dense=not for_cpu, autocast=False)
        norm = partial(layers.RMSNorm, epsilon=config.layer_norm_epsilon)
        rate, shared = config.dropout_rate, {"width": config.d_model, "for_cpu": for_cpu}
        # T5 does not scale its queries.
        options = {"heads": config.num_heads, "head_size": config.d_kv, "scale": 1.0, **shared}
        options |= {"dropout": rate, "output_dropout": rate}
        with keras.name_scope(name):
            self.self_attention = attention.Attention("self_attention", norm, **options)
            if decoder:
                self.cross_attention = ReassociatingAttention("cross_attention", norm, **options)
            self.feed_forward = layers.FeedForward(
                norm,
                inner_width=config.d_ff,
                activation_name=config.dense_act_fn,
                gating="separate" if config.is_gated_act else "none",
                inner_dropout=rate,
                output_dropout=rate,
                use_bias=False,
                **shared,
            )
        self.built = True

    def call(
        self,
        hidden: Tensor,
        bias: Tensor,
        memory: Any = None,
        memory_bias: Tensor | None = None,
        key: Tensor | None = None,
    ) -> Tensor:
        """Map `(batch, positions, width)` to the same shape.

        Args:
            memory: A `Source`, or the encoder's bare result for this block to project.
        """
        hidden += self.self_attention(hidden, bias, key=randomness.fold_in(key, 0))
        if memory is not None:
            memory = memory if isinstance(memory, tuple) else self.cross_attention.project(memory)
            normed = self.cross_attention.norm(hidden)
            hidden += self.cross_attention.mix(
                normed, memory, memory_bias, key=randomness.fold_in(key, 1)
            )
        return hidden + self.feed_forward(hidden, key=randomness.fold_in(key, 2))

    def step(
        self,
        hidden: Tensor,
        bias: Tensor,
        memory: Source,
        memory_bias: Tensor,
        cache: KeysAndValues,
        position: Tensor,
    ) -> tuple[Tensor, KeysAndValues]:
        """Decode one position of `(batch, beams, width)`, and add it to the cache."""
        attended, cache = self.self_attention.step(hidden, bias, cache, position)
        hidden += attended
        # A row's beams act as its positions here, so they share one copy of the memory.
        normed = self.cross_attention.norm(hidden)
        hidden += self.cross_attention.mix(normed, memory, memory_bias)
        return hidden + self.feed_forward(hidden), cache


class Stack(keras.layers.Layer):
    """The encoder or the decoder: blocks that share one table of position biases."""

    def __init__(self, config: Any, *, decoder: bool, for_cpu: bool) -> None:
        super().__init__(name="decoder" if decoder else "encoder", autocast=False)
        self.causal, self.dropout = decoder, config.dropout_rate
        size = config.relative_attention_num_buckets
        self.ranges = bucket_ranges(size, config.relative_attention_max_distance, causal=decoder)
        self.position_biases = self.add_weight(
            (size, config.num_heads), "zeros", name="position_bias", autocast=False
        )
        depth = config.num_decoder_layers if decoder else config.num_layers
        with keras.name_scope(self.name):
            self.blocks = [
                TransformerBlock(config, f"block_{i}", decoder=decoder, for_cpu=for_cpu)
                for i in range(depth)
            ]
            self.norm = layers.RMSNorm(config.d_model, "norm", epsilon=config.layer_norm_epsilon)
        self.built = True

    def bias(self, length: Tensor | int) -> Tensor:
        """Return float32 `(1, heads, length, length)`. In the decoder, it hides the future."""
        offsets = attention.offsets(length)
        # Comparisons and a product, since a TPU is slow at lookups and at their gradients.
        offset, (first, last) = offsets[..., None], self.ranges
        chosen = ops.cast(ops.logical_and(offset >= first, offset <= last), "float32")
        with backends.highest_precision():
            bias = ops.einsum("qkn,nh->hqk", chosen, self.position_biases)[None]
        return bias + attention.bias_of(offsets <= 0) if self.causal else bias

    def run(
        self, hidden: Tensor, bias: Tensor, memory: EncoderMemory | None, key: Tensor
    ) -> Tensor:
        """Map embeddings `(batch, positions, width)` to the same shape."""
        hidden = ops.cast(hidden, self.compute_dtype)
        hidden = randomness.dropout(hidden, self.dropout, randomness.fold_in(key, 0))
        for index, block in enumerate(self.blocks):
            context = (memory.sources[index], memory.bias) if memory else ()
            hidden = block.run(hidden, bias, *context, key=randomness.fold_in(key, 2 + index))
        return randomness.dropout(self.norm(hidden), self.dropout, randomness.fold_in(key, 1))


class T5(architecture.Architecture):
    """Scores every token of the vocabulary at each place of a target, given those before it.

    Inputs are a dict of int32 `tokens` `(batch, length)`, `num_tokens` `(batch,)` and
    `targets` `(batch, target length)`. The output is float32 `(batch, target length, tokens)`.

    Args:
        config: A `transformers.T5Config`.
        own_head: Whether the head has weights of its own, or reuses the embeddings.
        scaled: Whether the head's input is divided by the square root of its width.
        seed: Seeds the first weights and dropout.
        initialise: False leaves the weights at zero or one, for `weights.load` to fill.
        for_cpu: Compute the same function in the form that is fast on a CPU.
        new_tokens: Those whose embeddings get an update of their own, for a frozen table.

    Example:
        The original form, scoring a target of two tokens.

        >>> import numpy as np, transformers
        >>> config = transformers.T5Config(
        ...     vocab_size=20, d_model=16, d_ff=32, num_layers=1, decoder_start_token_id=0
        ... )
        >>> model = T5(config, own_head=False, scaled=True)
        >>> inputs = {"tokens": np.int32([[7, 9, 1]]), "num_tokens": np.int32([3])}
        >>> tuple(model({**inputs, "targets": np.int32([[5, 1]])}).shape)
        (1, 2, 20)
    """

    padded = "tokens", "num_tokens"
    model_types: ClassVar = {
        "t5": "T5ForConditionalGeneration",
        "mt5": "MT5ForConditionalGeneration",
    }
    supported: ClassVar = {
        "dense_act_fn": [*layers.ACTIVATIONS],
        "is_encoder_decoder": [True],
        "is_causal": [],
    }
    other_tasks = r"M?T5(EncoderModel|For(?!ConditionalGeneration)\w+)"
    dropouts = ("dropout_rate",)
    tiny: ClassVar = {
        "vocab_size": 384,
        "d_model": 32,
        "d_kv": 16,
        "d_ff": 64,
        "num_layers": 2,
        "num_heads": 2,
    }
    left_out: ClassVar = {
        "decoder.*.EncDecAttention.relative_attention_bias.weight": "T5 never uses it"
    }

    def __init__(
        self,
        config: Any,
        *,
        own_head: bool,
        scaled: bool,
        seed: int = 0,
        initialise: bool = True,
        for_cpu: bool = False,
        new_tokens: range = range(0),
    ) -> None:
        super().__init__("t5", for_cpu=for_cpu)
        if self.compute_dtype == "float16":
            raise InputError("T5's activations overflow in float16. Set PRECISION='auto'.")
        self.config, self.scaled = config, scaled
        shape = config.vocab_size, config.d_model
        self.embedding = layers.Embedding(*shape, "embedding", new_tokens)
        self.encoder = Stack(config, decoder=False, for_cpu=for_cpu)
        self.decoder = Stack(config, decoder=True, for_cpu=for_cpu)
        self.head = self.embedding
        if own_head:
            self.head = layers.Embedding(*shape, "head", new_tokens)
        self.keys = randomness.KeySource(seed)
        self.built = True
        if initialise:
            weights.initialise(self.weight_links(), seed)

    @sharding.gathering()
    def call(self, inputs: dict[str, Tensor], training: bool = False) -> Tensor:
        """Return the logits."""
        key, targets = self.keys.draw(training, inputs), inputs["targets"]
        if sharding.is_on():  # Each block's kernels are then gathered only within it.
            hidden, padding = self._read(inputs, randomness.fold_in(key, 0))
            memory = EncoderMemory([hidden] * len(self.decoder.blocks), padding)
        else:
            memory = self.encode(inputs, targets.shape[1], randomness.fold_in(key, 0))
        start = ops.zeros_like(targets[:, :1]) + self.config.decoder_start_token_id
        hidden = self.embedding(ops.concatenate([start, targets[:, :-1]], axis=1))
        bias = self.decoder.bias(ops.shape(targets)[1])
        hidden = self.decoder.run(hidden, bias, memory, randomness.fold_in(key, 1))
        return self._logits(hidden, inputs.get("scored"))

    def mark_scored(self, inputs: Any, sample_weight: Tensor) -> Any:
        """Spare the head the targets that are padding."""
        is_by_token = getattr(sample_weight, "shape", None) == inputs["targets"].shape
        return {**inputs, "scored": sample_weight != 0} if is_by_token else inputs

    def encode(
        self, inputs: dict[str, Tensor], queries: int | None, key: Tensor | None = None
    ) -> EncoderMemory:
        """Read the input, once for as many as `queries` positions of the decoder in each row."""
        hidden, padding = self._read(inputs, key)
        readers = [block.cross_attention for block in self.decoder.blocks]
        # Reassociating would keep every block's kernels whole throughout.
        pays = sharding.is_on() or projecting_pays(self.config, inputs["tokens"].shape[1], queries)
        return EncoderMemory(
            [r.project(hidden) if pays else r.reassociate(hidden) for r in readers], padding
        )

    def _read(self, inputs: dict[str, Tensor], key: Tensor | None) -> tuple[Tensor, Tensor]:
        """Return the encoder's result, and the bias that hides its padding."""
        tokens, length = inputs["tokens"], ops.shape(inputs["tokens"])[1]
        real = layers.length_mask(inputs["num_tokens"], length)
        padding = attention.bias_of(real[:, None, None, :])
        bias = self.encoder.bias(length) + padding
        return self.encoder.run(self.embedding(tokens), bias, None, key), padding

    def empty_cache(self, rows: int, length: int) -> list[KeysAndValues]:
        """Return room for the keys and values of `length` positions of `rows` sequences."""
        shape = (rows, self.config.num_heads, length, self.config.d_kv)
        zeros = ops.zeros(shape, self.decoder.compute_dtype)
        return [(zeros, zeros) for _ in self.decoder.blocks]

    def start_decoding(
        self, inputs: dict[str, Tensor], beams: int, length: int
    ) -> tuple[int, EncoderMemory, list[KeysAndValues]]:
        """Return the start token, the memory and an empty cache, as `generation.Decoder` asks."""
        memory = self.encode(inputs, beams * length)._replace(
            decoder_bias=self.decoder.bias(length)
        )
        cache = self.empty_cache(inputs["tokens"].shape[0] * beams, length)
        return self.config.decoder_start_token_id, memory, cache

    def decode_step(
        self, tokens: Tensor, position: Tensor, memory: EncoderMemory, cache: list[KeysAndValues]
    ) -> tuple[Tensor, list[KeysAndValues]]:
        """Return the logits that follow `tokens` `(batch, beams)`, and the new cache."""
        hidden = ops.cast(self.embedding(tokens), self.decoder.compute_dtype)
        bias = ops.take(memory.decoder_bias, ops.reshape(position, (1,)), axis=2)
        updated = []
        for block, source, old in zip(self.decoder.blocks, memory.sources, cache, strict=True):
            with sharding.gathering_after(hidden, block) as hidden:
                hidden, new = block.step(hidden, bias, source, memory.bias, old, position)
            updated.append(new)
        return self._logits(self.decoder.norm(hidden)), updated

    def unweighted_losses(self, inputs: Any, targets: Tensor, outputs: Tensor) -> Tensor:
        """Return each target token's cross-entropy."""
        return losses.cross_entropy(outputs, targets)

    def weight_links(self) -> list[Link]:
        """Return a link for every weight, with the spreads of T5's own initialisation."""
        config = self.config
        std = config.d_model**-0.5
        links = [Link(EMBEDDINGS, self.embedding.table, std=1.0, layer=self.embedding)]
        if self.head is not self.embedding:
            spread = 1.0 if self.scaled else std
            links.append(Link(HEAD, self.head.table, std=spread, layer=self.head))
        for stack in (self.encoder, self.decoder):
            name = f"{stack.name}.block.0.layer.0.SelfAttention.relative_attention_bias.weight"
            links.append(Link(name, stack.position_biases, std=std))
            for index, block in enumerate(stack.blocks):
                layer = f"{stack.name}.block.{index}.layer"
                links += _attention_links(
                    f"{layer}.0", "SelfAttention", block.self_attention, config
                )
                if stack.causal:
                    links += _attention_links(
                        f"{layer}.1", "EncDecAttention", block.cross_attention, config
                    )
                links += _feed_forward_links(
                    f"{layer}.{1 + stack.causal}", block.feed_forward, config
                )
            links.append(Link(f"{stack.name}.final_layer_norm.weight", stack.norm.gamma))
        return links

    def unfrozen_weights(self) -> list[keras.Variable]:
        """Return the embeddings of any new tokens."""
        return [table.update for table in (self.embedding, self.head) if table.update is not None]

    def exported_settings(self) -> dict[str, Any]:
        """Say what the head is. transformers 5 overwrites the first, and 4 lacks the second."""
        is_tied = self.head is self.embedding
        return {"tie_word_embeddings": is_tied, "scale_decoder_outputs": self.scaled}

    def _logits(self, hidden: Tensor, wanted: Tensor | None = None) -> Tensor:
        if self.scaled:
            hidden = hidden * self.config.d_model**-0.5
        # In float32: bfloat16 logits are so coarse that the best tokens would often tie.
        return self.head.scores(ops.cast(hidden, "float32"), wanted)


def _attention_links(name: str, kind: str, layer: attention.Attention, config: Any) -> list[Link]:
    std = config.d_model**-0.5
    return [
        Link(f"{name}.layer_norm.weight", layer.norm.gamma),
        *weights.dense(f"{name}.{kind}.q", layer.to_query, std * config.d_kv**-0.5),
        *weights.dense(f"{name}.{kind}.k", layer.to_keys, std),
        *weights.dense(f"{name}.{kind}.v", layer.to_values, std),
        *weights.dense(
            f"{name}.{kind}.o", layer.to_output, (config.num_heads * config.d_kv) ** -0.5
        ),
    ]


def _feed_forward_links(name: str, layer: layers.FeedForward, config: Any) -> list[Link]:
    is_gated = layer.gating == "separate"
    parts = {"wi_0": layer.expand, "wi_1": layer.gate} if is_gated else {"wi": layer.expand}
    links = [Link(f"{name}.layer_norm.weight", layer.norm.gamma)]
    for part, dense in parts.items():
        links += weights.dense(f"{name}.DenseReluDense.{part}", dense, config.d_model**-0.5)
    return links + weights.dense(f"{name}.DenseReluDense.wo", layer.contract, config.d_ff**-0.5)
