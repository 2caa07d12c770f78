"""What the training comparisons have in common: their batches, and a round of each side."""

import os
import pickle
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

Round = Callable[[], tuple[float, Any]]
RATE, DECAY, CLIP = 1e-5, 0.01, 1.0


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


def our_training(model: Any, batches: Sequence[Any], amount: float) -> Round:
    """Return a round of one step on each batch."""
    from common import training

    model.compile(training.AdamW(RATE, weight_decay=DECAY, global_clipnorm=CLIP), jit_compile=True)

    def work() -> tuple[float, Any]:
        losses = [model.train_on_batch(*batch, return_dict=True)["batch_loss"] for batch in batches]
        return amount, float(np.mean(losses))

    return work


def their_training(model: Any, batches: Sequence[dict[str, np.ndarray]], amount: float) -> Round:
    """Return the same round for PyTorch, with fused AdamW and without the Trainer's overhead."""
    import torch

    trained = [parameter for parameter in model.train().parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, RATE, weight_decay=DECAY, fused=True)

    def step(batch: dict[str, np.ndarray]) -> float:
        loss = model(**{name: torch.from_numpy(array) for name, array in batch.items()}).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, CLIP)
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    return lambda: (amount, float(np.mean(list(map(step, batches)))))
