"""On Kaggle, keep a copy of the latest submission where a competition looks for it."""

import hashlib
import itertools
import json
import os
import shutil
from collections.abc import Sequence
from pathlib import Path

from common.files import json_files, kaggle_mounts
from common.runtime import hardware, processes

NAME = "submission.csv"
_NOTE = ".submission.json"  # Beside a copy. Its checksum tells ours from a file of the user's.


def make(original: Path) -> None:
    """Copy a submission that has just been written. Another file in its place is renamed."""
    for copy in _places([original.name]):
        if copy.parent.samefile(original.parent):
            continue
        if os.path.lexists(copy) and not _original_of(copy):
            _keep(copy)
        copy.unlink(missing_ok=True)
        note = {"original": str(original.absolute()), "sha256": _checksum(original)}
        shutil.copyfile(original, partial := copy.with_name(f".{NAME}.partial"))
        copy.with_name(_NOTE).write_text(json.dumps(note), encoding="utf-8")
        partial.replace(copy)
        print(f"Copied {original} to {copy}, where Kaggle looks for it.")


def withdraw(names: Sequence[str]) -> None:
    """If the outputs that are being replaced include a submission, take away our copy of it."""
    for copy in _places(names):
        if original := _original_of(copy):
            print(f"{copy} is a copy of an earlier submission, so it is taken away.")
            if _checksum(original) == _checksum(copy):
                copy.unlink()
            else:
                _keep(copy)
        copy.with_name(_NOTE).unlink(missing_ok=True)


def _places(names: Sequence[str]) -> list[Path]:
    """The two folders are one, unless a cell has changed the current one."""
    if NAME not in names or hardware.host() != "kaggle" or processes.index:
        return []
    folders = dict.fromkeys([Path.cwd(), kaggle_mounts.WORKING.resolve()])
    return [folder / NAME for folder in folders if os.access(folder, os.W_OK)]


def _original_of(copy: Path) -> Path | None:
    """Return what the file was copied from, if it is ours and nobody has changed it."""
    try:
        note = json_files.parse(copy.with_name(_NOTE).read_bytes())
    except (OSError, ValueError):
        return None
    return Path(note["original"]) if note["sha256"] == _checksum(copy) else None


def _keep(path: Path) -> None:
    names = (path.with_name(f"{NAME}.{number}.bak") for number in itertools.count(1))
    kept = path.rename(next(each for each in names if not os.path.lexists(each)))
    print(f"What {path} held is kept as {kept.name}.")


def _checksum(path: Path) -> str:
    if not path.is_file():
        return ""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
