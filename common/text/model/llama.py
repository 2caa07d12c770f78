"""The decoder of Llama, Qwen2 and Qwen3, as a classifier. SmolLM2 and Qwen2.5 are this model too.

A token sees only those before it. So only the last has seen the whole text, and padding, which
comes after that, needs no mask.
"""

import math
from functools import partial
from typing import Any, ClassVar

import keras
import numpy as np
from keras import ops

from common import weights
from common.models import architecture, attention, blocks, layers, randomness
from common.text.model import classifier
from common.weights import Link

Tensor = Any
_ROPES: architecture.Supported = {"rope_type": ["default", "llama3"], "partial_rotary_factor": [1]}


def head_size(config: Any) -> int:
    """Return the features of one head. In Qwen3, the heads together may be wider than the model."""
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


def frequencies(config: Any) -> np.ndarray:
    """Return the rotary frequencies. Llama 3.1 slows the slow ones, to reach over longer texts."""
    rope = config.rope_parameters
    plain = attention.rotary_frequencies(head_size(config), rope["rope_theta"])
    if rope["rope_type"] == "default":
        return plain
    turns = plain * rope["original_max_position_embeddings"] / (2 * math.pi)
    limits = rope["low_freq_factor"], rope["high_freq_factor"]
    return plain * np.interp(turns, limits, (1 / rope["factor"], 1)).astype(np.float32)


class DecoderBlock(blocks.RematBlock):
    """Causal self-attention and a gated feed-forward network, each after a norm."""

    def __init__(self, config: Any, name: str, *, for_cpu: bool, storage: str) -> None:
        super().__init__(name, saves_only_dense=not for_cpu, autocast=False)
        norm = partial(layers.RMSNorm, epsilon=config.rms_norm_eps)
        shared = {"width": config.hidden_size, "for_cpu": for_cpu, "storage": storage}
        biased = ["query", "keys", "values"]
        if config.model_type != "qwen2":
            biased = [*biased, "output"] if config.attention_bias else []
        with keras.name_scope(name):
            self.self_attention = attention.Attention(
                "self_attention",
                norm,
                heads=config.num_attention_heads,
                key_heads=config.num_key_value_heads,
                head_size=head_size(config),
                biased=biased,
                norms_heads=config.model_type == "qwen3",
                dropout=config.attention_dropout or 0.0,
                **shared,
            )
            self.feed_forward = layers.FeedForward(
                norm,
                inner_width=config.intermediate_size,
                activation_name=config.hidden_act,
                gating="separate",
                use_bias=config.model_type == "llama" and config.mlp_bias,
                **shared,
            )
        self.built = True

    def call(self, hidden: Tensor, bias: Tensor, angles: Tensor, key: Any = None) -> Tensor:
        """Map `(batch, positions, width)` to the same shape."""
        hidden += self.self_attention(hidden, bias, angles, key=key)
        return hidden + self.feed_forward(hidden)

    def weight_links(self, name: str, std: float) -> list[Link]:
        """Link it to the checkpoint's layer of this `name`."""
        attending, network = self.self_attention, self.feed_forward
        links = [
            *weights.norm(f"{name}.input_layernorm", attending.norm),
            *weights.dense(f"{name}.self_attn.q_proj", attending.to_query, std),
            *weights.dense(f"{name}.self_attn.k_proj", attending.to_keys, std),
            *weights.dense(f"{name}.self_attn.v_proj", attending.to_values, std),
            *weights.dense(f"{name}.self_attn.o_proj", attending.to_output, std),
            *weights.norm(f"{name}.post_attention_layernorm", network.norm),
            # transformers calls the half that is activated the gate.
            *weights.dense(f"{name}.mlp.gate_proj", network.expand, std),
            *weights.dense(f"{name}.mlp.up_proj", network.gate, std),
            *weights.dense(f"{name}.mlp.down_proj", network.contract, std),
        ]
        if attending.norms_heads:
            links += weights.norm(f"{name}.self_attn.q_norm", attending.query_norm)
            links += weights.norm(f"{name}.self_attn.k_norm", attending.key_norm)
        return links


class LlamaClassifier(classifier.Classifier):
    """Takes a `transformers.LlamaConfig`, `Qwen2Config` or `Qwen3Config`. See `Classifier` too."""

    model_types: ClassVar = {
        "llama": "LlamaForSequenceClassification",
        "qwen2": "Qwen2ForSequenceClassification",
        "qwen3": "Qwen3ForSequenceClassification",
    }
    supported: ClassVar = {
        "hidden_act": [*layers.ACTIVATIONS],
        "is_causal": [True],
        "attn_logit_softcapping": [],
        "final_logit_softcapping": [],
    }
    dropouts = ("attention_dropout",)
    prefix, head_name, may_be_new, is_large = "model", "score", ("score.*",), True
    left_out: ClassVar = {"lm_head.*": "it scores the next token", "*.inv_freq": "constants"}

    @classmethod
    def refused_settings(cls, config: Any) -> dict[str, Any]:
        """Also refuse sliding windows, and any scaling of rotary positions but Llama 3's."""
        refused = super().refused_settings(config)
        if set(getattr(config, "layer_types", None) or ()) - {"full_attention"}:
            refused["sliding_window"] = getattr(config, "sliding_window", None)
        return refused | architecture.unsupported(config.rope_parameters, _ROPES)

    @classmethod
    def prepare_tokenizer(cls, config: Any, tokenizer: Any, *, has_head: bool) -> Any:
        """Give it a pad token, and a token to put between texts. A trained head keeps its own.

        transformers pools the last token that is not the pad. Many decoders have no pad, or pad
        with the end token, which would then be passed over.
        """
        if not (has_head and config.pad_token_id in range(len(tokenizer))):
            config.pad_token_id = tokenizer.spare_token(np.ravel(config.eos_token_id).tolist())
        tokenizer = tokenizer.with_pad(config.pad_token_id)
        return tokenizer if has_head else tokenizer.with_separator()

    def add_encoder(self) -> None:
        """Make the embeddings and the blocks."""
        config, width = self.config, self.config.hidden_size
        self.words = layers.Embedding(config.vocab_size, width, "words", storage=self.storage)
        self.blocks = [
            DecoderBlock(config, f"block_{index}", for_cpu=self.for_cpu, storage=self.storage)
            for index in range(config.num_hidden_layers)
        ]
        self.final_norm = layers.RMSNorm(width, "final_norm", epsilon=config.rms_norm_eps)

    def add_head(self) -> None:
        """Make the head. In transformers it has no bias, and no layer before it."""
        self.head = classifier.Head(self.config.hidden_size, self.config.num_labels, use_bias=False)

    def real_positions(self, inputs: dict[str, Tensor]) -> Tensor:
        """Also take a pad token within a text for padding, as transformers' pooling does."""
        real, pad = super().real_positions(inputs), self.config.pad_token_id
        return real if pad is None else ops.logical_and(real, inputs["tokens"] != pad)

    def encode(self, tokens: Tensor, real: Tensor, key: Any, first_only: bool = False) -> Tensor:
        """Return each token's vector."""
        length = ops.shape(tokens)[1]
        bias = attention.bias_of(attention.offsets(length) <= 0)
        angles = attention.rotary_angles(frequencies(self.config), length)
        hidden = ops.cast(self.words(tokens), self.compute_dtype)
        for index, block in enumerate(self.blocks):
            hidden = block.run(hidden, bias, angles, key=randomness.fold_in(key, index))
        return self.final_norm(hidden)

    def pool(self, hidden: Tensor, real: Tensor) -> Tensor:
        """Return the vector of the last real token."""
        places = ops.arange(ops.shape(hidden)[1], dtype="int32")[None]
        last = ops.max(places * ops.cast(real, "int32"), axis=1, keepdims=True)
        # A sum, since a TPU is slow at lookups and at their gradients.
        return ops.sum(
            ops.where((places == last)[..., None], hidden, ops.zeros_like(hidden)), axis=1
        )

    def classify(self, pooled: Tensor, key: Any) -> Tensor:
        """Return the logits."""
        return self.head(pooled)

    def unfrozen_weights(self) -> list[keras.Variable]:
        """Return the head's."""
        return self.head.weights

    def exported_settings(self) -> dict[str, Any]:
        """Describe the rotary positions as transformers 4 reads them too."""
        rope = self.config.rope_parameters
        is_scaled = rope["rope_type"] != "default"
        return {"rope_theta": rope["rope_theta"]} | ({"rope_scaling": rope} if is_scaled else {})

    def weight_links(self) -> list[Link]:
        """Return a link for every weight."""
        std = self.config.initializer_range
        links = [Link("model.embed_tokens.weight", self.words.table, std=std)]
        for index, block in enumerate(self.blocks):
            links += block.weight_links(f"model.layers.{index}", std)
        links += weights.norm("model.norm", self.final_norm)
        # A pretrained decoder's vectors are long. With `std`, a new head would be sure and wrong.
        return links + weights.dense(self.head_name, self.head, 1 / self.config.hidden_size)
