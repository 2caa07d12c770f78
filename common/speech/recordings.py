"""List the audio to transcribe, from folders or a table: one row for each input."""

import os
from collections import Counter
from pathlib import Path

import pandas as pd

from common import paths
from common.errors import InputError
from common.files import tables
from common.speech import audio, corpus

__all__ = ["read"]

# Not all of these can be decoded, but each deserves a row that says so.
_OTHER_AUDIO = (".aac", ".aif", ".aiff", ".amr", ".m4a", ".mp4", ".oga", ".webm", ".wma")
_COLUMNS = ["id", "path", "file", "sentence"]


def read(
    audio_dir: paths.Sources,
    table: paths.Sources = (),
    *,
    id_column: str = "id",
    sentence_column: str = "sentence",
) -> pd.DataFrame:
    """Return each input's `id`, `path` as named, `file` or None, and true `sentence` or ""."""
    if not paths.as_list(table):
        return _from_folders(audio_dir)
    folders = paths.all_matches(audio_dir, "AUDIO_DIR")
    required = {"name": ["path", "file_name", "file", id_column, "id"]}
    optional = {"id": [id_column], "sentence": [sentence_column, *corpus.SENTENCE_COLUMNS]}
    rows = []
    for path in paths.find(table, tables.SUFFIXES, "TABLE"):
        places = folders or [path.parent / "clips", path.parent]
        cells = [row.cells for row in tables.rows(path, required, optional, parameter="TABLE")]
        if not (names := [row["name"].strip() for row in cells]):
            raise InputError(f"{path} has a header but no rows. Check TABLE.")
        corpus.check_reachable(path, names, places)
        for name, row in zip(names, cells, strict=True):
            own = row.get("id", "").strip() or audio.clip_id(name)
            rows.append((own, name, audio.find(name, places), row.get("sentence", "")))
    clips = pd.DataFrame(rows, columns=_COLUMNS, dtype=object)
    if len(clips) > 1 and clips["sentence"].nunique() == 1 and clips["sentence"][0]:
        print("Every row of TABLE has the same sentence, so it is taken for a placeholder.")
        clips["sentence"] = ""
    if repeated := clips["id"].duplicated().sum():
        print(f"{repeated} rows of TABLE repeat an earlier id. Each still gets a row of its own.")
    return clips


def _from_folders(audio_dir: paths.Sources) -> pd.DataFrame:
    files = paths.find(audio_dir, audio.SUFFIXES + _OTHER_AUDIO, "AUDIO_DIR")
    uses = Counter(file.stem for file in files)
    if alike := [file for file in files if uses[file.stem] > 1]:
        print(f"{len(alike)} files share a name, such as {alike[0]}. Their paths are their ids.")
    root = Path(os.path.commonpath([file.absolute().parent for file in files]))
    ids = [
        f.stem if uses[f.stem] == 1 else f.absolute().relative_to(root).as_posix() for f in files
    ]
    rows = [(own, str(file), file, "") for own, file in zip(ids, files, strict=True)]
    return pd.DataFrame(rows, columns=_COLUMNS, dtype=object)
