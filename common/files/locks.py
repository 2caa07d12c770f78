"""Keep two processes from writing into one folder."""

import contextlib
from pathlib import Path

import filelock

from common.errors import InputError

NAME = ".tpu-notebooks.lock"

_held: dict[Path, filelock.BaseFileLock] = {}


def lock(folder: Path) -> None:
    """Take `folder` for this process, which gives up any other that it held.

    The lock is the operating system's, so it ends with the process, however that ends.
    """
    path = folder.resolve() / NAME
    if path in _held and path.exists():
        return
    unlock()
    taken = filelock.FileLock(path, timeout=0, thread_local=False)
    try:
        # Some network and FUSE file systems have no locks.
        with contextlib.suppress(NotImplementedError):
            taken.acquire()
    except filelock.Timeout:
        raise InputError(
            f"Another run is using {folder}, and the two would overwrite each other's results. "
            "Set OUTPUT_DIR to another folder, or wait for that run, or shut down its kernel."
        ) from None
    _held[path] = taken


def unlock() -> None:
    """Let other processes use the folder that this one held."""
    while _held:
        _held.popitem()[1].release(force=True)
