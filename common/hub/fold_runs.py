"""Find the finished models of a cross-validation, which its `folds/folds.json` lists."""

import functools
from pathlib import Path
from typing import Any

import safetensors

from common import paths
from common.errors import InputError
from common.files import fingerprints, json_files

NAME, FORMAT_VERSION = "folds.json", 2
_DEEPEST = 6  # An attached notebook's output holds its OUTPUT_DIR a few folders down.


def find(folder: Path, parameter: str, rival: str) -> Path | None:
    """Return the `folds` folder at or below `folder`, unless a file called `rival` is as near."""
    for depth in range(_DEEPEST):
        if paths.current_matches(folder, "*/" * depth + rival):
            break
        runs = [path.parent for path in paths.current_matches(folder, "*/" * depth + NAME)]
        if len(runs) > 1:
            raise InputError(
                f"{folder} holds several runs, such as {runs[0].parent} and {runs[1].parent}. "
                f"Set {parameter} to one, or for MODEL to a list."
            )
        if runs:
            return runs[0]
    return None


def of_model(model: str) -> Path | None:
    """Return the `folds` folder that `MODEL` names, if it names a cross-validation."""
    is_folder = model and model != "tiny" and (folder := paths.local(model, "MODEL")).is_dir()
    return find(folder, "MODEL", "config.json") if is_folder else None


def members(model: str) -> list[str]:
    """Return the models of a cross-validation's folder, or else `model` alone."""
    if not (folder := of_model(model)):
        return [model]
    state = read(folder, "MODEL")
    models = [str(folder / f"{number}/model") for number in state["finished"]]
    if len(models) < state["folds"]:
        other_way = f", or to use only those, set MODEL to {models}" if models else ""
        raise InputError(
            f"{folder.parent} has finished {len(models)} of its {state['folds']} folds. Run it to "
            f"its end{other_way}."
        )
    return models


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
