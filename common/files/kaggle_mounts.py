"""Find what is attached to a Kaggle notebook, given its name.

Kaggle mounts an input at `/kaggle/input/<slug>` or at `/kaggle/input/<kind>/<owner>/<slug>`,
and a notebook cannot choose which. An output of very many files is mounted as one `_output_.zip`.
"""

import contextlib
import fnmatch
import glob
import hashlib
import itertools
import os
import tempfile
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path

from common import progress
from common.errors import InputError

INPUT, WORKING = "/kaggle/input", Path("/kaggle/working")
OUTPUT_BYTES = 20 * 10**9  # What Kaggle keeps of a run's output.
OWNED_KINDS = ("datasets", "models", "notebooks")
KINDS = (*OWNED_KINDS, "competitions")
_ARCHIVE = "_output_.zip"
_MOST_ENTRIES, _MOST_FOLDERS = 300, 100  # An input may hold millions of files.


def root() -> Path:
    """Return the folder of the inputs. The variable that moves it is kagglehub's."""
    return Path(os.environ.get("KAGGLE_CACHE_MOUNT_FOLDER", INPUT))


def name_parts(source: str) -> list[str]:
    """Split a name or a mounted path into its parts. Any other absolute path has none.

    Example:
        >>> name_parts("/kaggle/input/datasets/owner/clips/a.csv"), name_parts("/data/a.csv")
        (['owner', 'clips', 'a.csv'], [])
    """
    for prefix in ("kaggle://", f"{INPUT}/", f"{root()}/"):
        source = source.removeprefix(prefix)
    parts = [] if source.startswith(("/", ".", "~")) else [p for p in source.split("/") if p]
    return parts[1:] if len(parts) > 1 and parts[0] in KINDS else parts


def find(source: str, parameter: str) -> Path | None:
    """Return the path or glob that `[owner/]slug[/more]` means, if that input is attached."""
    if not (parts := name_parts(source)) or not root().is_dir():
        return None
    # A model's handle spells its framework `pyTorch`, and its mount `pytorch`.
    spellings = [parts, [part.lower() for part in parts[:3]] + parts[3:]]
    attached = []
    for first, *rest in spellings:
        for mounts, inside in _layouts(first, rest):
            places = [unpacked(mount.joinpath(*inside)) for mount in mounts if mount.is_dir()]
            found = [p for p in places if p.exists() or glob.glob(str(p), recursive=True)]  # noqa: PTH207
            if len(found) > 1:
                raise InputError(
                    f"{parameter}={source!r} could mean {found[0]} or {found[1]}. Set it to one."
                )
            if found:
                return found[0]
            attached += places
    return next(iter(attached), None)


def search(pattern: str, places: list[Path] | None = None) -> Iterator[Path]:
    """Yield the files of that name near the top of `places`: by default, of every input."""
    if places is None:
        places = [path for path in sorted(root().glob("*")) if path.name not in KINDS]
        places += [path for kind in OWNED_KINDS for path in sorted(root().glob(f"{kind}/*/*"))]
    for place in filter(Path.is_dir, places):
        folders = [unpacked(place) if _holds(place / _ARCHIVE, pattern) else place]
        for folder in itertools.islice(folders, _MOST_FOLDERS):
            with contextlib.suppress(PermissionError), os.scandir(folder) as entries:
                first = sorted(itertools.islice(entries, _MOST_ENTRIES), key=lambda e: e.name)
                folders += [Path(entry) for entry in first if entry.is_dir()]
                yield from (Path(entry) for entry in first if fnmatch.fnmatch(entry.name, pattern))


def unpacked(path: Path) -> Path:
    """Return `path`, or if it leads into an input's `_output_.zip`, its place in a copy."""
    inputs = (each for each in [path, *path.parents] if each.is_relative_to(root()))
    mount = next((each for each in inputs if os.path.isfile(each / _ARCHIVE)), None)  # noqa: PTH113
    if not mount or (path.name != _ARCHIVE and os.path.isfile(path)):  # noqa: PTH113
        return path
    stat = (archive := mount / _ARCHIVE).stat()
    key = hashlib.sha256(f"{archive} {stat.st_size} {stat.st_mtime_ns}".encode()).hexdigest()[:8]
    # Inputs are read-only, and this is outside the output that Kaggle keeps and limits.
    if not (folder := Path(tempfile.gettempdir(), f"{mount.name}-{key}")).is_dir():
        try:
            with tempfile.TemporaryDirectory() as partial, zipfile.ZipFile(archive) as packed:
                for each in progress.track(packed.infolist(), f"Unpacking {archive}", "files"):
                    packed.extract(each, Path(partial, "all"))
                Path(partial, "all").rename(folder)
        except (OSError, zipfile.BadZipFile, zlib.error) as error:
            raise InputError(
                f"Kaggle packed an output of very many files into {archive}, which cannot be "
                f"unpacked into {folder} ({error}). Make a dataset of that output, and attach it "
                "in its place."
            ) from None
    return folder.joinpath(*(part for part in path.relative_to(mount).parts if part != _ARCHIVE))


def _holds(archive: Path, pattern: str) -> bool:
    with contextlib.suppress(OSError, zipfile.BadZipFile), zipfile.ZipFile(archive) as packed:
        return bool(fnmatch.filter((n.rpartition("/")[2] for n in packed.namelist()), pattern))
    return False


def _layouts(first: str, rest: list[str]) -> list[tuple[list[Path], list[str]]]:
    """Return the mounts that a name may start with, most exact first, and what lies inside."""
    owned = [root() / kind for kind in OWNED_KINDS]
    any_owner = [owner / first for kind in owned for owner in sorted(kind.glob("*"))]
    by_slug = [([root() / first], rest), ([root() / "competitions" / first, *any_owner], rest)]
    if not rest:
        return by_slug
    slug, *inside = rest
    return [([kind / first / slug for kind in owned], inside), *by_slug, ([root() / slug], inside)]
