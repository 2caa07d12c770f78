"""Find the shards that a data parameter means, and check them against their manifest."""

from pathlib import Path

from common import paths, records
from common.errors import InputError


def find(sources: paths.Sources, kind: str, split: str, parameter: str) -> list[Path]:
    """Return the shards in `sources`.

    A folder that holds a manifest stands for its `split` alone, so that validation
    records never slip into training. A split's folder must hold every listed shard.
    """
    shards: dict[Path, Path] = {}
    for source in paths.as_list(sources):
        matched = paths.matches(source, parameter)
        if not any(match.is_dir() for match in matched):
            found = paths.find(source, [records.SUFFIX], parameter)
        else:
            found = [path for path in matched if path.suffix == records.SUFFIX and path.is_file()]
            for folder in filter(Path.is_dir, matched):
                found += _in_folder(folder, kind, split, parameter)
        for shard in found:
            shards.setdefault(shard.resolve(), shard)
    return list(shards.values())


def beside(sources: paths.Sources, split: str, parameter: str) -> list[str]:
    """Return the `split` folder of each record set that `sources` point into."""
    found = {
        str(root / split): None
        for source in paths.as_list(sources)
        for match in paths.matches(source, parameter)
        for root in (match, *match.absolute().parents[:2])
        if (root / records.MANIFEST).is_file() and (root / split).is_dir()
    }
    return list(found)


def _in_folder(folder: Path, kind: str, split: str, parameter: str) -> list[Path]:
    if (folder / records.MANIFEST).is_file():
        return _listed(folder, kind, split, parameter)
    parent = folder.absolute().parent
    if (parent / records.MANIFEST).is_file():
        return _listed(parent, kind, folder.absolute().name, parameter)
    if roots := sorted(path.parent for path in folder.glob(f"*/{records.MANIFEST}")):
        return [shard for root in roots for shard in _listed(root, kind, split, parameter)]
    shards = paths.find(folder, [records.SUFFIX], parameter)
    if indexed := [shard for shard in shards if records.index_path(shard).is_file()]:
        raise InputError(
            f"{indexed[0].parent} has no {records.MANIFEST} within reach of {folder}, so its "
            f"records may be unfinished. Set {parameter} to the folder that holds the manifest, "
            f"or take the shards as they are with {indexed[0].parent}/*{records.SUFFIX}."
        )
    return shards


def _listed(root: Path, kind: str, split: str, parameter: str) -> list[Path]:
    manifest = root / records.MANIFEST
    splits = records.read_stamped(manifest, kind, parameter)["splits"]
    if split not in splits:
        raise InputError(f"{manifest} lists {', '.join(splits)}, not {split}. Check {parameter}.")
    shards = []
    for entry in splits[split]["shards"]:
        shard = root / split / entry["file"]
        if not shard.is_file() or shard.stat().st_size != entry["bytes"]:
            state = f"has {shard.stat().st_size:,} bytes" if shard.is_file() else "is missing"
            raise InputError(
                f"{shard} {state}, but {manifest} lists it with {entry['bytes']:,} bytes. Copy "
                f"or create the records again, or set {parameter} to a glob of the good shards."
            )
        shards.append(shard)
    return shards
