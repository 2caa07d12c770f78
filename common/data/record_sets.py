"""Find the shards that a data parameter means, and check them against their manifest."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple, TypeVar

from common import outputs, paths, progress
from common.data import records
from common.errors import DamagedShardError, InputError

Opened = TypeVar("Opened")

# Up to this size, every byte is checked at the start. Past it, each record as it is fetched.
VERIFIED_BYTES = 2**28
_SHOWN = 5


class _Shard(NamedTuple):
    """A shard, and what its manifest says of it, if it was found through one."""

    path: Path
    manifest: Path | None = None
    size: int = 0
    examples: int | None = None
    part: tuple[int, int] = (1, 1)


def read(
    sources: paths.Sources,
    kind: str,
    split: str,
    parameter: str,
    open_shard: Callable[[Path, bool], Opened],
    *,
    skip_bad: bool = False,
) -> list[Opened]:
    """Return what `open_shard` makes of each shard in `sources`.

    A folder that holds a manifest stands for its `split` alone, so that validation
    records never slip into training. A split's folder must hold every listed shard.

    Args:
        open_shard: Takes a shard, and whether to check all of it.
        skip_bad: Leave out damaged shards and count them, in place of stopping.
    """
    shards = _find(sources, kind, split, parameter, skip_bad)
    total = sum(shard.path.stat().st_size for shard in shards if shard.path.is_file())
    opened, bad = [], []
    for shard in progress.track(shards, f"Opening {parameter}", "shards"):
        try:
            _check_size(shard)
            opened.append(open_shard(shard.path, skip_bad or total <= VERIFIED_BYTES))
        except DamagedShardError as error:
            if not skip_bad:
                raise InputError(
                    f"{error} To go on without it, set SKIP_BAD_SHARDS=True."
                ) from None
            bad.append((shard, error))
    if bad:
        counts = [shard.examples for shard, _ in bad if shard.examples is not None]
        held = f"{sum(counts):,}" if len(counts) == len(bad) else "an unknown number of"
        summary = f"{parameter}: skipped {len(bad)} of {len(shards)} shards, with {held} examples."
        summary += "".join(f"\n  {str(error).partition('. ')[0]}" for _, error in bad[:_SHOWN])
        summary += "".join(f"\n  {shard.path}" for shard, _ in bad[_SHOWN:])
        if not opened:
            raise InputError(f"{summary}\nNone is left. Check {parameter}.")
        print(summary)
    return opened


def beside(sources: paths.Sources, split: str, parameter: str) -> list[str]:
    """Return the `split` folder of each record set that `sources` point into."""
    found = {
        str(root / split): None
        for match in paths.all_matches(sources, parameter)
        for root in (match, *match.absolute().parents[:2], *_roots_below(match))
        if (root / records.MANIFEST).is_file() and (root / split).is_dir()
    }
    return list(found)


def is_one(path: Path) -> bool:
    """Return whether `path` is a shard, or the folder of a record set or of one of its splits."""
    places = [path, path.absolute().parent] if path.is_dir() else []
    has_manifest = any((place / records.MANIFEST).is_file() for place in places)
    return path.suffix == records.SUFFIX or (has_manifest and any(path.rglob(f"*{records.SUFFIX}")))


def _find(
    sources: paths.Sources, kind: str, split: str, parameter: str, skip_bad: bool
) -> list[_Shard]:
    shards: dict[Path, _Shard] = {}
    for source in paths.as_list(sources):
        matched = paths.matches(source, parameter)
        if not any(match.is_dir() for match in matched):
            found = [_Shard(path) for path in paths.find(source, [records.SUFFIX], parameter)]
        else:
            found = [_Shard(p) for p in matched if p.suffix == records.SUFFIX and p.is_file()]
            for folder in filter(Path.is_dir, matched):
                for root in (folder, folder.absolute().parent, *folder.glob("*/")):
                    _check_finished(root, parameter)
                found += _in_folder(folder, kind, split, parameter)
        if again := sum(shard.path.resolve() in shards for shard in found):
            remedy = " To draw a set more often, use TRAIN_WEIGHTS." * (
                (kind, parameter) == ("speech", "TRAIN_DATA")
            )
            print(f"{parameter} lists {again:,} shards of {source} again. They count once.{remedy}")
        for shard in found:
            shards.setdefault(shard.path.resolve(), shard)
    for root in {path.parent.parent for path in shards} if not skip_bad else ():
        _check_finished(root, parameter)
    parts = {shard.part for shard in shards.values()}
    for total in {total for _, total in parts}:
        if len(present := sorted(part for part, of in parts if of == total)) < total:
            print(f"{parameter} has parts {', '.join(map(str, present))} of {total}.")
    return list(shards.values())


def _check_finished(root: Path, parameter: str) -> None:
    if (root / outputs.UNFINISHED).is_file():
        raise InputError(
            f"The records in {root} are unfinished. Run their notebook again with that OUTPUT_DIR, "
            f"and it goes on from the last whole shard. To take them as they are, set {parameter} "
            "to a glob of the shards, and SKIP_BAD_SHARDS=True."
        )


def _roots_below(folder: Path) -> list[Path]:
    """Return the nearest record sets in `folder`. A notebook's output has them two levels down."""
    if not folder.is_dir() or (folder / records.MANIFEST).is_file():
        return []
    found = [path.parent for path in paths.nearest(folder, records.MANIFEST, (1, 2))]
    return [root for root in found if root.parent.name != paths.PREVIOUS]


def _in_folder(folder: Path, kind: str, split: str, parameter: str) -> list[_Shard]:
    if (folder / records.MANIFEST).is_file():
        return _listed(folder, kind, split, parameter)
    parent = folder.absolute().parent
    if (parent / records.MANIFEST).is_file():
        return _listed(parent, kind, folder.absolute().name, parameter)
    if roots := _roots_below(folder):
        return [shard for root in roots for shard in _listed(root, kind, split, parameter)]
    shards = paths.find(folder, [records.SUFFIX], parameter)
    if indexed := [shard for shard in shards if records.index_path(shard).is_file()]:
        raise InputError(
            f"{indexed[0].parent} has no {records.MANIFEST} within reach of {folder}, so its "
            f"records may be unfinished. Set {parameter} to the folder that holds the manifest, "
            f"or take the shards as they are with {indexed[0].parent}/*{records.SUFFIX}."
        )
    return [_Shard(path) for path in shards]


def _listed(root: Path, kind: str, split: str, parameter: str) -> list[_Shard]:
    path = root / records.MANIFEST
    manifest = records.read_stamped(path, kind, parameter)
    try:
        splits = manifest["splits"]
        part = int(manifest.get("part", 1)), int(manifest.get("parts", 1))
        entries = splits[split]["shards"] if split in splits else None
        found = [
            _Shard(
                root / split / each["file"], path, int(each["bytes"]), int(each["examples"]), part
            )
            for each in entries or ()
            if paths.is_plain_name(each["file"])
        ]
    except (KeyError, TypeError, ValueError):
        raise InputError(f"{path} is damaged: it lists no shards. Check {parameter}.") from None
    if entries is None:
        raise InputError(f"{path} lists {', '.join(splits)}, not {split}. Check {parameter}.")
    if len(found) < len(entries):
        raise InputError(f"{path} names a shard outside its folder. Check {parameter}.")
    return found


def _check_size(shard: _Shard) -> None:
    size = shard.path.stat().st_size if shard.path.is_file() else None
    if shard.manifest and size != shard.size:
        state = "is missing" if size is None else f"has {size:,} bytes"
        raise DamagedShardError(
            f"{shard.path} {state}, but {shard.manifest} lists it with {shard.size:,} bytes. Copy "
            "or create the records again."
        )
