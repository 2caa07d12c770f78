"""Write a run's results without damaging what was there before."""

import atexit
import contextlib
import errno
import itertools
import json
import os
import shutil
import tempfile
import warnings
import zlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn

import pandas as pd

from common import kernel, paths
from common.errors import InputError
from common.files import kaggle_mounts, locks, scored_copy, workbooks
from common.runtime import hardware, processes

__all__ = ["TRAINING_OUTPUTS", "end_notebook", "place", "prepare", "release", "write_json"]

CHECKPOINTS, COMPILED, UNFINISHED = "checkpoints", "compiled", "unfinished.json"
OUTDATED, PARAMETERS = "outdated", "parameters.json"
TRAINING_OUTPUTS = (  # The files and folders that a training run writes.
    *("metrics.json", "predictions.csv", "history.csv", "model", "tensorboard"),
    *(CHECKPOINTS, COMPILED, "pace.json", OUTDATED, PARAMETERS),
)
_NO_ROOM = tuple(map(os.strerror, (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)))
_WEIGHTS, _DRIVES = ".safetensors", {"MyDrive", "My Drive", "Shareddrives"}
_SIGNATURE = b"\n<!-- Written by tpu-notebooks, with the checksum "
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


def prepare(
    output_dir: paths.PathLike,
    names: Sequence[str],
    inputs: Sequence[paths.PathLike] = (),
    *,
    keep: bool = False,
) -> Path:
    """Make `output_dir` ready to receive the files and folders called `names`.

    What an earlier run wrote under those names stays if that run can be continued, and
    otherwise moves to `previous/<number>`. Anything else in the way is an error, and so
    is replacing one of this run's `inputs`. No other process can use the folder until this
    one ends, prepares another, or calls `release`.

    Of several processes, all but the leader get a scratch folder.

    Args:
        keep: Move nothing, since the caller judges whether the earlier run goes on.
    """
    if names:
        kernel.check()  # Results begin here, so nothing moves aside for a cell that is stale.
    folder = processes.from_leader(lambda: _prepare(place(output_dir), names, inputs, keep))
    if processes.index:
        folder = Path(tempfile.mkdtemp())
        atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return folder


def lock(folder: Path) -> None:
    """Keep other processes out of `folder`, or if it is a fold's, out of its whole run's."""
    locks.lock(paths.run_of(folder.resolve()))


def release() -> None:
    """Let other processes use the folder that this run has finished with."""
    locks.unlock()


def end_notebook(message: str) -> NoReturn:
    """Print `message`, and run no further cell. papermill counts that as success."""
    release()
    print(message)
    warnings.filterwarnings("ignore", "To exit: use")
    raise SystemExit(0)


def place(output_dir: paths.PathLike) -> Path:
    """Return where `OUTPUT_DIR` lies: if it is relative, in the folder that the host keeps."""
    if not str(output_dir) or "://" in str(output_dir):
        raise InputError(f"OUTPUT_DIR={str(output_dir)!r} is not a local folder. Name one.")
    folder, host = Path(output_dir).expanduser(), hardware.host()
    if host == "kaggle" and kaggle_mounts.WORKING.is_dir():
        if not Path.cwd().is_relative_to(kaggle_mounts.WORKING):
            folder = kaggle_mounts.WORKING / folder
    elif host == "colab" and not os.access(".", os.W_OK):
        folder = "/content" / folder
    if folder.resolve().is_relative_to(kaggle_mounts.root().resolve()):
        raise InputError(
            f"{folder} is among Kaggle's inputs, which are read-only. Set OUTPUT_DIR to a folder "
            f"under {kaggle_mounts.WORKING}. To continue that run, set RESUME_FROM to it."
        )
    return folder


def _prepare(
    folder: Path, names: Sequence[str], inputs: Sequence[paths.PathLike], keep: bool
) -> Path:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if not names:
            return folder
        scored_copy.withdraw(names)
        taken = [folder / name for name in names if (folder / name).exists()]
        for path in taken:
            _check_movable(path, paths.output_names(folder), inputs)
        lock(folder)
        has_checkpoint = CHECKPOINTS in names and any(folder.glob(f"{CHECKPOINTS}/step-*"))
        if not (keep or has_checkpoint or folder / UNFINISHED in taken):
            move_aside(folder, [name for name in names if name != COMPILED])
        ours = sorted({*paths.output_names(folder), *names})
        write_json(folder / paths.OUTPUT_LIST, {"format_version": 1, "names": ours})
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
        with writing(path):
            yield partial
            flush(partial)
            # A rename cannot replace a folder, and would put a whole checkpoint in Drive's trash.
            if path.is_dir() or (path.is_file() and path.suffix == _WEIGHTS and _is_on_drive(path)):
                remove(old)
                path.rename(old)
            partial.replace(path)
        remove(old)
    finally:
        remove(partial)


@contextlib.contextmanager
def replacing_together(folder: Path) -> Iterator[Path]:
    """Yield an empty folder, whose content moves into `folder` only once all of it is whole.

    A folder that exists is merged with, so what the user has put in it stays. The old files go
    first and the new ones come last, so a kill never leaves a model beside another's scores.
    """
    remove(staged := folder / ".results.partial")
    try:
        with writing(folder):
            staged.mkdir()
            yield staged
            flush(staged)
            for new in filter(Path.is_file, sorted(staged.iterdir())):
                (folder / new.name).unlink(missing_ok=True)
            for new in sorted(staged.iterdir(), key=Path.is_file):
                target = folder / new.name
                if not target.is_dir():
                    new.replace(target)
                    continue
                for part in sorted(new.iterdir()):
                    _keep_if_edited(target / part.name, part)
                    if _is_on_drive(target) and (target / part.name).exists():
                        (target / part.name).rename(staged / f".old-{part.name}")
                    part.replace(target / part.name)
    finally:
        remove(staged)


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turn a full disk into advice, whichever library meets it."""
    try:
        yield
    except Exception as error:  # The Rust and C++ libraries have only the system's words for it.
        if not (cause := next((text for text in _NO_ROOM if text in str(error)), "")):
            raise
        raise InputError(
            f"{path} cannot be written: {cause}. What was saved before is intact. Make room, as "
            f"by deleting {paths.PREVIOUS}/ in OUTPUT_DIR, or set OUTPUT_DIR to a larger disk, "
            "and run again."
        ) from None


def remove(path: Path) -> None:
    """Delete a file or folder of ours, if it exists.

    On Drive it is emptied first, since the trash there counts against the user's storage.
    """
    if _is_on_drive(path):
        for each in [path, *path.rglob("*")]:
            if each.is_file() and not each.is_symlink():
                os.truncate(each, 0)
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def write_json(path: Path, content: Mapping[str, Any], *, indent: int | None = 2) -> None:
    """Write `content` as UTF-8 JSON."""
    with replacing(path) as partial:
        text = json.dumps(content, indent=indent, ensure_ascii=False, allow_nan=False)
        partial.write_text(text + "\n", encoding="utf-8")


def write_markdown(path: Path, text: str) -> None:
    """Write `text` with a checksum, by which a later write tells whether the user has edited it."""
    with replacing(path) as partial:
        partial.write_bytes(_signed(text.encode()))


def write_csv(path: Path, table: pd.DataFrame) -> None:
    """Write `table` as UTF-8 CSV, without its index, and with its text exact."""
    with replacing(path) as partial:
        # With this line end, every Python quotes a lone carriage return in a cell.
        table.to_csv(partial, index=False, lineterminator="\r\n")


def write_for_spreadsheet(path: Path, table: pd.DataFrame) -> None:
    """Write a CSV file for programs, and beside it a workbook for people.

    Excel would take the CSV file for its own code page. In neither can text act as a formula.
    """
    write_csv(path, table.map(as_inert))
    with replacing(path.with_suffix(".xlsx")) as partial:
        partial.write_bytes(workbooks.as_bytes(list(table), table.to_numpy(object).tolist()))


def as_inert(cell: Any) -> Any:
    """Put an apostrophe before text that a spreadsheet would calculate.

    Example:
        >>> as_inert("=1+1"), as_inert("a=1"), as_inert(-1)
        ("'=1+1", 'a=1', -1)
    """
    is_formula = isinstance(cell, str) and cell.lstrip(" ").startswith(_FORMULA_STARTS)
    return f"'{cell}" if is_formula else cell


def move_aside(folder: Path, names: Sequence[str]) -> Path | None:
    """Move those of an earlier run's outputs that exist to `previous/<number>`, and return that."""
    scored_copy.withdraw(names)
    taken = [folder / name for name in names if (folder / name).exists()]
    if not taken:
        return None
    places = (folder / paths.PREVIOUS / str(number) for number in itertools.count(1))
    target = next(target for target in places if not target.exists())
    for path in taken:
        (moved := target / path.relative_to(folder)).parent.mkdir(parents=True, exist_ok=True)
        path.rename(moved)
    print(f"The earlier run's results moved to {target}. Delete them to free the space.")
    return target


def mark_outdated(folder: Path, names: Sequence[str]) -> None:
    """Move the files that an earlier model of the same run made to `outdated/`."""
    scored_copy.withdraw(names)
    for path in filter(Path.is_file, (folder / name for name in names)):
        (folder / OUTDATED).mkdir(exist_ok=True)
        path.replace(folder / OUTDATED / path.name)
        print(f"{path.name} is of an earlier model, so it moved to {folder / OUTDATED}.")


def flush(path: Path) -> None:
    """Wait for the disk. Otherwise a machine that stops could keep the name and not the content."""
    for each in filter(Path.is_file, [path, *(path.rglob("*") if path.is_dir() else [])]):
        with each.open("r+b") as file:
            os.fsync(file.fileno())


def _signed(content: bytes) -> bytes:
    return b"%s%s%08x -->\n" % (content, _SIGNATURE, zlib.crc32(content))


def _is_on_drive(path: Path) -> bool:
    return hardware.host() == "colab" and not _DRIVES.isdisjoint(path.resolve().parts)


def _keep_if_edited(old: Path, new: Path) -> None:
    """Keep a copy of an exported file that differs: in one run, only the weights change."""
    if not old.is_file() or old.suffix not in (".json", ".txt", ".md"):
        return
    content = old.read_bytes()
    is_as_written = content == _signed(content.rpartition(_SIGNATURE)[0])
    if not (is_as_written or content == new.read_bytes()):
        copies = (old.with_name(f"{old.name}.{number}.bak") for number in itertools.count(1))
        copy = shutil.copyfile(old, next(each for each in copies if not each.exists()))
        print(f"{old} is written anew, and what it held is kept as {copy.name}.")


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
