"""Read and write the arrays of a version 2 zarr, a chunk at a time.

zarr 3 cannot open arrays of packed records, and the format is only a folder of chunks.
"""

import itertools
import math
import struct
from pathlib import Path
from typing import Any

import numcodecs
import numpy as np

from common import outputs
from common.errors import InputError
from common.files import json_files

MAX_CHUNK_BYTES = 2**30
_BLOSC = {"id": "blosc", "cname": "lz4", "clevel": 5, "shuffle": 1, "blocksize": 0}
# Four bytes of flags, then the sizes of the content, of a block and of the file.
_BLOSC_HEADER = struct.Struct("<4xIII")


class Array:
    """An array on disk, of which only the latest chunks are held.

    zarr reads an absent chunk as zeros. Here it is an error, as it may be a download that stopped.
    """

    def __init__(self, folder: Path, parameter: str) -> None:
        self.folder, self._parameter = folder, parameter
        self._latest: dict[Path, np.ndarray] = {}
        path = folder / ".zarray"
        layout = json_files.read_object(path, parameter)
        try:
            self.shape = tuple(map(int, layout["shape"]))
            self._chunk = tuple(map(int, layout["chunks"]))
            fields = layout["dtype"]
            self.dtype = np.dtype(fields if isinstance(fields, str) else list(map(tuple, fields)))
            self._compressed = layout["compressor"] is not None
            self._chunk_bytes = math.prod(self._chunk) * self.dtype.itemsize
            # Other codecs are refused, since numcodecs has one that runs pickled code.
            plain = not self._compressed or layout["compressor"]["id"] == "blosc"
            plain &= not (layout.get("filters") or self.dtype.hasobject)
            plain &= len(self._chunk) == len(self.shape) in (1, 2) and min(self._chunk) > 0
        except (KeyError, TypeError, ValueError):
            raise self.damaged(path, "does not describe an array") from None
        if not plain or not 0 < self._chunk_bytes <= MAX_CHUNK_BYTES:
            raise self.damaged(path, "is not a plain or Blosc array in chunks of 1 GiB at most")
        self._order, self._separator = layout.get("order", "C"), layout.get("dimension_separator")

    def __len__(self) -> int:
        return self.shape[0]

    def read(self, start: int, stop: int) -> np.ndarray:
        """Return a copy of these rows."""
        if not 0 <= start <= stop <= len(self):
            raise self.damaged(self.folder, f"has {len(self):,} rows, not rows {start} to {stop}")
        rows, size = np.zeros((stop - start, *self.shape[1:]), self.dtype), self._chunk[0]
        for number in range(start // size, -(-stop // size) if stop > start else 0):
            low, high = max(start, number * size), min(stop, (number + 1) * size)
            parts = [self._load(path)[low - number * size :] for path in self._paths(number)]
            whole = np.hstack(parts)[:, : self.shape[1]] if self.shape[1:] else parts[0]
            rows[low - start : high - start] = whole[: high - low]
        return rows

    def has(self, start: int, stop: int) -> bool:
        """Return whether the chunks of these rows are present."""
        return all(path.is_file() for path in self._files(start, stop))

    def check(self, *, allow_absent: bool = False) -> None:
        """Check the size of every chunk."""
        for path in self._files(0, len(self)):
            if path.is_file() or not allow_absent:
                self._check_chunk(path)

    def damaged(self, path: Path, problem: str) -> InputError:
        """Return the error for a problem in one of this array's files."""
        return InputError(
            f"{path} {problem}. Download or copy the zarr again, or check {self._parameter}."
        )

    def _paths(self, number: int) -> list[Path]:
        across = [range(-(-n // size)) for n, size in zip(self.shape, self._chunk, strict=True)]
        places = itertools.product([number], *across[1:])
        return [self.folder / (self._separator or ".").join(map(str, place)) for place in places]

    def _files(self, start: int, stop: int) -> list[Path]:
        numbers = range(start // self._chunk[0], -(-stop // self._chunk[0]))
        return [path for number in numbers for path in self._paths(number)]

    def _check_chunk(self, path: Path) -> None:
        if not path.is_file():
            raise self.damaged(path, "is missing")
        size = path.stat().st_size
        content, stated = size, size
        if self._compressed:
            with path.open("rb") as file:
                header = file.read(_BLOSC_HEADER.size).ljust(_BLOSC_HEADER.size, b"\0")
            content, _, stated = _BLOSC_HEADER.unpack(header)
        if (content, stated) != (self._chunk_bytes, size):
            raise self.damaged(path, f"is cut short or damaged, at {size:,} bytes")

    def _load(self, path: Path) -> np.ndarray:
        if (chunk := self._latest.get(path)) is None:
            self._check_chunk(path)
            content = path.read_bytes()
            if self._compressed:
                try:
                    content = numcodecs.Blosc().decode(content)
                except RuntimeError:
                    raise self.damaged(path, "cannot be decompressed") from None
            chunk = np.frombuffer(content, self.dtype)
            chunk = chunk.reshape(self._chunk, order=self._order)
            # Replaced whole, since training and validation may read from two threads.
            self._latest = dict([*list(self._latest.items())[-1:], (path, chunk)])
        return chunk


class ArrayWriter:
    """Appends records to a new one-dimensional array. It exists once `close` is called."""

    def __init__(self, folder: Path, dtype: np.dtype, chunk_rows: int) -> None:
        folder.mkdir(parents=True)
        self._folder, self._size = folder, chunk_rows
        self._waiting, self._chunks, self.rows = np.zeros(0, dtype), 0, 0

    def append(self, rows: np.ndarray) -> None:
        """Add `rows` at the end."""
        self._waiting = np.concatenate([self._waiting, rows])
        self.rows += len(rows)
        while len(self._waiting) >= self._size:
            self._write_chunk()

    def close(self) -> None:
        """Write the last chunk and the array's description."""
        if len(self._waiting):
            self._write_chunk()
        layout: dict[str, Any] = {"shape": [self.rows], "chunks": [self._size], "order": "C"}
        layout |= {"dtype": self._waiting.dtype.descr, "fill_value": None, "filters": None}
        layout |= {"compressor": _BLOSC, "zarr_format": 2}
        outputs.write_json(self._folder / ".zarray", layout, indent=None)

    def _write_chunk(self) -> None:
        chunk = np.zeros(self._size, self._waiting.dtype)
        chunk[: len(self._waiting)] = self._waiting[: self._size]
        (self._folder / str(self._chunks)).write_bytes(numcodecs.get_codec(_BLOSC).encode(chunk))
        self._waiting, self._chunks = self._waiting[self._size :], self._chunks + 1
