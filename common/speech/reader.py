"""List the clips in speech records, ours or the older public ones, and load their audio."""

import io
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import soundfile

from common import hub, parameters, paths
from common.data import record_sets, records
from common.errors import InputError
from common.files import fingerprints, json_files, tables, text_files
from common.speech import audio, languages, writer
from common.speech.tables import copies, exclusions
from common.speech.vocabulary import as_text, read_tokens

__all__ = [
    "fingerprint",
    "from_parameters",
    "index",
    "index_splits",
    "notes",
    "waveform",
    "without",
]

_COLUMNS = ["id", "text", "speaker", "num_samples", *records.PLACE, "raw_text", "language"]
_COLUMNS += [copies.CHECKSUM]


def index(
    sources: paths.Sources,
    split: str = "train",
    *,
    vocabularies: Sequence[str] = (),
    parameter: str = "TRAIN_DATA",
    skip_bad: bool = False,
) -> pd.DataFrame:
    """Return a row for each clip: `id`, `text`, `speaker`, `num_samples` and where it is stored.

    It also has the `language`, and as `raw_text` the transcript as it was given. Older records
    lack those, and have `und` and the empty text.

    Args:
        split: What to take from a folder that holds a manifest.
        vocabularies: For older records, which hold ids instead of text: the `vocab.json`,
            model folder or hub name that made them. `DATA=VOCABULARY` applies to the
            shards in DATA alone.
        skip_bad: Leave out damaged shards and count them, in place of stopping.
    """

    def open_shard(shard: Path, verify: bool) -> pd.DataFrame:
        if shard.name.lower().endswith(text_files.with_archives(tables.SUFFIXES)):
            raise InputError(
                f"{shard} is a table, not records. Run 01_speech_records on it, and set "
                f"{parameter} to the folder that it writes."
            )
        if records.index_path(shard).is_file():
            own = records.read_index(shard, writer.KIND, parameter, verify=verify)
        else:
            own = _scan(shard, vocabularies, parameter)
        if copies.CHECKSUM not in own:
            own[copies.CHECKSUM] = 0
        if "raw_text" in own:
            return own
        return own.assign(raw_text="", language=_language_in_manifest(shard, parameter))

    found = record_sets.read(sources, writer.KIND, split, parameter, open_shard, skip_bad=skip_bad)
    clips = pd.concat(found, ignore_index=True) if found else pd.DataFrame(columns=_COLUMNS)
    # Python's own strings: pandas 3 would keep Arrow's, and convert a million at each use.
    texts = dict.fromkeys(["id", "text", "speaker", "shard", "raw_text", "language"], object)
    return clips[_COLUMNS].astype(texts | {"num_samples": int, copies.CHECKSUM: "int64"})


def index_splits(
    train_data: paths.Sources,
    valid_data: paths.Sources,
    vocabularies: Sequence[str] = (),
    *,
    skip_bad: bool = False,
    weights: Sequence[float] = (),
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return the training and validation clips. Training loses any copy of a validation clip.

    With no `valid_data`, validation is the `valid` split that lies beside `train_data`. If every
    training clip is a copy, they all stay, and `notes` says what is scored.

    Args:
        weights: One for each entry of `train_data`. The training clips then have their entry as
            `record_set`, and its `weight`, which `mixing.Mix` draws them by.
    """
    options: dict[str, Any] = {"vocabularies": vocabularies, "skip_bad": skip_bad}
    train = _weighted(train_data, weights, options) if weights else index(train_data, **options)
    sources = paths.as_list(valid_data) or record_sets.beside(train_data, "valid", "TRAIN_DATA")
    valid = index(sources, "valid", parameter="VALID_DATA", **options)
    if valid.empty:
        raise InputError(
            f"There are no validation clips in or beside {sources or train_data}. Set VALID_DATA, "
            "or run 01_speech_records with a VALID_TABLE or a larger VALID_FRACTION."
        )
    for clips, others in ((train, valid), (valid, train)):
        may_be_copy = clips["num_samples"].isin(others["num_samples"])
        clips[copies.CHECKSUM] = copies.checksums(clips, may_be_copy)
    if (is_copy := _are_copies(train, valid)).any() and not is_copy.all():
        for name in set(train.get("record_set", ())) - set(train[~is_copy].get("record_set", ())):
            raise InputError(
                f"Every clip of {name} is a copy of a validation clip, so none can be trained on. "
                "Give it 0 in TRAIN_WEIGHTS, or set VALID_DATA to other recordings."
            )
        print(
            f"Left out of training, as copies of validation clips: {is_copy.sum():,} clips, "
            f"{audio.duration(train.loc[is_copy, 'num_samples'].sum())}."
        )
        train = train[~is_copy].reset_index(drop=True)
        train.attrs["copies"] = int(is_copy.sum())
    for note in notes(train, valid):
        print(note)
    return train, valid


def from_parameters(
    train_data: paths.Sources, settings: Mapping[str, Any]
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return the clips of `index_splits`, `without` those excluded, by a notebook's parameters."""
    sources = train_data, settings["VALID_DATA"], settings["RECORD_VOCABULARY"]
    options = {"skip_bad": settings["SKIP_BAD_SHARDS"], "weights": settings["TRAIN_WEIGHTS"]}
    return without(*index_splits(*sources, **options), settings["EXCLUDE"], settings["MAX_CER"])


def notes(train: pd.DataFrame, valid: pd.DataFrame) -> list[str]:
    """Return what a reader of the scores must know about the clips of `index_splits`."""
    if seen := _are_copies(valid, train).sum():
        return [
            f"The scores are of the training data itself: {seen:,} of the {len(valid):,} "
            "validation clips are trained on. They say nothing about new audio."
        ]
    if shared := (set(train["speaker"]) & set(valid["speaker"])) - {""}:
        return [f"The scores are of known voices: {len(shared):,} speakers are in training too."]
    return []


def without(
    train: pd.DataFrame, valid: pd.DataFrame, exclude: Sequence[str], max_cer: float = 0.5
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return the clips that `exclude` does not list, as `corpus.read` takes such a list."""
    if not exclude:
        return train, valid
    both = pd.concat([train, valid], ignore_index=True)
    is_valid = pd.Series(both.index >= len(train))
    listed = exclusions.find(both, exclude, max_cer, "")
    gone = both.index.isin(
        [*listed.named, *exclusions.without_validation(listed.by_error, is_valid)]
    )
    own, other = gone[: len(train)], gone[len(train) :]
    print(f"EXCLUDE leaves out {own.sum():,} training clips and {other.sum():,} validation clips.")
    if other.all():
        raise InputError("EXCLUDE names every validation clip. Take them out of EXCLUDE.")
    if own.all() and (count := train.attrs.get("copies")):
        raise InputError(
            f"No clip is left to train on: EXCLUDE names {len(own):,}, and the other {count:,} are "
            "copies of validation clips. Set VALID_DATA to other recordings, or check EXCLUDE."
        )
    return train[~own].reset_index(drop=True), valid[~other].reset_index(drop=True)


def waveform(clip: Any) -> np.ndarray:
    """Return the float32 samples of one row of `index`."""
    # By key, since a pandas row has a `size` of its own.
    return audio.decode(records.fetch(*(clip[name] for name in records.PLACE))["audio"])


def fingerprint(clips: pd.DataFrame) -> fingerprints.Fingerprint:
    """Return what identifies these clips, with their texts and in their order."""
    files, rows_read = clips.attrs.get("origin") or origin(clips)
    identity = fingerprints.of_values(f"{len(clips):,} clips", [*clips["crc32"], *clips["text"]])
    return identity._replace(origin=fingerprints.Origin(files, rows_read, len(clips)))


def origin(clips: pd.DataFrame) -> tuple[int, int]:
    """Return a checksum of these clips' records, and their number, before any is screened out."""
    checksum = fingerprints.of_values("", [clips["crc32"].to_numpy(int).tobytes()]).checksum
    return checksum, len(clips) + clips.attrs.get("copies", 0)


def _are_copies(clips: pd.DataFrame, others: pd.DataFrame) -> pd.Series:
    return clips[copies.CHECKSUM].isin(others[copies.CHECKSUM]) & (clips[copies.CHECKSUM] != 0)


def _weighted(
    sources: paths.Sources, weights: Sequence[float], options: Mapping[str, Any]
) -> pd.DataFrame:
    entries = paths.as_list(sources)
    if len(weights) != len(entries) or not any(weights):
        raise InputError(
            f"TRAIN_WEIGHTS is {list(weights)}, and TRAIN_DATA has {len(entries)} entries. Give "
            "TRAIN_WEIGHTS one number for each, not all of them 0."
        )
    parameters.at_least(0, TRAIN_WEIGHTS=min(weights))
    totals: dict[str, float] = {}
    for entry, weight in zip(entries, weights, strict=True):
        totals[entry] = totals.get(entry, 0) + weight
    sets = []
    for entry, weight in totals.items():
        if not weight:
            print(f"{entry} has a weight of 0, so it is not trained on.")
        elif (own := index(entry, **options)).empty:
            raise InputError(f"{entry} has no training clips. Give it 0 in TRAIN_WEIGHTS.")
        else:
            sets.append(own.assign(record_set=entry, weight=weight))
    clips = pd.concat(sets, ignore_index=True)
    # A category outlives its rows, so a set that loses all its clips is missed.
    return clips.astype({"record_set": pd.CategoricalDtype(clips["record_set"].unique())})


def _language_in_manifest(shard: Path, parameter: str) -> str:
    path = shard.absolute().parent.parent / records.MANIFEST
    stated = json_files.read_object(path, parameter).get("language") if path.is_file() else None
    return languages.code_of(str(stated or ""))


def _scan(shard: Path, vocabularies: Sequence[str], parameter: str) -> pd.DataFrame:
    rows = []
    tokens: Mapping[int, str] | None = None
    for number, (features, place) in enumerate(records.scan(shard, parameter)):
        if {"audio", "text", "format_version"} <= features.keys():
            json_files.check_version(features["format_version"], records.FORMAT_VERSION, shard)
            names = features.keys() & {"id", "text", "speaker", "raw_text", "language"}
            summary = {name: features[name].decode() for name in names}
            length = features["num_samples"]
        elif {"audio", "label"} <= features.keys():
            tokens = tokens or _tokens_for(shard, vocabularies)
            where = f"{shard}, record {number + 1},"
            summary = {
                "id": f"{shard.stem}-{number:05d}",
                "text": _old_text(features["label"], tokens, where),
                "speaker": "",
            }
            length = _old_length(features["audio"], where, parameter)
        else:
            raise InputError(
                f"{shard} does not hold speech records: its features are "
                f"{', '.join(sorted(features))}. Check {parameter}."
            )
        sound = {"num_samples": length, copies.CHECKSUM: copies.checksum(features["audio"])}
        rows.append({**summary, **sound, **place})
    return pd.DataFrame(rows)


def _tokens_for(shard: Path, vocabularies: Sequence[str]) -> dict[int, str]:
    parameter = "RECORD_VOCABULARY"
    general, specific = [], []
    for entry in vocabularies:
        data, equals, source = entry.partition("=")
        if not equals or Path(entry).exists():
            general.append(entry)
        elif any(
            shard.resolve().is_relative_to(m.resolve()) for m in paths.matches(data, parameter)
        ):
            specific.append(source)
    if len(named := specific or general) != 1:
        raise InputError(
            f"{shard} holds label ids, which mean nothing without the vocabulary that made them, "
            f"and {parameter} names {len(named)} for it. Set {parameter} to that vocab.json or "
            "its model. For several sets, list one DATA=VOCABULARY for each."
        )
    path = paths.local(named[0], parameter)
    if not path.is_file():
        path = hub.locate(named[0], with_weights=False, parameter=parameter) / "vocab.json"
    return read_tokens(path, parameter)


def _old_text(label: Any, tokens: Mapping[int, str], where: str) -> str:
    try:
        ids = [int(word) for word in label.split()]
    except (AttributeError, ValueError):
        raise InputError(f"{where} has a label that is not ids separated by spaces.") from None
    # A tokenizer numbers its start and end tokens after the last entry of vocab.json.
    if len(ids) >= 2 and {ids[0], ids[-1]} == {len(tokens), len(tokens) + 1}:
        ids = ids[1:-1]
    if unknown := [number for number in ids if number not in tokens]:
        raise InputError(
            f"{where} holds id {unknown[0]}, but its vocabulary has {len(tokens)} tokens. "
            "Set RECORD_VOCABULARY to the one that made these records."
        )
    return " ".join("".join(as_text(tokens[number]) for number in ids).split())


def _old_length(wav: bytes, where: str, parameter: str) -> int:
    try:
        info = soundfile.info(io.BytesIO(wav))
    except soundfile.SoundFileError:
        raise InputError(
            f"{where} holds audio that is not a WAV file. Check {parameter}."
        ) from None
    if (info.samplerate, info.channels) != (audio.SAMPLE_RATE, 1):
        raise InputError(
            f"{where} holds {info.channels} channels at {info.samplerate} Hz, not 16 kHz mono. "
            f"Make new records with 01_speech_records, and set {parameter} to them."
        )
    return info.frames
