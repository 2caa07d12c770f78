"""Write a set of records so that a run that dies goes on from its last whole shard.

`unfinished.json` is written first, brought up to date after each shard, and removed last.
Readers refuse a folder that holds it.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from common import json_files, outputs, records
from common.errors import InputError
from common.fingerprints import Fingerprint

__all__ = ["part_of"]


class Record(NamedTuple):
    """What is stored, and what of it the index repeats."""

    features: records.Features
    summary: Mapping[str, Any]


class Written(NamedTuple):
    """A split's entries for the manifest, and the reason for each input that gave no record."""

    shards: list[dict[str, Any]]
    rejections: dict[int, str]

    @property
    def examples(self) -> int:
        """The number of records."""
        return sum(shard["examples"] for shard in self.shards)


def part_of(count: int, part: int, parts: int) -> range:
    """Return which of `count` inputs belong to a part, counting parts from 1.

    Example:
        >>> [part_of(10, part, 3) for part in (1, 2, 3)]
        [range(0, 3), range(3, 6), range(6, 10)]
    """
    if not 1 <= part <= parts <= max(count, 1):
        raise InputError(
            f"PART={part} and NUM_PARTS={parts} do not divide {count:,} inputs. PART runs from 1 "
            "to NUM_PARTS, and each part needs an input."
        )
    return range(count * (part - 1) // parts, count * part // parts)


class Writing:
    """One run of record creation into `folder`.

    Args:
        names: The outputs to move aside if the folder holds a different unfinished run.
        recipe: Of all that decides the records.
    """

    def __init__(
        self, folder: Path, kind: str, names: Sequence[str], recipe: Fingerprint, megabytes: float
    ) -> None:
        self._folder, self._kind, self._shard_bytes = folder, kind, int(megabytes * 1e6)
        self._path = folder / outputs.UNFINISHED
        self._journal: dict[str, Any] = {"format_version": records.FORMAT_VERSION, "kind": kind}
        self._journal |= {"recipe": [recipe.checksum, self._shard_bytes], "splits": {}}
        if self._path.is_file():
            stored = json_files.read_object(self._path, "OUTPUT_DIR")
            if all(stored.get(key) == self._journal[key] for key in ("format_version", "recipe")):
                self._journal = stored
            else:
                print(f"{folder} holds unfinished records of other data or settings.")
                outputs.move_aside(folder, names)
        outputs.write_json(self._path, self._journal)

    def write(self, split: str, make: Callable[[int], Iterable[Record | str]]) -> Written:
        """Write what is left of a split.

        Args:
            make: Given how many inputs to pass over, yields for each other one its
                record, or the reason why it has none.
        """
        import tensorflow as tf

        shards, rejections, done = self._whole_shards(split)
        if shards:
            print(f"Going on after the {len(shards)} whole shards of {split}.")
        try:
            with records.ShardWriter(
                self._folder / split, self._kind, self._shard_bytes, shards
            ) as out:
                for number, result in enumerate(make(done), done):
                    if isinstance(result, str):
                        rejections[number] = result
                    else:
                        out.write(*result)
                    if len(out.shards) > len(shards):
                        shards = self._note(split, out.shards, rejections)
            return Written(self._note(split, out.shards, rejections), rejections)
        except (OSError, tf.errors.OpError) as error:
            raise InputError(
                f"{self._folder / split} cannot be written ({error}). Its whole shards are kept, "
                "so make room in OUTPUT_DIR and run again, or raise NUM_PARTS."
            ) from None

    def finish(self, manifest: Mapping[str, Any]) -> dict[str, Any]:
        """Stamp, write and return the manifest. The folder is then whole."""
        stamped = {"format_version": records.FORMAT_VERSION, "kind": self._kind, **manifest}
        outputs.write_json(self._folder / records.MANIFEST, stamped)
        self._path.unlink()
        return stamped

    def _whole_shards(self, split: str) -> tuple[list[dict[str, Any]], dict[int, str], int]:
        """Return the shards that are still as they were written, and the inputs that they took."""
        stored = self._journal["splits"].get(split, {"shards": [], "rejections": []})
        shards = []
        for entry in stored["shards"]:
            path = self._folder / split / entry["file"]
            if not (records.index_path(path).is_file() and path.is_file()):
                break
            if path.stat().st_size != entry["bytes"]:
                break
            shards.append(entry)
        done, rejections = Written(shards, {}).examples, {}
        for number, reason in stored["rejections"]:
            if number < done:
                rejections[number], done = reason, done + 1
        return shards, rejections, done

    def _note(
        self, split: str, shards: Sequence[dict[str, Any]], rejections: Mapping[int, str]
    ) -> list[dict[str, Any]]:
        self._journal["splits"][split] = {"shards": shards, "rejections": list(rejections.items())}
        outputs.write_json(self._path, self._journal, indent=None)
        return list(shards)
