"""Read tables of clips, and decide which split each clip belongs to."""

import hashlib
from collections.abc import Iterator, Sequence
from pathlib import Path

import pandas as pd

from common import outputs, parameters, paths
from common.errors import InputError
from common.files import delimited, tables
from common.speech import audio

__all__ = ["read"]

SPLITS = ("train", "unverified", "valid")
NAME_COLUMNS = ("path", "id", "file_name", "file")
SENTENCE_COLUMNS = ("sentence", "transcript", "transcription", "text")
_REQUIRED = {"name": NAME_COLUMNS, "sentence": SENTENCE_COLUMNS}
_OPTIONAL = {
    "up_votes": ("up_votes",),
    "down_votes": ("down_votes",),
    "split": ("split",),
    "speaker": ("client_id", "speaker", "speaker_id"),
}
_VALID_NAMES = ("valid", "validation", "val", "dev")
_PROBED_ROWS = 200


def read(
    train_table: paths.Sources,
    valid_table: paths.Sources = (),
    *,
    audio_dir: paths.Sources = (),
    exclude: Sequence[str] = (),
    valid_fraction: float = 0.05,
    seed: int = 0,
    max_cer: float = 0.5,
) -> pd.DataFrame:
    """Return a row for every row of the tables.

    Args:
        audio_dir: Where the clips are. By default, beside each table or in its `clips/`.
        exclude: Clip ids, or files that list them.
        valid_fraction: The share to hold out if there is no validation data.
        max_cer: Of a list with a `cer` column, only the clips above this are excluded.

    Returns:
        The columns `path`, `id`, `sentence`, `speaker`, `folders`, `split` and `reason`.
        A row with a reason will be rejected.
    """
    parameters.fraction(VALID_FRACTION=valid_fraction)
    folders = paths.all_matches(audio_dir, "AUDIO_DIR")
    parts = [
        _read_table(path, folders, parameter)
        for parameter, sources in (("TRAIN_TABLE", train_table), ("VALID_TABLE", valid_table))
        for path in paths.all_matches(sources, parameter)
    ]
    if not parts:
        raise InputError("There is no table to read. Set TRAIN_TABLE.")
    clips = pd.concat(parts, ignore_index=True)
    _reject_excluded(clips, exclude, max_cer)
    _reject_repeats(clips)
    if valid_fraction and not (clips["split"] == "valid").any():
        _hold_out(clips, valid_fraction, seed)
    return clips


def check_reachable(table: Path, names: Sequence[str], folders: Sequence[Path]) -> None:
    """Refuse a table if none of some rows spread over it has its clip."""
    if not any(audio.find(name, folders) for name in names[:: max(len(names) // _PROBED_ROWS, 1)]):
        raise InputError(
            f"The clips of {table}, such as {names[0]!r}, are not in "
            f"{' or '.join(map(str, folders))}. Set AUDIO_DIR to the folder that holds them."
        )


def _read_table(path: Path, folders: Sequence[Path], parameter: str) -> pd.DataFrame:
    places = tuple(folders) or (path.parent / "clips", path.parent)
    rows = []
    for row in tables.rows(path, _REQUIRED, _OPTIONAL, parameter=parameter):
        name, speaker = row.cells["name"].strip(), row.cells.get("speaker", "").strip()
        split, reason = ("valid", "") if parameter == "VALID_TABLE" else _split_of(row, path)
        reason = reason if name else f"missing file name on line {row.line}"
        rows.append(
            (name, audio.clip_id(name), row.cells["sentence"], speaker, places, split, reason)
        )
    if not rows:
        raise InputError(f"{path} has a header but no rows. Check {parameter}.")
    check_reachable(path, [row[0] for row in rows], places)
    columns = ["path", "id", "sentence", "speaker", "folders", "split", "reason"]
    return pd.DataFrame(rows, columns=columns)


def _split_of(row: tables.Row, path: Path) -> tuple[str, str]:
    """Return a row's split, and the reason if it can have none."""
    named = row.cells.get("split", "").strip().lower()
    if named in _VALID_NAMES:
        return "valid", ""
    if named not in ("", "train", "training"):
        return "", f"split is {named!r}, neither train nor valid"
    if "up_votes" not in row.cells and "down_votes" not in row.cells:
        return "train", ""
    verified = _votes(row, "up_votes", path) > _votes(row, "down_votes", path)
    return "train" if verified else "unverified", ""


def _votes(row: tables.Row, column: str, path: Path) -> int:
    name = f"{path} (TRAIN_TABLE), line {row.line}: {column}"
    return parameters.convert(name, row.cells.get(column, "").strip() or 0, int)


def _reject_excluded(clips: pd.DataFrame, exclude: Sequence[str], max_cer: float) -> None:
    names = (name for entry in exclude for name in _listed_ids(entry, max_cer))
    ids = {audio.clip_id(name.strip()) for name in names} - {""}
    # A list that was made for a spreadsheet has an apostrophe before an id such as -x1.
    ids = {name[1:] if outputs.as_inert(name[1:]) == name else name for name in ids}
    clips.loc[clips["id"].isin(ids), "reason"] = "excluded"
    if unknown := sorted(ids.difference(clips["id"])):
        print(f"{len(unknown)} of the ids in EXCLUDE match no clip, such as {unknown[0]!r}.")


def _listed_ids(entry: str, max_cer: float) -> Iterator[str]:
    suffix = Path(entry).suffix.lower()
    if suffix not in (*tables.SUFFIXES, ".txt"):
        yield from entry.split(",")
        return
    for path in paths.matches(entry, "EXCLUDE"):
        if suffix == ".txt":
            yield from delimited.lines(path, "EXCLUDE")
            continue
        for row in tables.rows(path, {"name": NAME_COLUMNS}, {"cer": ["cer"]}, parameter="EXCLUDE"):
            # A rate has no thousands, so a comma in one is a decimal point.
            rate = row.cells.get("cer", "").strip().replace(",", ".")
            where = f"{path} (EXCLUDE), line {row.line}: cer"
            if not rate or parameters.convert(where, rate, float) > max_cer:
                yield row.cells["name"]


def _reject_repeats(clips: pd.DataFrame) -> None:
    """Keep a clip that is listed twice once, in validation if it is listed there."""
    usable = clips[clips["reason"] == ""]
    suspects = usable[usable["id"].duplicated(keep=False)]
    seen: dict[Path, str] = {}
    for row in suspects.sort_values(
        "split", key=lambda s: s != "valid", kind="stable"
    ).itertuples():
        if (file := audio.find(row.path, row.folders)) is None:
            continue
        if (file := file.absolute()) in seen:
            clips.loc[row.Index, "reason"] = f"duplicate of a clip in {seen[file]}"
        seen.setdefault(file, row.split)


def _hold_out(clips: pd.DataFrame, fraction: float, seed: int) -> None:
    """Move whole speakers, or failing that whole sentences, from `train` to `valid`."""
    train = clips[(clips["split"] == "train") & (clips["reason"] == "")]
    by_speaker = train.loc[train["speaker"] != "", "speaker"].nunique() > 1
    groups = train["speaker" if by_speaker else "sentence"]
    sizes = groups[groups != ""].value_counts().to_dict()
    shuffled = sorted(sizes, key=lambda name: hashlib.sha256(f"{seed} {name}".encode()).digest())
    room, chosen = int(fraction * len(train)), set()
    wanted = by_speaker or (room > 0 and len(sizes) > 1)
    for name in shuffled:
        if sizes[name] <= room:
            chosen.add(name)
            room -= sizes[name]
    if wanted and not chosen:
        chosen.add(min(shuffled, key=sizes.__getitem__))
    held_out = train.index[groups.isin(chosen)]
    clips.loc[held_out, "split"] = "valid"
    if not chosen:
        print("There is no validation data, and too little to hold any out. Set VALID_TABLE.")
    else:
        unit = "speakers" if by_speaker else "sentences (the table does not tell speakers apart)"
        print(f"No validation data: held out {len(held_out)} clips, of {len(chosen)} {unit}.")
