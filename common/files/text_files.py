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
_BLOCK_BYTES, _SAMPLED_BLOCKS, _SEARCHED_BLOCKS = 2**16, 16, 2**11
_LEAD, _PAGES_SHOWN = 1.5, 4
_PLAIN = string.printable.encode()
# zipfile raises RuntimeError for a password, and for a compression that it lacks.
_ARCHIVE_ERRORS = (zipfile.BadZipFile, gzip.BadGzipFile, zlib.error, EOFError, RuntimeError)


def with_archives(suffixes: Sequence[str]) -> tuple[str, ...]:
    """Return the endings, and each as it is once compressed, such as `.csv.gz`."""
    return tuple(suffix + archive for archive in ("", *ARCHIVES) for suffix in suffixes)


class TextFile:
    """A file that may be read many times.

    Args:
        parameter: What the user should change if the file will not do.
        code_page: The encoding to take if the file is not Unicode. By default, it is detected.
    """

    def __init__(self, path: Path, parameter: str, code_page: str = "") -> None:
        if not path.is_file():
            raise InputError(f"{path} is not a file. Set {parameter} to a table.")
        self.path, self.parameter, self._code_page = path, parameter, code_page.strip()

    @functools.cached_property
    def suffix(self) -> str:
        """The ending of its name, or of the name of what is packed in it."""
        if (own := self.path.suffix.lower()) not in ARCHIVES:
            return own
        return PurePath(self._member if own == ".zip" else self.path.stem).suffix.lower()

    @functools.cached_property
    def encoding(self) -> str:
        """Its codec."""
        sample = self._sample()
        pages = [self._code_page] if self._code_page else _CODE_PAGES
        try:
            ranked = chardet.detect_all(
                sample,
                ignore_threshold=True,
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
        best = ranked[0]["encoding"] or "utf-8"
        if best not in _UNICODE + _WIDE and not self._code_page:
            self._check_code_page(sample, {r["encoding"] or "": r["confidence"] for r in ranked})
        if best not in _UNICODE:
            print(f"{self.path} is read as {best}.")
        return best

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

    def lines(
        self, limit: int = MAX_LINE_CHARACTERS, advice: str = "Check that it is a text file"
    ) -> Iterator[str]:
        """Yield the lines, with their line ends. None may exceed `limit` characters."""
        encoding, number = self.encoding, 0
        # Escaped bytes let the error name its line; the decoder itself reads far ahead.
        errors = "strict" if encoding in _WIDE else "surrogateescape"
        try:
            with self.opened() as file, io.TextIOWrapper(file, encoding, errors, "") as text:
                for number, line in enumerate(iter(lambda: text.readline(limit + 1), ""), 1):
                    if len(line) > limit:
                        raise InputError(
                            f"{self.path}, line {number}, has over {limit:,} characters, the most "
                            f"for one line. {advice}, or check {self.parameter}."
                        )
                    line.encode()
                    yield line.removeprefix("\ufeff") if number == 1 else line
        except UnicodeError:
            raise InputError(
                f"{self.path}, line {number}, is not {encoding} text, as the rest seems to be. "
                f'Save it as UTF-8 (in Excel, "CSV UTF-8"), or check ENCODING and {self.parameter}.'
            ) from None

    def _sample(self) -> bytes:
        """Return the first lines and some that are not plain ASCII, which would drown them out."""
        with self.opened() as file:
            blocks = iter(lambda: file.read(_BLOCK_BYTES) + file.readline(_BLOCK_BYTES), b"")
            first = next(blocks, b"")
            searched = itertools.islice(blocks, None if self._code_page else _SEARCHED_BLOCKS)
            telling = itertools.islice(filter(_is_telling, searched), _SAMPLED_BLOCKS)
            lines = b"".join([first, *telling]).splitlines(keepends=True)
        return b"".join([*lines[:3], *filter(_is_telling, lines[3:])])

    def _check_code_page(self, sample: bytes, confidences: dict[str, float]) -> None:
        """Ask for the code page, unless chardet puts one reading well ahead of any other."""
        lines = [line for line in sample.splitlines() if not line.isascii()] or [sample]
        if "\ufffd" not in lines[0].decode(errors="replace"):
            raise InputError(
                f"{self.path} mixes encodings: it starts as UTF-8, and a later line is not. Set "
                f"ENCODING to utf-8 to find that line, or to the file's code page, or check "
                f"{self.parameter}."
            )
        readings: dict[str, str] = {}
        for page in filter(None, confidences):
            readings.setdefault(sample.decode(page, "replace"), page)
        best, *rivals = readings.values()
        # Every byte is valid in Mac Roman, which is rare, so it scores well on any text.
        runner_up = max((confidences[page] for page in rivals if page != "mac-roman"), default=0)
        if best != "mac-roman" and confidences[best] > _LEAD * runner_up:
            return
        pages = [best, *rivals[: _PAGES_SHOWN - 1]]
        line = max(lines[:1000], key=lambda line: len({line.decode(p, "replace") for p in pages}))
        at = next((at for at, byte in enumerate(line) if byte > 127), 0)
        excerpt = line[max(at - 30, 0) : at + 50]
        choices = "".join(f'\nENCODING = "{p}"  # {excerpt.decode(p, "replace")!r}' for p in pages)
        raise InputError(
            f"{self.path} ({self.parameter}) is not UTF-8, and has too few letters to tell its "
            f"code page by. Save it as UTF-8, or set the one in which it reads rightly:{choices}"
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
