"""Keep rows that are too many for memory in the user's cache folder, and replay them from there."""

import contextlib
import hashlib
import marshal
import os
import tempfile
import weakref
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import IO, Any

from common.data import parallel
from common.errors import InputError
from common.runtime import hardware

_CHUNK_ROWS = 256


class Spool:
    """Gives lists of rows, which hold only tuples, text and numbers.

    The first pass that reaches the end is the one that is kept.
    """

    def __init__(self, read: Callable[[], Iterable[tuple[Any, ...]]]) -> None:
        self._read = read
        self._kept: tuple[IO[bytes], list[int], bytes] | None = None

    def __iter__(self) -> Iterator[list[tuple[Any, ...]]]:
        if self._kept is None:
            yield from self._record()
            return
        file, sizes, _ = self._kept
        offset = 0
        for size in sizes:
            yield marshal.loads(os.pread(file.fileno(), size, offset))
            offset += size

    def digest(self) -> bytes:
        """Return what identifies the rows."""
        if self._kept is None:
            for _ in self:
                pass
        assert self._kept is not None
        return self._kept[2]

    def _record(self) -> Iterator[list[tuple[Any, ...]]]:
        with cache_folder() as folder:
            file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
        close = weakref.finalize(self, file.close)
        sizes, digest = [], hashlib.sha256()
        try:
            for chunk in parallel.chunked(self._read(), _CHUNK_ROWS):
                # Later versions of the format depend on which objects are shared.
                digest.update(content := marshal.dumps(chunk, 2))
                with cache_folder():
                    sizes.append(file.write(content))
                    file.flush()
                yield chunk
            self._kept = file, sizes, digest.digest()
        finally:
            if self._kept is None or self._kept[0] is not file:
                close()


@contextlib.contextmanager
def cache_folder() -> Iterator[Path]:
    """Yield the folder for rows and token ids, and turn a failure to write there into advice."""
    folder = hardware.cache_folder() / "tokens"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        yield folder
    except OSError as error:
        raise InputError(
            f"The text cannot be cached in {folder}: {error.strerror}. Make room there, or set "
            "the environment variable XDG_CACHE_HOME to a folder on a larger disk."
        ) from None
