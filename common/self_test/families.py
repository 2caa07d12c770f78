"""Each family of models at the size of a full run, with random weights and synthetic batches."""

import copy
import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import transformers

from common import batching, training, weights
from common.models import lora
from common.motion.lyft.tracks import FUTURE_STEPS
from common.motion.model import resnet
from common.speech.model import wav2vec2, whisper
from common.text.model import classifier, llama, roberta, t5

_HORIZON = 10_000  # The schedule's steps. No run here comes near its end.


@dataclass(frozen=True)
class Case:
    """A model and how it trains.

    Attributes:
        name: That of its file in `full_runs`, from which the last four attributes come.
        sizes: The settings of its transformers config.
        row: The longest input and target: in samples, tokens or pixels a side, and in tokens.
        small_sizes: What a small model has in place of `sizes`, beside its class's `tiny`.
        options: Other arguments of its class.
        device_rows: In each of the `passes` of a step.
    """

    name: str
    kind: Any
    sizes: Mapping[str, Any]
    row: tuple[int, int]
    small_sizes: Mapping[str, Any]
    small_row: tuple[int, int]
    options: Mapping[str, Any] = field(default_factory=dict)
    rate: float = 1e-4
    device_rows: int = 16
    passes: int = 1
    rematerialise: bool = False
    lora_rank: int = 0

    def small(self) -> "Case":
        """Return a tiny model that trains in the same way, and so fast that its loss shows it."""
        sizes = {**self.sizes, **self.kind.tiny, **self.small_sizes}
        changes: dict[str, Any] = {"sizes": sizes, "row": self.small_row, "rate": 3e-3}
        return dataclasses.replace(self, device_rows=-(-2 // self.passes), **changes)

    def config(self) -> Any:
        """Return its transformers config."""
        is_qwen = self.kind is llama.LlamaClassifier
        model_type = "qwen2" if is_qwen else next(iter(self.kind.model_types))
        return transformers.CONFIG_MAPPING[model_type](**copy.deepcopy(dict(self.sizes)))

    def build(self, *, for_cpu: bool = False) -> Any:
        """Return the model without its first values, frozen as its notebook does it."""
        model = self.kind(self.config(), initialise=False, for_cpu=for_cpu, **self.options)
        if self.lora_rank:
            lora.train_only(model, model.unfrozen_weights(), rank=self.lora_rank)
        if hasattr(model, "feature_encoder"):
            model.feature_encoder.trainable = False
        return model

    def compile(self, model: Any) -> Any:
        """Give a model its optimizer, and return it."""
        schedule = training.warmup_cosine(self.rate, _HORIZON, 0)
        optimizer = training.AdamW(schedule, weight_decay=0.01, global_clipnorm=1.0)
        memory = {"accumulation_steps": self.passes, "rematerialise": self.rematerialise}
        model.compile(optimizer, jit_compile=True, **memory)
        return model

    def model(self, *, for_cpu: bool = False, initialise: bool = True) -> Any:
        """Return the model, ready to train."""
        model = self.build(for_cpu=for_cpu)
        if initialise:
            weights.initialise(model.weight_links(), seed=0)
        return self.compile(model)

    def batch_size(self, devices: int) -> int:
        """Return the rows in a step."""
        return self.device_rows * self.passes * devices

    def full_batch(self, devices: int, seed: int = 0) -> Any:
        """Return a batch of the longest shape, whose rows fill from half of it to all."""
        shares = np.random.default_rng(seed).uniform(0.5, 1, (self.batch_size(devices), 1))
        return self.batch(np.ceil(shares * self.row), self.row, seed)

    def batch(self, lengths: np.ndarray, shape: tuple[int, int], seed: int = 0) -> Any:
        """Return rows of noise with these `(input, target)` lengths, padded to `shape`."""
        chance, config, rows = np.random.default_rng(seed), self.config(), len(lengths)
        inputs, targets = np.ascontiguousarray(lengths.T, np.int32)
        by_row = np.full(rows, 1 / rows, np.float32)
        if self.kind is resnet.MotionModel:
            images = chance.integers(256, size=(rows, config.num_channels, *shape), dtype=np.uint8)
            paths = chance.random((rows, FUTURE_STEPS, 2), np.float32).cumsum(axis=1)
            known = np.ones((rows, FUTURE_STEPS), np.float32)
            return images, {"positions": paths, "availabilities": known}, by_row

        def ids(counts: np.ndarray, length: int) -> np.ndarray:
            drawn = [chance.integers(3, config.vocab_size, count) for count in counts]
            return batching.pad(drawn, (rows, length), np.int32)

        if issubclass(self.kind, classifier.Classifier | t5.T5):
            given = {"tokens": ids(inputs, shape[0]), "num_tokens": inputs}
        else:
            sounds = [chance.standard_normal(count, np.float32) for count in inputs]
            given = {"audio": batching.pad(sounds, (rows, shape[0]), np.float32)}
            given["num_samples"] = inputs
        labels = ids(targets, shape[1])
        if issubclass(self.kind, classifier.Classifier):
            return given, labels % config.num_labels, by_row[:, None]
        if self.kind is wav2vec2.Wav2Vec2ForCTC:
            return given, {"labels": labels, "num_labels": targets}, by_row
        by_token = ((labels > 0) / targets.sum()).astype(np.float32)
        return given | {"targets": labels}, labels, by_token


def _of_both_stacks(**sizes: int) -> dict[str, int]:
    return {f"{stack}_{n}": size for stack in ("encoder", "decoder") for n, size in sizes.items()}


_SMALL_TEXT = {**roberta.RobertaClassifier.tiny, "initializer_range": 0.1}
CASES = {
    case.name: case
    for case in (
        Case(
            "xls-r-300m",
            wav2vec2.Wav2Vec2ForCTC,
            {"hidden_size": 1024, "intermediate_size": 4096, "vocab_size": 80}
            | {"num_hidden_layers": 24, "num_attention_heads": 16, "mask_time_prob": 0.075}
            | {"feat_extract_norm": "layer", "do_stable_layer_norm": True, "conv_bias": True},
            (wav2vec2.FULL_BATCH_SAMPLES, 200),
            {"initializer_range": 0.1, "mask_time_length": 2},
            (8000, 6),
        ),
        Case(
            "whisper-turbo-lora",
            whisper.Whisper,
            {"d_model": 1280, "vocab_size": 51_866, "num_mel_bins": 128, "apply_spec_augment": True}
            | {"encoder_layers": 32, "decoder_layers": 4}
            | _of_both_stacks(attention_heads=20, ffn_dim=5120),
            (480_000, 224),
            {"init_std": 0.1, "max_source_positions": 40},
            (12_800, 8),
            {"prompt": [1001, 1002]},
            device_rows=4,
            passes=4,
            rematerialise=True,
            lora_rank=32,
        ),
        Case(
            "t5-base",
            t5.T5,
            {"d_model": 768, "d_ff": 3072, "num_layers": 12, "num_heads": 12}
            | {"decoder_start_token_id": 0},
            (256, 56),
            {},
            (16, 8),
            {"own_head": False, "scaled": True},
            rematerialise=True,
        ),
        Case(
            "roberta-base",
            roberta.RobertaClassifier,
            {"vocab_size": 50_265, "max_position_embeddings": 514, "type_vocab_size": 1}
            | {"num_labels": 4},
            (512, 1),
            _SMALL_TEXT,
            (16, 1),
        ),
        Case(
            "qwen-1.5b-lora",
            llama.LlamaClassifier,
            {"vocab_size": 151_936, "hidden_size": 1536, "intermediate_size": 8960}
            | {"num_hidden_layers": 28, "num_attention_heads": 12, "num_key_value_heads": 2}
            | {"rope_theta": 1e6, "pad_token_id": 0, "num_labels": 4},
            (512, 1),
            _SMALL_TEXT | {"num_key_value_heads": 1},
            (16, 1),
            {"frozen": True},
            device_rows=4,
            rematerialise=True,
            lora_rank=16,
        ),
        Case(
            "resnet-50",
            resnet.MotionModel,
            {"num_channels": 25},
            (224, 224),
            {},
            (32, 32),
            {"modes": 3},
        ),
    )
}
