"""The matrix products of a block's dense layers and their gradients, with nothing around them.

Their ratio is the lead that the libraries alone would give one side, on this processor.
"""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.contenders.shared import Round

# The tokens in a typical batch of the training comparisons, the model's width and its inner width.
T5, ROBERTA = (8 * 224, 512, 2048), (32 * 14, 768, 3072)
REPEATS = 12


def _products(inputs: Any, kernel: Any, slope: Any) -> tuple[Any, ...]:
    return inputs @ kernel, slope @ kernel.T, inputs.T @ slope


def _round(sizes: tuple[int, int, int], convert: Any, multiply: Callable[..., Any]) -> Round:
    """Return a round whose amount is in GFLOP."""
    (tokens, width, inner), chance = sizes, np.random.default_rng(0)
    kernels = [*[(width, width)] * 4, (width, inner), (inner, width)]
    shapes = [((tokens, rows), (rows, units), (tokens, units)) for rows, units in kernels]
    operands = [[convert(chance.standard_normal(s, np.float32)) for s in own] for own in shapes]

    def work() -> tuple[float, Any]:
        for three in operands * REPEATS:
            multiply(*three)
        return REPEATS * sum(6 * tokens * rows * units for rows, units in kernels) / 1e9, None

    return work


def _in_jax(data: Path, scratch: Path, sizes: tuple[int, int, int]) -> Round:
    import jax

    jitted = jax.jit(_products)
    return _round(sizes, jax.device_put, lambda *three: jax.block_until_ready(jitted(*three)))


def _in_torch(data: Path, scratch: Path, sizes: tuple[int, int, int]) -> Round:
    import torch

    return _round(sizes, torch.from_numpy, _products)


t5, t5_torch = (functools.partial(side, sizes=T5) for side in (_in_jax, _in_torch))
roberta, roberta_torch = (functools.partial(side, sizes=ROBERTA) for side in (_in_jax, _in_torch))
