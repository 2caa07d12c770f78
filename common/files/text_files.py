"""Read a user's file as bytes or as lines, whether it is plain, gzipped or zipped."""

import contextlib
import functools
import gzip
import io
import itertools
import string
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePath
from typing import IO, Any

import chardet

from common.errors import InputError

MAX_LINE_CHARACTERS = 64 * 2**20
ARCHIVES = (".gz", ".zip")
_UNICODE = ("ascii", "utf-8", "utf-8-sig")
_WIDE = tuple(f"utf-{bits}{order}" for bits in (16, 32) for order in ("", "-le", "-be"))
# What Excel writes as plain CSV, by the language of its Windows, and on an older Mac.
_CODE_PAGES = (
    *(f"cp{number}" for number in (874, 932, 949, *range(1250, 1259))),
    *("gb18030", "big5hkscs", "mac-roman"),
)
_BLOCK_BYTES, _SAMPLED_BLOCKS = 2**16, 16
_PLAIN = string.printable.encode()
# zipfile raises RuntimeError for a password, and for a compression that it lacks.
_ARCHIVE_ERRORS = (zipfile.BadZipFile, gzip.BadGzipFile, zlib.error, EOFError, RuntimeError)


def with_archives(suffixes: Sequence[str]) -> tuple[str, ...]:
    """Return the endings, and each as it is once compressed, such as `.csv.gz`."""
    return tuple(suffix + archive for archive in ("", *ARCHIVES) for suffix in suffixes)


class TextFile:
    """A file that may be read many times, and makes each remark about itself once.

    Args:
        parameter: What the user should change if the file will not do.
        code_page: The encoding to take if the file is not Unicode. By default, it is detected.
    """

    def __init__(self, path: Path, parameter: str, code_page: str = "") -> None:
        if not path.is_file():
            raise InputError(f"{path} is not a file. Set {parameter} to a table.")
        self.path, self.parameter, self._code_page = path, parameter, code_page.strip()
        self._said: set[str] = set()

    @functools.cached_property
    def suffix(self) -> str:
        """The ending of its name, or of the name of what is packed in it."""
        if (own := self.path.suffix.lower()) not in ARCHIVES:
            return own
        return PurePath(self._member if own == ".zip" else self.path.stem).suffix.lower()

    @functools.cached_property
    def encoding(self) -> str:
        """Its codec."""
        # Lines of plain ASCII say nothing of the encoding, and would drown out those that do.
        with self.opened() as file:
            blocks = iter(lambda: file.read(_BLOCK_BYTES) + file.readline(_BLOCK_BYTES), b"")
            some = (
                next(blocks, b""),
                *itertools.islice(filter(_is_telling, blocks), _SAMPLED_BLOCKS),
            )
        lines = b"".join(some).splitlines(keepends=True)
        sample = b"".join([*lines[:3], *filter(_is_telling, lines[3:])])
        pages = [self._code_page] if self._code_page else _CODE_PAGES
        try:
            found = chardet.detect(
                sample,
                max_bytes=len(sample) + 1,
                include_encodings=[*_UNICODE, *_WIDE, *pages],
                no_match_encoding=None,
                compat_names=False,
            )
        except ValueError:
            raise InputError(
                f"ENCODING={self._code_page!r} is not a known encoding. Set it to one such as "
                "cp1252, or clear it."
            ) from None
        return found["encoding"] or "utf-8"

    def remark(self, message: str) -> None:
        """Print `message`, unless an earlier pass over the file has."""
        if message not in self._said:
            self._said.add(message)
            print(message)

    @contextlib.contextmanager
    def opened(self) -> Iterator[IO[bytes]]:
        """Give the file's bytes, unpacked."""
        kind = self.path.suffix.lower()
        with self._unpacking(), contextlib.ExitStack() as stack:
            file: Any = stack.enter_context(self.path.open("rb"))
            if kind == ".zip":
                file = stack.enter_context(zipfile.ZipFile(file)).open(self._member)
            elif kind == ".gz":
                file = gzip.open(file)  # noqa: SIM115
            yield stack.enter_context(file)

    def lines(self, limit: int = MAX_LINE_CHARACTERS) -> Iterator[str]:
        """Yield the lines, with their line ends. None may exceed `limit` characters."""
        encoding, number = self.encoding, 0
        is_told = encoding in _UNICODE
        if encoding in _WIDE:
            is_told = True
            self.remark(f"{self.path} is read as {encoding}.")
        # Escaped bytes let the error name its line; the decoder itself reads far ahead.
        errors = "strict" if encoding in _WIDE else "surrogateescape"
        try:
            with self.opened() as file, io.TextIOWrapper(file, encoding, errors, "") as text:
                for number, line in enumerate(iter(lambda: text.readline(limit + 1), ""), 1):
                    if len(line) > limit:
                        raise InputError(
                            f"{self.path}, line {number}, has over {limit:,} characters, the most "
                            f"for one row. Check that it is a text file, and {self.parameter}."
                        )
                    line.encode()
                    if not is_told and (is_told := not line.isascii()):
                        self._show_code_page(number, line)
                    yield line.removeprefix("\ufeff") if number == 1 else line
        except UnicodeError:
            raise InputError(
                f"{self.path}, line {number}, is not {encoding} text, as the rest seems to be. "
                f'Save it as UTF-8 (in Excel, "CSV UTF-8"), or check ENCODING and {self.parameter}.'
            ) from None

    def _show_code_page(self, number: int, line: str) -> None:
        if not self._code_page and "\ufffd" not in line.encode(self.encoding).decode(
            errors="replace"
        ):
            raise InputError(
                f"{self.path} mixes encodings: line {number} is UTF-8, and a later one is not. Set "
                f"ENCODING to utf-8 to find that line, or to the file's code page, or check "
                f"{self.parameter}."
            )
        start = max(next(n for n, character in enumerate(line) if not character.isascii()) - 30, 0)
        self.remark(
            f"{self.path} is not UTF-8, and is read as {self.encoding}. Line {number} then has "
            f"{line[start : start + 80].strip()!r}. If that is garbled, set ENCODING to the "
            "right code page, such as cp1252."
        )

    @functools.cached_property
    def _member(self) -> str:
        with self._unpacking(), zipfile.ZipFile(self.path) as archive:
            # macOS adds a hidden twin of each file.
            names = [n for n in archive.namelist() if n[-1] != "/" and PurePath(n).name[0] != "."]
        if len(names) > 1:
            names = [name for name in names if not _is_notice(name)]
        if len(names) != 1:
            raise InputError(
                f"{self.path} holds {len(names)} files, and not one table: {names[:5]}. Unpack it "
                f"(Kaggle does when it is uploaded), and set {self.parameter} to the one you want."
            )
        return names[0]

    @contextlib.contextmanager
    def _unpacking(self) -> Iterator[None]:
        try:
            yield
        except _ARCHIVE_ERRORS as error:
            if self.path.suffix.lower() not in ARCHIVES:
                raise
            raise InputError(
                f"{self.path} cannot be unpacked ({error}). Download it again, or check "
                f"{self.parameter}."
            ) from None


def _is_telling(content: bytes) -> bool:
    return bool(content.translate(None, _PLAIN))


def _is_notice(name: str) -> bool:
    return PurePath(name).stem.lower() in ("readme", "license", "licence")
