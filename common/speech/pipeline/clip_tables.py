"""Read a table of clips, choosing its columns by the one rule of notebooks 01 and 03."""

import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from common.errors import InputError
from common.files import columns, tables, text_files
from common.speech import audio
from common.speech.pipeline import stored_clips

FILE_COLUMNS = (
    *("path", "file_name", "file", "file_path", "audio_path", "audio_filepath", "audio_file"),
    *("audio.path", "audio", "wav_filename", "wav_path", "wav"),
)
SENTENCE_COLUMNS = ("sentence", "transcript", "transcription", "text")
_PROBED_ROWS = 200


class Choice(NamedTuple):
    """The parameters that say how a table is read. An empty one is chosen by rule."""

    audio_column: str = ""
    sentence_column: str = ""
    id_column: str = "id"
    code_page: str = ""


class ClipTable(NamedTuple):
    """The rows, whose cells are `name` and what else the table has, and where their clips lie."""

    rows: list[tables.Row]
    folders: tuple[Path, ...]


def read(
    path: Path,
    folders: Sequence[Path],
    parameter: str,
    choice: Choice,
    others: columns.Columns,
    *,
    needs_sentences: bool,
) -> ClipTable:
    """Return a table's rows, and print which columns hold the clips and the sentences.

    Unless the table holds the audio itself, the clips' column is the first of these that names
    clips which exist: one with a usual name for files; the only one whose cells end as audio
    files do; the ids.

    Args:
        choice: Unless the table `needs_sentences`, its sentence column is only tried first.
        others: Optional columns.
    """
    wavs = [path.parent / "wavs"] * (path.parent / "wavs").is_dir()
    places = tuple(folders) or (path.parent / "clips", *wavs, path.parent)
    ids = [choice.id_column, "id"]
    sentences = [choice.sentence_column] if choice.sentence_column else []
    sentences += [] if sentences and needs_sentences else SENTENCE_COLUMNS

    def is_row(cells: list[str]) -> bool:
        name = cells[0].strip()
        return len(cells) > 1 and bool(audio.has_suffix(name) or audio.find(name, places))

    wanted = [[choice.audio_column] if choice.audio_column else [*FILE_COLUMNS, *ids], sentences]
    file = text_files.TextFile(path, parameter, choice.code_page)
    table = tables.UserTable(file, wanted, is_row)
    first = _first_cells(table)
    if not any(first.values()) and not stored_clips.column(table, ""):
        raise InputError(f"{path} has a header but no rows. Check {parameter}.")

    is_headerless = table.header == columns.numbered(len(table.header))
    if is_headerless and not set(sentences) & set(table.header):
        sentences = [table.header[_wordiest(first)]]
    asked = {"SENTENCE_COLUMN": sentences}
    found = table.find(asked, others) if needs_sentences else table.find({}, {**asked, **others})
    if "SENTENCE_COLUMN" in found:
        found["sentence"] = found.pop("SENTENCE_COLUMN")
    if source := stored_clips.column(table, choice.audio_column):
        names, folder = stored_clips.unpack(table, source)
        others_of = table.rows(found) if found else (tables.Row(0, {}) for _ in names)
        pairs = zip(others_of, names, strict=True)
        rows = [tables.Row(line, cells | {"name": name}) for (line, cells), name in pairs]
        places = (folder,)
    else:
        named = choice.audio_column or "1" * is_headerless
        found["name"] = _reachable(table, _candidates(table, first, named, ids), places)
        rows, source = list(table.rows(found)), table.header[found["name"]]

    told = f"the sentences from {table.header[found['sentence']]!r}" if "sentence" in found else ""
    print(
        f"{path.name}{', which has no header' * is_headerless}: the clips are from column "
        f"{source!r}, and {told or 'there are no sentences'}."
    )
    return ClipTable(rows, places)


def _first_cells(table: tables.UserTable) -> dict[int, list[str]]:
    """Return the text in the first rows of each column that could name clips or hold sentences."""
    header = table.header
    # A column of audio itself would be slow to read, and so would one that contains it.
    plain = {
        str(place): place
        for place, name in enumerate(header)
        if not name.endswith((".bytes", ".array"))
        and not any(n.startswith(f"{name}.") for n in header)
    }
    rows = list(itertools.islice(table.values(plain), _PROBED_ROWS))
    return {
        place: [
            str(cell).strip()
            for row in rows
            if isinstance(cell := row.cells[key], str | int | float)
        ]
        for key, place in plain.items()
    }


def _wordiest(first: dict[int, list[str]]) -> int:
    """Return the later column with the most letters: in LJSpeech's, numbers are spelled out."""
    letters = {place: sum(map(str.isalpha, "".join(cells))) for place, cells in first.items()}
    return max(list(first)[1:], key=lambda place: (letters[place], place))


def _candidates(
    table: tables.UserTable, first: dict[int, list[str]], named: str, ids: Sequence[str]
) -> list[list[int]]:
    """Return the columns that may name the clips, best first. Those in one list are equals."""
    if named:
        return [list(table.find({"AUDIO_COLUMN": [named]}).values())]

    def called(names: Sequence[str]) -> list[list[int]]:
        found = (table.find({}, {"AUDIO_COLUMN": [name]}).values() for name in names)
        return [list(own) for own in found if own and set(own) <= first.keys()]

    like_files = [
        place
        for place, cells in first.items()
        if sum(map(audio.has_suffix, cells)) > len(cells) / 2
    ]

    def stems(place: int) -> list[str]:
        return list(map(audio.clip_id, first[place]))

    ids_of_files = [own for own in called(ids) if own[0] in like_files]
    # Ids that differ from the files' names would fit other rows' clips by chance.
    other_ids = [own for own in called(ids) if all(stems(p) == stems(*own) for p in like_files)]
    ranked = [*called(FILE_COLUMNS), *ids_of_files, like_files, *other_ids]
    if not any(ranked):
        table.find({"AUDIO_COLUMN": [*FILE_COLUMNS[:3], "id"]})
    return list(filter(None, ranked))


def _reachable(table: tables.UserTable, ranked: list[list[int]], folders: Sequence[Path]) -> int:
    """Return the best column for which any of some rows spread over the table has its clip."""
    path, parameter = table.file.path, table.file.parameter
    rows = list(table.rows({str(place): place for equals in ranked for place in equals}))
    probed = rows[:: max(len(rows) // _PROBED_ROWS, 1)]

    def clips(place: int) -> tuple[Path | None, ...]:
        return tuple(audio.find(row.cells[str(place)].strip(), folders) for row in probed)

    for equals in ranked:
        working = {own: place for place in reversed(equals) if any(own := clips(place))}
        if len(working) > 1:
            names = " and ".join(repr(table.header[place]) for place in sorted(working.values()))
            raise InputError(
                f"In {path}, the columns {names} name different clips. Set AUDIO_COLUMN to the "
                f"one that the sentences belong to, or check {parameter}."
            )
        if working:
            return working.popitem()[1]
    best = ranked[0][0]
    raise InputError(
        f"The clips of {path}, such as {rows[0].cells[str(best)].strip()!r}, are not in "
        f"{' or '.join(map(str, folders))}. Set AUDIO_DIR to the folder that holds them, or "
        f"AUDIO_COLUMN if {table.header[best]!r} is not their column."
    )
