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
    model.compile(optimizer, jit_compile=True)


def our_training(
    model: Any, batches: Sequence[Any], amount: float, scratch: Path, *, saves: bool = False
) -> Round:
    """Return a round of the notebooks' `fit`: one step on each batch, and an empty validation.

    Args:
        saves: End each round with a checkpoint. The peers write none.
    """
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
        dummies=list({id(batch): batch for batch in batches}.values()),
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


def their_training(model: Any, batches: Sequence[dict[str, np.ndarray]], amount: float) -> Round:
    """Return the same round for PyTorch, with fused AdamW and without the Trainer's overhead."""
    import torch

    trained = [parameter for parameter in model.train().parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, RATE, weight_decay=DECAY, fused=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, _ENDLESS)

    def step(batch: dict[str, np.ndarray]) -> float:
        loss = model(**{name: torch.from_numpy(array) for name, array in batch.items()}).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, CLIP)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        return loss.item()

    return lambda: (amount, float(np.mean(list(map(step, batches)))))
