"""Tell whether data or a model is the same as before, wherever it now lies."""

import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

_BLOCK = 2**24


class Fingerprint(NamedTuple):
    """Only the checksum is compared. The description is for messages."""

    description: str
    checksum: int

    def __str__(self) -> str:
        return f"{self.description} (checksum {self.checksum:08x})"


def of_values(description: str, values: Iterable[object]) -> Fingerprint:
    """Return the fingerprint of bytes, texts and numbers, in order."""
    checksum = 0
    for value in values:
        checksum = zlib.crc32(
            value if isinstance(value, bytes) else f"{value}\0".encode(), checksum
        )
    return Fingerprint(description, checksum)


def of_files(description: str, files: Iterable[Path]) -> Fingerprint:
    """Return the fingerprint of the files' contents."""
    checksum = 0
    for path in files:
        with path.open("rb") as file:
            while block := file.read(_BLOCK):
                checksum = zlib.crc32(block, checksum)
    return Fingerprint(description, checksum)
