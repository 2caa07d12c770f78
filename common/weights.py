"""Move weights between PyTorch's names and Keras variables, losing none silently.

An architecture lists its `Link`s once, and that list serves loading and saving.
"""

import fnmatch
import json
import zlib
from collections.abc import Mapping, MutableMapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import keras
import numpy as np
import pandas as pd
import safetensors.numpy

from common.errors import InputError
from common.hub import tensor_files

__all__ = ["Link", "load", "save", "table"]

_MAX_LISTED = 12
_HEADER_START = 8  # A safetensors file begins with the size of its header.


@dataclass(frozen=True)
class Link:
    """One PyTorch tensor and the Keras variable that holds it.

    Attributes:
        axes: The transpose from PyTorch's layout to Keras's, if they differ.
        std: The spread of a fresh value. None keeps the zeros or ones it was built with.
        layer: The variable's layer, if under LoRA that may hold an `update` to be `merged` into it.
    """

    name: str
    variable: keras.Variable
    axes: tuple[int, ...] | None = None
    std: float | None = None
    layer: Any = None

    @property
    def value(self) -> np.ndarray:
        """The tensor as a checkpoint has it: in float32, with any update merged in."""
        value = np.asarray(self.variable.numpy(), np.float32)
        if self.layer and self.layer.update is not None:
            value = self.layer.merged(value)
        return self.to_torch(value)

    @property
    def torch_shape(self) -> tuple[int, ...]:
        """The tensor's shape in a checkpoint."""
        shape = tuple(self.variable.shape)
        return tuple(shape[axis] for axis in np.argsort(self.axes)) if self.axes else shape

    def to_keras(self, tensor: np.ndarray) -> np.ndarray:
        """Return `tensor` in the variable's layout and dtype."""
        return np.asarray(tensor.transpose(self.axes) if self.axes else tensor, self.variable.dtype)

    def to_torch(self, value: np.ndarray) -> np.ndarray:
        """Return a value or gradient of the variable in the checkpoint's layout."""
        return np.ascontiguousarray(value.transpose(np.argsort(self.axes)) if self.axes else value)


def dense(name: str, layer: Any, std: float | None) -> list[Link]:
    """Link a `layers.Dense` to a `torch.nn.Linear`, whose matrix is `(outputs, inputs)`."""
    bias = [Link(f"{name}.bias", layer.bias)] if layer.use_bias else []
    return [Link(f"{name}.weight", layer.base_kernel, (1, 0), std, layer), *bias]


def norm(name: str, layer: keras.layers.Layer) -> list[Link]:
    """Link the scale of a normalisation layer, and its offset if it has one."""
    offset = [] if layer.beta is None else [Link(f"{name}.bias", layer.beta)]
    return [Link(f"{name}.weight", layer.gamma), *offset]


def first_values(seed: int, name: str, shape: Sequence[int], std: float) -> np.ndarray:
    """Return a weight's normal starting values, which depend only on `seed` and its `name`."""
    generator = np.random.default_rng([seed, zlib.crc32(name.encode())])
    return generator.standard_normal(shape, np.float32) * np.float32(std)


def initialise(links: Sequence[Link], seed: int) -> None:
    """Give the linked variables fresh values that depend only on `seed` and their names."""
    for link in links:
        if link.std is not None:
            value = first_values(seed, link.name, link.variable.shape, link.std)
            link.variable.assign(value)


def drop(tensors: MutableMapping[str, np.ndarray], prefix: str, reason: str) -> None:
    """Take out and name the tensors under `prefix`, if there are any: usually an old head."""
    if names := sorted(name for name in tensors if name.startswith(prefix)):
        print(f"Left out ({reason}): {', '.join(names)}")
    for name in names:
        del tensors[name]


def load(
    links: Sequence[Link],
    tensors: Mapping[str, np.ndarray],
    *,
    source: str,
    seed: int = 0,
    may_be_new: Mapping[str, str] | None = None,
    left_out: Mapping[str, str] | None = None,
) -> None:
    """Assign `tensors` to the linked variables, or list everything that prevents it.

    Args:
        links: A model's `weight_links()`, or your own.
        tensors: By PyTorch's names, as `safetensors.numpy.load_file` returns them.
        source: The checkpoint's name, for messages.
        seed: Seeds the weights that are absent.
        may_be_new: Patterns of the names that may be absent, each with the reason.
        left_out: Patterns of the names that have no variable on purpose, with reasons.

    Example:
        PyTorch stores a dense layer's matrix as `(outputs, inputs)`, and Keras its transpose.

        >>> kernel = keras.Variable(np.zeros((3, 1), "float32"))
        >>> tensors = {"head.weight": np.float32([[1, 2, 3]]), "pooler.weight": np.zeros(1)}
        >>> links = [Link("head.weight", kernel, axes=(1, 0))]
        >>> load(links, tensors, source="my file", left_out={"pooler.*": "never used"})
        Loaded 1 tensors from my file.
        Left out (never used): pooler.weight
        >>> kernel.numpy().tolist()
        [[1.0], [2.0], [3.0]]
    """
    linked = {link.name for link in links}
    new, missing = _excuse([name for name in linked if name not in tensors], may_be_new)
    unused, unexpected = _excuse([name for name in tensors if name not in linked], left_out)
    present = [link for link in links if link.name in tensors]
    problems = [f"missing: {name}" for name in missing]
    problems += [f"unexpected: {name}" for name in unexpected]
    for link in present:
        tensor = tensors[link.name]
        if tensor.shape != link.torch_shape:
            problems.append(f"misshapen: {link.name} is {tensor.shape}, not {link.torch_shape}")
        elif not np.isfinite(tensor).all():
            problems.append(f"not finite: {link.name}")
    if problems:
        raise InputError(
            f"The weights of {source} do not match its config.json. Choose another MODEL, or "
            "set PRETRAINED=False to use the config alone.\n  " + "\n  ".join(problems)
        )

    for link in present:
        link.variable.assign(link.to_keras(tensors[link.name]))
        if link.layer and (update := link.layer.update) is not None:
            update.assign(np.zeros(update.shape, np.float32))
    initialise([link for link in links if link.name not in tensors], seed)
    print(f"Loaded {len(present)} tensors from {source}.")
    for action, groups in (("Newly initialised", new), ("Left out", unused)):
        for reason, names in groups.items():
            # A long list would hide the short ones.
            shown = names if len(names) <= _MAX_LISTED else [f"{len(names)} like {names[0]}"]
            print(f"{action} ({reason}): {', '.join(shown)}")


def save(links: Sequence[Link], folder: Path, name: str = "model.safetensors") -> None:
    """Write the linked variables to the file `name` in `folder`."""
    tensors = {link.name: link.value for link in links}
    metadata = {"format": "pt", tensor_files.FORMAT_KEY: str(tensor_files.FORMAT_VERSION)}
    safetensors.numpy.save_file(tensors, folder / name, metadata)
    # The library orders the metadata by chance. In one order, equal models are equal files.
    ordered = json.dumps({"__metadata__": metadata}, separators=(",", ":")).encode()[:-1]
    with (folder / name).open("r+b") as file:
        file.seek(_HEADER_START)
        if sorted(file.read(len(ordered))) == sorted(ordered):
            file.seek(_HEADER_START)
            file.write(ordered)


def table(links: Sequence[Link]) -> pd.DataFrame:
    """Return the mapping, a row for each tensor."""
    return pd.DataFrame(
        {
            "PyTorch name": link.name,
            "PyTorch shape": link.torch_shape,
            "Keras variable": link.variable.path,
            "Keras shape": tuple(link.variable.shape),
        }
        for link in links
    )


def _excuse(
    names: Sequence[str], reasons: Mapping[str, str] | None
) -> tuple[dict[str, list[str]], list[str]]:
    """Split `names` into those that a pattern excuses, by reason, and the rest."""
    excused: dict[str, list[str]] = {}
    rest = []
    for name in sorted(names):
        for pattern, reason in (reasons or {}).items():
            if fnmatch.fnmatchcase(name, pattern):
                excused.setdefault(reason, []).append(name)
                break
        else:
            rest.append(name)
    return excused, rest
