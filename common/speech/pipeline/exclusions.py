"""Find the clips that `EXCLUDE` names."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from common import outputs, parameters, paths
from common.errors import InputError
from common.files import tables, text_files
from common.speech import audio
from common.speech.pipeline import clip_tables

Parts = tuple[str, ...]  # A path's folders and its file's id, the last first.


def rows(clips: pd.DataFrame, exclude: Sequence[str], max_cer: float, code_page: str) -> list[Any]:
    """Return the index of each row of `clips` that is named, by its id or its path's end."""
    listed = (name.strip() for entry in exclude for name in _listed(entry, max_cer, code_page))
    # A list that was made for a spreadsheet has an apostrophe before an id such as -x1.
    names = {name[1:] if outputs.as_inert(name[1:]) == name else name for name in listed} - {""}
    alike = defaultdict(list)
    for clip in clips[clips["id"].isin(set(map(audio.clip_id, names)))].itertuples():
        alike[clip.id].append(clip)
    found = {name: _meant(name, alike[audio.clip_id(name)]) for name in sorted(names)}
    if unknown := [name for name, own in found.items() if not own]:
        print(f"{len(unknown)} of the ids in EXCLUDE match no clip, such as {unknown[0]!r}.")
    return [index for own in found.values() for index in own]


def _meant(name: str, alike: Sequence[Any]) -> list[Any]:
    """Return which of the clips that share an id are `name`."""
    wanted = _parts(name)
    ranks: dict[tuple[int, bool], dict[Parts, list[Any]]] = defaultdict(lambda: defaultdict(list))
    for clip in alike:
        own, file = _parts(clip.path), audio.find(clip.path, clip.folders)
        whole = _parts(str(file.absolute())) if file else own
        shared = max(_shared(wanted, own), _shared(wanted, whole))
        if shared >= min(len(wanted), len(own)):
            ranks[shared, own == wanted][whole].append(clip.Index)
    files = ranks[max(ranks)] if ranks else {}
    if len(files) > 1:
        first, second = ("/".join(parts[2::-1]) for parts in list(files)[:2])
        raise InputError(
            f"{name!r} in EXCLUDE fits {len(files)} different clips, such as {first} and {second}. "
            "Give its folder too in EXCLUDE, or list each of them."
        )
    return next(iter(files.values()), [])


def _parts(name: str) -> Parts:
    parts = audio.without_suffix(name).replace("\\", "/").split("/")
    return tuple(part for part in reversed(parts) if part not in ("", "."))


def _shared(first: Parts, second: Parts) -> int:
    pairs = enumerate(zip(first, second, strict=False))
    return next((n for n, (one, other) in pairs if one != other), min(len(first), len(second)))


def _listed(entry: str, max_cer: float, code_page: str) -> Iterator[str]:
    if Path(entry).suffix.lower() not in (*tables.SUFFIXES, *text_files.ARCHIVES, ".txt"):
        yield from entry.split(",")
        return
    for path in paths.matches(entry, "EXCLUDE"):
        if (file := text_files.TextFile(path, "EXCLUDE", code_page)).suffix == ".txt":
            yield from file.lines()
            continue
        required = {"name": [*clip_tables.FILE_COLUMNS, "id"]}
        table = tables.UserTable(file, list(required.values()))
        for row in table.rows(table.find(required, {"cer": ["cer"]})):
            # A rate has no thousands, so a comma in one is a decimal point.
            rate = row.cells.get("cer", "").strip().replace(",", ".")
            where = f"{path} (EXCLUDE), line {row.line}: cer"
            if not rate or parameters.convert(where, rate, float) > max_cer:
                yield row.cells["name"]
