"""List long recordings with their transcripts, from a table or from text files beside them."""

import itertools
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import pandas as pd

from common import paths
from common.errors import InputError
from common.files import tables, text_files
from common.speech import audio, transcripts
from common.speech.tables import clip_tables, rejected_rows

__all__ = ["read"]

_OPTIONAL = {"speaker": clip_tables.SPEAKER_COLUMNS, "locale": ["locale"], "split": ["split"]}
_COLUMNS = ["path", "file", "sentence", *_OPTIONAL, "reason", "table", "line"]


def read(
    table: paths.Sources,
    audio_dir: paths.Sources = (),
    *,
    audio_column: str = "",
    sentence_column: str = "",
    code_page: str = "",
    has_header: bool | None = None,
    max_rejected: float = rejected_rows.NO_LIMIT,
) -> pd.DataFrame:
    """Return each recording's `path` as named, its `file`, and its transcript as `sentence`.

    A table is read as `corpus.read` does. Without one, each recording in `audio_dir` takes the
    `.txt` file of its name. A row with a `reason` is not aligned.
    """
    if paths.as_list(table):
        choice = clip_tables.Choice(
            _OPTIONAL,
            True,
            audio_column,
            sentence_column,
            "id",
            code_page,
            has_header,
        )
        files = paths.find_tables(table, tables.SUFFIXES, "TABLE")
        folders = paths.all_matches(audio_dir, "AUDIO_DIR")
        for file in files:
            if file.suffix.lower() == ".txt" and audio.find(file.stem, [file.parent, *folders]):
                raise InputError(
                    f"{file} is one recording's transcript, and no table. Clear TABLE, and set "
                    f"AUDIO_DIR = {list(map(str, dict.fromkeys([file.parent, *folders])))!r}"
                )
        listed = clip_tables.read(files, folders, "TABLE", choice)
        rows = [row for each in listed for row in _from_table(each)]
    else:
        rows = list(_from_text_files(audio_dir, code_page))
    recordings = pd.DataFrame(rows, columns=_COLUMNS, dtype=object)
    clip_tables.check_one_sentence(recordings.assign(span=None))
    is_empty = ~recordings["sentence"].map(transcripts.has_words)
    recordings.loc[is_empty, "reason"] = rejected_rows.UNLABELLED
    is_repeat = recordings["file"].mask(is_empty).duplicated() & ~is_empty
    recordings.loc[is_repeat, "reason"] = rejected_rows.DUPLICATE.format("TABLE")
    recordings.loc[recordings["file"].isna(), "reason"] = rejected_rows.MISSING
    if (recordings["reason"] != "").all():
        raise InputError(
            f"No recording has both a file and a transcript. The first, {rows[0][0]!r}, has this "
            f"fault: {recordings['reason'][0]}. Check TABLE and AUDIO_DIR."
        )
    rejected_rows.check(recordings[~is_empty], "TABLE", max_rejected)
    return recordings


def _from_table(table: clip_tables.ClipTable) -> Iterator[tuple[Any, ...]]:
    if any(table.spans):
        raise InputError(
            f"{table.path} (TABLE) has times already. Give it to 01_speech_records as TRAIN_TABLE, "
            "or to align it afresh, give each recording one row with its whole transcript."
        )
    for line, cells in table.rows:
        name, *stated = (cells.get(n, "").strip() for n in ("name", *_OPTIONAL))
        file = audio.find(name, table.folders)
        yield (
            name,
            file and paths.absolute(file),
            cells["sentence"],
            *stated,
            "",
            str(table.path),
            line,
        )


def _from_text_files(audio_dir: paths.Sources, code_page: str) -> Iterator[tuple[Any, ...]]:
    """Pair each recording with the text file beside it, or else with the only one of its name."""
    files = paths.find(audio_dir, [*audio.SUFFIXES, ".txt"], "AUDIO_DIR")
    texts = defaultdict(list)
    for path in files:
        if path.suffix.lower() == ".txt":
            texts[audio.clip_id(path.stem)].append(path)
    recordings = [path for path in files if audio.has_suffix(path.name)]
    if not any(texts[path.stem] for path in recordings):
        raise InputError(
            "AUDIO_DIR has no recording with a .txt file of the same name. Set it to the folders "
            "that hold both, or set TABLE to a table of recordings and transcripts."
        )
    for path in recordings:
        named = [text for text in texts[path.stem] if text.parent == path.parent] or texts[
            path.stem
        ]
        if len(named) > 1:
            raise InputError(
                f"Both {named[0]} and {named[1]} could be the transcript of {path}. Leave one out "
                "of AUDIO_DIR, or set TABLE."
            )
        lines = [text_files.TextFile(text, "AUDIO_DIR", code_page).lines() for text in named]
        transcript = "\n".join(line.rstrip() for line in itertools.chain(*lines))
        yield (
            str(path),
            paths.absolute(path),
            transcript,
            "",
            "",
            "",
            "",
            "".join(map(str, named)),
            1,
        )
