"""The folder, in the user's cache, that holds rows and token ids too large for memory."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from common.errors import InputError
from common.runtime import hardware


@contextlib.contextmanager
def writing() -> Iterator[Path]:
    """Yield the folder, and turn a failure to write there into advice."""
    folder = hardware.cache_folder() / "tokens"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        yield folder
    except OSError as error:
        raise InputError(
            f"The text cannot be cached in {folder}: {error.strerror}. Make room there, or set "
            "the environment variable XDG_CACHE_HOME to a folder on a larger disk."
        ) from None
