"""Tell whether data or a model is the same as before, wherever it now lies."""

import zlib
from collections.abc import Iterable, Mapping
from pathlib import Path
from types import MappingProxyType
from typing import NamedTuple

_BLOCK = 2**24


class Origin(NamedTuple):
    """What lets a later release know the same files, even if it reads them differently.

    Attributes:
        files: A checksum of the data as it is stored.
        rows_read: Those that are used, and those that are left out.
    """

    files: int
    rows_read: int
    rows_used: int


class Fingerprint(NamedTuple):
    """A run compares the checksum and any details. The description is for messages.

    Attributes:
        origin: For data, what it was read from.
        details: By name, what else it has to match, such as a checksum of its label ids.
        is_inherited: It was read as an earlier release did, which suits that release's run alone.
    """

    description: str
    checksum: int
    origin: Origin | None = None
    details: Mapping[str, int | str] = MappingProxyType({})
    is_inherited: bool = False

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
