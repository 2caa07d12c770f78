"""Training each family on a GPU, at its full run's size, with random weights and synthetic rows.

With REHEARSE=1, tiny models train on the CPU. That tries this code, and measures nothing.
"""

import os
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.contenders import shared
from benchmarks.contenders.shared import Round
from common import batching, runtime

DEVICE = "cpu" if os.environ.get("REHEARSE") else "gpu"
BATCHES = 4 if DEVICE == "cpu" else 24
_SPREAD = 0.5  # Of the lengths' logarithms. The median row has a third of the longest's length.
_ONE_SHAPE = ("whisper-turbo-lora", "resnet-50")


def prepare(data: Path, scratch: Path, name: str) -> None:
    """Make the same rows for both sides: in our buckets, and padded to each batch's longest."""
    case = _case(name, "cpu")
    size, chance = case.batch_size(devices=1), np.random.default_rng(0)
    shares = np.clip(chance.lognormal(np.log(1 / 3), _SPREAD, (200 * size, 1)), 0.1, 1)
    lengths = np.ceil(shares * case.row).astype(int)
    buckets = batching.choose_buckets(lengths[:, 0], 0, min(8, case.row[0] // 8))
    ours, theirs = list[Any](), list[Any]()
    for seed, rows in enumerate(shared.grouped(lengths[:, 0].tolist(), size, BATCHES)):
        longest = lengths[rows].max(axis=0)
        bucket = next(length for length in buckets if length >= longest[0])
        shapes = [(bucket, lengths[lengths[:, 0] <= bucket, 1].max()), tuple(longest)]
        if name in _ONE_SHAPE:
            shapes = [case.row, case.row if name == "resnet-50" else (case.row[0], longest[1])]
        for made, shape in zip((ours, theirs), shapes, strict=True):
            made.append(case.batch(lengths[rows], shape, seed))
    recipe = case.passes, case.rematerialise, case.lora_rank
    shared.save(scratch, (name, ours, (case.config(), recipe, list(map(_for_torch, theirs)))))


def ours(data: Path, scratch: Path) -> Round:
    """Train through the notebooks' `fit`."""
    name, batches, _ = shared.load(scratch)
    model = _case(name, DEVICE).model()
    return shared.our_training(model, batches, len(batches), scratch)


def bare(data: Path, scratch: Path) -> Round:
    """Call the same steps on batches that are on the device already. `fit` loses the difference."""
    name, batches, _ = shared.load(scratch)
    shared.compile_ours(model := _case(name, DEVICE).model())
    return shared.bare_training(model, batches)


def eager(data: Path, scratch: Path, *, is_compiled: bool = False) -> Round:
    """Train transformers' model in bfloat16, with fused attention and our memory settings."""
    import torch

    _, _, (config, (passes, rematerialise, rank), batches) = shared.load(scratch)
    model = _their_model(config, rematerialise, rank).to("cuda" if DEVICE == "gpu" else "cpu")
    options: dict[str, Any] = {"passes": passes, "in_bfloat16": True}
    model = torch.compile(model) if is_compiled else model
    return shared.their_training(model, batches, len(batches), **options)


def compiled(data: Path, scratch: Path) -> Round:
    """Do the same under `torch.compile`."""
    return eager(data, scratch, is_compiled=True)


def _case(name: str, accelerator: str) -> Any:
    runtime.setup(accelerator=accelerator, precision="bfloat16")
    from common.self_test import families

    return families.CASES[name].small() if DEVICE == "cpu" else families.CASES[name]


def _for_torch(batch: Any) -> dict[str, np.ndarray]:
    """Return one of our batches by transformers' names."""
    inputs, targets, weights = batch
    if not isinstance(inputs, dict):
        return {"images": inputs, "positions": targets["positions"]}

    def real(counts: np.ndarray, padded: np.ndarray) -> np.ndarray:
        return (np.arange(padded.shape[1]) < counts[:, None]).astype(np.int64)

    if isinstance(targets, dict):
        targets, weights = targets["labels"], real(targets["num_labels"], targets["labels"])
    labels = {"labels": np.where(weights > 0, targets, -100).astype(np.int64)}
    if "tokens" in inputs:
        mask = real(inputs["num_tokens"], inputs["tokens"])
        return labels | {"input_ids": inputs["tokens"].astype(np.int64), "attention_mask": mask}
    if "targets" not in inputs:
        mask = real(inputs["num_samples"], inputs["audio"])
        return labels | {"input_values": inputs["audio"], "attention_mask": mask}
    from common.speech.model import log_mel  # The usual recipe makes spectrograms beforehand.

    return labels | {"input_features": np.asarray(log_mel(inputs["audio"], 128)).swapaxes(1, 2)}


def _their_model(config: Any, rematerialise: bool, rank: int) -> Any:
    import peft
    import transformers

    if config.model_type == "resnet":
        return _motion_model(config)
    config.layerdrop = 0.0
    model = {
        "wav2vec2": transformers.AutoModelForCTC,
        "whisper": transformers.AutoModelForSpeechSeq2Seq,
        "t5": transformers.AutoModelForSeq2SeqLM,
    }.get(config.model_type, transformers.AutoModelForSequenceClassification)
    model = model.from_config(config)  # It takes PyTorch's fused attention wherever it has that.
    if config.model_type == "wav2vec2":
        model.freeze_feature_encoder()
    if rematerialise:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    if rank:
        kept = ["score"] if hasattr(model, "score") else None
        lora = peft.LoraConfig(r=rank, target_modules="all-linear", modules_to_save=kept)
        model = peft.get_peft_model(model, lora)
    return model


def _motion_model(config: Any) -> Any:
    import torch
    import transformers

    class Paths(torch.nn.Module):
        """A ResNet with three modes of 50 steps, and the competition's loss."""

        def __init__(self) -> None:
            super().__init__()
            self.body = transformers.ResNetModel(config).to(memory_format=torch.channels_last)
            self.head = torch.nn.Linear(config.hidden_sizes[-1], 3 * 101)

        def forward(self, images: Any, positions: Any) -> dict[str, Any]:
            images = images.contiguous(memory_format=torch.channels_last) / 255
            found = self.head(self.body(images).pooler_output.flatten(1)).float()
            errors = found[:, 3:].reshape(-1, 3, 50, 2).cumsum(2) - positions[:, None]
            logs = found[:, :3].log_softmax(1) - errors.square().sum((2, 3)) / 2
            return {"loss": -logs.logsumexp(1).mean()}

    return Paths()
