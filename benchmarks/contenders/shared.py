"""What the training comparisons have in common: their batches, and a round of each side."""

import contextlib
import os
import pickle
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

Round = Callable[[], tuple[float, Any]]
RATE, DECAY, CLIP = 1e-5, 0.01, 1.0
_ENDLESS = 10**6


def start() -> None:
    """Start our runtime, on the backend that the environment names."""
    from common import runtime

    runtime.setup(backend=os.environ.get("KERAS_BACKEND", "jax"), accelerator="cpu")


def grouped(lengths: Sequence[int], batch_size: int, count: int) -> list[list[int]]:
    """Return `count` of the batches that transformers' Trainer would make, from short to long.

    Both sides get these. The peer pads each to its own longest row, and we to our buckets.
    """
    import torch
    from transformers.trainer_pt_utils import get_length_grouped_indices

    order = get_length_grouped_indices(lengths, batch_size, generator=torch.manual_seed(0))
    batches = [
        order[at : at + batch_size] for at in range(0, len(order) - batch_size + 1, batch_size)
    ]
    batches.sort(key=lambda rows: max(lengths[row] for row in rows))
    return [batches[int((place + 0.5) * len(batches) / count)] for place in range(count)]


def save(scratch: Path, content: Any) -> None:
    """Leave `content` for the contenders."""
    (scratch / "prepared").write_bytes(pickle.dumps(content))


def load(scratch: Path) -> Any:
    """Return what `save` left."""
    return pickle.loads((scratch / "prepared").read_bytes())


def compile_ours(model: Any) -> None:
    """Give a model the notebooks' optimizer and schedule."""
    from common import training

    schedule = training.warmup_cosine(RATE, _ENDLESS, 0)
    optimizer = training.AdamW(schedule, weight_decay=DECAY, global_clipnorm=CLIP)
    memory = {"accumulation_steps": model.accumulation_steps, "rematerialise": model.rematerialise}
    model.compile(optimizer, jit_compile=True, **memory)


def our_training(
    model: Any, batches: Sequence[Any], amount: float, scratch: Path, *, saves: bool = False
) -> Round:
    """Return a round of the notebooks' `fit`: one step on each batch, and an empty validation.

    Args:
        saves: End each round with a checkpoint. The peers write none.
    """
    import keras
    import pandas as pd

    from common import callbacks, runs
    from common.cli import catalogue

    compile_ours(model)
    settings = catalogue.Notebook("05").defaults | {"MODEL": "tiny", "MONITOR": "error"}
    settings |= {"STEPS": _ENDLESS, "EVALUATE_EVERY": len(batches), "PATIENCE": _ENDLESS}
    settings |= {"OUTPUT_DIR": tempfile.mkdtemp(dir=scratch)}
    run: runs.Run = runs.Run(
        model,
        settings,
        rows=1,
        batch_size=1,
        must_match={},
        evaluate=lambda: callbacks.Evaluation({"error": run.step}, pd.DataFrame()),
        export=lambda folder: None,
        higher_is_better=False,
        dummies=list({str(keras.tree.map_structure(np.shape, b)): b for b in batches}.values()),
    )
    fit_callbacks = [run, callbacks.EarlyStopping(run, _ENDLESS), *run.loggers]

    def work() -> tuple[float, Any]:
        if not run.step:
            run.begin()
        run.steps = run.step + len(batches)
        with contextlib.nullcontext() if saves else mock.patch.object(run, "save"):
            model.fit(batches, callbacks=fit_callbacks, **run.fit_options)
        return amount, float(np.mean([row["loss"] for row in run.finished_rows[-len(batches) :]]))

    return work


def bare_training(model: Any, batches: Sequence[Any]) -> Round:
    """Return a round that only calls a model's step, on batches that are on the device already."""
    import jax

    from common import compiled

    placed = {id(batch): batch for batch in batches}
    placed, program = jax.device_put(placed), compiled.training_step(model, batches[0])
    state = program.state

    def work() -> tuple[float, Any]:
        nonlocal state
        for batch in batches:
            logs, state = program.jitted(state, placed[id(batch)])
        return len(batches), float(logs["batch_loss"])

    return work


def their_training(
    model: Any,
    batches: Sequence[dict[str, np.ndarray]],
    amount: float,
    *,
    passes: int = 1,
    in_bfloat16: bool = False,
) -> Round:
    """Return the same round for PyTorch, with fused AdamW and without the Trainer's overhead."""
    import torch

    trained = [parameter for parameter in model.train().parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, RATE, weight_decay=DECAY, fused=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, _ENDLESS)
    device = trained[0].device
    tensors = [{name: torch.from_numpy(array) for name, array in b.items()} for b in batches]
    if device.type == "cuda":  # As a data loader leaves them, so that sending one blocks nothing.
        tensors = [{name: own.pin_memory() for name, own in b.items()} for b in tensors]

    def step(batch: dict[str, Any]) -> Any:
        parts = {n: own.to(device, non_blocking=True).chunk(passes) for n, own in batch.items()}
        for at in range(passes):
            with torch.autocast(device.type, torch.bfloat16, enabled=in_bfloat16):
                loss = model(**{name: own[at] for name, own in parts.items()})["loss"]
            (loss / passes).backward()
        torch.nn.utils.clip_grad_norm_(trained, CLIP)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        return loss.detach()

    return lambda: (amount, torch.stack(list(map(step, tensors))).mean().item())
