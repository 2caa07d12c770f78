"""Stream rows from tables, JSON, Parquet or a Hugging Face dataset, a few at a time."""

import itertools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from common import paths
from common.errors import InputError
from common.files import delimited, json_files, tables

_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
SUFFIXES = (*tables.SUFFIXES, *_JSON_SUFFIXES, ".parquet")
_CHUNK_ROWS = 1024
_HEADER_ROWS = 100  # JSON has no header, so the keys of this many rows stand for one.
_HUB_NAME = re.compile(r"(\w[\w.-]*/)?[\w-][\w.-]*(:[\w.-]*){0,2}")
_SPLITS = {"TRAIN_DATA": ["train"], "VALID_DATA": ["validation", "valid", "dev", "test"]}

Cells = dict[str, Any]


@dataclass(frozen=True)
class Source:
    """A file or a `datasets` object, and the parameter that named it."""

    name: str
    content: Any
    parameter: str


def find(given: Any, parameter: str) -> list[Source]:
    """Return the sources in a data parameter.

    Args:
        given: One or a list of: a file, folder or glob; a `datasets` object or saved
            folder; a hub dataset as `name`, `name:split` or `name:config:split`.
    """
    found: dict[object, Source] = {}
    for item in given if isinstance(given, list | tuple) else [given]:
        if not isinstance(item, str | Path):
            found[id(item)] = _from_dataset(item, "The dataset", parameter)
        elif (dataset := _open_dataset(str(item), parameter)) is not None:
            found[item] = _from_dataset(dataset, str(item), parameter)
        else:
            for path in paths.find(item, SUFFIXES, parameter):
                found[path.resolve()] = Source(str(path), path, parameter)
    return list(found.values())


def rows(source: Source, required: tables.Columns, optional: tables.Columns) -> Iterator[Cells]:
    """Yield each row's cell for every field that it has. A JSON row may lack any of them."""
    path = source.content
    if not isinstance(path, Path):
        yield from _dataset_rows(source, required, optional)
    elif path.suffix.lower() in _JSON_SUFFIXES:
        yield from _json_rows(source, required, optional)
    elif path.suffix.lower() == ".parquet":
        yield from _parquet_rows(source, required, optional)
    else:
        for row in tables.rows(path, required, optional, parameter=source.parameter):
            yield row.cells


def _columns(
    source: Source, header: Sequence[str], required: tables.Columns, optional: tables.Columns
) -> dict[str, str]:
    places = tables.find_columns(source.name, list(header), required, optional, source.parameter)
    return {field: header[place] for field, place in places.items()}


def _transpose(chunk: dict[str, list[Any]], columns: dict[str, str]) -> Iterator[Cells]:
    for cells in zip(*(chunk[name] for name in columns.values()), strict=True):
        yield dict(zip(columns, cells, strict=True))


def _json_rows(
    source: Source, required: tables.Columns, optional: tables.Columns
) -> Iterator[Cells]:
    objects = _json_objects(source)
    first = list(itertools.islice(objects, _HEADER_ROWS))
    if not first:
        raise InputError(f"{source.name} is empty. Check {source.parameter}.")
    header = list({key: None for row in first for key in row})
    columns = {field: names[0] for field, names in optional.items()}
    columns |= _columns(source, header, required, optional)
    for row in itertools.chain(first, objects):
        yield {field: row[name] for field, name in columns.items() if name in row}


def _json_objects(source: Source) -> Iterator[dict[str, Any]]:
    """Yield the rows of JSON Lines, of a JSON list, or of SQuAD's nested layout."""

    def lines() -> Iterator[tuple[int, str]]:
        numbered = enumerate(delimited.lines(source.content, source.parameter), 1)
        return ((number, line) for number, line in numbered if line.strip())

    def parse(text: str, line: int) -> Any:
        try:
            return json_files.parse(text)
        except ValueError as error:
            line += getattr(error, "lineno", 1) - 1 if "\n" in text.rstrip() else 0
            raise InputError(
                f"{source.name}, line {line}, is not valid JSON ({getattr(error, 'msg', error)}). "
                f"Repair or download it again, or check {source.parameter}."
            ) from None

    def start() -> Iterator[str]:
        # One line may be a whole document, which has a higher limit than a row.
        whole = source.content.stat().st_size <= json_files.MAX_BYTES
        limit = json_files.MAX_BYTES if whole else delimited.MAX_LINE_CHARACTERS
        return filter(str.strip, delimited.lines(source.content, source.parameter, limit))

    ends = [line.strip()[:1] + line.strip()[-1:] for line in itertools.islice(start(), 2)]
    if not ends:
        return
    # The ending of the file's name is no guide: `datasets` writes lines into `.json`.
    if len(ends) == 2 and ends[0].endswith("}") and ends[1].startswith("{"):
        found = ((f"line {number}", parse(line, number)) for number, line in lines())
    else:
        json_files.check_size(source.content, source.parameter)
        text = delimited.lines(source.content, source.parameter, json_files.MAX_BYTES)
        whole = parse("".join(text), 1)
        if isinstance(whole, dict) and isinstance(whole.get("data"), list):
            whole = whole["data"]
        items = whole if isinstance(whole, list) else [whole]
        found = ((f"item {number}", item) for number, item in enumerate(items, 1))
    for place, item in found:
        try:
            if "paragraphs" in item.keys():  # noqa: SIM118  (only an object has keys)
                for paragraph in item["paragraphs"]:
                    context = paragraph["context"]
                    yield from ({**question, "context": context} for question in paragraph["qas"])
            else:
                yield item
        except (AttributeError, KeyError, TypeError):
            raise InputError(
                f"{source.name}, {place}, is neither an object of columns nor a SQuAD article. "
                f"Repair it, or check {source.parameter}."
            ) from None


def _parquet_rows(
    source: Source, required: tables.Columns, optional: tables.Columns
) -> Iterator[Cells]:
    import pyarrow
    import pyarrow.parquet

    try:
        # Unbuffered, Arrow loads whole row groups, which often hold a million rows.
        with pyarrow.parquet.ParquetFile(
            source.content, buffer_size=2**20, pre_buffer=False
        ) as file:
            columns = _columns(source, file.schema_arrow.names, required, optional)
            names = sorted(set(columns.values()))
            for chunk in file.iter_batches(_CHUNK_ROWS, columns=names, use_threads=False):
                yield from _transpose(chunk.to_pydict(), columns)
    except (pyarrow.ArrowException, OSError) as error:
        raise InputError(
            f"{source.name} cannot be read as Parquet ({error}). Download it again, or check "
            f"{source.parameter}."
        ) from None


def _dataset_rows(
    source: Source, required: tables.Columns, optional: tables.Columns
) -> Iterator[Cells]:
    dataset = source.content.with_format(None)
    header = dataset.column_names or list(next(iter(dataset), {}))
    columns = _columns(source, header, required, optional)
    features = {name: (dataset.features or {}).get(name) for name in columns.values()}
    for chunk in dataset.select_columns(list(features)).iter(_CHUNK_ROWS):
        for name, feature in features.items():
            # A ClassLabel has names, and in it -1 means unlabelled.
            if known := dict(enumerate(getattr(feature, "names", ()))):
                chunk[name] = [known.get(value) for value in chunk[name]]
        yield from _transpose(chunk, columns)


def _from_dataset(dataset: Any, name: str, parameter: str) -> Source:
    if isinstance(dataset, dict):
        wanted = _SPLITS.get(parameter, ["test"])
        if (split := next((split for split in wanted if split in dataset), None)) is None:
            raise InputError(
                f"{name} has the splits {', '.join(map(str, dataset))}, and no {wanted[0]}. Set "
                f"{parameter} to one of them, as name:split or as its own object."
            )
        dataset = dataset[split]
    if not hasattr(dataset, "select_columns"):
        raise InputError(
            f"{parameter} holds a {type(dataset).__name__}. Set it to a path, or to a Hugging "
            "Face dataset's name or object."
        )
    return Source(f"{name} in {parameter}", dataset, parameter)


def _open_dataset(text: str, parameter: str) -> Any:
    """Return the saved or hub dataset that `text` names, or None if it names files."""
    path = paths.local(text, parameter)
    saved = bool(text) and any((path / n).is_file() for n in ("state.json", "dataset_dict.json"))
    if not saved and (
        not _HUB_NAME.fullmatch(text)
        or text.lower().endswith((*SUFFIXES, ".txt"))
        or Path(path.parts[0]).exists()
    ):
        return None
    problem = f"{parameter}={text!r} is " + ("a saved dataset" if saved else "not a path here")
    try:
        import datasets
    except ImportError:
        raise InputError(
            f"{problem}. Set {parameter} to a file, or install the `datasets` extra to read "
            "Hugging Face datasets."
        ) from None
    datasets.disable_progress_bars()
    name, *rest = text.split(":")
    config, split = ["", "", *rest][-2:]
    try:
        if saved:
            return datasets.load_from_disk(str(path))
        return datasets.load_dataset(name, config or None, split=split or None)
    except Exception as error:  # The library, the hub's client and the disk all raise.
        raise InputError(
            f"{problem}, and `datasets` could not load it ({str(error)[:300]}). Check {parameter} "
            "and that the internet is on."
        ) from error
