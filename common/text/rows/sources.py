"""Stream rows from tables, JSON, Parquet or a Hugging Face dataset, a few at a time."""

import functools
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from common import paths
from common.errors import InputError
from common.files import columns, structured, tables, text_files

SUFFIXES = (*tables.SUFFIXES, ".json")
_HUB_NAME = re.compile(r"(\w[\w.-]*/)?[\w-][\w.-]*(:[\w.-]*){0,2}")
_ID_NAME = re.compile(r"[\W_](id|ID)$|[a-z](Id|ID)$")
_SPLITS = {"TRAIN_DATA": ["train"], "VALID_DATA": ["validation", "valid", "dev", "test"]}


@dataclass(frozen=True, eq=False)
class Source:
    """A file or a `datasets` object, and the parameter that named it."""

    name: str
    content: Any
    parameter: str
    code_page: str = ""

    @property
    def is_predicted(self) -> bool:
        """Whether each of its rows must get a prediction."""
        return self.parameter == "TEST_DATA"


def find(given: Any, parameter: str, code_page: str = "") -> list[Source]:
    """Return the sources in a data parameter.

    Args:
        given: One or a list of: a file, folder or glob; a `datasets` object or saved
            folder; a hub dataset as `name`, `name:split` or `name:config:split`.
    """
    sources: dict[object, Source] = {}
    for item in given if isinstance(given, list | tuple) else [given]:
        if not isinstance(item, str | Path):
            sources[id(item)] = _from_dataset(item, "The dataset", parameter)
        elif (dataset := _open_dataset(str(item), parameter)) is not None:
            sources[item] = _from_dataset(dataset, str(item), parameter)
        else:
            for path in paths.find_tables(item, SUFFIXES, parameter):
                sources[path.resolve()] = Source(str(path), path, parameter, code_page)
    return list(sources.values())


def reader(
    source: Source,
    required: columns.Columns,
    optional: columns.Columns,
    has_header: bool | None = None,
) -> Callable[[], Iterator[tables.Row]]:
    """Check a source's columns, and return a function that reads it from its start."""
    if not isinstance(source.content, Path):
        return _dataset_reader(source, required, optional)
    file = text_files.TextFile(source.content, source.parameter, source.code_page)
    table = tables.UserTable(file, list(required.values()), has_header=has_header)
    places = table.find(required, optional)
    _remark_on_ids(source, table.header, places, optional)
    return functools.partial(table.values, places, optional, by_position=source.is_predicted)


def _remark_on_ids(
    source: Source, header: list[str], places: dict[str, int], optional: columns.Columns
) -> None:
    """Say that rows go by number, if a column of ids was named or seems to be there."""
    if {"ID_COLUMN", "id"}.isdisjoint(places):
        name = source.content.name if isinstance(source.content, Path) else source.name
        if named := optional.get("ID_COLUMN"):
            print(f"{name} has no column {named[0]!r}, so its rows are numbered from 0.")
        elif likely := next(filter(_ID_NAME.search, header), ""):
            print(f"The rows of {name} are numbered from 0. For ids, set ID_COLUMN={likely!r}.")


def _dataset_reader(
    source: Source, required: columns.Columns, optional: columns.Columns
) -> Callable[[], Iterator[tables.Row]]:
    dataset = source.content.with_format(None)
    outline: Any = _outline(dataset.features) if dataset.features else next(iter(dataset), {})
    known = structured.keys_in([outline])
    header = [".".join(keys) for keys in known]
    places = columns.find(source.name, header, required, optional, source.parameter)
    _remark_on_ids(source, header, places, optional)
    keys = {field: known[place] for field, place in places.items()}
    # A ClassLabel has names, and in it -1 means unlabelled.
    features = {field: structured.value_at(outline, entry) for field, entry in keys.items()}
    names = {
        f: dict(enumerate(feature.names))
        for f, feature in features.items()
        if hasattr(feature, "names")
    }

    def read() -> Iterator[tables.Row]:
        chosen = dataset.select_columns(sorted({entry[0] for entry in keys.values()}))
        for line, whole in enumerate(chosen, 1):
            row = tables.picked(whole, keys, line, source.name, source.parameter)
            row.cells.update({field: entry.get(row.cells[field]) for field, entry in names.items()})
            yield row

    return read


def _outline(feature: Any) -> Any:
    """Return a dataset's features as nested dicts, which its `Translation` is not."""
    if isinstance(feature, dict):
        return {name: _outline(inner) for name, inner in feature.items()}
    return dict.fromkeys(getattr(feature, "languages", None) or ()) or feature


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
        or text.lower().endswith((*SUFFIXES, *text_files.ARCHIVES, ".txt"))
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
