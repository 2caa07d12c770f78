"""Stream the rows of JSON and Parquet files, whose columns may be nested."""

import contextlib
import io
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from common.errors import InputError
from common.files import json_files
from common.files.text_files import TextFile

Keys = tuple[str, ...]  # The way to a nested column.
Objects = Iterator[tuple[int, dict[str, Any]]]  # Each with its line, or its place in a list.

JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
CHUNK_ROWS = 1024
_DEEPEST = 4
_CHUNK_BYTES, _ALLOWED_BYTES = 2**26, 2**28
MAX_EXPANSION = 100  # Real text packs to a tenth, or so.


def keys_in(objects: Iterable[Mapping[str, Any]], depth: int = _DEEPEST) -> list[Keys]:
    """Return the way to every value, and to those within it.

    Example:
        >>> keys_in([{"id": 1, "translation": {"en": "tea"}}])
        [('id',), ('translation',), ('translation', 'en')]
    """
    found: dict[Keys, None] = {}
    for key, value in (item for each in objects for item in each.items()):
        inner = keys_in([value], depth - 1) if isinstance(value, dict) and depth > 1 else []
        found |= dict.fromkeys((key, *rest) for rest in [(), *inner])
    return list(found)


def value_at(row: Any, keys: Keys) -> Any:
    """Return a nested value, or None if the row lacks it."""
    for key in keys:
        row = row.get(key) if isinstance(row, dict) else None
    return row


def json_objects(file: TextFile) -> Objects:
    """Yield the rows of JSON Lines, of a JSON list, or of SQuAD's nested layout."""
    # One line may be a whole document, which has a higher limit than a row.
    start = file.lines(json_files.MAX_BYTES, "Save rows as JSON Lines")
    first_two = itertools.islice(filter(None, map(str.strip, start)), 2)
    if not (ends := [line[0] + line[-1] for line in first_two]):
        return
    # The ending of the file's name is no guide: `datasets` writes lines into `.json`.
    if is_lines := len(ends) == 2 and ends[0].endswith("}") and ends[1].startswith("{"):
        numbered = enumerate(file.lines(), 1)
        found: Any = ((n, _parse(file, line, n)) for n, line in numbered if line.strip())
    else:
        found = enumerate(_document(file), 1)
    for number, item in found:
        try:
            if "paragraphs" in item.keys():  # noqa: SIM118  (only an object has keys)
                for paragraph in item["paragraphs"]:
                    context = {"context": paragraph["context"]}
                    yield from ((number, question | context) for question in paragraph["qas"])
            else:
                yield number, item
        except (AttributeError, KeyError, TypeError):
            raise InputError(
                f"{file.path}, {'line' if is_lines else 'item'} {number}, is neither an object of "
                f"columns nor a SQuAD article. Repair it, or check {file.parameter}."
            ) from None


def parquet_keys(file: TextFile) -> list[Keys]:
    """Return the way to every column of a Parquet file."""
    import pyarrow

    def outline(fields: Any) -> dict[str, Any]:
        return {f.name: outline(f.type) if pyarrow.types.is_struct(f.type) else 0 for f in fields}

    with _parquet(file) as content:
        return keys_in([outline(content.schema_arrow)])


def parquet_objects(file: TextFile, wanted: Sequence[Keys]) -> Objects:
    """Yield the rows of a Parquet file, reading the `wanted` columns alone."""
    names = sorted({".".join(keys) for keys in wanted})
    with _parquet(file) as content:
        chunks = content.iter_batches(
            _safe_chunk_rows(file, content.metadata, names), columns=names, use_threads=False
        )
        yield from enumerate((row for chunk in chunks for row in chunk.to_pylist()), 1)


def _safe_chunk_rows(file: TextFile, metadata: Any, names: Sequence[str]) -> int:
    """Return how many rows to unpack at a time, or refuse a file that would fill the memory.

    Any cell may be a copy of an entry in its column's dictionary, and so as large as that is.
    """
    within, largest_row = tuple(f"{name}." for name in names), 1.0
    for group in map(metadata.row_group, range(metadata.num_row_groups)):
        for column in map(group.column, range(group.num_columns)):
            is_wanted = f"{column.path_in_schema}.".startswith(within)
            if not (is_wanted and column.physical_type == "BYTE_ARRAY" and column.num_values):
                continue
            packed, unpacked = column.total_compressed_size, column.total_uncompressed_size
            dictionary = column.data_page_offset - (
                column.dictionary_page_offset or column.data_page_offset
            )
            cell = max(dictionary * unpacked / packed, unpacked / column.num_values)
            row = cell * column.num_values / group.num_rows
            if max(row, unpacked) > max(_ALLOWED_BYTES, MAX_EXPANSION * packed):
                raise InputError(
                    f"{file.path} has huge cells in its column {column.path_in_schema!r}, which "
                    f"would unpack to over {_ALLOWED_BYTES // 2**20} MiB and {MAX_EXPANSION} times "
                    f"their size. Check {file.parameter}."
                )
            largest_row = max(largest_row, row)
    return int(min(max(_CHUNK_BYTES / largest_row, 1), CHUNK_ROWS))


@contextlib.contextmanager
def _parquet(file: TextFile) -> Iterator[Any]:
    import pyarrow
    import pyarrow.parquet

    try:
        with file.opened() as content:
            # Unbuffered, Arrow loads whole row groups, which often hold a million rows.
            yield pyarrow.parquet.ParquetFile(content, buffer_size=2**20, pre_buffer=False)
    except (pyarrow.ArrowException, OSError) as error:
        raise InputError(
            f"{file.path} cannot be read as Parquet ({error}). Download it again, or check "
            f"{file.parameter}."
        ) from None


def _document(file: TextFile) -> list[Any]:
    with file.opened() as content:
        json_files.check_size(
            file.path, file.parameter, len(content.read(json_files.MAX_BYTES + 1))
        )
    text = io.StringIO()
    text.writelines(file.lines(json_files.MAX_BYTES))
    whole = _parse(file, text.getvalue(), 1)
    if isinstance(whole, dict) and isinstance(whole.get("data"), list):
        return whole["data"]
    return whole if isinstance(whole, list) else [whole]


def _parse(file: TextFile, text: str, line: int) -> Any:
    try:
        return json_files.parse(text)
    except ValueError as error:
        line += getattr(error, "lineno", 1) - 1 if "\n" in text.rstrip() else 0
        raise InputError(
            f"{file.path}, line {line}, is not valid JSON ({getattr(error, 'msg', error)}). "
            f"Repair or download it again, or check {file.parameter}."
        ) from None
