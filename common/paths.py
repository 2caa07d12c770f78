"""Turn a data parameter into files, or say why it matches none."""

import glob
import itertools
import os
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from common import parameters
from common.errors import InputError
from common.files import cloud_storage, json_files, kaggle_mounts, text_files

__all__ = ["local", "samples"]

# In an output folder, lists what runs have written there, to tell that from the user's own files.
OUTPUT_LIST = ".tpu-notebooks.json"
PREVIOUS, FOLDS = "previous", "folds"

PathLike = str | Path
Sources = PathLike | Sequence[PathLike]


def shipped(name: str) -> Path:
    """Return a folder of the project's root, which a wheel carries within the package."""
    package = Path(__file__).parent
    return package / name if (package / name).is_dir() else package.parent / name


def samples(*parts: str) -> Path:
    """Return a path inside `data_samples`."""
    return shipped("data_samples").joinpath(*parts)


def local(source: PathLike, parameter: str) -> Path:
    """Return a path, a Kaggle input's name or a `gs://` URL as a local path or glob."""
    source = str(source)
    if source.startswith(cloud_storage.SCHEME):
        return cloud_storage.mirror(source, parameter)
    if "://" in source.removeprefix("kaggle://"):
        raise InputError(
            f"{parameter}={source!r} is a URL. Set it to a path, an attached input or gs://."
        )
    path = kaggle_mounts.unpacked(Path(source.removeprefix("kaggle://")).expanduser())
    return path if _existing(path) else kaggle_mounts.find(source, parameter) or path


def absolute(path: Path) -> Path:
    """Return `path` from the root, without any `..`. A link stays a file of its own."""
    return Path(os.path.abspath(path))  # noqa: PTH100


def as_list(sources: Sources) -> list[str]:
    """Return one source or several as a list, without the empty ones."""
    listed = [sources] if isinstance(sources, str | Path) else sources
    return [str(source) for source in listed if str(source)]


def matches(source: PathLike, parameter: str) -> list[Path]:
    """Return the files and folders that a path or glob names: at least one."""
    if existing := _existing(path := local(source, parameter)):
        return existing
    siblings = [child.name for child in path.parent.iterdir()] if path.parent.is_dir() else []
    attach = ", or attach it with Add Input" if kaggle_mounts.root().is_dir() else ""
    raise InputError(
        f"{parameter}: nothing exists at {path}.{parameters.suggest(path.name, siblings[:1000])} "
        f"Set {parameter} to an existing path{attach}."
    )


def all_matches(sources: Sources, parameter: str) -> list[Path]:
    """Return the `matches` of each source, in order."""
    return [path for source in as_list(sources) for path in matches(source, parameter)]


def find(
    sources: Sources,
    suffixes: Sequence[str],
    parameter: str,
    *,
    also: Callable[[Path], bool] = lambda path: False,
) -> list[Path]:
    """Return the files that `sources` name, in order and each once.

    Args:
        sources: Files, folders or globs. Each must yield a file.
        suffixes: The endings to take from folders, at any depth, and from globs.
        also: Says which other files to take.
    """

    def is_wanted(path: Path) -> bool:
        return path.name.lower().endswith(tuple(suffixes)) or also(path)

    by_target: dict[Path, Path] = {}
    for source in as_list(sources):
        files: list[Path] = []
        named = local(source, parameter)
        for match in matches(source, parameter):
            if match.is_dir():
                files += filter(is_wanted, _walk(match))
            elif match == named or is_wanted(match):
                files.append(match)
        if not files:
            plain = " or ".join(suffix for suffix in suffixes if suffix.count(".") == 1)
            raise InputError(f"{parameter}: {source} holds no {plain} file. Check {parameter}.")
        for path in files:
            by_target.setdefault(path.resolve(), path)
    return list(by_target.values())


def find_tables(sources: Sources, suffixes: Sequence[str], parameter: str) -> list[Path]:
    """Return what `find` does, with compressed files too, and `without_outputs`."""
    by_target: dict[Path, Path] = {}
    for source in as_list(sources):
        files = find(source, text_files.with_archives(suffixes), parameter)
        for path in without_outputs(files, parameter):
            by_target.setdefault(path.resolve(), path)
    return list(by_target.values())


def without_outputs(files: Sequence[Path], parameter: str) -> list[Path]:
    """Leave out the outputs of a run that lies among the data, and compressed copies of a file.

    If there are only outputs, they are what was asked for.
    """
    data = list(itertools.filterfalse(is_output, files)) or files
    present = set(data)
    kept = [
        path
        for path in data
        if path.suffix.lower() not in text_files.ARCHIVES or path.with_suffix("") not in present
    ]
    if left_out := sorted(set(files) - set(kept)):
        print(
            f"{parameter}: left out {len(left_out)} files that are a run's outputs or compressed "
            f"copies, such as {left_out[0]}."
        )
    return kept


def nearest(folder: Path, pattern: str, depths: Iterable[int] = range(5)) -> list[Path]:
    """Return the matches of `pattern` at the first of `depths` below `folder` that has any.

    A run in `previous/` is found only if `folder` lies there.
    """
    for depth in depths:
        if matched := current_matches(folder, "*/" * depth + pattern):
            return matched
    return []


def output_names(folder: Path) -> list[str]:
    """Return the names of the outputs that runs have written in `folder`."""
    path = folder / OUTPUT_LIST
    return json_files.read_object(path, "OUTPUT_DIR").get("names", []) if path.is_file() else []


def is_output(path: Path) -> bool:
    """Return whether `path` is, or lies in, an output of a run."""
    path = path.absolute()
    return any(
        (names := output_names(part.parent)) and part.name in (*names, PREVIOUS)
        for part in (path, *path.parents[:-1])
    )


def _is_set_aside(path: Path, named: Path) -> bool:
    """Return whether a search from `named` reached `path` through a discarded or unfinished run."""
    parts = path.relative_to(named).parts
    is_discarded = any(a == PREVIOUS and b.isdigit() for a, b in itertools.pairwise(parts))
    return is_discarded or any(part.startswith(".") for part in parts[:-1])


def current_matches(folder: Path, pattern: str) -> list[Path]:
    """Return the matches of `pattern` below `folder`, without those that are set aside."""
    return sorted(path for path in folder.glob(pattern) if not _is_set_aside(path, folder))


def run_of(folder: Path) -> Path:
    """Return the `OUTPUT_DIR` that holds the folder of a fold, or any other folder as it is."""
    is_fold = folder.parent.name == FOLDS and FOLDS in output_names(folder.parent.parent)
    return folder.parent.parent if is_fold else folder


def is_plain_name(name: str) -> bool:
    """Return whether a `name` that a file supplied stays in the folder that it is joined to."""
    return name not in ("", ".", "..") and not set(name) & set("/\\:\0")


def _existing(path: Path) -> list[Path]:
    if os.path.exists(path):  # noqa: PTH110  (a name that is too long is no error here)
        return [path]
    return sorted(map(Path, glob.glob(str(path), recursive=True)))  # noqa: PTH207


def _walk(folder: Path) -> list[Path]:
    """Return the files below `folder`, but for hidden ones such as macOS's `._name`."""
    return sorted(
        path
        for path in folder.rglob("*")
        if path.is_file() and not any(part[0] == "." for part in path.relative_to(folder).parts)
    )
