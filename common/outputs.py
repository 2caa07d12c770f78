"""Write a run's results without damaging what was there before."""

import contextlib
import itertools
import json
import shutil
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from common import paths
from common.errors import InputError

TRAINING_OUTPUTS = ("metrics.json", "predictions.csv", "history.csv", "model", "tensorboard")
PREVIOUS = "previous"
# Lists the names that a run of ours claimed, to tell them from the user's own files.
_CLAIMS = ".tpu-notebooks.json"


def prepare(
    output_dir: paths.PathLike, names: Sequence[str], inputs: Sequence[paths.PathLike] = ()
) -> Path:
    """Make `output_dir` ready to receive the files and folders called `names`.

    What an earlier run wrote under those names moves to `previous/<number>`. Anything
    else in the way is an error, and so is moving one of this run's `inputs`.
    """
    if not str(output_dir) or "://" in str(output_dir):
        raise InputError(f"OUTPUT_DIR={str(output_dir)!r} is not a local folder. Name one.")
    folder = Path(output_dir).expanduser()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        claims = folder / _CLAIMS
        ours = json.loads(claims.read_bytes())["names"] if claims.exists() else []
        taken = [folder / name for name in names if (folder / name).exists()]
        for path in taken:
            _check_movable(path, ours, inputs)
        if taken:
            _move_aside(folder, taken)
        write_json(claims, {"format_version": 1, "names": sorted({*ours, *names})})
    except OSError as error:
        raise InputError(
            f"Cannot write to {folder} ({error.strerror}). Set OUTPUT_DIR to a writable folder; "
            "on Kaggle, one under /kaggle/working."
        ) from error
    return folder


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a place to write a file or folder that becomes `path` only once it is whole."""
    partial, old = (path.with_name(f".{path.name}.{state}") for state in ("partial", "old"))
    remove(partial)
    try:
        yield partial
        if path.is_dir():  # A rename cannot replace a folder.
            remove(old)
            path.rename(old)
        partial.replace(path)
        remove(old)
    finally:
        remove(partial)


def remove(path: Path) -> None:
    """Delete a file or folder of ours, if it exists."""
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def write_json(path: Path, content: Mapping[str, Any], *, indent: int | None = 2) -> None:
    """Write `content` as UTF-8 JSON."""
    with replacing(path) as partial:
        text = json.dumps(content, indent=indent, ensure_ascii=False, allow_nan=False)
        partial.write_text(text + "\n", encoding="utf-8")


def write_csv(path: Path, table: pd.DataFrame) -> None:
    """Write `table` as UTF-8 CSV, without its index."""
    with replacing(path) as partial:
        table.to_csv(partial, index=False)


def _check_movable(path: Path, ours: Sequence[str], inputs: Sequence[paths.PathLike]) -> None:
    if path.name not in ours:
        raise InputError(
            f"{path} exists and was not written by these notebooks. Set OUTPUT_DIR to "
            "another folder."
        )
    for source in paths.as_list(inputs):
        if Path(source).expanduser().resolve().is_relative_to(path.resolve()):
            raise InputError(
                f"This run reads {source} and would write {path}. Set OUTPUT_DIR to another folder."
            )


def _move_aside(folder: Path, taken: Sequence[Path]) -> None:
    places = (folder / PREVIOUS / str(number) for number in itertools.count(1))
    place = next(place for place in places if not place.exists())
    place.mkdir(parents=True)
    for path in taken:
        path.rename(place / path.name)
    print(f"The earlier run's results moved to {place}. Delete them to free the space.")
