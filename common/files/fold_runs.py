"""Find and read `folds/folds.json`, which lists the finished folds of a cross-validation."""

import functools
from pathlib import Path
from typing import Any

import safetensors

from common.errors import InputError
from common.files import claims, fingerprints, json_files

NAME, FORMAT_VERSION = "folds.json", 2
_DEEPEST = 6  # An attached notebook's output holds its OUTPUT_DIR a few folders down.


def find(folder: Path, parameter: str, rival: str) -> Path | None:
    """Return the `folds` folder at or below `folder`, unless a file called `rival` is as near."""
    for depth in range(_DEEPEST):
        if claims.current(folder, "*/" * depth + rival):
            break
        found = [path.parent for path in claims.current(folder, "*/" * depth + NAME)]
        if len(found) > 1:
            raise InputError(
                f"{folder} holds several runs, such as {found[0].parent} and {found[1].parent}. "
                f"Set {parameter} to one, or for MODEL to a list."
            )
        if found:
            return found[0]
    return None


def read(folder: Path, parameter: str = "OUTPUT_DIR") -> dict[str, Any]:
    """Return the file's content. A fold counts as `finished` only if its weights are whole."""
    content = json_files.read_object(path := folder / NAME, parameter)
    json_files.check_version(content.get("format_version", 0), FORMAT_VERSION, path)
    count, finished = content.get("folds"), content.get("finished")
    if not (isinstance(count, int) and isinstance(finished, list) and "identity" in content):
        raise InputError(f"{path} is not the list of a run's folds. Check {parameter}.")
    whole = []
    for number in (number for number in range(1, count + 1) if number in finished):
        present = checksum(folder, number)
        if (
            present is not None
            and content.get("checksums", {}).get(str(number), present) == present
        ):
            whole.append(number)
        else:
            print(
                f"The weights in {folder / str(number)} are damaged or gone, so it is not finished."
            )
    return content | {"finished": whole}


def checksum(folder: Path, number: int) -> int | None:
    """Return that of a fold's exported weights, or None if they are absent or cut short."""
    path = folder / f"{number}/model/model.safetensors"
    try:
        with safetensors.safe_open(path, "numpy"):
            return _checksum(path, path.stat().st_ctime_ns)
    except (OSError, safetensors.SafetensorError):
        return None


@functools.cache
def _checksum(path: Path, changed: int) -> int:
    return fingerprints.of_files("", [path]).checksum
