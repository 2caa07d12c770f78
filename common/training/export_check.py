"""Check that an export, loaded afresh, gives the outputs of the model that was scored."""

import contextlib
import io
import math
import sys
from collections.abc import Callable
from pathlib import Path
from types import FunctionType
from typing import Any

import keras
import numpy as np
from joblib.externals import loky

from common import compiled, outputs, progress, runtime
from common.errors import InputError
from common.models import keras_internals
from common.runtime import processes
from common.training import user_code

Loader = Callable[[Path], keras.Model]
# The error that rounding can cause, as shares of the outputs' spread and of their size. A merged
# LoRA update is rounded once more than a live one, and accelerators multiply in fewer bits.
_FLOAT32, _FEWER_BITS = (1e-3, 1e-4), (0.1, 0.01)
_MOST_COLUMNS = 512  # Logits over a whole vocabulary would take gigabytes.
_ALONE_ON_THE_CPU = {"JAX_PLATFORMS": "cpu", "CUDA_VISIBLE_DEVICES": ""}


@progress.waiting("Checking the export")
def check(model: keras.Model, load: Loader, inputs: Any, folder: Path) -> None:
    """Compare `model` with `folder/model`. If they differ, move that aside and raise an error.

    Args:
        load: Builds a model from an export. It must be a function of a module.
        inputs: One real batch.
    """
    live, export = _outputs(model, inputs), folder / "model"
    is_jax = keras.backend.backend() == "jax"
    # Otherwise this process would build the same edited model, or could not make room for it.
    if processes.count == 1 and (is_jax or runtime.on_cpu()) and not _is_code_edited(model):
        keras_internals.move_to_host(model)
        try:
            loaded = _outputs_of_export(load, export, inputs)
        finally:
            keras_internals.move_to_devices(model)
    else:
        loaded = processes.from_leader(lambda: _in_a_new_process(load, export, inputs))

    is_exact = runtime.on_cpu() and keras.config.dtype_policy().compute_dtype == "float32"
    if len(live) == len(loaded) and all(
        _agree(*pair, *(_FLOAT32 if is_exact else _FEWER_BITS))
        for pair in zip(live, loaded, strict=True)
    ):
        print("Loaded afresh, the export gives this model's outputs.")
        return
    aside = folder / outputs.OUTDATED / "model"
    processes.from_leader(lambda: _move(export, aside))
    raise InputError(
        "The export gives other outputs than the model that was scored, so it moved to "
        f"{aside}. A cell has probably changed what the model computes, such as its pooling, and "
        f"an export holds only weights and a config. The run is safe in "
        f"{folder / outputs.CHECKPOINTS}. Undo that change and set RESTART=True. Or, to use the "
        "model only where the change is made, take load_export out of runs.Run, and run again."
    )


def _agree(live: np.ndarray, loaded: np.ndarray, of_spread: float, of_size: float) -> bool:
    if live.shape != loaded.shape:
        return False
    error, size = (np.sqrt(np.mean(np.square(values))) for values in (live - loaded, live))
    return bool(error <= of_spread * live.std() + of_size * size)


def _outputs(model: keras.Model, inputs: Any) -> list[np.ndarray]:
    def forward(batch: Any) -> list[Any]:
        parts = keras.tree.flatten(model(batch))
        return [part[..., :: math.ceil(part.shape[-1] / _MOST_COLUMNS)] for part in parts]

    return [np.asarray(part, float) for part in compiled.function(model, forward)(inputs)]


def _outputs_of_export(load: Loader, export: Path, inputs: Any) -> list[np.ndarray]:
    with contextlib.redirect_stdout(io.StringIO()):
        model = load(export)
    try:
        return _outputs(model, inputs)
    finally:
        keras_internals.move_to_host(model)


def _in_a_new_process(load: Loader, export: Path, inputs: Any) -> list[np.ndarray]:
    variables = _ALONE_ON_THE_CPU | {"KERAS_BACKEND": keras.backend.backend()}
    with loky.ProcessPoolExecutor(1, env=variables) as pool:
        return pool.submit(_outputs_of_export, load, export.absolute(), inputs).result()


def _is_code_edited(model: keras.Model) -> bool:
    """Return whether a cell has replaced a function or a method of the package's models."""
    names = [name for name in list(sys.modules) if name.startswith("common.") and ".model" in name]
    members = [member for name in names for member in vars(sys.modules[name]).values()]
    code = [member for member in members if isinstance(member, type | FunctionType)]
    return any(map(user_code.is_users, [model, *code]))


def _move(export: Path, aside: Path) -> None:
    aside.parent.mkdir(exist_ok=True)
    outputs.remove(aside)
    export.rename(aside)
