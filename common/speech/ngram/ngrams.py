"""A word n-gram model from an ARPA file, held in one hash table of 23 bytes an n-gram.

A word is known by a 64-bit hash of its bytes, and an n-gram by a hash of those, as in
KenLM's probing table. The loops are compiled by numba, so no C compiler is needed.
"""

import gzip
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple

import numba
import numpy as np

from common import progress
from common.errors import InputError

START, END, UNKNOWN = "<s>", "</s>", "<unk>"
MAX_NGRAMS, MAX_ORDER = 10**9, 12
EMPTY_HASH = np.uint64(0xCBF29CE484222325)
_ABSENT_UNKNOWN = -100.0  # What KenLM gives an unknown word if the file has no <unk>.
_SLOTS_AN_NGRAM = 1.4
_CHUNK_BYTES = 2**22
_GZIP, _KENLM = b"\x1f\x8b", b"mmap lm "

kernel = numba.njit(cache=True, nogil=True)


class Table(NamedTuple):
    """Open addressing. A key of 0 is a free slot; `values` holds log10 probability and backoff."""

    keys: np.ndarray
    values: np.ndarray
    unknown: np.uint64


class NgramModel(NamedTuple):
    """The table, and the vocabulary with each word's hash."""

    table: Table
    order: int
    counts: list[int]
    words: list[str]
    hashes: np.ndarray


@kernel
def extend(state: Any, unit: Any) -> Any:
    """Add one byte, character or word to a hash. The result is never 0."""
    state = (np.uint64(state) ^ np.uint64(unit)) * np.uint64(0x9E3779B97F4A7C15)
    state = (state ^ (state >> np.uint64(32))) * np.uint64(0xD6E8FEB86659FD93)
    return (state ^ (state >> np.uint64(32))) | np.uint64(1)


@kernel
def join(key: Any, word: Any) -> Any:
    """Return the key of an n-gram with one more word before it."""
    return extend(extend(key, 0), word)


@kernel
def slot(keys: np.ndarray, key: Any) -> int:
    """Return where `key` is, or the free slot where it would go."""
    at: Any = np.int64((key >> np.uint64(1)) % np.uint64(len(keys)))
    while keys[at] != 0 and keys[at] != key:
        at = at + 1 if at + 1 < len(keys) else 0
    return int(at)


@kernel
def score(table: Table, recent: np.ndarray, word: Any) -> float:
    """Return the log10 probability of a known `word`. `recent` is latest first, and 0 ends it."""
    keys, values = table.keys, table.values
    total = np.float64(values[slot(keys, word), 0])
    ngram, context = word, np.uint64(0)
    for length in range(len(recent)):
        if recent[length] == 0:
            break
        ngram = join(ngram, recent[length])
        context = join(context, recent[length]) if length else recent[0]
        # The longest n-gram present gives the probability; each longer context adds its backoff.
        at = slot(keys, ngram)
        total = np.float64(values[at, 0]) if keys[at] else total + values[slot(keys, context), 1]
    return float(total)


@kernel
def has(table: Table, words: np.ndarray) -> bool:
    """Return whether the table has the n-gram of these `words`."""
    key = words[-1]
    for word in words[-2::-1]:
        key = join(key, word)
    return bool(table.keys[slot(table.keys, key)])


def word_hash(word: str) -> np.uint64:
    """Return the hash that stands for `word`."""
    return np.uint64(_hash_bytes(np.frombuffer(word.encode(), np.uint8)))


def is_binary(path: Path) -> bool:
    """Return whether `path` is in one of KenLM's own formats."""
    with path.open("rb") as file:
        return file.read(len(_KENLM)) == _KENLM


def open_unzipped(path: Path) -> Any:
    """Open a model's bytes, through gzip if it is gzipped, whatever its name."""
    with path.open("rb") as file:
        is_zipped = file.read(len(_GZIP)) == _GZIP
    return gzip.open(path) if is_zipped else path.open("rb")


@progress.waiting("Reading the language model")
def read(path: Path, parameter: str = "LM") -> NgramModel:
    """Return the model in an ARPA file, plain or gzipped."""
    try:
        with open_unzipped(path) as stream:
            is_zipped = isinstance(stream, gzip.GzipFile)
            return _read(stream, path.stat().st_size * (1000 if is_zipped else 1))
    except (EOFError, OSError, ValueError, zlib.error) as error:
        raise InputError(
            f"{path} cannot be read as an ARPA model: {error}. Download or build it again, or "
            f"check {parameter}. To build a model from plain text, set LM_TEXT."
        ) from None


def _read(stream: Any, most_bytes: int) -> NgramModel:
    counts = _header(stream)
    if (total := sum(counts)) > min(MAX_NGRAMS, most_bytes // 4) or len(counts) > MAX_ORDER:
        raise ValueError(f"its header states {total:,} n-grams up to order {len(counts)}, too many")
    slots = int(_SLOTS_AN_NGRAM * total) + 8
    table = Table(np.zeros(slots, np.uint64), np.zeros((slots, 2), np.float32), word_hash(UNKNOWN))
    found, words = [0] * len(counts), []
    for order, lines in _sections(stream, len(counts)):
        room = counts[order - 1] - found[order - 1]
        added, bad = _add_lines(np.frombuffer(lines, np.uint8), order, room, table)
        if bad >= 0:
            line = lines[bad : bad + 200].splitlines()[0].decode(errors="replace")
            problem = "is one more than its header states" if added == room else "is malformed"
            raise ValueError(f"the {order}-gram {line!r} {problem}")
        found[order - 1] += added
        if order == 1:
            words += [row[1].decode() for row in map(bytes.split, lines.splitlines()) if row]
    if found != counts:
        raise ValueError(f"its header states {counts} n-grams, but it holds {found}")
    if not {START, END} <= set(words):
        raise ValueError(f"it lacks {START} or {END}")
    if not table.keys[at := slot(table.keys, table.unknown)]:
        # Some builders write it in capitals.
        capital = slot(table.keys, word_hash(UNKNOWN.upper()))
        if table.keys[capital]:
            table = table._replace(unknown=table.keys[capital])
        else:
            table.keys[at], table.values[at, 0] = table.unknown, _ABSENT_UNKNOWN
    return NgramModel(table, len(counts), counts, words, np.array(list(map(word_hash, words))))


def _header(stream: IO[bytes]) -> list[int]:
    counts, has_begun = [], False
    for _, raw in zip(range(1000), iter(lambda: stream.readline(10_000), b""), strict=False):
        line = raw.removeprefix(b"\xef\xbb\xbf").strip()
        has_begun |= line == b"\\data\\"
        if has_begun and (stated := re.fullmatch(rb"ngram\s+\d+\s*=\s*(\d+)", line)):
            counts.append(int(stated[1]))
        if counts and line == b"\\1-grams:":
            return counts
    raise ValueError("it does not start with \\data\\ and the counts of its n-grams")


def _sections(stream: IO[bytes], orders: int) -> Iterator[tuple[int, bytes]]:
    """Yield whole lines, a few megabytes at a time, with the order of their n-grams."""
    order = 1
    while chunk := stream.read(_CHUNK_BYTES):
        chunk = b"\n" + chunk + stream.readline(_CHUNK_BYTES)
        first, *titled = chunk.split(b"\n\\")
        yield order, first
        for part in titled:
            title, _, lines = part.partition(b"\n")
            if title.strip() == b"end\\":
                return
            order += 1
            if order > orders or title.strip() != b"%d-grams:" % order:
                raise ValueError(f"it has an unexpected section, {title[:40]!r}")
            yield order, lines
    raise ValueError("it is cut short, before \\end\\")


@kernel
def _hash_bytes(text: np.ndarray) -> Any:
    state = EMPTY_HASH
    for byte in text:
        state = extend(state, byte)
    return state


@kernel
def _number(text: np.ndarray) -> float:
    """Parse a decimal number, with or without an exponent. Anything else gives NaN."""
    if len(text) >= 4 and text[0] == ord("-") and text[1] | 32 == ord("i"):
        return -99.0  # -inf
    value, scale, exponent, sign, exponent_sign, digits = 0.0, 0, 0, 1.0, 1, 0
    in_fraction = in_exponent = False
    for at in range(len(text)):
        byte = text[at]
        if ord("0") <= byte <= ord("9") and in_exponent:
            exponent = min(10 * exponent + byte - ord("0"), 999)
        elif ord("0") <= byte <= ord("9"):
            value, scale, digits = 10 * value + byte - ord("0"), scale + in_fraction, digits + 1
        elif byte == ord(".") and not (in_fraction or in_exponent):
            in_fraction = True
        elif byte | 32 == ord("e") and not in_exponent:
            in_exponent = True
        elif byte == ord("-") and at == 0:
            sign = -1.0
        elif byte == ord("-") and in_exponent:
            exponent_sign = -1
        elif byte != ord("+"):
            return np.nan
    return sign * value * 10.0 ** (exponent_sign * exponent - scale) if digits else np.nan


@kernel
def _add_lines(text: np.ndarray, order: int, room: int, table: Table) -> tuple[int, int]:
    """Return how many lines were added, and where the first bad one starts, or -1."""
    fields = np.zeros((order + 3, 2), np.int64)
    added = at = 0
    while at < len(text):
        count = 0
        while at < len(text) and text[at] != ord("\n"):
            start = at
            while at < len(text) and text[at] not in (9, 10, 13, 32):
                at += 1
            if at == start:
                at += 1
            elif count < len(fields):
                fields[count, 0], fields[count, 1], count = start, at, count + 1
        at += 1
        if count == 0:
            continue
        probability, backoff = _number(text[fields[0, 0] : fields[0, 1]]), 0.0
        if count == order + 2:
            backoff = _number(text[fields[-2, 0] : fields[-2, 1]])
        if added == room or not order < count < order + 3 or not np.isfinite(probability + backoff):
            return added, fields[0, 0]
        key = _hash_bytes(text[fields[order, 0] : fields[order, 1]])
        for field in range(order - 1, 0, -1):
            key = join(key, _hash_bytes(text[fields[field, 0] : fields[field, 1]]))
        place = slot(table.keys, key)
        table.keys[place], table.values[place, 0], table.values[place, 1] = (
            key,
            probability,
            backoff,
        )
        added += 1
    return added, -1
