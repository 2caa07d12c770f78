"""Write and read a checkpoint: one safetensors file, which takes its name only once it is whole.

Its tensor `state` is JSON, and the others are variables. docs/formats.md has the details.
"""

import contextlib
import dataclasses
import json
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from common import outputs
from common.errors import InputError
from common.files import json_files
from common.hub import tensor_files
from common.training import migration
from common.training.description import Description, Stage
from common.training.model_state import MODEL, OPTIMIZER, Arrays

FORMAT_VERSION = 2
_ROWS, _COLUMNS = "rows/", "columns/"


class DamagedCheckpointError(InputError):
    """A checkpoint that is cut, corrupt or no checkpoint at all."""


def name(step: int) -> str:
    """Return the name of the checkpoint of a step."""
    return f"step-{step:09d}.safetensors"


def as_json(run: Description, progress: Mapping[str, Any]) -> dict[str, Any]:
    """Return the `state` that stores a run. `progress` is the trainer state's."""
    state = {key: getattr(run, key) for key in ("step", "release", "identity", "settings")}
    stages = [dataclasses.asdict(stage) for stage in run.stages]
    return state | {"scoring": run.scoring, "progress": {**progress, "stages": stages}}


def from_json(
    state: Mapping[str, Any], shapes: dict[str, tuple[int, ...]], path: Path
) -> Description:
    """Return the run that a `state` stores."""
    stages = [Stage(**stage) for stage in state["progress"]["stages"]]
    plain = {key: state[key] for key in ("step", "release", "identity", "settings", "scoring")}
    stale = sum(state["progress"]["stale"][-1:])
    return Description(shapes=shapes, stages=stages, stale=stale, path=path, **plain)


def write(path: Path, arrays: Arrays, state: Mapping[str, Any]) -> None:
    """Write a checkpoint."""
    # safetensors stores an array's memory as it lies, whatever its strides.
    tensors = {key: np.require(array, requirements="C") for key, array in arrays.items()}
    tensors["state"] = np.frombuffer(json.dumps(state).encode(), np.uint8)
    checksum = 0
    for key in sorted(tensors):
        checksum = _add_to_checksum(checksum, key, tensors[key])
    path.parent.mkdir(exist_ok=True)
    with outputs.replacing(path) as partial:
        metadata = {tensor_files.FORMAT_KEY: str(FORMAT_VERSION), "crc32": str(checksum)}
        safetensors.numpy.save_file(tensors, partial, metadata)


def describe(path: Path, *, verify: bool = True) -> Description:
    """Return the run in a checkpoint.

    Args:
        verify: Read every tensor, one at a time, and check that the file is whole.
    """
    with _opened(path) as file:
        keys, checksum = sorted(file.keys()), 0
        for key in keys if verify else []:
            checksum = _add_to_checksum(checksum, key, file.get_tensor(key))
        if verify and str(checksum) != file.metadata()["crc32"]:
            raise ValueError("its checksum is wrong")
        variables = [key for key in keys if key.startswith(MODEL)]
        shapes = {k.removeprefix(MODEL): tuple(file.get_slice(k).get_shape()) for k in variables}
        return from_json(_state(file), shapes, path)


def read(path: Path) -> tuple[Arrays, dict[str, Any]]:
    """Return the variables and the `progress` of a checkpoint that `describe` has verified."""
    with _opened(path) as file:
        arrays = {key: file.get_tensor(key) for key in list(file.keys()) if key != "state"}
        progress = _state(file)["progress"]
    factored = [key.removeprefix(_ROWS) for key in arrays if key.startswith(_ROWS)]
    for key in factored:
        arrays[key] = arrays.pop(_ROWS + key) * arrays.pop(_COLUMNS + key)
    if factored:
        print(
            "This checkpoint was made compact to fit its disk, so the optimizer goes on from an "
            "estimate of its state. The losses will differ a little from an unbroken run's."
        )
    return arrays, progress


def compact(arrays: Arrays) -> Arrays:
    """Return a checkpoint's variables with each of the optimizer's matrices as two vectors.

    As in Adafactor, a second moment is close to the product of its rows' and columns' means. A
    momentum has no such form, so it starts again from 0, which costs about ten steps.

    Example:
        >>> moment = np.float32([[1, 3], [2, 6]])
        >>> rows, columns = compact({"optimizer/moment": moment}).values()
        >>> (rows * columns).tolist()
        [[1.0, 3.0], [2.0, 6.0]]
    """
    smaller = {}
    for key, array in arrays.items():
        if not key.startswith(OPTIMIZER) or array.ndim < 2:
            smaller[key] = array
            continue
        rows = array.mean(axis=-1, keepdims=True)
        columns = array.mean(axis=tuple(range(array.ndim - 1)))
        is_second_moment = array.min() >= 0 and rows.mean() > 0
        smaller[_ROWS + key] = rows / rows.mean() if is_second_moment else np.zeros_like(rows)
        smaller[_COLUMNS + key] = columns
    return smaller


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        with safetensors.safe_open(path, "numpy") as file:
            json_files.check_version(
                int(file.metadata()[tensor_files.FORMAT_KEY]), FORMAT_VERSION, path
            )
            yield file
    except InputError:
        raise
    except (safetensors.SafetensorError, OSError, KeyError, TypeError, ValueError) as error:
        raise DamagedCheckpointError(f"{path} is damaged ({str(error)[:80]})") from None


def _state(file: Any) -> dict[str, Any]:
    state = json_files.parse(file.get_tensor("state").tobytes())
    return migration.checkpoint(state) if file.metadata()[tensor_files.FORMAT_KEY] == "1" else state


def _add_to_checksum(checksum: int, key: str, tensor: np.ndarray) -> int:
    checksum = zlib.crc32(f"{key} {tensor.dtype} {tensor.shape}".encode(), checksum)
    return zlib.crc32(tensor.ravel().view(np.uint8).data, checksum)
