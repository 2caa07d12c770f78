"""Keep track of what in an output folder is a run's, and of which run is using it."""

import contextlib
import itertools
from pathlib import Path

import filelock

from common.errors import InputError
from common.files import json_files

# Lists the names that runs have claimed, to tell them from the user's own files.
NAME = ".tpu-notebooks.json"
PREVIOUS, FOLDS = "previous", "folds"
LOCK = ".tpu-notebooks.lock"

_held: dict[Path, filelock.BaseFileLock] = {}


def names_in(folder: Path) -> list[str]:
    """Return the names of the outputs that runs have claimed in `folder`."""
    path = folder / NAME
    return json_files.read_object(path, "OUTPUT_DIR").get("names", []) if path.is_file() else []


def is_output(path: Path) -> bool:
    """Return whether `path` is, or lies in, an output of a run."""
    path = path.absolute()
    return any(
        (names := names_in(part.parent)) and part.name in (*names, PREVIOUS)
        for part in (path, *path.parents[:-1])
    )


def is_set_aside(path: Path, named: Path) -> bool:
    """Return whether a search from `named` reached `path` through a discarded or unfinished run."""
    parts = path.relative_to(named).parts
    is_discarded = any(a == PREVIOUS and b.isdigit() for a, b in itertools.pairwise(parts))
    return is_discarded or any(part.startswith(".") for part in parts[:-1])


def current(folder: Path, pattern: str) -> list[Path]:
    """Return the matches of `pattern` below `folder`, without those that are set aside."""
    return sorted(path for path in folder.glob(pattern) if not is_set_aside(path, folder))


def run_of(folder: Path) -> Path:
    """Return the `OUTPUT_DIR` that holds the folder of a fold, or any other folder as it is."""
    is_fold = folder.parent.name == FOLDS and FOLDS in names_in(folder.parent.parent)
    return folder.parent.parent if is_fold else folder


def lock(folder: Path) -> None:
    """Take `folder` for this process, which gives up any other that it held.

    The lock is the operating system's, so it ends with the process, however that ends.
    """
    path = run_of(folder.resolve()) / LOCK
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
