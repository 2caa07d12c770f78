"""Find the files that hold a model's weights, and read them a tensor at a time."""

import contextlib
import zipfile
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from functools import partial
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401  (teaches NumPy the bfloat16 that some checkpoints use)
import numpy as np
import safetensors

from common import paths
from common.errors import InputError
from common.files import json_files

FORMAT_KEY = "tpu_notebooks_format_version"
FORMAT_VERSION = 1
NAMES = ("model.safetensors", "pytorch_model.bin")
_EXPORT_KEYS = {"text", "speech", "motion"}  # What our exports add to their configs.
_METADATA_BYTES = 256  # A safetensors file has its metadata at its start.
Entry = np.ndarray | Callable[[], np.ndarray]


class Tensors(MutableMapping[str, np.ndarray]):
    """Tensors by name. One that lies in a file is read whenever it is asked for, and is not kept.

    Example:
        >>> tensors = Tensors({"gamma": lambda: np.ones(2)}).renamed("norm.{}".format)
        >>> dict(tensors)
        {'norm.gamma': array([1., 1.])}
    """

    def __init__(self, entries: Mapping[str, Entry]) -> None:
        self._entries = dict(entries)

    def __getitem__(self, name: str) -> np.ndarray:
        entry = self._entries[name]
        return entry() if callable(entry) else entry

    def __setitem__(self, name: str, tensor: np.ndarray) -> None:
        self._entries[name] = tensor

    def __delitem__(self, name: str) -> None:
        del self._entries[name]

    def __contains__(self, name: object) -> bool:
        return name in self._entries

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)

    def __or__(self, other: "Tensors") -> "Tensors":
        return Tensors(self._entries | other._entries)

    def renamed(self, rename: Callable[[str], str]) -> "Tensors":
        """Return them under new names. One whose new name is taken keeps its old one."""
        names = (name if rename(name) in self else rename(name) for name in self)
        return Tensors(dict(zip(names, self._entries.values(), strict=True)))


def find(folder: Path) -> list[Path]:
    """Return the files that hold the weights of the model in `folder`, if there are any."""
    for name in NAMES:
        if (folder / name).is_file():
            return [folder / name]
        if (index := folder / f"{name}.index.json").is_file():
            named = json_files.read_object(index).get("weight_map")
            parts = sorted(set(map(str, named.values()))) if isinstance(named, dict) else []
            if outside := [part for part in parts if not paths.is_plain_name(part)]:
                raise InputError(
                    f"{index} names {outside[0]!r}, outside its folder. Choose another MODEL."
                )
            if parts and any((folder / part).exists() for part in parts):
                return [folder / part for part in parts]
    return []


def one_folder_down(folder: Path) -> str:
    """Return the sentence that names a model in a subfolder, if there is one."""
    inner = [path.parent for path in sorted(folder.glob("*/config.json"))]
    return next((f" There is a model in {path}." for path in inner if find(path)), "")


def is_export(folder: Path) -> bool:
    """Return whether one of the notebooks wrote the model in `folder`."""
    if (path := folder / "model.safetensors").is_file():
        with path.open("rb") as file:
            return FORMAT_KEY.encode() in file.read(_METADATA_BYTES)
    path = folder / "config.json"  # The weights may still be on the
    return path.is_file() and bool(json_files.read_object(path).keys() & _EXPORT_KEYS)


def read_folder(folder: Path) -> Tensors:
    """Return every tensor of the checkpoint in `folder`, by its PyTorch name."""
    if not (files := find(folder)):
        raise InputError(
            f"{folder} holds neither {' nor '.join(NAMES)}.{one_folder_down(folder)} "
            "Choose another MODEL, or set PRETRAINED=False to start from random weights."
        )
    tensors = Tensors({})
    for path in files:
        tensors |= read_file(path)
    return tensors


def read_file(path: Path) -> Tensors:
    """Return the tensors of one `.safetensors` or `.bin` file."""
    with _reading(path):
        if path.suffix == ".bin":
            return _read_bin(path)
        with safetensors.safe_open(path, "numpy") as file:
            version, names = (file.metadata() or {}).get(FORMAT_KEY, 0), file.keys()
    json_files.check_version(version, FORMAT_VERSION, path)
    return Tensors({name: partial(_read_tensor, path, name) for name in names})


def _read_tensor(path: Path, name: str) -> np.ndarray:
    # An open file would keep in memory every page that has been read from it.
    with _reading(path), safetensors.safe_open(path, "numpy") as file:
        return file.get_tensor(name)


def _read_bin(path: Path) -> Tensors:
    try:
        import torch
    except ImportError:
        raise InputError(
            f"{path} is in PyTorch's own format. Install PyTorch (the `bin` extra) to read it, "
            "or set MODEL to a copy that has model.safetensors."
        ) from None

    def as_array(tensor: Any) -> np.ndarray:
        return tensor.float().numpy()

    # weights_only keeps the file's pickled code from running.
    state = torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    return Tensors({name: partial(as_array, tensor.detach()) for name, tensor in state.items()})


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # Each reader has its own family of errors.
        raise InputError(
            f"{path} cannot be read as weights ({str(error).splitlines()[:1]}). Download it "
            "again, or choose another MODEL."
        ) from error
