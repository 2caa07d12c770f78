"""Turn a data parameter into files, or say why it matches none."""

import glob
from collections.abc import Sequence
from pathlib import Path

from common import parameters
from common.errors import InputError

PathLike = str | Path
Sources = PathLike | Sequence[PathLike]


def samples(*parts: str) -> Path:
    """Return a path inside `data_samples`, which a wheel carries within the package."""
    package = Path(__file__).parent
    packaged = package / "data_samples"
    return (packaged if packaged.is_dir() else package.parent / "data_samples").joinpath(*parts)


def as_list(sources: Sources) -> list[str]:
    """Return one source or several as a list, without the empty ones."""
    listed = [sources] if isinstance(sources, str | Path) else sources
    return [str(source) for source in listed if str(source)]


def matches(source: PathLike, parameter: str) -> list[Path]:
    """Return the files and folders that a path or glob names: at least one."""
    if "://" in str(source):
        raise InputError(f"{parameter}={str(source)!r} is a URL. Set it to a local path.")
    path = Path(source).expanduser()
    if path.exists():
        return [path]
    if found := sorted(glob.glob(str(path), recursive=True)):  # noqa: PTH207
        return [Path(name) for name in found]
    siblings = [child.name for child in path.parent.iterdir()] if path.parent.is_dir() else []
    raise InputError(
        f"{parameter}: nothing exists at {path}.{parameters.suggest(path.name, siblings[:1000])} "
        f"Set {parameter} to an existing path."
    )


def find(sources: Sources, suffixes: Sequence[str], parameter: str) -> list[Path]:
    """Return the files that `sources` name, in order and each once.

    Args:
        sources: Files, folders or globs. Each must yield a file.
        suffixes: The endings to take from folders, at any depth, and from globs.
    """
    found: dict[Path, Path] = {}
    for source in as_list(sources):
        files = []
        for match in matches(source, parameter):
            if match.is_dir():
                files += [
                    path for path in _walk(match) if path.name.lower().endswith(tuple(suffixes))
                ]
            elif match == Path(source).expanduser() or match.name.lower().endswith(tuple(suffixes)):
                files.append(match)
        if not files:
            raise InputError(
                f"{parameter}: {source} holds no {' or '.join(suffixes)} file. Check {parameter}."
            )
        for path in files:
            found.setdefault(path.resolve(), path)
    return list(found.values())


def _walk(folder: Path) -> list[Path]:
    """Return the files below `folder`, but for hidden ones such as macOS's `._name`."""
    return sorted(
        path
        for path in folder.rglob("*")
        if path.is_file() and not any(part[0] == "." for part in path.relative_to(folder).parts)
    )
