"""Write out the clips that a Parquet table holds itself, as Hugging Face's audio datasets do."""

import shutil
from pathlib import Path

from common import paths
from common.errors import InputError
from common.files import columns, fingerprints, tables
from common.runtime import hardware
from common.speech import audio

_BYTES = ".bytes"
_MAX_NAME = 255


def column(table: tables.UserTable, named: str) -> str:
    """Return the column that holds audio, unless another one is `named`."""
    holders = [name.removesuffix(_BYTES) for name in table.header if name.endswith(_BYTES)]
    holders = [name for name in holders if columns.plain(named) in ("", columns.plain(name))]

    def is_filled(name: str) -> bool:
        first = next(table.values({"audio": table.header.index(name + _BYTES)}), None)
        return first is not None and isinstance(first.cells["audio"], bytes)

    if len(filled := list(filter(is_filled, holders))) > 1:
        raise InputError(
            f"{table.file.path} holds audio in {' and '.join(filled)}. Set AUDIO_COLUMN to one."
        )
    return "".join(filled)


def unpack(table: tables.UserTable, name: str) -> tuple[list[str], Path]:
    """Return a file's name for each row, and the folder in the user's cache that they are in."""
    path, stat = table.file.path.resolve(), table.file.path.stat()
    key = fingerprints.of_values("", [path, name, stat.st_size, stat.st_mtime_ns]).checksum
    (folder := hardware.cache_folder() / "clips" / f"{key:08x}").mkdir(parents=True, exist_ok=True)
    written = sum(file.stat().st_size for file in folder.iterdir())
    if stat.st_size > shutil.disk_usage(folder).free + written:
        raise InputError(
            f"{folder} has no room for the clips in {path}. Set {table.file.parameter} to fewer "
            "files, or XDG_CACHE_HOME to a larger disk."
        )
    places = table.find({"audio": [name + _BYTES]}, {"name": [f"{name}.path"]})
    names: dict[str, str] = {}
    for line, cells in table.values(places):
        file_name = str(cells.get("name") or "").replace("\\", "/").rpartition("/")[2]
        # A clip's id is its name without the extension, so those must differ.
        if (
            not paths.is_plain_name(file_name)
            or len(file_name.encode()) > _MAX_NAME
            or audio.clip_id(file_name).casefold() in names
        ):
            file_name = f"{key:08x}-{line}"
        names[audio.clip_id(file_name).casefold()] = file_name
        (folder / file_name).write_bytes(cells["audio"] or b"")
    return list(names.values()), folder
