"""Small files that unpack to gigabytes are refused within a cap on memory."""

import gzip
import re

import pyarrow
import pyarrow.parquet
import pytest

from tests import support

MIB = 2**20
READ = """
import pathlib, resource
from common.errors import InputError
from common.files import tables

resource.setrlimit(resource.RLIMIT_DATA, (2**30, 2**30))
try:
    rows = tables.rows(pathlib.Path({!r}), dict(text=["text"]), parameter="DATA")
    print(sum(1 for _ in rows), "rows")
except InputError as error:
    print(error)
"""


def outcome(path):
    done = support.python(READ.format(str(path)), ARROW_DEFAULT_MEMORY_POOL="system")
    assert not done.returncode, done.stderr[-2000:]
    return done.stdout


@pytest.mark.parametrize(
    ("name", "start", "unit", "message"),
    [
        ("cells.csv.gz", b"id,text\n1,a\n", b'"' + b"a" * 60 + b'\n",', "line 3, starts a row of"),
        ("empty.csv.gz", b"id,text\n1,a\n", b'"\n",', "line 3, starts a row of"),
        ("line.csv.gz", b"id,text\n1,", b"a", "line 2, has over"),
        ("commas.csv.gz", b"", b"a,", "line 1, has over"),
        ("line.jsonl.gz", b'{"text": "', b"a", "line 1, has over"),
        ("list.json.gz", b"[\n", b'{"text":"a"},\n', "over 128 MiB"),
    ],
    ids=lambda value: value if str(value).endswith(".gz") else "",
)
def test_a_gzipped_file_of_4_gib_is_refused(tmp_path, name, start, unit, message):
    # Gzip files may be joined, so one block is packed only once.
    block = gzip.compress(unit * (4 * MIB // len(unit)))
    (tmp_path / name).write_bytes(gzip.compress(start) + block * 1024)
    assert re.search(f"{name}.*{message}.*DATA", outcome(tmp_path / name))


@pytest.mark.parametrize(
    ("size", "message"), [(17 * MIB, "has a cell of over"), (MIB, "1500 rows")]
)
def test_a_parquet_dictionary_is_unpacked_a_few_rows_at_a_time(tmp_path, size, message):
    cells = pyarrow.DictionaryArray.from_arrays([0] * 1500, ["a" * size])
    options = {"compression": "zstd", "store_schema": False, "dictionary_pagesize_limit": 2**30}
    pyarrow.parquet.write_table(pyarrow.table({"text": cells}), tmp_path / "a.parquet", **options)
    assert (tmp_path / "a.parquet").stat().st_size < MIB
    assert message in outcome(tmp_path / "a.parquet")
