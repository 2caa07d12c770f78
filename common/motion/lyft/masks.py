"""Read and write `mask.npz`, a flag for each agent row, without holding all the flags."""

import zipfile
import zlib
from pathlib import Path

import numpy as np

from common import outputs
from common.errors import InputError

NAME = "mask.npz"
_MEMBER = "arr_0.npy"
_BLOCK = 2**22


def read(path: Path, parameter: str) -> tuple[np.ndarray, int]:
    """Return the flagged rows, and how many rows the mask covers."""
    try:
        with zipfile.ZipFile(path) as archive, archive.open(_MEMBER) as file:
            old = np.lib.format.read_magic(file) == (1, 0)
            header = (
                np.lib.format.read_array_header_1_0 if old else np.lib.format.read_array_header_2_0
            )
            shape, _, dtype = header(file)
            if len(shape) != 1 or dtype.itemsize != 1:
                raise ValueError(f"it holds {dtype} of shape {shape}, not a list of booleans")
            rows, count = [np.zeros(0, int)], 0
            while block := file.read(_BLOCK):
                rows.append(np.flatnonzero(np.frombuffer(block, np.uint8)) + count)
                count += len(block)
    except (OSError, EOFError, KeyError, ValueError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(
            f"{path} cannot be read as a mask ({error}). Download it again, or check {parameter}."
        ) from None
    return np.concatenate(rows), count


def write(path: Path, rows: np.ndarray, count: int) -> None:
    """Write a mask over `count` rows, in which `rows` are flagged."""
    with (
        outputs.replacing(path) as partial,
        zipfile.ZipFile(partial, "w", zipfile.ZIP_DEFLATED) as archive,
        archive.open(_MEMBER, "w", force_zip64=True) as file,
    ):
        header = {"descr": "|b1", "fortran_order": False, "shape": (count,)}
        np.lib.format.write_array_header_1_0(file, header)
        for start in range(0, count, _BLOCK):
            block = np.zeros(min(_BLOCK, count - start), bool)
            block[rows[(rows >= start) & (rows < start + _BLOCK)] - start] = True
            file.write(block.tobytes())
