"""Write a set of records so that a run that dies goes on from its last whole shard.

`unfinished.json` is written first, brought up to date after each shard, and removed last.
Readers refuse a folder that holds it.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from common import outputs
from common.data import records
from common.errors import InputError
from common.files import json_files
from common.files.fingerprints import Fingerprint


class Record(NamedTuple):
    """What is stored, and what of it the index repeats."""

    features: records.Features
    summary: Mapping[str, Any]


class Split(NamedTuple):
    """A split's entries for the manifest, and the reason for each input that gave no record."""

    shards: list[dict[str, Any]]
    rejections: dict[int, str]

    @property
    def examples(self) -> int:
        """The number of records."""
        return sum(shard["examples"] for shard in self.shards)


class SetWriter:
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
        outputs.lock(folder)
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

    def write(self, split: str, make: Callable[[int], Iterable[Record | str]]) -> Split:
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
            return Split(self._note(split, out.shards, rejections), rejections)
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
        outputs.release()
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
        done, rejections = Split(shards, {}).examples, {}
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
